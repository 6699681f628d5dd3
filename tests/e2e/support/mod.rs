mod frameworks;
mod gateway;
mod issuer;
mod mock;
mod peer;
mod playback;
mod process;
mod servers;

use std::time::Duration;

use serde_json::{Value, json};

pub(crate) use self::gateway::Gateway;
pub(crate) use self::issuer::{AUDIENCE, Issuer, Key, encoded, is_signed_by, now};
pub(crate) use self::mock::{Mock, SECRET, WORDS};
pub(crate) use self::peer::{Events, Peer};
pub(crate) use self::playback::{CUT, Playback, Reply, Request, STALL, sse};
pub(crate) use self::process::{Process, cli, stdout};
pub(crate) use self::servers::{Server, on_database};

/// The first `Some`. The limit only keeps a failure from hanging.
pub(crate) async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = std::time::Instant::now() + Duration::from_secs(150);
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(std::time::Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

pub(crate) fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// The parameters of a send with `text`, and `fields` added to its message.
pub(crate) fn message(text: &str, fields: Value) -> Value {
    let base = json!({ "messageId": uuid::Uuid::new_v4(), "role": "ROLE_USER", "parts": [{ "text": text }] });
    json!({ "message": merged(base, fields) })
}

pub(crate) fn call(method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params })
}

pub(crate) fn state(task: &Value) -> &str {
    let state = task["status"]["state"].as_str().unwrap_or_else(|| panic!("not a task: {task}"));
    state.trim_start_matches("TASK_STATE_")
}

pub(crate) fn reason(task: &Value) -> &str {
    task["status"]["message"]["parts"][0]["text"].as_str().unwrap_or_default()
}

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn answer(task: &Value) -> String {
    let parts = items(&task["artifacts"]).iter().flat_map(|artifact| items(&artifact["parts"]));
    parts.filter_map(|part| part["text"].as_str()).collect()
}

/// The text of each artifact update, in either dialect.
pub(crate) fn pieces(events: &[(u64, Value)]) -> Vec<&str> {
    let updates = events.iter().map(|(_, event)| event.get("artifactUpdate").unwrap_or(event));
    updates.filter_map(|update| update["artifact"]["parts"][0]["text"].as_str()).collect()
}

pub(crate) fn id_of(task: &Value) -> Value {
    json!({ "id": task["id"] })
}
