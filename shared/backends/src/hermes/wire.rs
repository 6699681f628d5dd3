//! What Hermes sends, in 0.19.0 and in the later versions that give approvals an id.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An event, or a run's status: they share most of their fields.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Report {
    pub(super) event: Option<String>,
    pub(super) status: Option<String>,
    pub(super) delta: Option<String>,
    pub(super) tool: Option<String>,
    pub(super) output: Option<String>,
    pub(super) command: Option<String>,
    pub(super) description: Option<String>,
    pub(super) approval: Option<Box<Report>>,
    pub(super) execution_generation: Option<Value>,
    timestamp: Option<f64>,
    updated_at: Option<f64>,
    last_event: Option<String>,
    request_id: Option<String>,
    prompt_id: Option<String>,
    pending_controls: Option<Vec<Report>>,
}

/// Which request for approval is meant.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) id: Option<String>,
    pub(super) generation: Option<Value>,
    asked_at: f64,
}

impl Request {
    /// Without ids, a request is known by its time. The status is stamped just after the event,
    /// and the next request cannot come until this one is answered or has timed out.
    pub(super) fn is(&self, other: &Self) -> bool {
        match (&self.id, &other.id) {
            (Some(id), Some(other)) => id == other,
            _ => (self.asked_at - other.asked_at).abs() < 0.5,
        }
    }
}

impl Report {
    pub(super) fn request(&self) -> Request {
        let nested =
            self.approval.as_deref().into_iter().chain(self.pending_controls.iter().flatten());
        let mut reports = [self].into_iter().chain(nested);
        Request {
            id: reports.find_map(|it| it.request_id.clone().or(it.prompt_id.clone())),
            generation: self.execution_generation.clone(),
            asked_at: self.timestamp.or(self.updated_at).unwrap_or_default(),
        }
    }

    /// The request that a status says is waiting. After a timeout 0.19.0 keeps the status
    /// `waiting_for_approval`, and only `last_event` moves on.
    pub(super) fn waiting(&self) -> Option<Request> {
        let request = self.request();
        let is_open =
            request.id.is_some() || self.last_event.as_deref() == Some("approval.request");
        (self.status.as_deref() == Some("waiting_for_approval") && is_open).then_some(request)
    }
}

#[derive(Deserialize)]
pub(super) struct Accepted {
    pub(super) run_id: String,
}

#[derive(Deserialize)]
pub(super) struct SessionMessages {
    data: Vec<SessionMessage>,
}

#[derive(Deserialize)]
struct SessionMessage {
    tool_calls: Option<Vec<Value>>,
}

impl SessionMessages {
    /// The newest tool calls, among which is the one that waits.
    pub(super) fn newest_calls(self) -> Option<String> {
        let calls = self.data.into_iter().rev().find_map(|message| message.tool_calls)?;
        let described = calls.iter().map(|call| {
            let field = |name: &str| call["function"][name].as_str().unwrap_or_default();
            format!("{} {}", field("name"), field("arguments"))
        });
        Some(described.collect::<Vec<_>>().join("\n"))
    }
}
