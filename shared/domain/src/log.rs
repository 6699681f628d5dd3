use protocol::{
    Artifact, ArtifactUpdate, Message, Metadata, Part, State, Status, StatusUpdate, StreamEvent,
};
use serde::{Deserialize, Serialize};

use crate::{Stamp, Task, Time, approval, output};

/// An entry's place in its log, from 1. It is also the id of the SSE event.
pub type Seq = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub at: Time,
    pub event: Event,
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
    },
    Output(output::Chunk),
    /// For the operator alone.
    Approval(approval::Record),
    /// Takes the next slot, so that the worker's next write fails and it reads the head again.
    Fence(String),
}

impl Event {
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
}

impl Shown {
    pub const ALL: Self = Self { history: None, artifacts: true };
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
        self.entries.iter().map(|entry| entry.event.size()).sum()
    }

    /// The peer's newest message, which is the one that the backend is owed.
    pub fn newest_message(&self) -> Option<&Message> {
        self.entries.iter().rev().find_map(|entry| match &entry.event {
            Event::Message(message) => Some(message),
            _ => None,
        })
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

    /// The task as its peer sees it.
    pub fn view(&self, shown: Shown) -> protocol::Task {
        let status = self.after(0).rev().find_map(|(seq, entry)| self.task.status(seq, entry));
        let mut view = self.task.bare_view(status);
        if shown.history != Some(0) {
            view.history = self.conversation();
            let surplus = shown.history.map_or(0, |kept| view.history.len().saturating_sub(kept));
            view.history.drain(..surplus);
        }
        view.artifacts = shown.artifacts.then(|| self.artifacts());
        for entry in &self.entries {
            if let Event::Notes(notes) = &entry.event {
                view.metadata.extend(notes.clone());
            }
        }
        view
    }

    /// What a subscriber is told of the entries after `seq`.
    pub fn updates(&self, seq: Seq) -> impl Iterator<Item = (Seq, StreamEvent)> {
        self.after(seq).filter_map(|(seq, entry)| {
            let (task_id, context_id) = (self.task.id.to_string(), self.task.context.to_string());
            let update = match &entry.event {
                Event::Output(chunk) => StreamEvent::ArtifactUpdate(ArtifactUpdate {
                    task_id,
                    context_id,
                    artifact: chunk.artifact.clone(),
                    append: chunk.append,
                    last_chunk: chunk.last,
                }),
                _ => {
                    let status = self.task.status(seq, entry)?;
                    StreamEvent::StatusUpdate(StatusUpdate { task_id, context_id, status })
                }
            };
            Some((seq, update))
        })
    }
}

impl Task {
    /// The status that an entry announces, if it is one.
    pub fn status(&self, seq: Seq, entry: &Entry) -> Option<Status> {
        let Event::Status { state, parts } = &entry.event else { return None };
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
