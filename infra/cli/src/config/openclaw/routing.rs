//! Which agent OpenClaw gives each A2A peer, by its own rules.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use domain::ContextId;
use serde_json::{Value, json};

use super::Import;
use crate::config::text;

/// OpenClaw has this agent whether or not it is listed.
const MAIN: &str = "main";

/// An agent's or account's id as OpenClaw spells it, or `fallback` if nothing of it is left.
pub(super) fn canonical(name: &str, fallback: &str) -> String {
    let name = name.trim().to_lowercase();
    let pieces = name.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c));
    let joined = pieces.filter(|piece| !piece.is_empty()).collect::<Vec<_>>().join("-");
    let is_canonical = joined == name && !name.starts_with('-');
    let id = domain::text::cut(if is_canonical { &joined } else { joined.trim_matches('-') }, 64);
    if id.is_empty() { fallback } else { id }.to_owned()
}

/// The id of that agent here, which cannot start with `_`.
pub(super) fn own_id(id: &str) -> String {
    if id.starts_with('_') { format!("agent{id}") } else { id.to_owned() }
}

/// The agents by id, from the keyed form or else the older list.
pub(super) fn roster(source: &Value) -> Result<Vec<(String, &Value)>> {
    let agents = &source["agents"];
    let named: Vec<_> = match agents["entries"].as_object() {
        Some(entries) => entries.iter().map(|(id, entry)| (json!(id), entry)).collect(),
        None => agents["list"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| (it["id"].clone(), it))
            .collect(),
    };
    let mut roster = Vec::new();
    for (id, entry) in named {
        roster.push((
            canonical(&expanded(&id, "agents")?.context("agents: one has no id")?, MAIN),
            entry,
        ));
    }
    let own: BTreeSet<_> = roster.iter().map(|(id, _)| own_id(id)).collect();
    ensure!(own.len() == roster.len(), "agents: two have the same id; rename one");
    Ok(if roster.is_empty() { vec![(MAIN.to_owned(), &Value::Null)] } else { roster })
}

/// A name that decides a route. It is no secret, and a guess could send a peer to another agent,
/// so a `${VAR}` in it must be set.
fn expanded(value: &Value, place: &str) -> Result<Option<String>> {
    let mut value = value.clone();
    text::substitute(&mut value, place)?;
    Ok(match value {
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    })
}

/// Whom a binding of the A2A channel is for.
enum Audience {
    Peer(String),
    /// Everyone without a closer binding. A lower tier wins.
    Rest {
        tier: u8,
    },
    Nobody(&'static str),
}

fn audience(binding: &Value, place: &str) -> Result<Audience> {
    let rule = &binding["match"];
    let account = expanded(&rule["accountId"], place)?.unwrap_or_default();
    let kind = expanded(&rule["peer"]["kind"], place)?.map(|kind| kind.to_lowercase());
    let is_set =
        |it: &Value| it.as_str().is_some_and(|it| !it.trim().is_empty()) || !it[0].is_null();
    Ok(match expanded(&rule["peer"]["id"], place)? {
        _ if binding["type"] == "acp" => Audience::Nobody("one of type acp routes no A2A peer"),
        _ if ["guildId", "teamId", "roles"].iter().any(|key| is_set(&rule[key])) => {
            Audience::Nobody("A2A peers have no guild, team or roles")
        }
        _ if account != "*" && canonical(&account, "default") != "default" => {
            Audience::Nobody("the A2A channel has only the default account")
        }
        _ if rule["peer"].is_null() => Audience::Rest { tier: if account == "*" { 2 } else { 1 } },
        _ if !matches!(kind.as_deref(), Some("direct" | "dm")) => {
            Audience::Nobody("A2A peers are only direct")
        }
        Some(peer) if peer == "*" => Audience::Rest { tier: 0 },
        Some(peer) => Audience::Peer(peer),
        None => Audience::Nobody("its peer has no id"),
    })
}

impl Import {
    pub(super) fn agents(&mut self, source: &Value, roster: &[(String, &Value)]) -> Result<()> {
        roster.iter().for_each(|(id, _)| self.add_agent(id));
        let agents = &source["agents"];
        let system =
            expanded(&agents["defaults"]["systemAgent"]["agentId"], "agents.defaults.systemAgent");
        let marked = roster
            .iter()
            .find(|(_, entry)| entry["default"] == true && agents["ownership"] != "explicit");
        let default = match (marked, roster) {
            (Some((id, _)), _) | (None, [(id, _)]) => Some(id.clone()),
            _ => system?
                .map(|id| canonical(&id, MAIN))
                .filter(|id| roster.iter().any(|it| it.0 == *id)),
        };
        if let Some(id) = default {
            self.config["defaultAgent"] = json!(own_id(&id));
        }
        Ok(())
    }

    fn add_agent(&mut self, id: &str) {
        self.config["agents"][own_id(id)] = json!({ "backend": "openclaw", "agent": id });
    }

    /// In OpenClaw the first binding of a tier wins, and a wider tier is only a fallback.
    pub(super) fn bindings(&mut self, source: &Value) -> Result<()> {
        let bindings = &source["bindings"];
        ensure!(bindings.is_null() || bindings.is_array(), "bindings: expected a list, in [ ]");
        let (mut bound, mut carried, mut fallbacks) = (BTreeSet::new(), Vec::new(), Vec::new());
        for (index, binding) in bindings.as_array().into_iter().flatten().enumerate() {
            let place = format!("bindings[{index}]");
            ensure!(binding.is_object(), "{place}: expected an object, in {{ }}");
            let channel = expanded(&binding["match"]["channel"], &place)?;
            if !channel.is_some_and(|channel| channel.eq_ignore_ascii_case("a2a")) {
                continue;
            }
            let id = canonical(&expanded(&binding["agentId"], &place)?.unwrap_or_default(), MAIN);
            let (audience, agent) = (audience(binding, &place)?, own_id(&id));
            if id == MAIN && !matches!(audience, Audience::Nobody(_)) {
                self.add_agent(MAIN);
            }
            let skipped = match audience {
                Audience::Nobody(why) => why,
                _ if self.config["agents"].get(&agent).is_none() => {
                    "its agent does not exist, so its peers now reach the agent that they would without it"
                }
                Audience::Rest { tier } => {
                    fallbacks.push((tier, agent));
                    continue;
                }
                Audience::Peer(peer) if !self.has_peer(&peer) => {
                    "it names no configured peer and context"
                }
                Audience::Peer(peer) if !bound.insert(peer.clone()) => "an earlier binding wins",
                Audience::Peer(peer) => {
                    carried.push(json!({ "peer": peer, "agent": agent }));
                    continue;
                }
            };
            self.not_carried.push(format!("{place}: {skipped}"));
        }
        if let Some((_, agent)) = fallbacks.into_iter().min_by_key(|(tier, _)| *tier) {
            self.config["defaultAgent"] = json!(agent);
        }
        let peers = self.config["peers"].as_object().into_iter().flat_map(|peers| peers.keys());
        let unbound = domain::text::list(peers.filter(|name| !bound.contains(*name)));
        if self.config.get("defaultAgent").is_none() && !unbound.is_empty() {
            self.next_steps.push(format!("set defaultAgent, or bind these peers: {unbound}"));
        }
        self.config["bindings"] = carried.into();
        Ok(())
    }

    /// `peer` is a name, or NAME:CONTEXT.
    fn has_peer(&self, peer: &str) -> bool {
        let (name, context) = peer.split_once(':').unwrap_or((peer, "any"));
        self.config["peers"].get(name).is_some() && context.parse::<ContextId>().is_ok()
    }
}
