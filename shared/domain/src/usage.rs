//! What tasks have used, and a peer's daily budgets.

use std::fmt;
use std::ops::AddAssign;
use std::str::FromStr;
use std::time::Duration;

use protocol::{Error, ErrorKind, State};
use serde::{Deserialize, Serialize};

use crate::config::{Peer, TenantConfig, is_default};
use crate::limits::DAY_MS;
use crate::{Head, Time};

/// A day in UTC, counted from 1970 and written as `2027-01-31`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Day(pub u64);

impl Day {
    pub fn of(time: Time) -> Self {
        Self(time.0 / DAY_MS)
    }

    pub fn start(self) -> Time {
        Time(self.0 * DAY_MS)
    }

    /// The start of the next day.
    pub fn end(self) -> Time {
        Self(self.0 + 1).start()
    }
}

impl fmt::Display for Day {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.start().to_string()[..10])
    }
}

impl FromStr for Day {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let start = format!("{text}T00:00:00Z").parse();
        start.map(Self::of).map_err(|_| "expected a day such as 2027-01-31")
    }
}

impl From<Day> for String {
    fn from(day: Day) -> Self {
        day.to_string()
    }
}

impl TryFrom<String> for Day {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// A model's tokens, as a backend reports them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelTokens {
    pub input: u64,
    pub output: u64,
    /// Some servers count cached or reasoning tokens only here.
    pub total: u64,
}

impl ModelTokens {
    fn combined(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            input: combine(self.input, other.input),
            output: combine(self.output, other.output),
            total: combine(self.total, other.total),
        }
    }

    /// The sum of those that are known, if any is.
    pub fn sum(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        one.into_iter().chain(other).reduce(|sum, it| sum.combined(it, u64::saturating_add))
    }
}

/// What some tasks have used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Usage {
    pub completed: u64,
    pub failed: u64,
    pub canceled: u64,
    pub rejected: u64,
    /// The time that counts toward `timeoutMs`, so not that in a queue or a pause.
    pub run_ms: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub tokens: Option<ModelTokens>,
    /// Tasks that reached their agent, and ended without a word of their tokens.
    pub with_unknown_tokens: u64,
    /// See [`Head::estimated_tokens`].
    #[serde(skip_serializing_if = "is_default")]
    pub estimated_tokens: u64,
}

impl Usage {
    /// What a commit adds, if it ends the task or stops its clock. A new task has no `before`.
    pub fn of_change(before: Option<&Head>, after: &Head, now: Time) -> Option<Self> {
        if before.is_some_and(|it| it.state.is_terminal()) {
            return None;
        }
        let has_ended = after.state.is_terminal();
        let stopped_clock = before
            .and_then(|it| it.run_deadline)
            .filter(|deadline| has_ended || after.run_deadline != Some(*deadline));
        // A task whose worker has died may be seen to long after its deadline.
        let run_ms = stopped_clock.map_or(0, |deadline| {
            after.timeout_ms.saturating_sub((deadline - now).as_millis() as u64)
        });
        let counted = before.and_then(|it| it.tokens);
        let tokens = after.tokens.filter(|it| counted != Some(*it));
        let has_run = before.is_some_and(Head::has_begun);
        let usage = Self {
            completed: (after.state == State::Completed).into(),
            failed: (after.state == State::Failed).into(),
            canceled: (after.state == State::Canceled).into(),
            rejected: (after.state == State::Rejected).into(),
            run_ms,
            tokens: tokens.map(|it| it.combined(counted.unwrap_or_default(), u64::saturating_sub)),
            with_unknown_tokens: (has_ended && has_run && after.tokens.is_none()).into(),
            estimated_tokens: after.estimated_tokens,
        };
        (usage != Self::default()).then_some(usage)
    }

    /// What counts toward `maxTokensPerDay`.
    pub fn budgeted_tokens(&self) -> u64 {
        self.tokens.map_or(0, |it| it.total).saturating_add(self.estimated_tokens)
    }

    pub fn tasks(&self) -> u64 {
        self.completed + self.failed + self.canceled + self.rejected
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.completed += more.completed;
        self.failed += more.failed;
        self.canceled += more.canceled;
        self.rejected += more.rejected;
        self.run_ms += more.run_ms;
        self.tokens = ModelTokens::sum(self.tokens, more.tokens);
        self.with_unknown_tokens += more.with_unknown_tokens;
        self.estimated_tokens += more.estimated_tokens;
    }
}

/// What a peer may use in a day. Unset is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Budgets {
    #[serde(skip_serializing_if = "is_default")]
    pub max_tasks_per_day: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_tokens_per_day: Option<u64>,
}

impl Budgets {
    /// The peer's own, or else the tenant's.
    pub fn of(peer: &Peer, config: &TenantConfig) -> Self {
        peer.settings.budgets.or(config.budgets)
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            max_tasks_per_day: self.max_tasks_per_day.or(other.max_tasks_per_day),
            max_tokens_per_day: self.max_tokens_per_day.or(other.max_tokens_per_day),
        }
    }
}

/// A budget that is used up, with its size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpentBudget {
    Tasks(u64),
    Tokens(u64),
}

impl SpentBudget {
    /// What the peer is told.
    pub fn refusal(self, now: Time) -> Error {
        let budget = match self {
            Self::Tasks(size) => format!("tasks (maxTasksPerDay: {size})"),
            Self::Tokens(size) => format!("model tokens (maxTokensPerDay: {size})"),
        };
        let reset = Day::of(now).end();
        ErrorKind::Exhausted
            .because(format!(
                "The peer has used its daily budget of {budget}; it resets at {reset}"
            ))
            .retry_after_secs((reset + Duration::from_millis(999) - now).as_secs())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::BackendConfig;
    use crate::fixtures::{at, new_log};
    use crate::run::{PauseRequest, PauseRequestKind};
    use crate::{Draft, Ending, Log, PausePolicy};

    /// The task after `change` at second `now`, and what that adds to `total`.
    fn step(log: Log, now: u64, total: &mut Usage, change: impl FnOnce(&mut Draft)) -> Log {
        let before = log.head.clone();
        let log = log.with(now, change);
        *total += Usage::of_change(Some(&before), &log.head, at(now)).unwrap_or_default();
        log
    }

    #[test]
    fn a_task_counts_once_and_its_time_in_queues_and_pauses_not_at_all() {
        let (total, tokens) =
            (&mut Usage::default(), ModelTokens { input: 7, output: 3, total: 10 });
        let question =
            PauseRequest { kind: PauseRequestKind::Question, parts: vec![], handle: String::new() };
        let log = step(new_log(), 10, total, |it| it.begin_call().unwrap());
        let log = step(log, 12, total, |it| {
            it.add_tokens(Some(tokens));
            it.pause(&question, PausePolicy::Question, BackendConfig::Echo.abilities());
        });
        assert_eq!(*total, Usage { run_ms: 2000, tokens: Some(tokens), ..Usage::default() });
        let log = step(log, 500, total, |it| it.answer(crate::fixtures::received("yes")).unwrap());
        let log = step(log, 501, total, |it| it.begin_call().unwrap());
        let log = step(log, 504, total, |it| {
            it.add_tokens(Some(tokens));
            it.finish(Ending::Completed(vec![]));
        });
        step(log, 600, total, Draft::settle);
        let tokens = Some(ModelTokens { input: 14, output: 6, total: 20 });
        assert_eq!(*total, Usage { completed: 1, run_ms: 5000, tokens, ..Usage::default() });
    }

    #[test]
    fn only_a_task_that_ran_has_unknown_tokens_and_none_runs_past_its_timeout() {
        let (total, fail) =
            (&mut Usage::default(), |it: &mut Draft| it.finish(Ending::Failed("".into())));
        step(new_log(), 5, total, fail);
        assert_eq!(*total, Usage { failed: 1, ..Usage::default() });
        let log = step(new_log(), 0, total, |it| it.begin_call().unwrap());
        step(log, 9000, total, fail);
        let expected =
            Usage { failed: 2, run_ms: 300_000, with_unknown_tokens: 1, ..Usage::default() };
        assert_eq!(*total, expected);
    }

    #[test]
    fn a_day_is_read_as_it_is_written() {
        let day: Day = "2027-01-31".parse().unwrap();
        assert_eq!(
            (day.to_string(), Day::of(day.end()).to_string()),
            ("2027-01-31".into(), "2027-02-01".into())
        );
        assert!(
            ["2027-02-30", "yesterday", "2027-01-31T10:00:00Z"]
                .iter()
                .all(|it| it.parse::<Day>().is_err())
        );
    }
}
