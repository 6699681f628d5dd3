//! Every change to a task, as a pure function of the task, what happened and the time.
//!
//! A caller makes a [`Draft`] of the task as it read it and applies transitions to it. The store
//! commits the draft only if the task is still as read; otherwise the caller reads and drafts anew.

mod by_caller;
mod by_worker;

use std::time::Duration;

use protocol::{Message, Metadata, Part, State};

pub use by_worker::Interruption;

use crate::approval::Record;
use crate::config::{Agent, TenantConfig};
use crate::limits::WAKE_GRACE;
use crate::{
    AgentId, Cause, ContextId, Entry, Event, Failure, Log, Origin, Owner, Pause, PauseKind, Phase,
    Reply, Seq, Task, TaskId, Time,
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
#[derive(Clone)]
pub struct Received {
    pub message: Message,
    pub request_metadata: Metadata,
    /// Additions to the task's metadata.
    pub notes: Metadata,
}

pub struct NewTask {
    pub id: TaskId,
    pub owner: Owner,
    pub context: ContextId,
    pub agent: AgentId,
    pub origin: Origin,
    pub received: Received,
    /// Why the task ends at once, without a run.
    pub rejection: Option<String>,
}

/// The next head and the entries that go with it.
pub struct Draft {
    pub task: Task,
    pub entries: Vec<Entry>,
    pub now: Time,
    base: Seq,
}

impl Draft {
    pub fn of(log: &Log, now: Time) -> Self {
        Self { task: log.task.clone(), entries: Vec::new(), now, base: log.seq() }
    }

    /// A task that has just been accepted; `first` if nothing is ahead of it in its context.
    pub fn create(
        new: &NewTask,
        config: &TenantConfig,
        agent: &Agent,
        first: bool,
        now: Time,
    ) -> Self {
        const HOUR_MS: u64 = 3_600_000;
        let task = Task {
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
            timeout_ms: agent.timeout_ms,
            phase: Phase::Ready(None),
            wake_at: now + WAKE_GRACE,
            lease: None,
            run: None,
            run_deadline: None,
            attempts: 0,
            claims: 0,
            cancel_requested: false,
            has_turn: first,
            in_agent_line: false,
            webhooks: 0,
        };
        let mut draft = Self { task, entries: Vec::new(), now, base: 0 };
        draft.receive(new.received.clone());
        match &new.rejection {
            Some(reason) => draft.end(Ending::Rejected(reason.clone()), false),
            None if first && agent.max_concurrent_runs.is_none() => {
                draft.say(State::Working, vec![])
            }
            None => draft.say(State::Submitted, vec![]),
        }
        draft
    }

    /// The number of the newest entry, these included.
    pub fn seq(&self) -> Seq {
        self.base + self.entries.len() as Seq
    }

    fn record(&mut self, event: Event) {
        self.entries.push(Entry::new(self.now, event));
    }

    fn receive(&mut self, Received { message, request_metadata, notes }: Received) {
        self.entries.push(Entry { at: self.now, event: Event::Message(message), request_metadata });
        if !notes.is_empty() {
            self.record(Event::Notes(notes));
        }
    }

    fn say(&mut self, state: State, parts: Vec<Part>) {
        self.say_because(state, parts, None);
    }

    fn say_because(&mut self, state: State, parts: Vec<Part>, cause: Option<Box<Cause>>) {
        let has_message = !parts.is_empty();
        // Clocks differ between instances, and a task's status times must not run backward.
        self.now = self.now.max(self.task.status_at);
        self.record(Event::Status { state, parts, cause });
        (self.task.state, self.task.status_at) = (state, self.now);
        self.task.status_seq = has_message.then_some(self.seq());
    }

    /// Ends the task, unless it has ended. With `owes_stop` it keeps its turn until that is done.
    pub fn end(&mut self, ending: Ending, owes_stop: bool) {
        if self.task.state.is_terminal() {
            return;
        }
        if let Phase::Paused(pause) | Phase::Ready(Some(Reply { pause, .. })) = &self.task.phase {
            self.lapse(&pause.clone());
        }
        match ending {
            Ending::Completed(parts) => self.say(State::Completed, parts),
            Ending::Canceled => self.say(State::Canceled, vec![]),
            Ending::Failed(Failure { reason, cause }) => {
                self.say_because(State::Failed, vec![Part::text(reason)], cause)
            }
            Ending::Rejected(reason) => self.say(State::Rejected, vec![Part::text(reason)]),
        }
        self.task.attempts = 0;
        if owes_stop {
            self.task.phase = Phase::Stopping;
        } else {
            self.settle();
        }
    }

    /// Nothing more is owed, so the task gives up its lease and its places in line.
    pub fn settle(&mut self) {
        let task = &mut self.task;
        (task.phase, task.lease, task.in_agent_line) = (Phase::Settled, None, false);
    }

    fn lapse(&mut self, pause: &Pause) {
        if let PauseKind::Approval { id, .. } = &pause.kind {
            self.record(Event::Approval(Record::Lapsed { id: id.clone() }));
        }
    }
}
