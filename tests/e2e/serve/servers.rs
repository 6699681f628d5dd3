//! Several servers on one database, and how one stops.

use std::process::Stdio;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::process::Command;

use super::Site;
use crate::support::*;

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_stop_hands_over_what_can_be_rejoined_and_finishes_the_rest() {
    let (site, context) = (Site::applied(json!({})).await, json!({ "contextId": "c" }));
    let (mut first, ann) = site.serve(&[]).await;
    let rejoinable = ann.to("hermes").submit("hold", json!({})).await;
    site.mock.run_is(0, "running").await;
    let mut tied = ann.stream("SendStreamingMessage", message("hold", context.clone())).await;
    tied.task().await;
    site.mock.run_is(1, "running").await;
    let queued = ann.submit("queued", context).await;
    let subscription = ann.stream("SubscribeToTask", id_of(&rejoinable)).await;

    let (second, elsewhere) = site.serve(&[]).await;
    first.process.terminate();
    eventually("the hand-over", async || (second.metric("jobs").await == 1).then_some(())).await;
    assert_eq!(first.admin("readyz").await, (503, "stopping\n".to_owned()));
    assert!(TcpStream::connect(&first.listen).await.is_err());
    let last = subscription.rest().await.pop().unwrap().1;
    assert!(last["error"]["message"].as_str().unwrap().contains("resubscribe"), "{last}");
    assert_eq!(first.process.exit(), None);

    (0..2).for_each(|_| site.mock.release());
    let events = tied.rest().await;
    assert_eq!(
        (pieces(&events), state(&events.last().unwrap().1["statusUpdate"])),
        (vec!["first second"], "COMPLETED")
    );
    assert!(eventually("the exit", async || first.process.exit()).await.success());
    assert_eq!(answer(&elsewhere.settled(&rejoinable).await), "first second");
    assert_eq!(answer(&elsewhere.settled(&queued).await), "queued");
    assert_eq!(site.mock.seen().runs.len(), 3);
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_second_signal_stops_at_once() {
    let site = Site::applied(json!({})).await;
    let (mut server, ann) = site.serve(&[]).await;
    ann.submit("hold", json!({})).await;
    site.mock.run_is(0, "running").await;
    server.process.terminate();
    server.process.line_with("stopping when").await;
    server.process.terminate();
    assert_eq!(eventually("the exit", async || server.process.exit()).await.code(), Some(1));
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_change_reaches_another_process_as_a_notice() {
    let site = Site::applied(json!({})).await;
    let (server, ann) = site.serve(&[]).await;
    let notices = postgres::Notices::start(crate::database::open(&site.url).await.into());
    let task = ann.submit("hold", json!({})).await;
    site.mock.run_is(0, "running").await;
    let id = task["id"].as_str().unwrap();
    let mut watch = engine::ports::Changes::watch(&notices.watchers, id.parse().unwrap());
    let steps = async {
        eventually("notices", async || notices.watchers.is_hearing().then_some(())).await;
        eventually("the metric", async || {
            (server.metric("notifications_up").await == 1).then_some(())
        })
        .await;
        site.run(&["tasks", "cancel", id]).await.unwrap();
        watch.news(Default::default()).await;
    };
    tokio::select! {
        () = notices.listen() => unreachable!(),
        heard = tokio::time::timeout(Duration::from_secs(150), steps) => heard.unwrap(),
    }
    assert_eq!(server.metric("tasks_finished_total").await, 1);
    assert_eq!(server.metric(r#"calls_total{endpoint="http",status="200"}"#).await, 1);
    for line in server.process.log().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).is_ok(), "{line}");
    }
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn three_servers_together_admit_exactly_the_limit() {
    let site = Site::applied(json!({ "rateLimitPerMinute": 30 })).await;
    let servers = join_all((0..3).map(|_| site.serve(&[]))).await;
    let statuses = join_all((0..90).map(|call| servers[call % 3].1.knock())).await;
    let count = |status| statuses.iter().filter(|it| **it == status).count();
    assert_eq!((count(200), count(429)), (30, 60));
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn commands_say_when_no_server_runs_and_when_the_last_one_goes() {
    let site = Site::applied(json!({ "stream": "tokens" })).await;
    assert!(site.run(&["send", "hi"]).await.unwrap_err().contains("no server is running"));
    let report = Command::from(site.command(&["doctor", "--json"])).output().await.unwrap();
    let findings: Vec<serde_json::Value> = serde_json::from_slice(&report.stdout).unwrap();
    assert!(findings.len() == 1 && findings[0].to_string().contains("no server is running"));

    let (server, _) = site.serve(&[]).await;
    let mut send = Command::from(site.command(&["send", "hold"]));
    send.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let steps = async {
        let mut send = send.spawn().unwrap();
        send.stdout.as_mut().unwrap().read_u8().await.unwrap();
        drop(server);
        stdout(send.wait_with_output().await.unwrap()).unwrap_err()
    };
    let error = tokio::time::timeout(Duration::from_secs(150), steps).await.unwrap();
    assert!(error.contains("lost contact with task "), "{error}");
}
