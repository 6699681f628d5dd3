//! `doctor --deep`, on a sound stack and on ones that are not.

use serde_json::{Value, json};

use crate::support::*;

/// The checks that fail, each with what it says.
async fn failures(options: &[&str]) -> Vec<(String, String)> {
    let gateway = Gateway::bare(&[&["--sweep-every", "2"], options].concat()).await;
    let config = json!({ "agents": { "echo": { "backend": "echo" } }, "peers": { "ann": {} }, "defaultAgent": "echo" });
    gateway.apply("default", config).await;
    let output = tokio::process::Command::from(gateway.command(&["doctor", "--deep", "--json"]))
        .output()
        .await
        .unwrap();
    let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    let text = |finding: &Value, key: &str| finding[key].as_str().unwrap().to_owned();
    let checks: Vec<_> = findings.iter().map(|it| text(it, "check")).collect();
    let mut deep = vec!["wake-up", "stream", "waiting send", "cancel", "sweeper", "slots"];
    if gateway.servers.is_none() {
        deep.insert(1, "worker stream");
        assert!(text(&findings[6], "detail").starts_with("a streamed invoke reported"));
    }
    assert_eq!(checks[5..], deep);

    assert_eq!(items(&gateway.json(&["tenant", "list"]).await).len(), 1);
    gateway.until_nothing_is_owed().await;
    let failed = findings.iter().filter(|it| it["ok"] == false);
    let failed: Vec<_> = failed.map(|it| (text(it, "check"), text(it, "detail"))).collect();
    assert_eq!(output.status.success(), failed.is_empty());
    failed
}

#[tokio::test]
async fn a_sound_stack_passes() {
    assert_eq!(failures(&[]).await, []);
}

#[tokio::test]
async fn a_route_that_buffers_and_an_account_with_ten_slots_are_named() {
    let (buffered, few_slots) =
        tokio::join!(failures(&["--buffer-streams"]), failures(&["--concurrency", "10"]));
    let says = |failed: &[(String, String)], check: &str, fix: &str| {
        failed.iter().any(|it| it.0 == check && it.1.contains(fix))
    };
    assert!(
        ["stream", "waiting send"].iter().all(|it| says(&buffered, it, "RESPONSE_STREAM")),
        "{buffered:?}"
    );
    assert!(says(&few_slots, "slots", "Service Quotas"), "{few_slots:?}");
}
