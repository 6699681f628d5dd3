use std::time::Duration;

use domain::limits::WAKE_GRACE;
use domain::{Log, Time};

use crate::{Error, Store};

/// Before the first output, when every millisecond is the caller's.
const EAGER: Duration = Duration::from_millis(6);
/// While output flows, which is written only every 100 ms.
const STEADY: Duration = Duration::from_millis(25);
const SLOWEST: Duration = Duration::from_secs(1);
/// A reader is on average half an interval late, which is under 1% of the time that it has waited.
const QUIET_PER_INTERVAL: u32 = 60;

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
        tokio::time::sleep((quiet / QUIET_PER_INTERVAL).clamp(self.shortest, SLOWEST)).await;

        let seen = self.log.seq();
        store.catch_up(&mut self.log).await?;
        let now = store.now();
        if self.streaming && self.log.seq() > seen {
            (self.quiet_since, self.shortest) = (now, STEADY);
        }
        if self.log.task.is_overdue(now) && now >= self.nudged + WAKE_GRACE {
            self.nudged = now;
            store.nudge(&self.log.task).await;
        }
        Ok(())
    }
}
