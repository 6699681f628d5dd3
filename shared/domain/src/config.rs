//! A tenant's configuration as it is stored: checked, with defaults filled in and no secrets.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::{Host, Position, Url};

use crate::approver::Approver;
use crate::card::{AgentProfile, TenantProfile};
use crate::identity::{Identity, Issuer};
use crate::limits::{AUDIT_DAYS, HISTORY_TURNS};
use crate::outbound::OutboundAuth;
use crate::usage::Budgets;
use crate::{AgentId, ApproverName, ContextId, Epoch, IssuerName, Owner, PeerName, Tenant};

/// The config file's top-level keys. docs/configuration.md explains each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TenantConfig {
    /// Rises with every apply, so a worker can tell that its copy is older than a task's.
    pub revision: u64,
    /// Off, the tenant has no card and takes no calls.
    pub enabled: bool,
    pub name: String,
    pub description: String,
    pub advertised_url: Option<Url>,
    /// `host:port`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advertised_grpc: Option<String>,
    pub expose_agents: Vec<AgentId>,
    pub default_agent: Option<AgentId>,
    pub reply_timeout_ms: u64,
    pub rate_limit_per_minute: u64,
    pub max_open_waits: usize,
    pub max_active_tasks: u64,
    pub max_task_hours: u64,
    pub retention_hours: u64,
    pub audit_days: u64,
    /// For each peer that has none of its own.
    #[serde(skip_serializing_if = "is_default")]
    pub budgets: Budgets,
    pub dedupe_window_ms: u64,
    pub token_overlap_minutes: u64,
    /// Whether any peer may register a webhook.
    pub push: bool,
    /// No peer has a static token.
    #[serde(skip_serializing_if = "is_default")]
    pub takes_only_jwts: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub issuers: BTreeMap<IssuerName, Issuer>,
    #[serde(skip_serializing_if = "is_default")]
    pub card: TenantProfile,
    #[serde(skip_serializing_if = "is_default")]
    pub sign_cards: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub approvers: BTreeMap<ApproverName, Approver>,
    pub agents: BTreeMap<AgentId, Agent>,
}

impl Default for TenantConfig {
    fn default() -> Self {
        Self {
            revision: 0,
            enabled: true,
            name: "a2a-gateway".to_owned(),
            description: "Agents that take tasks over A2A.".to_owned(),
            advertised_url: None,
            advertised_grpc: None,
            expose_agents: Vec::new(),
            default_agent: None,
            reply_timeout_ms: 120_000,
            rate_limit_per_minute: 30,
            max_open_waits: 50,
            max_active_tasks: 1000,
            max_task_hours: 24,
            retention_hours: 24,
            audit_days: AUDIT_DAYS,
            budgets: Budgets::default(),
            dedupe_window_ms: 3_600_000,
            token_overlap_minutes: 15,
            push: false,
            takes_only_jwts: false,
            issuers: BTreeMap::new(),
            card: TenantProfile::default(),
            sign_cards: false,
            approvers: BTreeMap::new(),
            agents: BTreeMap::new(),
        }
    }
}

/// One entry under `agents`: a backend, its address and its limits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Agent {
    pub backend: BackendConfig,
    pub description: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub card: AgentProfile,
    #[serde(skip_serializing_if = "is_default")]
    pub auth: Option<OutboundAuth>,
    /// More certificates to trust, in PEM.
    #[serde(skip_serializing_if = "is_default")]
    pub ca: Option<String>,
    /// Names the secret with the backend's key.
    pub key: Option<String>,
    /// Names the secret with extra request headers, as a JSON object.
    pub headers: Option<String>,
    pub timeout_ms: u64,
    pub approval_timeout_ms: u64,
    pub max_concurrent_runs: Option<usize>,
    /// Whether a pause that could be an approval or a question is a question.
    pub pauses_are_questions: bool,
    /// The operator accepts that several peers reach its server.
    pub shared: bool,
    /// Earlier turns that go with a message, where the gateway keeps them.
    pub history_turns: usize,
    /// Peers see the backend's own words about a failure.
    pub show_failures: bool,
    /// The revision from which it has had its backend and address. A task or a peer's record from
    /// before that is for another agent of the same name.
    #[serde(skip_serializing_if = "is_default")]
    pub since: u64,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            backend: BackendConfig::Echo,
            description: None,
            card: AgentProfile::default(),
            auth: None,
            ca: None,
            key: None,
            headers: None,
            timeout_ms: 300_000,
            approval_timeout_ms: 900_000,
            max_concurrent_runs: None,
            pauses_are_questions: false,
            shared: false,
            history_turns: HISTORY_TURNS,
            show_failures: false,
            since: 0,
        }
    }
}

/// Which framework runs an agent, with the settings that only that one has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendConfig {
    Echo,
    /// Says nothing until it is stopped. Only `doctor --deep` sets one up.
    Silent,
    OpenAi {
        url: Url,
        model: String,
        instructions: Option<String>,
        images: bool,
        #[serde(default)]
        body: Map<String, Value>,
        #[serde(default)]
        forward: Forward,
    },
    Hermes {
        url: Url,
        model: Option<String>,
        instructions: Option<String>,
    },
    OpenClaw {
        url: Url,
        agent: Option<String>,
        instructions: Option<String>,
    },
    #[serde(rename_all = "camelCase")]
    LangGraph {
        url: Url,
        assistant: String,
        images: bool,
        output_key: Option<String>,
    },
    CrewAi {
        url: Url,
        input: String,
        #[serde(default)]
        inputs: Map<String, Value>,
    },
    Lambda {
        function: String,
    },
    A2a {
        url: Url,
        /// What the downstream agent's card gives as its interface's `tenant`.
        tenant: Option<String>,
        #[serde(default)]
        forward: Forward,
    },
}

/// What an agent learns beside the message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Forward {
    /// The tenant, peer, task and context.
    pub caller: bool,
    /// The message's and the request's metadata.
    pub metadata: bool,
}

/// How output reaches a peer whose request does not ask for tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StreamSetting {
    #[default]
    Answer,
    Tokens,
}

impl BackendConfig {
    /// As `backend` spells it in the config file.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Echo => "echo",
            Self::Silent => "silent",
            Self::OpenAi { .. } => "openai",
            Self::Hermes { .. } => "hermes",
            Self::OpenClaw { .. } => "openclaw",
            Self::LangGraph { .. } => "langgraph",
            Self::CrewAi { .. } => "crewai",
            Self::Lambda { .. } => "lambda",
            Self::A2a { .. } => "a2a",
        }
    }

    /// Whether both name the same agent on the same server. Of a URL's query, only AgentCore's
    /// `qualifier` chooses an agent.
    pub fn has_address_of(&self, other: &Self) -> bool {
        fn parts(backend: &BackendConfig) -> (&str, Option<&str>, Option<&String>) {
            let on_server = match backend {
                BackendConfig::OpenClaw { agent: name, .. }
                | BackendConfig::A2a { tenant: name, .. } => name.as_ref(),
                BackendConfig::LangGraph { assistant: name, .. }
                | BackendConfig::Lambda { function: name } => Some(name),
                _ => None,
            };
            (backend.name(), backend.url().map(address), on_server)
        }
        let endpoint = |backend: &Self| {
            let qualifier = backend.url()?.query_pairs().find(|(name, _)| name == "qualifier");
            qualifier.map(|it| it.1.into_owned()).filter(|it| it != "DEFAULT")
        };
        parts(self) == parts(other) && endpoint(self) == endpoint(other)
    }

    pub fn url(&self) -> Option<&Url> {
        match self {
            Self::Echo | Self::Silent | Self::Lambda { .. } => None,
            Self::OpenAi { url, .. }
            | Self::Hermes { url, .. }
            | Self::OpenClaw { url, .. }
            | Self::LangGraph { url, .. }
            | Self::CrewAi { url, .. }
            | Self::A2a { url, .. } => Some(url),
        }
    }
}

/// A program that may send tasks to the gateway, or be sent them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub name: PeerName,
    pub epoch: Epoch,
    #[serde(flatten)]
    pub settings: PeerSettings,
}

/// A peer's keys in the config file, with its bindings resolved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PeerSettings {
    /// Of the apply that last wrote this peer.
    pub revision: u64,
    /// An apply has ended some of its grants, and has yet to store its new ones.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_changing: bool,
    /// It may send tasks.
    pub inbound: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub identity: Option<Identity>,
    /// The digest of the last token that a config file gave, so that only a change replaces it.
    pub applied_token: Option<String>,
    /// By its own binding, or else the tenant's default.
    pub agent: Option<AgentId>,
    pub bound_contexts: BTreeMap<ContextId, AgentId>,
    /// More agents that it may name in the path.
    pub agents: BTreeSet<AgentId>,
    pub may_approve: BTreeSet<AgentId>,
    /// Origins, or `*`.
    pub webhooks: BTreeSet<String>,
    pub rate_limit_per_minute: Option<u64>,
    pub max_active_tasks: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub budgets: Budgets,
    /// Its own setting, or else the tenant's.
    pub stream: StreamSetting,
    pub url: Option<Url>,
    /// Names the secret with the outbound token.
    pub outbound_key: Option<String>,
}

impl PeerSettings {
    /// Whether it has a static token. One with an identity has only the token that a file gives it.
    pub fn has_token(&self) -> bool {
        self.inbound && (self.identity.is_none() || self.applied_token.is_some())
    }
}

impl Peer {
    /// The owner of the tasks that are sent with its static token.
    pub fn owner(&self, tenant: &Tenant) -> Owner {
        Owner { tenant: tenant.clone(), peer: self.name.clone(), epoch: self.epoch, subject: None }
    }

    /// Whether this is the same peer of its tenant, and not a later namesake.
    pub fn is(&self, owner: &Owner) -> bool {
        self.name == owner.peer && self.epoch == owner.epoch
    }
}

/// The part of a URL that says who is called. Its query only has options or a key.
pub fn address(url: &Url) -> &str {
    url[..Position::AfterPath].trim_end_matches('/')
}

/// Whether the URL names this machine.
pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        None => false,
    }
}
