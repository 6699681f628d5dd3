//! Peers and their tokens.

use std::collections::BTreeSet;
use std::time::Duration;

use domain::audit::AuditRecord;
use domain::config::{Peer, TenantConfig};
use domain::limits::HOUR_MS;
use domain::token::{PeerSecret, Token};
use domain::{PeerName, Tenant};

use super::{ControlError, Operator, refuse, several_at_once};
use crate::ports::{key_secret, token_secret};
use crate::{Engine, ServiceError};

/// What a rotation does to a peer's older tokens.
#[derive(Clone, Copy)]
pub enum OldTokens {
    /// The present one works for the tenant's `tokenOverlapMinutes`.
    Overlap,
    /// None works any more, as after a leak.
    End,
}

impl Engine {
    /// The secret that follows `current` in a rotation with an overlap. This stores nothing.
    pub async fn next_secret(
        &self,
        tenant: &Tenant,
        peer: &PeerName,
        current: &PeerSecret,
    ) -> Result<PeerSecret, ControlError> {
        let minutes = self.existing_config(tenant).await?.token_overlap_minutes;
        Ok(current.rotated(self.issue_token(peer), self.now() + Duration::from_secs(minutes * 60)))
    }

    pub(super) fn issue_token(&self, peer: &PeerName) -> Token {
        Token::issue(peer, [self.random(), self.random()])
    }
}

impl Operator {
    pub async fn peers(&self) -> Result<Vec<Peer>, ServiceError> {
        self.engine.store.peers.all(&self.tenant).await
    }

    pub async fn peer(&self, name: &PeerName) -> Result<Peer, ControlError> {
        let tenant = &self.tenant;
        match self.engine.store.peers.get(tenant, name).await? {
            Some(peer) => Ok(peer),
            None => {
                refuse(format!("tenant {tenant} has no peer {name}; see `a2a-gateway peer list`"))
            }
        }
    }

    /// The named peer, or else the first, if it has a static token.
    pub async fn peer_with_token(&self, name: Option<&PeerName>) -> Result<Peer, ControlError> {
        let peer = match name {
            Some(name) => Some(self.inbound_peer(name).await?),
            None => self.peers().await?.into_iter().min_by_key(|peer| {
                std::cmp::Reverse((peer.settings.has_token(), peer.settings.inbound))
            }),
        };
        match peer.filter(|peer| peer.settings.inbound) {
            Some(peer) if peer.settings.has_token() => Ok(peer),
            Some(Peer { name, .. }) => refuse(format!(
                "peer {name} has an identity and no static token; only its issuer can give it one"
            )),
            None => refuse("no peer may call in; add one under `peers` and run `apply`".to_owned()),
        }
    }

    async fn inbound_peer(&self, name: &PeerName) -> Result<Peer, ControlError> {
        match self.peer(name).await? {
            peer if peer.settings.inbound => Ok(peer),
            _ => refuse(format!("peer {name} has `inbound: false`, and so no token")),
        }
    }

    /// The token that a peer sends.
    pub async fn token(&self, peer: &PeerName) -> Result<Token, ControlError> {
        match self.secret(peer).await?.token {
            Some(token) => Ok(token),
            None => refuse(format!(
                "peer {peer} has no valid token; issue one with `a2a-gateway peer rotate {peer}`"
            )),
        }
    }

    /// The token that is sent to a peer, if it has one.
    pub async fn outbound_token(&self, peer: &Peer) -> Result<Option<Token>, ServiceError> {
        let Some(key) = &peer.settings.outbound_key else { return Ok(None) };
        let value = self.engine.ports.secrets.get(&key_secret(&self.tenant, key)).await?;
        Ok(value.as_deref().map(Token::new))
    }

    /// Gives a peer a new token, and returns its secret.
    pub async fn rotate(
        &self,
        peer: &PeerName,
        old: OldTokens,
    ) -> Result<PeerSecret, ControlError> {
        if !self.inbound_peer(peer).await?.settings.has_token() {
            return refuse(format!(
                "peer {peer} has an identity and no static token; to end a revocation, use `a2a-gateway peer restore {peer}`"
            ));
        }
        let secret = match old {
            OldTokens::End => PeerSecret::only(self.engine.issue_token(peer)),
            OldTokens::Overlap => {
                self.engine.next_secret(&self.tenant, peer, &self.secret(peer).await?).await?
            }
        };
        let action = if let OldTokens::End = old { "replaced" } else { "rotated" };
        self.audited(AuditRecord::of_token(peer, action), self.put_secret(peer, &secret)).await?;
        Ok(secret)
    }

    /// Ends all of a peer's tokens, its JWTs too.
    pub async fn revoke(&self, peer: &PeerName) -> Result<(), ControlError> {
        self.inbound_peer(peer).await?;
        let record = AuditRecord::of_token(peer, "revoked");
        self.audited(record, self.put_secret(peer, &PeerSecret::default())).await
    }

    /// Lets the JWTs of a revoked peer in again, if it has no static token.
    pub async fn restore(&self, peer: &PeerName) -> Result<(), ControlError> {
        if self.inbound_peer(peer).await?.settings.has_token() {
            return refuse(format!(
                "peer {peer} has a static token; let it in again with `a2a-gateway peer rotate {peer}`"
            ));
        }
        let secret = token_secret(&self.tenant, peer);
        self.audited(AuditRecord::of_token(peer, "restored"), self.secrets.delete(&secret)).await
    }

    /// Whether the peer has an identity, and `revoke` has locked that out.
    pub(super) async fn are_jwts_revoked(&self, peer: &Peer) -> Result<bool, ServiceError> {
        Ok(peer.settings.identity.is_some() && self.is_revoked(peer).await?)
    }

    /// Whether `revoke` has left the peer's secret without a token.
    async fn is_revoked(&self, peer: &Peer) -> Result<bool, ServiceError> {
        let value = self.engine.ports.secrets.get(&token_secret(&self.tenant, &peer.name)).await?;
        Ok(value.is_some_and(|value| PeerSecret::parse(&value).token.is_none()))
    }

    /// Those of `peers` that are revoked. It reads the secret of each that may call in.
    pub async fn revoked(&self, peers: &[Peer]) -> BTreeSet<PeerName> {
        let inbound: Vec<_> = peers.iter().filter(|it| it.settings.inbound).collect();
        // An operator who may not read secrets can still list peers.
        let verdicts = several_at_once(inbound.iter().map(|it| self.is_revoked(it)))
            .await
            .unwrap_or_else(|error| {
                self.progress.warn(&format!("Revoked peers cannot be marked: {error}"));
                Vec::new()
            });
        inbound.into_iter().zip(verdicts).filter(|it| it.1).map(|it| it.0.name.clone()).collect()
    }

    /// A peer's secret. A missing one reads as revoked.
    pub async fn secret(&self, peer: &PeerName) -> Result<PeerSecret, ServiceError> {
        let value = self.engine.ports.secrets.get(&token_secret(&self.tenant, peer)).await?;
        Ok(value.as_deref().map(PeerSecret::parse).unwrap_or_default())
    }

    pub(super) async fn put_secret(
        &self,
        peer: &PeerName,
        secret: &PeerSecret,
    ) -> Result<(), ServiceError> {
        if let Some(token) = &secret.token {
            self.engine
                .store
                .peers
                .record_token(&self.tenant, peer, token, self.engine.now())
                .await?;
        }
        self.secrets.put(&token_secret(&self.tenant, peer), &secret.to_value()).await
    }

    /// The secret goes first, which locks the peer out, and then its record.
    pub(super) async fn remove_peer(
        &self,
        peer: &Peer,
        config: &TenantConfig,
    ) -> Result<(), ServiceError> {
        let (store, tenant) = (&self.engine.store, &self.tenant);
        self.secrets.delete(&token_secret(tenant, &peer.name)).await?;
        let tasks_last =
            Duration::from_millis((config.max_task_hours + config.retention_hours) * HOUR_MS);
        store.peers.remove(&peer.owner(tenant), self.engine.now() + tasks_last).await?;
        store.quotas.delete(&peer.owner(tenant)).await
    }
}
