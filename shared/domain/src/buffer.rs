//! Gathers a backend's chunks into as few log events as it can, within the limits.

use std::collections::BTreeSet;

use protocol::{Artifact, Part};

use crate::limits::{LOG_BYTES, OUTPUT_BYTES, OUTPUT_PARTS};
use crate::output::{Chunk, extend};
use crate::prompt::cut;
use crate::{Event, Log};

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

fn only_text(artifact: &Artifact) -> Option<&str> {
    match artifact.parts.as_slice() {
        [part] => part.as_bare_text(),
        _ => None,
    }
}

/// The output has reached its limit. What fitted was kept.
#[derive(Debug, PartialEq)]
pub struct Full;

pub struct Buffer {
    artifacts: Vec<Artifact>,
    /// The artifacts whose newest chunk is not their last, and those whose newest is inner.
    unfinished: BTreeSet<String>,
    inner: BTreeSet<String>,
    output_bytes: usize,
    log_bytes: usize,
    pending: Vec<Event>,
    /// The newest piece of an artifact that has begun. It comes after `pending`.
    newest: Option<Chunk>,
}

impl Buffer {
    pub fn continuing(log: &Log) -> Self {
        let mut buffer = Self::over(log.artifacts(), log.size());
        for entry in &log.entries {
            if let Event::Output(chunk) = &entry.event {
                buffer.track(chunk);
            }
        }
        buffer
    }

    fn over(artifacts: Vec<Artifact>, log_bytes: usize) -> Self {
        let output_bytes = artifacts.iter().map(size).sum();
        let (unfinished, inner, pending) = Default::default();
        Self { artifacts, unfinished, inner, output_bytes, log_bytes, pending, newest: None }
    }

    fn track(&mut self, chunk: &Chunk) {
        let id = &chunk.artifact.artifact_id;
        for (set, is_in) in [(&mut self.unfinished, !chunk.last), (&mut self.inner, chunk.inner)] {
            _ = if is_in { set.insert(id.clone()) } else { set.remove(id) };
        }
    }

    pub fn push(&mut self, mut chunk: Chunk) -> Result<(), Full> {
        let id = &chunk.artifact.artifact_id;
        let known = self.artifacts.iter().rfind(|artifact| artifact.artifact_id == *id);
        let is_empty = chunk.artifact.is_blank() && chunk.artifact.label_size() == 0;
        if is_empty && (known.is_none() || chunk.append && !chunk.last) {
            return Ok(());
        }
        // A snapshot or a final text that repeats what is known need not be stored or sent twice.
        if let Some(known) =
            known.filter(|it| !chunk.append && has_same_labels(it, &chunk.artifact))
            && let Some(added) = growth(&known.parts, &chunk.artifact.parts)
        {
            let ends_it = chunk.last && self.unfinished.contains(id);
            if added.is_empty() && !ends_it && chunk.inner == self.inner.contains(id) {
                return Ok(());
            }
            (chunk.artifact.parts, chunk.append) = (added, true);
        }
        if chunk.artifact.parts.is_empty() {
            chunk.artifact.parts.push(Part::text(""));
        }
        chunk.append &= known.is_some();

        let parts: usize = self.artifacts.iter().map(|artifact| artifact.parts.len()).sum();
        let replaced = known.filter(|_| !chunk.append);
        let parts = parts - replaced.map_or(0, |old| old.parts.len()) + chunk.artifact.parts.len();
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

        let added = size(&chunk.artifact);
        self.output_bytes = kept + added;
        chunk.apply_to(&mut self.artifacts);
        self.track(&chunk);
        self.log_bytes += added;
        self.release_newest();
        if chunk.append && !chunk.last {
            self.newest = Some(chunk)
        } else {
            self.join(chunk)
        }
        if fits { Ok(()) } else { Err(Full) }
    }

    fn join(&mut self, chunk: Chunk) {
        if let Some(Event::Output(previous)) = self.pending.last_mut()
            && previous.absorb(&chunk)
        {
            return;
        }
        let counted = size(&chunk.artifact);
        self.note(Event::Output(chunk));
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
        let mut ids: BTreeSet<_> = self.unfinished.difference(&self.inner).cloned().collect();
        self.unfinished.retain(|id| !ids.contains(id));
        for event in self.pending.iter_mut().rev() {
            if let Event::Output(chunk) = event {
                chunk.last |= ids.remove(&chunk.artifact.artifact_id);
            }
        }
        let stored = self.artifacts.iter().filter(|it| ids.contains(&it.artifact_id));
        let ends: Vec<_> = stored.map(|it| Chunk::end_of(it.artifact_id.clone())).collect();
        ends.into_iter().for_each(|end| self.note(Event::Output(end)));
    }

    /// Whether anything but white space has arrived for the caller.
    pub fn has_answer(&self) -> bool {
        let callers = self.artifacts.iter().filter(|it| !self.inner.contains(&it.artifact_id));
        callers.flat_map(|it| &it.parts).any(|part| !part.is_white_space())
    }

    /// Whether `parts` only say again what the output says, as some agents' closing words do.
    pub fn is_repeated_by(&self, parts: &[Part]) -> bool {
        let said = |parts: &[Part]| {
            let texts: String = parts.iter().filter_map(Part::as_text).collect();
            let others = parts.iter().filter(|part| part.as_text().is_none());
            (texts.trim().to_owned(), others.map(|it| it.content.clone()).collect::<Vec<_>>())
        };
        let closing = said(parts);
        self.artifacts.iter().any(|artifact| said(&artifact.parts) == closing)
    }

    /// Says what the agent is doing, in place of anything of the kind that is not yet stored.
    pub fn progress(&mut self, parts: Vec<Part>) {
        self.release_newest();
        let event = Event::Status { state: protocol::State::Working, parts, cause: None };
        if let Some(replaced) = self.pending.pop_if(|last| matches!(last, Event::Status { .. })) {
            self.log_bytes -= replaced.size();
        }
        // Progress is a courtesy, and must leave room for the answer.
        if self.log_bytes + event.size() < LOG_BYTES - OUTPUT_BYTES {
            self.note(event);
        }
    }

    fn note(&mut self, event: Event) {
        self.log_bytes += event.size();
        self.pending.push(event);
    }

    pub fn is_empty(&self) -> bool {
        self.newest.is_none() && self.pending.is_empty()
    }

    /// Whether [`Self::take_all_but_newest`] has anything to give.
    pub fn has_more_than_newest(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn take(&mut self) -> Vec<Event> {
        self.release_newest();
        self.take_all_but_newest()
    }

    /// Leaves the newest piece, which may yet turn out to be its artifact's last.
    pub fn take_all_but_newest(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.pending)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::Entry;
    use crate::output::artifacts;

    fn read_back(events: &[Event]) -> Vec<Part> {
        let mut artifacts = Vec::new();
        for event in events {
            let Event::Output(chunk) = event else { panic!("{event:?}") };
            assert!(!chunk.append || !artifacts.is_empty(), "appended to nothing");
            chunk.apply_to(&mut artifacts);
        }
        artifacts.into_iter().flat_map(|artifact| artifact.parts).collect()
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
        })]

        #[test]
        fn any_split_of_an_output_reads_back_the_same(
            pieces in proptest::collection::vec((".{0,6}", any::<bool>()), 0..30),
            preamble in proptest::option::of(".+"),
        ) {
            let whole = pieces.iter().map(|piece| piece.0.as_str()).collect::<String>() + "!";
            let (mut buffer, mut events) = (Buffer::over(Vec::new(), 0), Vec::new());
            let texts = preamble.iter().map(|text| (text.clone(), true)).chain(pieces);
            for (text, flushed) in texts.chain([("!".to_owned(), false)]) {
                buffer.push(Chunk::text(text)).unwrap();
                if flushed {
                    events.extend(buffer.take());
                }
            }
            if preamble.is_some() {
                buffer.push(Chunk::answer(vec![Part::text(&whole)])).unwrap();
            }
            events.extend(buffer.take());
            prop_assert_eq!(read_back(&events), [Part::text(whole)]);
        }
    }

    #[test]
    fn a_final_text_stores_only_what_was_not_streamed() {
        let mut buffer = Buffer::over(Vec::new(), 0);
        buffer.push(Chunk::text("Hello")).unwrap();
        buffer.take();
        buffer.push(Chunk::answer(vec![Part::text("Hello there")])).unwrap();
        assert_eq!(buffer.take(), [Event::Output(Chunk { last: true, ..Chunk::text(" there") })]);
    }

    #[test]
    fn the_newest_piece_waits_to_be_marked_as_the_last() {
        let mut buffer = Buffer::over(Vec::new(), 0);
        buffer.push(Chunk::text("Ten mi")).unwrap();
        buffer.push(Chunk::text("les.")).unwrap();
        assert_eq!(read_back(&buffer.take_all_but_newest()), [Part::text("Ten mi")]);
        buffer.finish_artifacts();
        assert_eq!(buffer.take(), [Event::Output(Chunk { last: true, ..Chunk::text("les.") })]);
    }

    #[test]
    fn neither_white_space_nor_inner_text_is_an_answer() {
        let mut buffer = Buffer::over(Vec::new(), 0);
        buffer.push(Chunk::text(" \n")).unwrap();
        assert!(!buffer.has_answer());
        buffer.push(Chunk { inner: true, ..Chunk::text("Yes") }).unwrap();
        buffer.finish_artifacts();
        assert!(!buffer.has_answer());
        buffer.push(Chunk::answer(vec![Part::text(" \nYes")])).unwrap();
        assert!(buffer.has_answer());
    }

    #[test]
    fn output_past_the_limit_is_cut_at_a_character() {
        let mut buffer = Buffer::over(Vec::new(), 0);
        buffer.push(Chunk::text("a".repeat(OUTPUT_BYTES - 3))).unwrap();
        assert_eq!(buffer.push(Chunk::text("éé")), Err(Full));
        assert_eq!(read_back(&buffer.take())[0].size(), OUTPUT_BYTES - 1);
    }

    #[test]
    fn a_growing_snapshot_is_stored_once() {
        let mut buffer = Buffer::over(Vec::new(), 0);
        let mut parts = vec![Part::text("a".repeat(1 << 20))];
        for n in 0..50 {
            parts.extend([Part::data(&n), Part::text("x")]);
            buffer.push(Chunk { last: false, ..Chunk::answer(parts.clone()) }).unwrap();
        }
        assert_eq!(read_back(&buffer.take()), parts);
    }

    #[test]
    fn labels_are_kept_whichever_chunk_brings_them() {
        let named = |text: &str, append| {
            let mut chunk = Chunk { append, ..Chunk::text(text) };
            chunk.artifact.name = Some("report.md".to_owned());
            chunk
        };
        for chunks in [
            [named("", false), Chunk::text("ab")],
            [Chunk::text("a"), named("b", true)],
            [Chunk::text("a"), named("ab", false)],
        ] {
            let mut buffer = Buffer::over(Vec::new(), 0);
            chunks.into_iter().for_each(|chunk| buffer.push(chunk).unwrap());
            let entries = buffer.take().into_iter().map(|event| Entry::new(crate::Time(0), event));
            assert_eq!(artifacts(&entries.collect::<Vec<_>>()), [named("ab", false).artifact]);
        }
    }

    #[test]
    fn endless_new_labels_come_to_an_end() {
        let mut buffer = Buffer::over(Vec::new(), 0);
        assert!((0..100).any(|n| {
            let mut chunk = Chunk::answer(vec![Part::text("a")]);
            chunk.artifact.description = Some(format!("{n:03}").repeat(100_000));
            buffer.push(chunk).is_err()
        }));
    }

    #[test]
    fn endless_replacements_come_to_an_end() {
        let mut buffer = Buffer::over(Vec::new(), 0);
        let version = |n: usize| Chunk::answer(vec![Part::text(format!("{n:03}").repeat(100_000))]);
        assert!((0..100).any(|n| buffer.push(version(n)).is_err()));
    }
}
