//! What a worker does to a task. Whatever follows [`Draft::claim`] starts with [`Draft::check_lease`].

use std::time::Duration;

use protocol::{Part, State};
use serde_json::json;

use super::{Draft, Ending, Refusal};
use crate::abilities::{Abilities, StopMethod};
use crate::approval::ApprovalEvent;
use crate::limits::{LEASE, RECHECK, WAKE_GRACE};
use crate::queue::Place;
use crate::run::PauseRequest;
use crate::text::{Detail, parts_as_text};
use crate::usage::ModelTokens;
use crate::{Cause, Failure, Lease, LogEvent, Pause, PauseKind, Phase, Time, WorkerId};

const WAITING_FOR_OPERATOR: &str = "Waiting for the operator to approve an action.";
const RETRYING: &str = "The agent is busy or cannot be reached; trying again.";

/// How the gateway treats a backend's pause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PausePolicy {
    Question,
    Approval { timeout: Duration, peer_decides: bool },
}

impl Draft {
    /// Takes the lease. Taking it from another worker also fences that worker's next write.
    pub fn claim(&mut self, worker: WorkerId) -> Result<(), Refusal> {
        match self.head.lease {
            _ if self.head.phase == Phase::Settled => return Err(Refusal::Overtaken),
            Some(lease) if lease.worker == worker => return Ok(()),
            Some(lease) if self.now < lease.until => return Err(Refusal::Overtaken),
            Some(_) => self.record(LogEvent::Fence("taken over by another worker".to_owned())),
            None => {}
        }
        self.head.lease = Some(Lease { worker, until: self.now + LEASE });
        self.head.claims += 1;
        Ok(())
    }

    /// Checks that `worker` still has the lease.
    pub fn check_lease(&self, worker: WorkerId) -> Result<(), Refusal> {
        if self.head.is_held_by(worker) { Ok(()) } else { Err(Refusal::Overtaken) }
    }

    /// Extends the lease.
    pub fn renew(&mut self) {
        if let Some(lease) = &mut self.head.lease {
            lease.until = self.now + LEASE;
        }
    }

    /// Gives up the lease. Unless a worker is woken first, one is owed at `wake_at`.
    fn release(&mut self, wake_at: Time) {
        (self.head.lease, self.head.wake_at) = (None, wake_at);
    }

    /// Extends a lease that has expired, in its holder's name. A holder that is alive renews it.
    pub fn extend_lease(&mut self, by: Duration) -> Result<Time, Refusal> {
        let lease = self.head.lease.as_mut().filter(|lease| lease.until <= self.now);
        lease.ok_or(Refusal::Overtaken)?.until = self.now + by;
        Ok(self.now + by)
    }

    /// Records the intent to call the backend. From here on the call may have happened.
    pub fn begin_call(&mut self) -> Result<(), Refusal> {
        let Phase::Ready(continuation) = &self.head.phase else { return Err(Refusal::Overtaken) };
        if self.head.cancel_requested {
            return Err(Refusal::Overtaken);
        }
        self.head.phase = Phase::Calling(continuation.clone());
        self.start_clock();
        self.renew();
        if self.head.origin.traceparent.is_some() {
            self.head.started_at.get_or_insert(self.at);
        }
        if self.head.state == State::Submitted {
            self.set_status(State::Working, vec![]);
        }
        Ok(())
    }

    /// [`Self::begin_call`] by a worker that has the configuration with this `revision`. A start
    /// notes that, so that a later worker knows which of the agent's keys it used.
    pub fn begin_call_under(&mut self, revision: u64) -> Result<(), Refusal> {
        if !self.head.has_begun() {
            self.head.origin.revision = revision;
        }
        self.begin_call()
    }

    /// The call provably did not happen. Returns how long to wait before the next.
    pub fn call_refused(
        &mut self,
        asked_delay: Option<Duration>,
        cause: Option<Box<Cause>>,
    ) -> Duration {
        if let Phase::Calling(continuation) = &self.head.phase {
            self.head.phase = Phase::Ready(continuation.clone());
        }
        if self.head.attempts == 0 {
            self.set_status_with_cause(State::Working, vec![Part::text(RETRYING)], cause);
        }
        let backoff = Duration::from_millis(500 << self.head.attempts.min(6));
        let delay =
            backoff.max(asked_delay.unwrap_or_default()).min(self.head.deadline() - self.now);
        self.head.attempts += 1;
        self.release(self.now + delay);
        delay
    }

    /// The backend has taken the call and knows the run as `run`.
    pub fn record_run(&mut self, run: String) {
        if matches!(self.head.phase, Phase::Calling(_)) {
            self.head.phase = Phase::Running;
        }
        self.clear_retry_status();
        self.head.run = Some(run);
    }

    /// Withdraws the note that the call is being retried.
    pub fn clear_retry_status(&mut self) {
        if std::mem::take(&mut self.head.attempts) > 0 {
            self.set_status(State::Working, vec![]);
        }
    }

    /// Adds output and progress. The head stays as it is, which keeps this to one write unit.
    pub fn append(&mut self, events: &[LogEvent]) {
        if self.head.state.is_terminal() {
            return;
        }
        let working = self.head.state == State::Working && self.head.pause().is_none();
        for event in events {
            if matches!(event, LogEvent::Output(_)) || working {
                self.record(event.clone());
            }
        }
    }

    /// Adds what the backend has reported since the last pause. It goes with a pause or the end.
    pub fn add_tokens(&mut self, tokens: Option<ModelTokens>) {
        if !self.head.state.is_terminal() {
            self.head.tokens = ModelTokens::sum(self.head.tokens, tokens);
        }
    }

    /// For a task that this draft has ended, after `output_bytes` from a backend that counts tokens.
    pub fn estimate_tokens(&mut self, output_bytes: usize) {
        const BYTES_PER_TOKEN: usize = 4;
        if self.head.tokens.is_none() && self.head.state != State::Completed {
            self.head.estimated_tokens = output_bytes.div_ceil(BYTES_PER_TOKEN) as u64;
        }
    }

    /// The run waits. The peer is asked, or else told that the operator decides.
    pub fn pause(&mut self, request: &PauseRequest, policy: PausePolicy, abilities: Abilities) {
        let (parts, handle) = (request.parts.clone(), request.handle.clone());
        self.unpause();
        let kind = match policy {
            PausePolicy::Question => {
                (self.head.at_agent, self.head.outages) = (Place::Outside, 0);
                self.set_status(State::InputRequired, parts);
                PauseKind::Question
            }
            PausePolicy::Approval { timeout, peer_decides } => {
                let id = format!("{}.{}", self.head.id, self.seq() + 1);
                let deadline = (self.now + timeout).min(self.head.ends_by);
                let request = parts_as_text(&parts, Detail::FileContents);
                let files: Vec<_> = parts.iter().filter(|part| part.is_file()).cloned().collect();
                self.record(LogEvent::Approval(ApprovalEvent::Asked {
                    id: id.clone(),
                    parts,
                    deadline,
                }));
                if peer_decides {
                    let data =
                        json!({ "approvalId": id, "request": request, "deadline": deadline });
                    let asked = [Part::text(request), Part::data(&data)].into_iter().chain(files);
                    self.set_status(State::InputRequired, asked.collect());
                } else {
                    self.set_status(State::Working, vec![Part::text(WAITING_FOR_OPERATOR)]);
                }
                PauseKind::Approval { id, deadline }
            }
        };
        self.head.phase = Phase::Paused(Pause { kind, handle, live: abilities.run_survives_pause });
        self.head.attempts = 0;
        self.head.run_deadline.take_if(|_| !self.head.cancel_requested);
    }

    /// The backend has stopped waiting, so an answer that has not reached it never will.
    fn unpause(&mut self) {
        let (Phase::Paused(pause) | Phase::Ready(Some(crate::Continuation { pause, .. }))) =
            &self.head.phase
        else {
            return;
        };
        self.lapse(&pause.clone());
        self.head.phase = Phase::Running;
        self.start_clock();
        self.set_status(State::Working, vec![]);
    }

    /// The backend has stopped waiting, perhaps while a continuation was on its way to it.
    pub fn record_lapse(&mut self) {
        if let Phase::Calling(Some(continuation)) = &self.head.phase {
            self.head.phase = Phase::Ready(Some(continuation.clone()));
        }
        self.unpause();
    }

    /// Lets go of a paused task until its answer or its deadline.
    pub fn release_paused(&mut self) -> Result<(), Refusal> {
        if self.head.pause().is_none() || self.head.cancel_requested {
            return Err(Refusal::Overtaken);
        }
        self.release(
            self.head.pending_approval().map_or(self.head.ends_by, |(_, deadline)| deadline),
        );
        Ok(())
    }

    /// Lets go so that a fresh invocation can carry on.
    pub fn hand_over(&mut self) {
        self.release(self.now + WAKE_GRACE);
    }

    /// The backend will not stop the run, so it goes on.
    pub fn withdraw_cancel(&mut self) {
        self.head.cancel_requested = false;
        if self.head.pause().is_some() {
            self.head.run_deadline = None;
        }
    }

    /// Fails the task although its run may be alive. It keeps its queues until that is stopped.
    pub fn fail_and_stop_run(&mut self, failure: Failure, abilities: Abilities) {
        if self.head.state.is_terminal() {
            return;
        }
        let owes_stop = abilities.stop == StopMethod::ByRequest
            && (self.head.run.is_some() || abilities.stops_without_id)
            && self.head.may_be_alive();
        self.set_final_status(Ending::Failed(failure));
        if owes_stop { self.head.phase = Phase::Stopping } else { self.settle() }
    }

    /// The worker could not read what a call needs: the agent's key, the session or the peer. An
    /// apply may be just replacing that key, so the task is tried again while it has time.
    pub fn could_not_prepare(
        &mut self,
        has_recorded_intent: bool,
        cause: Cause,
        may_heal: bool,
        abilities: Abilities,
    ) {
        if has_recorded_intent {
            self.call_refused(None, Some(cause.clone().into()));
        }
        if self.now >= self.head.deadline() || !(may_heal || self.head.may_be_alive()) {
            let failure = Failure::from("The gateway could not read the agent's key or settings.");
            self.fail_and_stop_run(failure.because(cause), abilities);
        }
        match self.head.phase {
            Phase::Settled => {}
            Phase::Stopping => self.record_unconfirmed_stop(),
            _ if has_recorded_intent => {}
            _ => self.hand_over(),
        }
    }

    /// The peer's message may not go to the agent after all, although its call was recorded.
    pub fn refuse_call(&mut self, reason: &str, abilities: Abilities) {
        if let Phase::Calling(continuation) = &self.head.phase {
            self.head.phase = Phase::Ready(continuation.clone());
        }
        self.fail_and_stop_run(reason.into(), abilities);
    }

    /// A stop that an ended task owes was not confirmed. Its context cannot wait for ever.
    pub fn record_unconfirmed_stop(&mut self) {
        let gives_up = self.head.is_on_last_stop();
        self.head.attempts += 1;
        if gives_up { self.settle() } else { self.release(self.now + RECHECK) }
    }

    pub(super) fn start_clock(&mut self) {
        self.head
            .run_deadline
            .get_or_insert(self.now + Duration::from_millis(self.head.timeout_ms));
    }
}
