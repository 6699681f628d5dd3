//! An operator's ordinary jobs at the command line.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn send_answers_a_question_and_passes_on_what_a_peer_would() {
    let gateway = Gateway::with(json!({ "defaultAgent": "lambda" })).await;
    let [_, asked] = gateway.printed(&["send", "--as", "bob", "--context", "trip", "ask"]).await;
    let id = asked.trim().trim_end_matches(')').rsplit(' ').next().unwrap();
    assert!(
        asked.contains(&format!("Which one? (task {id}; to answer, send with --task {id})")),
        "{asked}"
    );
    let other_agent =
        gateway.run(&["send", "--as", "bob", "--context", "trip", "--agent", "echo", "hi"]).await;
    assert!(other_agent.unwrap_err().contains("waits for an answer"));
    let sent = gateway.json(&["send", "--as", "bob", "--context", "trip", "Paris"]).await;
    assert_eq!([&sent["id"], &sent["state"], &sent["text"]], [id, "completed", "Paris"]);

    let asking = gateway.peer("bob").send("ask", json!({})).await;
    let by_id = ["send", "--task", asking["id"].as_str().unwrap(), "Rome"];
    let sent = gateway.json(&by_id).await;
    assert_eq!([&sent["text"], &sent["contextId"]], [&json!("Rome"), &asking["contextId"]]);
    assert!(gateway.run(&by_id).await.unwrap_err().contains("does not wait for an answer"));

    let long = "x".repeat(100_000);
    let sent = gateway.json(&["send", "--agent", "echo", &long]).await;
    let events = gateway.shown(&sent).await["events"].take();
    assert!(
        events[0]["text"] == long && events[1]["text"].as_str().unwrap().contains("inputTruncated")
    );
}

#[tokio::test]
async fn parts_and_artifacts_stay_apart_and_files_can_be_saved() {
    let server = Playback::start(|_, _| {
        let update = |id: &str, append: bool, parts: Value| {
            let artifact = json!({ "artifactId": id, "name": format!("the {id}"), "parts": parts });
            json!({ "result": { "artifactUpdate": { "taskId": "t", "contextId": "c", "append": append, "artifact": artifact } } })
        };
        let file = json!({ "raw": "YSxiCg==", "filename": "../re\u{202e}port.csv", "mediaType": "text/csv" });
        let end = json!({ "taskId": "t", "contextId": "c", "status": { "state": "TASK_STATE_COMPLETED" } });
        (200, sse([
            update("sum", false, json!([{ "text": "Total: " }])),
            update("sum", true, json!([{ "text": "12" }])),
            update("sum", true, json!([{ "data": 34 }])),
            update("sheet", false, json!([file])),
            json!({ "result": { "statusUpdate": end } }),
        ]))
    })
    .await;
    let gateway = server.behind(json!({ "backend": "a2a" })).await;
    let file = r"[../re\u{202e}port.csv (text/csv), 4 bytes]";
    let [sent, names] = gateway.printed(&["send", "hi"]).await;
    assert_eq!(sent, format!("Total: 12\n34\n{file}\n"));
    assert_eq!(names, "Output \"the sum\":\nOutput \"the sheet\":\n");
    let id = gateway.json(&["tasks", "list"]).await[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(gateway.run(&["tasks", "watch", &id]).await.unwrap(), sent);

    let save = ["tasks", "show", &id, "--save", "files"];
    let shown = gateway.run(&save).await.unwrap();
    assert!(
        shown.ends_with(&format!(
            "Output \"the sum\":\nTotal: 12\n34\n\nOutput \"the sheet\":\n{file}\n"
        )),
        "{shown}"
    );
    assert_eq!(
        std::fs::read(gateway.folder.path().join("files/1-.._re_port.csv")).unwrap(),
        b"a,b\n"
    );
    assert!(gateway.run(&save).await.unwrap_err().contains("exists"));
}

#[tokio::test]
async fn every_task_can_be_found_a_removed_peers_too() {
    let gateway = Gateway::with(json!({})).await;
    let (ann, bob) = (gateway.peer("ann"), gateway.peer("bob"));
    let running = bob.submit("hold", json!({ "contextId": "long" })).await;
    gateway.mock.run_is(0, "running").await;
    let mut sent = vec![running.clone()];
    for _ in 0..4 {
        sent.extend(
            join_all([ann.to("echo").send("hi", json!({})), bob.send("/new", json!({}))]).await,
        );
    }
    let mut usual = gateway.usual();
    usual["peers"].as_object_mut().unwrap().remove("bob");
    gateway.apply("default", usual).await;

    let ids = |tasks: &[Value]| {
        Vec::from_iter(tasks.iter().map(|it| it["id"].as_str().unwrap().to_owned()))
    };
    let mut paged = ids(&gateway.tasks_page_by_page("2").await);
    assert_eq!(paged, ids(items(&gateway.json(&["tasks", "list"]).await)));
    let mut sent = ids(&sent);
    [&mut paged, &mut sent].into_iter().for_each(|it| it.sort());
    assert_eq!(paged, sent);
    for filter in [&["--context", "long"][..], &["--peer", "bob", "--state", "working"]] {
        let found = gateway.json(&[&["tasks", "list"], filter].concat()).await;
        assert_eq!(ids(items(&found)), ids(std::slice::from_ref(&running)));
    }
    assert_eq!(items(&gateway.json(&["tasks", "list", "--agent", "echo"]).await).len(), 4);
    assert!(
        gateway
            .run(&["tasks", "list", "--before", "é"])
            .await
            .unwrap_err()
            .contains("an earlier page")
    );
}

#[tokio::test]
async fn lists_and_apply_say_what_would_otherwise_surprise() {
    let gateway = Gateway::with(json!({})).await;
    gateway.apply("other", json!({})).await;
    gateway.peer_of("other", "bob").to("lambda").submit("pay", json!({})).await;
    let note = eventually("the approval", async || {
        let [_, note] = gateway.printed(&["approvals", "list"]).await;
        Some(note).filter(|it| !it.is_empty())
    });
    assert_eq!(note.await, "1 waits in the tenant other; add --tenant other.\n");

    let mut config = merged(gateway.usual(), json!({ "enabled": false }));
    config["peers"]["new"] = json!({ "agents": ["echo"] });
    std::fs::write(gateway.folder.path().join("new.json5"), config.to_string()).unwrap();
    let plan = gateway.json(&["apply", "new.json5", "--dry-run"]).await;
    assert_eq!(plan["reach"], json!({ "new": ["echo", "openai"] }));
    let applied = gateway.run(&["apply", "new.json5"]).await.unwrap();
    assert!(
        applied.contains("+ peer new\nPeer new reaches echo, openai (the default agent).\n"),
        "{applied}"
    );

    gateway.json(&["peer", "revoke", "bob"]).await;
    let [peers, note] = gateway.printed(&["peer", "list"]).await;
    let revoked: Vec<_> = peers.lines().filter(|it| it.contains("(revoked)")).collect();
    assert!(
        matches!(revoked[..], [row] if row.starts_with("bob")) && note.contains("enabled: false"),
        "{peers}"
    );
    assert_eq!(gateway.run(&["tenant", "list"]).await.unwrap().matches("disabled").count(), 1);
}

#[tokio::test]
async fn doctor_says_that_an_agent_pauses_and_leaves_nothing_waiting() {
    let server = Playback::start(|request, _| {
        let state = if request.body["method"] == "CancelTask" {
            "TASK_STATE_CANCELED"
        } else {
            "TASK_STATE_AUTH_REQUIRED"
        };
        (
            200,
            json!({ "result": { "id": "t", "contextId": "c", "status": { "state": state } } })
                .to_string(),
        )
    })
    .await;
    let gateway = server.behind(json!({ "backend": "a2a" })).await;
    // The first is asked itself, and for the second the operator is.
    for peer in ["ann", "bob"] {
        let findings = gateway.run(&["doctor", "--as", peer]).await.unwrap();
        assert!(
            findings.contains("paused for an answer or an approval, so it was canceled"),
            "{findings}"
        );
        assert_eq!(gateway.json(&["tasks", "list", "--peer", peer]).await[0]["state"], "canceled");
    }
    assert_eq!(gateway.json(&["approvals", "list"]).await, json!([]));
}
