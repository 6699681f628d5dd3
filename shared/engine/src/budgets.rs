//! A peer's daily budgets. One that is not set costs no read and no write.

use std::time::Duration;

use domain::rate::Period;
use domain::usage::{Budgets, Day, SpentBudget};
use domain::{Owner, Time};

use crate::store::task_budget;
use crate::{Engine, ServiceError};

/// A peer with fewer tallies than this has them read at each send. With more, it is that often
/// that an instance reads this many.
const TALLIES_PER_SECOND: usize = 100;

/// The model tokens that a peer was seen to have used.
#[derive(Clone, Copy)]
pub(crate) struct TokenCount {
    day: Day,
    used: u64,
    trusted_until: Time,
}

impl Engine {
    /// The token budget, if the peer's tasks have used it up.
    pub(crate) async fn spent_tokens(
        &self,
        owner: &Owner,
        budgets: Budgets,
    ) -> Result<Option<SpentBudget>, ServiceError> {
        let Some(size) = budgets.max_tokens_per_day else { return Ok(None) };
        let (peer, now) = (owner.whole_peer(), self.now());
        // Within a day the count only rises, so a budget that was used up still is.
        let holds =
            |it: &TokenCount| it.day == Day::of(now) && (it.used >= size || now < it.trusted_until);
        let used = match self.tokens_used.get(&peer).filter(holds) {
            Some(count) => count.used,
            None => {
                let (used, tallies) =
                    self.store.usage.tokens_today(&peer.tenant, &peer.peer, now).await?;
                let trusted_until =
                    now + Duration::from_secs((tallies / TALLIES_PER_SECOND) as u64);
                self.tokens_used
                    .insert(peer, TokenCount { day: Day::of(now), used, trusted_until });
                used
            }
        };
        Ok((used >= size).then_some(SpentBudget::Tokens(size)))
    }

    /// Counts one task against the peer's budget, or returns that if it has no room.
    pub(crate) async fn spend_task(
        &self,
        owner: &Owner,
        budgets: Budgets,
    ) -> Result<Option<SpentBudget>, ServiceError> {
        let Some(size) = budgets.max_tasks_per_day else { return Ok(None) };
        let (key, now) = (task_budget(owner), self.now());
        let mut known = self.rate_windows.get(&key).unwrap_or_default().window;
        // An old copy overstates the room, and a refused write brings a new one.
        while known.room(size, Period::Day, now) > 0 {
            let is_counted;
            (is_counted, known) =
                self.store.quotas.count(&key, &known, 1, (size, Period::Day), now).await?;
            self.rate_windows.change(key.clone(), |copy| copy.window = known.clone());
            if is_counted {
                return Ok(None);
            }
        }
        Ok(Some(SpentBudget::Tasks(size)))
    }
}
