//! A test message. It goes to the public endpoint with the peer's token, and is answered as a
//! peer's would be.

use std::time::Duration;

use anyhow::anyhow;
use axum::Json;
use axum::extract::State;
use domain::delivery::TOKENS_EXTENSION;
use engine::ServiceError;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{ApiResult, ConsoleState};
use crate::commands::send::{Address, Destination};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TestMessage {
    #[serde(flatten)]
    address: Address,
    text: String,
    /// The same when the page sends it again, so that it makes one task.
    message_id: String,
}

pub(super) async fn send(
    State(console): ConsoleState,
    Json(sent): Json<TestMessage>,
) -> ApiResult<Value> {
    let (target, TestMessage { mut address, text, message_id }) = (console.target().await, sent);
    // By now that question is no longer open, and the message would start a task.
    let answered = console.last_answer.lock().await.clone().filter(|it| it.0 == message_id);
    address.task_id = address.task_id.or(answered.map(|it| it.1));
    let Destination { url, token, task } = Destination::gateway(&target, &address).await?;
    if let Some(task) = &task {
        *console.last_answer.lock().await = Some((message_id.clone(), task.clone()));
    }
    let message = json!({
        "messageId": message_id, "role": "ROLE_USER", "parts": [{ "text": text }],
        "contextId": address.context_id, "taskId": task, "extensions": [TOKENS_EXTENSION],
    });
    let params = json!({ "message": message, "configuration": { "returnImmediately": true } });
    let request = target.http()?.post(url).timeout(Duration::from_secs(30));
    let request = token.iter().fold(request, |request, token| request.bearer_auth(token.reveal()));
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params });
    let reply = async { request.json(&call).send().await?.json::<Value>().await };
    let reply = reply.await.map_err(|error| ServiceError::transient("no reply came", error))?;
    match &reply["result"]["task"] {
        // API Gateway's own refusals have only a `message`.
        Value::Null => {
            let words = reply["error"]["message"].as_str().or(reply["message"].as_str());
            Err(anyhow!("{}", words.unwrap_or("the gateway returned no task")).into())
        }
        task => Ok(Json(json!({ "id": task["id"], "contextId": task["contextId"] }))),
    }
}
