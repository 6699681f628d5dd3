//! How a peer that waits learns of its task, and what that costs, in virtual time.

use std::time::Duration;

use domain::{Entry, TaskKey};
use engine::operations::{Operation, Outcome, SendMode};
use futures_util::StreamExt;
use futures_util::future::join_all;
use protocol::{Json, State, StreamEvent};
use serde_json::json;
use tokio::time::sleep;

use crate::agents::{Script, Stage};
use crate::gateway::{Gateway, key_of, query};
use crate::peers::Peer;
use crate::setup::{PEERS, TENANTS};

const SECOND: Duration = Duration::from_secs(1);
/// The slowest that the simulation makes one call of a service.
const ROUND_TRIP: Duration = Duration::from_millis(12);

/// Its words come twenty times a second.
fn talking(name: &str, seconds: usize) -> Script {
    Script { words: 20 * seconds, ..Script::short(name.into(), 50) }
}

/// When each piece of the task's output was stored.
async fn output_times(gateway: &Gateway, task: &TaskKey) -> Vec<domain::Time> {
    let log = gateway.engine.load(task).await.unwrap().unwrap();
    log.entries.iter().filter(|it| it.chunk().is_some()).map(|it: &Entry| it.at).collect()
}

#[tokio::test(start_paused = true)]
async fn an_answer_comes_as_soon_after_a_long_run_as_after_a_short_one() {
    let gateway = Gateway::with(|config| config.reply_timeout_ms = 200_000).await;
    for seconds in [0, 1, 3, 10, 100] {
        let task = gateway.task(&format!("t{seconds}"), seconds * 1000, SendMode::Blocking).await;
        let stored = gateway.head(&key_of(&task)).status_at;
        assert_eq!((task.status.state, gateway.open_waits()), (State::Completed, 0));
        assert!(gateway.world.now() - stored <= 2 * ROUND_TRIP, "{seconds} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_costs_only_the_workers_looks_for_a_cancel() {
    let gateway = Gateway::with(|config| config.reply_timeout_ms = 200_000).await;
    let mut calls = Vec::new();
    for (name, millis) in [("warm", 1), ("short", 1), ("long", 10_000)] {
        let before = gateway.tally("service call");
        gateway.task(name, millis, SendMode::Blocking).await;
        sleep(SECOND / 10).await;
        calls.push(gateway.tally("service call") - before);
    }
    // Fifteen looks, and the wait's slot. A worker may be a cold one, which reads its config and key.
    assert!((calls[1] + 10..=calls[1] + 20).contains(&calls[2]), "{calls:?}");
}

#[tokio::test(start_paused = true)]
async fn a_send_whose_worker_is_throttled_leaves_after_two_seconds_and_its_task_goes_on() {
    let gateway = Gateway::with(|_| {}).await;
    gateway.world.state().conditions.lambda_slots = 0;
    let began = gateway.world.now();
    assert_eq!(gateway.task("a", 1, SendMode::Blocking).await.status.state, State::Working);
    let Ok(Outcome::Stream(updates)) = gateway.send("b", 1, SendMode::Streamed).await else {
        panic!("no stream")
    };
    let last = updates.collect::<Vec<_>>().await.pop().unwrap();
    assert!(last.err().unwrap().message.contains("resubscribe"));
    assert_eq!(((gateway.world.now() - began).as_secs(), gateway.open_waits()), (4, 0));

    gateway.world.state().conditions.lambda_slots = 10;
    sleep(5 * SECOND).await;
    assert_eq!(gateway.tasks_in(State::Completed), 2);
}

/// Sends, and then subscribes until the task has ended. A call that is throttled is made again.
async fn see_through(peer: Peer, number: usize, context: Option<&str>) {
    let parts = json!([{ "text": Json::of(&Script::short(number.to_string(), 1000)).as_str() }]);
    let message = json!({ "messageId": number.to_string(), "role": "ROLE_USER", "contextId": context, "parts": parts });
    let mut call =
        (["SendMessage", "SendStreamingMessage"][number % 2], json!({ "message": message }));
    loop {
        let replies = peer.call_within(900 * SECOND, "chat", call.0, &call.1, None).await;
        if replies
            .iter()
            .any(|it| it.1["error"]["code"] == -32004 || it.1.to_string().contains("COMPLETED"))
        {
            return;
        }
        if let Some(id) = replies.first().and_then(|it| it.1["result"]["task"]["id"].as_str()) {
            call = ("SubscribeToTask", json!({ "id": id }));
        }
        peer.world.pause(1000).await;
    }
}

#[tokio::test(start_paused = true)]
async fn thirty_waiting_sends_complete_in_ten_slots_with_no_sweep() {
    for (limit, context, seconds) in
        [(None, None, 30), (Some(1), None, 150), (None, Some("c"), 150)]
    {
        let gateway = Gateway::limited(limit, |config| config.reply_timeout_ms = 800_000).await;
        let (world, began) = (&gateway.world, gateway.world.now());
        world.state().conditions.lambda_slots = 10;
        let peer = Peer { world: world.clone(), tenant: TENANTS[0], name: PEERS[0] };
        join_all((0..30).map(|number| see_through(peer.clone(), number, context))).await;
        assert_eq!((gateway.tasks_in(State::Completed), gateway.runs().len()), (30, 30));
        let took = world.now() - began;
        assert!(took < seconds * SECOND, "{limit:?} {context:?}: {took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_worker_finishes_its_task_whether_its_reader_leaves_or_stalls() {
    let gateway = Gateway::with(|_| {}).await;
    let (a, b) = (talking("a", 5), talking("b", 5));
    let left = gateway.send_script(&a, SendMode::Streamed).await;
    let Ok(Outcome::Stream(stalled)) = gateway.send_script(&b, SendMode::Streamed).await else {
        panic!("no stream")
    };
    drop(left);
    sleep(7 * SECOND).await;
    assert_eq!((gateway.tasks_in(State::Completed), gateway.tally("worker invoked")), (2, 2));

    let pieces = stalled.filter_map(async |update| match update.unwrap().event {
        StreamEvent::ArtifactUpdate(update) => Some(update.artifact.parts),
        _ => None,
    });
    let text = domain::text::parts_as_text(&pieces.concat().await, domain::text::Detail::Data);
    assert_eq!(text.replace('\n', ""), b.answer(b.words));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_reaches_the_backend_within_a_second() {
    for (agent, millis) in
        ["chat", "runs"].into_iter().flat_map(|it| (1..40).map(move |n| (it, n * 130)))
    {
        let gateway = Gateway { agent, ..Gateway::with(|_| {}).await };
        let task = gateway.submit("a", 100_000).await;
        sleep(Duration::from_millis(millis)).await;
        let has_reached = async {
            sleep(SECOND).await;
            let is_hung_up = gateway.world.state().runs[0].stage == Stage::Stopped;
            is_hung_up || gateway.tally("stop sent") == 1
        };
        let cancel = gateway.perform(Operation::Cancel(query(&task)));
        assert!(tokio::join!(cancel, has_reached).1, "{agent} after {millis} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn unread_output_is_stored_every_ten_seconds_and_as_it_comes_once_a_token_reader_attaches() {
    let gateway = Gateway::with(|config| config.reply_timeout_ms = 1000).await;
    let Ok(Outcome::Later(reply)) =
        gateway.send_script(&talking("a", 30), SendMode::Blocking).await
    else {
        panic!("no wait")
    };
    let engine::operations::Reply::Sent(task) = reply.await else { panic!("no task") };
    sleep(24 * SECOND).await;
    let (key, created) = (key_of(&task), gateway.head(&key_of(&task)).created);
    let mut writes = output_times(&gateway, &key).await;
    writes.dedup();
    let [first, second] = writes[..] else { panic!("{writes:?}") };
    // The first word comes a moment after the task.
    assert!(first - created < 10 * SECOND + SECOND / 2 && second - first <= 10 * SECOND);

    let _stream = gateway.perform(Operation::Subscribe(query(&task))).await.ok().unwrap();
    let attached = gateway.world.now();
    sleep(3 * SECOND).await;
    let mut times = output_times(&gateway, &key).await;
    times.retain(|at| *at > attached);
    assert!(times[0] < attached + SECOND && times.len() > 8, "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn polls_are_counted_several_at_a_time_and_still_meet_their_limit() {
    let gateway = Gateway::with(|config| config.rate_limit_per_minute = 30).await;
    let task = gateway.task("a", 1, SendMode::Blocking).await;
    let instances: Vec<_> = (0..4).map(|_| gateway.instance()).collect();
    let mut admitted = 0;
    for poll in 0..700 {
        let before = gateway.tally("service call");
        admitted += u64::from(instances[poll % 4].poll(&task).await.is_ok());
        assert!(!(4..44).contains(&poll) || gateway.tally("service call") == before + 1);
    }
    assert_eq!(admitted, 600);
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_times_out_stands_though_another_send_writes_the_head_meanwhile() {
    let gateway = Gateway::with(|_| {}).await;
    gateway.world.state().next_write_hangs = true;
    gateway.submit("c/first", 1).await;
    sleep(SECOND).await;
    gateway.submit("c/second", 1).await;
    sleep(5 * SECOND).await;
    assert_eq!(gateway.tasks_in(State::Completed), 2);
}
