//! Bursts, and AWS's limits. The same at a larger size is in `tests/simulation/queues.rs`.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

fn one_at_a_time() -> Value {
    json!({ "defaults": { "openai": { "maxConcurrentRuns": 1 } } })
}

fn at_once(text: &str, fields: Value) -> Value {
    merged(message(text, fields), json!({ "configuration": { "returnImmediately": true } }))
}

fn texts(gateway: &Gateway) -> Vec<String> {
    gateway.mock.seen().runs.iter().map(|run| run.text.clone()).collect()
}

#[tokio::test]
async fn a_batch_starts_in_its_order_and_another_peer_does_not_wait_for_all_of_it() {
    let gateway = Gateway::with(one_at_a_time()).await;
    let mut expected: Vec<_> = (0..30).map(|index| format!("ann {index}")).collect();
    expected[0] = "hold".to_owned();
    let batch: Vec<_> =
        expected.iter().map(|text| call("SendMessage", at_once(text, json!({})))).collect();
    assert_eq!(gateway.peer("ann").exchange(json!(batch)).await.0, 200);
    assert_eq!(state(&gateway.peer("bob").submit("bob", json!({})).await), "SUBMITTED");
    gateway.mock.release();
    gateway.until_nothing_is_owed().await;
    expected.insert(1, "bob".to_owned());
    assert_eq!(texts(&gateway), expected);
}

#[tokio::test]
async fn a_queue_outlives_an_outage_of_its_model() {
    let gateway = Gateway::with(one_at_a_time()).await;
    let ann = gateway.peer("ann");
    gateway.mock.seen().is_down = true;
    for index in 0..60 {
        ann.submit(&format!("task {index}"), json!({})).await;
    }
    gateway.process.line_with(r#""attempts":3"#).await;
    gateway.mock.seen().is_down = false;
    gateway.until_nothing_is_owed().await;
    assert_eq!(
        ann.result("ListTasks", json!({ "status": "TASK_STATE_COMPLETED" })).await["totalSize"],
        60
    );
}

#[tokio::test]
async fn a_peers_own_bound_on_unfinished_tasks_gives_429_and_stores_nothing() {
    let gateway = Gateway::bare(&[]).await;
    let mut config = gateway.usual();
    config["peers"]["ann"]["maxActiveTasks"] = json!(2);
    gateway.apply("default", config).await;
    let ann = gateway.peer("ann");
    let held = [ann.submit("hold", json!({})).await, ann.submit("hold", json!({})).await];
    let response = ann.post(call("SendMessage", at_once("refused", json!({}))).to_string()).await;
    assert_eq!(
        (response.status().as_u16(), response.headers().contains_key("retry-after")),
        (429, true)
    );
    assert!(!json!(gateway.stored("").await).to_string().contains("refused"));
    ann.result("CancelTask", id_of(&held[0])).await;
    assert_eq!(state(&ann.send("taken", json!({})).await), "COMPLETED");
}

#[tokio::test]
async fn the_largest_answer_in_one_piece_is_stored_once_under_the_partition_limit() {
    let gateway = Gateway::bare(&["--partition-limit"]).await;
    gateway.apply("default", json!({})).await;
    let (reads, writes, task) =
        gateway.units(gateway.peer("ann").send("lump 4000000", json!({}))).await;
    assert_eq!((state(&task), answer(&task).len()), ("COMPLETED", 4_000_000));
    // The answer is 3,907 write units and 977 read units. The history keeps 64 KiB of it.
    assert!((3907.0..4200.0).contains(&writes) && reads < 1500.0, "{writes}, {reads}");
    assert_eq!(
        gateway.stored("task/").await.iter().filter(|it| it["sk"]["S"] == "piece").count(),
        12
    );
}

#[tokio::test]
async fn metadata_and_lists_count_toward_a_tasks_limit() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann").to("lambda");
    let send = async |fields| {
        let quiet = json!({ "configuration": { "historyLength": 0 } });
        ann.exchange(call("SendMessage", merged(message("ask", fields), quiet))).await
    };
    assert_eq!(send(json!({ "extensions": vec![""; 250_000] })).await.0, 413);
    assert!(gateway.stored("task/").await.is_empty());

    let task = &send(json!({})).await.1["result"]["task"]["id"];
    let mut statuses = Vec::new();
    for _ in 0..14 {
        statuses.push(
            send(json!({ "taskId": task, "metadata": { "k": "m".repeat(1_000_000) } })).await.0,
        );
    }
    assert_eq!(statuses, [[200; 12].as_slice(), &[413; 2]].concat());
    gateway.assert_fits_in_128_mib().await;
}

#[tokio::test]
async fn sends_that_hold_every_slot_show_as_throttles_and_their_tasks_still_run() {
    let gateway = Gateway::bare(&["--concurrency", "3"]).await;
    gateway.apply("default", json!({ "replyTimeoutMs": 15_000 })).await;
    let ann = gateway.peer("ann");
    // The sends take the slots before any worker can be woken.
    gateway.order("fail", json!({ "services": ["lambda"] })).await;
    let sends = tokio::spawn(join_all((0..3).map(|_| {
        let ann = ann.clone();
        async move { ann.send("hi", json!({})).await }
    })));
    eventually("the tasks", async || (gateway.stored("sent/").await.len() == 3).then_some(()))
        .await;
    gateway.order("fail", json!({ "services": [] })).await;
    assert_eq!(ann.post("{}").await.status(), 500);
    assert_eq!(gateway.record("throttles").await[0]["function"], "test-ingress");
    // Each send wakes its worker again, and then finds no slot for it.
    let is_worker = |it: &Value| it["function"] == "test-worker";
    eventually("a throttle", async || {
        gateway.record("throttles").await.into_iter().find(is_worker)
    })
    .await;
    for task in sends.await.unwrap() {
        let get = async || {
            ann.post(call("GetTask", id_of(&task)).to_string()).await.json::<Value>().await.ok()
        };
        let is_done = |reply: &Value| reply["result"]["status"]["state"] == "TASK_STATE_COMPLETED";
        eventually("its end", async || get().await.filter(is_done)).await;
    }
}

#[tokio::test]
async fn a_webhook_that_is_deleted_or_added_several_times_at_once_counts_once() {
    let gateway = Gateway::bare(&["--aws-delay-ms", "20"]).await;
    gateway.apply("default", json!({})).await;
    let (ann, url) = (gateway.peer("ann"), format!("{}/hook/ok", gateway.mock.url));
    let task = ann.submit("hold", json!({})).await;
    let four_times = async |method, id| {
        let params = json!({ "taskId": task["id"], "id": id, "url": url });
        join_all((0..4).map(|_| ann.result(method, params.clone()))).await;
        let mut heads =
            gateway.stored("task/").await.into_iter().filter(|it| it["sk"]["S"] == "head");
        let head: Value =
            serde_json::from_str(heads.next().unwrap()["body"]["S"].as_str().unwrap()).unwrap();
        head["webhooks"].clone()
    };
    assert_eq!(four_times("CreateTaskPushNotificationConfig", "a").await, 1);
    assert_eq!(four_times("CreateTaskPushNotificationConfig", "b").await, 2);
    assert_eq!(four_times("DeleteTaskPushNotificationConfig", "a").await, 1);
}

#[tokio::test]
async fn a_webhook_that_hangs_does_not_hold_up_another_of_a_large_task() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let task = ann.submit("heap 300000", json!({})).await;
    // Whatever order they are read in, one that hangs comes before the healthy one.
    for (id, kind) in [("a", "hanging"), ("b", "ok"), ("c", "hanging"), ("d", "hanging")] {
        let url = format!("{}/hook/{kind}", gateway.mock.url);
        ann.result(
            "CreateTaskPushNotificationConfig",
            json!({ "taskId": task["id"], "id": id, "url": url }),
        )
        .await;
    }
    gateway.mock.release();
    let has_ended = |(kind, _, body): &(String, _, Value)| {
        kind == "ok" && body["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"
    };
    eventually("the call", async || gateway.mock.seen().hooks.iter().any(has_ended).then_some(()))
        .await;
    // None of the others has timed out yet.
    assert!(!gateway.process.log().contains("a webhook call failed"));
}

#[tokio::test]
async fn a_denial_by_iam_is_named_and_not_tried_again() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    assert_eq!(ann.knock().await, 200);
    gateway.order("fail", json!({ "services": ["secretsmanager"], "denied": true })).await;
    let task = ann.send("hi", json!({})).await;
    gateway.order("fail", json!({ "services": [] })).await;
    assert_eq!(state(&task), "FAILED");
    let cause = gateway.shown(&task).await["failure"]["message"].to_string();
    assert!(
        cause.contains("IAM denies GetSecretValue") && cause.contains("AccessDenied"),
        "{cause}"
    );
    gateway.process.line_with("TasksFailed").await;
    gateway.process.line_with(r#""state":"failed""#).await;
    let denials =
        |what| gateway.process.log().matches(&format!("denied: test-worker {what}")).count();
    // At most one for the agent's key, and one for its headers.
    assert!((1..=2).contains(&denials("GetSecretValue")));

    let held = ann.submit("hold", json!({})).await;
    gateway.mock.run_is(0, "running").await;
    gateway.order("fail", json!({ "services": ["dynamodb"], "denied": true })).await;
    assert_eq!(ann.exchange(call("GetTask", id_of(&held))).await.0, 503);
    gateway.mock.release();
    // The worker gives up by itself, long before its deadline.
    gateway.mock.run_is(0, "completed").await;
    gateway.process.line_with("IAM denies TransactWriteItems").await;
    // Lambda itself may run a failed job twice more.
    assert!(denials("TransactWriteItems") <= 3);
}
