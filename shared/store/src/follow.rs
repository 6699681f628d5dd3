use std::time::Duration;

use domain::limits::WAKE_GRACE;
use domain::{Event, Log, Time};

use crate::{Error, Store};

/// Before the first output, when every millisecond is the caller's.
const EAGER: Duration = Duration::from_millis(6);
/// While output flows, which is written only every 100 ms.
const STEADY: Duration = Duration::from_millis(25);
const SLOWEST: Duration = Duration::from_secs(1);
/// A wait shorter than this would feel a slow poll, and costs few reads.
const BRISK: Duration = Duration::from_secs(2);

/// Polls a task's log, less often the longer it has been quiet.
pub struct Follower {
    pub log: Log,
    quiet_since: Time,
    shortest: Duration,
    nudged: Time,
    /// Whether the reader passes on each event, or only waits for the end.
    streaming: bool,
}

impl Follower {
    pub fn new(log: Log, streaming: bool, now: Time) -> Self {
        Self { log, quiet_since: now, shortest: EAGER, nudged: Time(0), streaming }
    }

    /// Waits one interval, then catches up.
    pub async fn poll(&mut self, store: &Store) -> Result<(), Error> {
        let quiet = store.now() - self.quiet_since;
        tokio::time::sleep(interval(quiet).max(self.shortest)).await;

        let seen = self.log.entries.len();
        store.catch_up(&mut self.log).await?;
        let now = store.now();
        let news = &self.log.entries[seen..];
        if self.streaming && !news.is_empty() {
            self.quiet_since = now;
            if news.iter().any(|entry| matches!(entry.event, Event::Output(_))) {
                self.shortest = STEADY;
            }
        }
        if self.log.task.is_overdue(now) && now >= self.nudged + WAKE_GRACE {
            self.nudged = now;
            store.nudge(&self.log.task).await;
        }
        Ok(())
    }
}

/// A reader is on average half an interval late, which is about 1% of the time that it has waited.
fn interval(quiet: Duration) -> Duration {
    (quiet / 60).min(STEADY).max(quiet.saturating_sub(BRISK) / 40).min(SLOWEST)
}
