//! Makes unfinished work certain: each minute it wakes the worker for whatever is overdue.

use futures_util::{StreamExt, stream};
use runtime::telemetry;
use store::{Error, Store};

const SHARDS_AT_ONCE: usize = 8;
const WAKES_AT_ONCE: usize = 16;

/// Returns how many jobs were overdue. A shard that fails does not hold up the others.
pub async fn sweep(store: &Store) -> Result<usize, Error> {
    let shards =
        stream::iter(store::due_shards()).map(|shard| async move { store.overdue(&shard).await });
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
        telemetry::metric("OverdueSeconds", (store.now() - *oldest).as_secs(), "Seconds");
        tracing::info!(count, "waking overdue work");
    }
    stream::iter(overdue).for_each_concurrent(WAKES_AT_ONCE, |(job, _)| store.wake(job)).await;
    failure.map_or(Ok(count), Err)
}
