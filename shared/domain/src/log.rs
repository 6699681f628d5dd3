use protocol::{Artifact, Dialect, Message, Metadata, Part, State, Status};
use serde::{Deserialize, Serialize};

use crate::delivery::{Delivery, Feed};
use crate::{Cause, Stamp, Task, Time, approval, output};

/// An entry's place in its log, from 1. It is also the id of the SSE event.
pub type Seq = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub at: Time,
    pub event: Event,
    /// Of the request that brought a message, if the agent is to get it.
    #[serde(default, skip_serializing_if = "Metadata::is_empty")]
    pub request_metadata: Metadata,
}

impl Entry {
    pub fn new(at: Time, event: Event) -> Self {
        Self { at, event, request_metadata: Metadata::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    /// From the peer.
    Message(Message),
    /// Additions to the task's metadata.
    Notes(Metadata),
    Status {
        state: State,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        parts: Vec<Part>,
        /// For the operator alone.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cause: Option<Box<Cause>>,
    },
    Output(output::Chunk),
    /// For the operator alone.
    Approval(approval::Record),
    /// Takes the next slot, so that the worker's next write fails and it reads the head again.
    Fence(String),
}

impl Event {
    /// Whether webhooks are told at once: of a status, or of a complete artifact.
    pub fn is_urgent(&self) -> bool {
        matches!(self, Self::Status { .. } | Self::Output(output::Chunk { last: true, .. }))
    }

    /// Roughly the memory that the event takes.
    pub fn size(&self) -> usize {
        let parts = match self {
            Self::Message(message) => &message.parts[..],
            Self::Status { parts, .. } | Self::Approval(approval::Record::Asked { parts, .. }) => {
                parts
            }
            Self::Output(chunk) => &chunk.artifact.parts,
            _ => &[],
        };
        let labels = if let Self::Output(chunk) = self { chunk.artifact.label_size() } else { 0 };
        Part::memory(parts) + labels + size_of::<Entry>()
    }
}

/// A task's head and every entry up to some moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Log {
    pub task: Task,
    /// Of the write that left the head as it is here.
    pub stamp: Stamp,
    pub entries: Vec<Entry>,
}

/// How much of a task to show.
#[derive(Clone, Copy, Debug)]
pub struct Shown {
    /// The newest messages; all if unset.
    pub history: Option<usize>,
    pub artifacts: bool,
    pub delivery: Delivery,
    pub dialect: Dialect,
}

impl Shown {
    pub fn all(delivery: Delivery, dialect: Dialect) -> Self {
        Self { history: None, artifacts: true, delivery, dialect }
    }
}

impl Log {
    pub fn seq(&self) -> Seq {
        self.entries.len() as Seq
    }

    pub fn after(&self, seq: Seq) -> impl DoubleEndedIterator<Item = (Seq, &Entry)> {
        let skipped = usize::try_from(seq).unwrap_or(usize::MAX);
        self.entries.iter().enumerate().skip(skipped).map(|(at, entry)| (at as Seq + 1, entry))
    }

    pub fn size(&self) -> usize {
        let size = |entry: &Entry| {
            let metadata = entry.request_metadata.iter();
            entry.event.size()
                + metadata.map(|(key, it)| key.len() + it.as_str().len()).sum::<usize>()
        };
        self.entries.iter().map(size).sum()
    }

    /// The message that the backend is owed, and its request's metadata. That is the peer's
    /// newest, apart from those that decided an approval.
    pub fn newest_message(&self) -> Option<(&Message, &Metadata)> {
        let decides = |seq: Seq| {
            let next = self.entries.get(seq as usize).map(|entry| &entry.event);
            matches!(next, Some(Event::Approval(approval::Record::Decided { .. })))
        };
        self.after(0).rev().find_map(|(seq, entry)| match &entry.event {
            Event::Message(message) if !decides(seq) => Some((message, &entry.request_metadata)),
            _ => None,
        })
    }

    /// The backend's own words behind the newest status.
    pub fn cause(&self) -> Option<&Cause> {
        self.entries.iter().rev().find_map(|entry| match &entry.event {
            Event::Status { cause, .. } => Some(cause.as_deref()),
            _ => None,
        })?
    }

    /// The same, if the task failed.
    pub fn failure(&self) -> Option<&Cause> {
        self.cause().filter(|_| self.task.state == State::Failed)
    }

    /// The peer's messages and the agent's questions, oldest first.
    pub fn conversation(&self) -> Vec<Message> {
        let said = self.after(0).filter_map(|(seq, entry)| match &entry.event {
            Event::Message(message) => Some(self.task.claim_message(message.clone())),
            Event::Status { state: State::InputRequired, .. } => {
                self.task.status(seq, entry)?.message
            }
            _ => None,
        });
        said.collect()
    }

    pub fn artifacts(&self) -> Vec<Artifact> {
        output::artifacts(&self.entries)
    }

    /// The newest status, as it is stored.
    pub fn status(&self) -> Option<Status> {
        self.after(0).rev().find_map(|(seq, entry)| self.task.status(seq, entry))
    }

    /// The task as a peer that polls it sees it.
    pub fn view(&self, shown: Shown) -> protocol::Task {
        let mut view = self.task.bare_view(self.status());
        if shown.history != Some(0) {
            view.history = self.conversation();
            keep_newest(&mut view.history, shown);
        }
        view.artifacts =
            shown.artifacts.then(|| Feed::after(self, self.seq(), shown.delivery).artifacts(self));
        for entry in &self.entries {
            if let Event::Notes(notes) = &entry.event {
                view.metadata.extend(notes.clone());
            }
        }
        // The frameworks that would take closing words for the answer all speak 0.3.
        if let (Some(output), Dialect::V03) = (&view.artifacts, shown.dialect) {
            shown.delivery.move_closing_words(&mut view.status, &mut view.metadata, output);
            self.task.repeat_answer_as_data(&mut view.status, output);
            // When it polls, CrewAI reads only the history.
            if self.task.origin.accepts_only_json {
                end_history_with_status(&mut view, shown);
            }
        }
        view
    }

    /// The task as it goes out in reply to a send, in a stream or to a webhook.
    pub fn reply(&self, shown: Shown) -> protocol::Task {
        let mut view = self.view(shown);
        shown.delivery.move_progress(&mut view.status, &mut view.metadata);
        // Without artifacts, Agent Framework takes the last message for the answer: the peer's own.
        if view.artifacts.as_ref().is_some_and(Vec::is_empty) {
            end_history_with_status(&mut view, shown);
        }
        view
    }

    pub fn has_status_after(&self, seq: Seq) -> bool {
        self.after(seq).any(|(_, entry)| matches!(entry.event, Event::Status { .. }))
    }
}

fn end_history_with_status(view: &mut protocol::Task, shown: Shown) {
    if view.status.state.is_terminal() && view.history.last() != view.status.message.as_ref() {
        view.history.extend(view.status.message.clone());
        keep_newest(&mut view.history, shown);
    }
}

fn keep_newest(history: &mut Vec<Message>, shown: Shown) {
    history.drain(..shown.history.map_or(0, |kept| history.len().saturating_sub(kept)));
}

impl Task {
    /// The status that an entry announces, if it is one.
    pub fn status(&self, seq: Seq, entry: &Entry) -> Option<Status> {
        let Event::Status { state, parts, .. } = &entry.event else { return None };
        let message = (!parts.is_empty()).then(|| {
            let id = format!("{}.{seq}", self.id);
            self.claim_message(Message::new(protocol::Role::Agent, id, parts.clone()))
        });
        Some(Status { state: *state, message, timestamp: Some(entry.at) })
    }

    /// The task with no history or artifacts. Without a `status`, it has the head's.
    pub fn bare_view(&self, status: Option<Status>) -> protocol::Task {
        let of_head = Status { state: self.state, message: None, timestamp: Some(self.status_at) };
        protocol::Task {
            id: self.id.to_string(),
            context_id: self.context.to_string(),
            status: status.unwrap_or(of_head),
            artifacts: None,
            history: Vec::new(),
            metadata: Metadata::new(),
        }
    }

    pub fn claim_message(&self, message: Message) -> Message {
        let (task_id, context_id) = (Some(self.id.to_string()), Some(self.context.to_string()));
        Message { task_id, context_id, ..message }
    }
}
