//! Makes a tenant's records and secrets match a [`Plan`], or removes them all.
//!
//! The steps are ordered so that no moment in between is unsafe, and so that running a command
//! again finishes one that was cut short.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use domain::approval::Approval;
use domain::audit::{AuditKind, AuditRecord};
use domain::config::{Peer, TenantConfig};
use domain::token::{PeerSecret, Token};
use domain::{Head, PeerName};

use super::plan::{PeerChange, Plan, TokenChange};
use super::{ControlError, Operator};
use crate::ServiceError;
use crate::ports::{Job, token_secret};
use crate::retry::Retry;

/// Longer than the highest `maxTaskHours`.
const RETIRED_AGENT_KEPT: Duration = Duration::from_secs(31 * 86_400);

impl Operator {
    /// Carries out a plan, and returns the tokens that it issued.
    pub async fn apply(&self, plan: &Plan) -> Result<BTreeMap<PeerName, Token>, ControlError> {
        if !plan.changes.is_empty() || plan.keys.are_left_over() {
            let audited =
                self.audited_steps(plan.records(), plan.config.audit_days, self.carry_out(plan));
            self.with_lock(plan.lock, audited).await?;
        }
        let issued = plan.peers.iter().filter_map(|PeerChange { peer, token }| match token {
            TokenChange::Issue(token) => Some((peer.name.clone(), token.clone())),
            _ => None,
        });
        Ok(issued.collect())
    }

    async fn carry_out(&self, plan: &Plan) -> Result<(), ControlError> {
        let (configs, tenant) = (&self.engine.store.configs, &self.tenant);
        let (revision, expires) = (plan.config.revision, self.engine.now() + RETIRED_AGENT_KEPT);
        let retire = plan
            .retired
            .iter()
            .map(|(id, it)| configs.retire_agent((tenant, id), it, revision, expires));
        self.with_progress("Retiring agents", retire).await?;
        self.with_progress(
            "Removing peers",
            plan.removed.iter().map(|it| self.remove_peer(it, &plan.before)),
        )
        .await?;
        // A grant ends before its agent changes in any way.
        let narrowed = plan.narrowed.iter().map(|peer| self.engine.store.peers.put(tenant, peer));
        self.with_progress("Ending grants", narrowed).await?;
        let retired_keys = self.put_keys(&plan.keys).await?;
        self.put_cards(&plan.cards).await?;
        configs.put(tenant, &plan.config).await?;

        let peers = plan.peers.iter().map(|change| self.put_peer(change));
        self.with_progress("Storing peers", peers).await.map_err(ControlError::CutShort)?;
        if plan.config.approvers.values().any(|it| it.since == revision) {
            self.notify_again().await.map_err(ControlError::CutShort)?;
        }
        self.delete_cards(&plan.cards).await.map_err(ControlError::CutShort)?;
        self.remove_unused_keys(retired_keys).await.map_err(ControlError::CutShort)
    }

    /// Has links sent for the approvals that already wait, to each approver who has none that works.
    async fn notify_again(&self) -> Result<(), ServiceError> {
        let engine = &self.engine;
        let notify = async |(task, approval): &(Head, Approval)| {
            let mut retry = Retry::new(engine);
            while let Err(error) =
                engine.store.notifications.renew(task, &approval.approval_id, engine.now()).await
            {
                retry.back_off(error).await?;
            }
            engine.wake(Job::Notify(task.key())).await;
            Ok(())
        };
        let waiting = self.waiting_approvals().await?.here;
        self.with_progress("Sending links", waiting.iter().map(notify)).await.map(drop)
    }

    /// Removes the tenant with its peers and secrets. Its tasks, usage and audit expire by themselves.
    pub async fn remove_tenant(&self) -> Result<(), ControlError> {
        let remove = async {
            let (config, peers) = (self.config().await?, self.peers().await?);
            let record = AuditRecord {
                peers: peers.iter().map(|it| it.name.clone()).collect(),
                agents: config.agents.keys().cloned().collect(),
                ..AuditRecord::new(AuditKind::Tenant, "removed")
            };
            self.audited_steps([record], config.audit_days, self.remove_all(&config, peers)).await
        };
        self.with_lock(self.wait_for_lock().await?, remove).await
    }

    async fn remove_all(
        &self,
        config: &TenantConfig,
        mut peers: Vec<Peer>,
    ) -> Result<(), ControlError> {
        let (store, tenant) = (&self.engine.store, &self.tenant);
        // Each send and each start reads its peer, so from here on there is no new run.
        peers.iter_mut().for_each(|peer| peer.settings.inbound = false);
        self.with_progress("Locking peers out", peers.iter().map(|it| store.peers.put(tenant, it)))
            .await?;
        // Without the tenant's agents and keys, nobody could stop these runs.
        self.cancel_unfinished().await?;
        self.remove_keys(&self.key_names(config, &peers).await?, &BTreeSet::new()).await?;
        self.with_progress("Removing peers", peers.iter().map(|it| self.remove_peer(it, config)))
            .await?;
        store.peers.delete_token_records(tenant).await?;
        self.delete_cards(&self.card_changes(&Default::default(), "").await?).await?;
        Ok(store.configs.delete(tenant).await?)
    }

    async fn put_peer(&self, PeerChange { peer, token }: &PeerChange) -> Result<(), ServiceError> {
        match token {
            TokenChange::Keep => {}
            TokenChange::Set(token) | TokenChange::Issue(token) => {
                if self.are_jwts_revoked(peer).await? {
                    let name = &peer.name;
                    self.progress.warn(&format!(
                        "Peer {name} was revoked; its new token lets its JWTs in too."
                    ));
                }
                self.put_secret(&peer.name, &PeerSecret::only(token.clone())).await?
            }
            TokenChange::Remove => self.remove_token(peer).await?,
        }
        self.engine.store.peers.put(&self.tenant, peer).await
    }

    /// A peer with only an identity is let in unless its secret says revoked, so such a secret stays.
    async fn remove_token(&self, peer: &Peer) -> Result<(), ServiceError> {
        let name = &peer.name;
        if self.are_jwts_revoked(peer).await? {
            let advice = format!("`a2a-gateway peer restore {name}` lets its JWTs in");
            self.progress.warn(&format!("Peer {name} stays revoked; {advice}."));
            return Ok(());
        }
        self.secrets.delete(&token_secret(&self.tenant, name)).await
    }
}
