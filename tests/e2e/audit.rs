//! The audit: what it has, in whose name, and how it is searched.

use serde_json::{Value, json};

use crate::support::*;

async fn actions(gateway: &Gateway, filter: &[&str]) -> Vec<String> {
    let records = gateway.json(&[&["audit"], filter].concat()).await;
    let action =
        |it: &Value| format!("{} {}", it["kind"].as_str().unwrap(), it["action"].as_str().unwrap());
    items(&records).iter().rev().map(action).collect()
}

#[tokio::test]
async fn each_action_is_recorded_once_and_outlives_its_task_and_its_tenant() {
    let gateway =
        Gateway::with(json!({ "signCards": true, "advertisedUrl": "https://a.example" })).await;
    let (ann, bob) = (gateway.peer("ann").to("hermes"), gateway.peer("bob").to("lambda"));
    let asked = ann.send("approve", json!({})).await;
    let id = &asked["status"]["message"]["parts"][1]["data"]["approvalId"];
    let verdict = json!({ "taskId": asked["id"], "parts": [{ "data": { "approvalId": id, "decision": "approve" } }] });
    ann.send("", verdict).await;
    // As JSON, this is more than one item holds.
    let large = format!("\u{1b}[2J{}", "\u{1}é".repeat(60_000));
    let task = bob.submit("reply", json!({ "metadata": { "reply": { "approval": large } } })).await;
    let id = gateway.approval().await["approvalId"].as_str().unwrap().to_owned();
    gateway.json(&["approvals", "deny", &id, "--reason", " too\n\"much "]).await;
    bob.settled(&task).await;
    let task = bob.submit("pay", json!({})).await;
    gateway.approval().await;
    for _ in 0..2 {
        gateway.json(&["tasks", "cancel", task["id"].as_str().unwrap()]).await;
    }
    for command in [
        &["peer", "rotate", "ann"][..],
        &["peer", "rotate", "bob", "--now"],
        &["peer", "revoke", "bob"],
        &["rotate-card-key"],
    ] {
        gateway.json(command).await;
    }
    gateway.run(&["peer", "revoke", "nobody"]).await.unwrap_err();
    gateway.json(&["tenant", "remove", "default", "--yes"]).await;

    let all = gateway.json(&["audit"]).await;
    let mut kinds = actions(&gateway, &[]).await;
    // Records of one moment have no order.
    kinds[..2].sort();
    kinds[4..6].sort();
    let expected = [
        "apply applied",
        "token changed by apply",
        "approval approved",
        "approval denied",
        "approval lapsed",
        "cancel canceled",
        "token rotated",
        "token replaced",
        "token revoked",
        "card-key rotated",
        "tenant removed",
    ];
    assert_eq!(kinds, expected);
    let of = |action: &str| items(&all).iter().find(|it| it["action"] == action).unwrap();
    let operator = gateway.operator().await;
    for record in items(&all) {
        let by = match record["action"].as_str().unwrap() {
            "approved" => "peer ann",
            "lapsed" => "the task's end",
            _ => &operator,
        };
        assert_eq!((&record["by"], &record["unconfirmed"]), (&json!(by), &Value::Null));
    }
    assert!(of("denied")["request"] == large && of("denied")["reason"] == "too\n\"much");
    assert_eq!(of("lapsed")["request"], r#"{"amount":5}"#);
    assert!(items(&of("applied")["changes"]).contains(&json!("+ peer ann")));
    assert!(!all.to_string().contains(SECRET) && !all.to_string().contains(&bob.token));
    let table = gateway.run(&["audit"]).await.unwrap();
    assert!(table.contains(r"\u{1b}[2J") && table.contains(r#"reason "too\n\"much""#), "{table}");

    let (at, day) =
        (of("revoked")["at"].as_str().unwrap(), &of("applied")["at"].as_str().unwrap()[..10]);
    assert_eq!(actions(&gateway, &["--since", at, "--until", at]).await, ["token revoked"]);
    assert_eq!(actions(&gateway, &["--since", day, "--kind", "apply"]).await, ["apply applied"]);
    assert_eq!(
        actions(&gateway, &["--peer", "ann", "--kind", "token"]).await,
        ["token changed by apply", "token rotated"]
    );
    assert_eq!(
        actions(&gateway, &["--agent", "hermes", "--kind", "approval"]).await,
        ["approval approved"]
    );
    let [_, more] = gateway.printed(&["audit", "--limit", "4"]).await;
    let rest = gateway.json(&["audit", "--before", more.trim().rsplit(' ').next().unwrap()]).await;
    assert_eq!(items(&rest), &items(&all)[4..]);
    assert!(
        gateway
            .run(&["--tenant", "defualt", "audit"])
            .await
            .unwrap_err()
            .contains("does not exist")
    );
    assert!(
        gateway
            .run(&["audit", "--since", "last week"])
            .await
            .unwrap_err()
            .contains("such as 2027-01-31")
    );
}
