use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

fn text_of(events: &[(u64, Value)]) -> String {
    pieces(events).concat()
}

#[tokio::test]
async fn subscribers_on_other_instances_see_the_same_events_and_can_resume() {
    let gateway = Gateway::with(json!({ "stream": "tokens" })).await;
    let ann = gateway.peer("ann");
    let mut sender = ann.stream("SendStreamingMessage", message("hold", json!({}))).await;
    let task = sender.task().await;
    let first = sender.next().await.unwrap();
    assert_eq!(text_of(std::slice::from_ref(&first)), "first ");

    let mut subscribers =
        join_all((0..2).map(|_| ann.stream("SubscribeToTask", id_of(&task)))).await;
    let path = format!("/tasks/{}:subscribe", task["id"].as_str().unwrap());
    subscribers.push(Events::of(ann.request(Method::GET, &path).send().await.unwrap()));
    for subscriber in &mut subscribers {
        assert_eq!(answer(&subscriber.task().await), "first ");
    }
    gateway.mock.release();
    let rest = sender.rest().await;
    assert_eq!(
        (&*text_of(&rest), state(&rest.last().unwrap().1["statusUpdate"])),
        ("second", "COMPLETED")
    );
    for subscriber in subscribers {
        assert_eq!(subscriber.rest().await, rest);
    }

    let resuming = |id: u64| ann.with_header("last-event-id", id);
    assert_eq!(resuming(first.0).stream("SubscribeToTask", id_of(&task)).await.rest().await, rest);
    assert_eq!(
        resuming(rest.last().unwrap().0).refusal("SubscribeToTask", id_of(&task)).await,
        -32004
    );
    assert_eq!(resuming(999).refusal("SubscribeToTask", id_of(&task)).await, -32602);
    assert_eq!(ann.refusal("SubscribeToTask", id_of(&task)).await, -32004);
}

#[tokio::test]
async fn a_task_outlives_its_stream() {
    let gateway = Gateway::bare(&["--ingress-timeout", "6"]).await;
    gateway.apply("default", json!({})).await;
    let ann = gateway.peer("ann");
    let task = ann.stream("SendStreamingMessage", message("hold", json!({}))).await.task().await;

    let (_, last) = ann.stream("SubscribeToTask", id_of(&task)).await.rest().await.pop().unwrap();
    assert!(last["error"]["message"].as_str().unwrap().contains("resubscribe"), "{last}");
    gateway.mock.release();
    assert_eq!(answer(&ann.settled(&task).await), "first second");
}

#[tokio::test]
async fn a_send_closes_at_a_question_and_a_subscription_stays_open() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann").to("lambda");
    let events = ann.stream("SendStreamingMessage", message("ask", json!({}))).await.rest().await;
    assert_eq!(state(&events.last().unwrap().1["statusUpdate"]), "INPUT_REQUIRED");
    let task = &events[0].1["task"];
    let mut subscription = ann.stream("SubscribeToTask", id_of(task)).await;
    assert_eq!(state(&subscription.task().await), "INPUT_REQUIRED");
    ann.send("blue", json!({ "taskId": task["id"] })).await;
    assert_eq!(text_of(&subscription.rest().await), "blue");
}

#[tokio::test]
async fn a_failing_store_ends_a_stream_with_an_error_and_lets_nobody_in() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let mut stream = ann.stream("SendStreamingMessage", message("hold", json!({}))).await;
    let task = stream.task().await;
    gateway.order("fail", json!({ "services": ["dynamodb"] })).await;
    assert_eq!(stream.rest().await.pop().unwrap().1["error"]["code"], -32603);
    assert_eq!(ann.exchange(call("GetTask", id_of(&task))).await.0, 503);
    assert_eq!(ann.exchange(call("SendMessage", message("x", json!({})))).await.0, 503);

    gateway.order("fail", json!({ "services": ["secretsmanager"] })).await;
    assert_eq!(gateway.peer("bob").knock().await, 503);
}
