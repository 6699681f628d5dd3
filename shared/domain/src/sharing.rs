//! Hermes and OpenClaw keep memory and files across sessions, so sharing a server needs consent.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::{BackendConfig, Peer, TenantConfig, is_loopback};
use crate::text::list;
use crate::{AgentId, Tenant};

/// Which peers of one tenant reach which such servers.
pub struct Exposure(Vec<Route>);

struct Route {
    server: String,
    tenant: Tenant,
    agent: AgentId,
    consented: bool,
    peer: String,
    /// The peer's tokens may be those of many people.
    has_many_subjects: bool,
}

fn server(backend: &BackendConfig) -> Option<String> {
    let (BackendConfig::Hermes { url, .. } | BackendConfig::OpenClaw { url, .. }) = backend else {
        return None;
    };
    let host = if is_loopback(url) { "localhost" } else { url.host_str()?.trim_end_matches('.') };
    Some(format!("{host}:{}", url.port_or_known_default()?))
}

impl Exposure {
    /// Whether the tenant has any such server.
    pub fn concerns(config: &TenantConfig) -> bool {
        config.agents.values().any(|agent| server(&agent.backend).is_some())
    }

    /// For a tenant with this configuration and these peers.
    pub fn of(tenant: &Tenant, config: &TenantConfig, peers: &[Peer]) -> Self {
        let inbound = peers.iter().filter(|peer| peer.settings.inbound);
        let reached =
            inbound.flat_map(|peer| config.reachable(peer).into_iter().map(move |id| (peer, id)));
        let routes = reached.filter_map(|(peer, id)| {
            let (agent, identity) = (config.agents.get(id)?, peer.settings.identity.as_ref());
            Some(Route {
                server: server(&agent.backend)?,
                tenant: tenant.clone(),
                agent: id.clone(),
                consented: agent.shared,
                peer: format!("{tenant}/{}", peer.name),
                has_many_subjects: identity.is_some_and(|it| !it.has_one_subject()),
            })
        });
        Self(routes.collect())
    }
}

/// The first exposure is the tenant being applied; only its servers are checked.
pub fn check_sharing(exposures: &[Exposure]) -> Result<(), String> {
    let mut servers: BTreeMap<&str, Vec<&Route>> = BTreeMap::new();
    for (index, Exposure(routes)) in exposures.iter().enumerate() {
        for route in routes {
            if index == 0 || servers.contains_key(route.server.as_str()) {
                servers.entry(&route.server).or_default().push(route);
            }
        }
    }
    for (server, routes) in servers {
        let name = |route: &&Route| match route.has_many_subjects {
            true => format!("each subject of {}, whose claims do not pin `sub`", route.peer),
            false => route.peer.clone(),
        };
        let peers: BTreeSet<_> = routes.iter().map(name).collect();
        let is_shared = peers.len() > 1 || routes.iter().any(|route| route.has_many_subjects);
        if let Some(route) = routes.iter().find(|route| !route.consented && is_shared) {
            return Err(format!(
                "agents.{} of tenant {}: several peers reach the server at {server} ({}). It keeps memory and files \
                 across sessions, so one peer could read what another left there. Safe set-ups: one server per peer, \
                 chosen by bindings; or one server with its memory, file and shell tools off. To share it, set shared: true",
                route.agent,
                route.tenant,
                list(peers.iter().take(5)),
            ));
        }
    }
    Ok(())
}
