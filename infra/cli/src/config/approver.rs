//! Checks an entry under `approvers`.

use anyhow::{Context, Result, ensure};
use domain::ApproverName;
use domain::approver::Approver;
use domain::config::TenantConfig;
use url::Url;

use super::file::ApproverEntry;
use super::resolver::Resolver;
use super::tenant::check_approvable;

pub(super) fn resolve(
    name: &ApproverName,
    entry: &ApproverEntry,
    config: &TenantConfig,
    resolver: &mut Resolver<'_>,
) -> Result<Approver> {
    ensure!(!entry.agents.is_empty(), "agents: list those whose approvals they decide");
    entry.agents.iter().try_for_each(|id| check_approvable(config, id)).context("agents")?;
    let mut key = || {
        let url = entry.notify.reveal().parse::<Url>();
        let mut url = url.context("expected a webhook's URL, which starts with https://")?;
        // All of this URL is a secret, so it may have a password.
        _ = (url.set_username(""), url.set_password(None));
        resolver.check_url(&url, entry.allow_http)?;
        resolver.keep(format!("notify.{name}"), &url, &entry.notify)
    };
    Ok(Approver { agents: entry.agents.clone(), key: key().context("notify")?, since: 0 })
}
