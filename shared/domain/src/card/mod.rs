//! The Agent Card, derived from the configuration so that it cannot claim what is off.

mod profile;
mod security;
pub mod signing;

use serde_json::{Value, json};

pub use self::profile::{AgentProfile, Provider, Skill, TenantProfile};
pub use self::security::BEARER_SCHEME;
use crate::config::{Agent, Peer, TenantConfig};
use crate::delivery::TOKENS_EXTENSION;
use crate::{AgentId, Scope};

/// The card that anyone may read. An agent that is not exposed has none.
pub fn public(config: &TenantConfig, scope: &Scope, origin: &str) -> Option<Value> {
    let mut card = card(config, scope, origin, config.expose_agents.iter().collect(), config.push)?;
    // a2a-go and FastA2A cannot parse the specification's form of this, nor .NET the form that they
    // can. The Python clients find the requirement in 0.3's `security`.
    card.as_object_mut()?.remove("securityRequirements");
    Some(card)
}

/// The card for one peer: the agents that it may reach.
pub fn extended(config: &TenantConfig, scope: &Scope, origin: &str, peer: &Peer) -> Option<Value> {
    card(
        config,
        scope,
        origin,
        config.reachable(peer).into_iter().collect(),
        !peer.settings.webhooks.is_empty(),
    )
}

/// One shape for 1.0 and 0.3 clients. 1.0 is listed first, since some take the first entry.
fn card(
    config: &TenantConfig,
    scope: &Scope,
    origin: &str,
    visible: Vec<&AgentId>,
    push: bool,
) -> Option<Value> {
    let in_scope =
        visible.into_iter().filter(|id| scope.agent.as_ref().is_none_or(|one| one == *id));
    let agents: Vec<_> = in_scope.filter_map(|id| config.agents.get_key_value(id)).collect();
    let (name, description, version) = match &scope.agent {
        Some(id) => {
            let agent = agents.first()?.1;
            (agent.name(id), agent.describe(id), agent.card.version.as_deref())
        }
        None => (config.name.clone(), config.description.clone(), None),
    };
    let url = format!("{}/a2a/v1", scope.base_url(config, origin));
    let skills = agents.iter().flat_map(|&(id, agent)| {
        agent.skills(id).into_iter().map(move |skill| {
            let mut skill = json!(skill);
            skill["inputModes"] = json!(agent.input_modes());
            skill["outputModes"] = json!(agent.output_modes());
            skill
        })
    });
    let modes = |of: fn(&Agent) -> Vec<&str>| {
        let usual = agents.is_empty().then_some("text/plain");
        distinct(agents.iter().flat_map(|(_, agent)| of(agent)).chain(usual))
    };
    let interface = |url: &str, binding: &str, version: &str| json!({ "url": url, "protocolBinding": binding, "protocolVersion": version });
    let mut interfaces =
        vec![interface(&url, "JSONRPC", "1.0"), interface(&url, "HTTP+JSON", "1.0")];
    if let Some(address) = &config.advertised_grpc {
        let mut grpc = interface(address, "GRPC", "1.0");
        // Also the default one, or the JavaScript client would send "undefined".
        grpc["tenant"] = scope.as_grpc_tenant().into();
        interfaces.push(grpc);
    }
    interfaces.push(interface(&url, "JSONRPC", "0.3"));
    let (profile, (schemes, security)) = (&config.card, security::declared(config));
    let mut card = json!({
        "name": name,
        "description": description,
        "version": version.or(profile.version.as_deref()).unwrap_or(env!("CARGO_PKG_VERSION")),
        "provider": profile.provider,
        "iconUrl": profile.icon_url,
        "documentationUrl": profile.documentation_url,
        "supportedInterfaces": interfaces,
        "capabilities": {
            "streaming": true, "pushNotifications": push, "extendedAgentCard": true,
            "extensions": [{
                "uri": TOKENS_EXTENSION,
                "description": "Sends output in pieces as it is made, in place of whole artifacts.",
            }],
        },
        "defaultInputModes": modes(Agent::input_modes),
        "defaultOutputModes": modes(Agent::output_modes),
        "skills": skills.collect::<Vec<_>>(),
        "securitySchemes": schemes,
        "securityRequirements": security::as_v1_requirements(&security),
        "url": url,
        "preferredTransport": "JSONRPC",
        "protocolVersion": "0.3.0",
        "security": security,
        "supportsAuthenticatedExtendedCard": true,
    });
    card.as_object_mut()?.retain(|_, value| !value.is_null());
    Some(card)
}

/// For a reader that is known to speak 1.0, whose schema has no room for the fields of 0.3.
pub fn without_v03(mut card: Value) -> Value {
    const V03: [&str; 5] = [
        "url",
        "preferredTransport",
        "protocolVersion",
        "security",
        "supportsAuthenticatedExtendedCard",
    ];
    security::keep_fields(&mut card, security::is_v1_wrapper);
    remove(&mut card, &V03);
    card
}

fn remove(object: &mut Value, keys: &[&str]) {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|key, _| !keys.contains(&key.as_str()));
    }
}

/// In the order in which they first come.
fn distinct<T: Ord + Clone>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = std::collections::BTreeSet::new();
    items.into_iter().filter(|item| seen.insert(item.clone())).collect()
}
