//! Runs tasks on their backends, and calls their webhooks.
//!
//! A job says only which task to look at. What to do is read from the task, so a job that comes
//! late or twice does no harm.

mod attend;
mod credentials;
mod deliver;
mod dispatch;
mod network;

use std::sync::Arc;

use async_trait::async_trait;
use backends::{Backend, Caller, Credentials};
use domain::config::Agent;
use domain::webhook::Reach;
use domain::{AgentId, ContextId, Task, TaskId, Tenant, Time};
use protocol::{Dialect, Json, PushConfig};
use serde::{Deserialize, Serialize};
use store::{Error, Job, Store, UpdateError};
use tracing::Instrument;
use tracing::field::Empty;

pub use network::Network;

/// Everything that the worker reaches besides the store.
#[async_trait]
pub trait Outside: Send + Sync {
    fn backend(&self, agent: &Agent, credentials: &Credentials, caller: Caller)
    -> Arc<dyn Backend>;

    /// Calls a webhook. The error is safe to log.
    async fn post(
        &self,
        to: &PushConfig,
        dialect: Dialect,
        reach: Reach,
        body: Json,
    ) -> Result<(), String>;

    /// Tells the operator that an approval waits.
    async fn announce(&self, task: &Task, approval: &str);
}

/// The answer to [`Job::Probe`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub problem: Option<String>,
}

pub struct Worker {
    pub store: Store,
    outside: Arc<dyn Outside>,
    secrets: credentials::Cache,
}

impl Worker {
    pub fn new(store: Store, outside: Arc<dyn Outside>) -> Self {
        Self { store: store.patient(), outside, secrets: credentials::Cache::default() }
    }

    /// `deadline` is when the invocation is cut off.
    pub async fn handle(&self, job: Job, deadline: Time, request: &str) -> Result<Report, Error> {
        let span = match &job {
            Job::Run { task, .. } | Job::Deliver(task) => {
                tracing::info_span!("job", request, tenant = %task.tenant, task = %task.id, peer = Empty)
            }
            Job::Probe { tenant, .. } => tracing::info_span!("probe", request, %tenant),
        };
        let work = async {
            match job {
                Job::Run { task, fresh } => match self.run(&task, fresh, deadline).await {
                    // Another worker has the task now.
                    Ok(()) | Err(UpdateError::Refused(_)) => {}
                    Err(UpdateError::Store(error)) => return Err(error),
                },
                Job::Deliver(task) => self.deliver(&task, deadline).await?,
                Job::Probe { tenant, agent } => return self.probe(tenant, &agent).await,
            }
            Ok(Report::default())
        };
        work.instrument(span).await
    }

    async fn probe(&self, tenant: Tenant, id: &AgentId) -> Result<Report, Error> {
        let problem = |problem: &str| Ok(Report { problem: Some(problem.to_owned()) });
        let config = self.store.tenant(&tenant, u64::MAX).await?;
        let Some(agent) = config.as_ref().and_then(|config| config.agents.get(id)) else {
            return problem("the worker does not know this agent");
        };
        let credentials = match self.credentials(&tenant, agent, self.store.stamp().0).await {
            Ok(credentials) => credentials,
            Err(error) => return problem(&error.to_string()),
        };
        let random = self.store.random();
        let caller = Caller::of_operator(TaskId::generated(random), ContextId::generated(random));
        let failure = self.outside.backend(agent, &credentials, caller).probe().await.err();
        let secrets = credentials.secrets(&agent.backend);
        Ok(Report { problem: failure.map(|failure| failure.redacted(&secrets).to_string()) })
    }
}
