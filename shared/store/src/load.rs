//! Reading a task: one query for the new entries and the head.

use domain::{Entry, Log, Owner, Seq, Stamp, Task, TaskId, TaskKey};

use crate::table::Range;
use crate::{Error, Job, Store, batch, keys};

/// What a task has gained after some entry.
struct Tail {
    task: Task,
    stamp: Stamp,
    entries: Vec<Entry>,
    /// Of the batches that hold those entries.
    stamps: Vec<Stamp>,
}

impl Store {
    /// A task, whoever owns it. For the worker and the operator.
    pub async fn load(&self, key: &TaskKey) -> Result<Option<Log>, Error> {
        let tail = self.read_after(key, 0).await?;
        Ok(tail.map(|Tail { task, stamp, entries, .. }| Log { task, stamp, entries }))
    }

    /// A peer's task. Another's, or one past its retention, is missing.
    pub async fn load_own(&self, owner: &Owner, id: TaskId) -> Result<Option<Log>, Error> {
        let log = self.load(&TaskKey { tenant: owner.tenant.clone(), id }).await?;
        Ok(log.filter(|log| log.task.owner == *owner && self.now() < log.task.visible_until()))
    }

    pub async fn head(&self, key: &TaskKey) -> Result<Option<Task>, Error> {
        let head = self.table.get(&keys::head(key)).await?;
        let task: Option<Task> = head.map(|item| item.parse()).transpose()?;
        Ok(task.filter(|task| self.now() < task.kept_until()))
    }

    /// Brings `log` up to date, and returns the stamps of the writes that it had missed.
    pub async fn catch_up(&self, log: &mut Log) -> Result<Vec<Stamp>, Error> {
        let tail = self.read_after(&log.task.key(), log.seq()).await?;
        let mut tail = tail.ok_or_else(|| Error::Unreadable("the task has expired".to_owned()))?;
        (log.task, log.stamp) = (tail.task, tail.stamp);
        log.entries.append(&mut tail.entries);
        tail.stamps.push(tail.stamp);
        Ok(tail.stamps)
    }

    /// Wakes the worker for a task that it should have seen to by now.
    pub async fn nudge(&self, task: &Task) {
        if task.is_overdue(self.now()) {
            self.wake(Job::run(task.key())).await;
        }
    }

    async fn read_after(&self, key: &TaskKey, seq: Seq) -> Result<Option<Tail>, Error> {
        let range = Range::between(keys::task(key), keys::batch(key, seq + 1).sk, keys::HEAD);
        let since = self.now();
        loop {
            let mut items = self.table.range(&range).await?;
            let Some(head) = items.pop_if(|item| item.key.sk == keys::HEAD) else {
                return Ok(None);
            };
            let task: Task = head.parse()?;
            if self.now() >= task.kept_until() {
                return Ok(None);
            }
            let mut tail =
                Tail { task, stamp: head.stamp, entries: Vec::new(), stamps: Vec::new() };
            // A query can see part of a transaction: entries without their head, or the reverse.
            let mut whole = true;
            for mut batch in batch::assemble(items)? {
                let next = seq + tail.entries.len() as Seq + 1;
                whole &= batch.key == keys::batch(key, next) && batch.version <= tail.task.version;
                tail.entries.append(&mut batch.entries);
                tail.stamps.push(batch.stamp);
            }
            if whole && tail.task.seq <= seq + tail.entries.len() as Seq {
                return Ok(Some(tail));
            }
            self.back_off(since, Error::Conflict).await?;
        }
    }
}
