//! What a release stored, every later release must open. A fixture is never edited: a new format,
//! or new fields, add a file, written by `RECORD_FORMAT=NAME cargo test --test e2e format`.

use std::sync::Arc;

use aws_sdk_dynamodb::config::{Credentials, SharedCredentialsProvider};
use domain::delivery::Delivery;
use domain::{Shown, Time};
use serde_json::{Value, json};
use store::secrets::SecretsManager;
use store::table::FORMAT;
use store::{Ambient, Dynamo, LambdaInvoker, Store, System};

use crate::support::*;

/// The moment of the recording, at which none of its tasks has expired.
struct Then(Time);

impl Ambient for Then {
    fn now(&self) -> Time {
        self.0
    }

    fn random(&self) -> u128 {
        System.random()
    }
}

/// Each fixture's name and format.
const FIXTURES: [(&str, u64); 2] = [("1", 1), ("1-with-causes", 1)];

fn fixture(name: &str) -> String {
    format!("{}/fixtures/format-{name}.json", env!("CARGO_MANIFEST_DIR"))
}

async fn record(name: &str) {
    let gateway = Gateway::with(
        json!({ "stream": "tokens", "rateLimitPerMinute": 1000, "defaults": { "openai": { "maxConcurrentRuns": 5 } } }),
    )
    .await;
    let (ann, context) = (gateway.peer("ann"), json!({ "contextId": "c" }));
    let hook = json!({ "configuration": { "taskPushNotificationConfig": { "url": format!("{}/hook/dead", gateway.mock.url) } } });
    let parts = json!({ "parts": [{ "text": "hi" }, { "data": [1.5] }, { "raw": "aGk=", "filename": "a.txt" }] });
    let mut tasks = vec![
        ann.result("SendMessage", merged(message("", merged(parts, context.clone())), hook)).await
            ["task"]
            .take(),
        ann.send("fail", json!({})).await,
        ann.send("/new", json!({})).await,
        ann.to("lambda").send("ask", json!({})).await,
        ann.to("hermes").send("approve", json!({})).await,
        ann.result("CancelTask", id_of(&ann.to("hermes").send("approve", json!({})).await)).await,
        ann.submit("hold", context.clone()).await,
        ann.submit("queued", context).await,
        ann.to("langgraph")
            .result(
                "SendMessage",
                merged(message("fail", json!({})), json!({ "metadata": { "k": 1 } })),
            )
            .await["task"]
            .take(),
    ];
    eventually("output", async || (answer(&ann.get(&tasks[6]).await) == "first ").then_some(()))
        .await;
    for task in &mut tasks {
        *task = ann.get(task).await;
    }
    let recording =
        json!({ "at": System.now().0, "items": gateway.stored("").await, "tasks": tasks });
    std::fs::write(fixture(name), format!("{recording:#}\n")).unwrap();
}

#[tokio::test]
async fn every_released_format_opens_whole() {
    if let Ok(name) = std::env::var("RECORD_FORMAT") {
        record(&name).await;
    }
    assert!((1..=FORMAT).all(|format| FIXTURES.iter().any(|it| it.1 == format)));
    for (name, format) in FIXTURES {
        let recording: Value =
            serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap();
        let gateway = Gateway::bare(&[]).await;
        let put = async |item: &Value| {
            gateway
                .aws_call("DynamoDB_20120810.PutItem", json!({ "TableName": "test", "Item": item }))
                .await
        };
        for item in items(&recording["items"]) {
            assert_eq!(item["v"]["N"], format.to_string());
            put(item).await;
        }
        let aws = aws_config::SdkConfig::builder()
            .behavior_version(aws_config::BehaviorVersion::latest())
            .region(aws_config::Region::new("us-east-1"))
            .credentials_provider(SharedCredentialsProvider::new(Credentials::new(
                "test", "test", None, None, "test",
            )))
            .endpoint_url(&gateway.aws)
            .build();
        let store = Store::new(
            Arc::new(Dynamo::new(&aws, "test")),
            Arc::new(SecretsManager::new(&aws, "test", None)),
            Arc::new(LambdaInvoker::new(&aws, "test")),
            Arc::new(Then(Time(recording["at"].as_u64().unwrap()))),
        );

        let tenant = domain::Tenant::default();
        assert_eq!(store.tenant(&tenant, 0).await.unwrap().unwrap().agents.len(), 9);
        let owner = store.peers(&tenant).await.unwrap()[0].owner(&tenant);
        let (mut logs, mut states) = (Vec::new(), std::collections::BTreeSet::new());
        for expected in items(&recording["tasks"]) {
            logs.push(
                store
                    .load_own(&owner, expected["id"].as_str().unwrap().parse().unwrap())
                    .await
                    .unwrap()
                    .unwrap(),
            );
            assert_eq!(
                json!(
                    logs.last()
                        .unwrap()
                        .view(Shown::all(Delivery::AllTokens, protocol::Dialect::V1))
                ),
                *expected
            );
            states.insert(state(expected));
        }
        assert_eq!(states.len(), 7);
        if let Some(graph) = logs.get(8) {
            assert!(graph.failure().unwrap().message.contains(WORDS));
            assert_eq!(json!(graph.newest_message().unwrap().1), json!({ "k": 1 }));
            let seen = graph.view(Shown::all(Delivery::Answer, protocol::Dialect::V1));
            assert_eq!((graph.artifacts().len(), seen.artifacts), (1, Some(Vec::new())));
        }
        assert_eq!(store.count(&owner, &store::Filter::default()).await.unwrap(), logs.len());
        assert_eq!(store.webhooks(&logs[0].task.key()).await.unwrap().len(), 1);
        assert_eq!(store.session(&logs[7].task, 50).await.unwrap().history.len(), 2);
        assert!(
            matches!(store.place_in_context(&logs[7].task).await.unwrap(), store::Place::Behind(ahead) if ahead == [logs[6].task.id])
        );
        assert_eq!(store.awaiting_approval(&tenant).await.unwrap(), [logs[4].task.key()]);

        let config =
            items(&recording["items"]).iter().find(|item| item["pk"]["S"] == "config").unwrap();
        put(&merged(config.clone(), json!({ "v": { "N": (FORMAT + 1).to_string() } }))).await;
        assert!(store.tenants().await.unwrap_err().to_string().contains("upgrade a2a-gateway"));
    }
}
