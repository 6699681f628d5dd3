//! `apply` and `tenant remove` beside each other, and beside tasks that are under way.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

const GONE: &str = "The agent was replaced or removed, or is no longer open to this peer.";

/// Applies without dropping the instances, so that they go on with what they have cached.
async fn apply_live(gateway: &Gateway, config: &Value) -> Result<String, String> {
    let file = format!("{}.json5", uuid::Uuid::new_v4());
    std::fs::write(gateway.folder.path().join(&file), config.to_string()).unwrap();
    gateway.run(&["apply", &file, "--yes", "--json"]).await
}

fn with_agent(agent: Value, peers: Value) -> Value {
    json!({ "agents": { "ops": agent, "echo": { "backend": "echo" } }, "peers": peers, "defaultAgent": "echo", "rateLimitPerMinute": 0 })
}

#[tokio::test]
async fn a_server_gets_nothing_from_a_peer_that_the_same_apply_takes_it_from() {
    let (gateway, private) = (Gateway::bare(&[]).await, Mock::start().await);
    let ops = |mock: &Mock| json!({ "backend": "openai", "url": format!("{}/openai", mock.url), "model": "m", "maxConcurrentRuns": 1 });
    let reaches = json!({ "agents": ["ops"] });
    let peers = json!({ "ann": reaches, "bob": reaches, "cat": reaches });
    gateway.apply("default", with_agent(ops(&gateway.mock), peers)).await;
    let [ann, bob, cat] = ["ann", "bob", "cat"].map(|name| gateway.peer(name).to("ops"));
    let running = ann.submit("hold", json!({})).await;
    let queued = [
        ann.submit("ann", json!({})).await,
        bob.submit("bob", json!({})).await,
        cat.submit("cat", json!({})).await,
    ];
    gateway.mock.run_is(0, "running").await;

    apply_live(&gateway, &with_agent(ops(&private), json!({ "ann": reaches, "bob": {} })))
        .await
        .unwrap();
    let send = || call("SendMessage", message("denied", json!({})));
    assert_eq!([bob.exchange(send()).await.0, cat.exchange(send()).await.0], [404, 401]);
    gateway.mock.release();
    assert_eq!(answer(&ann.settled(&running).await), "first second");
    assert_eq!(state(&ann.send("allowed", json!({})).await), "COMPLETED");
    gateway.until_nothing_is_owed().await;

    assert_eq!((gateway.mock.seen().runs.len(), private.seen().runs.len()), (1, 1));
    assert_eq!(private.last_run().text, "allowed");
    for task in &queued {
        let shown = gateway.shown(task).await;
        assert_eq!(items(&shown["events"]).last().unwrap()["text"], format!("failed: {GONE}"));
    }
    // Each of them is logged and counted.
    eventually("the metrics", async || (gateway.failed_tasks().await == 3).then_some(())).await;
    assert_eq!(gateway.process.log().matches(r#""state":"failed""#).count(), 3);
}

#[tokio::test]
async fn every_send_reaches_a_renamed_agent_during_the_apply_and_after_it() {
    let gateway = Gateway::bare(&[]).await;
    let named = |id: &str| json!({ "agents": { id: { "backend": "echo" } }, "peers": { "ann": {} }, "defaultAgent": id, "rateLimitPerMinute": 0 });
    gateway.apply("default", named("a")).await;
    let ann = gateway.peer("ann");
    let status = async || ann.exchange(call("SendMessage", message("hi", json!({})))).await.0;
    let renamed = named("b");
    let sends = async {
        for _ in 0..20 {
            assert_ne!(status().await, 404);
        }
    };
    tokio::join!(sends, apply_live(&gateway, &renamed)).1.unwrap();
    for _ in 0..3 {
        assert_eq!(answer(&ann.send("hi", json!({})).await), "hi");
    }
}

#[tokio::test]
async fn a_run_is_followed_and_stopped_where_it_began_and_with_its_key() {
    let other = Mock::start().await;
    let moved =
        json!({ "backend": "hermes", "url": format!("{}/hermes", other.url), "apiKey": "new-key" });
    for change in [
        Some(moved),
        Some(json!({ "apiKey": "new-key" })),
        Some(json!({ "backend": "lambda", "function": "agent" })),
        None,
    ] {
        // A worker lives 4 s, so each run passes to one that has seen only the new config.
        let gateway = Gateway::bare(&["--worker-timeout", "4"]).await;
        let hermes = json!({ "backend": "hermes", "url": format!("{}/hermes", gateway.mock.url), "apiKey": "old-key" });
        let before = with_agent(hermes.clone(), json!({ "ann": { "agents": ["ops"] } }));
        let applied = gateway.apply("default", before.clone()).await;
        let old_secret = items(&applied["changes"])
            .iter()
            .find_map(|it| it.as_str()?.strip_prefix("~ secret "))
            .unwrap();
        let ann = gateway.peer("ann");
        let [finishing, canceled, denied] = [
            ann.to("ops").submit("hold", json!({})).await,
            ann.to("ops").submit("approve", json!({})).await,
            ann.to("ops").submit("approve", json!({})).await,
        ];
        let approvals = async || items(&gateway.json(&["approvals", "list"]).await).len();
        eventually("the approvals", async || (approvals().await == 2).then_some(())).await;
        gateway.mock.seen().accepted_key = Some("old-key");

        let mut after = with_agent(json!({}), json!({ "ann": {} }));
        match &change {
            Some(agent) if agent["backend"].is_null() => {
                after["agents"]["ops"] = merged(hermes, agent.clone())
            }
            Some(agent) => after["agents"]["ops"] = agent.clone(),
            None => drop(after["agents"].as_object_mut().unwrap().remove("ops")),
        }
        apply_live(&gateway, &after).await.unwrap();
        gateway.order("recycle", json!({})).await;
        let hand_overs = || gateway.process.log().matches("handing the task").count();
        let so_far = hand_overs();
        eventually("new workers", async || (hand_overs() >= so_far + 3).then_some(())).await;

        ann.result("CancelTask", id_of(&canceled)).await;
        assert_eq!(state(&ann.settled(&canceled).await), "CANCELED", "{change:?}");
        gateway.decide("deny").await;
        assert_eq!(answer(&ann.settled(&denied).await), "deny", "{change:?}");
        gateway.mock.release();
        assert_eq!(answer(&ann.settled(&finishing).await), "first second", "{change:?}");
        assert!(other.seen().runs.is_empty() && gateway.mock.seen().runs.len() == 3);

        // Only now can the old key go.
        gateway.until_nothing_is_owed().await;
        assert!(gateway.has_secret(old_secret).await);
        let applied: Value =
            serde_json::from_str(&apply_live(&gateway, &after).await.unwrap()).unwrap();
        let [line] = items(&applied["changes"]) else { panic!("{applied}") };
        let deleted = line.as_str().unwrap().strip_prefix("- secret ").unwrap();
        assert!(deleted.starts_with(old_secret) && !gateway.has_secret(deleted).await);
    }
}

#[tokio::test]
async fn a_run_is_stopped_with_the_new_key_if_its_server_takes_only_that() {
    let gateway = Gateway::bare(&[]).await;
    let config = |key| {
        let hermes = json!({ "backend": "hermes", "url": format!("{}/hermes", gateway.mock.url), "apiKey": key });
        with_agent(hermes, json!({ "ann": { "agents": ["ops"] } }))
    };
    gateway.apply("default", config("old-key")).await;
    let ann = gateway.peer("ann").to("ops");
    let task = ann.submit("approve", json!({})).await;
    gateway.approval().await;
    apply_live(&gateway, &config("new-key")).await.unwrap();
    gateway.mock.seen().accepted_key = Some("new-key");
    ann.result("CancelTask", id_of(&task)).await;
    assert_eq!(state(&ann.settled(&task).await), "CANCELED");
}

#[tokio::test]
async fn a_question_of_an_agent_that_has_moved_takes_no_answer() {
    let gateway = Gateway::bare(&[]).await;
    let config = |agent| with_agent(agent, json!({ "ann": { "agents": ["ops"] } }));
    gateway.apply("default", config(json!({ "backend": "lambda", "function": "agent" }))).await;
    let ann = gateway.peer("ann").to("ops");
    let task = ann.send("ask", json!({})).await;
    gateway.apply("default", config(json!({ "backend": "echo" }))).await;
    assert_eq!(
        ann.refusal("SendMessage", message("yes", json!({ "taskId": task["id"] }))).await,
        -32004
    );
    assert_eq!(state(&ann.result("CancelTask", id_of(&task)).await), "CANCELED");
}

#[tokio::test]
async fn a_peer_cannot_approve_or_answer_once_the_apply_that_forbids_it_has_returned() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let paused = ann.to("hermes").send("approve", json!({})).await;
    let asking = ann.to("lambda").send("ask", json!({})).await;
    let mut config = gateway.usual();
    config["peers"]["ann"] = json!({ "agents": ["hermes"] });
    apply_live(&gateway, &config).await.unwrap();

    let id = &paused["status"]["message"]["parts"][1]["data"]["approvalId"];
    let parts = json!([{ "data": { "approvalId": id, "decision": "approve" } }]);
    let approval = message("", json!({ "taskId": paused["id"], "parts": parts }));
    assert_eq!(ann.refusal("SendMessage", approval).await, -32004);
    let reply = message("yes", json!({ "taskId": asking["id"] }));
    assert_eq!(ann.exchange(call("SendMessage", reply)).await.0, 404);
    for task in [paused, asking] {
        assert_eq!(state(&ann.get(&task).await), "INPUT_REQUIRED");
    }
}

#[tokio::test]
async fn the_key_for_another_path_of_a_server_never_replaces_the_secret_of_the_first() {
    let gateway = Gateway::bare(&[]).await;
    let mut secrets = Vec::new();
    for path in ["team-a", "team-a/?api-version=2", "team-b"] {
        let agent = json!({ "backend": "a2a", "url": format!("http://127.0.0.1:9/{path}"), "apiKey": path });
        let applied = gateway.apply("default", with_agent(agent, json!({}))).await;
        let mut changes = items(&applied["changes"]).iter().filter_map(Value::as_str);
        secrets.push(changes.find(|it| it.starts_with("~ secret")).unwrap().to_owned());
    }
    assert!(secrets[0] == secrets[1] && secrets[1] != secrets[2], "{secrets:?}");
}

#[tokio::test]
async fn no_run_is_left_of_a_tenant_that_is_removed_while_its_peer_sends() {
    let gateway = Gateway::bare(&[]).await;
    gateway.apply("acme", json!({})).await;
    let ann = gateway.peer_of("acme", "ann");
    let sender = async || {
        for _ in 0..100 {
            let params = merged(
                message("hold", json!({})),
                json!({ "configuration": { "returnImmediately": true } }),
            );
            if ann.exchange(call("SendMessage", params)).await.0 == 401 {
                return;
            }
        }
    };
    let remove = async {
        gateway.mock.run_is(1, "running").await;
        gateway.json(&["tenant", "remove", "acme", "--yes"]).await;
        gateway.mock.seen().runs.len()
    };
    let (_, runs) = tokio::join!(join_all([sender(), sender()]), remove);
    assert!(gateway.stored("task/").await.iter().all(|item| item.get("dueAt").is_none()));
    for run in 0..runs {
        gateway.mock.run_is(run, "stopped").await;
    }
    assert_eq!(gateway.mock.seen().runs.len(), runs);
    assert_eq!(ann.exchange(call("SendMessage", message("hi", json!({})))).await.0, 401);
}

#[tokio::test]
async fn of_applies_at_once_each_waits_or_is_refused_and_no_token_that_is_printed_is_dead() {
    let gateway = Gateway::bare(&[]).await;
    let config = |index: usize| {
        let url = format!("http://127.0.0.{}:9", index + 1);
        with_agent(
            json!({ "backend": "openai", "url": url, "model": "m", "apiKey": "key" }),
            json!({ "ann": {} }),
        )
    };
    let configs: Vec<_> = (0..4).map(config).collect();
    let outcomes = join_all(configs.iter().map(|config| apply_live(&gateway, config))).await;
    assert!(
        outcomes
            .iter()
            .filter_map(|it| it.as_ref().err())
            .all(|it| it.contains("another command changed default"))
    );
    let printed = outcomes
        .iter()
        .flatten()
        .map(|it| serde_json::from_str::<Value>(it).unwrap()["tokens"]["ann"].clone());
    let tokens: Vec<_> = printed.filter(|token| !token.is_null()).collect();
    assert_eq!(tokens, [gateway.json(&["peer", "token", "ann"]).await["token"].clone()]);

    let stored: Value =
        serde_json::from_str(gateway.stored("config").await[0]["body"]["S"].as_str().unwrap())
            .unwrap();
    let key = stored["agents"]["ops"]["key"].as_str().unwrap();
    assert!(gateway.has_secret(&format!("default/keys/{key}")).await);
}

#[tokio::test]
async fn removing_a_peer_or_an_agent_needs_yes_without_a_terminal() {
    let gateway = Gateway::bare(&[]).await;
    let (echo, file) = (json!({ "backend": "echo" }), gateway.folder.path().join("next.json5"));
    gateway.apply("default", with_agent(echo.clone(), json!({ "ann": {}, "bob": {} }))).await;
    let without_agent = json!({ "agents": { "echo": echo }, "peers": { "ann": {}, "bob": {} } });
    for (config, removed) in
        [(with_agent(echo.clone(), json!({ "ann": {} })), "peer bob"), (without_agent, "agent ops")]
    {
        std::fs::write(&file, config.to_string()).unwrap();
        let error = gateway.run(&["apply", "next.json5"]).await.unwrap_err();
        assert!(error.contains(&format!("{removed}; add --yes")), "{error}");
        assert!(
            gateway
                .run(&["apply", "next.json5", "--dry-run"])
                .await
                .unwrap()
                .contains(&format!("- {removed}"))
        );
    }
    assert_eq!(gateway.peer("bob").knock().await, 200);
}

#[tokio::test]
async fn a_file_that_names_its_tenant_is_applied_to_no_other() {
    let gateway = Gateway::bare(&[]).await;
    let config = json!({ "tenant": "acme", "agents": { "echo": { "backend": "echo" } } });
    std::fs::write(gateway.folder.path().join("acme.json5"), config.to_string()).unwrap();
    let error = gateway.run(&["--tenant", "default", "apply", "acme.json5"]).await.unwrap_err();
    assert!(error.contains("the file is for the tenant acme, not default"), "{error}");
    assert!(
        gateway.json(&["apply", "acme.json5"]).await["url"].as_str().unwrap().ends_with("/t/acme/")
    );
    assert_eq!(
        Vec::from_iter(
            items(&gateway.json(&["tenant", "list"]).await).iter().map(|it| &it["tenant"])
        ),
        ["acme"]
    );
}

#[tokio::test]
async fn nothing_is_written_to_a_stack_whose_worker_reads_only_an_earlier_format() {
    let old_worker = Playback::start(|_, _| (200, r#"{"problem":null}"#.to_owned())).await;
    let worker = format!("test-worker={} {}", env!("CARGO_BIN_EXE_relay-function"), old_worker.url);
    let gateway = Gateway::bare(&["--function", &worker]).await;
    let error = apply_live(&gateway, &gateway.usual()).await.unwrap_err();
    assert!(
        error.contains("reads only format 1") && error.contains("deploy this version first"),
        "{error}"
    );
    assert_eq!(
        (gateway.stored("").await, gateway.json(&["tenant", "list"]).await),
        (vec![], json!([]))
    );
}

#[tokio::test]
async fn check_warns_of_a_setting_that_another_cuts_short() {
    let folder = tempfile::TempDir::new().unwrap();
    let config = json!({ "dedupeWindowMs": 90_000_000, "agents": { "a": { "backend": "echo", "approvalTimeoutMs": 90_000_000 } } });
    let warnings = |config: &Value| {
        std::fs::write(folder.path().join("c.json5"), config.to_string()).unwrap();
        let output = cli(folder.path()).args(["check", "c.json5"]).output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    let said = warnings(&config);
    assert!(
        said.contains("dedupeWindowMs") && said.contains("agents.a.approvalTimeoutMs"),
        "{said}"
    );
    assert_eq!(warnings(&merged(config, json!({ "retentionHours": 25, "maxTaskHours": 25 }))), "");
}

#[tokio::test]
async fn no_command_prints_a_key_in_a_url() {
    let gateway = Gateway::bare(&[]).await;
    let url = format!("http://127.0.0.1:9/a2a?key={SECRET}&api-version=1");
    gateway
        .apply(
            "default",
            with_agent(json!({ "backend": "a2a", "url": url }), json!({ "ann": { "url": url } })),
        )
        .await;
    let mut printed = vec![
        stdout(
            cli(gateway.folder.path()).args(["check", "gateway.json5", "--json"]).output().unwrap(),
        )
        .unwrap(),
    ];
    for command in [&["peer", "list"][..], &["peer", "list", "--json"], &["send", "a2a:ann", "hi"]]
    {
        printed.push(gateway.run(command).await.unwrap_or_else(|error| error));
    }
    let console =
        Process::spawn(&mut gateway.command(&["console"]), gateway.folder.path().join("console"));
    let address = console.line_with("/#").await;
    let (origin, secret) = address.split_once("/#").unwrap();
    printed.push(
        gateway
            .http
            .get(format!("{origin}/api/overview"))
            .bearer_auth(secret)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap(),
    );
    for text in printed {
        assert!(text.contains("key=[hidden]&api-version=1") && !text.contains(SECRET), "{text}");
    }
    let doctor =
        tokio::process::Command::from(gateway.command(&["doctor"])).output().await.unwrap();
    assert!(!format!("{doctor:?}").contains(SECRET));
}
