//! What a downstream task waits for, and an answer in the form that its framework acts on.

use domain::approval::{Decision, Resolution, Verdict, requested_id};
use protocol::{Json, Part, State, Status, Time};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::adk::{self, ToolCall};
use crate::event::{DENIED, NOBODY_DECIDED};
use crate::{PauseRequest, PauseRequestKind, Turn};

/// The handle of a pause.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct DownstreamPause {
    /// Set when the agent names its request, as another gateway does.
    pub(super) approval: Option<String>,
    digest: String,
    pub(super) since: Option<Time>,
    /// ADK's calls that wait for a response.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    calls: Vec<ToolCall>,
    /// The ids of Strands's interrupts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) interrupts: Vec<String>,
}

fn data_of(part: &Part) -> Option<Value> {
    part.as_data()?.parse()
}

/// Servers on protobuf write a data part's keys in any order, and `Value` sorts them.
fn with_sorted_keys(part: &Part) -> Part {
    data_of(part).map_or(part.clone(), |data| Part::data(&data))
}

fn digest(status: &Status, spell: fn(&Part) -> Part) -> String {
    let message = status.message.as_ref();
    let message =
        message.map(|it| (&it.message_id, it.parts.iter().map(spell).collect::<Vec<_>>()));
    domain::digest(Json::of(&(message, status.timestamp)).as_str())[..16].to_owned()
}

fn waits(status: &Status) -> bool {
    matches!(status.state, State::InputRequired | State::AuthRequired)
}

impl DownstreamPause {
    /// Whether the task still waits for this. A handle that 0.1.0 stored has the parts as they came.
    pub(super) fn is_shown_by(&self, status: &Status) -> bool {
        waits(status)
            && [with_sorted_keys, Part::clone]
                .into_iter()
                .any(|spell| digest(status, spell) == self.digest)
    }

    pub(super) fn of(status: &Status) -> Option<Self> {
        waits(status).then(|| {
            let parts = || status.message.iter().flat_map(|it| &it.parts);
            let interrupts = parts().filter_map(data_of).flat_map(|mut data| {
                let listed = data.get_mut("interrupts").and_then(Value::as_array_mut);
                listed.map(std::mem::take).unwrap_or_default()
            });
            Self {
                since: status.timestamp,
                approval: parts().find_map(requested_id),
                digest: digest(status, with_sorted_keys),
                calls: parts().filter_map(ToolCall::of).collect(),
                interrupts: interrupts
                    .filter_map(|it| Some(it["interruptId"].as_str()?.to_owned()))
                    .collect(),
            }
        })
    }

    pub(super) fn pause(&self, state: State, mut parts: Vec<Part>) -> PauseRequest {
        // What guards an action is never passed on as a question, or a peer that may not approve
        // here could answer it.
        let is_approval = state == State::AuthRequired
            || self.approval.is_some()
            || self.calls.iter().any(ToolCall::is_confirmation);
        let declared =
            parts.iter().filter_map(data_of).find_map(|it| PauseRequestKind::declared_by(&it));
        let kind = if is_approval {
            PauseRequestKind::Approval
        } else {
            declared.unwrap_or(PauseRequestKind::Either)
        };
        // Another gateway's data part only repeats its text, beside an id and a deadline of its own.
        let texts: Vec<_> = parts.iter().filter_map(Part::as_text).map(Value::from).collect();
        let is_repeat = |data: Value| {
            data.as_object()
                .is_some_and(|fields| fields.keys().eq(["approvalId", "deadline", "request"]))
                && texts.contains(&data["request"])
        };
        parts.retain(|part| !adk::is_thought(part) && !data_of(part).is_some_and(is_repeat));
        if parts.is_empty() {
            parts.push(Part::text("The agent waits for an answer."));
        }
        PauseRequest { kind, parts, handle: Json::of(self).as_str().to_owned() }
    }

    pub(super) fn decision(&self, resolution: Resolution) -> Vec<Part> {
        let approved = resolution == Resolution::Approved;
        // Strands's tools compare with "y" or test for truth, and "" is a no to both.
        let responses = self
            .responses(&json!({ "confirmed": approved }), &json!(if approved { "y" } else { "" }));
        if !responses.is_empty() {
            return responses;
        }
        let words = match resolution {
            Resolution::Approved => "Approved.",
            Resolution::Denied => DENIED,
            Resolution::Expired => NOBODY_DECIDED,
        };
        let verdict = self.approval.as_ref().map(|id| {
            let decision = if approved { Decision::Approve } else { Decision::Deny };
            Verdict { expired: resolution == Resolution::Expired, ..Verdict::new(id, decision) }
        });
        [Part::text(words)].into_iter().chain(verdict.as_ref().map(Part::data)).collect()
    }

    pub(super) fn answer(&self, turn: &Turn) -> Vec<Part> {
        let parts = turn.parts();
        let data = if let [part] = &parts[..] { data_of(part) } else { None };
        // A peer that knows the framework may have written the response out itself.
        let inner = |it: &Value| {
            ["/interruptResponse/response", "/response"]
                .iter()
                .find_map(|at| it.pointer(at).cloned())
        };
        let value = data.map_or(json!(turn.prompt.text), |data| inner(&data).unwrap_or(data));
        let object = if value.is_object() { value.clone() } else { json!({ "result": value }) };
        let responses = self.responses(&object, &value);
        if !responses.is_empty() {
            return responses;
        }
        // The pause may have turned into an approval, which this peer must not be able to grant.
        let is_verdict =
            |part: &Part| part.as_data().is_some_and(|it| it.parse::<Verdict>().is_some());
        let parts =
            parts.into_iter().map(|part| if is_verdict(&part) { as_text(part) } else { part });
        parts.map(without_authority).collect()
    }

    /// Both frameworks refuse a reply that has anything beside these.
    fn responses(&self, for_calls: &Value, for_interrupts: &Value) -> Vec<Part> {
        let interrupts = self.interrupts.iter().map(|id| {
            Part::data(
                &json!({ "interruptResponse": { "interruptId": id, "response": for_interrupts } }),
            )
        });
        self.calls.iter().map(|call| call.response(for_calls)).chain(interrupts).collect()
    }
}

fn as_text(part: Part) -> Part {
    part.as_data().map(|data| Part::text(data.as_str())).unwrap_or(part)
}

/// A peer's part that cannot approve anything. ADK and Strands act on a response in any message
/// of the context, even after the task that asked was canceled.
pub(super) fn without_authority(mut part: Part) -> Part {
    part.metadata.retain(|key, _| !key.starts_with(adk::KEY_PREFIX));
    let fields = part.as_data().and_then(Json::parse::<protocol::Metadata>);
    // Keys that cannot be read could spell anything.
    let is_unreadable = fields.is_none() && part.as_data().is_some_and(Json::is_object);
    if is_unreadable || fields.is_some_and(|it| it.contains_key("interruptResponse")) {
        as_text(part)
    } else {
        part
    }
}
