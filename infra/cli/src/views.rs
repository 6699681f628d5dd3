//! What the operator sees, alike in the terminal, in `--json` and in the console.

use std::collections::BTreeSet;

use domain::approval::{self, Approval, Decider, Decision, Record};
use domain::config::{Peer, TenantConfig};
use domain::{AgentId, Cause, ContextId, Entry, Event, Log, PeerName, Seq, Task, TaskId, Time};
use protocol::{Content, Json, Part};
use serde::Serialize;
use url::Url;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TaskRow {
    pub(crate) id: TaskId,
    pub(crate) peer: PeerName,
    pub(crate) agent: AgentId,
    pub(crate) context_id: ContextId,
    pub(crate) state: &'static str,
    pub(crate) created: Time,
    pub(crate) updated: Time,
}

impl From<&Task> for TaskRow {
    fn from(task: &Task) -> Self {
        Self {
            id: task.id,
            peer: task.owner.peer.clone(),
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
    pub(crate) events: Vec<Moment>,
    approvals: Vec<ApprovalRow>,
}

impl TaskDetail {
    pub(crate) fn after(log: &Log, seq: Seq) -> Self {
        let events = log.after(seq).map(|(seq, entry)| Moment::of(seq, entry)).collect();
        Self {
            row: (&log.task).into(),
            seq: log.seq(),
            failure: log.failure().cloned(),
            events,
            approvals: ApprovalRow::all(log),
        }
    }
}

/// One entry of a task's timeline.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Moment {
    seq: Seq,
    pub(crate) at: Time,
    pub(crate) kind: &'static str,
    pub(crate) text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    artifact_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) append: Option<bool>,
}

impl Moment {
    fn of(seq: Seq, entry: &Entry) -> Self {
        let (kind, text) = match &entry.event {
            Event::Message(message) => ("message", words(&message.parts)),
            Event::Status { state, parts, .. } if parts.is_empty() => {
                ("status", state.name().to_owned())
            }
            Event::Status { state, parts, cause } => {
                let said = cause.as_ref().map(|cause| format!("\nThe agent said: {cause}"));
                (
                    "status",
                    format!("{}: {}{}", state.name(), words(parts), said.unwrap_or_default()),
                )
            }
            Event::Output(chunk) => ("output", words(&chunk.artifact.parts)),
            Event::Approval(Record::Asked { parts, .. }) => {
                ("approval", format!("asked: {}", approval::describe(parts)))
            }
            Event::Approval(Record::Decided { decision, by, expired, .. }) => {
                let verb = if *decision == Decision::Approve { "approved" } else { "denied" };
                let why = if *expired { ", whose own deadline passed" } else { "" };
                ("approval", format!("{verb} by {}{why}", decider(by)))
            }
            Event::Approval(Record::Lapsed { .. }) => ("approval", "lapsed".to_owned()),
            Event::Notes(notes) => ("note", Json::of(notes).as_str().to_owned()),
            Event::Fence(why) => ("note", why.clone()),
        };
        let chunk = if let Event::Output(chunk) = &entry.event { Some(chunk) } else { None };
        let (artifact_id, append) =
            chunk.map(|chunk| (chunk.artifact.artifact_id.clone(), chunk.append)).unzip();
        Self { seq, at: entry.at, kind, text, artifact_id, append }
    }
}

/// The parts as text, with files by name.
pub(crate) fn words(parts: &[Part]) -> String {
    let lines = parts.iter().map(|part| match &part.content {
        Content::Text(text) => text.clone(),
        Content::Data(data) => data.as_str().to_owned(),
        Content::Url(url) => format!("[file at {url}]"),
        Content::Raw(_) => {
            format!("[file {}]", part.filename.as_deref().unwrap_or("without a name"))
        }
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn decider(by: &Decider) -> String {
    match by {
        Decider::Operator(name) => format!("operator {name}"),
        Decider::Peer(name) => format!("peer {name}"),
        Decider::Deadline => "the deadline".to_owned(),
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ApprovalRow {
    #[serde(flatten)]
    pub(crate) approval: Approval,
    decided_by: Option<String>,
    pub(crate) task_id: TaskId,
    pub(crate) peer: PeerName,
    pub(crate) agent: AgentId,
}

impl ApprovalRow {
    pub(crate) fn all(log: &Log) -> Vec<Self> {
        let row = |approval: Approval| Self {
            decided_by: approval.decided_by.as_ref().map(decider),
            approval,
            task_id: log.task.id,
            peer: log.task.owner.peer.clone(),
            agent: log.task.agent.clone(),
        };
        log.approvals().into_iter().map(row).collect()
    }

    pub(crate) fn outcome(&self) -> String {
        let outcome = format!("{:?}", self.approval.outcome).to_lowercase();
        self.decided_by
            .as_ref()
            .map_or(outcome.clone(), |by| format!("{outcome} (decided by {by})"))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PeerRow {
    pub(crate) name: PeerName,
    pub(crate) inbound: bool,
    pub(crate) agents: Vec<AgentId>,
    pub(crate) may_approve: BTreeSet<AgentId>,
    pub(crate) webhooks: BTreeSet<String>,
    pub(crate) rate_limit_per_minute: u64,
    pub(crate) url: Option<Url>,
}

impl PeerRow {
    pub(crate) fn of(peer: Peer, config: &TenantConfig) -> Self {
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
            agents,
            may_approve: settings.may_approve,
            webhooks: settings.webhooks,
            rate_limit_per_minute: settings
                .rate_limit_per_minute
                .unwrap_or(config.rate_limit_per_minute),
            url: settings.url,
        }
    }
}
