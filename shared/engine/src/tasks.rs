//! Reading a task, and no more of it than is needed.

use domain::outline::Need;
use domain::{Head, Log, Owner, TaskId, TaskKey, WriteId};

use crate::ports::Job;
use crate::retry::Retry;
use crate::store::Tail;
use crate::{Engine, ServiceError};

impl Engine {
    /// A task, whoever owns it, with only its newest entries. [`Self::fill`] reads others.
    pub async fn open(&self, key: &TaskKey) -> Result<Option<Log>, ServiceError> {
        self.without_conflict(|| self.store.tasks.open(key, self.now())).await
    }

    /// A peer's task. Another's, or one past its retention, is missing.
    pub async fn open_own(&self, owner: &Owner, id: TaskId) -> Result<Option<Log>, ServiceError> {
        let log = self.open(&TaskKey { tenant: owner.tenant.clone(), id }).await?;
        Ok(log.filter(|log| log.head.owner == *owner && self.now() < log.head.visible_until()))
    }

    /// A task with all of its entries.
    pub async fn load(&self, key: &TaskKey) -> Result<Option<Log>, ServiceError> {
        let whole =
            self.without_conflict(|| self.store.tasks.read_after(key, 0, self.now())).await?;
        Ok(whole.map(|Tail { head, write, entries, .. }| Log::new(head, write, entries)))
    }

    /// A task with all of its approvals.
    pub(crate) async fn with_approvals(&self, key: &TaskKey) -> Result<Option<Log>, ServiceError> {
        let Some(mut log) = self.open(key).await? else { return Ok(None) };
        self.fill(&mut log, Need::Approvals).await?;
        Ok(Some(log))
    }

    /// Reads the entries that `log` lacks for `need`, and returns whether there were any.
    pub async fn fill(&self, log: &mut Log, need: Need) -> Result<bool, ServiceError> {
        let mut filled = None;
        while let Some(gap) = log.gap(need) {
            if filled.as_ref() == Some(&gap) {
                return Err(ServiceError::unreadable("entries of the task are gone"));
            }
            self.store.tasks.fill(log, &gap).await?;
            filled = Some(gap);
        }
        Ok(filled.is_some())
    }

    /// Brings `log` up to date, and returns the writes that it had missed.
    pub async fn refresh(&self, log: &mut Log) -> Result<Vec<WriteId>, ServiceError> {
        let (key, seq) = (log.head.key(), log.seq());
        let tail =
            self.without_conflict(|| self.store.tasks.read_after(&key, seq, self.now())).await?;
        let mut tail = tail.ok_or_else(|| ServiceError::unreadable("the task has expired"))?;
        (log.head, log.write) = (tail.head, tail.write);
        log.append(tail.entries);
        tail.entry_writes.push(tail.write);
        Ok(tail.entry_writes)
    }

    /// Reads again after a query that saw part of a transaction.
    async fn without_conflict<T, Read>(&self, read: impl Fn() -> Read) -> Result<T, ServiceError>
    where
        Read: Future<Output = Result<T, ServiceError>>,
    {
        let mut retry = Retry::new(self);
        loop {
            match read().await {
                Err(ServiceError::Conflict) => retry.back_off(ServiceError::Conflict).await?,
                outcome => return outcome,
            }
        }
    }

    /// Wakes the worker for a task that it should have seen to by now.
    pub(crate) async fn wake_if_overdue(&self, task: &Head) {
        if task.is_overdue(self.now()) {
            self.wake(Job::run(task.key())).await;
        }
    }
}
