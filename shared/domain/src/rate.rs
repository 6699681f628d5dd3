//! A sliding minute, or a day, that many instances share through one counter.
//!
//! The counter only rises, and each second with calls leaves a mark of where it stood. The calls
//! of the last minute are the counter less the newest mark older than that. A stale copy can only
//! understate that mark, so a write conditioned on [`Window::ceiling`] never admits too many.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Time;
use crate::usage::Day;

const SECONDS: u64 = 60;
/// The calls that one instance may admit before it counts them.
const MOST_UNCOUNTED: u64 = 10;
/// How long a copy of a window may stand in for a count.
const COPY_TRUSTED_FOR: Duration = Duration::from_secs(10);

/// What a limit is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Period {
    /// The last 60 s, with a mark for each second.
    Minute,
    /// Today in UTC, with a mark for each day.
    Day,
}

impl Period {
    /// The mark that a call leaves.
    pub fn mark(self, now: Time) -> u64 {
        if self == Self::Minute { now.seconds() } else { Day::of(now).0 }
    }

    /// The oldest mark whose calls still count.
    fn first_mark(self, now: Time) -> u64 {
        self.mark(now).saturating_sub(if self == Self::Minute { SECONDS } else { 0 })
    }
}

/// One peer's counter and its marks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Window {
    /// Every request that was ever counted.
    pub total: u64,
    /// The total after the last call in each second, or day.
    pub marks: BTreeMap<u64, u64>,
}

impl Window {
    fn lapsed(&self, period: Period, now: Time) -> impl DoubleEndedIterator<Item = (&u64, &u64)> {
        self.marks.range(..period.first_mark(now))
    }

    /// The highest total that `limit` allows now.
    pub fn ceiling(&self, limit: u64, period: Period, now: Time) -> u64 {
        self.lapsed(period, now).map(|(_, total)| *total).max().unwrap_or(0) + limit
    }

    /// How many more requests `limit` allows now.
    pub fn room(&self, limit: u64, period: Period, now: Time) -> u64 {
        self.ceiling(limit, period, now).saturating_sub(self.total)
    }

    /// Seconds whose marks a higher one has made useless; no more than fit in one update.
    pub fn spent_marks(&self, period: Period, now: Time) -> Vec<u64> {
        let floor = self.ceiling(0, period, now);
        self.lapsed(period, now)
            .filter(|(_, total)| **total < floor)
            .map(|(second, _)| *second)
            .take(100)
            .collect()
    }

    /// Seconds until there is room for one call in the minute.
    pub fn retry_after(&self, limit: u64, now: Time) -> u64 {
        let freeing = self.marks.iter().find(|(_, total)| **total + limit > self.total);
        let free_at = freeing.map_or(0, |(second, _)| second + SECONDS + 1);
        free_at.saturating_sub(now.seconds()).clamp(1, SECONDS + 1)
    }
}

/// What one instance knows of a window.
#[derive(Clone, Debug, Default)]
pub struct WindowCopy {
    pub window: Window,
    pub read_at: Time,
    /// Calls that were admitted since, and are yet to be counted.
    uncounted: u64,
}

impl WindowCopy {
    /// Admits `calls` to be counted later, if the peer is far from its limit. So in a burst, each
    /// instance can admit that many too many.
    pub fn admit_uncounted(&mut self, calls: u64, limit: u64, now: Time) -> bool {
        let is_admitted = now < self.read_at + COPY_TRUSTED_FOR
            && self.window.room(limit, Period::Minute, now) > limit / 2
            && self.uncounted + calls <= MOST_UNCOUNTED.min(limit / SECONDS);
        self.uncounted += if is_admitted { calls } else { 0 };
        is_admitted
    }

    /// The calls to count with the next ones, unless they have left the window by now.
    pub fn take_uncounted(&mut self, now: Time) -> u64 {
        let uncounted = std::mem::take(&mut self.uncounted);
        if now < self.read_at + Duration::from_secs(SECONDS) { uncounted } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_leave_the_window_a_minute_after_they_came() {
        let window = Window { total: 35, marks: [(10, 2), (20, 5), (100, 15), (130, 35)].into() };
        assert_eq!(window.room(30, Period::Minute, Time(160_999)), 0);
        assert_eq!(window.retry_after(30, Time(140_000)), 21);
        assert_eq!(window.room(30, Period::Minute, Time(161_000)), 10);
        assert_eq!(window.room(30, Period::Minute, Time(191_000)), 30);
        assert_eq!(window.spent_marks(Period::Minute, Time(161_000)), [10, 20]);
        let neglected = Window { total: 999, marks: (0..999).map(|n| (n, n)).collect() };
        assert_eq!(neglected.spent_marks(Period::Minute, Time(9_000_000)).len(), 100);
    }

    #[test]
    fn a_days_calls_leave_the_window_at_midnight() {
        let window = Window { total: 35, marks: [(8, 2), (9, 5), (10, 35)].into() };
        assert_eq!(window.room(30, Period::Day, Day(10).end() - Duration::from_millis(1)), 0);
        assert_eq!(window.room(30, Period::Day, Day(10).end()), 30);
        assert_eq!(window.spent_marks(Period::Day, Day(11).start()), [8, 9]);
    }
}
