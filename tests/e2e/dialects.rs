//! JSON-RPC's envelope, the two dialects and HTTP+JSON.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

fn old_message(text: &str) -> Value {
    json!({ "message": { "kind": "message", "messageId": text, "role": "user", "parts": [{ "kind": "text", "text": text }] } })
}

#[tokio::test]
async fn the_method_name_chooses_the_dialect_except_for_openclaws_habit() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let old = ann.result("message/send", old_message("hi")).await;
    assert_eq!((&old["kind"], state(&old)), (&json!("task"), "completed"));
    assert_eq!(old["artifacts"][0]["parts"], json!([{ "kind": "text", "text": "hi" }]));
    assert_eq!(ann.result("tasks/get", id_of(&old)).await, old);
    assert_eq!(
        state(&ann.with_header("a2a-version", "1.0").result("tasks/get", id_of(&old)).await),
        "COMPLETED"
    );

    let habit = ann.result("message/send", message("hi", json!({}))).await["task"].take();
    assert_eq!(state(&habit), "COMPLETED");
    assert_eq!(ann.result("tasks/get", id_of(&habit)).await, habit);
    assert_eq!(
        state(&ann.with_header("a2a-version", "0.3").result("tasks/get", id_of(&habit)).await),
        "completed"
    );
    assert_eq!(
        ann.with_header("a2a-version", "99.0").refusal("GetTask", id_of(&habit)).await,
        -32009
    );

    let events = ann.stream("message/stream", old_message("there")).await.rest().await;
    let shape: Vec<_> = events
        .iter()
        .map(|(_, event)| (event["kind"].as_str().unwrap(), event["final"].as_bool()))
        .collect();
    let chunk = ("artifact-update", None);
    assert_eq!(shape, [("task", None), chunk, ("status-update", Some(true))]);
    assert_eq!(events[1].1["lastChunk"], true);
    assert_eq!(
        ann.stream("tasks/resubscribe", json!({ "id": "x" })).await.rest().await[0].1["error"]["code"],
        -32001
    );
    let unwaited = merged(old_message("hold"), json!({ "configuration": { "blocking": false } }));
    assert_eq!(state(&ann.result("message/send", unwaited).await), "working");
}

#[tokio::test]
async fn a_malformed_request_is_named_and_stores_nothing() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let send = |fields| call("SendMessage", message("x", fields)).to_string();
    for (body, code, named) in [
        (String::new(), -32700, "Parse error"),
        ("[]".into(), -32600, "empty"),
        ("7".into(), -32600, "object"),
        (r#"{"jsonrpc":"1.0","id":1,"method":"GetTask"}"#.into(), -32600, "2.0"),
        (r#"{"jsonrpc":"2.0","id":{},"method":"GetTask"}"#.into(), -32600, "id"),
        (call("Nope", json!({})).to_string(), -32601, "Nope"),
        (call("GetTask", json!({})).to_string(), -32602, "`id`"),
        (
            call("GetTask", json!({ "id": "x", "historyLength": -1 })).to_string(),
            -32602,
            "historyLength",
        ),
        (send(json!({ "contextId": "a b" })), -32602, "contextId"),
        (send(json!({ "contextId": "c".repeat(129) })), -32602, "contextId"),
        (send(json!({ "role": "USER" })), -32602, "message.role"),
        (send(json!({ "parts": [] })), -32602, "message.parts"),
        (send(json!({ "parts": [{ "text": " \n" }] })), -32602, "message.parts"),
        (send(json!({ "parts": [{ "raw": "aGk=", "filename": "a.zip" }] })), -32005, "a.zip"),
    ] {
        let (status, reply) = ann.exchange(&body).await;
        assert_eq!((status, &reply["error"]["code"]), (200, &json!(code)), "{body}");
        assert!(reply["error"]["message"].as_str().unwrap().contains(named), "{reply}");
    }
    assert_eq!(gateway.stored("task/").await, [Value::Null; 0]);
}

#[tokio::test]
async fn batches_keep_their_order_and_notifications_run_unanswered() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let send = |text| json!({ "jsonrpc": "2.0", "method": "SendMessage", "params": message(text, json!({ "contextId": "c" })) });
    let response = ann.post(send("one").to_string()).await;
    assert_eq!(
        (response.status().as_u16(), response.text().await.unwrap()),
        (200, "\n".to_owned())
    );

    let with_id = |text, id| merged(send(text), json!({ "id": id }));
    let batch = json!([
        with_id("two", json!("a")),
        send("three"),
        5,
        with_id("four", Value::Null),
        call("SubscribeToTask", json!({ "id": "x" }))
    ]);
    let (_, replies) = ann.exchange(batch).await;
    let told = |reply: &Value| {
        json!([reply["id"], answer(&reply["result"]["task"]), reply["error"]["code"]])
    };
    let expected =
        json!([["a", "two", null], [null, "", -32600], [null, "four", null], [1, "", -32004]]);
    assert_eq!(items(&replies).iter().map(told).collect::<Value>(), expected);
    assert_eq!(
        gateway.mock.seen().runs.iter().map(|run| &*run.text).collect::<Vec<_>>(),
        ["one", "two", "three", "four"]
    );

    let saved_on_windows =
        "\u{feff}{\"jsonrpc\":\"2.0\",\r\n\"id\":9007199254740993,\"method\":\"ListTasks\"}\r\n";
    let reply = ann
        .request(Method::POST, "/")
        .body(saved_on_windows)
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    assert!(reply.contains(r#""id":9007199254740993,"result""#), "{reply}");
}

#[tokio::test]
async fn http_json_serves_the_same_operations() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let mut stream = Events::of(
        ann.request(Method::POST, "/message:stream")
            .json(&message("hold", json!({})))
            .send()
            .await
            .unwrap(),
    );
    let path = format!("/tasks/{}", stream.task().await["id"].as_str().unwrap());
    let (status, task) = ann.rest(Method::POST, &format!("{path}%3Acancel"), json!({})).await;
    assert_eq!((status, state(&task)), (200, "CANCELED"));
    assert_eq!(state(&stream.rest().await.pop().unwrap().1["statusUpdate"]), "CANCELED");
    assert_eq!(ann.rest(Method::GET, &path, json!({})).await, (200, task));

    let (status, missing) = ann.rest(Method::GET, "/tasks/x", json!({})).await;
    assert_eq!(
        (status, &missing["error"]["details"][0]["reason"]),
        (404, &json!("TASK_NOT_FOUND"))
    );
    assert_eq!(ann.rest(Method::GET, "/tasks?A2A-Version=2.0", json!({})).await.0, 400);
    assert_eq!(ann.rest(Method::PUT, &path, json!({})).await.0, 404);
    assert_eq!(ann.rest(Method::GET, "", json!({})).await.0, 405);
}
