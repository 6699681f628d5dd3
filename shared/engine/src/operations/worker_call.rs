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
    has_reported: bool,
}

enum Stage {
    Starting(JoinHandle<Result<Reports, CallError>>),
    Started(Reports),
    /// A worker has been woken in its place.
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
    pub(super) fn start(engine: &Arc<Engine>, task: TaskKey, job: Job) -> Self {
        let starting = tokio::spawn(call_or_wake(engine.clone(), job).in_current_span());
        Self { engine: engine.clone(), task, stage: Stage::Starting(starting), has_reported: false }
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
                self.has_reported |= report.is_some();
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

    /// For a task that is not the reader's own: waits for its worker to start, and reads no report.
    pub(super) async fn close_once_started(mut self, within: Duration) -> Result<(), Interruption> {
        let heard = timeout(within, self.next()).await;
        self.close().await;
        if matches!(heard, Ok(Heard::Throttled)) { Err(Interruption::NoWorker) } else { Ok(()) }
    }

    /// Hangs up. If no worker has started yet, one is woken.
    pub(super) async fn close(self) {
        if let Stage::Starting(starting) = self.stage {
            starting.abort();
            self.engine.wake(Job::run(self.task)).await;
        }
    }

    /// For a worker that says no more. If it never reported, it may have died before its claim.
    pub(super) async fn close_as_lost(self) {
        if matches!(self.stage, Stage::Started(_)) && !self.has_reported {
            self.engine.wake(Job::run(self.task)).await;
        }
    }

    /// For a worker that has given up its lease. Its response is read to the end, so that the
    /// connection is used again.
    pub(super) async fn close_at_its_end(self) {
        match self.stage {
            Stage::Started(reports) if self.has_reported => drop(tokio::spawn(reports.count())),
            _ => self.close().await,
        }
    }
}

/// The reader may be busy with another entry of its batch, so the fallback does not wait for it.
async fn call_or_wake(engine: Arc<Engine>, job: Job) -> Result<Reports, CallError> {
    let called = call(&engine, &job.clone().with_reports()).await;
    match &called {
        Ok(_) => return called,
        Err(CallError::Throttled) => {
            tracing::warn!("the worker is throttled, so the peer cannot wait")
        }
        Err(CallError::Failed(error)) => {
            tracing::warn!(%error, "could not call the worker, so the log is polled")
        }
    }
    engine.wake(job).await;
    called
}

async fn call(engine: &Engine, job: &Job) -> Result<Reports, CallError> {
    let (until, mut pause) = (engine.now() + THROTTLED_FOR, Duration::from_millis(50));
    let late = |_| CallError::Failed(ServiceError::unavailable("it did not answer in time"));
    loop {
        match timeout(SILENCE, engine.ports.invoker.call(job)).await.map_err(late)? {
            Err(CallError::Throttled) if engine.now() < until => {
                sleep(pause.min(until - engine.now())).await
            }
            called => return called,
        }
        pause *= 2;
    }
}
