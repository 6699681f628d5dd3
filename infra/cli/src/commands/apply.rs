//! Makes a tenant's records and secrets match a config file.
//!
//! The steps are ordered so that no moment in between is unsafe, and so that running it again
//! finishes an apply that was cut short.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use domain::PeerName;
use domain::config::{Peer, TenantConfig};
use domain::token::{PeerSecret, Token};
use serde::Serialize;
use serde_json::{Value, json};
use store::secrets::{backend_secret, peer_secret};

use crate::config::{self, Desired, DesiredPeer, Exposure};
use crate::target::{Target, each};
use crate::terminal::{self, Output};

#[derive(Serialize)]
pub(crate) struct Applied {
    pub(crate) changes: Vec<String>,
    /// The tokens that were issued just now.
    tokens: BTreeMap<PeerName, Token>,
    url: String,
}

struct Plan {
    config: TenantConfig,
    changes: Vec<String>,
    keys: Vec<(String, Token)>,
    stale_keys: Vec<String>,
    peers: Vec<PeerChange>,
    removed: Vec<Peer>,
}

struct PeerChange {
    peer: Peer,
    token: TokenChange,
}

enum TokenChange {
    Keep,
    Set(Token),
    Issue(Token),
    Remove,
}

pub(crate) async fn run(target: &Target, file: &Path, dry_run: bool, out: Output) -> Result<()> {
    let applied = apply(target, Desired::load(file, &target.deployment)?, dry_run).await?;
    out.show(&applied, |applied| {
        let mut lines = applied.changes.clone();
        lines.push(match (lines.is_empty(), dry_run) {
            (true, _) => "Nothing changes.".to_owned(),
            (false, true) => "Nothing was applied.".to_owned(),
            (false, false) => "Applied. The functions follow within 30 s.".to_owned(),
        });
        lines.push(format!("\nBase URL: {}", applied.url));
        lines.extend(
            applied
                .tokens
                .iter()
                .map(|(peer, token)| format!("Token of {peer}: {}", token.reveal())),
        );
        let token = applied.tokens.values().next();
        lines.push(format!("\n{}", curl_line(&target.own_url(), token)));
        lines.join("\n")
    });
    Ok(())
}

pub(crate) fn curl_line(base_url: &str, token: Option<&Token>) -> String {
    let body = r#"{"jsonrpc":"2.0","id":1,"method":"SendMessage","params":{"message":{"role":"ROLE_USER","parts":[{"text":"Hello"}]}}}"#;
    let header = match token {
        Some(token) => format!("'Authorization: Bearer {}'", token.reveal().replace('\'', r"'\''")),
        None => r#""Authorization: Bearer $TOKEN""#.to_owned(),
    };
    format!("curl {base_url}a2a/v1 -H {header} -H 'Content-Type: application/json' -d '{body}'")
}

pub(crate) async fn apply(target: &Target, desired: Desired, dry_run: bool) -> Result<Applied> {
    let plan = plan(target, desired).await?;
    let mut applied = Applied {
        changes: plan.changes.clone(),
        tokens: BTreeMap::new(),
        url: target.base_url(&plan.config),
    };
    if dry_run || plan.changes.is_empty() {
        return Ok(applied);
    }
    let (store, tenant) = (&target.store, &target.tenant);
    if !plan.stale_keys.is_empty() {
        store.put_retired_keys(tenant, &plan.stale_keys).await?;
    }
    each("Removing peers", plan.removed, |peer| async move { remove_peer(target, &peer).await })
        .await?;
    each("Storing keys", plan.keys, |(name, key)| async move {
        Ok(store.secrets.put(&backend_secret(tenant, &name), key.reveal()).await?)
    })
    .await?;
    store.put_tenant(tenant, &plan.config).await?;
    let issued = each("Storing peers", plan.peers, |PeerChange { peer, token }| async move {
        match &token {
            TokenChange::Keep => {}
            TokenChange::Set(token) | TokenChange::Issue(token) => {
                target.set_secret(&peer.name, &PeerSecret::only(token.clone())).await?
            }
            TokenChange::Remove => store.secrets.delete(&peer_secret(tenant, &peer.name)).await?,
        }
        store.put_peer(tenant, &peer).await?;
        Ok(if let TokenChange::Issue(token) = token { Some((peer.name, token)) } else { None })
    });
    let cut_short =
        "some peers are stored; run `apply` again, and get their tokens with `peer token NAME`";
    applied.tokens = issued.await.context(cut_short)?.into_iter().flatten().collect();
    remove_keys(target, plan.stale_keys).await.context(cut_short)?;
    Ok(applied)
}

/// The secret goes first, which locks the peer out, and the record last, which ends the removal.
pub(crate) async fn remove_peer(target: &Target, peer: &Peer) -> Result<()> {
    target.store.secrets.delete(&peer_secret(&target.tenant, &peer.name)).await?;
    Ok(target.store.delete_peer(&target.tenant, peer).await?)
}

pub(crate) async fn remove_keys(target: &Target, names: Vec<String>) -> Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    let remove = |name: String| async move {
        Ok(target.store.secrets.delete(&backend_secret(&target.tenant, &name)).await?)
    };
    each("Removing keys", names, remove).await?;
    Ok(target.store.put_retired_keys(&target.tenant, &[]).await?)
}

/// Every backend key that the tenant may have in Secrets Manager.
pub(crate) async fn key_names(
    target: &Target,
    config: &TenantConfig,
    peers: &[Peer],
) -> Result<Vec<String>> {
    let mut names = target.store.retired_keys(&target.tenant).await?;
    let of_agents = config.agents.values().flat_map(|agent| agent.key.iter().chain(&agent.headers));
    names.extend(
        of_agents.chain(peers.iter().flat_map(|peer| &peer.settings.outbound_key)).cloned(),
    );
    Ok(names.into_iter().collect())
}

async fn plan(target: &Target, desired: Desired) -> Result<Plan> {
    let (store, tenant) = (&target.store, &target.tenant);
    let mut others = store.tenants().await?;
    let before = others.remove(tenant);
    let mut exposures = vec![desired.exposure(tenant)];
    for (name, config) in others.iter().filter(|(_, config)| Exposure::concerns(config)) {
        exposures.push(Exposure::of(name, config, &store.peers(name).await?));
    }
    config::check_sharing(&exposures)?;

    let Desired { mut config, peers: wanted, keys } = desired;
    let mut changes = config_changes(before.as_ref(), &config);
    let before = before.unwrap_or_default();
    config.revision = store.now().0.max(before.revision + 1);

    let existing = store.peers(tenant).await?;
    let mut stale_keys = key_names(target, &before, &existing).await?;
    stale_keys.retain(|name| !keys.contains_key(name));
    changes
        .extend(stale_keys.iter().map(|name| format!("- secret {}", backend_secret(tenant, name))));
    let compare = |(name, key): (String, Token)| async move {
        let stored = store.secrets.get(&backend_secret(tenant, &name)).await?;
        Ok((stored.as_deref() != Some(key.reveal())).then_some((name, key)))
    };
    let keys: Vec<_> = each("Reading keys", keys.into_iter().collect(), compare)
        .await?
        .into_iter()
        .flatten()
        .collect();
    changes
        .extend(keys.iter().map(|(name, _)| format!("~ secret {}", backend_secret(tenant, name))));

    let mut existing: BTreeMap<_, _> =
        existing.into_iter().map(|peer| (peer.name.clone(), peer)).collect();
    let (mut peers, mut keeping_tokens) = (Vec::new(), BTreeSet::new());
    for (name, wanted) in wanted {
        let old = existing.remove(&name);
        let mut change = peer_change(target, name, wanted, old.as_ref());
        if matches!(change.token, TokenChange::Keep) {
            keeping_tokens.insert(change.peer.name.clone());
        }
        let described = describe(
            &format!("peer {}", change.peer.name),
            old.map(|old| json!(old)),
            Some(json!(change.peer)),
        );
        if let Some(described) = described {
            changes.push(described.replace("appliedToken", "token"));
            change.peer.settings.revision = config.revision;
            peers.push(change);
        }
    }
    let unshared = |change| ensure_unshared(target, change, &keeping_tokens);
    each("", peers.iter().collect(), unshared).await?;
    changes.extend(existing.keys().map(|name| format!("- peer {name}")));
    Ok(Plan { config, changes, keys, stale_keys, peers, removed: existing.into_values().collect() })
}

/// The file's tokens differ from each other, but one may be in another peer's secret already.
async fn ensure_unshared(
    target: &Target,
    change: &PeerChange,
    keeping_tokens: &BTreeSet<PeerName>,
) -> Result<()> {
    let TokenChange::Set(token) = &change.token else { return Ok(()) };
    let recorded = target.store.token_owner(&target.tenant, token).await?.map(|owner| owner.peer);
    for other in recorded.into_iter().chain(token.named_peer()) {
        ensure!(
            !keeping_tokens.contains(&other)
                || !target.secret(&other).await?.accepts(token, target.store.now()),
            "peers.{}.token: {other} has the same token; choose another, or end that one with `a2a-gateway peer rotate {other} --now`",
            change.peer.name
        );
    }
    Ok(())
}

/// Only a `token` that differs from the last one applied replaces the secret, so applying the same
/// file again never undoes a rotation or a revocation.
fn peer_change(
    target: &Target,
    name: PeerName,
    DesiredPeer { mut settings, token }: DesiredPeer,
    old: Option<&Peer>,
) -> PeerChange {
    let was_inbound = old.is_some_and(|old| old.settings.inbound);
    let last_applied =
        old.filter(|_| was_inbound).and_then(|old| old.settings.applied_token.clone());
    settings.revision = old.map_or(0, |old| old.settings.revision);
    settings.applied_token = token.as_ref().map(Token::digest).or(last_applied.clone());
    let token = match token {
        _ if !settings.inbound && was_inbound => TokenChange::Remove,
        Some(token) if settings.applied_token != last_applied => TokenChange::Set(token),
        None if settings.inbound && !was_inbound => {
            TokenChange::Issue(target.store.issue_token(&name))
        }
        _ => TokenChange::Keep,
    };
    settings.applied_token.take_if(|_| !settings.inbound);
    let epoch = old.map_or_else(|| target.store.stamp(), |old| old.epoch);
    PeerChange { peer: Peer { name, epoch, settings }, token }
}

fn config_changes(before: Option<&TenantConfig>, after: &TenantConfig) -> Vec<String> {
    let settings = |config: &TenantConfig| {
        json!(TenantConfig { revision: 0, agents: BTreeMap::new(), ..config.clone() })
    };
    let agent = |config: Option<&TenantConfig>, id| Some(json!(config?.agents.get(id)?));
    let ids: BTreeSet<_> =
        before.iter().flat_map(|it| it.agents.keys()).chain(after.agents.keys()).collect();
    let agents = ids.into_iter().filter_map(|id| {
        describe(&format!("agent {id}"), agent(before, id), agent(Some(after), id))
    });
    describe("settings", before.map(settings), Some(settings(after)))
        .into_iter()
        .chain(agents)
        .collect()
}

/// `+ what`, `- what`, `~ what: the fields that differ`, or nothing.
fn describe(what: &str, before: Option<Value>, after: Option<Value>) -> Option<String> {
    match (before, after) {
        (None, _) => Some(format!("+ {what}")),
        (_, None) => Some(format!("- {what}")),
        (Some(before), Some(after)) => {
            let fields = after.as_object()?.iter().filter(|(name, value)| before[name] != **value);
            let fields = terminal::list(fields.map(|(name, _)| name));
            (!fields.is_empty()).then(|| format!("~ {what}: {fields}"))
        }
    }
}
