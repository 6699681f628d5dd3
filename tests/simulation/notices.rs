//! What notices save under `serve`, and what their loss costs, in virtual time.

use std::time::Duration;

use engine::operations::{Operation, Outcome};
use futures_util::StreamExt;
use protocol::{State, Task};
use tokio::time::{Instant, sleep};

use crate::gateway::{Gateway, key_of, query};

const SECOND: Duration = Duration::from_secs(1);

/// A run of 200 s that began a minute ago.
async fn running() -> (Gateway, Task) {
    let gateway = Gateway::with(|_| {}).await;
    gateway.world.state().conditions.is_self_hosted = true;
    let gateway = gateway.instance();
    let task = gateway.submit("long", 200_000).await;
    sleep(61 * SECOND).await;
    (gateway, task)
}

/// The cancel is stored behind the notices' back.
async fn time_to_stop_after_a_lost_notice(gateway: &Gateway, task: &Task) -> Duration {
    let ports = engine::ports::Ports { changes: None, ..gateway.engine.ports.clone() };
    let silent = Gateway { engine: engine::Engine::new(ports).into(), ..gateway.clone() };
    time_to_stop(&silent, task).await
}

async fn time_to_stop(gateway: &Gateway, task: &Task) -> Duration {
    let began = Instant::now();
    if let Outcome::Later(reply) = gateway.perform(Operation::Cancel(query(task))).await.unwrap() {
        reply.await;
    }
    assert_eq!(gateway.head(&key_of(task)).state, State::Canceled);
    began.elapsed()
}

#[tokio::test(start_paused = true)]
async fn a_quiet_run_and_its_subscriber_hardly_read_and_the_end_comes_at_once() {
    let (gateway, task) = running().await;
    let Ok(Outcome::Stream(stream)) = gateway.perform(Operation::Subscribe(query(&task))).await
    else {
        panic!()
    };
    let before = gateway.tally("service call");
    stream.count().await;
    // In 140 s, polls would be over 300.
    let calls = gateway.tally("service call") - before;
    assert!(calls < 100, "{calls}");
    assert!(gateway.world.now() - gateway.head(&key_of(&task)).status_at < SECOND / 10);
}

#[tokio::test(start_paused = true)]
async fn a_cancel_is_noticed_at_once() {
    let (gateway, task) = running().await;
    assert!(time_to_stop(&gateway, &task).await < SECOND / 5);
}

#[tokio::test(start_paused = true)]
async fn a_lost_notice_costs_at_most_ten_seconds() {
    let (gateway, task) = running().await;
    let took = time_to_stop_after_a_lost_notice(&gateway, &task).await;
    assert!(SECOND < took && took < 12 * SECOND, "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn after_a_gap_in_the_notices_a_task_is_read_again() {
    for hears_again in [false, true] {
        let (gateway, task) = running().await;
        let watchers = gateway.world.watchers.clone();
        watchers.set_hearing(false);
        tokio::spawn(async move {
            sleep(SECOND / 5).await;
            watchers.set_hearing(hears_again);
        });
        assert!(time_to_stop_after_a_lost_notice(&gateway, &task).await < 3 * SECOND / 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_notice_of_a_position_that_the_store_has_lost_costs_one_read() {
    let (gateway, task) = running().await;
    let (id, before) = (key_of(&task).id, gateway.tally("service call"));
    gateway.world.watchers.receive(id, domain::Position { version: 999, seq: 999 });
    sleep(2 * SECOND).await;
    assert_eq!(gateway.tally("service call") - before, 1);
}
