//! The worker in this process. Each job is a task of the runtime.

use std::sync::{Arc, Weak};

use anyhow::Result;
use async_trait::async_trait;
use backends::HttpWebhookClient;
use domain::Time;
use engine::ServiceError;
use engine::ports::{CallError, Invoker, Job, Notifier, Ports, Reports, WorkerPorts};
use engine::worker::{JobResult, Reporter, Worker};
use tokio_util::task::TaskTracker;

use crate::target::local_backends;

pub(crate) struct Workers {
    worker: Worker,
    running: TaskTracker,
}

/// The [`Invoker`] of this process, and of its worker too.
struct LocalInvoker {
    workers: Weak<Workers>,
    successor: Option<Arc<dyn Invoker>>,
}

impl Workers {
    pub(super) fn new(
        ports: Ports,
        notifier: Arc<dyn Notifier>,
        own_url: String,
        successor: Option<Arc<dyn Invoker>>,
    ) -> Result<Arc<Self>> {
        let (backends, webhooks) =
            (Arc::new(local_backends()?), Arc::new(HttpWebhookClient::default()));
        Ok(Arc::new_cyclic(|workers| {
            let invoker = Arc::new(LocalInvoker { workers: workers.clone(), successor });
            let worker = Worker::new(
                Ports { invoker, ..ports },
                WorkerPorts {
                    issuers: backends.clone(),
                    approvers: backends.clone(),
                    backends,
                    webhooks,
                    notifier,
                    own_url,
                },
            );
            Self { worker, running: TaskTracker::new() }
        }))
    }

    /// With the invoker that starts jobs here.
    pub(super) fn ports(&self) -> Ports {
        self.worker.engine.ports.clone()
    }

    pub(crate) async fn run(
        &self,
        job: Job,
        reporter: Reporter,
    ) -> Result<JobResult, ServiceError> {
        self.worker.handle(job, reporter, Time::NEVER, &uuid::Uuid::new_v4().to_string()).await
    }

    fn spawn(self: Arc<Self>, job: Job, reporter: Reporter) {
        self.running.clone().spawn(async move {
            if let Err(error) = self.run(job, reporter).await {
                tracing::error!(%error, "the worker failed");
            }
        });
    }

    pub(super) fn count(&self) -> usize {
        self.running.len()
    }

    /// Returns when each run has been handed over or has ended.
    pub(super) async fn stop(&self) {
        self.worker.engine.stop();
        tracing::info!(
            jobs = self.count(),
            "stopping when the runs that cannot be handed over have ended; a second signal stops at once"
        );
        self.running.close();
        self.running.wait().await;
    }
}

impl LocalInvoker {
    fn open_workers(&self) -> Option<Arc<Workers>> {
        self.workers.upgrade().filter(|it| !it.worker.engine.is_stopping())
    }
}

#[async_trait]
impl Invoker for LocalInvoker {
    async fn invoke(&self, job: &Job) -> Result<(), ServiceError> {
        match (self.open_workers(), &self.successor) {
            (Some(workers), _) => workers.spawn(job.clone(), Reporter::default()),
            (None, Some(successor)) => successor.invoke(job).await?,
            (None, None) => {}
        }
        Ok(())
    }

    async fn call(&self, job: &Job) -> Result<Reports, CallError> {
        let stopping = || CallError::Failed(ServiceError::unavailable("this server is stopping"));
        let (reporter, reports) = Reporter::with_reader();
        self.open_workers().ok_or_else(stopping)?.spawn(job.clone(), reporter);
        Ok(reports)
    }
}
