//! The audit: who did what, kept apart from the tasks and for longer.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::approval::{ApprovalEvent, Decision};
use crate::config::is_default;
use crate::{AgentId, Draft, Head, Log, LogEvent, PeerName, TaskId, Time};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AuditKind {
    #[default]
    Approval,
    Apply,
    Token,
    Cancel,
    CardKey,
    Tenant,
}

impl AuditKind {
    const ALL: [Self; 6] =
        [Self::Approval, Self::Apply, Self::Token, Self::Cancel, Self::CardKey, Self::Tenant];

    pub fn name(self) -> &'static str {
        ["approval", "apply", "token", "cancel", "card-key", "tenant"][self as usize]
    }
}

impl FromStr for AuditKind {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let kind = Self::ALL.into_iter().find(|it| it.name() == name);
        kind.ok_or("use approval, apply, token, cancel, card-key or tenant")
    }
}

/// One action, as it is stored and as the operator sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AuditRecord {
    pub at: Time,
    pub kind: AuditKind,
    /// As in `approved` or `rotated`.
    pub action: String,
    /// A name that the platform vouches for, as in `approver sales-lead`.
    pub by: String,
    /// Whom it concerns.
    pub peers: Vec<PeerName>,
    pub agents: Vec<AgentId>,
    #[serde(skip_serializing_if = "is_default")]
    pub task_id: Option<TaskId>,
    /// The `sub` of the JWT that the task came with.
    #[serde(skip_serializing_if = "is_default")]
    pub subject: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub approval_id: Option<String>,
    /// What the agent asked to have approved, as text.
    #[serde(skip_serializing_if = "is_default")]
    pub request: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    /// The lines that `apply` printed.
    #[serde(skip_serializing_if = "is_default")]
    pub changes: Vec<String>,
    /// An action of several writes has begun, and is not known to have finished.
    #[serde(skip_serializing_if = "is_default")]
    pub unconfirmed: bool,
}

impl AuditRecord {
    pub fn new(kind: AuditKind, action: &str) -> Self {
        Self { kind, action: action.to_owned(), ..Self::default() }
    }

    pub fn of_token(peer: &PeerName, action: &str) -> Self {
        Self { peers: vec![peer.clone()], ..Self::new(AuditKind::Token, action) }
    }

    /// The records that go with a change to a task. If it ends an approval, `log` must have been
    /// read for [`crate::outline::Need::Approvals`].
    pub fn of_change(log: &Log, draft: &Draft) -> Vec<Self> {
        let Head { id, owner, agent, origin, state, .. } = &draft.head;
        let of_task = |kind, action, by| Self {
            at: draft.at,
            by,
            peers: vec![owner.peer.clone()],
            agents: vec![agent.clone()],
            task_id: Some(*id),
            subject: origin.subject.clone(),
            ..Self::new(kind, action)
        };
        let of_approval = |id: &String, action, by| Self {
            approval_id: Some(id.clone()),
            request: log.approval(id).map(|it| it.request),
            ..of_task(AuditKind::Approval, action, by)
        };
        let approvals = draft.entries.iter().filter_map(|entry| match &entry.event {
            LogEvent::Approval(ApprovalEvent::Decided { id, decision, by, expired, reason }) => {
                let action = if *decision == Decision::Approve { "approved" } else { "denied" };
                let reason = reason.clone().or(expired.then(|| "Its own deadline passed.".into()));
                Some(Self { reason, ..of_approval(id, action, by.to_string()) })
            }
            LogEvent::Approval(ApprovalEvent::Lapsed { id }) => {
                let by = if state.is_terminal() { "the task's end" } else { "the agent" };
                Some(of_approval(id, "lapsed", by.to_owned()))
            }
            _ => None,
        });
        // An agent may yet refuse to stop.
        let action = if state.is_terminal() { "canceled" } else { "asked to cancel" };
        let cancel = draft.canceled_by.clone().map(|by| of_task(AuditKind::Cancel, action, by));
        cancel.into_iter().chain(approvals).collect()
    }
}

/// Which records to list.
#[derive(Clone, Debug, Default)]
pub struct AuditFilter {
    /// Both are inclusive.
    pub since: Option<Time>,
    pub until: Option<Time>,
    pub peer: Option<PeerName>,
    pub agent: Option<AgentId>,
    pub kind: Option<AuditKind>,
}

impl AuditFilter {
    /// Apart from its time, which the store finds by the key.
    pub fn matches(&self, record: &AuditRecord) -> bool {
        self.peer.iter().all(|peer| record.peers.contains(peer))
            && self.agent.iter().all(|agent| record.agents.contains(agent))
            && self.kind.is_none_or(|kind| kind == record.kind)
    }
}
