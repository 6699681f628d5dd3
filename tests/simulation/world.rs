//! All that is outside the gateway's processes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use domain::config::{Agent, BackendConfig, Peer, PeerSettings, StreamSetting, TenantConfig};
use domain::token::Token;
use domain::{Epoch, PeerName, Tenant, Time};
use engine::ports::token_secret;
use fastrand::Rng;
use tokio::time::Instant;

use crate::process::{Process, Role};
use crate::{agents, promises, table};

/// Both tenants use the same names for their peers, agents and contexts.
pub(crate) const TENANTS: [&str; 2] = ["default", "other"];
pub(crate) const PEERS: [&str; 2] = ["ann", "bob"];
pub(crate) const AGENTS: [&str; 3] = ["runs", "chat", "graph"];
pub(crate) const WEBHOOK_ORIGIN: &str = "https://hooks.example";
const START: Time = Time(1_800_000_000_000);

pub(crate) struct World {
    began: Instant,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub(crate) rng: Rng,
    pub(crate) faults: bool,
    pub(crate) has_ended: bool,
    /// Scales the chance of every fault, so that seeds range from calm to hostile.
    hostility: f64,
    pub(crate) worker_timeout: Duration,
    pub(crate) processes: u64,
    pub(crate) table: table::Items,
    pub(crate) secrets: BTreeMap<String, String>,
    pub(crate) secrets_are_down: bool,
    pub(crate) queries_fail: bool,
    /// Calls that are on their way to a service, and the most that ever were.
    pub(crate) in_transit: usize,
    pub(crate) most_in_transit: usize,
    pub(crate) runs: Vec<agents::Run>,
    pub(crate) seen: promises::Observations,
    pub(crate) broken: Vec<String>,
    pub(crate) trace: Vec<String>,
    pub(crate) tally: BTreeMap<&'static str, u64>,
}

pub(crate) fn token(tenant: &str, peer: &str) -> Token {
    Token::issue(&peer.parse().unwrap(), [tenant.len() as u128, 1])
}

impl World {
    pub(crate) async fn configured(seed: u64) -> Arc<Self> {
        let mut rng = Rng::with_seed(seed);
        let state = State {
            faults: false,
            has_ended: false,
            hostility: [0.0, 0.3, 1.0, 1.0, 3.0][rng.usize(..5)],
            worker_timeout: Duration::from_secs([20, 900][rng.usize(..2)]),
            rng,
            processes: 0,
            table: table::Items::default(),
            secrets: BTreeMap::new(),
            secrets_are_down: false,
            queries_fail: false,
            in_transit: 0,
            most_in_transit: 0,
            runs: Vec::new(),
            seen: promises::Observations::default(),
            broken: Vec::new(),
            trace: Vec::new(),
            tally: BTreeMap::new(),
        };
        let world = Arc::new(Self { began: Instant::now(), state: Mutex::new(state) });
        let engine = Process::new(&world, Role::Operator).engine();
        for tenant in TENANTS.map(|name| name.parse::<Tenant>().unwrap()) {
            engine.store.configs.put(&tenant, &world.config()).await.unwrap();
            for name in PEERS.map(|name| name.parse::<PeerName>().unwrap()) {
                let all = || AGENTS.iter().map(|id| id.parse().unwrap());
                let settings = PeerSettings {
                    inbound: true,
                    agent: AGENTS[1].parse().ok(),
                    agents: all().collect(),
                    may_approve: all().filter(|_| name.as_str() == PEERS[0]).collect(),
                    webhooks: [WEBHOOK_ORIGIN.to_owned()].into(),
                    stream: if name.as_str() == PEERS[0] {
                        StreamSetting::Tokens
                    } else {
                        StreamSetting::Answer
                    },
                    ..PeerSettings::default()
                };
                let token = token(tenant.as_str(), name.as_str()).reveal().to_owned();
                world.state().secrets.insert(token_secret(&tenant, &name), token);
                engine
                    .store
                    .peers
                    .put(&tenant, &Peer { name, epoch: Epoch(1), settings })
                    .await
                    .unwrap();
            }
        }
        world
    }

    fn config(&self) -> TenantConfig {
        let url = || "https://agent.example".parse().unwrap();
        let backends = [
            BackendConfig::Hermes { url: url(), model: None, instructions: None },
            BackendConfig::OpenAi {
                body: Default::default(),
                forward: Default::default(),
                url: url(),
                model: "m".to_owned(),
                instructions: None,
                images: false,
            },
            BackendConfig::LangGraph {
                url: url(),
                assistant: "a".to_owned(),
                images: false,
                output_key: None,
            },
        ];
        let agent = |backend| Agent {
            backend,
            timeout_ms: 200_000,
            approval_timeout_ms: 40_000,
            max_concurrent_runs: [None, None, Some(1), Some(2)][self.pick(4)],
            ..Agent::default()
        };
        let agents =
            AGENTS.iter().zip(backends).map(|(id, backend)| (id.parse().unwrap(), agent(backend)));
        TenantConfig {
            agents: agents.collect(),

            rate_limit_per_minute: 100_000,
            reply_timeout_ms: 8000,
            max_task_hours: 1,
            ..TenantConfig::default()
        }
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
        let strikes = state.faults && state.rng.f64() < chance * state.hostility;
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
            let process = Process::new(&self, Role::Sweeper);
            let engine = process.engine();
            process.live(async move { engine.sweep().await }).await;
        }
    }
}

impl State {
    pub(crate) fn is_calm(&self) -> bool {
        self.hostility == 0.0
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
