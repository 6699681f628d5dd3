//! What a peer or an operator may do to a task.

use protocol::{Message, State};

use super::{Draft, Ending, Received, Refusal};
use crate::abilities::Stop;
use crate::approval::{Decider, Decision, Record, Verdict};
use crate::limits::{WAKE_GRACE, WEBHOOKS_PER_TASK};
use crate::{Answer, Event, Phase, Reply};

impl Draft {
    /// Cancels at once if nothing runs. Otherwise the worker does, once the run has stopped.
    pub fn cancel(&mut self, stop: Stop) -> Result<(), Refusal> {
        match self.task.state {
            State::Canceled => {}
            state if state.is_terminal() => return Err(Refusal::Ended),
            _ if !self.task.may_be_alive() => self.end(Ending::Canceled, false),
            _ if stop == Stop::Never => return Err(Refusal::Unstoppable),
            _ if self.task.cancel_requested => {}
            _ => {
                self.task.cancel_requested = true;
                // A paused task has no deadline, and its stop needs one.
                self.start_clock();
                self.task.wake_at = self.now + WAKE_GRACE;
                self.record(Event::Fence("cancel requested".to_owned()));
            }
        }
        Ok(())
    }

    /// A newer task in the context cancels an unanswered question.
    pub fn supersede(&mut self) -> Result<(), Refusal> {
        if !self.task.has_open_question() {
            return Err(Refusal::Overtaken);
        }
        self.cancel(Stop::ByRequest)
    }

    pub fn answer(&mut self, received: Received) -> Result<(), Refusal> {
        if !self.task.has_open_question() {
            return Err(self.not_waiting());
        }
        self.receive(received);
        self.reply(Answer::Message);
        Ok(())
    }

    /// The first decision wins. `message` is the peer's, if it is the one that decides.
    pub fn decide(
        &mut self,
        verdict: &Verdict,
        by: Decider,
        message: Option<Message>,
    ) -> Result<(), Refusal> {
        let (id, deadline) = self.task.pending_approval().ok_or_else(|| self.not_waiting())?;
        if matches!(by, Decider::Peer(_)) && self.task.state != State::InputRequired {
            return Err(Refusal::NotWaiting);
        }
        if id != verdict.approval_id || (deadline <= self.now && by != Decider::Deadline) {
            return Err(Refusal::NoSuchApproval);
        }
        let (id, decision) = (id.to_owned(), verdict.decision);
        if let Some(message) = message {
            self.record(Event::Message(message));
        }
        let expired = verdict.expired && decision == Decision::Deny;
        self.record(Event::Approval(Record::Decided { id, decision, by, expired }));
        self.reply(Answer::Decision(decision));
        Ok(())
    }

    pub fn add_webhook(&mut self) -> Result<(), Refusal> {
        if self.task.webhooks >= WEBHOOKS_PER_TASK {
            return Err(Refusal::TooManyWebhooks);
        }
        self.task.webhooks += 1;
        Ok(())
    }

    pub fn remove_webhook(&mut self) {
        self.task.webhooks = self.task.webhooks.saturating_sub(1);
    }

    fn reply(&mut self, answer: Answer) {
        let reply = self.task.pause().map(|pause| Reply { pause: pause.clone(), answer });
        self.task.phase = Phase::Ready(reply);
        self.task.wake_at = self.now + WAKE_GRACE;
        self.say(State::Working, vec![]);
    }

    fn not_waiting(&self) -> Refusal {
        if self.task.state.is_terminal() { Refusal::Ended } else { Refusal::NotWaiting }
    }
}
