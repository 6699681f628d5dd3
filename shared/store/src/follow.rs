use std::time::Duration;

use domain::limits::WAKE_GRACE;
use domain::{Log, Time};

use crate::{Error, Store};

const FASTEST: Duration = Duration::from_millis(25);
const SLOWEST: Duration = Duration::from_secs(1);

/// Polls a task's log, less often the longer it has been quiet.
pub struct Follower {
    pub log: Log,
    quiet_since: Time,
    nudged: Time,
    /// Whether the reader passes on each event, or only waits for the end.
    streaming: bool,
}

impl Follower {
    pub fn new(log: Log, streaming: bool, now: Time) -> Self {
        Self { log, quiet_since: now, nudged: Time(0), streaming }
    }

    /// Waits one interval, then catches up.
    pub async fn poll(&mut self, store: &Store) -> Result<(), Error> {
        // On average a reader is half an interval late: under 2% of the time that it has waited.
        let quiet = store.now() - self.quiet_since;
        let at_first = if quiet < FASTEST { FASTEST / 3 } else { FASTEST };
        tokio::time::sleep((quiet / 30).clamp(at_first, SLOWEST)).await;

        let seen = self.log.seq();
        store.catch_up(&mut self.log).await?;
        let now = store.now();
        if self.streaming && self.log.seq() > seen {
            self.quiet_since = Time(now.0 - FASTEST.as_millis() as u64);
        }
        if self.log.task.is_overdue(now) && now >= self.nudged + WAKE_GRACE {
            self.nudged = now;
            store.nudge(&self.log.task).await;
        }
        Ok(())
    }
}
