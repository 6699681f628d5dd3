//! Fetches an issuer's keys into the store, for all instances.

use domain::issuer_keys::{FETCH_TIMEOUT, IssuerKeys};
use domain::{IssuerName, Tenant};

use super::Worker;
use crate::{Freshness, ServiceError};

impl Worker {
    /// Returns what is wrong with the issuer, by this fetch or one from just before.
    pub(super) async fn fetch_keys(
        &self,
        tenant: &Tenant,
        name: &IssuerName,
    ) -> Result<Option<String>, ServiceError> {
        let (engine, store) = (&self.engine, &self.engine.store.issuers);
        let config = engine.config(tenant, Freshness::Current).await?;
        let Some(issuer) = config.as_ref().and_then(|config| config.issuers.get(name)) else {
            return Ok(Some("the worker does not know this issuer".to_owned()));
        };
        let (mut keys, read) = store.read(tenant, &issuer.url).await?;
        if !keys.is_due(engine.now()) {
            return Ok(problem(keys));
        }
        // Of several workers, only the one whose write succeeds goes on.
        keys.began = engine.now();
        let claim = match store.put((tenant, &issuer.url), &keys, read).await {
            Err(ServiceError::Conflict) => return Ok(problem(keys)),
            claim => claim?,
        };
        let fetch = tokio::time::timeout(FETCH_TIMEOUT, self.ports.issuers.keys(issuer)).await;
        keys.end_fetch(
            fetch.unwrap_or_else(|_| Err("it does not answer".to_owned())),
            engine.now(),
        );
        if let Some(problem) = &keys.problem {
            tracing::warn!(problem, "could not fetch an issuer's keys");
        }
        store.put((tenant, &issuer.url), &keys, Some(claim)).await?;
        Ok(problem(keys))
    }
}

fn problem(keys: IssuerKeys) -> Option<String> {
    let lack = if keys.ended < keys.began {
        "its keys are being fetched; try again"
    } else {
        "it publishes no RSA or EC key for signatures"
    };
    keys.problem.or_else(|| keys.published.keys.is_empty().then(|| lack.to_owned()))
}
