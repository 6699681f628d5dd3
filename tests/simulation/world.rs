//! All that is outside the gateway's processes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use domain::Time;
use engine::notices::Watchers;
use fastrand::Rng;
use tokio::time::Instant;

use crate::operator::InForce;
use crate::process::{Instances, Process, Role};
use crate::setup::{Setup, TENANTS};
use crate::{agents, promises, table};

const START: Time = Time(1_800_000_000_000);

pub(crate) struct World {
    began: Instant,
    /// One for all processes, since a notice that arrives reaches them all.
    pub(crate) watchers: Watchers,
    state: Mutex<State>,
}

/// What a seed is about, beside the faults that strike at random.
#[derive(Clone, Debug)]
pub(crate) struct Conditions {
    /// Scales the chance of every fault, so that seeds range from calm to hostile.
    pub(crate) hostility: f64,
    pub(crate) worker_timeout: Duration,
    /// How many invocations the account runs at once.
    pub(crate) lambda_slots: usize,
    /// What one partition takes in a second.
    pub(crate) partition_write_units: f64,
    pub(crate) store_outage: Range<Time>,
    /// A proxy before every agent answers 503.
    pub(crate) agent_outage: Range<Time>,
    /// The proxy answers a probe by itself, so that shows no outage.
    pub(crate) proxy_passes_probes: bool,
    /// As under `serve`, changes bring notices, and a process may be told to stop.
    pub(crate) is_self_hosted: bool,
    pub(crate) has_burst: bool,
    pub(crate) has_operator: bool,
}

pub(crate) struct State {
    pub(crate) rng: Rng,
    pub(crate) conditions: Conditions,
    pub(crate) faults: bool,
    pub(crate) has_ended: bool,
    pub(crate) instances: Instances,
    pub(crate) configs: Vec<InForce>,
    pub(crate) table: table::Items,
    pub(crate) secrets: BTreeMap<String, String>,
    pub(crate) secrets_are_down: bool,
    pub(crate) queries_fail: bool,
    /// The topic and the first approver's webhook are down.
    pub(crate) notices_fail: bool,
    /// A worker's next write happens, and times out 3 s later.
    pub(crate) next_write_hangs: bool,
    /// Calls that are on their way to a service, and the most that ever were.
    pub(crate) in_transit: usize,
    pub(crate) most_in_transit: usize,
    pub(crate) runs: Vec<agents::Run>,
    pub(crate) seen: promises::Observations,
    pub(crate) broken: Vec<String>,
    pub(crate) trace: Vec<String>,
    pub(crate) tally: BTreeMap<&'static str, u64>,
}

impl Conditions {
    /// Nothing goes wrong, and AWS's limits are the real ones.
    const CALM: Self = Self {
        hostility: 0.0,
        worker_timeout: Duration::from_secs(900),
        lambda_slots: 1000,
        partition_write_units: 1000.0,
        store_outage: START..START,
        agent_outage: START..START,
        proxy_passes_probes: false,
        is_self_hosted: false,
        has_burst: false,
        has_operator: false,
    };

    fn drawn(rng: &mut Rng) -> Self {
        let mut outage = |one_in| {
            let from = START + Duration::from_millis(rng.u64(1000..20_000));
            from..from + Duration::from_secs(if rng.usize(..one_in) == 0 { 60 } else { 0 })
        };
        Self {
            store_outage: outage(5),
            agent_outage: outage(10),
            hostility: [0.0, 0.0, 0.3, 1.0, 1.0, 3.0][rng.usize(..6)],
            worker_timeout: Duration::from_secs([20, 900, 900][rng.usize(..3)]),
            lambda_slots: if rng.usize(..6) == 0 { 6 } else { 1000 },
            // Tasks here are small, so a low limit stands for large ones.
            partition_write_units: if rng.usize(..5) == 0 { 20.0 } else { 1000.0 },
            has_burst: rng.usize(..5) == 0,
            has_operator: rng.usize(..3) == 0,
            proxy_passes_probes: rng.bool(),
            is_self_hosted: rng.usize(..4) == 0,
        }
    }
}

impl World {
    /// With the conditions and the limits on runs that the seed chooses.
    pub(crate) async fn configured(seed: u64) -> Arc<Self> {
        let mut rng = Rng::with_seed(seed);
        let conditions = Conditions::drawn(&mut rng);
        let setups = TENANTS.map(|tenant| {
            let setup = Setup::new(tenant, || [None, None, Some(1), Some(2)][rng.usize(..4)]);
            // So that some runs time out during the outage.
            let is_short = !conditions.store_outage.is_empty() && rng.bool();
            Setup { timeout_ms: if is_short { 50_000 } else { setup.timeout_ms }, ..setup }
        });
        Self::with(rng, conditions, setups).await
    }

    /// Long after its config was applied, in which every agent has this `maxConcurrentRuns`.
    pub(crate) async fn calm(seed: u64, limit: Option<usize>) -> Arc<Self> {
        let setups = TENANTS.map(|tenant| Setup::new(tenant, || limit));
        let world = Self::with(Rng::with_seed(seed), Conditions::CALM, setups).await;
        tokio::time::sleep(Duration::from_secs(60)).await;
        world
    }

    async fn with(
        rng: Rng,
        conditions: Conditions,
        setups: impl IntoIterator<Item = Setup>,
    ) -> Arc<Self> {
        let state = State {
            rng,
            conditions,
            faults: false,
            has_ended: false,
            instances: Instances::default(),
            configs: Vec::new(),
            table: table::Items::default(),
            secrets: BTreeMap::new(),
            secrets_are_down: false,
            queries_fail: false,
            notices_fail: false,
            next_write_hangs: false,
            in_transit: 0,
            most_in_transit: 0,
            runs: Vec::new(),
            seen: promises::Observations::default(),
            broken: Vec::new(),
            trace: Vec::new(),
            tally: BTreeMap::new(),
        };
        let world = Arc::new(Self {
            began: Instant::now(),
            watchers: Watchers::new(|_, _| {}),
            state: Mutex::new(state),
        });
        let conditions = format!("{:?}", world.state().conditions);
        world.note(conditions);
        for setup in setups {
            world.apply(setup).await.unwrap();
        }
        world.state().tally.clear();
        world.state().most_in_transit = 0;
        world
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn now(&self) -> Time {
        START + self.began.elapsed()
    }

    pub(crate) fn pick(&self, below: usize) -> usize {
        self.state().rng.usize(..below)
    }

    pub(crate) async fn pause(&self, longest_ms: usize) {
        tokio::time::sleep(Duration::from_millis(1 + self.pick(longest_ms) as u64)).await;
    }

    /// Whether a fault strikes now.
    pub(crate) fn strikes(&self, fault: &'static str, chance: f64) -> bool {
        let state = &mut *self.state();
        let strikes = state.faults && state.rng.f64() < chance * state.conditions.hostility;
        if strikes {
            state.count(fault);
            state.trace.push(format!("{:>8} FAULT {fault}", self.began.elapsed().as_millis()));
        }
        strikes
    }

    pub(crate) fn note(&self, line: String) {
        self.state().trace.push(format!("{:>8} {line}", self.began.elapsed().as_millis()));
    }

    pub(crate) async fn sweep_each_minute(self: Arc<Self>) {
        while !self.state().has_ended {
            tokio::time::sleep(Duration::from_secs(60)).await;
            if let Some(_slot) = self.lambda_slot() {
                let process = Process::new(&self, Role::Sweeper);
                let engine = process.engine();
                process.live(async move { engine.sweep(engine::SweepLimits::LAMBDA).await }).await;
            }
        }
    }
}

impl State {
    /// Whether nothing goes wrong, and no limit of AWS's is near.
    pub(crate) fn is_calm(&self) -> bool {
        let Conditions {
            hostility,
            lambda_slots,
            partition_write_units,
            store_outage,
            agent_outage,
            ..
        } = &self.conditions;
        (*hostility, *lambda_slots, *partition_write_units) == (0.0, 1000, 1000.0)
            && store_outage.is_empty()
            && agent_outage.is_empty()
    }

    pub(crate) fn depart(&mut self) {
        self.count("service call");
        self.in_transit += 1;
        self.most_in_transit = self.most_in_transit.max(self.in_transit);
    }

    pub(crate) fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub(crate) fn require(&mut self, kept: bool, broken: impl FnOnce() -> String) {
        if !kept {
            let broken = broken();
            self.trace.push(format!("BROKEN {broken}"));
            self.broken.push(broken);
        }
    }
}
