//! Which entries of a log a reader needs, so that a call reads about as much as it returns.
//!
//! A task is opened with only its newest entries. The others are [`LogEvent::Unread`], and its
//! [`Outline`] says where among them to look. [`Log::gap`] names the next that a [`Need`] lacks.

use std::ops::RangeInclusive;

use protocol::State;

use crate::delivery::Delivery;
use crate::output::ANSWER;
use crate::{Entry, Log, LogEvent, Seq, ViewOptions};

/// Large entries are stored apart by their kind, and can be read without the other kinds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EntryKind {
    Message,
    Output,
    Other,
}

const ALL: &[EntryKind] = &[EntryKind::Message, EntryKind::Output, EntryKind::Other];
const CONVERSATION: &[EntryKind] = &[EntryKind::Message, EntryKind::Other];
const OUTPUT: &[EntryKind] = &[EntryKind::Output, EntryKind::Other];
const OTHER: &[EntryKind] = &[EntryKind::Other];

/// A summary of a log, which is stored with each commit. A number of 0 means no such entry.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Outline {
    /// The sum of [`Entry::size`].
    pub size: usize,
    /// The newest status.
    pub status: Seq,
    /// The newest message or question.
    pub said: Seq,
    /// The newest notes.
    pub notes: Seq,
    pub first_output: Seq,
    /// The newest chunk that completes an artifact.
    pub complete: Seq,
    /// The output is something other than one answer that is completed once.
    pub has_mixed_output: bool,
    pub has_inner_output: bool,
    pub has_approvals: bool,
}

/// What a log is read for.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    Everything,
    /// The status with this number.
    Status(Seq),
    /// [`Log::approvals`].
    Approvals,
    /// [`Log::view`].
    View(ViewOptions),
    /// A [`crate::delivery::Feed`] from after this entry.
    Events(Seq, Delivery),
    /// A worker's calls and output. With `history`, the backend is sent the conversation.
    Run {
        history: bool,
    },
}

/// Entries to read: those of these kinds with these numbers.
#[derive(Debug, PartialEq)]
pub struct Gap {
    pub numbers: RangeInclusive<Seq>,
    pub kinds: &'static [EntryKind],
}

impl LogEvent {
    pub fn kind(&self) -> EntryKind {
        match self {
            Self::Message(_) => EntryKind::Message,
            Self::Output(_) => EntryKind::Output,
            _ => EntryKind::Other,
        }
    }
}

impl Outline {
    /// The outline with `entries` too, which come after number `seq`.
    pub fn with(mut self, seq: Seq, entries: &[Entry]) -> Self {
        for (seq, entry) in (seq + 1..).zip(entries) {
            self.size += entry.size();
            match &entry.event {
                LogEvent::Message(_) => self.said = seq,
                LogEvent::Notes(_) => self.notes = seq,
                LogEvent::Status { state: State::InputRequired, .. } => {
                    (self.status, self.said) = (seq, seq)
                }
                LogEvent::Status { .. } => self.status = seq,
                LogEvent::Output(chunk) => {
                    self.has_mixed_output |= chunk.artifact.artifact_id != ANSWER
                        || self.complete > 0
                        || (chunk.last && chunk.inner);
                    self.has_inner_output |= chunk.inner;
                    self.first_output =
                        if self.first_output == 0 { seq } else { self.first_output };
                    self.complete = if chunk.last { seq } else { self.complete };
                }
                LogEvent::Approval(_) => self.has_approvals = true,
                LogEvent::Fence(_) | LogEvent::Unread(_) => {}
            }
        }
        self
    }
}

impl Log {
    /// What to read next. Once this is unset, the log serves `need` as the whole one would.
    pub fn gap(&self, need: Need) -> Option<Gap> {
        let (outline, newest) = (self.outline, self.seq());
        let status = |seq| self.unread(seq, seq, OTHER);
        match need {
            Need::Everything => self.unread(1, newest, ALL),
            Need::Status(seq) => status(seq),
            Need::Approvals => self.unread(1, newest, OTHER),
            Need::View(options) => self
                .unread_output(if options.artifacts {
                    self.shown_until(options.delivery)
                } else {
                    0
                })
                .or_else(|| self.unread_conversation(options.history))
                .or_else(|| self.unread(1, outline.notes, OTHER))
                .or_else(|| status(outline.status)),
            Need::Events(seen, delivery) => {
                let kinds = if delivery == Delivery::Answer { OTHER } else { OUTPUT };
                self.unread(seen + 1, newest, kinds).or_else(|| {
                    self.unread_output(if self.looks_back(seen, delivery) { newest } else { 0 })
                })
            }
            Need::Run { history } if history || outline.has_approvals => self.gap(Need::Everything),
            Need::Run { .. } => self
                .unread_output(newest)
                .or_else(|| self.unread_conversation(Some(2)))
                .or_else(|| status(outline.status)),
        }
    }

    /// The newest entry that can change the artifacts which a poll shows.
    fn shown_until(&self, delivery: Delivery) -> Seq {
        let Outline { complete, said, .. } = self.outline;
        match delivery {
            Delivery::Answer if self.head.state.is_terminal() => self.seq(),
            Delivery::Answer if complete == 0 => 0,
            Delivery::Answer => complete.max(said),
            _ => self.seq(),
        }
    }

    /// Whether the events after `seen` depend on output from before it.
    fn looks_back(&self, seen: Seq, delivery: Delivery) -> bool {
        let Outline { complete, has_mixed_output, has_inner_output, .. } = self.outline;
        let has_closing_words = self.head.state == State::Completed
            && (self.head.status_seq.is_some() || self.head.origin.accepts_only_json);
        let has_whole_answer = !has_mixed_output && (1..=seen).contains(&complete);
        seen < self.seq()
            && match delivery {
                _ if has_closing_words => true,
                Delivery::AllChunks => false,
                Delivery::RequestedChunks => has_inner_output,
                Delivery::Answer => self.shown_until(delivery) > seen && !has_whole_answer,
            }
    }

    fn unread_output(&self, until: Seq) -> Option<Gap> {
        let first = self.outline.first_output;
        self.unread(first, until, OUTPUT).filter(|_| first > 0)
    }

    /// The newest `count` messages and questions, or all. It looks back twice as far each time.
    fn unread_conversation(&self, count: Option<usize>) -> Option<Gap> {
        let (said, count) = (self.outline.said, count.unwrap_or(usize::MAX));
        let mut span = count as Seq;
        loop {
            let before = said.saturating_sub(span);
            let entries = &self.entries[before as usize..said as usize];
            let gap = self.unread(before + 1, said, CONVERSATION);
            if gap.is_some()
                || before == 0
                || entries.iter().filter(|it| it.is_said()).count() >= count
            {
                return gap;
            }
            span *= 2;
        }
    }

    fn unread(&self, from: Seq, to: Seq, kinds: &'static [EntryKind]) -> Option<Gap> {
        let is_lacking = |seq: &Seq| match self.entries[*seq as usize - 1].event {
            LogEvent::Unread(kind) => kind.is_none_or(|kind| kinds.contains(&kind)),
            _ => false,
        };
        let mut lacking = (from.max(1)..=to.min(self.seq())).filter(is_lacking);
        let first = lacking.next()?;
        Some(Gap { numbers: first..=lacking.next_back().unwrap_or(first), kinds })
    }
}

#[cfg(test)]
mod tests;
