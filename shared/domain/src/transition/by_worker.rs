//! What a worker does to a task. Whatever follows [`Draft::claim`] starts with [`Draft::hold`].

use std::time::Duration;

use protocol::{Part, State};
use serde_json::json;

use super::{Draft, Refusal};
use crate::approval::{self, Record};
use crate::limits::{LEASE, RECHECK, WAKE_GRACE};
use crate::{Cause, Event, Lease, Pause, PauseKind, Phase, Stamp, Time};

const WAITING_FOR_OPERATOR: &str = "Waiting for the operator to approve an action.";
const RETRYING: &str = "The agent is busy or cannot be reached; trying again.";

/// A backend's pause, with the gateway's policy applied.
#[derive(Clone)]
pub enum Interruption {
    Question,
    Approval { timeout: Duration, peer_decides: bool },
}

impl Interruption {
    pub fn asks_the_peer(&self) -> bool {
        !matches!(self, Self::Approval { peer_decides: false, .. })
    }
}

impl Draft {
    /// Takes the lease. Taking it from another worker also fences that worker's next write.
    pub fn claim(&mut self, worker: Stamp) -> Result<(), Refusal> {
        match self.task.lease {
            _ if self.task.phase == Phase::Settled => return Err(Refusal::Overtaken),
            Some(lease) if lease.worker == worker => return Ok(()),
            Some(lease) if self.now < lease.until => return Err(Refusal::Overtaken),
            Some(_) => self.record(Event::Fence("taken over by another worker".to_owned())),
            None => {}
        }
        self.task.lease = Some(Lease { worker, until: self.now + LEASE });
        self.task.claims += 1;
        Ok(())
    }

    /// Checks that `worker` still has the lease.
    pub fn hold(&self, worker: Stamp) -> Result<(), Refusal> {
        self.task.lease.filter(|lease| lease.worker == worker).map(drop).ok_or(Refusal::Overtaken)
    }

    pub fn renew(&mut self) {
        if let Some(lease) = &mut self.task.lease {
            lease.until = self.now + LEASE;
        }
    }

    /// Gives up the lease. Unless a worker is woken first, one is owed at `wake_at`.
    pub fn release(&mut self, wake_at: Time) {
        (self.task.lease, self.task.wake_at) = (None, wake_at);
    }

    /// Notes that the task still waits for its context's turn or for its agent.
    pub fn wait_in_line(&mut self) -> Result<(), Refusal> {
        if !matches!(self.task.phase, Phase::Ready(_)) || self.task.lease.is_some() {
            return Err(Refusal::Overtaken);
        }
        self.release((self.now + RECHECK).min(self.task.deadline()));
        Ok(())
    }

    pub fn join_agent_line(&mut self) -> Result<(), Refusal> {
        if !matches!(self.task.phase, Phase::Ready(_)) || self.task.in_agent_line {
            return Err(Refusal::Overtaken);
        }
        (self.task.in_agent_line, self.task.has_turn) = (true, true);
        Ok(())
    }

    /// Records the intent to call the backend. From here on the call may have happened.
    pub fn begin_call(&mut self) -> Result<(), Refusal> {
        let Phase::Ready(reply) = &self.task.phase else { return Err(Refusal::Overtaken) };
        if self.task.cancel_requested {
            return Err(Refusal::Overtaken);
        }
        (self.task.phase, self.task.has_turn) = (Phase::Calling(reply.clone()), true);
        self.start_clock();
        self.renew();
        if self.task.state == State::Submitted {
            self.say(State::Working, vec![]);
        }
        Ok(())
    }

    /// The call provably did not happen. Returns how long to wait before the next.
    pub fn call_refused(
        &mut self,
        asked_delay: Option<Duration>,
        cause: Option<Box<Cause>>,
    ) -> Duration {
        if let Phase::Calling(reply) = &self.task.phase {
            self.task.phase = Phase::Ready(reply.clone());
        }
        if self.task.attempts == 0 {
            self.say_because(State::Working, vec![Part::text(RETRYING)], cause);
        }
        let backoff = Duration::from_millis(500 << self.task.attempts.min(6));
        let delay =
            backoff.max(asked_delay.unwrap_or_default()).min(self.task.deadline() - self.now);
        self.task.attempts += 1;
        self.release(self.now + delay);
        delay
    }

    /// The backend has taken the call and knows the run as `run`.
    pub fn running(&mut self, run: String) {
        if matches!(self.task.phase, Phase::Calling(_)) {
            self.task.phase = Phase::Running;
        }
        self.call_taken();
        self.task.run = Some(run);
    }

    /// Withdraws the note that the call is being retried.
    pub fn call_taken(&mut self) {
        if std::mem::take(&mut self.task.attempts) > 0 {
            self.say(State::Working, vec![]);
        }
    }

    /// Adds output and progress. The head stays as it is, which keeps this to one write unit.
    pub fn append(&mut self, events: &[Event]) {
        if self.task.state.is_terminal() {
            return;
        }
        let working = self.task.state == State::Working && self.task.pause().is_none();
        for event in events {
            if matches!(event, Event::Output(_)) || working {
                self.record(event.clone());
            }
        }
    }

    pub fn pause(
        &mut self,
        interruption: Interruption,
        parts: Vec<Part>,
        token: String,
        live: bool,
    ) {
        self.unpause();
        let kind = match interruption {
            Interruption::Question => {
                self.task.in_agent_line = false;
                self.say(State::InputRequired, parts);
                PauseKind::Question
            }
            Interruption::Approval { timeout, peer_decides } => {
                let id = format!("{}.{}", self.task.id, self.seq() + 1);
                let deadline = (self.now + timeout).min(self.task.ends_by);
                let request = approval::describe(&parts);
                let files: Vec<_> = parts.iter().filter(|part| part.is_file()).cloned().collect();
                self.record(Event::Approval(Record::Asked { id: id.clone(), parts, deadline }));
                if peer_decides {
                    let data =
                        json!({ "approvalId": id, "request": request, "deadline": deadline });
                    let asked = [Part::text(request), Part::data(&data)].into_iter().chain(files);
                    self.say(State::InputRequired, asked.collect());
                } else {
                    self.say(State::Working, vec![Part::text(WAITING_FOR_OPERATOR)]);
                }
                PauseKind::Approval { id, deadline }
            }
        };
        self.task.phase = Phase::Paused(Pause { kind, token, live });
        self.task.attempts = 0;
        self.task.run_deadline.take_if(|_| !self.task.cancel_requested);
    }

    /// The backend has stopped waiting, so an answer that has not reached it never will.
    pub fn unpause(&mut self) {
        let (Phase::Paused(pause) | Phase::Ready(Some(crate::Reply { pause, .. }))) =
            &self.task.phase
        else {
            return;
        };
        self.lapse(&pause.clone());
        self.task.phase = Phase::Running;
        self.start_clock();
        self.say(State::Working, vec![]);
    }

    /// The answer that was being delivered came too late.
    pub fn answer_missed(&mut self) {
        if let Phase::Calling(Some(reply)) = &self.task.phase {
            self.task.phase = Phase::Ready(Some(reply.clone()));
        }
        self.unpause();
    }

    /// Lets go of a paused task until its answer or its deadline.
    pub fn park(&mut self) -> Result<(), Refusal> {
        if self.task.pause().is_none() || self.task.cancel_requested {
            return Err(Refusal::Overtaken);
        }
        self.release(
            self.task.pending_approval().map_or(self.task.ends_by, |(_, deadline)| deadline),
        );
        Ok(())
    }

    /// Lets go so that a fresh invocation can carry on.
    pub fn hand_over(&mut self) {
        self.release(self.now + WAKE_GRACE);
    }

    /// The backend will not stop the run, so it goes on.
    pub fn cancel_refused(&mut self) {
        self.task.cancel_requested = false;
        if self.task.pause().is_some() {
            self.task.run_deadline = None;
        }
    }

    /// A stop that an ended task owes was not confirmed. Its context cannot wait for ever.
    pub fn stop_unconfirmed(&mut self) {
        let gives_up = self.task.is_on_last_stop();
        self.task.attempts += 1;
        if gives_up { self.settle() } else { self.release(self.now + RECHECK) }
    }

    pub(super) fn start_clock(&mut self) {
        self.task
            .run_deadline
            .get_or_insert(self.now + Duration::from_millis(self.task.timeout_ms));
    }
}
