//! One worker's time with one task, from taking its lease to giving it up.
//!
//! The loop has two halves: [`steer`] acts on the stored task and the clock, and [`listen`] acts
//! on what the backend says.

mod end;
mod listen;
mod steer;

use std::sync::Arc;
use std::time::Duration;

use backends::{Backend, Events};
use domain::abilities::Abilities;
use domain::buffer::Buffer;
use domain::config::Agent;
use domain::history::{Session, SessionChange};
use domain::limits::{HANDOVER_MARGIN, LEASE};
use domain::{Draft, Event, Log, Stamp, Time};
use futures_util::StreamExt;
use runtime::telemetry;
use store::UpdateError;

use crate::Worker;

/// Between writes of output. With lease renewals, this is under 12 and 2 write units a second.
const STREAMED_FLUSH: Duration = Duration::from_millis(100);
const FLUSH: Duration = Duration::from_secs(1);
/// Both double after this many entries, so that hours of output fit in the log.
const ENTRIES_PER_PACE: u64 = 3000;
/// How long output that nobody streams waits for an ending that it can share a write with.
const LINGER: Duration = Duration::from_millis(50);
/// How long the newest piece waits for the next, so that an artifact's last piece has text.
const NEWEST_WAIT: Duration = Duration::from_millis(250);
/// Between looks for a cancel or a decision.
const POLL: Duration = Duration::from_millis(300);
const CALL_MARGIN: Duration = Duration::from_secs(45);
const RENEW_AFTER: Duration = Duration::from_secs(10);

/// What a worker needs to call a task's backend.
pub(crate) struct Link {
    pub(crate) backend: Arc<dyn Backend>,
    /// What to hide in the backend's words.
    pub(crate) secrets: Vec<String>,
    pub(crate) session: Session,
}

pub(crate) struct Attendant<'a> {
    worker: &'a Worker,
    log: &'a mut Log,
    id: Stamp,
    agent: &'a Agent,
    abilities: Abilities,
    backend: Arc<dyn Backend>,
    secrets: Vec<String>,
    session: Session,
    /// Stored with the next commit.
    session_changes: Vec<SessionChange>,
    called_at: Time,
    /// What the backend is saying. Dropping it hangs up.
    events: Option<Events>,
    /// Set while `events` follows a request to stop.
    stopping_since: Option<Time>,
    output: Buffer,
    /// When the newest piece of output arrived.
    output_at: Time,
    flush_at: Time,
    poll_at: Time,
    leave_at: Time,
    /// A call that began later might still be in flight at `leave_at`, and so would be lost.
    last_call_at: Time,
}

impl<'a> Attendant<'a> {
    pub(crate) fn new(
        worker: &'a Worker,
        log: &'a mut Log,
        id: Stamp,
        agent: &'a Agent,
        Link { backend, secrets, session }: Link,
        deadline: Time,
    ) -> Self {
        let now = worker.store.now();
        let margin = HANDOVER_MARGIN.min((deadline - now) / 4);
        Self {
            output: Buffer::continuing(log),
            flush_at: if log.task.origin.streamed { now } else { now + FLUSH },
            poll_at: now + POLL,
            leave_at: now + (deadline - now).saturating_sub(margin),
            last_call_at: now
                + (deadline - now).saturating_sub(CALL_MARGIN).max((deadline - now) / 4),
            abilities: agent.backend.abilities(),
            events: None,
            stopping_since: None,
            worker,
            log,
            id,
            agent,
            backend,
            secrets,
            session,
            session_changes: Vec::new(),
            called_at: now,
            output_at: now,
        }
    }

    /// `call_is_ours` if this worker's claim also recorded the intent to call the backend.
    pub(crate) async fn attend(mut self, call_is_ours: bool) -> Result<(), UpdateError> {
        let had_ended = self.log.task.state.is_terminal();
        if call_is_ours {
            self.call().await?;
        }
        while self.holds_lease() {
            self.upkeep().await?;
            if !self.holds_lease() || self.steer().await? {
                continue;
            }
            let pause = self.next_chore() - self.now();
            let Some(events) = &mut self.events else { break };
            if let Ok(event) = tokio::time::timeout(pause, events.next()).await {
                if self.output.is_empty() && !self.log.task.origin.streamed {
                    self.flush_at = self.flush_at.max(self.now() + LINGER);
                }
                self.listen(event).await?;
            }
        }
        let task = &self.log.task;
        if task.state.is_terminal() && !had_ended {
            let millis = (task.status_at - task.created).as_millis() as u64;
            tracing::info!(agent = %task.agent, state = task.state.name(), millis, "the task ended");
            telemetry::count(if task.state == protocol::State::Failed {
                "TasksFailed"
            } else {
                "TasksFinished"
            });
        }
        Ok(())
    }

    fn now(&self) -> Time {
        self.worker.store.now()
    }

    fn holds_lease(&self) -> bool {
        self.log.task.lease.is_some_and(|lease| lease.worker == self.id)
    }

    /// Whether the call in flight follows one that was refused, which the task's status still says.
    fn is_retried_call(&self) -> bool {
        let task = &self.log.task;
        self.events.is_some()
            && task.attempts > 0
            && matches!(task.phase, domain::Phase::Calling(_))
    }

    /// Replaces any waiting change to the same field, since a transaction takes one per item.
    fn change_session(&mut self, change: SessionChange) {
        self.session_changes
            .retain(|it| std::mem::discriminant(it) != std::mem::discriminant(&change));
        self.session_changes.push(change);
    }

    fn renew_at(&self) -> Time {
        let until = self.log.task.lease.map_or(0, |lease| lease.until.0);
        Time(until.saturating_sub((LEASE - RENEW_AFTER).as_millis() as u64))
    }

    fn next_chore(&self) -> Time {
        self.poll_at.min(self.renew_at()).min(self.next_flush().unwrap_or(self.poll_at))
    }

    fn next_flush(&self) -> Option<Time> {
        let waits = !self.output.has_more_than_newest();
        let ready_at = if waits { self.output_at + NEWEST_WAIT } else { self.flush_at };
        (!self.output.is_empty()).then_some(self.flush_at.max(ready_at))
    }

    /// Renews, flushes or polls if one is due.
    async fn upkeep(&mut self) -> Result<(), UpdateError> {
        let now = self.now();
        if now >= self.renew_at() {
            self.commit(Draft::renew).await?;
        } else if self.next_flush().is_some_and(|at| now >= at) {
            let waits = now < self.output_at + NEWEST_WAIT;
            let output = if waits { self.output.take_all_but_newest() } else { self.output.take() };
            self.commit_output(output, |_| {}).await?;
        } else if self.is_retried_call() && now > self.called_at + backends::CONNECT_TIMEOUT + POLL
        {
            // A call that has lasted this long was not turned away.
            self.commit(Draft::call_taken).await?;
        } else if now >= self.poll_at {
            if let Err(error) = self.worker.store.catch_up(self.log).await {
                tracing::warn!(%error, "could not look at the task");
            }
            self.poll_at = self.now() + POLL;
        }
        Ok(())
    }

    /// Stores the buffered output and `change` together, if this worker still has the task.
    async fn commit<T>(&mut self, change: impl FnMut(&mut Draft) -> T) -> Result<T, UpdateError> {
        let output = self.output.take();
        self.commit_output(output, change).await
    }

    async fn commit_output<T>(
        &mut self,
        pending: Vec<Event>,
        mut change: impl FnMut(&mut Draft) -> T,
    ) -> Result<T, UpdateError> {
        let (id, seq, began) = (self.id, self.log.seq(), self.now());
        let session_changes = std::mem::take(&mut self.session_changes);
        let update = self.worker.store.update_with_session(self.log, &session_changes, |draft| {
            draft.hold(id)?;
            draft.append(&pending);
            Ok(change(draft))
        });
        let result = update.await?;
        if !pending.is_empty() {
            let period = if self.log.task.origin.streamed { STREAMED_FLUSH } else { FLUSH };
            let period = period * (1 << (self.log.seq() / ENTRIES_PER_PACE).min(12));
            // With a slow store, half a period is still left for reading the backend.
            self.flush_at = (began + period).max(self.now() + period / 2);
        }
        // Getting the next slot proves that nobody else wrote.
        if self.log.seq() > seq {
            self.poll_at = self.now() + POLL;
        }
        Ok(result)
    }
}
