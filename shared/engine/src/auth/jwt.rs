//! Which peer a JWT belongs to.
//!
//! Keys are read from the store. When they are missing or old, a worker is woken to fetch them,
//! since only workers call out. [`domain::issuer_keys`] says when.

use std::sync::Arc;
use std::time::Duration;

use domain::auth::Proof;
use domain::config::TenantConfig;
use domain::identity::{Issuer, TokenRefusal, VerifiedJwt};
use domain::issuer_keys::{FETCH_GAP, IssuerKeys, KeyNeed};
use domain::token::Token;
use domain::{IssuerName, Owner, PeerName, Tenant, Time};
use tokio::sync::Mutex;
use url::Url;

use super::{Found, Judged};
use crate::cache::Cache;
use crate::ports::Job;
use crate::{Engine, ServiceError};

/// How long a call waits for a fetch. The Python clients give up after 5 s.
const LONGEST_WAIT: Duration = Duration::from_secs(4);
/// How long calls are judged by the keys at hand, after a look at the store has found no newer.
const LOOK_GAP: Duration = Duration::from_secs(1);

pub(super) type NamedIssuer<'a> = (&'a IssuerName, &'a Issuer);

#[derive(Default)]
pub(crate) struct KnownIssuers {
    keys: Cache<(Tenant, Url), Arc<IssuerKeys>>,
    /// Locked while the store is looked at, so that calls which arrive together share one wait.
    looks: Cache<(Tenant, Url), Arc<Mutex<Looks>>>,
    /// The peer that a token's digest fits in a revision of the config, which saves trying each.
    peers: Cache<(Tenant, u64, String), PeerName>,
}

#[derive(Default)]
struct Looks {
    /// When this process may next look at the stored keys.
    next: Time,
    /// When it last woke a worker for them.
    asked: Time,
}

impl Engine {
    /// The configured issuer that the token says it is from.
    pub(crate) fn issuer_of<'a>(
        &self,
        config: &'a TenantConfig,
        token: &Token,
    ) -> Option<NamedIssuer<'a>> {
        if config.issuers.is_empty() {
            return None;
        }
        config.issuer_named(self.ports.jwts.unverified_claims(token)?.get("iss")?.as_str()?)
    }

    pub(super) async fn find_by_jwt(
        &self,
        (tenant, revision): (&Tenant, u64),
        (name, issuer): NamedIssuer<'_>,
        token: &Token,
    ) -> Judged<Found> {
        let (peers, id) = (&self.known_issuers.peers, (tenant.clone(), revision, token.digest()));
        let with_peer = |jwt| match peers.get(&id) {
            Some(peer) => Ok((peer, jwt)),
            None => {
                let peer = issuer.peer_of(&jwt)?;
                peers.insert(id, peer.clone());
                Ok((peer.clone(), jwt))
            }
        };
        let verified = KeyCheck { engine: self, tenant, name, issuer, token }.run().await?;
        let (peer, jwt) = match verified.and_then(with_peer) {
            Ok(matched) => matched,
            Err(why) => return Ok(Err(why)),
        };
        let (subject, proof) = (Some(issuer.subject_id(&jwt)), Proof::Jwt(name.clone(), jwt));
        let found = self.check_proof(tenant, &peer, &proof).await?.map(|record| Found {
            owner: Owner { subject, ..record.owner(tenant) },
            record,
            proof,
        });
        Ok(found.ok_or(TokenRefusal::Revoked))
    }
}

/// One token's check against one issuer's keys.
struct KeyCheck<'a> {
    engine: &'a Engine,
    tenant: &'a Tenant,
    name: &'a IssuerName,
    issuer: &'a Issuer,
    token: &'a Token,
}

impl KeyCheck<'_> {
    async fn run(&self) -> Judged<VerifiedJwt> {
        match self.judge() {
            (KeyNeed::Nothing, verdict) => Ok(verdict),
            (KeyNeed::Refresh, verdict) => {
                self.refresh_in_passing().await;
                Ok(verdict)
            }
            (KeyNeed::Fetch, _) => self.wait_for_keys().await,
        }
    }

    /// By the keys that this process has.
    fn judge(&self) -> (KeyNeed, Result<VerifiedJwt, TokenRefusal>) {
        let keys = self.engine.known_issuers.keys.get(&self.id()).unwrap_or_default();
        let outcome = self.engine.ports.jwts.verify(self.token, self.issuer, &keys.published);
        let now = self.engine.now();
        (keys.need(&outcome, now), keys.verdict(outcome, now))
    }

    /// The call has its verdict, so it waits for no other and bears any failure.
    async fn refresh_in_passing(&self) {
        let (looks, now) = (self.looks(), self.engine.now());
        let Some(mut looks) = looks.try_lock().ok().filter(|it| now >= it.next) else { return };
        looks.next = now + LOOK_GAP;
        if let Err(error) = self.look(&mut looks).await {
            tracing::warn!(%error, "could not read an issuer's keys");
        }
    }

    async fn wait_for_keys(&self) -> Judged<VerifiedJwt> {
        let (arrived, mut pause) = (self.engine.now(), Duration::from_millis(10));
        let mut looks = self.looks().lock_owned().await;
        // Whoever had the lock may have brought what this call needs, or waited for it in vain.
        let (need, verdict) = self.judge();
        if need != KeyNeed::Fetch || self.engine.now() < looks.next {
            return Ok(verdict);
        }
        loop {
            let asked = self.look(&mut looks).await?;
            let (need, verdict) = self.judge();
            if need != KeyNeed::Fetch {
                return Ok(verdict);
            }
            // Nobody waits for a fetch that is already late.
            if self.engine.now() >= asked.min(arrived) + LONGEST_WAIT {
                looks.next = self.engine.now() + LOOK_GAP;
                return Ok(verdict);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 3 / 2).min(Duration::from_millis(250));
        }
    }

    /// Reads the stored keys, and wakes a worker if those will not do either. Returns when a fetch
    /// was last asked for or begun.
    async fn look(&self, looks: &mut Looks) -> Result<Time, ServiceError> {
        let Self { engine, tenant, name, issuer, .. } = *self;
        let keys = Arc::new(engine.store.issuers.read(tenant, &issuer.url).await?.0);
        engine.known_issuers.keys.insert(self.id(), keys.clone());
        let now = engine.now();
        if keys.is_due(now) && now >= looks.asked + FETCH_GAP && self.judge().0 != KeyNeed::Nothing
        {
            looks.asked = now;
            engine
                .wake(Job::FetchKeys {
                    tenant: tenant.clone(),
                    issuer: name.clone(),
                    forced: false,
                })
                .await;
        }
        Ok(looks.asked.max(keys.began))
    }

    fn looks(&self) -> Arc<Mutex<Looks>> {
        self.engine.known_issuers.looks.change(self.id(), |looks| looks.clone())
    }

    fn id(&self) -> (Tenant, Url) {
        (self.tenant.clone(), self.issuer.url.clone())
    }
}
