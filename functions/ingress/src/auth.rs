//! Which peer a token belongs to.
//!
//! The peer's secret is the authority. It is found by the name in the token, else by the token's
//! digest, else by a slow rescan of all peers. Wrong tokens cannot make any of that go faster.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use domain::config::Peer;
use domain::token::{PeerSecret, Token};
use domain::{Owner, PeerName, Tenant, Time};
use protocol::{Error, ErrorKind};
use store::Store;
use store::secrets::{self, peer_secret};

/// The least time between two reads of one secret, and between two rescans.
const READ_GAP: Duration = Duration::from_secs(5);
const REFRESH_AFTER: Duration = Duration::from_secs(18);
/// With a stream's polling interval and [`READ_TIMEOUT`], an ended token stops within 30 s.
const TRUSTED_FOR: Duration = Duration::from_secs(25);
const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// How long after it was recorded a token is worth waiting for a fresh read.
const NEW_FOR: Duration = Duration::from_secs(30);

pub(crate) fn refusal() -> Error {
    ErrorKind::Unauthenticated.because("Send a peer's token as `Authorization: Bearer …`")
}

/// A peer whose token has been checked. Only this module can make one.
pub(crate) struct Authenticated {
    peer: Arc<Peer>,
    token: Token,
    pub(crate) owner: Owner,
}

impl Deref for Authenticated {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        &self.peer
    }
}

#[derive(Default)]
struct Known {
    peer: Option<Arc<Peer>>,
    secret: PeerSecret,
    read: Time,
    /// Later than `read` if the last read failed.
    tried: Time,
    recorded: Option<Token>,
}

type Slot = Arc<tokio::sync::Mutex<Known>>;

#[derive(Default)]
struct Cache {
    /// Holds only peers that have existed, so invented names cannot grow it.
    peers: BTreeMap<(Tenant, PeerName), Slot>,
    by_digest: BTreeMap<(Tenant, String), PeerName>,
    rescanned: Time,
}

#[derive(Default)]
pub(crate) struct Tokens(Mutex<Cache>);

impl Tokens {
    pub(crate) async fn authenticate(
        &self,
        store: &Store,
        tenant: &Tenant,
        token: Token,
    ) -> Result<Authenticated, Error> {
        let peer = self.find(store, tenant, &token).await?.ok_or_else(refusal)?;
        Ok(Authenticated { owner: peer.owner(tenant), peer, token })
    }

    /// Checks again, for a call that stays open.
    pub(crate) async fn confirm(&self, store: &Store, caller: &Authenticated) -> Result<(), Error> {
        let peer = self.check(store, &caller.owner.tenant, &caller.name, &caller.token).await?;
        let is_enabled = store.tenant(&caller.owner.tenant, 0).await?.is_some_and(|it| it.enabled);
        peer.filter(|peer| is_enabled && peer.epoch == caller.epoch).map(drop).ok_or_else(refusal)
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn remembered(&self, tenant: &Tenant, token: &Token) -> Option<PeerName> {
        self.cache().by_digest.get(&(tenant.clone(), token.digest())).cloned()
    }

    async fn find(
        &self,
        store: &Store,
        tenant: &Tenant,
        token: &Token,
    ) -> Result<Option<Arc<Peer>>, store::Error> {
        if let Some(name) = self.remembered(tenant, token).or_else(|| token.named_peer())
            && let Some(peer) = self.check(store, tenant, &name, token).await?
        {
            return Ok(Some(peer));
        }
        if let Some(owner) = store.token_owner(tenant, token).await? {
            let mut found = self.check(store, tenant, &owner.peer, token).await?;
            // The token is newer than our copy of the secret. Refusing it would make a rotation
            // fail calls, so wait for the next read.
            if self.remembered(tenant, token).is_none() && store.now() <= owner.recorded + NEW_FOR {
                let tried = self.slot(tenant, &owner.peer).lock().await.tried;
                tokio::time::sleep(tried + READ_GAP + Duration::from_millis(1) - store.now()).await;
                found = self.check(store, tenant, &owner.peer, token).await?;
            }
            if found.is_some() {
                return Ok(found);
            }
        }
        self.rescan(store, tenant).await?;
        match self.remembered(tenant, token) {
            Some(name) => self.check(store, tenant, &name, token).await,
            None => Ok(None),
        }
    }

    fn slot(&self, tenant: &Tenant, name: &PeerName) -> Slot {
        self.cache().peers.entry((tenant.clone(), name.clone())).or_default().clone()
    }

    async fn check(
        &self,
        store: &Store,
        tenant: &Tenant,
        name: &PeerName,
        token: &Token,
    ) -> Result<Option<Arc<Peer>>, store::Error> {
        let mut first_read = None;
        if !self.cache().peers.contains_key(&(tenant.clone(), name.clone())) {
            first_read = store.peer(tenant, name).await?;
            if first_read.is_none() {
                return Ok(None);
            }
        }
        let slot = self.slot(tenant, name);
        let mut known = slot.lock().await;
        let now = store.now();
        let is_settled = now < known.read + REFRESH_AFTER && known.secret.accepts(token, now);
        if !is_settled && now >= known.tried + READ_GAP {
            known.tried = now;
            let peer = async {
                if first_read.is_some() { Ok(first_read) } else { store.peer(tenant, name).await }
            };
            let id = peer_secret(tenant, name);
            let both = async { tokio::try_join!(peer, store.secrets.get(&id)) };
            match tokio::time::timeout(READ_TIMEOUT, both).await {
                Ok(Ok((peer, value))) => {
                    self.learn(&mut known, tenant, peer, value.as_deref(), now)
                }
                Ok(Err(error)) => tracing::warn!(%error, "could not read a peer's secret"),
                Err(_) => tracing::warn!("reading a peer's secret timed out"),
            }
        }
        let now = store.now();
        let accepted = known.secret.accepts(token, now);
        if now >= known.read + TRUSTED_FOR || (!accepted && known.tried > known.read) {
            return Err(store::Error::Unavailable("the peer's secret cannot be read".to_owned()));
        }
        Ok(known.peer.clone().filter(|_| accepted))
    }

    fn learn(
        &self,
        known: &mut Known,
        tenant: &Tenant,
        peer: Option<Peer>,
        value: Option<&str>,
        read: Time,
    ) {
        known.peer = peer.filter(|peer| peer.settings.inbound).map(Arc::new);
        known.secret = value.map(PeerSecret::parse).unwrap_or_default();
        (known.read, known.tried) = (read, read);
        let Some(peer) = &known.peer else { return };
        let previous = known.secret.previous.as_ref().map(|previous| previous.sha256.clone());
        for digest in known.secret.token.iter().map(Token::digest).chain(previous) {
            self.cache().by_digest.insert((tenant.clone(), digest), peer.name.clone());
        }
    }

    /// Reads the next few secrets, to find tokens that were written with `put-secret-value`.
    async fn rescan(&self, store: &Store, tenant: &Tenant) -> Result<(), store::Error> {
        let now = store.now();
        {
            let mut cache = self.cache();
            if now < cache.rescanned + READ_GAP {
                return Ok(());
            }
            cache.rescanned = now;
        }
        let peers = store.peers_to_rescan(tenant, secrets::BATCH).await?;
        let (mut locked, mut stale) = (Vec::new(), Vec::new());
        for peer in peers.into_iter().filter(|peer| peer.settings.inbound) {
            let known = self.slot(tenant, &peer.name).lock_owned().await;
            if now >= known.tried + READ_GAP {
                stale.push(peer_secret(tenant, &peer.name));
            }
            locked.push((peer, known));
        }
        let values = store.secrets.get_many(&stale).await?;
        for (peer, mut known) in locked {
            let (name, id) = (peer.name.clone(), peer_secret(tenant, &peer.name));
            // A secret that could not be read stays as it was, so wrong tokens lock nobody out.
            if let Some(value) = values.get(&id) {
                self.learn(&mut known, tenant, Some(peer), value.as_deref(), now);
            }
            // Other instances then find the token without a rescan.
            let nameless = known
                .secret
                .token
                .clone()
                .filter(|token| token.named_peer().as_ref() != Some(&name));
            if let Some(token) = nameless.filter(|token| known.recorded.as_ref() != Some(token)) {
                store.record_token(tenant, &name, &token).await?;
                known.recorded = Some(token);
            }
        }
        Ok(())
    }
}
