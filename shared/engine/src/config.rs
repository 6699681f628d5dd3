//! A tenant's configuration, read no more often than it must be.

use std::sync::Arc;
use std::time::Duration;

use domain::config::{Agent, TenantConfig};
use domain::{Head, Tenant, Time};

use crate::{Engine, ServiceError};

/// Running functions follow an apply within 30 s.
const CACHED_FOR: Duration = Duration::from_secs(20);

/// How old a copy of the configuration, or of a backend's key, may be.
#[derive(Clone, Copy, Debug)]
pub enum Freshness {
    /// Up to 20 s.
    Cached,
    /// The same, but not from before the apply with this revision.
    AtLeast(u64),
    /// Read now.
    Current,
}

/// A task's agent, once for each key that it has had since the task began.
pub struct TaskAgent {
    pub newest: Agent,
    /// Oldest first.
    pub older: Vec<Agent>,
    /// Of the configuration that was read.
    pub revision: u64,
}

/// A value as it was read at some time, under some revision of the configuration.
#[derive(Clone)]
pub(crate) struct Reading<T> {
    pub(crate) value: T,
    pub(crate) at: Time,
    pub(crate) revision: u64,
}

impl<T> Reading<T> {
    /// The value, if it is fresh enough.
    pub(crate) fn usable(self, freshness: Freshness, now: Time) -> Option<T> {
        let is_new_enough = match freshness {
            Freshness::Cached => true,
            Freshness::AtLeast(revision) => self.revision >= revision,
            Freshness::Current => false,
        };
        (is_new_enough && now < self.at + CACHED_FOR).then_some(self.value)
    }
}

impl Engine {
    /// Unset if there is no such tenant.
    pub async fn config(
        &self,
        tenant: &Tenant,
        freshness: Freshness,
    ) -> Result<Option<Arc<TenantConfig>>, ServiceError> {
        let now = self.now();
        if let Some(config) = self.configs.get(tenant).and_then(|it| it.usable(freshness, now)) {
            return Ok(Some(config));
        }
        let Some(config) = self.store.configs.get(tenant).await?.map(Arc::new) else {
            self.configs.remove(tenant);
            return Ok(None);
        };
        let reading = Reading { value: config.clone(), at: now, revision: config.revision };
        self.configs.insert(tenant.clone(), reading);
        Ok(Some(config))
    }

    /// Takes another process's word that this revision was current `at` that time.
    pub(crate) fn config_was_current(&self, tenant: &Tenant, revision: u64, at: Time) {
        if let Some(known) = self.configs.get(tenant).filter(|it| it.revision == revision) {
            let at = at.min(self.now()).max(known.at);
            self.configs.insert(tenant.clone(), Reading { at, ..known });
        }
    }

    /// When this process last saw this revision as the current one, if it still does.
    pub(crate) fn config_read_at(&self, tenant: &Tenant, revision: u64) -> Time {
        self.configs.get(tenant).filter(|it| it.revision == revision).map_or(Time(0), |it| it.at)
    }

    /// The agent that a task is for. Once the task has begun, that is so even if the agent has been
    /// moved or removed since.
    pub async fn agent_of(&self, task: &Head) -> Result<Option<TaskAgent>, ServiceError> {
        let tenant = &task.owner.tenant;
        let mut config = self.config(tenant, Freshness::AtLeast(task.origin.revision)).await?;
        // An apply retires an agent before it changes anything, so no cache can hide a change.
        let mut agents = if task.has_begun() { self.retired_agents(task).await? } else { vec![] };
        if !agents.is_empty() {
            config = self.config(tenant, Freshness::Current).await?;
        }
        agents.extend(config.as_ref().and_then(|it| it.agent_of(task)).cloned());
        let revision = config.map_or(0, |it| it.revision);
        Ok(agents.pop().map(|newest| TaskAgent { newest, older: agents, revision }))
    }

    /// The task's agent as it was before each later apply that changed it, oldest first.
    pub(crate) async fn retired_agents(&self, task: &Head) -> Result<Vec<Agent>, ServiceError> {
        let (id, accepted) = ((&task.owner.tenant, &task.agent), task.origin.revision);
        let mut agents = self.store.configs.retired_agents(id, accepted).await?;
        agents.retain(|agent| agent.since <= accepted);
        Ok(agents)
    }

    /// The configuration that peers are served by. A tenant that is switched off has none.
    pub async fn enabled_config(
        &self,
        tenant: &Tenant,
    ) -> Result<Option<Arc<TenantConfig>>, ServiceError> {
        Ok(self.config(tenant, Freshness::Cached).await?.filter(|config| config.enabled))
    }
}
