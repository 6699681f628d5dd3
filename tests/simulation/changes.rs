//! An `apply` at the worst moment for a run, in virtual time.

use std::time::Duration;

use engine::ports::{Invoker, Job, JustCreated, key_secret};
use protocol::State;
use tokio::time::{sleep, timeout};

use crate::gateway::{Gateway, key_of};
use crate::process::{Process, Role};
use crate::setup::TENANTS;

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test(start_paused = true)]
async fn a_run_keeps_its_key_wherever_the_apply_that_replaces_it_is_cut_short() {
    for killed_at in (0..).map(Duration::from_millis) {
        let gateway = Gateway { agent: "runs", ..Gateway::with(|_| {}).await };
        let (world, before) = (&gateway.world, key_of(&gateway.submit("before", 190_000).await));
        sleep(SECOND).await;
        let mut setup = world.setup(TENANTS[0]);
        setup.agents.get_mut("runs").unwrap().key = 1;
        timeout(killed_at, world.apply(setup.clone())).await.unwrap_err();
        let config = world.operator(TENANTS[0]).config().await.unwrap();
        let has_stored_config = config.revision > gateway.head(&before).origin.revision;
        world.apply(setup).await.unwrap();
        // By then no cache has the old config.
        sleep(20 * SECOND).await;
        let after = key_of(&gateway.submit("after", 190_000).await);
        sleep(SECOND).await;

        for (task, key) in [(before, "/0"), (after, "/1")] {
            let head = gateway.head(&task);
            let agent = gateway.instance().engine.agent_of(&head).await.unwrap().unwrap();
            let stored = |name| world.state().secrets.get(&key_secret(&task.tenant, name)).cloned();
            let mut names = agent.older.iter().chain([&agent.newest]).flat_map(|it| &it.key);
            assert!(names.find_map(|it| stored(it)).unwrap().ends_with(key), "{killed_at:?}");
        }
        if has_stored_config {
            return;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_job_leaves_alone_a_run_whose_agent_has_moved() {
    let gateway = Gateway { agent: "graph", ..Gateway::with(|_| {}).await };
    let (world, task) = (&gateway.world, gateway.without_wake_ups().submit_pausing("a").await);
    let log = gateway.engine.open(&task).await.unwrap().unwrap();
    let new = Some(JustCreated { log, config_read_at: world.now() }.into());
    let ingress = Process::new(world, Role::Ingress);
    ingress.invoke(&Job::run(task.clone())).await.unwrap();
    sleep(30 * SECOND).await;
    let mut setup = world.setup(TENANTS[0]);
    setup.agents.get_mut("graph").unwrap().server = 1;
    world.apply(setup).await.unwrap();

    ingress.invoke(&Job::Run { task: task.clone(), new, reports: false }).await.unwrap();
    sleep(5 * SECOND).await;
    assert_eq!(gateway.head(&task).state, State::InputRequired);
}

#[tokio::test(start_paused = true)]
async fn a_removed_agents_key_stays_while_a_worker_may_be_starting_its_task() {
    let gateway = Gateway::with(|_| {}).await;
    let (world, mut setup) = (&gateway.world, gateway.world.setup(TENANTS[0]));
    let task = gateway.without_wake_ups().submit_pausing("a").await;
    let secret = key_secret(&task.tenant, &setup.host("chat").unwrap());
    setup.agents.remove("chat");
    setup.peers.values_mut().for_each(|reached| _ = reached.remove("chat"));
    world.apply(setup.clone()).await.unwrap();
    assert!(world.state().secrets.contains_key(&secret));

    Process::new(world, Role::Ingress).invoke(&Job::run(task.clone())).await.unwrap();
    sleep(SECOND).await;
    world.apply(setup).await.unwrap();
    assert_eq!(gateway.head(&task).state, State::Failed);
    assert!(!world.state().secrets.contains_key(&secret));
}
