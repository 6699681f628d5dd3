//! What a worker knows beyond the stored task, and when its periodic work is due.

use std::mem;
use std::time::Duration;

use crate::abilities::Abilities;
use crate::buffer::Buffer;
use crate::config::Agent;
use crate::history::{Session, SessionChange};
use crate::limits::{HANDOVER_MARGIN, LEASE, RENEW_AFTER};
use crate::usage::ModelTokens;
use crate::{Head, Log, LogEvent, Pace, Phase, Time, WorkerId};

/// Between writes of output at each [`Pace`]. With lease renewals, the first two are under 12 and
/// 2 write units a second.
const STORE_FOLLOWED_EVERY: Duration = Duration::from_millis(100);
const STORE_POLLED_EVERY: Duration = Duration::from_secs(1);
const STORE_UNREAD_AFTER: Duration = Duration::from_secs(10);
/// Those two double after this many entries, so that hours of output fit in the log.
const ENTRIES_PER_DOUBLING: u64 = 3000;
/// How long output that nobody follows waits for an ending that it can share a write with.
const WAIT_FOR_ENDING: Duration = Duration::from_millis(50);
/// How long the newest chunk waits for the next, so that an artifact's last chunk has text.
const WAIT_FOR_NEXT_CHUNK: Duration = Duration::from_millis(250);
/// Between looks for a cancel or a decision, each of which costs a read unit. This leaves time to
/// reach the backend within a second. The first looks come sooner, as many cancels do.
pub(super) const REFRESH_EVERY: Duration = Duration::from_millis(750);
const FIRST_REFRESH: Duration = Duration::from_millis(250);
/// The time that a call needs to be taken.
const CALL_MARGIN: Duration = Duration::from_secs(45);
/// A longer wait for a retry is left to the sweeper, and not paid for by the second.
const LONGEST_SLEEP: Duration = Duration::from_secs(16);

/// Longer than a worker that is cut off from the store takes to try it again.
const HOLDER_GRACE: Duration = Duration::from_secs(8);
/// A store that takes this long has kept the worker from the backend, and it gets as long to catch up.
const HELD_UP: Duration = Duration::from_secs(2);

/// A worker's connection to the run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connection {
    Closed,
    /// This worker has recorded the intent to call, and so is the only one that may.
    AboutToCall,
    Following {
        since: Time,
    },
    /// Following the run after a request to stop it.
    Stopping {
        since: Time,
    },
}

/// What one worker has done and learned about one task. None of it is stored.
pub struct WorkerState<'a> {
    pub agent: &'a Agent,
    pub abilities: Abilities,
    /// Unset until it has taken the lease.
    pub lease_id: Option<WorkerId>,
    /// It has found the task behind others in a queue.
    pub waits_behind_another: bool,
    /// When the lease ends that it has extended for another worker.
    pub extended_lease: Option<Time>,
    pub connection: Connection,
    /// It has renewed the lease, and not listened to the backend since.
    pub has_just_renewed: bool,
    /// Its process is to end as soon as that fails no task.
    pub host_is_stopping: bool,
    pub output: Buffer,
    pub session: Session,
    /// See [`super::Step::NoteTokens`].
    pub tokens: Option<ModelTokens>,
    /// Set between [`super::Step::ReadPeer`] and the pause that it was read for.
    pub peer_may_approve: Option<bool>,
    /// Stored with the next commit.
    session_changes: Vec<SessionChange>,
    claimed_at: Time,
    /// When the oldest and the newest of what is in [`Self::output`] arrived.
    unstored_since: Time,
    output_at: Time,
    /// When the event arrived that made it [`Buffer::should_be_stored_soon`].
    pressing_since: Time,
    /// When the last write of output began and ended.
    stored: Option<(Time, Time)>,
    pub(super) refresh_at: Time,
    /// When to hand over, since the invocation is about to end.
    pub(super) leave_at: Time,
    /// A call that began later might still be in flight at `leave_at`, and so would be lost.
    pub(super) last_call_at: Time,
    /// The task does not time out before this, since its run may have ended unheard.
    pub(super) catch_up_until: Time,
}

impl<'a> WorkerState<'a> {
    /// A worker that has just been woken.
    pub fn new(agent: &'a Agent) -> Self {
        Self {
            agent,
            abilities: agent.backend.abilities(),
            lease_id: None,
            waits_behind_another: false,
            extended_lease: None,
            connection: Connection::Closed,
            has_just_renewed: false,
            host_is_stopping: false,
            output: Buffer::default(),
            session: Session::default(),
            tokens: None,
            peer_may_approve: None,
            session_changes: Vec::new(),
            claimed_at: Time(0),
            unstored_since: Time(0),
            output_at: Time(0),
            pressing_since: Time(0),
            stored: None,
            refresh_at: Time(0),
            leave_at: Time(0),
            last_call_at: Time(0),
            catch_up_until: Time(0),
        }
    }

    /// It has taken the lease, in an invocation that is cut off at `deadline`.
    pub fn claimed(&mut self, id: WorkerId, log: &Log, deadline: Time, now: Time) {
        let left = deadline - now;
        self.lease_id = Some(id);
        self.output = Buffer::continuing(log);
        (self.claimed_at, self.unstored_since, self.output_at) = (now, now, now);
        self.refreshed(now);
        // The run may have ended in time, while nobody could follow it.
        if log.head.phase == Phase::Running && self.abilities.rejoins {
            self.catch_up_until = now + HELD_UP;
        }
        self.leave_at = now + (left - HANDOVER_MARGIN.min(left / 4));
        self.last_call_at = now + left.saturating_sub(CALL_MARGIN).max(left / 4);
    }

    /// How long [`super::Step::WaitForHolder`] waits, in an invocation that is cut off at `deadline`.
    pub fn holder_grace(deadline: Time, now: Time) -> Duration {
        HOLDER_GRACE.min((deadline - now) / 2)
    }

    /// If the wait ended long ago, the store may have failed again since.
    pub(super) fn has_waited_for_holder(&self, head: &Head, now: Time) -> bool {
        let is_own = |until| head.lease.is_some_and(|lease| lease.until == until);
        self.extended_lease.is_some_and(|until| is_own(until) && now < until + HOLDER_GRACE)
    }

    /// A call of the store that `began` then is done.
    pub fn used_store(&mut self, head: &Head, began: Time, now: Time) {
        let is_following = matches!(self.connection, Connection::Following { .. });
        if is_following && began < head.deadline() && now >= began + HELD_UP {
            self.catch_up_until = now + HELD_UP;
        }
    }

    /// Its copy of the task is known to be current.
    pub fn refreshed(&mut self, now: Time) {
        self.refresh_at = now + (now - self.claimed_at).clamp(FIRST_REFRESH, REFRESH_EVERY);
    }

    /// Its copy of the task is known to be out of date.
    pub fn learned_of_change(&mut self) {
        self.refresh_at = Time(0);
    }

    /// An event has arrived from the backend.
    pub fn heard(&mut self, now: Time) {
        if self.output.is_empty() {
            self.unstored_since = now;
        }
        if !self.output.should_be_stored_soon() {
            self.pressing_since = now;
        }
    }

    /// A chunk has gone into [`Self::output`].
    pub fn buffered(&mut self, now: Time) {
        self.output_at = now;
    }

    /// The output for [`super::Step::StoreOutput`], which leaves a chunk that has only just come.
    pub fn take_due_output(&mut self, now: Time) -> Vec<LogEvent> {
        match now < self.output_at + WAIT_FOR_NEXT_CHUNK {
            true => self.output.take_all_but_newest(),
            false => self.output.take(),
        }
    }

    /// A write of output that `began` then is done.
    pub fn stored_output(&mut self, began: Time, now: Time) {
        (self.stored, self.unstored_since) = (Some((began, now)), self.output_at);
    }

    /// Replaces any waiting change to the same field, since a transaction takes one per item.
    pub fn change_session(&mut self, change: SessionChange) {
        let field = |change: &SessionChange| match change {
            SessionChange::Context(_) => "context",
            SessionChange::ForgetUpTo(_) => "history",
            SessionChange::RememberUnstoppedRun(_) | SessionChange::ForgetUnstoppedRun => "run",
        };
        self.session_changes.retain(|waiting| field(waiting) != field(&change));
        self.session_changes.push(change);
    }

    pub fn take_session_changes(&mut self) -> Vec<SessionChange> {
        mem::take(&mut self.session_changes)
    }

    /// Whether to wait out a retry's delay in this invocation.
    pub fn may_sleep(&self, delay: Duration, now: Time) -> bool {
        delay <= LONGEST_SLEEP && now + delay < self.leave_at && !self.host_is_stopping
    }

    pub(super) fn renew_at(head: &Head) -> Time {
        head.lease.map_or(Time(0), |lease| lease.until - (LEASE - RENEW_AFTER))
    }

    pub(super) fn store_output_at(&self, log: &Log) -> Option<Time> {
        let slowed = |period: Duration| period * (1 << (log.seq() / ENTRIES_PER_DOUBLING).min(12));
        // With a slow store, half a period is still left for reading the backend.
        let after_last_write = |period| {
            self.stored.map(|(began, ended)| (began + slowed(period)).max(ended + period / 2))
        };
        let soon_after = |arrival: Time| {
            let earliest = after_last_write(STORE_POLLED_EVERY);
            earliest.unwrap_or(self.claimed_at + STORE_POLLED_EVERY).max(arrival + WAIT_FOR_ENDING)
        };
        let at = match log.head.origin.pace {
            _ if self.output.is_empty() => return None,
            Pace::Followed => after_last_write(STORE_FOLLOWED_EVERY).unwrap_or(self.claimed_at),
            Pace::Polled => soon_after(self.unstored_since),
            Pace::Unread if self.output.should_be_stored_soon() => soon_after(self.pressing_since),
            Pace::Unread => self.unstored_since + STORE_UNREAD_AFTER,
        };
        Some(match self.output.has_more_than_newest() {
            true => at,
            false => at.max(self.output_at + WAIT_FOR_NEXT_CHUNK),
        })
    }

    pub(super) fn next_upkeep(&self, log: &Log) -> Time {
        let at = self.refresh_at.min(Self::renew_at(&log.head));
        self.store_output_at(log).map_or(at, |store_at| at.min(store_at))
    }
}
