//! A task's log: everything that was said and done, in order.

use protocol::{Artifact, Message, Metadata, Part, State, Status};

use crate::approval::{self, Approval};
use crate::outline::{EntryKind, Outline};
use crate::output::{Assembly, Chunk};
use crate::{Cause, Head, Time, WriteId, size};

/// An entry's place in its log, from 1. It is also the id of the SSE event.
pub type Seq = u64;

/// One event in a log, with its time.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub at: Time,
    pub event: LogEvent,
    /// Of the request that brought a message, if the agent is to get it.
    pub request_metadata: Metadata,
}

impl Entry {
    pub fn new(at: Time, event: LogEvent) -> Self {
        Self { at, event, request_metadata: Metadata::new() }
    }

    /// What it counts toward [`crate::limits::LOG_BYTES`].
    pub fn size(&self) -> usize {
        self.event.size() + size::of_metadata(&self.request_metadata)
    }

    /// Whether it is part of [`Log::conversation`].
    pub(crate) fn is_said(&self) -> bool {
        match &self.event {
            LogEvent::Status { state: State::InputRequired, parts, .. } => !parts.is_empty(),
            event => matches!(event, LogEvent::Message(_)),
        }
    }

    /// Its output, if that is what it holds.
    pub fn chunk(&self) -> Option<&Chunk> {
        if let LogEvent::Output(chunk) = &self.event { Some(chunk) } else { None }
    }
}

/// What an entry says.
#[derive(Clone, Debug, PartialEq)]
pub enum LogEvent {
    /// From the peer.
    Message(Message),
    /// Additions to the task's metadata.
    Notes(Metadata),
    Status {
        state: State,
        parts: Vec<Part>,
        /// For the operator alone.
        cause: Option<Box<Cause>>,
    },
    Output(Chunk),
    /// For the operator alone.
    Approval(approval::ApprovalEvent),
    /// Takes the next number, so that the worker's next write fails and it reads the head again.
    Fence(String),
    /// Stands for an entry that has not been read, with its kind if that is known. Never stored.
    Unread(Option<EntryKind>),
}

impl LogEvent {
    /// Whether webhooks are told at once: of a status, or of a complete artifact.
    pub fn is_urgent(&self) -> bool {
        matches!(self, Self::Status { .. } | Self::Output(Chunk { last: true, .. }))
    }

    /// What was said in it, by the peer or the agent.
    pub fn parts(&self) -> &[Part] {
        match self {
            Self::Message(Message { parts, .. })
            | Self::Status { parts, .. }
            | Self::Output(Chunk { artifact: Artifact { parts, .. }, .. })
            | Self::Approval(approval::ApprovalEvent::Asked { parts, .. }) => parts,
            _ => &[],
        }
    }

    /// No less than it takes in the store, nor in memory.
    pub fn size(&self) -> usize {
        let content = match self {
            Self::Message(message) => size::of_message(message),
            Self::Notes(notes) => size::of_metadata(notes),
            Self::Status { parts, cause, .. } => {
                size::of_parts(parts) + cause.as_ref().map_or(0, |it| size::of_text(&it.message))
            }
            Self::Approval(approval::ApprovalEvent::Asked { parts, .. }) => size::of_parts(parts),
            Self::Output(chunk) => size::of_artifact(&chunk.artifact),
            Self::Approval(_) | Self::Fence(_) | Self::Unread(_) => 0,
        };
        content + size_of::<Entry>()
    }
}

/// A task's head and its entries up to some moment. Some may be unread: see [`crate::outline`].
#[derive(Clone, Debug)]
pub struct Log {
    pub head: Head,
    /// The write that left the head as it is here.
    pub write: WriteId,
    pub entries: Vec<Entry>,
    pub outline: Outline,
}

/// How far a task has come. A commit raises either part, and of two at once each may raise another.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    /// Of the head.
    pub version: u64,
    pub seq: Seq,
}

impl Position {
    /// What is known from both.
    pub fn with(self, other: Self) -> Self {
        Self { version: self.version.max(other.version), seq: self.seq.max(other.seq) }
    }

    /// Whether a copy of the task at `known` lacks anything.
    pub fn adds_to(self, known: Self) -> bool {
        known.with(self) != known
    }
}

impl Log {
    /// A log with all of its entries.
    pub fn new(head: Head, write: WriteId, entries: Vec<Entry>) -> Self {
        Self { outline: Outline::default().with(0, &entries), head, write, entries }
    }

    pub fn append(&mut self, mut entries: Vec<Entry>) {
        self.outline = self.outline.with(self.seq(), &entries);
        self.entries.append(&mut entries);
    }

    /// The number of the newest entry.
    pub fn seq(&self) -> Seq {
        self.entries.len() as Seq
    }

    pub fn position(&self) -> Position {
        Position { version: self.head.version, seq: self.seq() }
    }

    /// The entries after number `seq`, each with its own number.
    pub fn after(&self, seq: Seq) -> impl DoubleEndedIterator<Item = (Seq, &Entry)> {
        let skipped = usize::try_from(seq).unwrap_or(usize::MAX);
        self.entries.iter().enumerate().skip(skipped).map(|(at, entry)| (at as Seq + 1, entry))
    }

    /// The size of all of its entries, read or not.
    pub fn size(&self) -> usize {
        self.outline.size
    }

    /// The message that the backend is owed, and its request's metadata. That is the peer's
    /// newest, apart from those that decided an approval.
    pub fn newest_message(&self) -> Option<(&Message, &Metadata)> {
        let decides = |seq: Seq| {
            let next = self.entries.get(seq as usize).map(|entry| &entry.event);
            matches!(next, Some(LogEvent::Approval(approval::ApprovalEvent::Decided { .. })))
        };
        self.after(0).rev().find_map(|(seq, entry)| match &entry.event {
            LogEvent::Message(message) if !decides(seq) => Some((message, &entry.request_metadata)),
            _ => None,
        })
    }

    /// The backend's own words behind the newest status.
    pub fn cause(&self) -> Option<&Cause> {
        self.entries.iter().rev().find_map(|entry| match &entry.event {
            LogEvent::Status { cause, .. } => Some(cause.as_deref()),
            _ => None,
        })?
    }

    /// The same, if the task failed.
    pub fn failure(&self) -> Option<&Cause> {
        self.cause().filter(|_| self.head.state == State::Failed)
    }

    /// The peer's messages and the agent's questions, oldest first.
    pub fn conversation(&self) -> Vec<Message> {
        let said = self.after(0).filter_map(|(seq, entry)| match &entry.event {
            LogEvent::Message(message) => Some(self.head.with_ids(message.clone())),
            LogEvent::Status { state: State::InputRequired, .. } => {
                self.head.status(seq, entry)?.message
            }
            _ => None,
        });
        said.collect()
    }

    /// All output so far, whoever may see it.
    pub fn artifacts(&self) -> Vec<Artifact> {
        artifacts(&self.entries)
    }

    /// Every approval that the task has asked for, oldest first.
    pub fn approvals(&self) -> Vec<Approval> {
        approval::from_entries(&self.entries)
    }

    pub fn approval(&self, id: &str) -> Option<Approval> {
        self.approvals().into_iter().find(|it| it.approval_id == id)
    }

    /// The newest status, as it is stored.
    pub fn status(&self) -> Option<Status> {
        self.after(0).rev().find_map(|(seq, entry)| self.head.status(seq, entry))
    }

    pub fn has_status_after(&self, seq: Seq) -> bool {
        self.outline.status > seq
    }
}

/// The artifacts that the entries add up to.
pub(crate) fn artifacts<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<Artifact> {
    Assembly::of(entries.into_iter().filter_map(Entry::chunk)).into_artifacts()
}

impl Head {
    /// The status that an entry announces, if it is one.
    pub fn status(&self, seq: Seq, entry: &Entry) -> Option<Status> {
        let LogEvent::Status { state, parts, .. } = &entry.event else { return None };
        let message = (!parts.is_empty()).then(|| {
            let id = format!("{}.{seq}", self.id);
            self.with_ids(Message::new(protocol::Role::Agent, id, parts.clone()))
        });
        Some(Status { state: *state, message, timestamp: Some(entry.at) })
    }

    /// The message with this task's id and context.
    pub fn with_ids(&self, message: Message) -> Message {
        let (task_id, context_id) = (Some(self.id.to_string()), Some(self.context.to_string()));
        Message { task_id, context_id, ..message }
    }
}
