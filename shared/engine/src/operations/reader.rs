//! How a waiting peer learns what is stored: from its worker's reports, or else by polling the log.
//!
//! On Lambda, a reader takes one of the slots that workers need too. So it does not wait for work
//! that is overdue without calling that worker itself, and it leaves if there is no room for one.

use std::time::Duration;

use domain::limits::WAKE_GRACE;
use domain::{Log, TaskKey, Time};
use tokio::time::timeout;

use super::PeerRequest;
use super::worker_call::{Heard, SILENCE, WorkerCall};
use crate::follow::Interruption;
use crate::ports::{Job, Report};
use crate::{Follower, Interest};

/// The longest that a reader goes without a look at its token and its slot.
const LONGEST_STEP: Duration = Duration::from_secs(1);
/// How long a process that is stopping waits for a task that it does not run.
const STOP_GRACE: Duration = Duration::from_secs(5);

/// It must be closed.
pub(super) struct Reader<'a> {
    request: &'a PeerRequest,
    follower: Follower<'a>,
    worker: Option<WorkerCall>,
    heard_at: Time,
    /// When it may next look for overdue work.
    look_at: Time,
    /// The worker has said that it is about to store the task's end.
    expects_end: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        request: &'a PeerRequest,
        log: Log,
        interest: Interest,
        worker: Option<WorkerCall>,
    ) -> Self {
        let now = request.engine.now();
        // Whoever put the task in a queue has just looked at that.
        let look_at = if log.head.waits() { now + WAKE_GRACE } else { now };
        let follower = request.follower(log, interest);
        Self { request, follower, worker, heard_at: now, look_at, expects_end: false }
    }

    /// The task as last known.
    pub(super) fn log(&mut self) -> &mut Log {
        &mut self.follower.log
    }

    /// Whether the worker has said, since this was last asked, that the task is about to end.
    pub(super) fn take_notice_of_end(&mut self) -> bool {
        std::mem::take(&mut self.expects_end)
    }

    /// Waits for news, for up to about a second, while the peer's token is accepted.
    ///
    /// Every open stream holds this future, so all but its usual wait is boxed.
    pub(super) async fn advance(&mut self, deadline: Time) -> Result<(), Interruption> {
        let now = self.request.engine.now();
        if now >= deadline {
            return Err(Interruption::Deadline);
        }
        if self.worker.is_none() && self.request.engine.has_been_stopping_for(STOP_GRACE) {
            return Err(Interruption::Stopping);
        }
        if self.worker.is_none() && now >= self.look_at {
            Box::pin(self.call_overdue_worker(deadline)).await?;
        }
        match &mut self.worker {
            None => Box::pin(self.follower.advance(deadline)).await?,
            Some(worker) => match timeout(LONGEST_STEP.min(deadline - now), worker.next()).await {
                Ok(heard) => self.take(heard, deadline).await?,
                Err(_) if worker.is_starting() || now < self.heard_at + SILENCE => {}
                Err(_) => self.hang_up().await,
            },
        }
        Box::pin(self.follower.confirm_token()).await
    }

    async fn take(&mut self, heard: Heard, deadline: Time) -> Result<(), Interruption> {
        self.heard_at = self.request.engine.now();
        match heard {
            Heard::Started => {}
            Heard::Report(Report::Ending) => self.expects_end = true,
            Heard::Report(Report::Stored { after, entries, head, write }) => {
                if !self.follower.learn((after, entries), head.map(|head| (*head, write))) {
                    Box::pin(self.follower.catch_up(deadline)).await?;
                }
            }
            Heard::Throttled => return Err(Interruption::NoWorker),
            Heard::End => self.hang_up().await,
        }
        Ok(())
    }

    async fn hang_up(&mut self) {
        if let Some(worker) = self.worker.take() {
            self.look_at = self.request.engine.now() + WAKE_GRACE;
            worker.close_as_lost().await;
        }
    }

    /// Calls the task's worker if that is overdue, or the worker of one that it waits behind.
    async fn call_overdue_worker(&mut self, deadline: Time) -> Result<(), Interruption> {
        let (engine, task) = (&self.request.engine, &self.follower.log.head);
        let call = |task: TaskKey| WorkerCall::start(engine, task.clone(), Job::run(task));
        let overdue = if task.is_overdue(engine.now()) {
            Some(task.key())
        } else if task.waits() {
            self.look_at = engine.now() + WAKE_GRACE;
            engine.overdue_ahead_of(task).await.unwrap_or_default()
        } else {
            None
        };
        match overdue {
            Some(own) if own == task.key() => self.worker = Some(call(own)),
            Some(other) => call(other).close_once_started(deadline - engine.now()).await?,
            None => {}
        }
        Ok(())
    }

    /// Returns the task as last known.
    pub(super) async fn close(self) -> Log {
        match self.worker {
            Some(worker) if self.follower.log.head.lease.is_none() => {
                worker.close_at_its_end().await
            }
            Some(worker) => worker.close().await,
            None => {}
        }
        self.follower.log
    }
}
