//! Which peer a static token belongs to.
//!
//! The peer's secret is the authority, and [`domain::auth`] judges a token by it. This module finds
//! the secret to ask: by the name in the token, else by the record of the token's digest, else by a
//! slow rescan of all peers. Wrong tokens cannot make any of that go faster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use domain::auth::{KnownPeer, NEW_FOR, Proof, READ_GAP, READ_TIMEOUT, TokenCheck};
use domain::config::Peer;
use domain::identity::TokenRefusal;
use domain::token::Token;
use domain::{PeerName, Tenant, Time};
use tokio::sync::Mutex;

use super::{Found, Judged};
use crate::cache::Cache;
use crate::ports::{SECRETS_PER_READ, token_secret};
use crate::{Engine, ServiceError};

#[derive(Default)]
pub(crate) struct KnownPeers {
    /// Holds at most one name that was never a peer's, so invented ones push none out. Each is locked while it
    /// is read, so that requests which arrive together share one read.
    by_name: Cache<(Tenant, PeerName), Arc<Mutex<KnownPeer>>>,
    by_digest: Cache<(Tenant, String), PeerName>,
    /// The [`Time`] from which the next rescan may run.
    rescan_at: AtomicU64,
    /// The first token's name is taken for a peer's, which saves a cold start one round trip.
    has_checked_a_token: AtomicBool,
}

/// The peer that a token was found to belong to.
type Holder = Result<Option<Arc<Peer>>, ServiceError>;

impl Engine {
    pub(super) async fn find_by_secret(&self, tenant: &Tenant, token: &Token) -> Judged<Found> {
        let found = self.find_peer(tenant, token).await?.map(|record| Found {
            owner: record.owner(tenant),
            record,
            proof: Proof::Static(token.clone()),
        });
        Ok(found.ok_or(TokenRefusal::Unknown))
    }

    async fn find_peer(&self, tenant: &Tenant, token: &Token) -> Holder {
        if let Some(name) = self.remembered_owner(tenant, token).or_else(|| token.named_peer())
            && let Some(peer) = self.check_token(tenant, &name, token).await?
        {
            return Ok(Some(peer));
        }
        if let Some(peer) = self.find_by_record(tenant, token).await? {
            return Ok(Some(peer));
        }
        self.rescan(tenant).await?;
        let Some(name) = self.remembered_owner(tenant, token) else { return Ok(None) };
        self.check_token(tenant, &name, token).await
    }

    async fn find_by_record(&self, tenant: &Tenant, token: &Token) -> Holder {
        let Some(owner) = self.store.peers.token_owner(tenant, token).await? else {
            return Ok(None);
        };
        let found = self.check_token(tenant, &owner.peer, token).await?;
        if self.remembered_owner(tenant, token).is_some() || self.now() > owner.recorded + NEW_FOR {
            return Ok(found);
        }
        // The token is newer than our copy of the secret. Refusing it would make a rotation fail
        // requests, so wait for the next read.
        let next_read = self.known_peer(tenant, &owner.peer).lock().await.next_read();
        tokio::time::sleep(next_read + Duration::from_millis(1) - self.now()).await;
        self.check_token(tenant, &owner.peer, token).await
    }

    async fn check_token(&self, tenant: &Tenant, name: &PeerName, token: &Token) -> Holder {
        self.check_proof(tenant, name, &Proof::Static(token.clone())).await
    }

    /// Asks one peer's record and secret, and reads them first if the copy will not do.
    pub(super) async fn check_proof(
        &self,
        tenant: &Tenant,
        name: &PeerName,
        proof: &Proof,
    ) -> Holder {
        let mut just_read = None;
        let is_first = !self.known_peers.has_checked_a_token.swap(true, Relaxed);
        if !is_first && self.known_peers.by_name.get(&(tenant.clone(), name.clone())).is_none() {
            let Some(peer) = self.store.peers.get(tenant, name).await? else { return Ok(None) };
            just_read = Some(peer);
        }
        let mut known = self.known_peer(tenant, name).lock_owned().await;
        loop {
            match known.check(proof, self.now()) {
                TokenCheck::Accept(peer) => return Ok(Some(peer)),
                TokenCheck::Refuse => return Ok(None),
                TokenCheck::Read => {
                    self.read_peer(tenant, name, just_read.take(), &mut known).await
                }
                TokenCheck::CannotTell => {
                    return Err(ServiceError::unavailable("the peer's secret cannot be read"));
                }
            }
        }
    }

    async fn read_peer(
        &self,
        tenant: &Tenant,
        name: &PeerName,
        just_read: Option<Peer>,
        known: &mut KnownPeer,
    ) {
        let (began, secret) = (self.now(), token_secret(tenant, name));
        known.begin_read(began);
        let peer = async {
            if just_read.is_some() {
                Ok(just_read)
            } else {
                self.store.peers.get(tenant, name).await
            }
        };
        let both = async { tokio::try_join!(peer, self.ports.secrets.get(&secret)) };
        match tokio::time::timeout(READ_TIMEOUT, both).await {
            Ok(Ok((peer, value))) => known.learn(peer, value.as_deref(), began),
            Ok(Err(error)) => tracing::warn!(%error, "could not read a peer's secret"),
            Err(_) => tracing::warn!("reading a peer's secret timed out"),
        }
        self.remember_owner(tenant, name, known);
    }

    /// Reads the next few secrets, to find tokens that were written with `put-secret-value`.
    async fn rescan(&self, tenant: &Tenant) -> Result<(), ServiceError> {
        let now = self.now();
        let if_due = |at| (now >= Time(at)).then_some((now + READ_GAP).0);
        if self.known_peers.rescan_at.try_update(Relaxed, Relaxed, if_due).is_err() {
            return Ok(());
        }
        let peers = self.store.peers.next_to_rescan(tenant, SECRETS_PER_READ).await?;
        let (mut locked, mut to_read) = (Vec::new(), Vec::new());
        for peer in peers.into_iter().filter(|peer| peer.settings.has_token()) {
            let known = self.known_peer(tenant, &peer.name).lock_owned().await;
            if now >= known.next_read() {
                to_read.push(token_secret(tenant, &peer.name));
            }
            locked.push((peer, known));
        }
        let values = self.ports.secrets.get_many(&to_read).await?;
        for (peer, mut known) in locked {
            let name = peer.name.clone();
            // A secret that could not be read stays as it was, so wrong tokens lock nobody out.
            if let Some(value) = values.get(&token_secret(tenant, &name)) {
                known.learn(Some(peer), value.as_deref(), now);
                self.remember_owner(tenant, &name, &known);
            }
            if let Some(token) = known.unrecorded_token(&name) {
                self.store.peers.record_token(tenant, &name, &token, self.now()).await?;
                known.mark_recorded(token);
            }
        }
        Ok(())
    }

    fn known_peer(&self, tenant: &Tenant, name: &PeerName) -> Arc<Mutex<KnownPeer>> {
        self.known_peers.by_name.change((tenant.clone(), name.clone()), |known| known.clone())
    }

    fn remembered_owner(&self, tenant: &Tenant, token: &Token) -> Option<PeerName> {
        self.known_peers.by_digest.get(&(tenant.clone(), token.digest()))
    }

    fn remember_owner(&self, tenant: &Tenant, name: &PeerName, known: &KnownPeer) {
        for digest in known.digests() {
            self.known_peers.by_digest.insert((tenant.clone(), digest), name.clone());
        }
    }
}
