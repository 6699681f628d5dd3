//! An operator who changes the config, or removes a tenant, while peers are at work.

use std::sync::Arc;
use std::time::Duration;

use domain::Time;
use engine::control::{ControlError, Operator, Progress};
use engine::ports::{OperatorName, key_secret};
use engine::{Engine, Freshness};

use crate::process::{Process, Role};
use crate::setup::{AGENTS, PEERS, Setup, TENANTS};
use crate::world::World;

/// A config that may have been in force: from when its apply began until the next had ended.
pub(crate) struct InForce {
    pub(crate) setup: Setup,
    pub(crate) from: Time,
    pub(crate) until: Time,
}

struct Silent;

impl Progress for Silent {
    fn step(&self, _: &str, _: usize, _: usize) {}
    fn warn(&self, _: &str) {}
}

#[async_trait::async_trait]
impl OperatorName for Silent {
    async fn vouched_name(&self) -> Result<String, engine::ServiceError> {
        Ok("admin".to_owned())
    }
}

impl World {
    pub(crate) fn operator(self: &Arc<Self>, tenant: &str) -> Operator {
        let process = Process::new(self, Role::Operator);
        let (engine, tenant) = (Engine::new(process.ports()), tenant.parse().unwrap());
        Operator {
            engine,
            secrets: process,
            name: Arc::new(Silent),
            tenant,
            progress: Arc::new(Silent),
        }
    }

    /// The tenant's newest config.
    pub(crate) fn setup(&self, tenant: &str) -> Setup {
        self.state().configs.iter().rfind(|it| it.setup.tenant == tenant).unwrap().setup.clone()
    }

    pub(crate) async fn apply(self: &Arc<Self>, setup: Setup) -> Result<(), ControlError> {
        let (operator, from) = (self.operator(setup.tenant), self.now());
        self.note(format!("the operator applies {setup:?}"));
        self.state().configs.push(InForce { setup: setup.clone(), from, until: Time(u64::MAX) });
        operator.apply(&operator.plan(setup.desired()).await?).await?;
        Ok(())
    }

    fn end_configs_before(&self, tenant: &str, began: Time) {
        self.note(format!("the operator is done with {tenant}"));
        let (now, configs) = (self.now(), &mut self.state().configs);
        for earlier in configs.iter_mut().filter(|it| it.setup.tenant == tenant && it.from < began)
        {
            earlier.until = earlier.until.min(now);
        }
    }

    fn changed(&self, mut setup: Setup) -> Setup {
        let (id, peer) = (AGENTS[self.pick(3)], PEERS[self.pick(2)]);
        let Some(agent) = setup.agents.get_mut(id) else { return setup };
        let change = self.pick(7);
        match change {
            0 | 1 => agent.server += 1 + self.pick(1000),
            2 => agent.key += 1 + self.pick(1000),
            3 => agent.max_concurrent_runs = [None, Some(1), Some(3)][self.pick(3)],
            4 => drop(setup.peers.remove(peer)),
            5 => drop(setup.agents.remove(id)),
            _ => {}
        }
        // With 1, the agent moves and is taken from the peer in one apply.
        for (name, reached) in &mut setup.peers {
            if change == 5 || (*name == peer && matches!(change, 1 | 6)) {
                reached.remove(id);
            }
        }
        setup
    }

    pub(crate) async fn operate(self: Arc<Self>) {
        let tenant = TENANTS[self.pick(8) / 7];
        for _ in 0..=self.pick(3) {
            self.pause(12_000).await;
            let began = self.now();
            let (setup, rival) =
                (self.changed(self.setup(tenant)), self.changed(self.setup(tenant)));
            let outcome = match self.pick(6) {
                0 => return self.remove_tenant(tenant, rival).await,
                1 => {
                    let later = async {
                        self.pause(100).await;
                        self.apply(rival).await
                    };
                    let (first, second) = tokio::join!(biased; self.apply(setup), later);
                    self.state().count(if first.is_ok() && second.is_ok() {
                        "apply waited"
                    } else {
                        "apply refused"
                    });
                    first.or(second)
                }
                2 => {
                    let killed_at = Duration::from_millis(self.pick(150) as u64);
                    _ = tokio::time::timeout(killed_at, self.apply(setup.clone())).await;
                    self.state().count("apply cut short");
                    self.apply(setup).await
                }
                _ => self.apply(setup).await,
            };
            self.end_configs_before(tenant, began);
            self.state().require(outcome.is_ok(), || format!("an apply failed: {outcome:?}"));
            self.audit_config(tenant).await;
        }
    }

    /// Sometimes beside an apply, which then comes either before it or after it.
    async fn remove_tenant(self: &Arc<Self>, tenant: &'static str, rival: Setup) {
        let (operator, began, has_rival) = (self.operator(tenant), self.now(), self.pick(3) == 0);
        self.note(format!("the operator removes {tenant}"));
        self.state().count("tenant removal begun");
        let rival = async {
            self.pause(100).await;
            has_rival && self.apply(rival).await.is_ok()
        };
        let (removed, _) = tokio::join!(biased; operator.remove_tenant(), rival);
        if has_rival {
            return self.audit_config(tenant).await;
        }
        self.end_configs_before(tenant, began);
        let state = &mut *self.state();
        state.count("tenant removed");
        let is_left =
            state.runs.iter().any(|run| run.is_alive() && run.context.starts_with(tenant));
        let is_clean = removed.is_ok() && !(state.is_calm() && is_left);
        state.require(is_clean, || {
            format!("{tenant} was not removed with all its runs: {removed:?}")
        });
    }

    /// What is stored must be one of the files, whole: its agents, their keys and its grants.
    async fn audit_config(self: &Arc<Self>, tenant: &str) {
        let operator = self.operator(tenant);
        let config = operator.engine.config(&operator.tenant, Freshness::Current).await.unwrap();
        let peers = operator.peers().await.unwrap();
        let state = &mut *self.state();
        let is_stored = |InForce { setup, .. }: &InForce| {
            let (desired, Some(config)) = (setup.desired(), &config) else {
                return peers.is_empty();
            };
            let stored_agents =
                config.agents.iter().map(|(id, it)| (id, &it.backend, it.max_concurrent_runs));
            let stored_peers = peers.iter().map(|it| (&it.name, &it.settings.agents));
            let has_key = |(name, key): (&String, &domain::token::Token)| {
                state
                    .secrets
                    .get(&key_secret(&operator.tenant, name))
                    .is_some_and(|it| it == key.reveal())
            };
            stored_agents.eq(desired
                .config
                .agents
                .iter()
                .map(|(id, it)| (id, &it.backend, it.max_concurrent_runs)))
                && stored_peers
                    .eq(desired.peers.iter().map(|(name, it)| (name, &it.settings.agents)))
                && desired.keys.iter().all(has_key)
                && peers.iter().all(|peer| {
                    config.reachable(peer).iter().all(|id| peer.knows(&config.agents[id]))
                })
        };
        let is_whole = state.configs.iter().filter(|it| it.setup.tenant == tenant).any(is_stored);
        state.require(is_whole, || format!("{tenant} is a mix of two config files"));
    }
}
