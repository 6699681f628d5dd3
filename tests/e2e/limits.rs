//! A peer's quotas, and what a task costs.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn four_instances_together_admit_exactly_the_limit() {
    let gateway = Gateway::bare(&["--aws-delay-ms", "10"]).await;
    gateway.apply("default", json!({ "rateLimitPerMinute": 30 })).await;
    let ann = gateway.peer("ann");
    let caller = async || {
        let mut statuses = Vec::new();
        for _ in 0..25 {
            statuses.push(ann.knock().await);
        }
        statuses
    };
    let statuses = join_all((0..4).map(|_| caller())).await.concat();
    let count = |status| statuses.iter().filter(|it| **it == status).count();
    assert_eq!((count(200), count(429)), (30, 70));
    assert_eq!(
        gateway
            .record("instances")
            .await
            .iter()
            .filter(|it| it["function"] == "test-ingress")
            .count(),
        4
    );

    let response = ann.post(call("SendMessage", message("x", json!({}))).to_string()).await;
    assert!(
        (1..=61)
            .contains(&response.headers()["retry-after"].to_str().unwrap().parse::<u8>().unwrap())
    );
    assert_eq!(response.json::<Value>().await.unwrap()["error"]["code"], -32000);
    assert!(gateway.stored("task/").await.is_empty());
    assert_eq!(gateway.peer("bob").knock().await, 200);
}

#[tokio::test]
async fn each_entry_of_a_batch_counts() {
    let gateway = Gateway::with(json!({ "rateLimitPerMinute": 4 })).await;
    let (ann, get) = (gateway.peer("ann"), call("GetTask", json!({ "id": "x" })));
    let (status, too_long) = ann.exchange(json!(vec![&get; 31])).await;
    assert_eq!((status, &too_long["error"]["code"]), (200, &json!(-32000)));
    let (_, replies) = ann.exchange(json!(vec![&get; 5])).await;
    let codes: Vec<_> =
        items(&replies).iter().map(|reply| reply["error"]["code"].as_i64().unwrap()).collect();
    assert_eq!(codes, [-32001, -32001, -32001, -32000, -32000]);
}

#[tokio::test]
async fn open_waits_are_limited_per_peer() {
    let gateway = Gateway::with(json!({ "maxOpenWaits": 1 })).await;
    let ann = gateway.peer("ann");
    let mut open = ann.stream("SendStreamingMessage", message("hold", json!({}))).await;
    open.task().await;
    assert_eq!(
        ann.exchange(call("SendStreamingMessage", message("refused", json!({})))).await.0,
        429
    );
    assert_eq!(state(&ann.send("hold", json!({})).await), "WORKING");
    let streams_to_the_end = async |peer: &Peer| {
        let events =
            peer.stream("SendStreamingMessage", message("x", json!({}))).await.rest().await;
        assert_eq!(events.len(), 3);
        assert_eq!(state(&events.last().unwrap().1["statusUpdate"]), "COMPLETED");
    };
    streams_to_the_end(&gateway.peer("bob")).await;
    gateway.mock.release();
    gateway.mock.release();
    open.rest().await;
    streams_to_the_end(&ann).await;
    assert!(gateway.mock.seen().runs.iter().all(|run| run.text != "refused"));
}

#[tokio::test]
async fn a_short_task_takes_at_most_twenty_two_write_units() {
    let gateway = Gateway::with(json!({ "rateLimitPerMinute": 30 })).await;
    let ann = gateway.peer("ann");
    let mut task = Value::Null;
    for (fields, expected) in [(json!({}), 19.0), (json!({ "contextId": "c" }), 22.0)] {
        let run = async {
            gateway.record("invocations").await;
            task = ann.submit("hello", fields).await;
            let has_run = |all: Vec<Value>| all.iter().any(|it| it["function"] == "test-worker");
            eventually("the worker", async || {
                has_run(gateway.record("invocations").await).then_some(())
            })
            .await
        };
        assert_eq!(gateway.units(run).await.1, expected);
    }

    ann.get(&task).await;
    let calls = gateway.record("calls").await;
    let on_task = calls
        .iter()
        .filter(|call| call["keys"][0].as_str().is_some_and(|key| key.starts_with("task/")));
    assert_eq!(on_task.map(|call| &call["operation"]).collect::<Vec<_>>(), ["Query"]);
}
