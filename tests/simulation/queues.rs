//! Queues under load, in virtual time.

use std::time::Duration;

use engine::operations::{Operation, SendMode};
use futures_util::future::join_all;
use protocol::{ErrorKind, State};
use serde_json::json;
use tokio::time::sleep;

use crate::agents::Stage;
use crate::gateway::{Gateway, query};
use crate::process::{Process, Role};
use crate::setup::{TENANTS, WEBHOOK_ORIGIN};

const SECOND: Duration = Duration::from_secs(1);
const LONG: u64 = 190_000;

impl Gateway {
    async fn submit_many(&self, prefix: &str, count: usize, millis: u64) -> Vec<String> {
        let names: Vec<_> = (0..count).map(|index| format!("{prefix}{index}")).collect();
        for name in &names {
            self.submit(name, millis).await;
        }
        names
    }

    /// The invocations and the writes that one sweep leads to.
    async fn cost_of_a_sweep(&self) -> [u64; 2] {
        let so_far = || ["worker invoked", "write"].map(|what| self.tally(what));
        let before = so_far();
        Process::new(&self.world, Role::Sweeper)
            .engine()
            .sweep(engine::SweepLimits::LAMBDA)
            .await
            .unwrap();
        sleep(SECOND / 5).await;
        [0, 1].map(|at| so_far()[at] - before[at])
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_starts_in_each_senders_order_on_a_handful_of_workers() {
    let gateway = Gateway::limited(Some(2), |_| {}).await;
    let sender = async |index: usize| {
        let sender = Gateway { peer: ["ann", "bob"][index % 2], ..gateway.instance() };
        sender.submit_many(&format!("s{index}-"), 20, 50).await
    };
    let sent = join_all((0..10).map(sender)).await;
    sleep(120 * SECOND).await;
    for names in sent {
        assert_eq!(
            Vec::from_iter(gateway.runs().into_iter().filter(|it| names.contains(it))),
            names
        );
    }
    assert_eq!(gateway.tasks_in(State::Completed), 200);
    assert!(gateway.world.state().instances.most_busy <= 10);
    assert_eq!(gateway.world.state().broken, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_task_that_waited_for_its_context_keeps_its_place_at_the_agent() {
    let gateway = Gateway::limited(Some(1), |_| {}).await;
    let names = ["a/1", "a/2", "b/1", "a/3", "c/1", "b/2"];
    for name in names {
        gateway.submit(name, 2000).await;
    }
    sleep(30 * SECOND).await;
    assert_eq!(gateway.runs(), names);
}

#[tokio::test(start_paused = true)]
async fn a_queue_goes_on_without_a_sweep_when_its_limit_changes() {
    for (limit, run_ms) in [(Some(1), 3000), (Some(1), 100), (Some(8), 3000), (None, 3000)] {
        let gateway = Gateway::limited(Some(4), |_| {}).await;
        gateway.submit_many("t", 60, run_ms).await;
        let mut setup = gateway.world.setup(TENANTS[0]);
        setup.agents.get_mut("chat").unwrap().max_concurrent_runs = limit;
        gateway.world.apply(setup).await.unwrap();
        sleep(30 * SECOND).await;
        assert!(gateway.tasks_in(State::Working) <= limit.unwrap_or(60));
        sleep(180 * SECOND).await;
        assert_eq!(gateway.tasks_in(State::Completed), 60, "{limit:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_task_that_meets_a_proxys_503_fails_and_its_queue_waits_for_the_agent() {
    for (limit, prefix, seconds) in [(Some(1), "t", 5), (Some(1), "t", 100), (None, "context/", 5)]
    {
        let gateway = Gateway { agent: "runs", ..Gateway::limited(limit, |_| {}).await };
        tokio::spawn(gateway.world.clone().sweep_each_minute());
        gateway.submit(&format!("{prefix}first"), 10_000).await;
        gateway.submit_many(prefix, 60, 10).await;
        let ends = gateway.world.state().runs[0].began + 10 * SECOND;
        gateway.world.state().conditions.agent_outage = ends..ends + seconds * SECOND;
        sleep(300 * SECOND).await;
        assert_eq!(
            [State::Failed, State::Completed].map(|it| gateway.tasks_in(it)),
            [1, 60],
            "{prefix} {seconds}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_times_out_in_an_outage_names_it_and_keeps_the_next_from_it() {
    let gateway = Gateway { agent: "runs", ..Gateway::limited(Some(1), |_| {}).await };
    tokio::spawn(gateway.world.clone().sweep_each_minute());
    gateway.submit("first", 10_000).await;
    let (_, waits) = (gateway.submit("meets", 10).await, gateway.submit("waits", 10).await);
    gateway.submit_many("t", 5, 10).await;
    let ends = gateway.world.state().runs[0].began + 10 * SECOND;
    gateway.world.state().conditions.agent_outage = ends..ends + 350 * SECOND;
    sleep(600 * SECOND).await;
    assert_eq!([State::Failed, State::Completed].map(|it| gateway.tasks_in(it)), [2, 6]);
    let log = gateway.world.operator(TENANTS[0]).task(waits.id.parse().unwrap()).await.unwrap();
    assert_eq!((gateway.tally("agent down"), log.cause().unwrap().status), (1, Some(503)));
}

#[tokio::test(start_paused = true)]
async fn however_many_have_failed_the_next_task_is_tried_within_seconds() {
    let gateway = Gateway { agent: "runs", ..Gateway::limited(Some(1), |_| {}).await };
    gateway.submit("first", 10_000).await;
    gateway.submit_many("t", 30, 10).await;
    let ends = gateway.world.state().runs[0].began + 10 * SECOND;
    gateway.world.state().conditions.agent_outage = ends..ends + 200 * SECOND;
    gateway.world.state().conditions.proxy_passes_probes = true;
    sleep(260 * SECOND).await;
    let failed = gateway.tally("agent down") as usize;
    assert!((10..20).contains(&failed), "{failed}");
    assert_eq!(gateway.tasks_in(State::Completed), 31 - failed);
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_comes_before_the_worker_has_left_waits_its_turn() {
    let gateway = Gateway { agent: "graph", ..Gateway::limited(Some(1), |_| {}).await };
    let mut early_answers = 0;
    for round in 0..20 {
        let asking = gateway.submit_pausing(&format!("asks{round}")).await;
        gateway.submit(&format!("queued{round}"), 2000).await;
        // Each try is refused until the question is stored.
        let answer = async |delay| {
            sleep(Duration::from_millis(delay)).await;
            gateway.answer(&asking).await.is_ok() && gateway.head(&asking).lease.is_some()
        };
        early_answers += usize::from(join_all((1900..2400).map(answer)).await.contains(&true));
        sleep(10 * SECOND).await;
        let runs = &gateway.world.state().runs[2 * round..];
        // It queues again with its earlier ticket, so it goes first if the other has not yet claimed.
        let is_in_turn =
            runs[1].ended + 2 * SECOND <= runs[0].ended || runs[0].ended <= runs[1].began;
        assert!(is_in_turn && runs.iter().all(|run| run.stage == Stage::Done));
    }
    assert!(early_answers > 0);
}

#[tokio::test(start_paused = true)]
async fn many_sends_or_cancels_at_once_in_one_context_are_accepted_or_get_429() {
    let gateway = Gateway::with(|_| {}).await;
    let send = async |index| {
        gateway.instance().send(&format!("c/{index}"), LONG, SendMode::Immediate).await.err()
    };
    let mut refusals = join_all((0..200).map(send)).await;
    refusals.push(send(200).await);
    assert!(
        refusals.iter().flatten().all(|it| it.kind == ErrorKind::Exhausted)
            && refusals[200].is_some()
    );
    let accepted = refusals.iter().filter(|it| it.is_none()).count();
    assert!(accepted >= 100 && accepted == gateway.stored_tasks());

    let tasks: Vec<_> =
        gateway.world.state().seen.heads.values().map(|it| it.bare_view(None)).collect();
    let cancel =
        async |task| gateway.instance().perform(Operation::Cancel(query(task))).await.is_ok();
    assert!(join_all(tasks.iter().map(cancel)).await.into_iter().all(|is_ok| is_ok));
    sleep(5 * SECOND).await;
    assert_eq!(gateway.tasks_in(State::Canceled), accepted);
    assert_eq!(gateway.task("c/after", 1, SendMode::Blocking).await.status.state, State::Completed);
}

#[tokio::test(start_paused = true)]
async fn tasks_that_wait_behind_live_ones_cost_a_sweep_no_invocation_and_no_write() {
    let gateway = Gateway::limited(Some(1), |config| config.max_active_tasks = 2000).await;
    gateway.submit_many("t", 1000, LONG).await;
    gateway.submit_many("t7/", 50, LONG).await;
    // Just after the one run has renewed its lease.
    let writes = gateway.tally("write");
    while gateway.tally("write") == writes {
        sleep(SECOND / 10).await;
    }
    assert_eq!((gateway.cost_of_a_sweep().await, gateway.tally("worker invoked")), ([0, 0], 1));
}

#[tokio::test(start_paused = true)]
async fn a_sweep_restarts_a_queue_whose_wake_up_was_lost() {
    for (limit, prefix) in [(Some(1), "t"), (None, "context/")] {
        let gateway = Gateway::limited(limit, |_| {}).await;
        let silent = gateway.without_wake_ups();
        let first = silent.submit(&format!("{prefix}first"), 1).await;
        let names = silent.submit_many(prefix, 5, 1).await;
        silent.perform(Operation::Cancel(query(&first))).await.ok().unwrap();
        sleep(60 * SECOND).await;
        assert_eq!(gateway.runs(), [""; 0]);
        gateway.cost_of_a_sweep().await;
        sleep(10 * SECOND).await;
        assert_eq!(gateway.runs(), names);
    }
}

#[tokio::test(start_paused = true)]
async fn a_sweep_wakes_a_backlog_at_a_steady_pace_and_leaves_the_rest_to_the_next() {
    for (run_ms, most_at_once) in [(1, 20), (100_000, 200)] {
        let gateway = Gateway::with(|_| {}).await;
        gateway.without_wake_ups().submit_many("t", 300, run_ms).await;
        sleep(25 * SECOND).await;
        assert_eq!(gateway.cost_of_a_sweep().await[0], 200);
        sleep(120 * SECOND).await;
        assert_eq!(gateway.cost_of_a_sweep().await[0], 100);
        assert_eq!(gateway.world.state().instances.most_busy, most_at_once);
    }
}

#[tokio::test(start_paused = true)]
async fn the_webhook_of_a_queued_task_costs_nothing_and_is_due_again_when_the_task_leaves() {
    let gateway = Gateway::limited(Some(1), |_| {}).await;
    gateway.submit("running", LONG).await;
    let task = gateway.submit("queued", 1).await;
    let hook = json!({ "taskId": task.id, "url": format!("{WEBHOOK_ORIGIN}/alive") });
    gateway
        .perform(Operation::CreateWebhook(serde_json::from_value(hook).unwrap()))
        .await
        .ok()
        .unwrap();
    sleep(100 * SECOND).await;
    assert_eq!(gateway.cost_of_a_sweep().await[0], 0);

    gateway.without_wake_ups().perform(Operation::Cancel(query(&task))).await.ok().unwrap();
    sleep(10 * SECOND).await;
    assert_eq!(gateway.cost_of_a_sweep().await[0], 1);
    sleep(10 * SECOND).await;
    assert!(gateway.world.state().seen.pushed[&task.id][0].as_str().contains("CANCELED"));
    assert_eq!(gateway.cost_of_a_sweep().await[0], 0);
}
