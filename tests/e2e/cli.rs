//! `dev` and the operator's commands.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

#[tokio::test]
async fn dev_serves_what_it_prints_and_keeps_its_data() {
    let folder = TempDir::new().unwrap();
    let run = |arguments: &[&str]| stdout(cli(folder.path()).args(arguments).output().unwrap());
    let start = || {
        Process::spawn(cli(folder.path()).args(["dev", "--port", "0"]), folder.path().join("log"))
    };
    assert!(run(&["tasks", "list"]).unwrap_err().contains("no `a2a-gateway dev` is running"));

    let dev = start();
    let curl = dev.line_with("curl ").await;
    let words: Vec<_> = curl.split('\'').collect();
    let (name, bearer) = words[1].split_once(": ").unwrap();
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let request =
        http.post(curl.split(' ').nth(1).unwrap()).header(name, bearer).body(words[5].to_owned());
    let task =
        request.send().await.unwrap().json::<Value>().await.unwrap()["result"]["task"].take();
    assert_eq!((state(&task), &*answer(&task)), ("COMPLETED", "Hello"));
    assert!(run(&["dev", "--port", "0"]).unwrap_err().contains("another `dev`"));

    for megabytes in [5, 9] {
        let request = http.post(curl.split(' ').nth(1).unwrap()).header(name, bearer);
        let response = request.body(vec![b' '; megabytes << 20]).send().await.unwrap();
        assert_eq!(response.status(), 413);
        assert_eq!(response.json::<Value>().await.unwrap()["error"]["code"], -32000);
    }

    let data = folder.path().join(".a2a-gateway");
    for file in std::fs::read_dir(&data).unwrap().map(Result::unwrap) {
        let about = file.metadata().unwrap();
        assert!(about.len() == 0 || about.permissions().mode() & 0o777 == 0o600, "{file:?}");
    }
    let access: Value =
        serde_json::from_slice(&std::fs::read(data.join("access.json")).unwrap()).unwrap();
    let unsigned = http
        .post(access["endpoint"].as_str().unwrap())
        .header("x-amz-target", "DynamoDB_20120810.Scan");
    assert_eq!(unsigned.send().await.unwrap().status(), 403);

    drop(dev);
    let dev = start();
    assert!(dev.line_with("curl ").await.contains(bearer));
    assert!(
        run(&["tasks", "show", task["id"].as_str().unwrap()])
            .unwrap()
            .ends_with("Output:\nHello\n")
    );
    assert_eq!(run(&["send", "a\u{1b}]0;title\u{7}b"]).unwrap(), "a\\u{1b}]0;title\\u{7}b\n");
    assert_eq!(run(&["doctor"]).unwrap().lines().filter(|line| line.starts_with("ok")).count(), 5);
}

#[tokio::test]
async fn tasks_are_listed_watched_and_canceled() {
    let gateway = Gateway::with(json!({})).await;
    let done = gateway.peer("bob").send("words 2", json!({})).await;
    let held = gateway.peer("ann").submit("hold", json!({})).await;
    gateway.mock.run_is(1, "running").await;
    let [done, held] = [&done, &held].map(|task| task["id"].as_str().unwrap());
    let ids = async |filter: &[&str]| -> Value {
        items(&gateway.json(&[&["tasks", "list"], filter].concat()).await)
            .iter()
            .map(|it| it["id"].clone())
            .collect()
    };
    assert_eq!(ids(&[]).await, json!([held, done]));
    assert_eq!(
        (ids(&["--peer", "bob"]).await, ids(&["--state", "working"]).await),
        (json!([done]), json!([held]))
    );

    assert_eq!(gateway.run(&["tasks", "watch", done]).await.unwrap(), "w0 w1 \n");
    let (watch, cancel) = (["tasks", "watch", held], ["tasks", "cancel", held]);
    let (watched, canceled) = tokio::join!(gateway.run(&watch), gateway.json(&cancel));
    assert!(
        watched.unwrap_err().ends_with("the task is canceled\n") && canceled["state"] == "canceled"
    );
    assert!(
        gateway
            .run(&["--tenant", "typo", "tasks", "list"])
            .await
            .unwrap_err()
            .contains("does not exist")
    );
}

#[tokio::test]
async fn send_reaches_a_peer_with_its_outbound_token_and_doctor_names_what_is_wrong() {
    let gateway = Gateway::with(json!({})).await;
    assert_eq!(gateway.run(&["send", "a2a:far", "words 2"]).await.unwrap(), "w0 w1 \n");
    assert_eq!(gateway.mock.last_run().headers["authorization"], format!("Bearer {SECRET}"));
    assert!(
        gateway.run(&["send", "/new"]).await.unwrap_err().contains("rejected: A2A peers cannot")
    );

    let output = tokio::process::Command::from(gateway.command(&["doctor", "--json"]))
        .output()
        .await
        .unwrap();
    let findings: Value = serde_json::from_slice(&output.stdout).unwrap();
    let detail = |check: &str| {
        items(&findings)
            .iter()
            .find(|it| it["check"] == check)
            .map(|it| json!([it["ok"], it["detail"]]))
            .unwrap()
    };
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(detail("agent lambda"), json!([true, "the worker reaches it"]));
    assert_eq!(detail("agent hermes"), json!([false, "check the URL (HTTP 404)"]));
    assert_eq!(detail("task")[0], true);
}

#[tokio::test]
async fn send_hides_a_token_that_an_error_quotes() {
    let server = Playback::start(|request, _| {
        let error = json!({ "error": { "message": format!("not {SECRET} or query-key") } });
        (request.path[1..4].parse().unwrap(), error.to_string())
    })
    .await;
    let folder = TempDir::new().unwrap();
    for status in [401, 429, 500] {
        let url = format!("{}/{status}?key=query-key", server.url);
        let mut send = tokio::process::Command::from(cli(folder.path()));
        send.args(["send", "--url", &url, "hi"]).env("A2A_TOKEN", SECRET);
        let said = stdout(send.output().await.unwrap()).unwrap_err();
        assert!(said.contains("not [hidden] or [hidden]"), "{said}");
    }
}

#[tokio::test]
async fn the_operator_reads_why_an_agent_failed() {
    let server = Playback::start(|_, _| (401, json!({ "error": { "code": "bad_key", "message": format!("{WORDS}\u{1b}[2J {SECRET}") } }).to_string())).await;
    let gateway = server.behind(json!({ "backend": "openai", "model": "m" })).await;
    let said = format!(r"HTTP 401: bad_key: {WORDS}\u{{1b}}[2J [hidden]");
    let task = gateway.peer("ann").send("hi", json!({})).await;
    assert!(
        gateway
            .run(&["tasks", "show", task["id"].as_str().unwrap()])
            .await
            .unwrap()
            .contains(&said)
    );
    assert!(gateway.run(&["send", "hi"]).await.unwrap_err().contains(&said));
    let report =
        tokio::process::Command::from(gateway.command(&["doctor"])).output().await.unwrap();
    let report = String::from_utf8(report.stdout).unwrap();
    assert_eq!(report.matches(&said).count(), 2, "{report}");
    assert!(gateway.process.log().contains(r#""status":401,"code":"bad_key""#));
}

#[tokio::test]
async fn removing_a_tenant_stops_its_runs_and_starts_no_other() {
    let gateway = Gateway::with(json!({})).await;
    let (ann, context) = (gateway.peer("ann").to("hermes"), json!({ "contextId": "c" }));
    ann.submit("hold", context.clone()).await;
    ann.submit("queued", context).await;
    gateway.mock.run_is(0, "running").await;
    gateway.json(&["tenant", "remove", "default", "--yes"]).await;
    assert_eq!(
        (gateway.mock.last_run().status, gateway.mock.last_run().text),
        ("stopped", "hold".to_owned())
    );
}

#[tokio::test]
async fn dev_and_its_commands_send_nothing_for_this_machine_to_a_proxy() {
    let (folder, mock) = (tempfile::TempDir::new().unwrap(), Mock::start().await);
    let proxy = Playback::start(|_, _| (502, String::new())).await;
    let agent = json!({ "backend": "hermes", "url": format!("{}/hermes", mock.url) });
    let config = json!({ "agents": { "a": agent }, "peers": { "ann": {} } });
    std::fs::write(folder.path().join("c.json5"), config.to_string()).unwrap();
    let command = |arguments: &[&str]| {
        let mut command = cli(folder.path());
        command.envs(["HTTP_PROXY", "ALL_PROXY"].map(|name| (name, &proxy.url))).args(arguments);
        command
    };
    let dev = Process::spawn(
        &mut command(&["dev", "--port", "0", "--config", "c.json5"]),
        folder.path().join("log"),
    );
    dev.line_with("curl ").await;
    let run =
        async |arguments| tokio::process::Command::from(command(arguments)).output().await.unwrap();
    assert_eq!(stdout(run(&["send", "hi"]).await).unwrap(), "hi\n");
    assert!(String::from_utf8(run(&["doctor"]).await.stdout).unwrap().contains("ok    token"));
    assert!(proxy.requests().is_empty());
}

#[tokio::test]
async fn dev_comes_back_with_the_tenant_that_its_file_named() {
    let folder = tempfile::TempDir::new().unwrap();
    let config = json!({ "tenant": "acme", "agents": { "a": { "backend": "echo" } }, "peers": { "ann": {} } });
    std::fs::write(folder.path().join("c.json5"), config.to_string()).unwrap();
    for options in [&["--config", "c.json5"][..], &[]] {
        let dev = Process::spawn(
            cli(folder.path()).args(["dev", "--port", "0"]).args(options),
            folder.path().join("log"),
        );
        assert!(
            dev.line_with("curl ").await.contains("/t/acme/")
                && dev.log().contains("--tenant acme")
        );
    }
}
