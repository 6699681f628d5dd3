//! What the operator asks for and sees, alike in the terminal, in `--json` and in the console.

mod approvals;
mod audit;
mod peers;
mod tasks;
mod usage;

use anyhow::Result;
use domain::outbound::is_public_parameter;
use domain::text::{Detail, parts_as_text};
use domain::{AgentId, PeerName};
use engine::control::Operator;
use protocol::Part;
use url::Url;

pub(crate) use self::approvals::{ApprovalList, ApprovalRow};
pub(crate) use self::audit::{AuditPage, AuditQuery, AuditRow};
pub(crate) use self::peers::PeerRow;
pub(crate) use self::tasks::{TaskDetail, TaskPage, TaskQuery, TaskRow, TimelineEntry};
pub(crate) use self::usage::{UsageQuery, UsageRow};

/// For a list that is empty: a mistyped name must not look like one that has nothing to show.
/// Records outlive their tenant, peer and agent, so it is only now that those must exist.
pub(crate) async fn explain_nothing(
    operator: &Operator,
    peer: Option<&PeerName>,
    agent: Option<&AgentId>,
) -> Result<()> {
    let (config, tenant) = (operator.config().await?, &operator.tenant);
    if let Some(id) = agent.filter(|id| !config.agents.contains_key(id)) {
        operator.progress.warn(&format!("The tenant {tenant} has no agent {id}."));
    }
    if let Some(name) = peer
        && operator.engine.store.peers.get(tenant, name).await?.is_none()
    {
        operator.progress.warn(&format!("The tenant {tenant} has no peer {name}."));
    }
    Ok(())
}

/// The URL without the values in its query, which may be keys.
pub(crate) fn masked(url: &Url) -> Url {
    let mut masked = url.clone();
    let pair = |pair: &str| match pair.split_once('=') {
        Some((name, _)) if is_public_parameter(name) => pair.to_owned(),
        Some((name, _)) => format!("{name}=[hidden]"),
        None => "[hidden]".to_owned(),
    };
    masked.set_query(
        url.query().map(|it| it.split('&').map(pair).collect::<Vec<_>>().join("&")).as_deref(),
    );
    masked
}

/// A peer, with its subject if it has one. That is quoted, since it may hold any text.
pub(crate) fn sender(peer: &PeerName, subject: Option<&String>) -> String {
    subject.map_or_else(|| peer.to_string(), |subject| format!("{peer} {subject:?}"))
}

/// The parts as text, with files by name.
pub(crate) fn words(parts: &[Part]) -> String {
    parts_as_text(parts, Detail::FileNames)
}
