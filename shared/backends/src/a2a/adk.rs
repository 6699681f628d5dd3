//! Google ADK sends its thoughts and its tools' traffic as parts, marked in their metadata.

use protocol::{Json, Message, Part};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(super) const KEY_PREFIX: &str = "adk_";
const TYPE_KEY: &str = "adk_type";

fn type_of(part: &Part) -> Option<String> {
    part.metadata.get(TYPE_KEY)?.parse()
}

pub(super) fn is_thought(part: &Part) -> bool {
    part.metadata.get("adk_thought").and_then(Json::parse) == Some(true)
}

/// Whether a part is for the agent itself, and not for its caller.
pub(super) fn is_private(part: &Part) -> bool {
    is_thought(part) || type_of(part).is_some()
}

/// What a tool returned, which is the answer of an agent that ends on a tool.
pub(super) fn tool_result(part: &Part) -> Option<Part> {
    let mut fields: protocol::Metadata = part.as_data()?.parse()?;
    fields
        .remove("response")
        .filter(|_| type_of(part).as_deref() == Some("function_response"))
        .map(Part::of_json)
}

/// The code of an error that ADK reports as if it were progress.
pub(super) fn error_code(message: &Message) -> Option<String> {
    message.metadata.get("adk_error_code")?.parse()
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct ToolCall {
    id: Option<String>,
    pub(super) name: String,
}

impl ToolCall {
    pub(super) fn of(part: &Part) -> Option<Self> {
        part.as_data().filter(|_| type_of(part).as_deref() == Some("function_call"))?.parse()
    }

    pub(super) fn is_confirmation(&self) -> bool {
        self.name == "adk_request_confirmation"
    }

    pub(super) fn response(&self, response: &Value) -> Part {
        let mut part =
            Part::data(&json!({ "id": self.id, "name": self.name, "response": response }));
        part.metadata.insert(TYPE_KEY.to_owned(), Json::of(&"function_response"));
        part
    }
}
