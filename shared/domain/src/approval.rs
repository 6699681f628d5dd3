//! Requests for approval, and the record of who decided what and when.

use std::fmt;

use protocol::{Error, Message, Part};
use serde::{Deserialize, Serialize};

use crate::limits::REASON_CHARS;
use crate::text::{Detail, parts_as_text};
use crate::{ApproverName, Entry, LogEvent, PeerName, TaskId, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Approve,
    Deny,
}

/// Who decided an approval.
#[derive(Clone, Debug, PartialEq)]
pub enum Decider {
    /// By the name that IAM, the database or the operating system has for them.
    Operator(String),
    Approver(ApproverName),
    Peer(PeerName),
    Deadline,
}

/// What a task's log says about an approval.
#[derive(Clone, Debug, PartialEq)]
pub enum ApprovalEvent {
    Asked {
        id: String,
        parts: Vec<Part>,
        deadline: Time,
    },
    Decided {
        id: String,
        decision: Decision,
        by: Decider,
        /// A peer says that it denies because its own deadline passed.
        expired: bool,
        /// For the operator and the audit alone.
        reason: Option<String>,
    },
    /// The backend stopped waiting before any decision reached it.
    Lapsed {
        id: String,
    },
}

/// The data part with which a peer decides.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    #[serde(alias = "approval_id")]
    pub approval_id: String,
    pub decision: Decision,
    /// With a denial from another gateway: nobody refused, but its deadline passed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub expired: bool,
    /// Only the operator and approvers give one.
    #[serde(skip)]
    pub reason: Option<String>,
}

/// How a request for approval ended, as the backend is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Resolution {
    Approved,
    Denied,
    /// Nobody decided by the deadline.
    Expired,
}

impl Verdict {
    pub fn new(approval_id: &str, decision: Decision) -> Self {
        Self { approval_id: approval_id.to_owned(), decision, expired: false, reason: None }
    }

    /// A blank reason is none.
    pub fn because(self, reason: &str) -> Result<Self, String> {
        // A browser sends each line break as two characters, and counts it as one.
        let reason = reason.trim().replace("\r\n", "\n");
        if reason.chars().count() > REASON_CHARS {
            return Err(format!("the reason is longer than {REASON_CHARS} characters"));
        }
        Ok(Self { reason: Some(reason).filter(|it| !it.is_empty()), ..self })
    }

    /// The decision in a message, or an error that shows how to write one.
    pub fn of(message: &Message) -> Result<Self, Error> {
        let mut data =
            message.parts.iter().filter_map(Part::as_data).filter(|data| data.is_object());
        data.find_map(|data| data.parse()).ok_or_else(|| {
            let wanted = r#"{"approvalId": "…", "decision": "approve" or "deny"}"#;
            Error::invalid("message.parts", format!("this task waits for a data part {wanted}"))
        })
    }
}

/// The id in the data part with which a gateway asks its peer for a decision.
pub fn requested_id(part: &Part) -> Option<String> {
    let data: serde_json::Value = part.as_data()?.parse()?;
    data["approvalId"].as_str().map(str::to_owned)
}

/// An approval's id starts with its task's.
pub fn task_of(approval: &str) -> Option<TaskId> {
    approval.split_once('.')?.0.parse().ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ApprovalState {
    Waiting,
    Approved,
    Denied,
    Lapsed,
}

impl ApprovalState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Approved => "approved",
            Self::Denied => "denied",
            Self::Lapsed => "lapsed",
        }
    }
}

/// An approval as the operator sees it.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Approval {
    pub approval_id: String,
    /// The parts as text.
    pub request: String,
    pub parts: Vec<Part>,
    pub asked_at: Time,
    pub deadline: Time,
    pub outcome: ApprovalState,
    #[serde(skip)]
    pub decided_by: Option<Decider>,
    pub decided_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip)]
    expired: bool,
}

impl Approval {
    /// As in `denied (decided by the deadline)`.
    pub fn outcome_in_words(&self) -> String {
        let by = self.decided_by.as_ref().map(|by| format!(" (decided by {by})"));
        self.outcome.name().to_owned() + &by.unwrap_or_default()
    }

    /// Anything but a recorded approval is a no.
    pub fn resolution(&self) -> Resolution {
        match self.outcome {
            ApprovalState::Approved => Resolution::Approved,
            _ if self.expired => Resolution::Expired,
            _ => Resolution::Denied,
        }
    }
}

impl fmt::Display for Decider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operator(name) => write!(f, "operator {name}"),
            Self::Approver(name) => write!(f, "approver {name}"),
            Self::Peer(name) => write!(f, "peer {name}"),
            Self::Deadline => f.write_str("the deadline"),
        }
    }
}

/// The approvals that a task's entries add up to, oldest first.
pub(crate) fn from_entries<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<Approval> {
    let mut approvals: Vec<Approval> = Vec::new();
    for &Entry { at, ref event, .. } in entries {
        let LogEvent::Approval(record) = event else { continue };
        // One approval is open at a time, so an outcome belongs to the newest.
        match (record, approvals.last_mut()) {
            (ApprovalEvent::Asked { id, parts, deadline }, _) => approvals.push(Approval {
                approval_id: id.clone(),
                request: parts_as_text(parts, Detail::FileContents),
                parts: parts.clone(),
                asked_at: at,
                deadline: *deadline,
                outcome: ApprovalState::Waiting,
                decided_by: None,
                decided_at: None,
                reason: None,
                expired: false,
            }),
            (ApprovalEvent::Decided { decision, by, expired, reason, .. }, Some(approval)) => {
                approval.reason.clone_from(reason);
                approval.expired = *expired || *by == Decider::Deadline;
                approval.outcome = match decision {
                    Decision::Approve => ApprovalState::Approved,
                    Decision::Deny => ApprovalState::Denied,
                };
                (approval.decided_by, approval.decided_at) = (Some(by.clone()), Some(at));
            }
            (ApprovalEvent::Lapsed { .. }, Some(approval)) => {
                approval.outcome = ApprovalState::Lapsed
            }
            (_, None) => {}
        }
    }
    approvals
}
