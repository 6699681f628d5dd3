//! What the operator sees, alike in the terminal, in `--json` and in the console.

use std::collections::BTreeSet;

use anyhow::Result;
use domain::approval::{Approval, ApprovalEvent, Decision};
use domain::config::{Peer, TenantConfig};
use domain::identity::Identity;
use domain::outbound::is_public_parameter;
use domain::text::{Detail, list, parts_as_text};
use domain::{AgentId, Cause, ContextId, Entry, Head, Log, LogEvent, PeerName, Seq, TaskId, Time};
use engine::control::{Operator, TaskSelection};
use protocol::{Json, Part};
use serde::Serialize;
use url::Url;

use crate::args::TaskFilter;

pub(crate) async fn tasks(operator: &Operator, filter: TaskFilter) -> Result<Vec<TaskRow>> {
    let TaskFilter { peer, state, limit } = filter;
    let wanted = TaskSelection { peer, state, limit: limit.unwrap_or(50).into() };
    Ok(operator.tasks(&wanted).await?.iter().map(TaskRow::from).collect())
}

pub(crate) async fn waiting_approvals(operator: &Operator) -> Result<Vec<ApprovalRow>> {
    let waiting = operator.waiting_approvals().await?.into_iter();
    Ok(waiting.map(|(task, approval)| ApprovalRow::of(&task, approval)).collect())
}

pub(crate) async fn peers(operator: &Operator) -> Result<Vec<PeerRow>> {
    let config = operator.config().await?;
    Ok(operator.peers().await?.into_iter().map(|peer| PeerRow::of(peer, &config)).collect())
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TaskRow {
    pub(crate) id: TaskId,
    pub(crate) peer: PeerName,
    /// The `sub` of the JWT that the task came with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) subject: Option<String>,
    pub(crate) agent: AgentId,
    pub(crate) context_id: ContextId,
    pub(crate) state: &'static str,
    pub(crate) created: Time,
    pub(crate) updated: Time,
}

impl From<&Head> for TaskRow {
    fn from(task: &Head) -> Self {
        Self {
            id: task.id,
            peer: task.owner.peer.clone(),
            subject: task.origin.subject.clone(),
            agent: task.agent.clone(),
            context_id: task.context.clone(),
            state: task.state.name(),
            created: task.created,
            updated: task.status_at,
        }
    }
}

#[derive(Serialize)]
pub(crate) struct TaskDetail {
    #[serde(flatten)]
    pub(crate) row: TaskRow,
    seq: Seq,
    /// The backend's own words, if the task failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    failure: Option<Cause>,
    pub(crate) events: Vec<TimelineEntry>,
    approvals: Vec<ApprovalRow>,
}

impl TaskDetail {
    pub(crate) fn after(log: &Log, seq: Seq) -> Self {
        let events = log.after(seq).map(|(seq, entry)| TimelineEntry::of(seq, entry)).collect();
        Self {
            row: (&log.head).into(),
            seq: log.seq(),
            failure: log.failure().cloned(),
            events,
            approvals: log
                .approvals()
                .into_iter()
                .map(|it| ApprovalRow::of(&log.head, it))
                .collect(),
        }
    }
}

/// One entry of a task's timeline.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TimelineEntry {
    seq: Seq,
    pub(crate) at: Time,
    pub(crate) kind: &'static str,
    pub(crate) text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    artifact_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) append: Option<bool>,
}

impl TimelineEntry {
    fn of(seq: Seq, entry: &Entry) -> Self {
        let (kind, text) = match &entry.event {
            LogEvent::Message(message) => ("message", words(&message.parts)),
            LogEvent::Status { state, parts, .. } if parts.is_empty() => {
                ("status", state.name().to_owned())
            }
            LogEvent::Status { state, parts, cause } => {
                let said = cause.as_ref().map(|cause| format!("\nThe agent said: {cause}"));
                (
                    "status",
                    format!("{}: {}{}", state.name(), words(parts), said.unwrap_or_default()),
                )
            }
            LogEvent::Output(chunk) => ("output", words(&chunk.artifact.parts)),
            LogEvent::Approval(ApprovalEvent::Asked { parts, .. }) => {
                ("approval", format!("asked: {}", parts_as_text(parts, Detail::FileContents)))
            }
            LogEvent::Approval(ApprovalEvent::Decided { decision, by, expired, .. }) => {
                let verb = if *decision == Decision::Approve { "approved" } else { "denied" };
                let why = if *expired { ", whose own deadline passed" } else { "" };
                ("approval", format!("{verb} by {by}{why}"))
            }
            LogEvent::Approval(ApprovalEvent::Lapsed { .. }) => ("approval", "lapsed".to_owned()),
            LogEvent::Notes(notes) => ("note", Json::of(notes).as_str().to_owned()),
            LogEvent::Fence(why) => ("note", why.clone()),
            LogEvent::Unread(_) => unreachable!("the operator reads whole logs"),
        };
        let (artifact_id, append) =
            entry.chunk().map(|chunk| (chunk.artifact.artifact_id.clone(), chunk.append)).unzip();
        Self { seq, at: entry.at, kind, text, artifact_id, append }
    }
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

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ApprovalRow {
    #[serde(flatten)]
    pub(crate) approval: Approval,
    decided_by: Option<String>,
    pub(crate) task_id: TaskId,
    pub(crate) peer: PeerName,
    /// The `sub` of the JWT that the task came with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) subject: Option<String>,
    pub(crate) agent: AgentId,
}

impl ApprovalRow {
    pub(crate) fn of(task: &Head, approval: Approval) -> Self {
        Self {
            decided_by: approval.decided_by.as_ref().map(ToString::to_string),
            approval,
            task_id: task.id,
            peer: task.owner.peer.clone(),
            subject: task.origin.subject.clone(),
            agent: task.agent.clone(),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PeerRow {
    pub(crate) name: PeerName,
    pub(crate) inbound: bool,
    pub(crate) has_token: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    identity: Option<Identity>,
    /// Only `peer list` looks, and only for a peer with an identity.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) revoked: bool,
    pub(crate) agents: Vec<AgentId>,
    pub(crate) may_approve: BTreeSet<AgentId>,
    pub(crate) webhooks: BTreeSet<String>,
    pub(crate) rate_limit_per_minute: u64,
    pub(crate) url: Option<Url>,
}

impl PeerRow {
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
        let Peer { name, settings, .. } = peer;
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
            url: settings.url.as_ref().map(masked),
        }
    }
}
