use std::net::SocketAddr;
use std::sync::Arc;

use backends::HttpWebhookClient;
use domain::webhook::Reach;
use engine::ports::WebhookClient;
use protocol::{Dialect, Json, PushConfig};
use reqwest::Method;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use serde_json::{Value, json};

use crate::support::*;

/// The bodies that a webhook has been sent, once one of them is terminal.
async fn delivered(mock: &Mock, kind: &str) -> Vec<Value> {
    eventually("the last call", async || {
        let bodies: Vec<_> = mock
            .seen()
            .hooks
            .iter()
            .filter(|hook| hook.0 == kind)
            .map(|hook| hook.2.clone())
            .collect();
        bodies.last()?.to_string().to_lowercase().contains("completed").then_some(bodies)
    })
    .await
}

fn with_hook(text: &str, hook: Value) -> Value {
    merged(
        message(text, json!({})),
        json!({ "configuration": { "taskPushNotificationConfig": hook } }),
    )
}

#[tokio::test]
async fn a_webhook_gets_every_event_in_order_with_its_credentials() {
    let gateway = Gateway::with(json!({})).await;
    let authentication = json!({ "scheme": "Bearer", "credentials": "hook-credentials" });
    let hook = json!({ "url": format!("{}/hook/flaky", gateway.mock.url), "token": "hook-token", "authentication": authentication });
    let task =
        gateway.peer("ann").result("SendMessage", with_hook("words 2", hook)).await["task"].take();

    let mut bodies = delivered(&gateway.mock, "flaky").await;
    assert!(bodies.len() > 3, "nothing was retried");
    bodies.dedup();
    let told = |body: &Value| {
        json!([
            body["statusUpdate"]["status"]["state"],
            body["artifactUpdate"]["artifact"]["parts"][0]["text"]
        ])
    };
    let expected =
        json!([["TASK_STATE_WORKING", null], [null, "w0 w1 "], ["TASK_STATE_COMPLETED", null]]);
    assert_eq!(bodies.iter().map(told).collect::<Value>(), expected);
    let headers = gateway.mock.seen().hooks[0].1.clone();
    let sent = ["authorization", "x-a2a-notification-token", "content-type"]
        .map(|name| headers[name].to_str().unwrap());
    assert_eq!(sent, ["Bearer hook-credentials", "hook-token", "application/a2a+json"]);

    let shown = gateway.json(&["tasks", "show", task["id"].as_str().unwrap()]).await.to_string()
        + &gateway.process.log();
    assert!(!shown.contains("hook-") && !gateway.process.log().contains("words 2"), "{shown}");
}

#[tokio::test]
async fn configs_are_managed_in_each_dialect_and_a_dead_one_delays_nothing() {
    let gateway = Gateway::with(json!({})).await;
    let (ann, url) =
        (gateway.peer("ann"), |kind: &str| format!("{}/hook/{kind}", gateway.mock.url));
    let task = ann.submit("hold", json!({})).await;
    let path = format!("/tasks/{}/pushNotificationConfigs", task["id"].as_str().unwrap());
    for kind in ["dead", "moved", "deleted"] {
        let (status, config) =
            ann.rest(Method::POST, &path, json!({ "id": kind, "url": url(kind) })).await;
        assert_eq!(
            (status, &config),
            (200, &json!({ "id": kind, "taskId": task["id"], "url": url(kind) }))
        );
        assert_eq!(ann.result("GetTaskPushNotificationConfig", config.clone()).await, config);
    }
    let old = json!({ "taskId": task["id"], "pushNotificationConfig": { "id": "old", "url": url("old") } });
    assert_eq!(ann.result("tasks/pushNotificationConfig/set", old.clone()).await, old);
    for _ in 0..2 {
        assert_eq!(
            ann.rest(Method::DELETE, &format!("{path}/deleted"), json!({})).await,
            (200, json!({}))
        );
    }
    assert_eq!(ann.rest(Method::GET, &format!("{path}/deleted"), json!({})).await.0, 404);
    assert_eq!(
        items(&ann.result("tasks/pushNotificationConfig/list", id_of(&task)).await).len(),
        3
    );

    gateway.mock.release();
    let last = delivered(&gateway.mock, "old").await.pop().unwrap();
    assert_eq!((&last["kind"], &*answer(&last)), (&json!("task"), "first second"));
    let called =
        |kind: &str| gateway.mock.seen().hooks.iter().filter(|hook| hook.0 == kind).count();
    eventually("a retry", async || (called("moved") > 1).then_some(())).await;
    assert_eq!((called("target"), called("deleted")), (0, 0));
}

#[tokio::test]
async fn only_listed_or_public_webhooks_can_be_registered() {
    let peers = json!({ "ann": { "webhooks": ["*"] }, "bob": {}, "far": { "inbound": false, "url": "https://far.example" } });
    let gateway = Gateway::with(json!({ "peers": peers })).await;
    let (ann, local) = (gateway.peer("ann"), format!("{}/hook/ok", gateway.mock.url));
    let task = ann.send("hi", json!({})).await;
    for url in [
        local.clone(),
        local.replace("http:", "https:"),
        local.replace("http://127.0.0.1", "https://localhost"),
    ] {
        assert_eq!(ann.refusal("SendMessage", with_hook("x", json!({ "url": url }))).await, -32602);
        assert_eq!(
            ann.refusal(
                "CreateTaskPushNotificationConfig",
                json!({ "taskId": task["id"], "url": url })
            )
            .await,
            -32602
        );
    }
    assert_eq!(
        gateway.peer("bob").refusal("SendMessage", with_hook("x", json!({ "url": local }))).await,
        -32003
    );
    assert_eq!(gateway.mock.seen().runs.len(), 1);
}

struct AlwaysLoopback;

impl Resolve for AlwaysLoopback {
    fn resolve(&self, _: Name) -> Resolving {
        Box::pin(async {
            Ok(Box::new([SocketAddr::from(([127, 0, 0, 1], 0))].into_iter()) as Addrs)
        })
    }
}

#[tokio::test]
async fn a_name_that_resolves_to_a_private_address_is_not_dialled() {
    let mock = Mock::start().await;
    let client = HttpWebhookClient::with_resolver(Arc::new(AlwaysLoopback));
    let config = PushConfig {
        url: mock.url.replace("127.0.0.1", "hooks.example") + "/hook/ok",
        ..PushConfig::default()
    };
    let post = |reach| client.post(&config, Dialect::V1, reach, Json::of(&1));
    assert!(post(Reach::PublicOnly).await.is_err());
    assert!(mock.seen().hooks.is_empty());
    assert_eq!((post(Reach::Anywhere).await, mock.seen().hooks.len()), (Ok(()), 1));
}
