//! One invocation of a function, with its own clock and its own ways to die.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use domain::Time;
use protocol::Json;
use store::{Ambient, Error, Invoker, Job, Secrets, Store};
use tokio::sync::Notify;
use worker::Worker;

use crate::world::{World, token};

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

    pub(crate) fn store(self: &Arc<Self>) -> Store {
        Store::new(self.clone(), self.clone(), self.clone(), self.clone())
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
    pub(crate) async fn travel(&self) -> Result<(), Error> {
        self.world.pause(12).await;
        if self.strikes("throttled", 0.02) {
            Err(Error::Unavailable("throttled".to_owned()))
        } else {
            Ok(())
        }
    }
}

impl Ambient for Process {
    fn now(&self) -> Time {
        Time(self.world.now().0.saturating_add_signed(self.skew_ms))
    }

    fn random(&self) -> u128 {
        self.world.state().rng.u128(..)
    }
}

#[async_trait]
impl Invoker for Process {
    async fn invoke(&self, job: &Job) -> Result<(), Error> {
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
    let worker = Worker::new(process.store(), Arc::new(crate::agents::Outside(process.clone())));
    let work = worker.handle(payload.parse().unwrap(), process.now() + timeout, "request");
    process.live(tokio::time::timeout(timeout, work)).await;
}

#[async_trait]
impl Secrets for Process {
    async fn get(&self, name: &str) -> Result<Option<String>, Error> {
        self.travel().await?;
        Ok(name.split_once("/peers/").map(|(tenant, peer)| token(tenant, peer).reveal().to_owned()))
    }

    async fn get_many(&self, names: &[String]) -> Result<BTreeMap<String, Option<String>>, Error> {
        let mut values = BTreeMap::new();
        for name in names {
            values.insert(name.clone(), self.get(name).await?);
        }
        Ok(values)
    }

    async fn put(&self, _: &str, _: &str) -> Result<(), Error> {
        unreachable!("no function writes a secret")
    }

    async fn delete(&self, _: &str) -> Result<(), Error> {
        unreachable!("no function deletes a secret")
    }
}
