//! Approvals, on a mock of the later Hermes whose requests have ids.

use serde_json::{Value, json};

use crate::support::*;

fn verdict(task: &Value, id: &Value, decision: &str) -> Value {
    json!({ "taskId": task["id"], "parts": [{ "data": { "approvalId": id, "decision": decision } }] })
}

#[tokio::test]
async fn only_the_operator_decides_for_a_peer_without_the_grant() {
    let gateway = Gateway::bare(&["--worker-timeout", "6"]).await;
    gateway.apply("default", json!({})).await;
    let bob = gateway.peer("bob").to("hermes");
    let task = bob.submit("approve", json!({})).await;
    let waiting = eventually("the approval", async || {
        gateway.json(&["approvals", "list"]).await.get(0).cloned()
    })
    .await;
    let id = waiting["approvalId"].as_str().unwrap();

    let seen = bob.get(&task).await;
    assert!(
        state(&seen) == "WORKING"
            && reason(&seen).contains("operator")
            && !seen.to_string().contains("rm -rf"),
        "{seen}"
    );
    assert_eq!(
        bob.refusal("SendMessage", message("yes", json!({ "taskId": task["id"] }))).await,
        -32004
    );
    assert_eq!(
        bob.refusal("SendMessage", message("", verdict(&task, &json!(id), "approve"))).await,
        -32004
    );
    assert!(gateway.run(&["approvals", "list"]).await.unwrap().contains(r"rm -rf \u{1b}[2Jdata"));
    let notice =
        eventually("the notice", async || gateway.record("notices").await.pop()).await.to_string();
    assert!(notice.contains(id) && !notice.contains("rm -rf"), "{notice}");

    gateway.process.line_with("handing the task").await;
    let operator = gateway.operator().await;
    assert_eq!(gateway.json(&["approvals", "approve", id]).await["decidedBy"], operator);
    assert!(
        gateway
            .run(&["approvals", "deny", id])
            .await
            .unwrap_err()
            .contains(&format!("approved (decided by {operator})"))
    );
    assert_eq!(answer(&bob.settled(&task).await), "once");
    assert_eq!(
        gateway.mock.last_run().decisions,
        [json!({ "choice": "once", "request_id": "p1", "execution_generation": 7 })]
    );
}

#[tokio::test]
async fn a_granted_peer_decides_with_a_data_part_and_keeps_its_turn_meanwhile() {
    let gateway = Gateway::with(json!({})).await;
    let (ann, context) = (gateway.peer("ann").to("hermes"), json!({ "contextId": "c" }));
    let task = ann.send("approve", context.clone()).await;
    let id = &task["status"]["message"]["parts"][1]["data"]["approvalId"];
    assert!(state(&task) == "INPUT_REQUIRED" && reason(&task).contains("rm -rf"));
    let next = ann.submit("next", context).await;

    assert_eq!(
        ann.refusal("SendMessage", message("approve", json!({ "taskId": task["id"] }))).await,
        -32602
    );
    assert_eq!(
        ann.refusal("SendMessage", message("", verdict(&task, &json!("other"), "approve"))).await,
        -32602
    );
    assert_eq!(answer(&ann.send("", verdict(&task, id, "deny")).await), "deny");
    assert_eq!(answer(&ann.settled(&next).await), "next");
    let history = json!([{ "role": "user", "content": "approve" }, { "role": "assistant", "content": "deny" }]);
    assert_eq!(gateway.mock.last_run().request["conversation_history"], history);

    let paused = ann.send("approve", json!({})).await;
    assert_eq!(state(&ann.result("CancelTask", id_of(&paused)).await), "CANCELED");
    assert_eq!(gateway.mock.last_run().status, "stopped");
}

#[tokio::test]
async fn no_answer_by_the_deadline_is_a_denial() {
    let gateway =
        Gateway::with(json!({ "defaults": { "hermes": { "approvalTimeoutMs": 1000 } } })).await;
    let task = gateway.peer("bob").to("hermes").send("approve", json!({})).await;
    assert_eq!(answer(&task), "deny");
    let record =
        &gateway.json(&["tasks", "show", task["id"].as_str().unwrap()]).await["approvals"][0];
    assert_eq!(
        (&record["outcome"], &record["decidedBy"]),
        (&json!("denied"), &json!("the deadline"))
    );
}

#[tokio::test]
async fn two_requests_without_ids_are_never_put_to_anyone() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann").to("hermes");
    let task = ann.submit("tangle", json!({})).await;
    gateway.mock.run_is(0, "stopped").await;
    assert!(reason(&ann.get(&task).await).contains("two approvals at once"));
    assert!(gateway.mock.last_run().decisions.is_empty());
}

#[tokio::test]
async fn a_request_that_the_status_no_longer_shows_is_withdrawn_and_has_lapsed() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann").to("hermes");
    let task = ann.send("eclipse", json!({})).await;
    let id = &task["status"]["message"]["parts"][1]["data"]["approvalId"];
    assert_eq!(answer(&ann.send("", verdict(&task, id, "approve")).await), "deny");
    let shown = gateway.json(&["tasks", "show", task["id"].as_str().unwrap()]).await;
    assert_eq!(shown["approvals"][0]["outcome"], "lapsed");
}
