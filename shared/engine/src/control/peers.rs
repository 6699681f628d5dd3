//! Peers and their tokens.

use std::time::Duration;

use domain::config::Peer;
use domain::token::{PeerSecret, Token};
use domain::{PeerName, Tenant};

use super::{ControlError, Operator, refuse};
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

    /// The named peer, or else the first, if it may send tasks.
    pub async fn inbound_peer(&self, name: Option<&PeerName>) -> Result<Peer, ControlError> {
        let peer = match name {
            Some(name) => Some(self.peer(name).await?),
            None => self.peers().await?.into_iter().find(|peer| peer.settings.inbound),
        };
        match peer {
            Some(peer) if peer.settings.inbound => Ok(peer),
            Some(Peer { name, .. }) => {
                refuse(format!("peer {name} has `inbound: false`, and so no token"))
            }
            None => refuse("no peer may call in; add one under `peers` and run `apply`".to_owned()),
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
        self.inbound_peer(Some(peer)).await?;
        let secret = match old {
            OldTokens::End => PeerSecret::only(self.engine.issue_token(peer)),
            OldTokens::Overlap => {
                self.engine.next_secret(&self.tenant, peer, &self.secret(peer).await?).await?
            }
        };
        self.put_secret(peer, &secret).await?;
        Ok(secret)
    }

    /// Ends all of a peer's tokens.
    pub async fn revoke(&self, peer: &PeerName) -> Result<(), ControlError> {
        self.inbound_peer(Some(peer)).await?;
        Ok(self.put_secret(peer, &PeerSecret::default()).await?)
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
    pub(super) async fn remove_peer(&self, peer: &Peer) -> Result<(), ServiceError> {
        let (store, tenant) = (&self.engine.store, &self.tenant);
        self.secrets.delete(&token_secret(tenant, &peer.name)).await?;
        store.peers.delete(tenant, &peer.name).await?;
        store.quotas.delete(&peer.owner(tenant)).await
    }
}
