//! The worker: takes a [`Job`], and runs a task, calls its webhooks or announces its approval.

mod credentials;
mod issuers;
mod notify;
mod reporter;
mod runner;
mod session;
mod webhooks;

use domain::limits::LEASE;
use domain::token::Token;
use domain::trace::Span;
use domain::{AgentId, ContextId, TaskId, Tenant, Time};
use serde::{Deserialize, Serialize};
use tracing::Instrument;
use tracing::field::Empty;

pub use self::reporter::Reporter;
use crate::cache::Cache;
use crate::config::Reading;
use crate::ports::table::FORMAT;
use crate::ports::{Caller, Job, Ports, WorkerPorts};
use crate::{Engine, Freshness, ServiceError, UpdateError};

/// What a job returns. Only [`Job::Probe`] and [`Job::FetchKeys`] can have a problem to report.
#[derive(Debug, Serialize, Deserialize)]
pub struct JobResult {
    pub problem: Option<String>,
    /// The newest format that the worker reads. One that reads only format 1 does not say.
    pub format: Option<u64>,
}

/// Takes any number of jobs, also at once.
pub struct Worker {
    pub engine: Engine,
    ports: WorkerPorts,
    /// Backends' keys, by the names of their secrets.
    keys: Cache<String, Reading<Token>>,
}

impl Worker {
    pub fn new(engine_ports: Ports, ports: WorkerPorts) -> Self {
        // No peer waits on a worker's write. One that holds a run tries for longer still.
        let engine = Engine { retry_for: LEASE, ..Engine::new(engine_ports) };
        Self { engine, ports, keys: Cache::default() }
    }

    /// `deadline` is when the invocation is cut off, and `request` its id for the logs.
    pub async fn handle(
        &self,
        job: Job,
        reporter: Reporter,
        deadline: Time,
        request: &str,
    ) -> Result<JobResult, ServiceError> {
        let span = match &job {
            Job::Run { task, .. } | Job::Deliver(task) | Job::Notify(task) | Job::Trace(task) => {
                tracing::info_span!("job", request, tenant = %task.tenant, task = %task.id, peer = Empty)
            }
            Job::Probe { tenant, .. } => tracing::info_span!("probe", request, %tenant),
            Job::FetchKeys { tenant, issuer, .. } => {
                tracing::info_span!("keys", request, %tenant, %issuer)
            }
        };
        let work = async {
            match job {
                Job::Run { task, new, .. } => {
                    match self.run(&task, new, reporter, deadline).await {
                        // Another worker has the task now.
                        Ok(()) | Err(UpdateError::Refused(_)) => {}
                        Err(UpdateError::Service(error)) => return Err(error),
                    }
                }
                Job::Deliver(task) => Box::pin(self.deliver(&task, deadline)).await?,
                Job::Notify(task) => Box::pin(self.notify(&task, deadline)).await?,
                Job::Trace(task) => {
                    let log = Box::pin(self.engine.with_approvals(&task)).await?;
                    self.engine.record_spans(log.iter().flat_map(Span::of_end));
                }
                Job::Probe { tenant, agent } => {
                    return Box::pin(self.probe(&tenant, &agent)).await;
                }
                Job::FetchKeys { tenant, issuer, forced } => {
                    return Box::pin(self.fetch_keys(&tenant, &issuer, forced)).await;
                }
            }
            Ok(None)
        };
        Ok(JobResult { problem: work.instrument(span).await?, format: Some(FORMAT) })
    }

    /// What is wrong with an agent's address or key, if anything.
    async fn probe(&self, tenant: &Tenant, id: &AgentId) -> Result<Option<String>, ServiceError> {
        let config = self.engine.config(tenant, Freshness::Current).await?;
        let Some(agent) = config.as_ref().and_then(|config| config.agents.get(id)) else {
            return Ok(Some("the worker does not know this agent".to_owned()));
        };
        let credentials = match self.credentials(tenant, agent, Freshness::Current).await {
            Ok(credentials) => credentials,
            Err(error) => return Ok(Some(error.to_string())),
        };
        let random = self.engine.random();
        let caller = Caller::of_operator(TaskId::generated(random), ContextId::generated(random));
        let backend = self.ports.backends.open(&agent.backend, &credentials, caller);
        let failure = backend.probe().await.err();
        Ok(failure.map(|it| it.redacted(&credentials.secrets(&agent.backend)).to_string()))
    }
}
