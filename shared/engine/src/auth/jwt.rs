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
use domain::{IssuerName, Owner, Tenant, Time};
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
        tenant: &Tenant,
        (name, issuer): NamedIssuer<'_>,
        token: &Token,
    ) -> Judged<Found> {
        let verified = self.verify(tenant, (name, issuer), token).await?;
        let (peer, jwt) = match verified.and_then(|jwt| Ok((issuer.peer_of(&jwt)?, jwt))) {
            Ok(matched) => matched,
            Err(why) => return Ok(Err(why)),
        };
        let (subject, proof) = (Some(issuer.subject_id(&jwt)), Proof::Jwt(name.clone(), jwt));
        let found = self.check_proof(tenant, peer, &proof).await?.map(|record| Found {
            owner: Owner { subject, ..record.owner(tenant) },
            record,
            proof,
        });
        Ok(found.ok_or(TokenRefusal::Revoked))
    }

    async fn verify(
        &self,
        tenant: &Tenant,
        (name, issuer): NamedIssuer<'_>,
        token: &Token,
    ) -> Judged<VerifiedJwt> {
        let (known, id) = (&self.known_issuers, (tenant.clone(), issuer.url.clone()));
        let judge = || {
            let (keys, now) = (known.keys.get(&id).unwrap_or_default(), self.now());
            let outcome = self.ports.jwts.verify(token, issuer, &keys.published);
            (keys.need(&outcome, now), keys.verdict(outcome, now))
        };
        let lock = || known.looks.change(id.clone(), |looks| looks.clone());
        let (arrived, (mut need, mut verdict)) = (self.now(), judge());
        let mut looks = match need {
            KeyNeed::Nothing => return Ok(verdict),
            KeyNeed::Refresh => match lock().try_lock_owned() {
                Ok(looks) => looks,
                Err(_) => return Ok(verdict),
            },
            KeyNeed::Fetch => lock().lock_owned().await,
        };
        // Whoever had the lock may have brought what this call needs, or waited for it in vain.
        (need, verdict) = judge();
        let mut pause = Duration::ZERO;
        while need != KeyNeed::Nothing && self.now() >= looks.next {
            tokio::time::sleep(pause).await;
            pause = (pause * 3 / 2).clamp(Duration::from_millis(10), Duration::from_millis(250));
            let (keys, now) = (self.read_keys(&id).await?, self.now());
            (need, verdict) = judge();
            if need != KeyNeed::Nothing && keys.is_due(now) && now >= looks.asked + FETCH_GAP {
                looks.asked = now;
                self.wake(Job::FetchKeys { tenant: tenant.clone(), issuer: name.clone() }).await;
            }
            let is_late = now >= looks.asked.max(keys.began).min(arrived) + LONGEST_WAIT;
            if need == KeyNeed::Refresh || (need == KeyNeed::Fetch && is_late) {
                looks.next = self.now() + LOOK_GAP;
                break;
            }
        }
        Ok(verdict)
    }

    async fn read_keys(&self, id: &(Tenant, Url)) -> Result<Arc<IssuerKeys>, ServiceError> {
        let keys = Arc::new(self.store.issuers.read(&id.0, &id.1).await?.0);
        self.known_issuers.keys.insert(id.clone(), keys.clone());
        Ok(keys)
    }
}
