//! Compares a config file with what is stored. This changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use domain::audit::{AuditKind, AuditRecord};
use domain::config::{Agent, Peer, PeerSettings, TenantConfig};
use domain::sharing::{Exposure, check_sharing};
use domain::text::list;
use domain::token::Token;
use domain::{AgentId, Epoch, PeerName, Tenant};
use serde_json::{Value, json};

use super::cards::CardChanges;
use super::keys::KeyChanges;
use super::{ControlError, Operator, refuse, several_at_once};
use crate::ports::key_secret;
use crate::store::Lock;

/// What a config file asks for, checked and with its defaults filled in.
#[derive(Clone)]
pub struct DesiredTenant {
    /// The only tenant that it may be applied to, if it names one.
    pub name: Option<Tenant>,
    pub config: TenantConfig,
    pub peers: BTreeMap<PeerName, DesiredPeer>,
    /// Backend keys and outbound tokens, by the names that the records use.
    pub keys: BTreeMap<String, Token>,
    /// The gateway's own URL, which a signed card names unless another is advertised.
    pub origin: String,
}

#[derive(Clone)]
pub struct DesiredPeer {
    pub settings: PeerSettings,
    /// Unset if the gateway is to issue one, or if the peer has only an identity.
    pub token: Option<Token>,
}

impl DesiredPeer {
    /// Whether it will have a static token.
    pub fn has_token(&self) -> bool {
        self.settings.inbound && (self.token.is_some() || self.settings.identity.is_none())
    }
}

/// What [`Operator::apply`] would change.
pub struct Plan {
    pub config: TenantConfig,
    /// One line for each change, as in `+ peer buyer`.
    pub changes: Vec<String>,
    /// What it removes for good, as in `peer buyer`.
    pub removals: Vec<String>,
    /// The agents that it removes or moves. Their tasks that have not started fail.
    pub replaced: Vec<AgentId>,
    /// As it was before the rest was read.
    pub(super) lock: Lock,
    pub(super) before: TenantConfig,
    pub(super) keys: KeyChanges,
    pub(super) cards: CardChanges,
    /// The agents that get another address or key, or are removed, as they were.
    pub(super) retired: BTreeMap<AgentId, Agent>,
    pub(super) peers: Vec<PeerChange>,
    pub(super) removed: Vec<Peer>,
    /// The peers that lose a grant, as they were but without it.
    pub(super) narrowed: Vec<Peer>,
}

pub(super) struct PeerChange {
    pub(super) peer: Peer,
    pub(super) token: TokenChange,
}

pub(super) enum TokenChange {
    Keep,
    Set(Token),
    Issue(Token),
    Remove,
}

impl Plan {
    /// The agents that each peer which changes is to reach.
    pub fn reach(&self) -> BTreeMap<&PeerName, BTreeSet<&AgentId>> {
        let inbound = self.peers.iter().map(|it| &it.peer).filter(|it| it.settings.inbound);
        inbound.map(|peer| (&peer.name, self.config.reachable(peer))).collect()
    }

    /// [`Self::changes`], and then [`Self::reach`] in words.
    pub fn lines(&self) -> Vec<String> {
        let reach = self.reach().into_iter().map(|(peer, agents)| {
            let label = |id| match self.config.default_agent.as_ref() == Some(id) {
                true => format!("{id} (the default agent)"),
                false => id.to_string(),
            };
            format!("Peer {peer} reaches {}.", list(agents.into_iter().map(label)))
        });
        self.changes.iter().cloned().chain(reach).collect()
    }

    /// What the audit is to say of it. Tokens that it changes have a record of their own kind.
    pub(super) fn records(&self) -> Vec<AuditRecord> {
        let (before, after) = (&self.before.agents, &self.config.agents);
        let ids: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let has_changed =
            |id: &&AgentId| before.get(id) != after.get(id) || self.retired.contains_key(id);
        let peers = self.peers.iter().map(|it| &it.peer).chain(&self.removed);
        let applied = AuditRecord {
            peers: peers.map(|it| it.name.clone()).collect(),
            agents: ids.into_iter().filter(has_changed).cloned().collect(),
            changes: self.lines(),
            ..AuditRecord::new(AuditKind::Apply, "applied")
        };
        let with_tokens = self.peers.iter().filter(|it| !matches!(it.token, TokenChange::Keep));
        let with_tokens = with_tokens
            .map(|it| &it.peer)
            .chain(self.removed.iter().filter(|it| it.settings.inbound));
        let peers: Vec<_> = with_tokens.map(|it| it.name.clone()).collect();
        let tokens = (!peers.is_empty()).then(|| AuditRecord {
            peers,
            ..AuditRecord::new(AuditKind::Token, "changed by apply")
        });
        [applied].into_iter().chain(tokens).collect()
    }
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
    /// Waits first for any other command that is changing the tenant.
    pub async fn plan(&self, desired: DesiredTenant) -> Result<Plan, ControlError> {
        let (store, tenant) = (&self.engine.store, &self.tenant);
        if let Some(name) = desired.name.as_ref().filter(|name| *name != tenant) {
            return refuse(format!(
                "the file is for the tenant {name}, not {tenant}; leave out --tenant"
            ));
        }
        let lock = self.wait_for_lock().await?;
        let mut others = store.configs.all().await?;
        let before = others.remove(tenant);
        let mut exposures = vec![desired.exposure(tenant)];
        for (name, config) in others.iter().filter(|(_, config)| Exposure::concerns(config)) {
            exposures.push(Exposure::of(name, config, &store.peers.all(name).await?));
        }
        check_sharing(&exposures).map_err(ControlError::Refused)?;

        let DesiredTenant { mut config, peers: wanted, keys, origin, .. } = desired;
        let mut changes = config_changes(before.as_ref(), &config);
        let before = before.unwrap_or_default();
        config.revision = self.engine.now().0.max(before.revision + 1);

        let existing = self.peers().await?;
        let mut keys = self.key_changes(&before, &existing, keys).await?;
        let retired = retire_agents(&before, &mut config, &mut keys);
        for (name, approver) in &mut config.approvers {
            let old = before.approvers.get(name).filter(|old| {
                (&old.agents, &old.key) == (&approver.agents, &approver.key)
                    && !keys.changes(&old.key)
            });
            approver.since = old.map_or(config.revision, |old| old.since);
        }
        changes.extend(keys.lines(|name| key_secret(tenant, name)));
        let cards = self.card_changes(&config, &origin).await?;
        changes.extend(cards.line());

        let mut existing: BTreeMap<_, _> =
            existing.into_iter().map(|peer| (peer.name.clone(), peer)).collect();
        let (mut peers, mut narrowed, mut keeping_tokens) =
            (Vec::new(), Vec::new(), BTreeSet::new());
        for (name, wanted) in wanted {
            let (old, label) = (existing.remove(&name), format!("peer {name}"));
            let mut change = self.peer_change(name, wanted, old.as_ref());
            if matches!(change.token, TokenChange::Keep) {
                keeping_tokens.insert(change.peer.name.clone());
            }
            narrowed
                .extend(old.as_ref().and_then(|old| old.within(&config.reachable(&change.peer))));
            let moved_at = first_unknown_move(&config, &change.peer);
            // Unless its agent moves now, an earlier apply stopped before this peer.
            let is_unfinished = old.as_ref().is_some_and(|old| old.settings.is_changing)
                || moved_at.is_some_and(|at| at < config.revision);
            let line = describe(&label, old.map(|old| json!(old)), Some(json!(change.peer)))
                .or_else(|| is_unfinished.then(|| format!("~ {label}")));
            if line.is_some() || moved_at.is_some() {
                changes.extend(line.map(|line| line.replace("appliedToken", "token")));
                change.peer.settings.revision = config.revision;
                peers.push(change);
            }
        }
        several_at_once(peers.iter().map(|it| self.ensure_unshared(it, &keeping_tokens))).await?;

        let mut removals: Vec<_> = existing.keys().map(|name| format!("peer {name}")).collect();
        let loses_token =
            |it: &&PeerChange| matches!(it.token, TokenChange::Remove) && it.peer.settings.inbound;
        let losing = peers.iter().filter(loses_token).map(|it| &it.peer.name);
        removals.extend(losing.map(|name| format!("the static token of peer {name}")));
        changes.extend(removals.iter().map(|peer| format!("- {peer}")));
        // An apply was cut short after it had removed a peer.
        if changes.is_empty() && before.issuers != config.issuers {
            changes.push("~ settings: issuers".to_owned());
        }
        let gone = before.agents.keys().filter(|id| !config.agents.contains_key(id));
        removals.extend(gone.map(|id| format!("agent {id}")));
        removals.extend(cards.end_signing().then(|| "the keys that sign its cards".to_owned()));
        let is_replaced =
            |id: &&AgentId| config.agents.get(id).is_none_or(|it| it.since == config.revision);
        let replaced = before.agents.keys().filter(is_replaced).cloned().collect();
        let removed = existing.into_values().collect();
        Ok(Plan {
            config,
            changes,
            removals,
            replaced,
            lock,
            before,
            keys,
            cards,
            retired,
            peers,
            removed,
            narrowed,
        })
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
    fn peer_change(&self, name: PeerName, desired: DesiredPeer, old: Option<&Peer>) -> PeerChange {
        let was_inbound = old.is_some_and(|old| old.settings.inbound);
        let had_token = old.is_some_and(|old| old.settings.has_token());
        let has_token = desired.has_token();
        let DesiredPeer { mut settings, token } = desired;
        let last_applied =
            old.filter(|_| had_token).and_then(|old| old.settings.applied_token.clone());
        settings.revision = old.map_or(0, |old| old.settings.revision);
        settings.applied_token = token.as_ref().map(Token::digest).or(last_applied.clone());
        let token = match token {
            _ if (had_token && !has_token) || (was_inbound && !settings.inbound) => {
                TokenChange::Remove
            }
            Some(token) if settings.applied_token != last_applied => TokenChange::Set(token),
            None if has_token && !had_token => TokenChange::Issue(self.engine.issue_token(&name)),
            _ => TokenChange::Keep,
        };
        settings.applied_token.take_if(|_| !has_token);
        let epoch = old.map_or_else(|| Epoch(self.engine.ports.random.id()), |old| old.epoch);
        PeerChange { peer: Peer { name, epoch, settings }, token }
    }
}

/// The revision in which an agent of the peer's first moved since the peer's record was written.
fn first_unknown_move(config: &TenantConfig, peer: &Peer) -> Option<u64> {
    let reached = config.reachable(peer).into_iter().map(|id| &config.agents[id]);
    reached.filter(|agent| !peer.knows(agent)).map(|agent| agent.since).min()
}

/// Dates the agents of `after`, and returns those of `before` that their runs must go on with.
fn retire_agents(
    before: &TenantConfig,
    after: &mut TenantConfig,
    keys: &mut KeyChanges,
) -> BTreeMap<AgentId, Agent> {
    let (revision, mut retired) = (after.revision, before.agents.clone());
    for (id, agent) in &mut after.agents {
        let old = before.agents.get(id).filter(|old| old.backend.has_address_of(&agent.backend));
        agent.since = old.map_or(revision, |old| old.since);
        if old.is_some_and(|old| !keys.differ(old, agent)) {
            retired.remove(id);
        }
    }
    retired.values_mut().for_each(|agent| keys.set_aside(agent, revision));
    retired
}

fn config_changes(before: Option<&TenantConfig>, after: &TenantConfig) -> Vec<String> {
    // What follows from the peers is left to their lines.
    let settings = |config: &TenantConfig| {
        let mut issuers = config.issuers.clone();
        issuers.values_mut().for_each(|issuer| issuer.peers.clear());
        let (revision, takes_only_jwts, agents, approvers) = Default::default();
        json!(TenantConfig {
            revision,
            takes_only_jwts,
            agents,
            approvers,
            issuers,
            ..config.clone()
        })
    };
    let agent = |config: Option<&TenantConfig>, id| {
        Some(json!(Agent { since: 0, ..config?.agents.get(id)?.clone() }))
    };
    let ids: BTreeSet<_> =
        before.iter().flat_map(|it| it.agents.keys()).chain(after.agents.keys()).collect();
    let agents = ids.into_iter().filter_map(|id| {
        describe(&format!("agent {id}"), agent(before, id), agent(Some(after), id))
    });
    let approver = |config: Option<&TenantConfig>, name| {
        config?.approvers.get(name).map(|it| json!({ "agents": it.agents, "notify": it.key }))
    };
    let names: BTreeSet<_> =
        before.into_iter().chain([after]).flat_map(|it| it.approvers.keys()).collect();
    let approvers = names.into_iter().filter_map(|name| {
        describe(&format!("approver {name}"), approver(before, name), approver(Some(after), name))
    });
    describe("settings", before.map(settings), Some(settings(after)))
        .into_iter()
        .chain(agents)
        .chain(approvers)
        .collect()
}

/// `+ what`, `- what`, `~ what: the fields that differ`, or nothing.
fn describe(what: &str, before: Option<Value>, after: Option<Value>) -> Option<String> {
    match (before, after) {
        (None, _) => Some(format!("+ {what}")),
        (_, None) => Some(format!("- {what}")),
        (Some(before), Some(after)) => {
            // A field that has its default value may be left out of either.
            let names: BTreeSet<_> =
                before.as_object()?.keys().chain(after.as_object()?.keys()).collect();
            let fields = list(names.into_iter().filter(|name| before[name] != after[name]));
            (!fields.is_empty()).then(|| format!("~ {what}: {fields}"))
        }
    }
}
