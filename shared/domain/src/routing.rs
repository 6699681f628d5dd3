//! Which tenant a path selects, and which agent a peer gets.

use std::collections::BTreeSet;
use std::fmt;

use crate::config::{Agent, Peer, TenantConfig};
use crate::{AgentId, ContextId, Head, Tenant};

/// What the front of a path selects: `[/t/{tenant}][/agents/{id}]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub tenant: Tenant,
    pub agent: Option<AgentId>,
}

impl Scope {
    /// The scope and the rest of the path, or nothing if a name in it is malformed.
    pub fn split(path: &str) -> Option<(Self, &str)> {
        fn take<'a, T: std::str::FromStr>(
            path: &'a str,
            tag: &str,
        ) -> Option<(Option<T>, &'a str)> {
            let Some(tail) = path.strip_prefix(tag) else { return Some((None, path)) };
            let (name, rest) = tail.split_at(tail.find('/')?);
            Some((Some(name.parse().ok()?), rest))
        }
        let (tenant, path) = take(path, "/t/")?;
        let (agent, path) = take(path, "/agents/")?;
        Some((Self { tenant: tenant.unwrap_or_default(), agent }, path))
    }

    /// gRPC has no path, so a request names its scope in `tenant`: `TENANT[/agents/ID]`.
    pub fn as_grpc_tenant(&self) -> String {
        let agent = self.agent.as_ref().map(|agent| format!("/agents/{agent}"));
        format!("{}{}", self.tenant, agent.unwrap_or_default())
    }

    /// The reverse of [`Self::as_grpc_tenant`]. An empty one is the default tenant.
    pub fn of_grpc_tenant(tenant: &str) -> Option<Self> {
        if tenant.is_empty() {
            return Some(Self::default());
        }
        let path = format!("/t/{tenant}/");
        Self::split(&path).filter(|(_, rest)| *rest == "/").map(|(scope, _)| scope)
    }

    /// The scope's own base URL, without a trailing slash, on a gateway that is at `origin`.
    pub fn base_url(&self, config: &TenantConfig, origin: &str) -> String {
        let root = config.advertised_url.as_ref().map_or(origin, |url| url.as_str());
        let root = root.trim_end_matches('/');
        let root = root.strip_suffix(&format!("/t/{}", self.tenant)).unwrap_or(root);
        format!("{root}{self}")
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.tenant != Tenant::default() {
            write!(f, "/t/{}", self.tenant)?;
        }
        self.agent.iter().try_for_each(|agent| write!(f, "/agents/{agent}"))
    }
}

impl TenantConfig {
    /// The task's agent, unless that has been moved, renamed or removed.
    pub fn agent_of(&self, task: &Head) -> Option<&Agent> {
        self.agents.get(&task.agent).filter(|agent| agent.since <= task.origin.revision)
    }

    /// The same, if `peer` may still send it messages. This must be no older than `peer`.
    pub fn granted_agent(&self, peer: &Peer, task: &Head) -> Option<&Agent> {
        let is_granted =
            peer.settings.inbound && peer.route(&task.context, Some(&task.agent)).is_some();
        self.agent_of(task).filter(|agent| is_granted && peer.knows(agent))
    }

    /// The `maxConcurrentRuns` of an agent.
    pub fn capacity(&self, agent: &AgentId) -> Option<usize> {
        self.agents.get(agent)?.max_concurrent_runs
    }

    /// Every agent that `peer` can reach in some context.
    pub fn reachable<'a>(&self, peer: &'a Peer) -> BTreeSet<&'a AgentId> {
        let settings = &peer.settings;
        let granted =
            settings.bound_contexts.values().chain(&settings.agents).chain(&settings.agent);
        granted.filter(|id| self.agents.contains_key(id)).collect()
    }
}

impl Peer {
    /// Whether its grants are for the agent as it now is. An apply that moves an agent writes its
    /// peers again, so an old grant never serves for the new agent.
    pub fn knows(&self, agent: &Agent) -> bool {
        agent.since <= self.settings.revision
    }

    /// The peer with only those of its grants that are for `agents`, if that is fewer.
    pub fn within(&self, agents: &BTreeSet<&AgentId>) -> Option<Self> {
        let mut peer = self.clone();
        peer.settings.agent.take_if(|id| !agents.contains(id));
        peer.settings.agents.retain(|id| agents.contains(id));
        peer.settings.bound_contexts.retain(|_, id| agents.contains(id));
        peer.settings.is_changing |= peer != *self;
        (peer != *self).then_some(peer)
    }

    /// The agent that runs a message sent in `context`, to the `named` agent if any.
    pub fn route<'a>(
        &'a self,
        context: &ContextId,
        named: Option<&'a AgentId>,
    ) -> Option<&'a AgentId> {
        let routed = self.settings.bound_contexts.get(context).or(self.settings.agent.as_ref());
        match named {
            None => routed,
            Some(named) if routed == Some(named) || self.settings.agents.contains(named) => {
                Some(named)
            }
            Some(_) => None,
        }
    }
}
