//! Turns the A2A settings of an openclaw.json into a config of ours.

mod include;
mod routing;

use std::path::Path;

use anyhow::{Context, Result};
use domain::token::Token;
use serde::Serialize;
use serde_json::{Map, Value, json};

use self::routing::{canonical, own_id};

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
    let source = include::load(path)?;
    let channel = source["channels"]["a2a"].as_object();
    let channel =
        channel.with_context(|| format!("{} has no channels.a2a block", path.display()))?;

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
    let roster = routing::roster(&source)?;
    import.agents(&source, &roster)?;
    import.bindings(&source)?;
    import.exposure(channel, &roster);
    import.server(&source);
    Ok(import)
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

    /// OpenClaw exposes every agent by default and we only one, so the list is written out.
    fn exposure(&mut self, channel: &Map<String, Value>, roster: &[(String, &Value)]) {
        let listed =
            channel.get("exposeAgents").and_then(Value::as_array).filter(|it| !it.is_empty());
        let mut exposed: Vec<_> = roster.iter().filter(|_| listed.is_none()).collect();
        for name in listed.into_iter().flatten() {
            match roster
                .iter()
                .find(|(id, _)| *id == canonical(name.as_str().unwrap_or_default(), ""))
            {
                Some(agent) => exposed.push(agent),
                None => self.not_carried.push(format!("exposeAgents: there is no agent {name}")),
            }
        }
        let name = exposed
            .first()
            .and_then(|(_, entry)| entry["name"].as_str().or(entry["identity"]["name"].as_str()));
        self.config["name"] = json!(name.unwrap_or("OpenClaw"));
        self.config["exposeAgents"] = exposed.iter().map(|(id, _)| own_id(id)).collect();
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
