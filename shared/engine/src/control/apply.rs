//! Makes a tenant's records and secrets match a config file, or removes them all.
//!
//! The steps are ordered so that no moment in between is unsafe, and so that running it again
//! finishes an apply that was cut short.

use std::collections::{BTreeMap, BTreeSet};

use domain::config::{Peer, PeerSettings, TenantConfig};
use domain::sharing::{Exposure, check_sharing};
use domain::text::list;
use domain::token::{PeerSecret, Token};
use domain::{Epoch, PeerName, Tenant};
use serde_json::{Value, json};

use super::{ControlError, Operator, refuse, several_at_once};
use crate::ServiceError;
use crate::ports::{key_secret, token_secret};

/// What a config file asks for, checked and with its defaults filled in.
pub struct DesiredTenant {
    pub config: TenantConfig,
    pub peers: BTreeMap<PeerName, DesiredPeer>,
    /// Backend keys and outbound tokens, by the names that the records use.
    pub keys: BTreeMap<String, Token>,
}

pub struct DesiredPeer {
    pub settings: PeerSettings,
    /// Unset if the gateway is to issue one.
    pub token: Option<Token>,
}

/// What [`Operator::apply`] would change.
pub struct Plan {
    pub config: TenantConfig,
    /// One line for each change, as in `+ peer buyer`.
    pub changes: Vec<String>,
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

impl DesiredTenant {
    /// Which of its peers would reach servers that keep memory across sessions.
    pub fn exposure(&self, tenant: &Tenant) -> Exposure {
        let peer = |(name, it): (&PeerName, &DesiredPeer)| Peer {
            name: name.clone(),
            epoch: Epoch::default(),
            settings: it.settings.clone(),
        };
        Exposure::of(tenant, &self.config, &self.peers.iter().map(peer).collect::<Vec<_>>())
    }
}

impl Operator {
    /// Compares `desired` with what is stored. This changes nothing.
    pub async fn plan(&self, desired: DesiredTenant) -> Result<Plan, ControlError> {
        let (store, tenant) = (&self.engine.store, &self.tenant);
        let mut others = store.configs.all().await?;
        let before = others.remove(tenant);
        let mut exposures = vec![desired.exposure(tenant)];
        for (name, config) in others.iter().filter(|(_, config)| Exposure::concerns(config)) {
            exposures.push(Exposure::of(name, config, &store.peers.all(name).await?));
        }
        check_sharing(&exposures).map_err(ControlError::Refused)?;

        let DesiredTenant { mut config, peers: wanted, keys } = desired;
        let mut changes = config_changes(before.as_ref(), &config);
        let before = before.unwrap_or_default();
        config.revision = self.engine.now().0.max(before.revision + 1);

        let existing = self.peers().await?;
        let mut stale_keys = self.key_names(&before, &existing).await?;
        stale_keys.retain(|name| !keys.contains_key(name));
        changes
            .extend(stale_keys.iter().map(|name| format!("- secret {}", key_secret(tenant, name))));
        let keys = self.changed_keys(keys).await?;
        changes
            .extend(keys.iter().map(|(name, _)| format!("~ secret {}", key_secret(tenant, name))));

        let mut existing: BTreeMap<_, _> =
            existing.into_iter().map(|peer| (peer.name.clone(), peer)).collect();
        let (mut peers, mut keeping_tokens) = (Vec::new(), BTreeSet::new());
        for (name, wanted) in wanted {
            let (old, label) = (existing.remove(&name), format!("peer {name}"));
            let mut change = self.peer_change(name, wanted, old.as_ref());
            if matches!(change.token, TokenChange::Keep) {
                keeping_tokens.insert(change.peer.name.clone());
            }
            if let Some(line) =
                describe(&label, old.map(|old| json!(old)), Some(json!(change.peer)))
            {
                changes.push(line.replace("appliedToken", "token"));
                change.peer.settings.revision = config.revision;
                peers.push(change);
            }
        }
        several_at_once(peers.iter().map(|it| self.ensure_unshared(it, &keeping_tokens))).await?;
        changes.extend(existing.keys().map(|name| format!("- peer {name}")));
        Ok(Plan {
            config,
            changes,
            keys,
            stale_keys,
            peers,
            removed: existing.into_values().collect(),
        })
    }

    /// Carries out a plan, and returns the tokens that it issued.
    pub async fn apply(&self, plan: &Plan) -> Result<BTreeMap<PeerName, Token>, ControlError> {
        if plan.changes.is_empty() {
            return Ok(BTreeMap::new());
        }
        let (store, tenant) = (&self.engine.store, &self.tenant);
        if !plan.stale_keys.is_empty() {
            store.configs.put_retired_keys(tenant, &plan.stale_keys).await?;
        }
        self.with_progress("Removing peers", plan.removed.iter().map(|it| self.remove_peer(it)))
            .await?;
        let put_key = async |(name, key): &(String, Token)| {
            self.secrets.put(&key_secret(tenant, name), key.reveal()).await
        };
        self.with_progress("Storing keys", plan.keys.iter().map(put_key)).await?;
        store.configs.put(tenant, &plan.config).await?;

        let peers = plan.peers.iter().map(|change| self.put_peer(change));
        self.with_progress("Storing peers", peers).await.map_err(ControlError::CutShort)?;
        self.remove_keys(&plan.stale_keys).await.map_err(ControlError::CutShort)?;
        let issued = plan.peers.iter().filter_map(|PeerChange { peer, token }| match token {
            TokenChange::Issue(token) => Some((peer.name.clone(), token.clone())),
            _ => None,
        });
        Ok(issued.collect())
    }

    /// Removes the tenant with its peers and secrets. Its tasks expire by themselves.
    pub async fn remove_tenant(&self) -> Result<(), ControlError> {
        let (config, peers) = (self.config().await?, self.peers().await?);
        // Without the tenant's agents and keys, nobody could stop these runs.
        self.cancel_unfinished().await?;
        self.remove_keys(&self.key_names(&config, &peers).await?).await?;
        self.with_progress("Removing peers", peers.iter().map(|it| self.remove_peer(it))).await?;
        self.engine.store.peers.delete_token_records(&self.tenant).await?;
        Ok(self.engine.store.configs.delete(&self.tenant).await?)
    }

    async fn put_peer(&self, PeerChange { peer, token }: &PeerChange) -> Result<(), ServiceError> {
        match token {
            TokenChange::Keep => {}
            TokenChange::Set(token) | TokenChange::Issue(token) => {
                self.put_secret(&peer.name, &PeerSecret::only(token.clone())).await?
            }
            TokenChange::Remove => {
                self.secrets.delete(&token_secret(&self.tenant, &peer.name)).await?
            }
        }
        self.engine.store.peers.put(&self.tenant, peer).await
    }

    async fn remove_keys(&self, names: &[String]) -> Result<(), ServiceError> {
        if names.is_empty() {
            return Ok(());
        }
        let remove =
            async |name: &String| self.secrets.delete(&key_secret(&self.tenant, name)).await;
        self.with_progress("Removing keys", names.iter().map(remove)).await?;
        self.engine.store.configs.clear_retired_keys(&self.tenant).await
    }

    /// Every backend key that the tenant may have a secret for.
    async fn key_names(
        &self,
        config: &TenantConfig,
        peers: &[Peer],
    ) -> Result<Vec<String>, ServiceError> {
        let mut names = self.engine.store.configs.retired_keys(&self.tenant).await?;
        let of_agents =
            config.agents.values().flat_map(|agent| agent.key.iter().chain(&agent.headers));
        names.extend(
            of_agents.chain(peers.iter().flat_map(|peer| &peer.settings.outbound_key)).cloned(),
        );
        Ok(names.into_iter().collect())
    }

    /// Those of `keys` that differ from their secrets.
    async fn changed_keys(
        &self,
        keys: BTreeMap<String, Token>,
    ) -> Result<Vec<(String, Token)>, ServiceError> {
        let compare = async |(name, key): (String, Token)| {
            let stored = self.engine.ports.secrets.get(&key_secret(&self.tenant, &name)).await;
            stored.map(|it| (it.as_deref() != Some(key.reveal())).then_some((name, key)))
        };
        let compared = self.with_progress("Reading keys", keys.into_iter().map(compare)).await?;
        Ok(compared.into_iter().flatten().collect())
    }

    /// The file's tokens differ from each other, but one may be in another peer's secret already.
    async fn ensure_unshared(
        &self,
        change: &PeerChange,
        keeping_tokens: &BTreeSet<PeerName>,
    ) -> Result<(), ControlError> {
        let TokenChange::Set(token) = &change.token else { return Ok(()) };
        let recorded = self.engine.store.peers.token_owner(&self.tenant, token).await?;
        for other in recorded.map(|owner| owner.peer).into_iter().chain(token.named_peer()) {
            if keeping_tokens.contains(&other)
                && self.secret(&other).await?.accepts(token, self.engine.now())
            {
                return refuse(format!(
                    "peers.{}.token: {other} has the same token; choose another, or end that one with `a2a-gateway peer rotate {other} --now`",
                    change.peer.name
                ));
            }
        }
        Ok(())
    }

    /// Only a `token` that differs from the last one applied replaces the secret, so applying the
    /// same file again never undoes a rotation or a revocation.
    fn peer_change(
        &self,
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
                TokenChange::Issue(self.engine.issue_token(&name))
            }
            _ => TokenChange::Keep,
        };
        settings.applied_token.take_if(|_| !settings.inbound);
        let epoch = old.map_or_else(|| Epoch(self.engine.ports.random.id()), |old| old.epoch);
        PeerChange { peer: Peer { name, epoch, settings }, token }
    }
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
            let fields = list(fields.map(|(name, _)| name));
            (!fields.is_empty()).then(|| format!("~ {what}: {fields}"))
        }
    }
}
