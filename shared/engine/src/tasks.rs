//! Reading, creating and changing a task: the store's operations, tried until they hold.
//!
//! A change is drafted, committed on condition that nothing else has changed, and otherwise
//! drafted again on what has. Then whoever it concerns is woken.

use domain::config::{Agent, TenantConfig};
use domain::limits::QUEUED_PER_CONTEXT;
use domain::{
    Draft, Head, Log, NewTask, Owner, Phase, Refusal, Seq, TaskId, TaskKey, Time, WriteId,
};
use futures_util::future::join_all;

use crate::ports::Job;
use crate::store::{Attempt, ExtraWrite, QueueAndDuplicate, Tail};
use crate::{Engine, ServiceError, UpdateError};

/// What became of a [`NewTask`].
pub(crate) enum Created {
    New(Log),
    /// The same message has already started this task.
    Duplicate(Log),
    ContextFull,
}

impl Engine {
    /// A task, whoever owns it. For the worker and the operator.
    pub async fn load(&self, key: &TaskKey) -> Result<Option<Log>, ServiceError> {
        let tail = self.read_after(key, 0).await?;
        Ok(tail.map(|Tail { head, write, entries, .. }| Log { head, write, entries }))
    }

    /// A peer's task. Another's, or one past its retention, is missing.
    pub async fn load_own(&self, owner: &Owner, id: TaskId) -> Result<Option<Log>, ServiceError> {
        let log = self.load(&TaskKey { tenant: owner.tenant.clone(), id }).await?;
        Ok(log.filter(|log| log.head.owner == *owner && self.now() < log.head.visible_until()))
    }

    /// Brings `log` up to date, and returns the writes that it had missed.
    pub async fn refresh(&self, log: &mut Log) -> Result<Vec<WriteId>, ServiceError> {
        let tail = self.read_after(&log.head.key(), log.seq()).await?;
        let mut tail = tail.ok_or_else(|| ServiceError::unreadable("the task has expired"))?;
        (log.head, log.write) = (tail.head, tail.write);
        log.entries.append(&mut tail.entries);
        tail.entry_writes.push(tail.write);
        Ok(tail.entry_writes)
    }

    async fn read_after(&self, key: &TaskKey, seq: Seq) -> Result<Option<Tail>, ServiceError> {
        let since = self.now();
        loop {
            match self.store.tasks.read_after(key, seq, self.now()).await {
                Err(ServiceError::Conflict) => self.back_off(since, ServiceError::Conflict).await?,
                outcome => return outcome,
            }
        }
    }

    /// Stores a task and wakes its worker. `found` is passed in so that the caller can read it
    /// while it waits for its own permission to write.
    pub(crate) async fn create(
        &self,
        new: &NewTask,
        settings: (&TenantConfig, &Agent),
        mut found: QueueAndDuplicate,
    ) -> Result<Created, ServiceError> {
        let (since, write) = (self.now(), WriteId(self.ports.random.id()));
        let key = TaskKey { tenant: new.owner.tenant.clone(), id: new.id };
        let (log, jobs) = loop {
            if let Some(first) = found.first_task(self.now())
                && let Some(log) = self.load_own(&new.owner, first).await?
            {
                self.wake_if_overdue(&log.head).await;
                return Ok(Created::Duplicate(log));
            }
            if found.queued() >= QUEUED_PER_CONTEXT {
                return Ok(Created::ContextFull);
            }
            match self.store.tasks.insert(new, settings, found, write, self.now()).await {
                Ok(inserted) => break inserted,
                Err(error) => self.back_off(since, error).await?,
            }
            // The queue is read first: if the write did happen, it must not be joined twice.
            found = self.store.tasks.read_queue_and_duplicate(new).await?;
            if let Some(log) = self.load(&key).await? {
                break (log, vec![Job::run(key)]);
            }
        };
        self.wake_all(jobs).await;
        Ok(Created::New(log))
    }

    /// Applies `change` exactly once, to the task as it then is, and leaves that task in `log`.
    pub async fn update<T>(
        &self,
        log: &mut Log,
        change: impl FnMut(&mut Draft) -> Result<T, Refusal>,
    ) -> Result<T, UpdateError> {
        self.update_with(log, None, change).await
    }

    /// [`Self::update`], with another write in the same transaction.
    pub(crate) async fn update_with<T>(
        &self,
        log: &mut Log,
        extra: Option<ExtraWrite<'_>>,
        mut change: impl FnMut(&mut Draft) -> Result<T, Refusal>,
    ) -> Result<T, UpdateError> {
        let since = self.now();
        let mut attempt = Attempt { write: WriteId(self.ports.random.id()), is_first: true, extra };
        loop {
            let mut draft = Draft::of(log, self.now());
            let result = change(&mut draft)?;
            let mut jobs = jobs_after(&log.head, &draft);
            let has_happened = match self.store.tasks.commit(log, draft, &attempt, &mut jobs).await
            {
                Ok(()) => true,
                Err(error) => self.happened_anyway(log, attempt.write, error, since).await?,
            };
            if has_happened {
                self.wake_all(jobs).await;
                return Ok(result);
            }
            attempt.is_first = false;
        }
    }

    /// A write that reports failure may have happened. Reading the task again tells.
    async fn happened_anyway(
        &self,
        log: &mut Log,
        write: WriteId,
        mut error: ServiceError,
        since: Time,
    ) -> Result<bool, ServiceError> {
        loop {
            self.back_off(since, error).await?;
            match self.refresh(log).await {
                Ok(missed) => return Ok(missed.contains(&write)),
                Err(next) => error = next,
            }
        }
    }

    /// Wakes the worker for a task that it should have seen to by now.
    pub(crate) async fn wake_if_overdue(&self, task: &Head) {
        if task.is_overdue(self.now()) {
            self.wake(Job::run(task.key())).await;
        }
    }

    async fn wake_all(&self, jobs: Vec<Job>) {
        join_all(jobs.into_iter().map(|job| self.wake(job))).await;
    }
}

/// The work that a change makes for this task's worker and webhooks.
fn jobs_after(before: &Head, draft: &Draft) -> Vec<Job> {
    let after = &draft.head;
    let answered = before.pause().is_some() && matches!(after.phase, Phase::Ready(_));
    let must_stop = after.cancel_requested && !before.cancel_requested;
    let has_news = draft.entries.iter().any(|entry| entry.event.is_urgent());
    let run = ((answered || must_stop) && !after.is_held(draft.now)).then(|| Job::run(after.key()));
    let deliver = (has_news && after.webhooks > 0).then(|| Job::Deliver(after.key()));
    run.into_iter().chain(deliver).collect()
}
