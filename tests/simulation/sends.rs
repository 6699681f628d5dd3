//! Sending and waiting, in virtual time.

use std::time::Duration;

use engine::operations::{Operation, Outcome, SendMode};
use engine::ports::table::Item;
use futures_util::StreamExt;
use futures_util::future::join_all;
use protocol::{ErrorKind, Json, State};
use tokio::time::sleep;

use crate::agents::Script;
use crate::gateway::{Gateway, query};
use crate::setup::TENANTS;

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test(start_paused = true)]
async fn a_stream_counts_itself_takes_its_slot_and_reads_all_at_once() {
    let gateway = Gateway::with(|_| {}).await;
    let _stream = gateway.send("a", 1, SendMode::Streamed).await.ok().unwrap();
    // The rate window, the slot, the context's queue, the peer and its count.
    assert_eq!(gateway.world.state().most_in_transit, 5);
}

#[tokio::test(start_paused = true)]
async fn a_stream_without_a_slot_stores_nothing_and_one_that_ends_frees_its_own() {
    let gateway = Gateway::with(|config| config.max_open_waits = 1).await;
    let Ok(Outcome::Stream(first)) = gateway.send("a", 1000, SendMode::Streamed).await else {
        panic!("no stream")
    };
    assert_eq!(
        gateway.refusal("b", SendMode::Streamed).await,
        "The peer has too many open streams"
    );
    assert_eq!((gateway.stored_tasks(), gateway.open_waits()), (1, 1));
    assert!(first.collect::<Vec<_>>().await.pop().unwrap().unwrap().last);
    assert_eq!(gateway.open_waits(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_send_past_the_rate_limit_keeps_no_slot_and_the_next_makes_no_call() {
    let gateway = Gateway::with(|config| config.rate_limit_per_minute = 1).await;
    gateway.task("a", 1, SendMode::Blocking).await;
    // Another instance, which learns of the limit only from its write.
    let gateway = gateway.instance();
    assert_eq!(gateway.refusal("b", SendMode::Streamed).await, "Peer is rate limited");
    assert_eq!((gateway.stored_tasks(), gateway.open_waits()), (1, 0));

    let calls = || gateway.world.state().tally["service call"];
    let before = calls();
    assert_eq!(gateway.refusal("c", SendMode::Streamed).await, "Peer is rate limited");
    assert_eq!(calls(), before);
}

#[tokio::test(start_paused = true)]
async fn a_blocking_send_returns_at_the_end_or_else_at_the_reply_timeout() {
    let gateway = Gateway::with(|config| config.reply_timeout_ms = 8000).await;
    for (run_ms, state, seconds) in [(3000, State::Completed, 3), (20_000, State::Working, 8)] {
        let began = gateway.world.now();
        let task = gateway.task(&format!("t{run_ms}"), run_ms, SendMode::Blocking).await;
        let took = (gateway.world.now() - began).as_secs();
        assert_eq!((task.status.state, took, gateway.open_waits()), (state, seconds, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn copies_of_a_message_that_race_become_one_task() {
    let gateway = Gateway::with(|_| {}).await;
    let copy = || gateway.task("a", 1, SendMode::Immediate);
    let (first, second, third) = tokio::join!(copy(), copy(), copy());
    assert_eq!((&first.id, &first.id, gateway.stored_tasks()), (&second.id, &third.id, 1));
}

#[tokio::test(start_paused = true)]
async fn an_open_stream_ends_within_30_s_of_its_tokens_revocation() {
    let gateway = Gateway::with(|_| {}).await;
    let Ok(Outcome::Stream(updates)) = gateway.send("a", 100_000, SendMode::Streamed).await else {
        panic!("no stream")
    };
    gateway.world.state().secrets.clear();
    let began = gateway.world.now();
    let last = updates.collect::<Vec<_>>().await.pop().unwrap();
    assert_eq!(last.err().map(|error| error.kind), Some(ErrorKind::Unauthenticated));
    assert!(gateway.world.now() - began < Duration::from_secs(30));
}

#[tokio::test(start_paused = true)]
async fn an_operators_cancel_that_cannot_read_its_outcome_names_the_store() {
    let gateway = Gateway::with(|_| {}).await;
    let task = gateway.task("a", 100_000, SendMode::Blocking).await;
    let operator = gateway.world.operator(TENANTS[0]);
    let outage = async {
        let is_canceling = |item: &Item| item.body.contains("cancelRequested");
        while !gateway.world.state().table.items.values().any(is_canceling) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        gateway.world.state().queries_fail = true;
    };
    let (outcome, ()) = tokio::join!(operator.cancel(task.id.parse().unwrap()), outage);
    assert_eq!(outcome.unwrap_err().to_string(), "the query failed");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_cannot_check_its_token_names_the_secret_and_not_the_token() {
    let gateway = Gateway::with(|_| {}).await;
    let Ok(Outcome::Stream(updates)) = gateway.send("a", 100_000, SendMode::Streamed).await else {
        panic!("no stream")
    };
    gateway.world.state().secrets_are_down = true;
    let error = updates.collect::<Vec<_>>().await.pop().unwrap().err().unwrap();
    assert_eq!(error.kind, ErrorKind::Unavailable);
    assert!(error.message.contains("cannot read the secret"), "{}", error.message);
}

#[tokio::test(start_paused = true)]
async fn a_peer_with_its_most_unfinished_tasks_is_refused_until_one_ends() {
    let gateway = Gateway::with(|config| config.max_active_tasks = 3).await;
    let first = gateway.submit("a", 100_000).await;
    for name in ["b", "c"] {
        gateway.instance().submit(name, 100_000).await;
    }
    let error = gateway.send("d", 1, SendMode::Streamed).await.err().unwrap();
    assert!(error.message.contains("maxActiveTasks") && error.retry_after.is_some());
    assert_eq!(
        (error.kind, gateway.stored_tasks(), gateway.open_waits()),
        (ErrorKind::Exhausted, 3, 0)
    );

    assert_eq!(gateway.submit("a", 100_000).await.id, first.id);
    Gateway { peer: "bob", ..gateway.clone() }.submit("bob", 1).await;
    gateway.perform(Operation::Cancel(query(&first))).await.ok().unwrap();
    gateway.submit("d", 1).await;
}

/// 50 streams of 50 long tasks, which fill the peer's slots.
async fn fifty_streams(gateway: &Gateway) -> (Vec<protocol::Task>, Vec<Outcome>) {
    let (mut tasks, mut streams) = (Vec::new(), Vec::new());
    for index in 0..50 {
        let task = gateway.submit(&format!("t{index}"), 190_000).await;
        streams.push(gateway.perform(Operation::Subscribe(query(&task))).await.ok().unwrap());
        tasks.push(task);
    }
    assert_eq!(
        gateway.refusal("more", SendMode::Streamed).await,
        "The peer has too many open streams"
    );
    (tasks, streams)
}

async fn last_error(stream: Outcome) -> Option<String> {
    let Outcome::Stream(updates) = stream else { panic!("no stream") };
    updates.collect::<Vec<_>>().await.pop()?.err().map(|error| error.message)
}

#[tokio::test(start_paused = true)]
async fn the_slots_of_dead_instances_are_free_within_a_minute_and_those_of_live_ones_are_not() {
    let gateway = Gateway::with(|_| {}).await;
    let (_, mut streams) = fifty_streams(&gateway).await;
    let _dead = streams.split_off(49);
    let _live = tokio::spawn(join_all(streams.into_iter().map(last_error)));
    sleep(60 * SECOND).await;
    let Ok(one) = gateway.send("one", 100_000, SendMode::Streamed).await else { panic!("no slot") };
    let _one = tokio::spawn(last_error(one));
    sleep(60 * SECOND).await;
    assert_eq!(
        gateway.refusal("two", SendMode::Streamed).await,
        "The peer has too many open streams"
    );
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_reconnects_takes_the_slots_of_its_own_old_streams_which_then_end() {
    let gateway = Gateway::with(|_| {}).await;
    let (tasks, abandoned) = fifty_streams(&gateway).await;
    let abandoned = tokio::spawn(join_all(abandoned.into_iter().map(last_error)));
    let resubscribe = |task| gateway.perform(Operation::Subscribe(query(task)));
    let mut streams = join_all(tasks[1..].iter().map(resubscribe)).await;
    streams.push(gateway.send("t0", 190_000, SendMode::Streamed).await);
    let streams =
        tokio::spawn(join_all(streams.into_iter().map(|it| last_error(it.ok().unwrap()))));

    let began = gateway.world.now();
    assert!(
        abandoned
            .await
            .unwrap()
            .iter()
            .all(|it| it.as_ref().unwrap().contains("took this one's place"))
    );
    assert!(gateway.world.now() - began < 60 * SECOND);
    assert_eq!((streams.await.unwrap(), gateway.open_waits()), (vec![None; 50], 0));
}

#[tokio::test(start_paused = true)]
async fn many_reconnects_to_one_task_do_not_keep_a_peer_from_streaming_another() {
    let gateway = Gateway::with(|config| config.max_open_waits = 3).await;
    let (task, mut streams) = (gateway.submit("a", 190_000).await, Vec::new());
    for _ in 0..10 {
        streams.push(gateway.perform(Operation::Subscribe(query(&task))).await);
    }
    for name in ["b", "c", "d"] {
        streams.push(gateway.send(name, 190_000, SendMode::Streamed).await);
    }
    assert_eq!((streams.iter().position(Result::is_err), gateway.open_waits()), (Some(12), 3));
}

#[tokio::test(start_paused = true)]
async fn streams_that_an_outage_ends_can_be_opened_again_at_once() {
    let gateway = Gateway::with(|_| {}).await;
    let (tasks, streams) = fifty_streams(&gateway).await;
    let now = gateway.world.now();
    gateway.world.state().conditions.store_outage = now..now + 10 * SECOND;
    assert!(join_all(streams.into_iter().map(last_error)).await.iter().all(Option::is_some));
    sleep(now + 15 * SECOND - gateway.world.now()).await;
    assert_eq!(gateway.open_waits(), 50);
    for task in &tasks {
        assert!(gateway.perform(Operation::Subscribe(query(task))).await.is_ok());
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_ends_during_an_outage_keeps_its_answer_however_many_workers_are_woken() {
    // The second outage also outlasts the task's `timeoutMs`.
    for (agent, seconds) in [("chat", 45), ("chat", 300), ("runs", 300)] {
        let gateway = Gateway { agent, ..Gateway::with(|_| {}).await };
        let task = gateway.submit("a", 20_000).await;
        let now = gateway.world.now();
        gateway.world.state().conditions.store_outage = now + SECOND..now + seconds * SECOND;
        sleep(seconds * SECOND - SECOND).await;
        for _ in 0..300 {
            _ = gateway.perform(Operation::Get(query(&task))).await;
            sleep(SECOND / 20).await;
        }
        let task = gateway.task("a", 20_000, SendMode::Immediate).await;
        assert_eq!(task.status.state, State::Completed, "{agent}, {seconds} s");
        assert!(Json::of(&task.artifacts).as_str().contains("a:0 "));
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_answer_is_written_once_though_its_commit_is_tried_again() {
    let mut pieces = Vec::new();
    for outage in [0, 10].map(Duration::from_secs) {
        let gateway = Gateway::with(|_| {}).await;
        let script = Script { padding: 3_000_000, ..Script::short("a".into(), 1) };
        gateway.send_script(&script, SendMode::Immediate).await.ok().unwrap();
        let written = || gateway.tally("piece of large content written");
        while written() == 0 {
            sleep(SECOND / 1000).await;
        }
        let now = gateway.world.now();
        gateway.world.state().conditions.store_outage = now..now + outage;
        sleep(20 * SECOND).await;
        assert_eq!(gateway.tasks_in(State::Completed), 1);
        assert_eq!(gateway.tally("store out") > 0, !outage.is_zero());
        pieces.push(written());
    }
    assert_eq!(pieces[0], pieces[1]);
}
