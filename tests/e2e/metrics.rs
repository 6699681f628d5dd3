//! The metrics that the alarms watch, as the functions print them for CloudWatch.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn each_metric_is_printed_in_the_embedded_format() {
    let gateway = Gateway::bare(&["--sweep-every", "2"]).await;
    gateway.apply("default", json!({})).await;

    // No worker wakes until the task is overdue and its webhook is no longer allowed.
    gateway.order("fail", json!({ "services": ["lambda"] })).await;
    let task = gateway.peer("ann").submit("late", json!({})).await;
    let hook = json!({ "taskId": task["id"], "url": format!("{}/hook/ok", gateway.mock.url) });
    gateway.peer("ann").result("CreateTaskPushNotificationConfig", hook).await;
    let mut config = gateway.usual();
    config["peers"]["ann"]["webhooks"] = json!([]);
    gateway.apply("default", config).await;
    gateway.order("fail", json!({ "services": [] })).await;
    gateway.peer("ann").send("fail", json!({})).await;

    for (name, unit) in [
        ("OverdueSeconds", "Seconds"),
        ("TasksFinished", "Count"),
        ("TasksFailed", "Count"),
        ("WebhooksGivenUp", "Count"),
    ] {
        let line: Value = serde_json::from_str(&gateway.process.line_with(name).await).unwrap();
        let declared = json!([{
            "Namespace": "a2a-gateway", "Dimensions": [["Stack"]], "Metrics": [{ "Name": name, "Unit": unit }],
        }]);
        assert_eq!(line["_aws"]["CloudWatchMetrics"], declared);
        assert!(line["_aws"]["Timestamp"].is_u64() && line[name].is_u64(), "{line}");
        assert_eq!(line["Stack"], "test");
    }
}
