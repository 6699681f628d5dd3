//! Every change to a task, as a pure function of the task, what happened and the time.
//!
//! A caller makes a [`Draft`] of the task as it read it and applies transitions to it. The store
//! commits the draft only if the task is still as read; otherwise the caller reads and drafts anew.

mod by_request;
mod by_worker;
mod in_queues;

use std::time::Duration;

use protocol::{ErrorKind, Message, Metadata, Part, State};

pub use by_worker::PausePolicy;

use crate::approval::ApprovalEvent;
use crate::config::{Agent, TenantConfig};
use crate::limits::{COMMITS_READ_WITH_HEAD, HISTORY_BYTES, HOUR_MS, WAKE_GRACE};
use crate::queue::{Admissions, Place};
use crate::webhook::Registration;
use crate::{
    AgentId, Cause, ContextId, Continuation, Entry, Failure, Head, Log, LogEvent, Origin, Owner,
    Pause, PauseKind, Phase, Seq, TaskId, Time, size,
};

/// Why a transition does not apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the task has already ended")]
    Ended,
    #[error("the agent cannot stop a task that is running")]
    Unstoppable,
    #[error("the task is not waiting for input")]
    NotWaiting,
    #[error("that approval is not the one that is waiting")]
    NoSuchApproval,
    #[error("the task has as many webhooks as it can take")]
    TooManyWebhooks,
    /// Another worker has the task, or it has moved on since this one looked.
    #[error("the task has moved on")]
    Overtaken,
}

impl From<Refusal> for protocol::Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NoSuchApproval => Self::invalid("approvalId", refusal),
            Refusal::TooManyWebhooks => Self::invalid("taskId", refusal),
            _ => ErrorKind::UnsupportedOperation.because(format!("Not possible: {refusal}")),
        }
    }
}

/// How a task ends.
#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// With any closing words of the agent's.
    Completed(Vec<Part>),
    Canceled,
    Failed(Failure),
    Rejected(String),
}

/// A peer's message, and what is stored with it.
#[derive(Clone, Debug)]
pub struct Received {
    pub message: Message,
    pub request_metadata: Metadata,
    /// Additions to the task's metadata.
    pub notes: Metadata,
}

impl Received {
    /// See [`Entry::size`].
    pub fn size(&self) -> usize {
        let metadata = [&self.request_metadata, &self.notes].map(size::of_metadata);
        size::of_message(&self.message) + metadata.iter().sum::<usize>()
    }
}

/// A message that is to become a task.
pub struct NewTask {
    pub id: TaskId,
    pub owner: Owner,
    pub context: ContextId,
    pub agent: AgentId,
    pub origin: Origin,
    pub received: Received,
    /// Why the task ends at once, without a run.
    pub rejection: Option<String>,
    /// Equal for resends of one message. Unset if there is to be no deduplication.
    pub fingerprint: Option<String>,
    pub webhook: Option<Registration>,
}

/// The next head and the entries that go with it.
pub struct Draft {
    pub head: Head,
    /// To be added to the log.
    pub entries: Vec<Entry>,
    pub now: Time,
    /// The time of its entries. Clocks differ between instances, and a task's must not run backward.
    pub at: Time,
    /// The free slots that it takes, if any.
    pub admissions: Admissions,
    /// For the audit, if the change is an operator's cancel.
    pub(crate) canceled_by: Option<String>,
    base: Seq,
    /// The size of the entries up to `base`.
    base_bytes: usize,
}

impl Draft {
    /// A draft that changes nothing yet.
    pub fn of(log: &Log, now: Time) -> Self {
        Self { base_bytes: log.size(), ..Self::after(log.head.clone(), log.seq(), now) }
    }

    fn after(head: Head, base: Seq, now: Time) -> Self {
        let at = now.max(head.status_at);
        Self {
            head,
            entries: Vec::new(),
            now,
            at,
            admissions: Admissions::PASS,
            canceled_by: None,
            base,
            base_bytes: 0,
        }
    }

    /// A task that has just been accepted.
    pub fn create(
        new: &NewTask,
        (config, agent): (&TenantConfig, &Agent),
        ticket: u64,
        admissions: Admissions,
        now: Time,
    ) -> Self {
        let head = Head {
            id: new.id,
            owner: new.owner.clone(),
            context: new.context.clone(),
            agent: new.agent.clone(),
            origin: new.origin.clone(),
            version: 0,
            seq: 0,
            state: State::Submitted,
            status_at: now,
            status_seq: None,
            created: now,
            ends_by: now + Duration::from_millis(config.max_task_hours * HOUR_MS),
            retention_ms: config.retention_hours * HOUR_MS,
            audit_days: config.audit_days,
            timeout_ms: agent.timeout_ms,
            phase: Phase::Ready(None),
            wake_at: now + WAKE_GRACE,
            lease: None,
            run: None,
            run_deadline: None,
            attempts: 0,
            claims: 0,
            cancel_requested: false,
            ticket,
            in_context: Place::Outside,
            at_agent: Place::Outside,
            outages: 0,
            unrecorded_turn: None,
            webhooks: new.webhook.iter().count(),
            tokens: None,
            estimated_tokens: 0,
            started_at: None,
        };
        let mut draft = Self::after(head, 0, now);
        draft.receive(new.received.clone());
        match &new.rejection {
            Some(reason) => draft.finish(Ending::Rejected(reason.clone())),
            None => {
                let state = if draft.enter(admissions) { State::Working } else { State::Submitted };
                draft.set_status(state, vec![]);
            }
        }
        draft
    }

    /// The number of the newest entry, these included.
    pub fn seq(&self) -> Seq {
        self.base + self.entries.len() as Seq
    }

    /// The id of the approval that it asks for, if any.
    pub fn new_approval(&self) -> Option<&str> {
        self.entries.iter().find_map(|entry| match &entry.event {
            LogEvent::Approval(ApprovalEvent::Asked { id, .. }) => Some(id.as_str()),
            _ => None,
        })
    }

    /// Whether it has an approval's decision or its lapse.
    pub fn ends_approval(&self) -> bool {
        use ApprovalEvent::{Decided, Lapsed};
        self.entries
            .iter()
            .any(|it| matches!(it.event, LogEvent::Approval(Decided { .. } | Lapsed { .. })))
    }

    fn record(&mut self, event: LogEvent) {
        self.entries.push(Entry::new(self.at, event));
    }

    fn receive(&mut self, Received { message, request_metadata, notes }: Received) {
        self.entries.push(Entry {
            at: self.at,
            event: LogEvent::Message(message),
            request_metadata,
        });
        if !notes.is_empty() {
            self.record(LogEvent::Notes(notes));
        }
    }

    fn set_status(&mut self, state: State, parts: Vec<Part>) {
        self.set_status_with_cause(state, parts, None);
    }

    fn set_status_with_cause(&mut self, state: State, parts: Vec<Part>, cause: Option<Box<Cause>>) {
        let has_message = !parts.is_empty();
        self.record(LogEvent::Status { state, parts, cause });
        (self.head.state, self.head.status_at) = (state, self.at);
        self.head.status_seq = has_message.then_some(self.seq());
    }

    /// Ends a task that has no run alive. One that has already ended keeps its state.
    pub fn finish(&mut self, ending: Ending) {
        if !self.head.state.is_terminal() {
            self.set_final_status(ending);
        }
        self.settle();
    }

    /// The context's slot tells the next task of the turn. That task reads it before it calls its
    /// agent, so the log must be one that is quick to read.
    fn may_leave_turn_to_next_task(&self) -> bool {
        let bytes = self.base_bytes + self.entries.iter().map(Entry::size).sum::<usize>();
        self.head.origin.keeps_history
            && matches!(self.head.in_context, Place::Alone | Place::Holding(_))
            && self.seq() < COMMITS_READ_WITH_HEAD as Seq
            && bytes <= HISTORY_BYTES
    }

    fn set_final_status(&mut self, ending: Ending) {
        if let Phase::Paused(pause) | Phase::Ready(Some(Continuation { pause, .. })) =
            &self.head.phase
        {
            self.lapse(&pause.clone());
        }
        self.stop_waiting();
        self.head.outages = match &ending {
            Ending::Failed(failure) if failure.is_outage() => self.head.outages + 1,
            // These say nothing of the agent.
            Ending::Canceled => self.head.outages,
            Ending::Failed(_) if matches!(self.head.phase, Phase::Ready(_)) => self.head.outages,
            _ => 0,
        };
        match ending {
            Ending::Completed(parts) => {
                if self.may_leave_turn_to_next_task() {
                    self.head.unrecorded_turn.get_or_insert(self.head.id);
                }
                self.set_status(State::Completed, parts)
            }
            Ending::Canceled => self.set_status(State::Canceled, vec![]),
            Ending::Failed(Failure { reason, cause }) => {
                self.set_status_with_cause(State::Failed, vec![Part::text(reason)], cause)
            }
            Ending::Rejected(reason) => self.set_status(State::Rejected, vec![Part::text(reason)]),
        }
        self.head.attempts = 0;
    }

    /// Nothing more is owed, so the task gives up its lease and its places in queues.
    pub fn settle(&mut self) {
        let head = &mut self.head;
        (head.phase, head.lease) = (Phase::Settled, None);
        (head.in_context, head.at_agent) = (Place::Outside, Place::Outside);
    }

    fn lapse(&mut self, pause: &Pause) {
        if let PauseKind::Approval { id, .. } = &pause.kind {
            self.record(LogEvent::Approval(ApprovalEvent::Lapsed { id: id.clone() }));
        }
    }
}

#[cfg(test)]
mod tests;
