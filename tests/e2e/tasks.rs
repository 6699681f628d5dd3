//! A task's life: sending, turns, questions, cancel and list.

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_blocking_send_that_outlasts_the_reply_timeout_goes_on() {
    let gateway = Gateway::with(json!({ "replyTimeoutMs": 5000 })).await;
    let ann = gateway.peer("ann");
    let body = ann
        .post(call("SendMessage", message("hold", json!({}))).to_string())
        .await
        .text()
        .await
        .unwrap();
    assert!(body.starts_with(' '), "no keep-alive came first: {body}");
    let task = &serde_json::from_str::<Value>(&body).unwrap()["result"]["task"];
    assert_eq!(state(task), "WORKING");
    gateway.mock.release();
    assert_eq!(answer(&ann.settled(task).await), "first second");
}

#[tokio::test]
async fn a_resent_message_runs_once_and_the_next_gets_its_own_answer() {
    let gateway = Gateway::with(json!({})).await;
    let (ann, same) = (gateway.peer("ann"), json!({ "messageId": "m", "contextId": "c" }));
    let copies = join_all((0..4).map(|_| ann.send("one", same.clone()))).await;
    assert!(
        copies.iter().all(|task| task["id"] == copies[0]["id"] && answer(task) == "one"),
        "{copies:?}"
    );
    assert_eq!(answer(&ann.send("two", same.clone()).await), "two");
    assert_ne!(gateway.peer("bob").send("one", same).await["id"], copies[0]["id"]);
    let nameless = json!({ "messageId": null, "contextId": "c" });
    assert_ne!(
        ann.send("three", nameless.clone()).await["id"],
        ann.send("three", nameless).await["id"]
    );
    assert_eq!(gateway.mock.seen().runs.len(), 5);
}

#[tokio::test]
async fn tasks_of_a_context_run_in_turn_and_a_queued_one_can_be_canceled() {
    let gateway = Gateway::with(json!({})).await;
    let (ann, context) = (gateway.peer("ann"), json!({ "contextId": "c" }));
    let mut tasks = Vec::new();
    for text in ["hold", "two", "never", "three"] {
        tasks.push(ann.submit(text, context.clone()).await);
    }
    gateway.mock.run_is(0, "running").await;
    assert_eq!(state(&ann.get(&tasks[1]).await), "SUBMITTED");
    for _ in 0..2 {
        assert_eq!(state(&ann.result("CancelTask", id_of(&tasks[2])).await), "CANCELED");
    }
    gateway.mock.release();
    assert_eq!(answer(&ann.settled(&tasks[3]).await), "three");
    assert_eq!(ann.refusal("CancelTask", id_of(&tasks[1])).await, -32002);
    let said: Vec<_> = items(&gateway.mock.last_run().request["messages"])
        .iter()
        .map(|line| line["content"].clone())
        .collect();
    assert_eq!(said, ["hold", "first second", "two", "two", "three"]);

    let texts = ["a", "b", "c"];
    let at_once = join_all(texts.map(|text| ann.send(text, json!({ "contextId": "d" })))).await;
    assert_eq!(at_once.iter().map(answer).collect::<Vec<_>>(), texts);
    assert_eq!(items(&gateway.mock.last_run().request["messages"]).len(), 5);
}

#[tokio::test]
async fn an_agent_with_a_limit_runs_tasks_in_order() {
    let gateway =
        Gateway::with(json!({ "defaults": { "openai": { "maxConcurrentRuns": 1 } } })).await;
    let (ann, bob) = (gateway.peer("ann"), gateway.peer("bob"));
    ann.submit("hold", json!({})).await;
    gateway.mock.run_is(0, "running").await;
    let second = bob.submit("second", json!({})).await;
    let is_queued = async || {
        gateway
            .stored("agent/")
            .await
            .pop()
            .filter(|line| line.to_string().contains(second["id"].as_str().unwrap()))
    };
    eventually("a place in the queue", is_queued).await;
    assert_eq!((state(&bob.get(&second).await), gateway.mock.seen().runs.len()), ("SUBMITTED", 1));
    gateway.mock.release();
    assert_eq!(answer(&bob.settled(&second).await), "second");
}

#[tokio::test]
async fn a_question_is_answered_on_its_task() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann").to("lambda");
    let asked = ann.send("ask", json!({})).await;
    assert_eq!((state(&asked), reason(&asked)), ("INPUT_REQUIRED", "Which one?"));
    let on_task = json!({ "taskId": asked["id"], "messageId": "reply" });

    let before = gateway.stored("task/").await;
    assert_eq!(
        ann.refusal(
            "SendMessage",
            message("x", merged(on_task.clone(), json!({ "contextId": "other" })))
        )
        .await,
        -32602
    );
    assert_eq!(ann.refusal("SendMessage", message(" /reset", on_task.clone())).await, -32602);
    assert_eq!(gateway.stored("task/").await.len(), before.len());

    let done = ann.send("blue", on_task.clone()).await;
    assert_eq!(
        (&done["id"], &done["contextId"], &*answer(&done)),
        (&asked["id"], &asked["contextId"], "blue")
    );
    let history = json!([{ "role": "user", "content": "ask" }, { "role": "assistant", "content": "Which one?" }]);
    assert_eq!(gateway.mock.last_run().request["history"], history);
    assert_eq!(ann.send("blue", on_task).await["id"], asked["id"], "a resent answer");
    assert_eq!(gateway.mock.seen().runs.len(), 2);

    let history = async |length: Value| {
        ann.result("GetTask", json!({ "id": done["id"], "historyLength": length }))
            .await
            .get("history")
            .cloned()
    };
    assert_eq!(items(&history(Value::Null).await.unwrap()).len(), 3);
    assert_eq!(history(json!(1)).await.unwrap()[0]["parts"][0]["text"], "blue");
    assert_eq!(history(json!(0)).await, None);

    for (task, code, status) in
        [(json!(uuid::Uuid::new_v4()), -32001, 404), (done["id"].clone(), -32004, 400)]
    {
        let params = message("more", json!({ "taskId": task }));
        assert_eq!(ann.refusal("SendMessage", params.clone()).await, code);
        assert_eq!(ann.rest(Method::POST, "/message:send", params).await.0, status);
    }
}

#[tokio::test]
async fn a_question_ends_by_cancel_or_by_a_newer_task() {
    let gateway = Gateway::with(json!({})).await;
    let (ann, context) = (gateway.peer("ann").to("lambda"), json!({ "contextId": "c" }));
    let asked = ann.send("ask", context.clone()).await;
    assert_eq!(state(&ann.result("CancelTask", id_of(&asked)).await), "CANCELED");
    let asked = ann.send("ask", context.clone()).await;
    assert_eq!(answer(&ann.send("newer", context).await), "newer");
    assert_eq!(state(&ann.get(&asked).await), "CANCELED");
}

#[tokio::test]
async fn a_cancel_that_races_completion_leaves_one_state() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann").to("hermes");
    for index in 0..6 {
        let task = ann.submit("hold", json!({})).await;
        gateway.mock.run_is(index, "running").await;
        let mut watcher = ann.stream("SubscribeToTask", id_of(&task)).await;
        watcher.task().await;
        let release = async {
            tokio::time::sleep(std::time::Duration::from_millis(index as u64 * 120)).await;
            gateway.mock.release();
        };
        let ((_, reply), ()) =
            tokio::join!(ann.exchange(call("CancelTask", id_of(&task))), release);
        let end = ann.settled(&task).await;
        let expected = if reply["error"]["code"] == -32002 || state(&reply["result"]) == "COMPLETED"
        {
            "COMPLETED"
        } else {
            "CANCELED"
        };
        assert_eq!(state(&end), expected, "{reply}");
        assert_eq!(watcher.rest().await.pop().unwrap().1["statusUpdate"]["status"], end["status"]);
        gateway.mock.forget_releases();
    }
}

#[tokio::test]
async fn lists_filter_and_page_and_a_cursor_is_its_peers_own() {
    let gateway = Gateway::with(json!({})).await;
    let (ann, bob) = (gateway.peer("ann"), gateway.peer("bob"));
    let mut sent = Vec::new();
    for (text, context) in [("a", "x"), ("fail", "x"), ("c", "y"), ("d", "y"), ("e", "x")] {
        sent.insert(0, ann.send(text, json!({ "contextId": context })).await);
    }
    bob.send("other", json!({ "contextId": "x" })).await;
    let ids = |tasks: &[Value]| tasks.iter().map(|task| task["id"].clone()).collect::<Vec<_>>();

    let (mut token, mut listed) = (json!(""), Vec::new());
    for _ in 0..3 {
        let page = ann.result("ListTasks", json!({ "pageSize": 2, "pageToken": token })).await;
        assert_eq!(page["totalSize"], 5);
        listed.extend_from_slice(items(&page["tasks"]));
        token = page["nextPageToken"].clone();
        if token != "" {
            assert_eq!(bob.refusal("ListTasks", json!({ "pageToken": token })).await, -32602);
        }
    }
    assert_eq!((ids(&listed), token), (ids(&sent), json!("")));
    assert!(listed.iter().all(|task| task.get("artifacts").is_none()));
    assert_eq!(listed[3]["status"], sent[3]["status"]);

    for (filter, expected) in [
        (json!({ "contextId": "y" }), &sent[1..3]),
        (json!({ "status": "TASK_STATE_FAILED" }), &sent[3..4]),
        (json!({ "statusTimestampAfter": sent[1]["status"]["timestamp"] }), &sent[..2]),
        (json!({ "status": "TASK_STATE_FAILED", "contextId": "y" }), &[]),
    ] {
        let page = ann.result("ListTasks", filter).await;
        assert_eq!(
            (ids(items(&page["tasks"])), &page["totalSize"]),
            (ids(expected), &json!(expected.len()))
        );
    }
    let (_, page) = ann
        .rest(Method::GET, "/tasks?pageSize=1&includeArtifacts=true&historyLength=5", json!({}))
        .await;
    assert_eq!(page["tasks"][0], sent[0]);
    for size in [0, 101, -1] {
        assert_eq!(ann.refusal("ListTasks", json!({ "pageSize": size })).await, -32602);
    }
}

#[tokio::test]
async fn a_task_whose_wake_up_is_lost_is_run_by_the_sweeper() {
    let gateway = Gateway::bare(&["--sweep-every", "2"]).await;
    gateway.apply("default", json!({})).await;
    gateway.order("fail", json!({ "services": ["lambda"] })).await;
    let task = gateway.peer("ann").submit("late", json!({})).await;
    assert!(gateway.mock.seen().runs.is_empty());
    gateway.order("fail", json!({ "services": [] })).await;
    gateway.mock.run_is(0, "completed").await;
    assert_eq!(answer(&gateway.peer("ann").settled(&task).await), "late");
}

#[tokio::test]
async fn a_paused_task_ends_even_if_its_agent_will_not_cancel() {
    let gateway = Gateway::with(
        json!({ "defaults": { "a2a": { "pauses": "questions", "timeoutMs": 5000 } } }),
    )
    .await;
    let (ann, context) = (gateway.peer("ann").to("a2a"), json!({ "contextId": "c" }));
    let asked = ann.send("stubborn", context.clone()).await;
    assert_eq!(answer(&ann.send("newer", context).await), "newer");
    assert_eq!(state(&ann.get(&asked).await), "CANCELED");

    let asked = ann.send("deaf", json!({})).await;
    assert_eq!(state(&ann.result("CancelTask", id_of(&asked)).await), "FAILED");
}

#[tokio::test]
async fn a_graph_that_stops_at_a_breakpoint_has_not_completed() {
    let gateway = Gateway::with(json!({})).await;
    let task = gateway.peer("ann").to("langgraph").send("breakpoint", json!({})).await;
    assert!(state(&task) == "FAILED" && reason(&task).contains("breakpoint"), "{task}");
}
