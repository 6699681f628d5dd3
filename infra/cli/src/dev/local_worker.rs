//! The worker in this process, which ingress starts without Lambda's API in between.

use std::sync::Arc;

use async_trait::async_trait;
use engine::ServiceError;
use engine::ports::{CallError, Invoker, Job, Reports};
use engine::worker::{JobResult, Reporter, Worker};

use super::functions::TIMEOUT;

#[derive(Clone)]
pub(super) struct LocalWorker(pub(super) Arc<Worker>);

impl LocalWorker {
    pub(super) async fn run(
        &self,
        job: Job,
        reporter: Reporter,
    ) -> Result<JobResult, ServiceError> {
        let (deadline, id) = (self.0.engine.now() + TIMEOUT, uuid::Uuid::new_v4().to_string());
        self.0.handle(job, reporter, deadline, &id).await
    }

    fn spawn(&self, job: Job, reporter: Reporter) {
        let worker = self.clone();
        tokio::spawn(async move {
            if let Err(error) = worker.run(job, reporter).await {
                tracing::error!(%error, "the worker failed");
            }
        });
    }
}

#[async_trait]
impl Invoker for LocalWorker {
    async fn invoke(&self, job: &Job) -> Result<(), ServiceError> {
        self.spawn(job.clone(), Reporter::default());
        Ok(())
    }

    async fn call(&self, job: &Job) -> Result<Reports, CallError> {
        let (reporter, reports) = Reporter::with_reader();
        self.spawn(job.clone(), reporter);
        Ok(reports)
    }
}
