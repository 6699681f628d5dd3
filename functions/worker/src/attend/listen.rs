//! What each of a backend's events means for the task.

use std::time::Duration;

use backends::{Event, Pause, PauseKind};
use domain::history::SessionChange;
use domain::limits::{LOG_BYTES, OUTPUT_BYTES};
use domain::{Cause, Draft, Ending, Interruption};
use protocol::Part;
use store::{Job, UpdateError};

use super::Attendant;

/// A run's id and a pause's token go in the head, which must stay small.
const HANDLE_BYTES: usize = 2048;
pub(super) const STATUS_BYTES: usize = 1 << 20;
/// A longer wait for a retry is left to the sweeper, and not paid for by the second.
const LONGEST_SLEEP: Duration = Duration::from_secs(16);

impl Attendant<'_> {
    pub(super) async fn listen(&mut self, event: Option<Event>) -> Result<(), UpdateError> {
        let stopping = self.stopping_since.is_some();
        let has_ended = self.log.task.state.is_terminal();
        let event = event.unwrap_or(Event::Lost("The agent's answer ended early.".into()));
        // A server can send an empty chunk and refuse the call even so.
        let shows_work = match &event {
            Event::Output(chunk) => !chunk.artifact.is_blank(),
            event => matches!(event, Event::Progress(_)),
        };
        if self.is_retried_call() && shows_work {
            self.commit(Draft::call_taken).await?;
        }
        match event {
            Event::Started(id) | Event::Context(id) if id.len() > HANDLE_BYTES => {
                self.abort("The agent's id for the run or its context is too long.").await
            }
            Event::Started(run) => {
                if self.session.unstopped_run.take().is_some() {
                    self.change_session(SessionChange::UnstoppedRun(None));
                }
                self.commit(|draft| draft.running(run.clone())).await
            }
            Event::Context(id) => {
                self.change_session(SessionChange::Context(id));
                Ok(())
            }
            Event::HistoryTooLong => {
                if let Some(turn) = self.session.halfway.take() {
                    self.change_session(SessionChange::ForgetUpTo(turn));
                }
                Ok(())
            }
            Event::Output(_) | Event::Progress(_) if has_ended => Ok(()),
            Event::Output(chunk) => match self.output.push(chunk) {
                Ok(()) => {
                    self.output_at = self.now();
                    Ok(())
                }
                Err(_) => {
                    self.abort(format!(
                        "The agent's output passed the limit of {} MiB.",
                        OUTPUT_BYTES >> 20
                    ))
                    .await
                }
            },
            Event::Progress(parts) => {
                self.output.progress(parts);
                Ok(())
            }
            Event::Paused(_) if stopping && self.abilities.pauses_live => Ok(()),
            Event::Paused(_) | Event::Stopped if stopping => self.finish(Ending::Canceled).await,
            Event::Paused(pause) => self.pause(pause).await,
            Event::Lapsed => self.commit(Draft::answer_missed).await,
            Event::Done => self.complete(Vec::new()).await,
            Event::DoneSaying(parts) => self.complete(parts).await,
            Event::Stopped => self.fail("The run was stopped on the agent's side.".into()).await,
            Event::Failed(failure) => self.fail(failure).await,
            Event::Lost(reason) => self.abort(reason).await,
            Event::Busy(delay, cause) => self.retry_later(delay, cause).await,
            Event::Unstoppable if has_ended => self.commit(Draft::settle).await,
            // Nothing runs behind a question that will now never be answered.
            Event::Unstoppable
                if self.log.task.pause().is_some_and(|pause| !pause.needs_watching()) =>
            {
                self.finish(Ending::Canceled).await
            }
            Event::Unstoppable => {
                (self.events, self.stopping_since) = (None, None);
                self.commit(Draft::cancel_refused).await
            }
        }
    }

    async fn pause(&mut self, Pause { kind, parts, token }: Pause) -> Result<(), UpdateError> {
        if token.len() > HANDLE_BYTES
            || Part::memory(&parts) > STATUS_BYTES
            || self.log.size() > LOG_BYTES
        {
            return self.abort("The agent's requests for input grew too large.").await;
        }
        let timeout = Duration::from_millis(self.agent.approval_timeout_ms);
        let interruption = match kind {
            PauseKind::Question => Interruption::Question,
            PauseKind::Either if self.agent.pauses_are_questions => Interruption::Question,
            PauseKind::ApprovalForOperator => {
                Interruption::Approval { timeout, peer_decides: false }
            }
            PauseKind::Either | PauseKind::Approval => {
                Interruption::Approval { timeout, peer_decides: self.peer_may_approve().await }
            }
        };
        // The peer may be asked about what has been made so far.
        if matches!(kind, PauseKind::Question | PauseKind::Either) && interruption.asks_the_peer() {
            self.output.finish_artifacts();
        }
        let live = self.abilities.pauses_live;
        self.commit(|draft| draft.pause(interruption.clone(), parts.clone(), token.clone(), live))
            .await?;
        if let Some((approval, _)) = self.log.task.pending_approval() {
            tracing::info!(approval, "an approval waits");
            self.worker.outside.announce(&self.log.task, approval).await;
        }
        Ok(())
    }

    /// In doubt, the operator decides.
    async fn peer_may_approve(&mut self) -> bool {
        let task = &self.log.task;
        let peer =
            self.worker.store.peer(&task.owner.tenant, &task.owner.peer).await.ok().flatten();
        peer.is_some_and(|peer| {
            peer.epoch == task.owner.epoch && peer.settings.may_approve.contains(&task.agent)
        })
    }

    /// The retry is a new invocation, which has the whole of Lambda's time limit for the run.
    async fn retry_later(
        &mut self,
        asked: Option<Duration>,
        cause: Cause,
    ) -> Result<(), UpdateError> {
        self.events = None;
        let cause = Box::new(cause.redacted(&self.secrets));
        let delay = self.commit(|draft| draft.call_refused(asked, Some(cause.clone()))).await?;
        let delay = if self.log.task.cancel_requested { Duration::ZERO } else { delay };
        tracing::info!(
            attempts = self.log.task.attempts,
            status = cause.status,
            code = cause.code,
            "the backend is busy or down"
        );
        if delay <= LONGEST_SLEEP && self.now() + delay < self.leave_at {
            tokio::time::sleep(delay).await;
            self.worker.store.wake(Job::run(self.log.task.key())).await;
        }
        Ok(())
    }
}
