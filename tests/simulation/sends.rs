//! Sending and waiting in virtual time, with the engine called as a host calls it.

use std::sync::Arc;
use std::time::Duration;

use domain::Tenant;
use domain::config::TenantConfig;
use engine::control::{Operator, Progress};
use engine::operations::{Operation, Outcome, PeerRequest, Reply, RequestOptions, SendMode};
use engine::ports::table::Item;
use engine::{Engine, Freshness};
use futures_util::StreamExt;
use protocol::{Error, ErrorKind, Json, Method, SendMessage, State, Task};
use runtime::SecretsFile;
use serde_json::json;

use crate::agents::Script;
use crate::process::{Process, Role};
use crate::world::{PEERS, TENANTS, World, token};

struct Gateway {
    world: Arc<World>,
    engine: Arc<Engine>,
}

impl Gateway {
    async fn with(change: impl FnOnce(&mut TenantConfig)) -> Self {
        let (world, tenant) = (World::configured(1).await, Tenant::default());
        world.state().worker_timeout = Duration::from_secs(900);
        let operator = Process::new(&world, Role::Operator).engine();
        let config = operator.config(&tenant, Freshness::Current).await.unwrap().unwrap();
        let mut config = TenantConfig::clone(&config);
        config.agents.values_mut().for_each(|agent| agent.max_concurrent_runs = None);
        change(&mut config);
        operator.store.configs.put(&tenant, &config).await.unwrap();
        Self { engine: Process::new(&world, Role::Ingress).engine(), world }
    }

    /// Sends a message, in a context of the same name, whose run takes `millis`.
    async fn send(&self, name: &str, millis: u64, mode: SendMode) -> Result<Outcome, Error> {
        let script =
            Script { name: name.into(), words: 1, gap_ms: millis, pauses: 0, fails: false };
        let parts = json!([{ "text": Json::of(&script).as_str() }]);
        let message =
            json!({ "messageId": name, "contextId": name, "role": "user", "parts": parts });
        let send = SendMessage::decode(&json!({ "message": message }).to_string())?;
        let token = token(TENANTS[0], PEERS[0]);
        let peer = self.engine.authenticate(&Tenant::default(), Some(token)).await?;
        let options = RequestOptions {
            names_version: false,
            wants_chunks: false,
            resumes_after: Ok(None),
            hops: 0,
            traceparent: None,
            deadline: self.world.now() + Duration::from_secs(900),
        };
        let request = PeerRequest::new(self.engine.clone(), peer, None, options);
        request.handler(Some(Method::Send)).perform(Ok(Operation::Send(send.into(), mode))).await
    }

    async fn task(&self, name: &str, millis: u64, mode: SendMode) -> Task {
        let reply = match self.send(name, millis, mode).await {
            Ok(Outcome::Now(reply)) => *reply,
            Ok(Outcome::Later(reply)) => reply.await,
            _ => panic!("no reply"),
        };
        if let Reply::Sent(task) = reply { task } else { panic!("no task") }
    }

    async fn refusal(&self, name: &str, mode: SendMode) -> String {
        self.send(name, 1, mode).await.err().expect("a refusal").message
    }

    fn stored_tasks(&self) -> usize {
        self.world.state().table.items.keys().filter(|key| key.sk == "head").count()
    }

    fn open_waits(&self) -> usize {
        self.world.state().table.sets.values().flatten().count()
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_counts_itself_takes_its_slot_and_reads_all_at_once() {
    let gateway = Gateway::with(|_| {}).await;
    let _stream = gateway.send("a", 1, SendMode::Streamed).await.ok().unwrap();
    // The rate window, the slot, the context's queue and the fingerprint.
    assert_eq!(gateway.world.state().most_in_transit, 4);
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
    let mut gateway = Gateway::with(|config| config.rate_limit_per_minute = 1).await;
    gateway.task("a", 1, SendMode::Blocking).await;
    // Another instance, which learns of the limit only from its write.
    gateway.engine = Process::new(&gateway.world, Role::Ingress).engine();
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
    struct Silent;
    impl Progress for Silent {
        fn step(&self, _: &str, _: usize, _: usize) {}
        fn warn(&self, _: &str) {}
    }
    let gateway = Gateway::with(|_| {}).await;
    let task = gateway.task("a", 100_000, SendMode::Blocking).await;
    let operator = Operator {
        engine: Engine::new(gateway.engine.ports.clone()),
        secrets: Arc::new(SecretsFile("unused".into())),
        tenant: Tenant::default(),
        progress: Arc::new(Silent),
    };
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
