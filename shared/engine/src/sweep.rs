//! The sweep: wakes a worker for whatever is overdue, so that a lost wake-up only delays work.

use futures_util::{StreamExt, stream};

use crate::ports::Metric;
use crate::store::due_shards;
use crate::{Engine, ServiceError};

const SHARDS_AT_ONCE: usize = 8;
const WAKES_AT_ONCE: usize = 16;

impl Engine {
    /// Returns how many jobs were overdue. A shard that fails does not hold up the others.
    pub async fn sweep(&self) -> Result<usize, ServiceError> {
        let shards = stream::iter(due_shards())
            .map(|shard| async move { self.store.listings.overdue(&shard, self.now()).await });
        let (mut overdue, mut failure) = (Vec::new(), None);
        for shard in shards.buffered(SHARDS_AT_ONCE).collect::<Vec<_>>().await {
            match shard {
                Ok(jobs) => overdue.extend(jobs),
                Err(error) => failure = Some(error),
            }
        }
        // Oldest first, in case the invocation ends before the list does.
        overdue.sort_by_key(|(_, due)| *due);
        let count = overdue.len();
        if let Some((_, oldest)) = overdue.first() {
            self.ports
                .metrics
                .report(Metric::Overdue { seconds: (self.now() - *oldest).as_secs() });
            tracing::info!(count, "waking overdue work");
        }
        stream::iter(overdue).for_each_concurrent(WAKES_AT_ONCE, |(job, _)| self.wake(job)).await;
        failure.map_or(Ok(count), Err)
    }
}
