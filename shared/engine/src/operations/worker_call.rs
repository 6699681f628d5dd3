//! A worker that is started for a peer that waits, and reports to it.

use std::sync::Arc;
use std::time::Duration;

use domain::TaskKey;
use futures_util::StreamExt;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use crate::follow::Interruption;
use crate::ports::{CallError, Job, Report, Reports};
use crate::{Engine, ServiceError};

/// How long a waiting peer holds its own Lambda slot while there is none for its worker.
const THROTTLED_FOR: Duration = Duration::from_secs(2);
/// A worker reports more than once a second. After this long without a word, the log is polled.
pub(super) const SILENCE: Duration = Duration::from_secs(2);

/// It must be closed, since its worker may not have started.
pub(super) struct WorkerCall {
    engine: Arc<Engine>,
    task: TaskKey,
    stage: Stage,
    /// The worker is known to have got the job.
    has_job: bool,
}

enum Stage {
    Starting(JoinHandle<Result<Reports, CallError>>),
    Started(Reports),
    Failed,
}

/// What a reader learns next.
pub(super) enum Heard {
    Started,
    Report(Report),
    Throttled,
    /// The worker has left, or could not be reached.
    End,
}

impl WorkerCall {
    /// The call is made at once, whatever its reader does meanwhile.
    pub(super) fn start(engine: &Arc<Engine>, task: TaskKey, mut job: Job) -> Self {
        if let Job::Run { reports, .. } = &mut job {
            *reports = true;
        }
        let starting = tokio::spawn(call(engine.clone(), job).in_current_span());
        Self { engine: engine.clone(), task, stage: Stage::Starting(starting), has_job: false }
    }

    pub(super) fn is_starting(&self) -> bool {
        matches!(self.stage, Stage::Starting(_))
    }

    /// Nothing is lost if this is dropped before it is ready.
    pub(super) async fn next(&mut self) -> Heard {
        let started = match &mut self.stage {
            Stage::Starting(starting) => starting.await,
            Stage::Started(reports) => {
                let report = reports.next().await;
                self.has_job |= report.is_some();
                return report.map_or(Heard::End, Heard::Report);
            }
            Stage::Failed => return Heard::End,
        };
        let heard;
        (self.stage, heard) = match started {
            Ok(Ok(reports)) => (Stage::Started(reports), Heard::Started),
            Ok(Err(CallError::Throttled)) => (Stage::Failed, Heard::Throttled),
            _ => (Stage::Failed, Heard::End),
        };
        heard
    }

    /// Starts the worker of a task that is not the reader's own, and reads none of its reports.
    pub(super) async fn hand_over(mut self) -> Result<(), Interruption> {
        let heard = self.next().await;
        self.has_job = matches!(heard, Heard::Started);
        self.close().await;
        if matches!(heard, Heard::Throttled) { Err(Interruption::NoWorker) } else { Ok(()) }
    }

    /// Hangs up, and wakes a worker in the usual way unless this one is known to have the job.
    pub(super) async fn close(self) {
        if let Stage::Starting(starting) = &self.stage {
            starting.abort();
        }
        drop(self.stage);
        if !self.has_job {
            self.engine.wake(Job::run(self.task)).await;
        }
    }

    /// Lets a worker that is about to leave end its response, so that the connection is used again.
    pub(super) async fn close_at_its_end(mut self) {
        if self.has_job
            && let Stage::Started(reports) = std::mem::replace(&mut self.stage, Stage::Failed)
        {
            tokio::spawn(reports.count());
        }
        self.close().await;
    }
}

async fn call(engine: Arc<Engine>, job: Job) -> Result<Reports, CallError> {
    let (since, mut pause) = (engine.now(), Duration::from_millis(50));
    let error = loop {
        let left = since + THROTTLED_FOR - engine.now();
        match timeout(SILENCE, engine.ports.invoker.call(&job)).await {
            Ok(Ok(reports)) => return Ok(reports),
            Ok(Err(CallError::Throttled)) if left.is_zero() => {
                tracing::warn!("the worker is throttled, so the peer cannot wait");
                return Err(CallError::Throttled);
            }
            Ok(Err(CallError::Throttled)) => sleep(pause.min(left)).await,
            Ok(Err(CallError::Failed(error))) => break error,
            Err(_) => break ServiceError::unavailable("it did not answer in time"),
        }
        pause *= 2;
    };
    tracing::warn!(%error, "could not call the worker, so the log is polled");
    Err(CallError::Failed(error))
}
