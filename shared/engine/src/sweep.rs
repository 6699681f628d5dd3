//! The sweep: wakes a worker for whatever is overdue, so that a lost wake-up only delays work.

use std::collections::BTreeMap;
use std::time::Duration;

use domain::Time;
use domain::queue::QueueId;
use futures_util::{StreamExt, stream};

use crate::ports::{Job, Metric};
use crate::store::{Overdue, due_shards};
use crate::{Engine, ServiceError};

const READS_AT_ONCE: usize = 8;
const WAKE_FOR: Duration = Duration::from_secs(45);
const LOOK_FOR: Duration = Duration::from_secs(20);

/// How much of a backlog one sweep wakes.
#[derive(Clone, Copy)]
pub struct SweepLimits {
    pub wakes_per_second: usize,
    /// A run may keep its worker for minutes. What is left after these waits for the next sweep.
    pub runs: usize,
}

impl SweepLimits {
    /// After an outage, waking all that is overdue at once would take every slot of the account.
    pub const LAMBDA: Self = Self { wakes_per_second: 20, runs: 200 };
}

impl Engine {
    /// Returns how many jobs were overdue. A read that fails does not hold up the others.
    pub async fn sweep(&self, limits: SweepLimits) -> Result<usize, ServiceError> {
        let (began, mut failure) = (self.now(), None);
        let (mut jobs, mut queues) = (Vec::new(), BTreeMap::new());
        let shards = stream::iter(due_shards())
            .map(|shard| async move { self.store.listings.overdue(&shard, self.now()).await });
        for shard in shards.buffered(READS_AT_ONCE).collect::<Vec<_>>().await {
            for (overdue, due) in shard.map_err(|error| failure = Some(error)).unwrap_or_default() {
                match overdue {
                    Overdue::Job(job) => jobs.push((job, due)),
                    Overdue::Waiter(queue) => {
                        let oldest = queues.entry(queue).or_insert(due);
                        *oldest = due.min(*oldest);
                    }
                }
            }
        }

        // Each sweep starts elsewhere, in case there are more queues than it has time for.
        let mut queues: Vec<_> = queues.into_iter().collect();
        let start = self.random() as usize % queues.len().max(1);
        queues.rotate_left(start);
        let looks = stream::iter(queues).map(|(queue, oldest)| self.stalled(queue, oldest));
        let looks = looks.buffered(READS_AT_ONCE).take_until(tokio::time::sleep(LOOK_FOR));
        for look in looks.collect::<Vec<_>>().await {
            jobs.extend(look.map_err(|error| failure = Some(error)).unwrap_or_default());
        }

        jobs.sort_by_key(|(_, due)| *due);
        let count = jobs.len();
        if let Some((_, oldest)) = jobs.first() {
            let seconds = (self.now() - *oldest).as_secs();
            self.ports.metrics.report(Metric::Overdue { seconds });
            tracing::info!(count, "waking overdue work");
        }
        let (runs, deliveries): (Vec<_>, Vec<_>) =
            jobs.into_iter().map(|(job, _)| job).partition(|job| matches!(job, Job::Run { .. }));
        let mut jobs = runs.into_iter().take(limits.runs).chain(deliveries).peekable();
        loop {
            self.wake_all(jobs.by_ref().take(limits.wakes_per_second).collect()).await;
            if jobs.peek().is_none() || self.now() >= began + WAKE_FOR {
                return failure.map_or(Ok(count), Err);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// The job that a queue has lost, and since when at most. Its `oldest` waiter came then.
    /// The sweeper may not read tasks, so it takes the queue as it is stored.
    async fn stalled(
        &self,
        id: QueueId,
        oldest: Time,
    ) -> Result<Option<(Job, Time)>, ServiceError> {
        let queue = self.store.queues.read(&id, self.capacity(&id).await?, 1, self.now()).await?;
        let stalled = queue.stalled_waiter(oldest, self.now());
        Ok(stalled.map(|(task, since)| (Job::run(id.task(task)), since)))
    }
}
