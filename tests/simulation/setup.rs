//! The config files that the operator applies.

use std::collections::{BTreeMap, BTreeSet};

use domain::approver::Approver;
use domain::config::{Agent, BackendConfig, PeerSettings, StreamSetting, TenantConfig};
use domain::token::Token;
use engine::control::{DesiredPeer, DesiredTenant};

use crate::approvers::APPROVERS;

/// Both tenants use the same names for their peers, agents and contexts.
pub(crate) const TENANTS: [&str; 2] = ["default", "other"];
pub(crate) const PEERS: [&str; 2] = ["ann", "bob"];
pub(crate) const AGENTS: [&str; 3] = ["runs", "chat", "graph"];
pub(crate) const WEBHOOK_ORIGIN: &str = "https://hooks.example";

pub(crate) fn token(tenant: &str, peer: &str) -> Token {
    Token::issue(&peer.parse().unwrap(), [tenant.len() as u128, 1])
}

/// What one tenant's file says.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) tenant: &'static str,
    pub(crate) agents: BTreeMap<&'static str, AgentSetup>,
    /// The agents that each peer reaches.
    pub(crate) peers: BTreeMap<&'static str, BTreeSet<&'static str>>,
    pub(crate) timeout_ms: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct AgentSetup {
    /// These rise when the agent moves, and when its key is replaced.
    pub(crate) server: usize,
    pub(crate) key: usize,
    pub(crate) max_concurrent_runs: Option<usize>,
}

impl Setup {
    /// Every peer reaches every agent.
    pub(crate) fn new(tenant: &'static str, mut limit: impl FnMut() -> Option<usize>) -> Self {
        let agent = |id| (id, AgentSetup { max_concurrent_runs: limit(), ..AgentSetup::default() });
        let peers = PEERS.map(|name| (name, AGENTS.into())).into();
        Self { tenant, agents: AGENTS.map(agent).into(), peers, timeout_ms: 200_000 }
    }

    pub(crate) fn host(&self, agent: &str) -> Option<String> {
        Some(format!("{agent}{}.{}.example", self.agents.get(agent)?.server, self.tenant))
    }

    pub(crate) fn lets(&self, peer: &str, host: &str) -> bool {
        let mut reached = self.peers.get(peer).into_iter().flatten();
        reached.any(|agent| self.host(agent).as_deref() == Some(host))
    }

    /// The first peer reads tokens and may approve, and the second has the defaults.
    pub(crate) fn desired(&self) -> DesiredTenant {
        let (mut agents, mut keys) = (BTreeMap::new(), BTreeMap::new());
        for (id, AgentSetup { key, max_concurrent_runs, .. }) in &self.agents {
            let host = self.host(id).unwrap();
            keys.insert(host.clone(), Token::new(&format!("{host}/{key}")));
            let agent = Agent {
                backend: backend(id, &host),
                key: Some(host),
                shared: true,
                timeout_ms: self.timeout_ms,
                approval_timeout_ms: 40_000,
                max_concurrent_runs: *max_concurrent_runs,
                ..Agent::default()
            };
            agents.insert(id.parse().unwrap(), agent);
        }
        let peer = |(name, reached): (&&str, &BTreeSet<&str>)| {
            let (all, is_first) =
                (|| reached.iter().map(|id| id.parse().unwrap()), *name == PEERS[0]);
            let settings = PeerSettings {
                inbound: true,
                agent: all().next(),
                agents: all().collect(),
                may_approve: all().filter(|_| is_first).collect(),
                webhooks: [WEBHOOK_ORIGIN.to_owned()].into(),
                stream: if is_first { StreamSetting::Tokens } else { StreamSetting::Answer },
                ..PeerSettings::default()
            };
            (name.parse().unwrap(), DesiredPeer { settings, token: Some(token(self.tenant, name)) })
        };
        let approvers = APPROVERS.map(|name| {
            keys.insert(
                format!("notify.{name}"),
                Token::new(&format!("https://chat.example/{name}")),
            );
            let approver = Approver {
                agents: agents.keys().cloned().collect(),
                since: 0,
                key: format!("notify.{name}"),
            };
            (name.parse().unwrap(), approver)
        });
        let config = TenantConfig {
            agents,
            approvers: approvers.into(),
            rate_limit_per_minute: 100_000,
            reply_timeout_ms: 8000,
            max_task_hours: 1,
            ..TenantConfig::default()
        };
        DesiredTenant {
            name: None,
            config,
            peers: self.peers.iter().map(peer).collect(),
            keys,
            origin: String::new(),
        }
    }
}

fn backend(agent: &str, host: &str) -> BackendConfig {
    let url = format!("https://{host}").parse().unwrap();
    match agent {
        "runs" => BackendConfig::Hermes { url, model: None, instructions: None },
        "chat" => BackendConfig::OpenAi {
            url,
            model: "m".to_owned(),
            instructions: None,
            images: false,
            body: Default::default(),
            forward: Default::default(),
        },
        _ => BackendConfig::LangGraph {
            url,
            assistant: "a".to_owned(),
            images: false,
            output_key: None,
        },
    }
}
