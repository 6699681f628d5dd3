//! Gathers a backend's chunks into as few log events as it can, within the limits.

use std::collections::BTreeSet;

use protocol::{Artifact, Part};

use crate::limits::{LOG_BYTES, OUTPUT_BYTES, OUTPUT_PARTS};
use crate::output::{Assembly, Chunk, extend};
use crate::text::cut;
use crate::{Entry, Log, LogEvent};

fn has_same_labels(one: &Artifact, other: &Artifact) -> bool {
    one.name == other.name && one.description == other.description && one.metadata == other.metadata
}

/// What `new` adds to `old`, if it starts with that, however the text of either is split.
fn growth(old: &[Part], new: &[Part]) -> Option<Vec<Part>> {
    let [old, new] = [old, new].map(|parts| {
        let mut joined = Vec::new();
        parts.chunks(1).for_each(|part| extend(&mut joined, part));
        joined
    });
    let (end, before) = old.split_last()?;
    let (joint, added) = new.strip_prefix(before)?.split_first()?;
    if joint == end {
        return Some(added.to_vec());
    }
    let more = joint.as_bare_text()?.strip_prefix(end.as_bare_text()?)?;
    Some([&[Part::text(more)], added].concat())
}

fn size(artifact: &Artifact) -> usize {
    let long_id = artifact.artifact_id.len().saturating_sub(crate::limits::ID_BYTES);
    artifact.parts.iter().map(Part::size).sum::<usize>() + artifact.label_size() + long_id
}

/// What a chunk adds to the log at least, which is when it joins the one before.
fn logged_size(artifact: &Artifact) -> usize {
    match artifact.parts.as_slice() {
        [part] if artifact.label_size() == 0 && part.as_bare_text().is_some() => {
            crate::size::of_part(part)
        }
        _ => crate::size::of_artifact(artifact),
    }
}

fn only_text(artifact: &Artifact) -> Option<&str> {
    match artifact.parts.as_slice() {
        [part] => part.as_bare_text(),
        _ => None,
    }
}

/// The output has reached its limit. What fitted was kept.
#[derive(Debug, PartialEq)]
pub struct Full;

/// Output that is not yet stored.
#[derive(Default)]
pub struct Buffer {
    output: Assembly,
    output_bytes: usize,
    log_bytes: usize,
    pending: Vec<LogEvent>,
    /// What `log_bytes` was when `pending` was last taken.
    taken_bytes: usize,
    /// `pending` has a status or completes an artifact.
    is_urgent: bool,
    /// The newest piece of an artifact that has begun. It comes after `pending`.
    newest: Option<Chunk>,
}

impl Buffer {
    /// An empty buffer that knows what `log` already holds.
    pub fn continuing(log: &Log) -> Self {
        let output = Assembly::of(log.entries.iter().filter_map(Entry::chunk));
        let output_bytes = output.wholes.iter().map(|whole| size(&whole.artifact)).sum();
        Self {
            output,
            output_bytes,
            log_bytes: log.size(),
            taken_bytes: log.size(),
            ..Self::default()
        }
    }

    /// Adds a chunk, less anything in it that only repeats what is known.
    pub fn push(&mut self, mut chunk: Chunk) -> Result<(), Full> {
        let known = self.output.get(&chunk.artifact.artifact_id);
        let is_empty = chunk.artifact.is_blank() && chunk.artifact.label_size() == 0;
        if is_empty && (known.is_none() || chunk.append && !chunk.last) {
            return Ok(());
        }
        // A snapshot or a final text that repeats what is known need not be stored or sent twice.
        if let Some(known) =
            known.filter(|it| !chunk.append && has_same_labels(&it.artifact, &chunk.artifact))
            && let Some(added) = growth(&known.artifact.parts, &chunk.artifact.parts)
        {
            let ends_it = chunk.last && !known.last;
            if added.is_empty() && !ends_it && chunk.inner == known.inner {
                return Ok(());
            }
            (chunk.artifact.parts, chunk.append) = (added, true);
        }
        if chunk.artifact.parts.is_empty() {
            chunk.artifact.parts.push(Part::text(""));
        }
        chunk.append &= known.is_some();

        let replaced = known.filter(|_| !chunk.append).map(|known| &known.artifact);
        let parts = self.output.parts - replaced.map_or(0, |old| old.parts.len())
            + chunk.artifact.parts.len();
        let kept = self.output_bytes - replaced.map_or(0, size);
        let room = OUTPUT_BYTES.saturating_sub(kept).min(LOG_BYTES.saturating_sub(self.log_bytes));
        if parts > OUTPUT_PARTS {
            return Err(Full);
        }
        let fits = size(&chunk.artifact) <= room;
        if !fits {
            let text = only_text(&chunk.artifact).filter(|_| room > 0).ok_or(Full)?;
            let parts = vec![Part::text(cut(text, room))];
            chunk.artifact = Artifact { parts, ..chunk.artifact };
            if size(&chunk.artifact) > room {
                return Err(Full);
            }
        }

        let logged = logged_size(&chunk.artifact);
        if self.log_bytes + logged > LOG_BYTES {
            return Err(Full);
        }
        self.output_bytes = kept + size(&chunk.artifact);
        self.output.add(&chunk);
        self.log_bytes += logged;
        self.is_urgent |= chunk.last;
        self.release_newest();
        if chunk.append && !chunk.last {
            self.newest = Some(chunk)
        } else {
            self.join(chunk)
        }
        if fits { Ok(()) } else { Err(Full) }
    }

    fn join(&mut self, chunk: Chunk) {
        if let Some(LogEvent::Output(previous)) = self.pending.last_mut()
            && previous.absorb(&chunk)
        {
            return;
        }
        let counted = logged_size(&chunk.artifact);
        self.note(LogEvent::Output(chunk));
        self.log_bytes -= counted;
    }

    fn release_newest(&mut self) {
        if let Some(newest) = self.newest.take() {
            self.join(newest);
        }
    }

    /// Marks the caller's artifacts as complete, on their last pieces if those are still here.
    pub fn finish_artifacts(&mut self) {
        self.release_newest();
        let open = self.output.wholes.iter().filter(|whole| !whole.last && !whole.inner);
        let mut ends: Vec<_> =
            open.map(|it| Chunk::end_of(it.artifact.artifact_id.clone())).collect();
        ends.iter().for_each(|end| self.output.add(end));
        let mut unmarked: BTreeSet<_> =
            ends.iter().map(|end| end.artifact.artifact_id.clone()).collect();
        for event in self.pending.iter_mut().rev() {
            if let LogEvent::Output(chunk) = event {
                chunk.last |= unmarked.remove(&chunk.artifact.artifact_id);
            }
        }
        // Those that are stored whole began first, and so end first.
        ends.retain(|end| unmarked.contains(&end.artifact.artifact_id));
        self.pending.splice(..0, ends.into_iter().map(LogEvent::Output));
    }

    /// Whether anything but white space has arrived for the caller.
    pub fn has_answer(&self) -> bool {
        let callers = self.output.wholes.iter().filter(|whole| !whole.inner);
        callers.flat_map(|whole| &whole.artifact.parts).any(|part| !part.is_white_space())
    }

    /// Whether `parts` only say again what the output says, as some agents' closing words do.
    pub fn is_repeated_by(&self, parts: &[Part]) -> bool {
        let said = |parts: &[Part]| {
            let texts: String = parts.iter().filter_map(Part::as_text).collect();
            let others = parts.iter().filter(|part| part.as_text().is_none());
            (texts.trim().to_owned(), others.map(|it| it.content.clone()).collect::<Vec<_>>())
        };
        let closing = said(parts);
        self.output.wholes.iter().any(|whole| said(&whole.artifact.parts) == closing)
    }

    /// Says what the agent is doing, in place of anything of the kind that is not yet stored.
    pub fn progress(&mut self, parts: Vec<Part>) {
        self.release_newest();
        let event = LogEvent::Status { state: protocol::State::Working, parts, cause: None };
        if let Some(replaced) = self.pending.pop_if(|last| matches!(last, LogEvent::Status { .. }))
        {
            self.log_bytes -= replaced.size();
        }
        // Progress is a courtesy, and must leave room for the answer.
        if self.log_bytes + event.size() < LOG_BYTES - OUTPUT_BYTES {
            self.note(event);
            self.is_urgent = true;
        }
    }

    fn note(&mut self, event: LogEvent) {
        self.log_bytes += event.size();
        self.pending.push(event);
    }

    /// Of all of the task's artifacts, stored or not.
    pub fn output_bytes(&self) -> usize {
        self.output_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.newest.is_none() && self.pending.is_empty()
    }

    /// Whether it has what every reader is shown, or so much that the task's last write would be
    /// slow and dear: that one is a transaction, at twice the price.
    pub fn should_be_stored_soon(&self) -> bool {
        const BYTES: usize = 4 * 1024;
        self.is_urgent || self.log_bytes > self.taken_bytes + BYTES
    }

    /// Whether [`Self::take_all_but_newest`] has anything to give.
    pub fn has_more_than_newest(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Empties the buffer.
    pub fn take(&mut self) -> Vec<LogEvent> {
        self.release_newest();
        self.take_all_but_newest()
    }

    /// Leaves the newest piece, which may yet turn out to be its artifact's last.
    pub fn take_all_but_newest(&mut self) -> Vec<LogEvent> {
        (self.taken_bytes, self.is_urgent) = (self.log_bytes, false);
        std::mem::take(&mut self.pending)
    }
}

#[cfg(test)]
mod tests;
