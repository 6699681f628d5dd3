//! What the operator says of a tenant and its agents on their cards.

use serde::{Deserialize, Serialize};
use url::Url;

use super::distinct;
use crate::AgentId;
use crate::config::{Agent, TenantConfig, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TenantProfile {
    pub provider: Option<Provider>,
    pub version: Option<String>,
    pub icon_url: Option<Url>,
    pub documentation_url: Option<Url>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provider {
    pub organization: String,
    pub url: Url,
}

/// What is unset or empty here is derived from the agent's id and backend.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentProfile {
    pub name: Option<String>,
    pub version: Option<String>,
    pub input_modes: Vec<String>,
    pub output_modes: Vec<String>,
    pub skills: Vec<Skill>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skill {
    pub id: String,
    pub name: String,
    pub description: String,
    pub tags: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub examples: Vec<String>,
}

impl Agent {
    pub(super) fn name(&self, id: &AgentId) -> String {
        self.card.name.clone().unwrap_or_else(|| id.to_string())
    }

    pub fn describe(&self, id: &AgentId) -> String {
        self.description.clone().unwrap_or_else(|| format!("The {id} agent."))
    }

    /// An agent that lists none is one skill itself.
    pub fn skills(&self, id: &AgentId) -> Vec<Skill> {
        if !self.card.skills.is_empty() {
            return self.card.skills.clone();
        }
        vec![Skill {
            id: id.to_string(),
            name: self.name(id),
            description: self.describe(id),
            tags: vec![id.to_string()],
            examples: Vec::new(),
        }]
    }

    /// The media types that its backend takes.
    pub fn possible_input_modes(&self) -> Vec<&str> {
        let mut files = self.backend.abilities().files.media_types().to_vec();
        files.sort_unstable();
        distinct(["text/plain", "application/json"].into_iter().chain(files))
    }

    pub(super) fn input_modes(&self) -> Vec<&str> {
        match &self.card.input_modes[..] {
            [] => self.possible_input_modes(),
            modes => modes.iter().map(String::as_str).collect(),
        }
    }

    pub(super) fn output_modes(&self) -> Vec<&str> {
        match &self.card.output_modes[..] {
            [] => vec!["text/plain"],
            modes => modes.iter().map(String::as_str).collect(),
        }
    }
}

impl TenantConfig {
    /// The agent that has this skill. No two have the same.
    pub fn agent_with_skill(&self, skill: &str) -> Option<&AgentId> {
        let has_it = |(id, agent): &(&AgentId, &Agent)| match &agent.card.skills[..] {
            [] => id.as_str() == skill,
            skills => skills.iter().any(|it| it.id == skill),
        };
        self.agents.iter().find(has_it).map(|(id, _)| id)
    }
}
