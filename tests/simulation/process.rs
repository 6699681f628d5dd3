//! One invocation of a function, with its own clock and its own ways to die.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use domain::Time;
use engine::ports::{Clock, Invoker, Job, Ports, Random, Secrets, WorkerPorts};
use engine::worker::Worker;
use engine::{Engine, ServiceError};
use protocol::Json;
use tokio::sync::Notify;

use crate::agents::Network;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Ingress,
    Worker,
    Sweeper,
    /// Sets up and audits, and meets no faults.
    Operator,
}

pub(crate) struct Process {
    pub(crate) world: Arc<World>,
    pub(crate) id: u64,
    pub(crate) role: Role,
    skew_ms: i64,
    crashed: Notify,
    pub(crate) has_frozen: AtomicBool,
}

impl Process {
    pub(crate) fn new(world: &Arc<World>, role: Role) -> Arc<Self> {
        let is_skewed = role != Role::Operator && world.strikes("clock skew", 0.1);
        let skew_ms = if is_skewed { world.pick(4000) as i64 - 2000 } else { 0 };
        let state = &mut *world.state();
        state.processes += 1;
        Arc::new(Self {
            world: world.clone(),
            id: state.processes,
            role,
            skew_ms,
            crashed: Notify::new(),
            has_frozen: false.into(),
        })
    }

    fn ports(self: &Arc<Self>) -> Ports {
        let (secrets, invoker, clock, random) =
            (self.clone(), self.clone(), self.clone(), self.clone());
        Ports { secrets, invoker, clock, random, ..Ports::with_table(self.clone()) }
    }

    pub(crate) fn engine(self: &Arc<Self>) -> Arc<Engine> {
        Engine::new(self.ports()).into()
    }

    /// Runs `work` until it ends or the process crashes.
    pub(crate) async fn live<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.crashed.notified() => None,
            result = work => Some(result),
        }
    }

    pub(crate) fn strikes(&self, fault: &'static str, chance: f64) -> bool {
        self.role != Role::Operator && self.world.strikes(fault, chance)
    }

    /// A moment at which the process may crash, or freeze past its lease.
    pub(crate) async fn hazard(&self, crash: &'static str) {
        if self.strikes(crash, 0.015) {
            self.world.note(format!("p{} crashes", self.id));
            self.crashed.notify_one();
            std::future::pending::<()>().await;
        }
        if self.role == Role::Worker && self.strikes("worker frozen past its lease", 0.015) {
            self.world.note(format!("p{} freezes", self.id));
            self.has_frozen.store(true, Ordering::Relaxed);
            tokio::time::sleep(Duration::from_secs(31)).await;
            // The most dangerous moment to wake is just after a takeover.
            for _ in 0..self.world.pick(1200) {
                if !self.world.state().seen.holds_a_lease(self.id) {
                    break;
                }
                self.world.pause(200).await;
            }
        }
    }

    /// The way to a service, on which a call may be throttled.
    pub(crate) async fn travel(&self) -> Result<(), ServiceError> {
        self.world.state().depart();
        self.world.pause(12).await;
        self.world.state().in_transit -= 1;
        if self.strikes("throttled", 0.02) {
            Err(ServiceError::unavailable("throttled"))
        } else {
            Ok(())
        }
    }
}

impl Clock for Process {
    fn now(&self) -> Time {
        Time(self.world.now().0.saturating_add_signed(self.skew_ms))
    }
}

impl Random for Process {
    fn bits(&self) -> u128 {
        self.world.state().rng.u128(..)
    }
}

#[async_trait]
impl Invoker for Process {
    async fn invoke(&self, job: &Job) -> Result<(), ServiceError> {
        self.travel().await?;
        let copies = 1 + usize::from(self.strikes("duplicate invocation", 0.1));
        for _ in (0..copies).filter(|_| !self.strikes("lost invocation", 0.08)) {
            let delay = if self.strikes("late invocation", 0.08) { 90_000 } else { 50 };
            tokio::spawn(run_worker(self.world.clone(), Json::of(job), delay));
        }
        Ok(())
    }
}

async fn run_worker(world: Arc<World>, payload: Json, longest_delay_ms: usize) {
    world.pause(longest_delay_ms).await;
    let (process, timeout) = (Process::new(&world, Role::Worker), world.state().worker_timeout);
    let network = Arc::new(Network(process.clone()));
    let ports =
        WorkerPorts { backends: network.clone(), webhooks: network.clone(), notifier: network };
    let worker = Worker::new(process.ports(), ports);
    let work = worker.handle(payload.parse().unwrap(), process.now() + timeout, "request");
    process.live(tokio::time::timeout(timeout, work)).await;
}

#[async_trait]
impl Secrets for Process {
    async fn get(&self, name: &str) -> Result<Option<String>, ServiceError> {
        self.travel().await?;
        let state = &mut *self.world.state();
        state.count("secret read");
        match state.secrets_are_down {
            true => Err(ServiceError::unavailable("down")),
            false => Ok(state.secrets.get(name).cloned()),
        }
    }

    async fn get_many(
        &self,
        names: &[String],
    ) -> Result<BTreeMap<String, Option<String>>, ServiceError> {
        let mut values = BTreeMap::new();
        for name in names {
            values.insert(name.clone(), self.get(name).await?);
        }
        Ok(values)
    }
}
