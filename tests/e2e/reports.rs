//! A send that waits hears from its worker over a streamed invoke, and from the log if that fails.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

/// The operations that ingress has called on a task or on the worker since the last look.
async fn ingress_calls(gateway: &Gateway) -> Vec<String> {
    let is_wanted = |call: &&Value| {
        let key = call["keys"][0].as_str().unwrap_or_default();
        call["function"] == "test-ingress" && (key.starts_with("task/") || key == "test-worker")
    };
    let calls = gateway.record("calls").await;
    calls.iter().filter(is_wanted).map(|it| it["operation"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn a_send_that_waits_does_not_poll() {
    let gateway = Gateway::with(json!({ "stream": "tokens" })).await;
    let ann = gateway.peer("ann");
    let stored_and_called = ["TransactWriteItems", "InvokeWithResponseStream"];
    // A cold worker on a busy machine could take so long that ingress turns to the log.
    let is_quiet = async |send: &dyn Fn() -> (&'static str, Value), expected: &[&str]| {
        eventually("a send without a poll", async || {
            let (method, params) = send();
            gateway.record("calls").await;
            let reply = ann.post(call(method, params).to_string()).await.text().await.unwrap();
            assert!(reply.contains("COMPLETED") && reply.contains("w19"), "{reply}");
            (ingress_calls(&gateway).await == expected).then_some(())
        })
        .await
    };
    for method in ["SendMessage", "SendStreamingMessage"] {
        is_quiet(&|| (method, message("words 20", json!({}))), &stored_and_called).await;
    }

    let asking = ann.to("lambda");
    eventually("an answer without a poll", async || {
        let task = asking.send("ask", json!({})).await;
        gateway.record("calls").await;
        assert_eq!(answer(&asking.send("blue", json!({ "taskId": task["id"] })).await), "blue");
        let calls = ingress_calls(&gateway).await;
        (calls[0] == "Query" && calls[1..] == stored_and_called).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_send_gets_its_whole_answer_once_however_the_streamed_invoke_fails() {
    let gateway = Gateway::with(json!({ "stream": "tokens" })).await;
    let ann = gateway.peer("ann");
    for (round, fault) in ["refused", "broken", "left", "stalled"].into_iter().enumerate() {
        gateway.order("fail-streams", json!(fault)).await;
        gateway.record("calls").await;
        let mut stream = ann.stream("SendStreamingMessage", message("hold", json!({}))).await;
        let (opened, first) = (stream.next().await.unwrap(), stream.next().await.unwrap());
        gateway.mock.release();
        let events = [vec![first], stream.rest().await].concat();
        assert_eq!(pieces(&events), ["first ", "second"], "{fault}");
        assert!(ingress_calls(&gateway).await.contains(&"Query".to_owned()), "{fault}");
        let resuming = ann.with_header("last-event-id", opened.0);
        let stored = resuming.stream("SubscribeToTask", id_of(&opened.1["task"])).await;
        assert_eq!(stored.rest().await, events, "{fault}");

        assert_eq!(answer(&ann.send("words 3", json!({})).await), "w0 w1 w2 ", "{fault}");
        assert_eq!(gateway.mock.seen().runs.len(), 2 * (round + 1), "{fault}");
    }
    // A worker does not wait out its time limit for a response that nobody takes.
    let is_idle = |instances: Vec<Value>| instances.iter().all(|it| it["busy"] == false);
    eventually("the workers' end", async || {
        is_idle(gateway.record("instances").await).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_send_whose_worker_is_throttled_leaves_and_its_task_goes_on() {
    let gateway = Gateway::with(json!({})).await;
    gateway.order("fail-streams", json!("throttled")).await;
    let ann = gateway.peer("ann");
    let blocking = ann.send("hi", json!({})).await;
    assert_eq!(state(&blocking), "WORKING");
    let events = ann.stream("SendStreamingMessage", message("hi", json!({}))).await.rest().await;
    let [(_, streamed), (_, last)] = &events[..] else { panic!("{events:?}") };
    assert!(last["error"]["message"].as_str().unwrap().contains("resubscribe"), "{last}");
    for task in [&blocking, &streamed["task"]] {
        assert_eq!(answer(&ann.settled(task).await), "hi");
    }
}

#[tokio::test]
async fn the_sends_of_a_batch_run_side_by_side_though_the_streamed_invoke_is_refused() {
    let gateway = Gateway::bare(&["--sweep-every", "3600"]).await;
    gateway.apply("default", json!({})).await;
    gateway.order("fail-streams", json!("refused")).await;
    let batch = [0, 1, 2].map(|_| call("SendMessage", message("hold", json!({}))));
    let release_together = async {
        eventually("all runs", async || (gateway.mock.seen().runs.len() == 3).then_some(())).await;
        (0..3).for_each(|_| gateway.mock.release());
    };
    let ann = gateway.peer("ann");
    let ((_, replies), ()) = tokio::join!(ann.exchange(json!(batch)), release_together);
    let answers = items(&replies).iter().map(|reply| answer(&reply["result"]["task"]));
    assert_eq!(answers.collect::<Vec<_>>(), ["first second"; 3]);
}

#[tokio::test]
async fn thirty_sends_at_once_complete_in_ten_lambda_slots() {
    let gateway = Gateway::bare(&["--concurrency", "10", "--sweep-every", "3600"]).await;
    gateway.apply("default", json!({ "rateLimitPerMinute": 0 })).await;
    let ann = &gateway.peer("ann");
    // Like a client, it sends the same message again until it has the task's end.
    let sends = (0..30).map(async |number| {
        let method = ["SendMessage", "SendStreamingMessage"][number % 2];
        let request = call(method, message(&format!("t{number}"), json!({}))).to_string();
        eventually("the answer", async || {
            let reply = ann.post(request.clone()).await.text().await.unwrap();
            reply.contains("COMPLETED").then_some(())
        })
        .await
    });
    join_all(sends.collect::<Vec<_>>()).await;
    assert_eq!(gateway.mock.seen().runs.len(), 30);
    assert!(!gateway.record("throttles").await.is_empty());
}

#[tokio::test]
async fn a_job_that_fails_is_an_error_of_its_invocation_though_its_response_has_begun() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    assert_eq!(ann.knock().await, 200);
    gateway.order("fail", json!({ "services": ["secretsmanager"], "denied": true })).await;
    assert_eq!(state(&ann.to("hermes").send("hi", json!({})).await), "FAILED");
    let has_failed = |it: &Value| it["function"] == "test-worker" && it["ok"] == false;
    eventually("the error", async || {
        gateway.record("invocations").await.iter().any(has_failed).then_some(())
    })
    .await;
}
