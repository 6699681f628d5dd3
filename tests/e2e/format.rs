//! What a release stored, every later release must open. A fixture is never edited: a new format
//! adds a file, written by `RECORD_FORMAT=1 cargo test --test e2e format`.

use std::sync::Arc;

use aws_sdk_dynamodb::config::{Credentials, SharedCredentialsProvider};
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

fn fixture(format: u64) -> String {
    format!("{}/fixtures/format-{format}.json", env!("CARGO_MANIFEST_DIR"))
}

async fn record() {
    let gateway = Gateway::with(
        json!({ "rateLimitPerMinute": 1000, "defaults": { "openai": { "maxConcurrentRuns": 5 } } }),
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
    ];
    eventually("output", async || (answer(&ann.get(&tasks[6]).await) == "first ").then_some(()))
        .await;
    for task in &mut tasks {
        *task = ann.get(task).await;
    }
    let recording =
        json!({ "at": System.now().0, "items": gateway.stored("").await, "tasks": tasks });
    std::fs::write(fixture(FORMAT), format!("{recording:#}\n")).unwrap();
}

#[tokio::test]
async fn every_released_format_opens_whole() {
    if std::env::var_os("RECORD_FORMAT").is_some() {
        record().await;
    }
    for format in 1..=FORMAT {
        let recording: Value =
            serde_json::from_slice(&std::fs::read(fixture(format)).unwrap()).unwrap();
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
            assert_eq!(json!(logs.last().unwrap().view(Shown::ALL)), *expected);
            states.insert(state(expected));
        }
        assert_eq!(states.len(), 7);
        assert_eq!(store.count(&owner, &store::Filter::default()).await.unwrap(), logs.len());
        assert_eq!(store.webhooks(&logs[0].task.key()).await.unwrap().len(), 1);
        assert_eq!(store.history(&logs[7].task).await.unwrap().len(), 2);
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
