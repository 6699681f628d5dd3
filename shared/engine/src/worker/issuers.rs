//! Fetches an issuer's keys into the store, for all instances.

use domain::issuer_keys::FETCH_TIMEOUT;
use domain::{IssuerName, Tenant};
use tokio::time::timeout;

use super::Worker;
use crate::{Freshness, ServiceError};

impl Worker {
    /// Returns what this fetch found wrong with the issuer.
    pub(super) async fn fetch_keys(
        &self,
        tenant: &Tenant,
        name: &IssuerName,
        is_forced: bool,
    ) -> Result<Option<String>, ServiceError> {
        let (engine, store) = (&self.engine, &self.engine.store.issuers);
        let config = engine.config(tenant, Freshness::Current).await?;
        let Some(issuer) = config.as_ref().and_then(|config| config.issuers.get(name)) else {
            return Ok(Some("the worker does not know this issuer".to_owned()));
        };
        let (mut keys, read) = store.read(tenant, &issuer.url).await?;
        if !keys.is_due(engine.now()) && !is_forced {
            return Ok(None);
        }
        // Of several workers, only the one whose write succeeds goes on.
        keys.began = engine.now();
        let claim = store.put((tenant, &issuer.url), &keys, read).await?;
        if claim.is_none() && !is_forced {
            return Ok(None);
        }
        let fetch = timeout(FETCH_TIMEOUT, self.ports.issuers.keys(issuer)).await;
        keys.end_fetch(fetch.unwrap_or_else(|_| Err("it does not answer".into())), engine.now());
        if let Some(problem) = &keys.problem {
            tracing::warn!(problem, "could not fetch an issuer's keys");
        }
        if claim.is_some() {
            store.put((tenant, &issuer.url), &keys, claim).await?;
        }
        let has_none = keys.published.keys.is_empty();
        Ok(keys.problem.or(has_none.then(|| "it publishes no RSA or EC key for signatures".into())))
    }
}
