//! Awkward replies of OpenAI-compatible servers and of other A2A agents, played back as they are.

use axum::Json;
use axum::routing::post;
use http::StatusCode;
use serde_json::{Value, json};

use crate::support::*;

/// A status and a body, which is a stream unless it starts with `{`.
type Reply = (u16, String);

/// A gateway whose agents `openai` and `a2a` answer each request with `reply`.
async fn before(reply: fn(&Value) -> Reply) -> Gateway {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let play = post(async move |Json(request): Json<Value>| {
        let (status, body) = reply(&request);
        let media_type =
            if body.starts_with('{') { "application/json" } else { "text/event-stream" };
        (StatusCode::from_u16(status).unwrap(), [("content-type", media_type)], body)
    });
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(play)).into_future());
    let agents = json!({
        "openai": { "backend": "openai", "url": url, "model": "m" },
        "a2a": { "backend": "a2a", "peer": "far" },
    });
    let peers = json!({ "ann": { "agents": ["a2a"] }, "far": { "inbound": false, "url": url, "outboundToken": SECRET } });
    Gateway::with(json!({ "agents": agents, "peers": peers })).await
}

fn delta(content: Value, finish: Option<&str>) -> String {
    format!(
        "data: {}\n\n",
        json!({ "choices": [{ "delta": { "content": content }, "finish_reason": finish }] })
    )
}

fn results(events: &[Value]) -> Reply {
    (200, events.iter().map(|event| format!("data: {}\n\n", json!({ "result": event }))).collect())
}

fn result(event: Value) -> Reply {
    (200, json!({ "result": event }).to_string())
}

fn error(status: u16, code: i32) -> Reply {
    (status, json!({ "error": { "code": code } }).to_string())
}

fn task(state: &str, more: Value) -> Value {
    merged(json!({ "id": "t", "status": { "state": state } }), more)
}

fn saying(text: &str) -> Value {
    json!({ "kind": "message", "messageId": "m", "role": "agent", "parts": [{ "text": text }] })
}

fn status(state: &str, message: Option<Value>) -> Value {
    json!({ "kind": "status-update", "taskId": "t", "status": { "state": state, "message": message } })
}

fn artifact(text: &str) -> Value {
    json!({ "artifactId": "a", "parts": [{ "text": text }] })
}

fn chunk(text: &str) -> Value {
    json!({ "kind": "artifact-update", "taskId": "t", "append": true, "artifact": artifact(text) })
}

#[tokio::test]
async fn a_model_completes_only_by_its_own_signal() {
    // The message is the stream to play back.
    let gateway =
        before(|request| (200, request["messages"][0]["content"].as_str().unwrap().to_owned()))
            .await;
    let (half, bare) = (
        delta(json!("half"), None),
        "data: {\"choices\":[{\"delta\":{\"content\":\"half\"}}]}\n\n",
    );
    let blocks = json!([{ "type": "thinking", "text": "hm" }, { "type": "text", "text": "half" }]);
    for (stream, expected) in [
        (format!("{half}error: {{\"code\":500}}\n\n"), "FAILED"),
        (format!("{bare}event: error\ndata: {{\"message\":\"no\"}}\n\n"), "FAILED"),
        (format!("{bare}data: {{\"object\":\"error\"}}\n\n"), "FAILED"),
        (format!("{bare}data: {{\"choices\":[{{\"error\":{{}}}}]}}\n\n"), "FAILED"),
        (bare.to_owned(), "COMPLETED"),
        (format!("event: ping\ndata: ping\n\n{}", delta(blocks, Some("STOP"))), "COMPLETED"),
    ] {
        let task = gateway.peer("ann").send(&format!("{stream}data: [DONE]\n\n"), json!({})).await;
        assert_eq!((state(&task), &*answer(&task)), (expected, "half"), "{stream}");
    }
}

#[tokio::test]
async fn a_downstream_task_ends_by_its_status_and_keeps_its_last_words() {
    let gateway = before(|request| {
        let [first, second] = match request["params"]["message"]["parts"][0]["text"].as_str() {
            Some("aside") => [saying("Looking"), status("failed", None)],
            Some("only aside") => [saying("42"), status("completed", None)],
            Some("both") => [chunk("chart"), status("completed", Some(saying("42")))],
            _ => [chunk(""), status("completed", Some(saying("42")))],
        };
        results(&[task("working", json!({})), first, second])
    })
    .await;
    let ann = gateway.peer("ann").to("a2a");
    assert_eq!(state(&ann.send("aside", json!({})).await), "FAILED");
    for (script, output, words) in
        [("only aside", "42", ""), ("both", "chart", "42"), ("blank", "42", "")]
    {
        let task = ann.send(script, json!({})).await;
        assert_eq!((state(&task), &*answer(&task), reason(&task)), ("COMPLETED", output, words));
        assert_eq!(gateway.peer("ann").to("openai").refusal("GetTask", id_of(&task)).await, -32001);
    }
}

#[tokio::test]
async fn what_a_broken_0_3_stream_missed_is_not_lost() {
    let gateway = before(|request| match request["method"].as_str().unwrap() {
        "message/stream" => results(&[task("working", json!({})), chunk("1 ")]),
        "tasks/resubscribe" => results(&[chunk("3"), status("completed", None)]),
        "tasks/get" => result(task("completed", json!({ "artifacts": [artifact("1 2 3")] }))),
        _ => error(404, -32601),
    })
    .await;
    let task = gateway.peer("ann").to("a2a").send("count", json!({})).await;
    assert_eq!((state(&task), &*answer(&task)), ("COMPLETED", "1 2 3"));
}

#[tokio::test]
async fn a_cancel_that_is_refused_with_a_4xx_leaves_the_run_going() {
    let gateway = before(|request| match request["method"].as_str().unwrap() {
        "CancelTask" => error(400, -32002),
        _ => result(task("working", json!({ "artifacts": [artifact("begun")] }))),
    })
    .await;
    let ann = gateway.peer("ann").to("a2a");
    let task = ann.submit("work", json!({})).await;
    eventually("the run", async || (answer(&ann.get(&task).await) == "begun").then_some(())).await;
    assert_eq!(ann.refusal("CancelTask", id_of(&task)).await, -32004);
    assert_eq!(state(&ann.get(&task).await), "WORKING");
}
