//! A thread's messages, of which only a few matter.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::openai::text_of;

const NO_RESULT: &str =
    "The task ended before this call returned. It may or may not have had its effect.";

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct ThreadMessage {
    pub(super) id: Value,
    r#type: Value,
    role: Value,
    content: Value,
    tool_calls: Value,
    invalid_tool_calls: Value,
    tool_call_id: Value,
    status: Value,
    response_metadata: Value,
    pub(super) usage_metadata: Value,
}

impl ThreadMessage {
    fn is(&self, names: &[&str]) -> bool {
        [&self.r#type, &self.role]
            .iter()
            .any(|it| it.as_str().is_some_and(|it| names.contains(&it)))
    }

    pub(super) fn is_agents(&self) -> bool {
        self.is(&["ai", "AIMessageChunk", "assistant"])
    }

    pub(super) fn is_tools(&self) -> bool {
        self.is(&["tool"])
    }

    pub(super) fn is_error(&self) -> bool {
        self.status == "error"
    }

    pub(super) fn text(&self) -> String {
        text_of(&self.content)
    }

    pub(super) fn calls(&self) -> impl Iterator<Item = &Value> {
        [&self.tool_calls, &self.invalid_tool_calls]
            .into_iter()
            .filter_map(Value::as_array)
            .flatten()
    }

    /// The model's reason for stopping, if that was before the end of its answer.
    pub(super) fn cut_short_by(&self) -> Option<String> {
        let reasons = ["finish_reason", "stop_reason", "stopReason", "done_reason"];
        let reasons = reasons.iter().filter_map(|key| self.response_metadata[key].as_str());
        reasons
            .map(str::to_lowercase)
            .find(|it| ["length", "max_tokens", "content_filter"].contains(&it.as_str()))
    }
}

/// What is left of a thread's messages after each has been looked at once.
#[derive(Default)]
pub(super) struct Messages {
    pub(super) last: Option<ThreadMessage>,
    /// The newest message that called tools, while only tools have spoken since.
    pub(super) calling: Option<ThreadMessage>,
    answered: Vec<Value>,
    /// Replacements for earlier messages whose calls got no result.
    rewrites: Vec<Value>,
    turns: Vec<TurnSize>,
}

/// A user's message and what followed it.
#[derive(Default)]
struct TurnSize {
    ids: Vec<String>,
    bytes: usize,
}

impl Messages {
    pub(super) fn push(&mut self, said: ThreadMessage, bytes: usize) {
        if said.is(&["human", "user"]) {
            self.turns.push(TurnSize::default());
        }
        if let (Some(turn), Some(id)) = (self.turns.last_mut(), said.id.as_str())
            && !said.is(&["system"])
        {
            turn.ids.push(id.to_owned());
            turn.bytes += bytes;
        }
        if said.is_tools() {
            self.answered.push(said.tool_call_id.clone());
        } else {
            // A result must follow its call directly, so it is too late to add one.
            if said.is(&["human", "user"])
                && self.unanswered().next().is_some()
                && let Some(calling) = self.calling.as_ref().filter(|it| it.id.is_string())
            {
                let kept: Vec<_> =
                    calling.calls().filter(|call| self.answered.contains(&call["id"])).collect();
                let content = format!("{}\n({NO_RESULT})", calling.text());
                self.rewrites.push(json!({ "role": "assistant", "id": calling.id, "content": content.trim(), "tool_calls": kept }));
            }
            self.answered.clear();
            self.calling = said.calls().next().map(|_| said.clone());
        }
        self.last = Some(said);
    }

    fn unanswered(&self) -> impl Iterator<Item = &Value> {
        let calls = self.calling.iter().flat_map(ThreadMessage::calls);
        calls.filter(|call| call["id"].is_string() && !self.answered.contains(&call["id"]))
    }

    /// Messages that take the last turn, which failed, out of a thread that has outgrown its model,
    /// and then the oldest until half of the text is left.
    pub(super) fn removals(&self) -> Vec<Value> {
        let Some((failed, earlier)) = self.turns.split_last() else { return Vec::new() };
        let mut left: usize = earlier.iter().map(|turn| turn.bytes).sum();
        let half = (left + failed.bytes) / 2;
        let oldest = earlier.iter().take_while(|turn| {
            let is_too_much = left > half;
            left -= turn.bytes;
            is_too_much
        });
        let ids = oldest.chain([failed]).flat_map(|turn| &turn.ids);
        ids.map(|id| json!({ "role": "remove", "id": id, "content": "" })).collect()
    }

    /// Messages that give every tool call a result. Without one, prebuilt agents and model
    /// providers refuse the thread for good.
    pub(super) fn repairs(&self) -> Vec<Value> {
        let results = self.unanswered().map(|call| {
            json!({ "role": "tool", "tool_call_id": call["id"], "name": call["name"], "content": NO_RESULT, "status": "error" })
        });
        self.rewrites.iter().cloned().chain(results).collect()
    }
}
