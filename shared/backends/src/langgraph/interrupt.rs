//! A graph's `interrupt()`, and the value that it gets back.

use domain::approval::Resolution;
use protocol::{Content, Json, Part};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::event::{DENIED, NOBODY_DECIDED};
use crate::{PauseRequest, PauseRequestKind, Resumption, RunEvent};

#[derive(Deserialize)]
pub(super) struct Interrupt {
    pub(super) id: String,
    value: Json,
}

/// The handle of a pause.
#[derive(Serialize, Deserialize)]
pub(super) struct InterruptRef {
    pub(super) id: String,
    /// How many decisions LangChain's human-in-the-loop middleware wants, if it is what asked.
    actions: Option<usize>,
}

/// The libraries whose interrupts want more than `True` or `False`.
enum Convention<'a> {
    /// LangChain's middleware, when it asks for each call on its own.
    ToolApproval,
    AgentInbox(&'a [Value]),
}

impl<'a> Convention<'a> {
    fn of(value: &'a Value) -> Option<Self> {
        let requests = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if !requests.is_empty() && requests.iter().all(|it| it["action_request"].is_object()) {
            return Some(Self::AgentInbox(requests));
        }
        (value["type"] == "tool_approval").then_some(Self::ToolApproval)
    }
}

impl Interrupt {
    pub(super) fn into_pause(self) -> RunEvent {
        let value: Value = self.value.parse().unwrap_or_default();
        let waiting = InterruptRef {
            id: self.id,
            actions: value["action_requests"].as_array().map(Vec::len),
        };
        let kind = match Convention::of(&value) {
            // An inbox request that cannot be accepted can only be answered.
            Some(Convention::AgentInbox(requests))
                if requests.iter().all(|it| it["config"]["allow_accept"] == false) =>
            {
                None
            }
            Some(_) => Some(PauseRequestKind::Approval),
            None => waiting.actions.map(|_| PauseRequestKind::Approval),
        };
        RunEvent::Paused(PauseRequest {
            kind: PauseRequestKind::declared_by(&value)
                .or(kind)
                .unwrap_or(PauseRequestKind::Either),
            parts: vec![Part::of_json(self.value)],
            handle: Json::of(&waiting).as_str().to_owned(),
        })
    }

    /// What `interrupt()` returns in the graph. A denial is `false`, since any text would be truthy.
    pub(super) fn resume_value(&self, waiting: &InterruptRef, resumption: &Resumption) -> Json {
        let value: Value = self.value.parse().unwrap_or_default();
        let (convention, turn) = (Convention::of(&value), &resumption.turn);
        let Some(resolution) = resumption.resolution() else {
            return match (&turn.parts()[..], convention) {
                ([Part { content: Content::Data(data), .. }], _) => data.clone(),
                (_, Some(Convention::AgentInbox(requests))) => Json::of(&vec![
                    json!({ "type": "response", "args": turn.prompt.text });
                    requests.len()
                ]),
                _ => Json::of(&turn.prompt.text),
            };
        };
        let decision = match resolution {
            Resolution::Approved => json!({ "type": "approve" }),
            Resolution::Denied => json!({ "type": "reject" }),
            Resolution::Expired => json!({ "type": "reject", "message": NOBODY_DECIDED }),
        };
        Json::of(&match (waiting.actions, convention) {
            (Some(actions), _) => json!({ "decisions": vec![decision; actions] }),
            (_, Some(Convention::ToolApproval)) => decision,
            (_, Some(Convention::AgentInbox(requests))) => {
                requests.iter().map(|it| inbox_reply(&it["config"], resolution)).collect()
            }
            (None, None) => json!(resolution == Resolution::Approved),
        })
    }
}

fn inbox_reply(config: &Value, resolution: Resolution) -> Value {
    let may_respond = config["allow_respond"] == true;
    match resolution {
        Resolution::Approved => json!({ "type": "accept", "args": null }),
        Resolution::Expired if may_respond => json!({ "type": "response", "args": NOBODY_DECIDED }),
        Resolution::Denied if may_respond && config["allow_ignore"] != true => {
            json!({ "type": "response", "args": DENIED })
        }
        _ => json!({ "type": "ignore", "args": null }),
    }
}
