//! The Agent Card, derived from the configuration so that it cannot claim what is off.

use std::collections::BTreeSet;

use serde_json::{Value, json};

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
    let (name, description) = match &scope.agent {
        Some(id) => (id.to_string(), describe(id, agents.first()?.1)),
        None => (config.name.clone(), config.description.clone()),
    };
    let url = format!("{}/a2a/v1", scope.base_url(config, origin));
    let skills = agents.iter().map(|&(id, agent)| {
        json!({
            "id": id, "name": id, "description": describe(id, agent), "tags": [id],
            "inputModes": input_modes([agent]), "outputModes": ["text/plain"],
        })
    });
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
    Some(json!({
        "name": name,
        "description": description,
        "version": env!("CARGO_PKG_VERSION"),
        "supportedInterfaces": interfaces,
        "capabilities": {
            "streaming": true, "pushNotifications": push, "extendedAgentCard": true,
            "extensions": [{
                "uri": TOKENS_EXTENSION,
                "description": "Sends output in pieces as it is made, in place of whole artifacts.",
            }],
        },
        "defaultInputModes": input_modes(agents.iter().map(|agent| agent.1)),
        "defaultOutputModes": ["text/plain"],
        "skills": skills.collect::<Vec<_>>(),
        // Without `type` and `scheme` beside the wrapper, the 0.3 Python client sends no token.
        "securitySchemes": { "bearer": {
            "httpAuthSecurityScheme": { "scheme": "Bearer" }, "type": "http", "scheme": "Bearer",
        }},
        "securityRequirements": [{ "schemes": { "bearer": {} } }],
        "url": url,
        "preferredTransport": "JSONRPC",
        "protocolVersion": "0.3.0",
        "security": [{ "bearer": [] }],
        "supportsAuthenticatedExtendedCard": true,
    }))
}

fn describe(id: &AgentId, agent: &Agent) -> String {
    agent.description.clone().unwrap_or_else(|| format!("The {id} agent."))
}

fn input_modes<'a>(agents: impl IntoIterator<Item = &'a Agent>) -> Vec<&'static str> {
    const ALWAYS: [&str; 2] = ["text/plain", "application/json"];
    let files = agents.into_iter().flat_map(|agent| agent.backend.abilities().files.media_types());
    let extra: BTreeSet<_> = files.copied().filter(|mode| !ALWAYS.contains(mode)).collect();
    ALWAYS.into_iter().chain(extra).collect()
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
    if let Some(bearer) = card["securitySchemes"]["bearer"].as_object_mut() {
        bearer.retain(|key, _| key == "httpAuthSecurityScheme");
    }
    if let Some(fields) = card.as_object_mut() {
        fields.retain(|key, _| !V03.contains(&key.as_str()));
    }
    card
}
