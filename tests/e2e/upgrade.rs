//! A deploy over a stack that runs the release of format 1. `make upgrade` builds that release.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::*;

const FUNCTIONS: [&str; 5] = ["agent-card", "ingress", "worker", "sweeper", "rotate-token"];

/// New instances run the binaries in `from`. Those that are busy go on, as on Lambda.
fn deploy(from: &Path, to: &Path) {
    for function in FUNCTIONS {
        symlink(from.join(function), to.join("next")).unwrap();
        std::fs::rename(to.join("next"), to.join(function)).unwrap();
    }
}

#[tokio::test]
#[ignore = "needs the old binaries; run `make upgrade`"]
async fn tasks_in_every_phase_are_finished_by_the_new_binaries() {
    let old = PathBuf::from(std::env::var_os("OLD_BINARIES").unwrap());
    let new = Path::new(env!("CARGO_BIN_EXE_test-host")).parent().unwrap();
    // The old workers either go on through the deploy, or die with it.
    for applies in [false, true] {
        tokio::join!(upgrade(&old, new, false, applies), upgrade(&old, new, true, applies));
    }
}

async fn upgrade(old: &Path, new: &Path, kills_old_workers: bool, applies: bool) {
    let deployed = tempfile::TempDir::new().unwrap();
    deploy(old, deployed.path());
    let gateway =
        Gateway::bare(&["--bin-dir", deployed.path().to_str().unwrap(), "--sweep-every", "5"])
            .await;
    let mut config = gateway.usual();
    config["agents"]["hermes"]["maxConcurrentRuns"] = json!(2);
    std::fs::write(gateway.folder.path().join("old.json5"), config.to_string()).unwrap();
    let old_cli = async |arguments: &[&str]| {
        let command = gateway.command(arguments);
        let mut old = tokio::process::Command::new(old.join("a2a-gateway"));
        old.args(command.get_args())
            .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        stdout(old.current_dir(gateway.folder.path()).output().await.unwrap())
    };
    let applied: Value =
        serde_json::from_str(&old_cli(&["apply", "old.json5", "--json"]).await.unwrap()).unwrap();
    let ann = gateway.peer("ann").with_token(applied["tokens"]["ann"].as_str().unwrap());
    let (hermes, context) = (ann.to("hermes"), |id: &str| json!({ "contextId": id }));

    let remembered = ann.send("remember me", context("chat")).await;
    let large = ann.send("lump 1000000", json!({})).await;
    let asking = ann.to("lambda").send("ask", json!({})).await;
    let approving = hermes.send("approve", json!({})).await;
    let hook = json!({ "configuration": { "returnImmediately": true, "taskPushNotificationConfig": { "url": format!("{}/hook/ok", gateway.mock.url) } } });
    let running =
        hermes.result("SendMessage", merged(message("hold", context("c")), hook)).await["task"]
            .take();
    let calling = ann.submit("hold", context("d")).await;
    let mut queued = vec![
        hermes.submit("1 in context", context("c")).await,
        ann.submit("after the call", context("d")).await,
    ];
    for text in ["1 at agent", "2 at agent"] {
        queued.push(hermes.submit(text, json!({})).await);
        let has_joined = |line: &Value| {
            line.to_string().contains(queued.last().unwrap()["id"].as_str().unwrap())
        };
        eventually(text, async || {
            gateway.stored("agent/").await.iter().any(has_joined).then_some(())
        })
        .await;
    }
    let holding = || gateway.mock.seen().runs.iter().filter(|run| run.text == "hold").count();
    eventually("the runs", async || (holding() == 2).then_some(())).await;
    assert!(
        gateway.run(&["apply", "old.json5"]).await.unwrap_err().contains("reads only format 1")
    );
    assert!(gateway.stored("").await.iter().all(|item| item["v"]["N"] == "1"));

    deploy(new, deployed.path());
    gateway.order("recycle", json!({})).await;
    for instance in gateway.record("instances").await.iter().filter(|_| kills_old_workers) {
        _ = kill_process(
            Pid::from_raw(instance["pid"].as_i64().unwrap() as i32).unwrap(),
            Signal::KILL,
        );
    }
    if applies {
        // The same file renames some secrets, under the runs that use them.
        let applied = gateway.json(&["apply", "old.json5"]).await;
        let is_renaming = |line: &Value| {
            [" secret ", ": headers", ": key", ": outboundKey"]
                .iter()
                .any(|it| line.to_string().contains(it))
        };
        assert!(items(&applied["changes"]).iter().all(is_renaming), "{applied}");
    }
    // Neither of these may store the head of a task whose worker could not read it then.
    ann.asking_for_tokens().get(&calling).await;
    ann.asking_for_tokens().stream("SubscribeToTask", id_of(&calling)).await.task().await;
    queued.extend([
        hermes.submit("2 in context", context("c")).await,
        hermes.submit("3 at agent", json!({})).await,
    ]);
    assert_eq!(Vec::from_iter(queued.iter().map(state)), ["SUBMITTED"; 6]);
    assert_eq!(
        (ann.get(&remembered).await, answer(&ann.get(&large).await).len()),
        (remembered, 1_000_000)
    );
    ann.send("and now", context("chat")).await;
    assert!(gateway.mock.last_run().request.to_string().contains("remember me"));
    assert_eq!(
        state(&ann.to("lambda").send("yes", json!({ "taskId": asking["id"] })).await),
        "COMPLETED"
    );

    // An old worker that is idle is gone, as after a real deploy.
    let retire = async {
        loop {
            gateway.order("recycle", json!({})).await;
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    let finish = async {
        gateway.mock.release();
        gateway.mock.release();
        // With the approval holding one of two slots, the queue's order is that of the runs.
        ann.settled(&queued[5]).await;
        gateway.decide("approve").await;
        gateway.until_nothing_is_owed().await;
    };
    tokio::select! { () = retire => {}, () = finish => {} }
    for task in queued.iter().chain([&approving, &running]) {
        assert_eq!(state(&ann.get(task).await), "COMPLETED", "{task}");
    }
    assert_eq!(
        state(&ann.get(&calling).await),
        if kills_old_workers { "FAILED" } else { "COMPLETED" }
    );
    let started = |suffix| {
        let texts = Vec::from_iter(gateway.mock.seen().runs.iter().map(|run| run.text.clone()));
        String::from_iter(texts.iter().filter_map(|text| text.strip_suffix(suffix)))
    };
    assert_eq!([started(" in context"), started(" at agent")], ["12", "123"]);
    let last_call = gateway.mock.seen().hooks.pop().unwrap().2;
    assert_eq!(state(&last_call["statusUpdate"]), "COMPLETED");

    // A new ingress may wake a worker that is still old, which must leave the task alone.
    symlink(old.join("worker"), deployed.path().join("next")).unwrap();
    std::fs::rename(deployed.path().join("next"), deployed.path().join("worker")).unwrap();
    gateway.order("recycle", json!({})).await;
    gateway.record("invocations").await;
    let early = ann.submit("early", context("e")).await;
    let has_run = |all: Vec<Value>| all.iter().any(|it| it["function"] == "test-worker");
    eventually("the old worker", async || {
        has_run(gateway.record("invocations").await).then_some(())
    })
    .await;
    deploy(new, deployed.path());
    gateway.order("recycle", json!({})).await;
    assert_eq!(state(&ann.send("next", context("e")).await), "COMPLETED");
    assert_eq!(answer(&ann.get(&early).await), "early");

    // A rollback misreads nothing: it refuses what the new binaries wrote.
    deploy(old, deployed.path());
    gateway.order("recycle", json!({})).await;
    assert_eq!(ann.exchange(call("GetTask", id_of(&queued[5]))).await.0, 503);
    if !applies {
        assert_eq!(state(&ann.send("in a new context", json!({})).await), "COMPLETED");
    }
    deploy(new, deployed.path());
    gateway.order("recycle", json!({})).await;
    gateway.apply("default", json!({})).await;
    deploy(old, deployed.path());
    gateway.order("recycle", json!({})).await;
    assert_eq!(ann.knock().await, 503);
    assert!(old_cli(&["apply", "old.json5"]).await.unwrap_err().contains("it has format 3"));
}
