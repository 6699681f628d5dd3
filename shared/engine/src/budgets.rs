//! A peer's daily budgets. One that is not set costs no read and no write.

use std::time::Duration;

use domain::rate::{Period, Window, WindowCopy};
use domain::usage::{Budgets, Day, SpentBudget};
use domain::{Owner, Time};

use crate::store::task_budget;
use crate::{Engine, ServiceError};

/// An instance reads a peer's tallies at each send, but keeps their sum for a second for each this many.
const TALLIES_PER_SECOND: usize = 100;
/// How long an instance refuses by its own copy of a count. Another may have given a task back.
const SPENT_FOR: Duration = Duration::from_secs(2);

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
                let (usage, tallies) = self.store.usage.today(owner, now).await?;
                let used = usage.budgeted_tokens();
                let trusted_until =
                    now + Duration::from_secs((tallies / TALLIES_PER_SECOND) as u64);
                self.tokens_used
                    .insert(peer, TokenCount { day: Day::of(now), used, trusted_until });
                used
            }
        };
        Ok((used >= size).then_some(SpentBudget::Tokens(size)))
    }

    /// Counts one task against the peer's budget of `size`, and returns whether that had room.
    pub(crate) async fn spend_task(
        &self,
        owner: &Owner,
        size: u64,
        now: Time,
    ) -> Result<bool, ServiceError> {
        let (key, quotas) = (task_budget(owner), &self.store.quotas);
        let WindowCopy { mut window, read_at, .. } =
            self.rate_windows.get(&key).unwrap_or_default();
        let has_room = |window: &Window| window.room(size, Period::Day, now) > 0;
        // A peer's first budget takes in the day's earlier tasks. They are read before the very
        // first count, so that none is among them that has been counted.
        let earlier = match window.total {
            0 => self.store.usage.today(owner, now).await?.0.tasks(),
            _ => 0,
        };
        // A write that is refused brings a newer copy.
        let (mut is_current, mut is_counted) = (now < read_at + SPENT_FOR, false);
        while !is_counted && (has_room(&window) || !is_current) {
            (is_counted, window) = quotas.count(&key, &window, 1, (size, Period::Day), now).await?;
            if is_counted && window.total == 1 && earlier > 0 {
                is_counted = earlier < size;
                let more = earlier as i64 - i64::from(!is_counted);
                window = quotas.correct_tasks(owner, more, now).await?;
            }
            self.keep_count(owner, window.clone(), now);
            is_current = true;
        }
        Ok(is_counted)
    }

    /// For a task that was counted `at` that time, and then not stored.
    pub(crate) async fn give_task_back(&self, owner: &Owner, at: Time) {
        let now = self.now();
        if Day::of(at) == Day::of(now)
            && let Ok(window) = self.store.quotas.correct_tasks(owner, -1, now).await
        {
            self.keep_count(owner, window, now);
        }
    }

    fn keep_count(&self, owner: &Owner, window: Window, now: Time) {
        self.rate_windows
            .change(task_budget(owner), |copy| (copy.window, copy.read_at) = (window, now));
    }
}
