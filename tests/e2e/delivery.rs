//! Whole answers by default, and tokens for those who are given them or ask.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

const EXTENSION: &str = "urn:a2a-gateway:tokens:v1";

/// A stream of `hold` in each binding and dialect, whose run goes on once "first " is stored.
async fn held_streams(gateway: &Gateway, peer: &Peer, fields: Value) -> Vec<Vec<(u64, Value)>> {
    let mut streams = Vec::new();
    for way in ["SendStreamingMessage", "message/stream", "/message:stream"] {
        let role = if way == "message/stream" { "user" } else { "ROLE_USER" };
        let params = message("hold", merged(fields.clone(), json!({ "role": role })));
        let mut events = match way.starts_with('/') {
            true => Events::of(peer.request(Method::POST, way).json(&params).send().await.unwrap()),
            false => peer.stream(way, params).await,
        };
        let (_, opening) = events.next().await.unwrap();
        has_output(gateway, opening.get("task").unwrap_or(&opening)).await;
        gateway.mock.release();
        streams.push(events.rest().await);
    }
    streams
}

async fn card(gateway: &Gateway) -> Value {
    let url = format!("{}.well-known/agent-card.json", gateway.url);
    gateway.http.get(url).send().await.unwrap().json().await.unwrap()
}

async fn has_output(gateway: &Gateway, task: &Value) {
    eventually("output", async || {
        gateway.shown(task).await.to_string().contains("first ").then_some(())
    })
    .await;
}

fn hook(gateway: &Gateway, kind: &str) -> Value {
    json!({ "configuration": { "returnImmediately": true, "taskPushNotificationConfig": { "url": format!("{}/hook/{kind}", gateway.mock.url) } } })
}

#[tokio::test]
async fn each_binding_sends_an_answer_once_or_in_pieces() {
    let gateway = Gateway::bare(&[]).await;
    let mut config = merged(gateway.usual(), json!({ "stream": "tokens" }));
    config["peers"]["bob"]["stream"] = json!("answer");
    gateway.apply("default", config).await;
    let (ann, bob) = (gateway.peer("ann"), gateway.peer("bob"));
    let card = card(&gateway).await;
    assert_eq!(card["capabilities"]["extensions"][0]["uri"], EXTENSION);

    for events in held_streams(&gateway, &bob, json!({})).await {
        let update = events[0].1.get("artifactUpdate").unwrap_or(&events[0].1);
        assert_eq!((pieces(&events), events.len()), (vec!["first second"], 2));
        assert_eq!(json!([update["append"], update["lastChunk"]]), json!([false, true]));
    }
    for (peer, fields) in [
        (ann, json!({})),
        (bob.with_header("x-a2a-extensions", format!("urn:other, {EXTENSION}")), json!({})),
        (bob.clone(), json!({ "extensions": [EXTENSION] })),
    ] {
        for events in held_streams(&gateway, &peer, fields).await {
            assert_eq!(pieces(&events)[..2], ["first ", "second"]);
        }
    }
    let reply = bob.asking_for_tokens().post(call("ListTasks", json!({})).to_string()).await;
    assert_eq!(reply.headers()["a2a-extensions"], EXTENSION);
}

#[tokio::test]
async fn a_poll_a_webhook_and_a_resumed_stream_show_no_unfinished_artifact() {
    let gateway = Gateway::with(json!({})).await;
    let bob = gateway.peer("bob");
    let task = bob
        .result("SendMessage", merged(message("hold", json!({})), hook(&gateway, "whole")))
        .await["task"]
        .take();
    has_output(&gateway, &task).await;
    assert_eq!(answer(&bob.get(&task).await), "");
    assert_eq!(
        answer(&bob.result("ListTasks", json!({ "includeArtifacts": true })).await["tasks"][0]),
        ""
    );
    assert_eq!(answer(&bob.asking_for_tokens().get(&task).await), "first ");
    let (id, opening) = bob.stream("SubscribeToTask", id_of(&task)).await.next().await.unwrap();
    assert_eq!(answer(&opening["task"]), "");

    // What arrived is shown once the task is over, however it ended.
    assert_eq!(answer(&bob.result("CancelTask", id_of(&task)).await), "first ");
    let resumed = async |id| {
        bob.with_header("last-event-id", id)
            .stream("SubscribeToTask", id_of(&task))
            .await
            .rest()
            .await
    };
    let events = resumed(id).await;
    assert_eq!(
        (pieces(&events), resumed(events[0].0).await),
        (vec!["first "], events[1..].to_vec())
    );
    let calls = eventually("the last call", async || {
        let calls: Vec<_> =
            gateway.mock.seen().hooks.iter().map(|hook| (0, hook.2.clone())).collect();
        calls.last()?.1.to_string().contains("CANCELED").then_some(calls)
    })
    .await;
    assert_eq!(pieces(&calls), ["first "]);
}

#[tokio::test]
async fn a_webhook_gets_pieces_if_the_request_that_made_it_asked() {
    let gateway = Gateway::with(json!({})).await;
    let params = merged(message("hold", json!({})), hook(&gateway, "pieces"));
    gateway.peer("bob").asking_for_tokens().result("SendMessage", params).await;
    let called_with = async |text: &str| {
        let was_sent =
            |hook: &(_, _, Value)| hook.2["artifactUpdate"]["artifact"]["parts"][0]["text"] == text;
        eventually(text, async || gateway.mock.seen().hooks.iter().any(was_sent).then_some(()))
            .await
    };
    let task = gateway.peer("bob").result("ListTasks", json!({})).await["tasks"][0].take();
    has_output(&gateway, &task).await;
    // Registering it again wakes its delivery, which output alone does not.
    let again = json!({ "taskId": task["id"], "url": format!("{}/hook/pieces", gateway.mock.url) });
    gateway.peer("bob").asking_for_tokens().result("CreateTaskPushNotificationConfig", again).await;
    called_with("first ").await;
    gateway.mock.release();
    called_with("second").await;
}

#[tokio::test]
async fn a_progress_note_is_a_message_only_in_a_poll() {
    let gateway = Gateway::with(json!({})).await;
    let bob = gateway.peer("bob").to("hermes");
    let mut stream = bob.stream("SendStreamingMessage", message("approve", json!({}))).await;
    let task = stream.task().await;
    let waiting = stream.next().await.unwrap().1["statusUpdate"].take();
    let opening = bob.stream("SubscribeToTask", id_of(&task)).await.task().await;
    let note = "Waiting for the operator to approve an action.";
    for told in [&waiting, &opening] {
        assert_eq!(
            (state(told), reason(told), &told["metadata"]["progress"]),
            ("WORKING", "", &json!(note))
        );
    }
    assert_eq!(reason(&bob.get(&task).await), note);
    assert_eq!(
        reason(&bob.asking_for_tokens().stream("SubscribeToTask", id_of(&task)).await.task().await),
        note
    );
}

#[tokio::test]
async fn a_graphs_inner_text_needs_the_operators_word() {
    let gateway = Gateway::with(json!({})).await;
    let bob = gateway.peer("bob").to("langgraph").asking_for_tokens();
    for events in held_streams(&gateway, &bob, json!({})).await {
        assert_eq!(pieces(&events), ["first second"]);
    }
    let task = bob.send("fail", json!({})).await;
    has_output(&gateway, &task).await;
    assert_eq!((state(&task), &*answer(&task)), ("FAILED", ""));
    // With no output, some frameworks take the last message for the answer.
    assert_eq!(items(&task["history"]).last(), Some(&task["status"]["message"]));
}

#[tokio::test]
async fn polls_have_twenty_times_the_allowance_unless_they_miss() {
    let gateway = Gateway::with(json!({ "rateLimitPerMinute": 2 })).await;
    let ann = gateway.peer("ann").to("echo");
    let task = ann.send("hi", json!({})).await;
    let (poll, miss) = (call("GetTask", id_of(&task)), call("GetTask", json!({ "id": "none" })));
    assert_eq!(
        [ann.exchange(&miss).await.0, ann.exchange(&miss).await.0, ann.knock().await],
        [200, 429, 429]
    );

    let path = format!("/tasks/{}", task["id"].as_str().unwrap());
    assert_eq!(ann.rest(Method::GET, &path, json!({})).await.0, 200);
    assert!(
        items(&ann.exchange(json!(vec![&poll; 30])).await.1).iter().all(|it| it["result"] == task)
    );
    let mut statuses = Vec::new();
    for _ in 0..8 {
        statuses.push(ann.exchange(&poll).await.0);
    }
    assert_eq!(statuses, [200, 200, 200, 200, 200, 200, 200, 429]);
}

#[tokio::test]
async fn go_and_dotnet_clients_can_read_what_they_are_sent() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    for (accepted, sent) in [
        ("application/json", "application/json"),
        ("text/event-stream", "application/json"),
        ("*/*", "application/a2a+json"),
    ] {
        for peer in [&ann, &ann.with_token("wrong")] {
            let response = peer
                .request(Method::GET, "/tasks/none")
                .header("accept", accepted)
                .send()
                .await
                .unwrap();
            assert!(
                response.status().is_client_error() && response.headers()["content-type"] == sent
            );
        }
    }
    let card = card(&gateway).await;
    assert!(
        card.get("securityRequirements").is_none() && card["skills"][0]["outputModes"].is_array()
    );

    let (task, url) = (ann.send("hi", json!({})).await, format!("{}/hook/ok", gateway.mock.url));
    let nested = json!({ "taskId": task["id"], "configId": "n", "config": { "url": url } });
    let made = ann.result("CreateTaskPushNotificationConfig", nested).await;
    assert_eq!(
        json!([made["id"], made["taskId"], made["pushNotificationConfig"]["url"]]),
        json!(["n", task["id"], url])
    );
}
