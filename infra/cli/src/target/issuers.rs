//! Finds each issuer's token endpoint for the card, since agent-card calls nothing.

use anyhow::Result;
use domain::config::TenantConfig;
use domain::identity::Issuer;
use engine::Freshness;
use engine::control::Operator;
use engine::ports::IssuerClient;
use futures_util::future::join_all;

use super::local_backends;
use crate::config::has_clients;

/// An issuer that is down must not hold up an apply, which may be ending a peer's access.
pub(super) async fn find_token_urls(operator: &Operator, config: &mut TenantConfig) -> Result<()> {
    let is_wanted = |it: &Issuer| it.token_url.is_none() && has_clients(it) && !it.peers.is_empty();
    let wanted: Vec<_> = config.issuers.iter_mut().filter(|(_, it)| is_wanted(it)).collect();
    if wanted.is_empty() {
        return Ok(());
    }
    let client = &local_backends()?;
    let finds = wanted.into_iter().map(async |(name, issuer)| match client.token_url(issuer).await {
        Ok(found) => issuer.token_url = found,
        Err(problem) => {
            let stored = operator.engine.config(&operator.tenant, Freshness::Cached).await;
            let stored = stored.ok().flatten().unwrap_or_default();
            let earlier = stored.issuer_named(issuer.url.as_str());
            issuer.token_url = earlier.and_then(|(_, earlier)| earlier.token_url.clone());
            let effect = match issuer.token_url {
                Some(_) => "The card keeps the token endpoint that it had",
                None => "The card names no token endpoint until an apply finds one, or `tokenUrl` gives it",
            };
            operator.progress.warn(&format!(
                "issuers.{name}: {problem}. {effect}. `doctor` checks the issuer from the gateway."
            ));
        }
    });
    join_all(finds).await;
    Ok(())
}
