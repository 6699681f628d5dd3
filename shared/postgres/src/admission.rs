//! The wait for a free connection, which tells a busy database from one that is down.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use engine::ServiceError;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::pool::TIMEOUT;

/// Even a line that moves is left after this many timeouts, so that an overload cannot grow it for ever.
const MOST_TIMEOUTS: usize = 3;

pub(crate) struct Admission {
    free: Semaphore,
    answers: AtomicU64,
}

impl Admission {
    pub(crate) fn new(connections: usize) -> Self {
        Self { free: Semaphore::new(connections), answers: 0.into() }
    }

    /// First come, first served, while those ahead are answered.
    pub(crate) async fn wait(&self) -> Result<SemaphorePermit<'_>, ServiceError> {
        let mut turn = std::pin::pin!(self.free.acquire());
        for _ in 0..MOST_TIMEOUTS {
            let before = self.answers.load(Relaxed);
            match timeout(TIMEOUT, &mut turn).await {
                Ok(Ok(permit)) => return Ok(permit),
                Err(_) if self.answers.load(Relaxed) != before => {}
                _ => return Err(ServiceError::unavailable("PostgreSQL answers on no connection")),
            }
        }
        Err(ServiceError::unavailable("PostgreSQL is too busy"))
    }

    pub(crate) fn count_answer(&self) {
        self.answers.fetch_add(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_line_that_moves_is_waited_in_for_15_s_and_one_that_does_not_for_5() {
        for (is_answered, expected) in [(true, 8), (false, 3)] {
            let admission = Admission::new(1);
            let statement = async |_| {
                let _permit = admission.wait().await.ok()?;
                tokio::time::sleep(std::time::Duration::from_secs(2)).await;
                is_answered.then(|| admission.count_answer());
                Some(())
            };
            assert_eq!(join_all((0..20).map(statement)).await.iter().flatten().count(), expected);
        }
    }
}
