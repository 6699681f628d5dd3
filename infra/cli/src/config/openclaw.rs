//! Turns the A2A settings of an openclaw.json into a config of ours.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use domain::token::Token;
use domain::{AgentId, ContextId};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::text;

const SAME_KEYS: [&str; 4] = ["enabled", "advertisedUrl", "replyTimeoutMs", "rateLimitPerMinute"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Import {
    pub(crate) config: Value,
    pub(crate) not_carried: Vec<String>,
    pub(crate) next_steps: Vec<String>,
}

/// `${VAR}` is left as it is, so no secret from the environment ends up in the result.
pub(crate) fn import(path: &Path) -> Result<Import> {
    let source = text::parse(&text::read(path)?).with_context(|| path.display().to_string())?;
    let channel = source["channels"]["a2a"].as_object();
    let channel = channel.with_context(|| {
        format!(
            "{} has no channels.a2a block; if it is in an $include, paste it in",
            path.display()
        )
    })?;
    ensure!(
        !channel.contains_key("$include"),
        "channels.a2a is in an $include; paste it into {}",
        path.display()
    );

    let mut import = Import { config: json!({}), not_carried: Vec::new(), next_steps: Vec::new() };
    for (key, value) in channel {
        if SAME_KEYS.contains(&key.as_str()) {
            import.config[key] = value.clone();
        } else if !matches!(key.as_str(), "peers" | "exposeAgents") {
            import.not_carried.push(format!("channels.a2a.{key}: the gateway has no such setting"));
        }
    }
    if import.config["advertisedUrl"].is_string() {
        import.next_steps.push("point advertisedUrl at the gateway, or remove it".to_owned());
    }
    import.peers(channel);
    let agents = import.agents(&source);
    import.bindings(&source, &agents);
    import.exposure(&source, channel, &agents);
    import.server(&source);
    Ok(import)
}

/// OpenClaw folds the case of agent ids.
fn agent_id(value: &Value) -> Option<AgentId> {
    value.as_str()?.trim().to_lowercase().parse().ok()
}

/// The agents' entries, from the keyed form or the older list.
fn entries(source: &Value) -> Vec<(Value, &Value)> {
    let keyed = source["agents"]["entries"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(id, entry)| (json!(id), entry));
    keyed
        .chain(
            source["agents"]["list"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|entry| (entry["id"].clone(), entry)),
        )
        .collect()
}

impl Import {
    fn peers(&mut self, channel: &Map<String, Value>) {
        self.config["peers"] = json!({});
        for (name, peer) in channel.get("peers").and_then(Value::as_object).into_iter().flatten() {
            let mut carried = Map::new();
            for (key, value) in peer.as_object().into_iter().flatten() {
                let weakness = value
                    .as_str()
                    .filter(|token| key == "token" && !token.contains("${"))
                    .and_then(|token| Token::new(token).weakness());
                match weakness {
                    Some(why) => self
                        .not_carried
                        .push(format!("peers.{name}.token: {why}, so `apply` issues a new one")),
                    None if matches!(key.as_str(), "token" | "url" | "outboundToken") => {
                        _ = carried.insert(key.clone(), value.clone())
                    }
                    None => self
                        .not_carried
                        .push(format!("peers.{name}.{key}: the gateway has no such setting")),
                }
            }
            let url = carried.get("url").and_then(|url| url.as_str()?.parse::<url::Url>().ok());
            if url.is_some_and(|url| url.scheme() == "http" && !domain::config::is_loopback(&url)) {
                self.next_steps.push(format!(
                    "peers.{name}.url is plain HTTP: use https, or set allowHttp: true"
                ));
            }
            self.config["peers"][name] = carried.into();
        }
    }

    fn agents(&mut self, source: &Value) -> Vec<AgentId> {
        let mut agents = Vec::new();
        for (name, _) in entries(source) {
            match agent_id(&name) {
                Some(id) => agents.push(id),
                None => self.not_carried.push(format!("agent {name}: not a usable id")),
            }
        }
        if agents.is_empty() {
            agents.extend(agent_id(&json!("main")));
        }
        for id in &agents {
            self.config["agents"][id.as_str()] = json!({ "backend": "openclaw", "agent": id });
        }
        let marked = entries(source)
            .into_iter()
            .find(|(_, entry)| entry["default"] == true)
            .map(|(id, _)| id);
        let default = agent_id(&source["agents"]["defaults"]["systemAgent"]["agentId"])
            .or(marked.as_ref().and_then(agent_id));
        if let Some(id) = default.filter(|id| agents.contains(id)) {
            self.config["defaultAgent"] = json!(id);
        }
        agents
    }

    /// In OpenClaw the first binding of a tier wins, and a wider tier is only a fallback.
    fn bindings(&mut self, source: &Value, agents: &[AgentId]) {
        let (mut bound, mut carried, mut fallbacks) = (BTreeSet::new(), Vec::new(), Vec::new());
        for (index, binding) in source["bindings"].as_array().into_iter().flatten().enumerate() {
            let rule = &binding["match"];
            if !rule["channel"].as_str().is_some_and(|channel| channel.eq_ignore_ascii_case("a2a"))
            {
                continue;
            }
            let mut skip = |why: &str| self.not_carried.push(format!("bindings[{index}]: {why}"));
            let (account, peer) =
                (rule["accountId"].as_str(), rule["peer"]["id"].as_str().map(str::trim));
            let Some(agent) = agent_id(&binding["agentId"]).filter(|id| agents.contains(id)) else {
                skip("its agent does not exist");
                continue;
            };
            match peer {
                _ if !matches!(account, None | Some("default" | "*")) => {
                    skip("the A2A channel has only the default account")
                }
                _ if !matches!(rule["peer"]["kind"].as_str(), None | Some("direct" | "dm")) => {
                    skip("A2A peers are only direct")
                }
                Some("*") => fallbacks.push((0, agent)),
                None => fallbacks.push((if account == Some("*") { 2 } else { 1 }, agent)),
                Some(peer) => {
                    let (name, context) = peer.split_once(':').unwrap_or((peer, "any"));
                    if self.config["peers"].get(name).is_none()
                        || context.parse::<ContextId>().is_err()
                    {
                        skip("it names no configured peer and context");
                    } else if bound.insert(peer) {
                        carried.push(json!({ "peer": peer, "agent": agent }));
                    } else {
                        skip("an earlier binding wins");
                    }
                }
            }
        }
        if let Some((_, agent)) = fallbacks.into_iter().min_by_key(|(tier, _)| *tier) {
            self.config["defaultAgent"] = json!(agent);
        }
        let peers = self.config["peers"].as_object().into_iter().flat_map(Map::keys);
        let unbound = crate::terminal::list(peers.filter(|name| !bound.contains(name.as_str())));
        if agents.len() > 1 && self.config.get("defaultAgent").is_none() && !unbound.is_empty() {
            self.next_steps.push(format!("set defaultAgent, or bind these peers: {unbound}"));
        }
        self.config["bindings"] = carried.into();
    }

    /// OpenClaw exposes every agent by default and we only one, so the list is written out.
    fn exposure(&mut self, source: &Value, channel: &Map<String, Value>, agents: &[AgentId]) {
        let listed = channel
            .get("exposeAgents")
            .and_then(Value::as_array)
            .filter(|listed| !listed.is_empty());
        let mut exposed = if listed.is_none() { agents.to_vec() } else { Vec::new() };
        for name in listed.into_iter().flatten() {
            match agent_id(name).filter(|id| agents.contains(id)) {
                Some(id) => exposed.push(id),
                None => self.not_carried.push(format!("exposeAgents: there is no agent {name}")),
            }
        }
        let first =
            entries(source).into_iter().find(|(id, _)| agent_id(id).as_ref() == exposed.first());
        let name = first
            .and_then(|(_, entry)| entry["name"].as_str().or(entry["identity"]["name"].as_str()));
        self.config["name"] = json!(name.unwrap_or("OpenClaw"));
        self.config["exposeAgents"] = json!(exposed);
    }

    fn server(&mut self, source: &Value) {
        let gateway = &source["gateway"];
        let port = gateway["port"]
            .as_str()
            .map_or_else(|| gateway["port"].as_u64().unwrap_or(18789).to_string(), str::to_owned);
        let url = format!("http://127.0.0.1:{}", port);
        self.config["defaults"] = json!({ "openclaw": { "url": url } });
        self.next_steps
            .push("set defaults.openclaw.url to an address that the worker can reach".to_owned());
        if gateway["http"]["endpoints"]["responses"]["enabled"] != true {
            self.next_steps.push(
                "in OpenClaw, set gateway.http.endpoints.responses.enabled to true".to_owned(),
            );
        }
        if !matches!(gateway["auth"]["mode"].as_str(), Some("none" | "trusted-proxy")) {
            self.not_carried.push(
                "gateway.auth: that token gives the owner's tools. Use OpenClaw's trusted-proxy mode with `headers`, \
                 or set apiKey and allowOwnerTools: true in defaults.openclaw"
                    .to_owned(),
            );
        }
        if self.config["peers"].as_object().is_some_and(|peers| peers.len() > 1) {
            self.config["defaults"]["openclaw"]["shared"] = json!(true);
            self.next_steps.push(
                "these peers share OpenClaw's memory and files, as before; `shared: true` says so"
                    .to_owned(),
            );
        }
        self.not_carried.push("conversations and tasks: each peer starts new sessions".to_owned());
    }
}
