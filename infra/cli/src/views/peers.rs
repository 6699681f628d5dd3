//! Peers, with what each may do.

use std::collections::BTreeSet;

use anyhow::Result;
use domain::config::{Peer, TenantConfig};
use domain::identity::Identity;
use domain::text::list;
use domain::usage::Budgets;
use domain::{AgentId, PeerName};
use engine::control::Operator;
use serde::Serialize;
use url::Url;

use super::masked;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PeerRow {
    pub(crate) name: PeerName,
    pub(crate) inbound: bool,
    pub(crate) has_token: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    identity: Option<Identity>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) revoked: bool,
    pub(crate) agents: Vec<AgentId>,
    pub(crate) may_approve: BTreeSet<AgentId>,
    pub(crate) webhooks: BTreeSet<String>,
    pub(crate) rate_limit_per_minute: u64,
    #[serde(flatten)]
    budgets: Budgets,
    pub(crate) url: Option<Url>,
}

impl PeerRow {
    /// This reads each peer's secret, to see whether it is revoked.
    pub(crate) async fn all(operator: &Operator, config: &TenantConfig) -> Result<Vec<Self>> {
        let peers = operator.peers().await?;
        let revoked = operator.revoked(&peers).await;
        let row =
            |peer: Peer| Self { revoked: revoked.contains(&peer.name), ..Self::of(peer, config) };
        Ok(peers.into_iter().map(row).collect())
    }

    /// Its budgets, in words.
    pub(crate) fn per_day(&self) -> String {
        let sizes = [
            (self.budgets.max_tasks_per_day, "tasks"),
            (self.budgets.max_tokens_per_day, "tokens"),
        ];
        list(sizes.into_iter().filter_map(|(size, unit)| Some(format!("{} {unit}", size?))))
    }

    /// Which tokens it has, in words.
    pub(crate) fn sends(&self) -> String {
        let jwts = self.identity.iter().map(|it| format!("JWTs of {}", it.issuer));
        let tokens = list(jwts.chain(self.has_token.then(|| "a token".to_owned())));
        if self.revoked { format!("{tokens} (revoked)") } else { tokens }
    }

    fn of(peer: Peer, config: &TenantConfig) -> Self {
        let agents = config
            .reachable(&peer)
            .into_iter()
            .filter(|_| peer.settings.inbound)
            .cloned()
            .collect();
        let (budgets, Peer { name, settings, .. }) = (Budgets::of(&peer, config), peer);
        Self {
            name,
            inbound: settings.inbound,
            has_token: settings.has_token(),
            revoked: false,
            identity: settings.identity,
            agents,
            may_approve: settings.may_approve,
            webhooks: settings.webhooks,
            rate_limit_per_minute: settings
                .rate_limit_per_minute
                .unwrap_or(config.rate_limit_per_minute),
            budgets,
            url: settings.url.as_ref().map(masked),
        }
    }
}
