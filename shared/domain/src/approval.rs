//! Requests for approval, and the record of who decided what and when.

use protocol::{Content, Error, Message, Part};
use serde::{Deserialize, Serialize};

use crate::abilities::media_type;
use crate::{Event, Log, PeerName, TaskId, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Approve,
    Deny,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decider {
    Operator(String),
    Peer(PeerName),
    Deadline,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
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
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        expired: bool,
    },
    /// The backend stopped waiting before any decision reached it.
    Lapsed {
        id: String,
    },
}

/// The data part with which a peer decides.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    #[serde(alias = "approval_id")]
    pub approval_id: String,
    pub decision: Decision,
    /// With a denial from another gateway: nobody refused, but its deadline passed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub expired: bool,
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
        Self { approval_id: approval_id.to_owned(), decision, expired: false }
    }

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

/// Everything that was asked, as text: each part on lines of its own.
pub fn describe(parts: &[Part]) -> String {
    let describe = |part: &Part| {
        let file =
            || format!("{} ({})", part.filename.as_deref().unwrap_or("a file"), media_type(part));
        match &part.content {
            Content::Text(text) => text.clone(),
            Content::Data(data) => data.as_str().to_owned(),
            Content::Url(url) => format!("[{} at {url} ]", file()),
            Content::Raw(_) => {
                let bytes = part.bytes().unwrap_or_default();
                let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
                let content = text.map(|text| format!("\n{text}")).unwrap_or_default();
                format!("[{}, {} bytes]{content}", file(), bytes.len())
            }
        }
    };
    parts.iter().map(describe).collect::<Vec<_>>().join("\n")
}

/// An approval's id starts with its task's.
pub fn task_of(approval: &str) -> Option<TaskId> {
    approval.split_once('.')?.0.parse().ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Waiting,
    Approved,
    Denied,
    Lapsed,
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
    pub outcome: Outcome,
    #[serde(skip)]
    pub decided_by: Option<Decider>,
    pub decided_at: Option<Time>,
    #[serde(skip)]
    expired: bool,
}

impl Approval {
    /// Anything but a recorded approval is a no.
    pub fn resolution(&self) -> Resolution {
        match self.outcome {
            Outcome::Approved => Resolution::Approved,
            _ if self.expired => Resolution::Expired,
            _ => Resolution::Denied,
        }
    }
}

impl Log {
    pub fn approvals(&self) -> Vec<Approval> {
        let mut approvals: Vec<Approval> = Vec::new();
        for entry in &self.entries {
            let Event::Approval(record) = &entry.event else { continue };
            // One approval is open at a time, so an outcome belongs to the newest.
            match (record, approvals.last_mut()) {
                (Record::Asked { id, parts, deadline }, _) => approvals.push(Approval {
                    approval_id: id.clone(),
                    request: describe(parts),
                    parts: parts.clone(),
                    asked_at: entry.at,
                    deadline: *deadline,
                    outcome: Outcome::Waiting,
                    decided_by: None,
                    decided_at: None,
                    expired: false,
                }),
                (Record::Decided { decision, by, expired, .. }, Some(approval)) => {
                    approval.expired = *expired || *by == Decider::Deadline;
                    approval.outcome = match decision {
                        Decision::Approve => Outcome::Approved,
                        Decision::Deny => Outcome::Denied,
                    };
                    (approval.decided_by, approval.decided_at) = (Some(by.clone()), Some(entry.at));
                }
                (Record::Lapsed { .. }, Some(approval)) => approval.outcome = Outcome::Lapsed,
                (_, None) => {}
            }
        }
        approvals
    }
}
