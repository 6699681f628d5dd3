//! One invocation of a function, with its own clock and its own ways to die.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use domain::{Position, TaskId, Time};
use engine::ports::{Changes, Clock, Ports, Random, SecretWriter, Secrets, Watch};
use engine::worker::Worker;
use engine::{Engine, ServiceError};
use tokio::sync::Notify;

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
    /// Of the invocation that it is on.
    id: AtomicU64,
    pub(crate) role: Role,
    skew_ms: i64,
    crashed: Notify,
}

/// What Lambda knows. An idle instance keeps its caches, which an apply makes stale.
#[derive(Default)]
pub(crate) struct Instances {
    idle_ingress: Vec<(Arc<Process>, Arc<Engine>)>,
    pub(crate) idle_workers: Vec<(Arc<Process>, Worker)>,
    busy: usize,
    pub(crate) most_busy: usize,
    /// When each invocation began, by its id.
    pub(crate) began: Vec<Time>,
    pub(crate) frozen: BTreeSet<u64>,
    /// By a crash or by the time limit.
    pub(crate) killed: BTreeSet<u64>,
}

/// One of the account's slots, until it is dropped.
pub(crate) struct LambdaSlot(Arc<World>);

impl Drop for LambdaSlot {
    fn drop(&mut self) {
        self.0.state().instances.busy -= 1;
    }
}

impl World {
    /// Unset if the invocation is throttled.
    pub(crate) fn lambda_slot(self: &Arc<Self>) -> Option<LambdaSlot> {
        let state = &mut *self.state();
        if state.instances.busy >= state.conditions.lambda_slots {
            state.count("invocation throttled");
            return None;
        }
        state.instances.busy += 1;
        state.instances.most_busy = state.instances.most_busy.max(state.instances.busy);
        Some(LambdaSlot(self.clone()))
    }

    /// Runs `work` on an instance of ingress. It is not run if it is throttled.
    pub(crate) async fn on_ingress(
        self: &Arc<Self>,
        work: impl AsyncFnOnce(&Process, Arc<Engine>),
    ) {
        let Some(_slot) = self.lambda_slot() else { return };
        let idle = self.state().instances.idle_ingress.pop();
        let (process, engine) = idle.inspect(|it| it.0.begin_invocation()).unwrap_or_else(|| {
            let process = Process::new(self, Role::Ingress);
            (process.clone(), process.engine())
        });
        if process.live(work(&process, engine.clone())).await.is_some() && self.pick(4) > 0 {
            self.state().instances.idle_ingress.push((process, engine));
        }
    }

    /// The idle instances and the world refer to each other.
    pub(crate) fn end(&self) {
        let instances = &mut self.state().instances;
        instances.idle_workers.clear();
        instances.idle_ingress.clear();
    }
}

impl Process {
    pub(crate) fn new(world: &Arc<World>, role: Role) -> Arc<Self> {
        let is_skewed = role != Role::Operator && world.strikes("clock skew", 0.1);
        let skew_ms = if is_skewed { world.pick(4000) as i64 - 2000 } else { 0 };
        let (world, crashed) = (world.clone(), Notify::new());
        let process = Arc::new(Self { world, id: 0.into(), role, skew_ms, crashed });
        process.begin_invocation();
        process
    }

    pub(crate) fn begin_invocation(&self) {
        let (now, began) = (self.world.now(), &mut self.world.state().instances.began);
        self.id.store(began.len() as u64, Relaxed);
        began.push(now);
    }

    pub(crate) fn id(&self) -> u64 {
        self.id.load(Relaxed)
    }

    pub(crate) fn ports(self: &Arc<Self>) -> Ports {
        let (secrets, invoker, clock, random) =
            (self.clone(), self.clone(), self.clone(), self.clone());
        let changes = self.world.state().conditions.is_self_hosted.then(|| self.clone() as _);
        Ports { secrets, invoker, changes, clock, random, ..Ports::with_table(self.clone()) }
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
            self.world.note(format!("p{} crashes", self.id()));
            self.crashed.notify_one();
            std::future::pending::<()>().await;
        }
        if self.role == Role::Worker && self.strikes("worker frozen past its lease", 0.015) {
            self.world.note(format!("p{} freezes", self.id()));
            self.world.state().instances.frozen.insert(self.id());
            tokio::time::sleep(Duration::from_secs(31)).await;
            // The most dangerous moment to wake is just after a takeover.
            for _ in 0..self.world.pick(1200) {
                if !self.world.state().seen.holds_a_lease(self.id()) {
                    break;
                }
                self.world.pause(200).await;
            }
            let state = &mut *self.world.state();
            if state.seen.has_lost_a_lease(self.id()) {
                state.count("overtaken worker woke");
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

impl Changes for Process {
    fn publish(&self, task: TaskId, position: Position) {
        let (world, is_heard) = (self.world.clone(), !self.strikes("no notices arrive", 0.05));
        world.watchers.set_hearing(is_heard);
        if is_heard && !self.strikes("lost notice", 0.1) {
            tokio::spawn(async move {
                world.pause(12).await;
                world.watchers.receive(task, position);
            });
        }
    }

    fn watch(&self, task: TaskId) -> Box<dyn Watch> {
        self.world.watchers.watch(task)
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
impl SecretWriter for Process {
    async fn put(&self, name: &str, value: &str) -> Result<(), ServiceError> {
        self.travel().await?;
        self.world.state().secrets.insert(name.to_owned(), value.to_owned());
        Ok(())
    }

    async fn delete(&self, name: &str) -> Result<(), ServiceError> {
        self.travel().await?;
        self.world.state().secrets.remove(name);
        Ok(())
    }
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
