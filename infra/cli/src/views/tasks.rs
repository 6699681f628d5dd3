//! Tasks, in a list and one by one.

use anyhow::Result;
use domain::approval::{ApprovalEvent, Decision};
use domain::text::{Detail, parts_as_text};
use domain::usage::ModelTokens;
use domain::{AgentId, Cause, ContextId, Entry, Head, Log, LogEvent, PeerName, Seq, TaskId, Time};
use engine::control::{Operator, TaskSelection};
use engine::store::Filter;
use protocol::{Json, Part, State};
use serde::{Deserialize, Serialize};

use super::{ApprovalRow, words};

#[derive(clap::Args, Deserialize)]
pub(crate) struct TaskQuery {
    /// Only this peer's, even if it has been removed
    #[arg(long)]
    pub(crate) peer: Option<PeerName>,
    /// Only this agent's
    #[arg(long)]
    pub(crate) agent: Option<AgentId>,
    /// Only those of this conversation
    #[arg(long, value_name = "ID")]
    context: Option<ContextId>,
    /// Only those that are submitted, working, input-required, completed, failed, canceled or rejected
    #[arg(long, value_parser = state)]
    state: Option<State>,
    /// At most this many [default: 50]
    #[arg(long)]
    limit: Option<u16>,
    /// The next page, by the place that the last one names
    #[arg(long, value_name = "PLACE")]
    before: Option<String>,
}

fn state(name: &str) -> Result<State, &'static str> {
    name.parse().map_err(
        |_| "use submitted, working, input-required, completed, failed, canceled or rejected",
    )
}

#[derive(Serialize)]
pub(crate) struct TaskPage {
    pub(crate) tasks: Vec<TaskRow>,
    /// The `before` of the next page, if there is one.
    pub(crate) next: Option<String>,
}

impl TaskPage {
    pub(crate) async fn read(operator: &Operator, query: TaskQuery) -> Result<Self> {
        let TaskQuery { peer, agent, context, state, limit, before } = query;
        let before = before.map(|it| it.parse()).transpose();
        let wanted = TaskSelection {
            peer,
            filter: Filter { state, context, agent, since: None },
            before: before.map_err(|rule| anyhow::anyhow!("before: {rule}"))?,
            limit: limit.unwrap_or(50).into(),
        };
        let (tasks, next) = operator.tasks(&wanted).await?;
        Ok(Self {
            tasks: tasks.iter().map(TaskRow::from).collect(),
            next: next.map(|it| it.to_string()),
        })
    }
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
#[serde(rename_all = "camelCase")]
pub(crate) struct TaskDetail {
    #[serde(flatten)]
    pub(crate) row: TaskRow,
    seq: Seq,
    /// `answer` or `approval`.
    waits_for: Option<&'static str>,
    cancel_requested: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tokens: Option<ModelTokens>,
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
            waits_for: log
                .head
                .has_open_question()
                .then_some("answer")
                .or(log.head.pending_approval().map(|_| "approval")),
            cancel_requested: log.head.cancel_requested && !log.head.state.is_terminal(),
            tokens: log.head.tokens,
            failure: log.failure().cloned(),
            events,
            approvals: log
                .approvals()
                .into_iter()
                .map(|it| ApprovalRow::of(&log.head, it))
                .collect(),
        }
    }

    /// For the console, which shows the parts and has no use for a second copy as text.
    pub(crate) fn without_repeats(mut self) -> Self {
        self.events.iter_mut().filter(|it| !it.parts.is_empty()).for_each(|it| it.text = None);
        self
    }
}

/// One entry of a task's timeline.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TimelineEntry {
    seq: Seq,
    pub(crate) at: Time,
    pub(crate) kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) text: Option<String>,
    /// Of a message, an output or a status.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    parts: Vec<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    artifact_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    artifact_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) append: Option<bool>,
}

impl TimelineEntry {
    pub(crate) fn of(seq: Seq, entry: &Entry) -> Self {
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
            LogEvent::Approval(ApprovalEvent::Decided {
                decision, by, expired, reason, ..
            }) => {
                let verb = if *decision == Decision::Approve { "approved" } else { "denied" };
                let why = if *expired { ", whose own deadline passed" } else { "" };
                let reason = reason.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
                ("approval", format!("{verb} by {by}{why}{reason}"))
            }
            LogEvent::Approval(ApprovalEvent::Lapsed { .. }) => ("approval", "lapsed".to_owned()),
            LogEvent::Notes(notes) => ("note", Json::of(notes).as_str().to_owned()),
            LogEvent::Fence(why) => ("note", why.clone()),
            LogEvent::Unread(_) => unreachable!("the operator reads whole logs"),
        };
        let (state, cause) = match &entry.event {
            LogEvent::Status { state, cause, .. } => (Some(state.name()), cause.as_ref()),
            _ => (None, None),
        };
        let chunk = entry.chunk();
        Self {
            seq,
            at: entry.at,
            kind,
            text: Some(text),
            // An approval's own row has those of its request.
            parts: if kind == "approval" { Vec::new() } else { entry.event.parts().to_vec() },
            state,
            cause: cause.map(ToString::to_string),
            artifact_name: chunk.and_then(|it| it.artifact.name.clone()),
            artifact_id: chunk.map(|it| it.artifact.artifact_id.clone()),
            append: chunk.map(|it| it.append),
        }
    }
}
