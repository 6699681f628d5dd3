//! What a peer or an operator may do to a task.

use protocol::{Message, State};

use super::{Draft, Ending, Received, Refusal};
use crate::abilities::StopMethod;
use crate::approval::{ApprovalEvent, Decider, Decision, Verdict};
use crate::limits::{WAKE_GRACE, WEBHOOKS_PER_TASK};
use crate::{Continuation, ContinuationKind, LogEvent, Pace, Phase};

impl Draft {
    /// Cancels at once if nothing runs. Otherwise the worker does, once the run has stopped.
    pub fn cancel(&mut self, stop: StopMethod) -> Result<(), Refusal> {
        match self.head.state {
            State::Canceled => {}
            state if state.is_terminal() => return Err(Refusal::Ended),
            _ if !self.head.may_be_alive() => self.finish(Ending::Canceled),
            _ if stop == StopMethod::Never => return Err(Refusal::Unstoppable),
            _ if self.head.cancel_requested => {}
            _ => {
                self.head.cancel_requested = true;
                self.stop_waiting();
                // A paused task has no deadline, and its stop needs one.
                self.start_clock();
                self.head.wake_at = self.now + WAKE_GRACE;
                self.record(LogEvent::Fence("cancel requested".to_owned()));
            }
        }
        Ok(())
    }

    /// The same by an operator. The audit has it, unless it changes nothing.
    pub fn cancel_by(&mut self, stop: StopMethod, operator: Option<&str>) -> Result<(), Refusal> {
        let seq = self.seq();
        self.cancel(stop)?;
        self.canceled_by = operator.filter(|_| self.seq() > seq).map(str::to_owned);
        Ok(())
    }

    /// A newer task in the context cancels an unanswered question.
    pub fn supersede(&mut self) -> Result<(), Refusal> {
        if !self.head.has_open_question() {
            return Err(Refusal::Overtaken);
        }
        self.cancel(StopMethod::ByRequest)
    }

    /// Takes the peer's answer to the open question.
    pub fn answer(&mut self, received: Received) -> Result<(), Refusal> {
        if !self.head.has_open_question() {
            return Err(self.not_waiting());
        }
        self.receive(received);
        self.continue_with(ContinuationKind::Message);
        Ok(())
    }

    /// A decision that comes in no message: a person's, or the deadline's. The first one wins.
    pub fn decide(&mut self, verdict: &Verdict, by: Decider) -> Result<(), Refusal> {
        self.record_decision(verdict, by, None)
    }

    /// A peer's decision, with the message that it came in.
    pub fn decide_by_message(
        &mut self,
        verdict: &Verdict,
        by: Decider,
        message: Message,
    ) -> Result<(), Refusal> {
        self.record_decision(verdict, by, Some(message))
    }

    fn record_decision(
        &mut self,
        verdict: &Verdict,
        by: Decider,
        message: Option<Message>,
    ) -> Result<(), Refusal> {
        let (id, deadline) = self.head.pending_approval().ok_or_else(|| self.not_waiting())?;
        if matches!(by, Decider::Peer(_)) && self.head.state != State::InputRequired {
            return Err(Refusal::NotWaiting);
        }
        if id != verdict.approval_id || (deadline <= self.now && by != Decider::Deadline) {
            return Err(Refusal::NoSuchApproval);
        }
        let (id, decision) = (id.to_owned(), verdict.decision);
        if let Some(message) = message {
            self.record(LogEvent::Message(message));
        }
        let expired = verdict.expired && decision == Decision::Deny;
        let reason = verdict.reason.clone();
        self.record(LogEvent::Approval(ApprovalEvent::Decided {
            id,
            decision,
            by,
            expired,
            reason,
        }));
        self.continue_with(ContinuationKind::Decision(decision));
        Ok(())
    }

    /// A reader needs the task's unfinished output at this pace.
    pub fn raise_pace(&mut self, pace: Pace) {
        if self.head.is_slower_than(pace) {
            self.head.origin.pace = pace;
        }
    }

    /// The head counts its webhooks, which are items of their own.
    pub fn count_webhook(&mut self) -> Result<(), Refusal> {
        if self.head.webhooks >= WEBHOOKS_PER_TASK {
            return Err(Refusal::TooManyWebhooks);
        }
        self.head.webhooks += 1;
        Ok(())
    }

    pub fn uncount_webhook(&mut self) {
        self.head.webhooks = self.head.webhooks.saturating_sub(1);
    }

    fn continue_with(&mut self, kind: ContinuationKind) {
        let continuation =
            self.head.pause().map(|pause| Continuation { pause: pause.clone(), kind });
        self.head.phase = Phase::Ready(continuation);
        self.head.wake_at = self.now + WAKE_GRACE;
        self.set_status(State::Working, vec![]);
    }

    fn not_waiting(&self) -> Refusal {
        if self.head.state.is_terminal() { Refusal::Ended } else { Refusal::NotWaiting }
    }
}
