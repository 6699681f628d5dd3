//! Checks what a file says for the cards.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use domain::AgentId;
use domain::card::{AgentProfile, Provider, Skill, TenantProfile};
use domain::config::{Agent, TenantConfig};
use domain::limits::ID_BYTES;
use domain::text::list;

use super::file::{AgentEntry, ConfigFile, SkillEntry};
use super::resolver::check_plain_url;

pub(super) fn tenant_profile(file: &ConfigFile) -> Result<TenantProfile> {
    let provider = file.provider.as_ref();
    for (key, url) in [
        ("provider.url", provider.map(|it| &it.url)),
        ("iconUrl", file.icon_url.as_ref()),
        ("documentationUrl", file.documentation_url.as_ref()),
    ] {
        url.map(check_plain_url).transpose().context(key)?;
    }
    not_blank("provider.organization", provider.map(|it| &it.organization))?;
    not_blank("version", &file.version)?;
    Ok(TenantProfile {
        provider: provider
            .map(|it| Provider { organization: it.organization.clone(), url: it.url.clone() }),
        version: file.version.clone(),
        icon_url: file.icon_url.clone(),
        documentation_url: file.documentation_url.clone(),
    })
}

/// `agent` has its backend and its description.
pub(super) fn agent_profile(
    id: &AgentId,
    agent: &Agent,
    settings: &AgentEntry,
) -> Result<AgentProfile> {
    let input_modes = media_types(&settings.input_modes).context("inputModes")?;
    let possible = agent.possible_input_modes();
    let is_taken = |mode: &&String| {
        let is_in = |it: &&str| {
            *it == "*/*" || mode.strip_suffix('*').map_or(*it == *mode, |kind| it.starts_with(kind))
        };
        mode.starts_with("text/") || possible.iter().any(is_in)
    };
    if let Some(mode) = input_modes.iter().find(|mode| !is_taken(mode)) {
        bail!("inputModes: this agent would refuse {mode}; it takes {}", list(&possible));
    }
    let skills = settings.skills.iter().flatten().enumerate().map(|(index, entry)| {
        skill(entry, agent.describe(id))
            .map_err(|error| anyhow::anyhow!("skills[{index}].{error:#}"))
    });
    Ok(AgentProfile {
        name: settings.name.clone(),
        version: settings.version.clone(),
        input_modes,
        output_modes: media_types(&settings.output_modes).context("outputModes")?,
        skills: skills.collect::<Result<_>>()?,
    })
}

fn skill(entry: &SkillEntry, agents_description: String) -> Result<Skill> {
    let SkillEntry { id, name, description, tags, examples } = entry.clone();
    let id = id.trim().to_owned();
    ensure!((1..=ID_BYTES).contains(&id.len()), "id: use 1 to {ID_BYTES} bytes");
    not_blank("name", &name)?;
    not_blank("description", &description)?;
    not_blank("tags", &tags)?;
    not_blank("examples", &examples)?;
    Ok(Skill {
        name: name.unwrap_or_else(|| id.clone()),
        description: description.unwrap_or(agents_description),
        // The 0.3 Python client refuses a skill without any.
        tags: if tags.is_empty() { vec![id.clone()] } else { tags },
        examples,
        id,
    })
}

fn media_types(given: &Option<Vec<String>>) -> Result<Vec<String>> {
    let check = |mode: &String| {
        let mode = mode.trim().to_lowercase();
        let is_type = mode.split_once('/').is_some_and(|it| !it.0.is_empty() && !it.1.is_empty());
        ensure!(is_type, "expected media types, such as text/plain");
        Ok(mode)
    };
    given.iter().flatten().map(check).collect()
}

fn not_blank<'a>(key: &str, texts: impl IntoIterator<Item = &'a String>) -> Result<()> {
    ensure!(texts.into_iter().all(|text| !text.trim().is_empty()), "{key}: it is empty");
    Ok(())
}

/// A `skillId` must lead to one agent.
pub(super) fn check_skills(config: &TenantConfig) -> Result<()> {
    let mut holders = BTreeMap::new();
    for (id, agent) in &config.agents {
        for Skill { id: skill, .. } in agent.skills(id) {
            if let Some(other) = holders.insert(skill.clone(), id) {
                bail!(
                    "agents.{id}.skills: {other} already has a skill {skill}, and an id must name one"
                );
            }
        }
    }
    Ok(())
}
