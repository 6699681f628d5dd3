//! Snapshots of what a peer gets from every operation, byte for byte, in each binding and dialect.
//! After a change that is meant, `UPDATE_EXPECT=1 cargo test --test e2e wire` writes them anew.

use std::fmt::Write;

use expect_test::expect_file;
use regex_lite::Regex;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::support::*;

/// What differs between runs, and what stands for it.
const VARYING: [(&str, &str); 6] = [
    (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID"),
    (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", "TIME"),
    (r"127\.0\.0\.1:\d+", "HOST"),
    (r#""version":"[\d.]+""#, r#""version":"VERSION""#),
    // Keep-alives, which only a slow machine sends.
    (r": waiting\n", ""),
    (r"(?m)^ +", ""),
];

struct Transcript {
    gateway: Gateway,
    ann: Peer,
    text: String,
}

impl Transcript {
    async fn start() -> Self {
        let gateway = Gateway::with(json!({ "defaultAgent": "echo" })).await;
        Self { ann: gateway.peer("ann"), gateway, text: String::new() }
    }

    /// Notes the reply, and returns its body if that is JSON.
    async fn note(&mut self, title: &str, request: RequestBuilder) -> Value {
        let response = request.send().await.unwrap();
        let media_type = response.headers()["content-type"].to_str().unwrap().to_owned();
        let status = response.status().as_u16();
        let body = response.text().await.unwrap();
        writeln!(self.text, "## {title}\n{status} {media_type}\n{body}\n").unwrap();
        serde_json::from_str(&body).unwrap_or_default()
    }

    async fn rpc(&mut self, peer: &Peer, method: &str, params: Value) -> Value {
        let request = peer.request(Method::POST, "").json(&call(method, params));
        self.note(method, request).await["result"].take()
    }

    async fn rest(&mut self, peer: &Peer, method: Method, path: &str, body: Value) -> Value {
        self.note(&format!("{method} {path}"), peer.request(method, path).json(&body)).await
    }

    fn webhook(&self) -> Value {
        json!({ "id": "w", "url": format!("{}/hook/ok", self.gateway.mock.url), "token": "t" })
    }

    /// Notes the body with which the webhook is told of the cancel.
    async fn note_webhook_call(&mut self) {
        let first = async || self.gateway.mock.seen().hooks.first().cloned();
        let (_, headers, body) = eventually("the webhook", first).await;
        let media_type = headers["content-type"].to_str().unwrap();
        writeln!(self.text, "## the webhook's call\n{media_type}\n{body}\n").unwrap();
    }

    fn check(self, name: &str) {
        // Only API Gateway's URL has a stage.
        let text = self.text.replace(&self.gateway.url, "http://HOST/v1/");
        let text = VARYING.iter().fold(text, |text, (pattern, word)| {
            Regex::new(pattern).unwrap().replace_all(&text, *word).into_owned()
        });
        expect_file![format!("{}/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"))]
            .assert_eq(&text);
    }
}

fn with_every_part() -> Value {
    let file = json!({ "raw": "aGk=", "filename": "a.txt", "mediaType": "text/plain" });
    let parts = json!([{ "text": "hi" }, { "data": [1.5] }, file, { "url": "https://a.example/" }]);
    message("", json!({ "parts": parts, "contextId": "c", "metadata": { "k": 1 } }))
}

#[tokio::test]
async fn json_rpc_in_1_0() {
    let mut wire = Transcript::start().await;
    let ann = &wire.ann.clone();
    let done = id_of(&wire.rpc(ann, "SendMessage", with_every_part()).await["task"]);
    wire.rpc(ann, "GetTask", done.clone()).await;
    wire.rpc(ann, "ListTasks", json!({})).await;
    wire.rpc(&ann.with_header("last-event-id", 0), "SubscribeToTask", done.clone()).await;
    wire.rpc(ann, "SendStreamingMessage", message("hi", json!({}))).await;
    wire.rpc(&ann.to("openai"), "SendMessage", message("refuse", json!({}))).await;

    let asking = wire.rpc(&ann.to("lambda"), "SendMessage", message("ask", json!({}))).await;
    let which = json!({ "taskId": asking["task"]["id"], "id": "w" });
    wire.rpc(ann, "CreateTaskPushNotificationConfig", merged(wire.webhook(), which.clone())).await;
    wire.rpc(ann, "GetTaskPushNotificationConfig", which.clone()).await;
    wire.rpc(ann, "ListTaskPushNotificationConfigs", which.clone()).await;
    wire.rpc(ann, "CancelTask", id_of(&asking["task"])).await;
    wire.note_webhook_call().await;
    wire.rpc(ann, "DeleteTaskPushNotificationConfig", which).await;
    wire.rpc(&ann.to("echo"), "GetExtendedAgentCard", json!({})).await;

    wire.rpc(ann, "CancelTask", done).await;
    wire.rpc(ann, "SubscribeToTask", json!({ "id": "x" })).await;
    wire.rpc(ann, "SendMessage", json!({})).await;
    wire.rpc(&ann.with_token("wrong"), "GetTask", json!({})).await;
    wire.check("json-rpc-1.0");
}

#[tokio::test]
async fn json_rpc_in_0_3() {
    let old = |parts: Value| json!({ "message": { "messageId": uuid::Uuid::new_v4(), "role": "user", "parts": parts } });
    let text = |text: &str| old(json!([{ "kind": "text", "text": text }]));
    let every_part = json!([
        { "kind": "text", "text": "hi" },
        { "kind": "data", "data": { "a": 1.5 } },
        { "kind": "file", "file": { "bytes": "aGk=", "name": "a.txt", "mimeType": "text/plain" } },
        { "kind": "file", "file": { "uri": "https://a.example/" } },
    ]);
    let mut wire = Transcript::start().await;
    let ann = &wire.ann.clone();
    let done = id_of(&wire.rpc(ann, "message/send", old(every_part)).await);
    wire.rpc(ann, "tasks/get", done.clone()).await;
    wire.rpc(&ann.with_header("last-event-id", 0), "tasks/resubscribe", done.clone()).await;
    wire.rpc(ann, "message/stream", text("hi")).await;
    wire.rpc(&ann.to("openai"), "message/send", text("refuse")).await;

    let asking = id_of(&wire.rpc(&ann.to("lambda"), "message/send", text("ask")).await);
    let set = json!({ "taskId": asking["id"], "pushNotificationConfig": wire.webhook() });
    let which = merged(asking.clone(), json!({ "pushNotificationConfigId": "w" }));
    wire.rpc(ann, "tasks/pushNotificationConfig/set", set).await;
    wire.rpc(ann, "tasks/pushNotificationConfig/get", which.clone()).await;
    wire.rpc(ann, "tasks/pushNotificationConfig/list", asking.clone()).await;
    wire.rpc(ann, "tasks/cancel", asking).await;
    wire.note_webhook_call().await;
    wire.rpc(ann, "tasks/pushNotificationConfig/delete", which).await;
    wire.rpc(&ann.to("echo"), "agent/getAuthenticatedExtendedCard", json!({})).await;

    wire.rpc(ann, "tasks/cancel", done).await;
    wire.rpc(ann, "tasks/resubscribe", json!({ "id": "x" })).await;
    wire.rpc(ann, "message/send", json!({})).await;
    wire.check("json-rpc-0.3");
}

#[tokio::test]
async fn http_json_and_the_public_card() {
    let path_of =
        |sent: Value| format!("/tasks/{}", sent["task"]["id"].as_str().expect("a task's id"));
    let mut wire = Transcript::start().await;
    let (ann, none) = (&wire.ann.clone(), || json!({}));
    let done = path_of(wire.rest(ann, Method::POST, "/message:send", with_every_part()).await);
    wire.rest(ann, Method::GET, &done, none()).await;
    wire.rest(ann, Method::GET, "/tasks", none()).await;
    let resuming = ann.with_header("last-event-id", 0);
    wire.rest(&resuming, Method::POST, &format!("{done}:subscribe"), none()).await;
    wire.rest(ann, Method::POST, "/message:stream", message("hi", none())).await;

    let ask = message("ask", none());
    let asking = path_of(wire.rest(&ann.to("lambda"), Method::POST, "/message:send", ask).await);
    let webhooks = format!("{asking}/pushNotificationConfigs");
    wire.rest(ann, Method::POST, &webhooks, wire.webhook()).await;
    wire.rest(ann, Method::GET, &format!("{webhooks}/w"), none()).await;
    wire.rest(ann, Method::GET, &webhooks, none()).await;
    wire.rest(ann, Method::POST, &format!("{asking}:cancel"), none()).await;
    wire.note_webhook_call().await;
    wire.rest(ann, Method::DELETE, &format!("{webhooks}/w"), none()).await;
    wire.rest(&ann.to("echo"), Method::GET, "/extendedAgentCard", none()).await;

    wire.rest(ann, Method::POST, &format!("{done}:cancel"), none()).await;
    wire.rest(ann, Method::GET, "/tasks/x", none()).await;
    wire.rest(ann, Method::POST, "/message:send", none()).await;
    wire.rest(&ann.with_token("wrong"), Method::GET, "/tasks", none()).await;
    let card = ann.http.get(format!("{}.well-known/agent-card.json", ann.base));
    wire.note("the public card", card).await;
    wire.check("http-json");
}
