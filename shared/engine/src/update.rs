//! Changing a task, exactly once.
//!
//! A change is drafted, committed on condition that nothing else has changed, and otherwise
//! drafted again on what has. Then whoever it concerns is woken.

use domain::outline::Need;
use domain::trace::Span;
use domain::{Draft, Head, Log, Pace, Phase, Refusal, Time};
use protocol::State;

use crate::ports::{Job, Metric};
use crate::retry::Retry;
use crate::store::{Attempts, ExtraWrite};
use crate::{Engine, ServiceError, UpdateError};

/// One change to a task, over all the tries that it takes.
pub(crate) struct Update<'a> {
    engine: &'a Engine,
    attempts: Attempts,
    retry: Retry<'a>,
}

/// A change that was stored. [`Engine::announce`] wakes whoever it concerns.
#[must_use]
pub(crate) struct Change {
    before: Head,
    after: Head,
    /// Webhooks are to be told at once.
    is_urgent: bool,
    asks_for_approval: bool,
    /// Those that end with it.
    spans: Vec<Span>,
    /// The job that it calls for. Whoever takes it must see that a worker gets it.
    pub(crate) run: Option<Job>,
}

impl Change {
    fn new(before: &Head, draft: &Draft) -> Self {
        let after = &draft.head;
        let answered = before.pause().is_some() && matches!(after.phase, Phase::Ready(_));
        let must_stop = after.cancel_requested && !before.cancel_requested;
        let needs_worker = (answered || must_stop) && !after.is_held(draft.now);
        Self {
            before: before.clone(),
            after: after.clone(),
            is_urgent: draft.entries.iter().any(|entry| entry.event.is_urgent()),
            asks_for_approval: draft.new_approval().is_some(),
            spans: Vec::new(),
            run: needs_worker.then(|| Job::run(after.key())),
        }
    }

    /// A claim writes only the head, where another writer may since have replaced its id.
    fn is_claim_in(&self, log: &Log) -> bool {
        let holder = self.after.lease.map(|lease| lease.worker);
        holder.is_some_and(|it| !self.before.is_held_by(it) && log.head.is_held_by(it))
    }
}

impl<'a> Update<'a> {
    pub(crate) fn new(engine: &'a Engine) -> Self {
        Self { engine, attempts: engine.store.tasks.attempts(), retry: Retry::new(engine) }
    }

    /// Keeps trying through an outage, until `deadline`.
    pub(crate) fn until(mut self, deadline: Time) -> Self {
        self.retry.until = deadline;
        self
    }

    /// Stores `change` to the task as it then is, and leaves that task in `log`.
    pub(crate) async fn commit<T>(
        mut self,
        log: &mut Log,
        extra: Option<ExtraWrite<'_>>,
        mut change: impl FnMut(&mut Draft) -> Result<T, Refusal>,
    ) -> Result<(T, Change), UpdateError> {
        loop {
            let mut draft = Draft::of(log, self.engine.now());
            let result = change(&mut draft)?;
            if let Some(change) = self.try_commit(log, draft, extra).await? {
                return Ok((result, change));
            }
        }
    }

    /// One try, for a change that depends on more than the task. If nothing was stored, `log` is
    /// up to date for the next.
    pub(crate) async fn try_commit(
        &mut self,
        log: &mut Log,
        draft: Draft,
        extra: Option<ExtraWrite<'_>>,
    ) -> Result<Option<Change>, ServiceError> {
        let (engine, mut change) = (self.engine, Change::new(&log.head, &draft));
        let commit = async {
            // The audit's record has the request.
            if draft.ends_approval() {
                Box::pin(engine.fill(log, Need::Approvals)).await?;
            }
            if engine.ports.traces.is_some() {
                change.spans = Span::of_change(log, &draft);
            }
            engine.store.tasks.commit(log, draft, extra, &mut self.attempts).await
        };
        let Err(mut error) = commit.await else {
            self.engine.publish(log);
            return Ok(Some(change));
        };
        // A write that reports failure may have happened. Reading the task again tells.
        loop {
            self.retry.back_off(error).await?;
            match self.engine.refresh(log).await {
                Ok(missed) => {
                    self.engine.publish(log);
                    let has_happened =
                        missed.contains(&self.attempts.write) || change.is_claim_in(log);
                    return Ok(has_happened.then_some(change));
                }
                Err(next) => error = next,
            }
        }
    }
}

impl Engine {
    /// Applies `change` to the task as it then is, and leaves that task in `log`.
    pub async fn update<T>(
        &self,
        log: &mut Log,
        change: impl FnMut(&mut Draft) -> Result<T, Refusal>,
    ) -> Result<T, UpdateError> {
        let (result, change) = Update::new(self).commit(log, None, change).await?;
        self.announce(change).await;
        Ok(result)
    }

    /// Has the task's unfinished output stored as often as a new reader needs it. If that fails,
    /// the reader only gets it later.
    pub async fn raise_pace(&self, log: &mut Log, pace: Pace) {
        let change = |draft: &mut Draft| {
            draft.raise_pace(pace);
            Ok(())
        };
        if log.head.is_slower_than(pace)
            && let Err(error) = self.update(log, change).await
        {
            tracing::warn!(%error, "could not ask for a task's output as it is made");
        }
    }

    fn publish(&self, log: &Log) {
        if let Some(changes) = &self.ports.changes {
            changes.publish(log.head.id, log.position());
        }
    }

    pub(crate) async fn announce(&self, change: Change) {
        let Change { before, after, is_urgent, asks_for_approval, spans, run } = change;
        self.record_spans(spans);
        if after.state.is_terminal() && !before.state.is_terminal() {
            self.report_end(&after);
        }
        let deliver = (is_urgent && after.webhooks > 0).then(|| Job::Deliver(after.key()));
        let notify = asks_for_approval.then(|| Job::Notify(after.key()));
        let own = self.wake_all(run.into_iter().chain(deliver).chain(notify).collect());
        tokio::join!(biased; own, self.advance_queues(&before, &after));
    }

    fn report_end(&self, Head { id, agent, state, status_at, created, .. }: &Head) {
        let millis = (*status_at - *created).as_millis() as u64;
        tracing::info!(task = %id, %agent, state = state.name(), millis, "the task ended");
        let failed = *state == State::Failed;
        self.ports.metrics.report(if failed { Metric::TaskFailed } else { Metric::TaskFinished });
    }
}
