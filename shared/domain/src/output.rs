//! A task's output on its way from a backend into the log.

use protocol::{Artifact, Content, Part};
use serde::{Deserialize, Serialize};

use crate::limits::{LOG_BYTES, OUTPUT_BYTES, OUTPUT_PARTS};
use crate::prompt::cut;
use crate::{Entry, Event, Log};

/// The id of the artifact that holds an agent's text.
pub const ANSWER: &str = "answer";

/// More of an artifact, or its replacement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    pub artifact: Artifact,
    pub append: bool,
    pub last: bool,
}

impl Chunk {
    /// The next piece of the answer.
    pub fn text(text: impl Into<String>) -> Self {
        Self { append: true, last: false, ..Self::answer(vec![Part::text(text)]) }
    }

    /// The whole answer, in place of any pieces.
    pub fn answer(parts: Vec<Part>) -> Self {
        let artifact = Artifact { artifact_id: ANSWER.to_owned(), parts, ..Artifact::default() };
        Self { artifact, append: false, last: true }
    }

    pub fn apply_to(&self, artifacts: &mut Vec<Artifact>) {
        let id = &self.artifact.artifact_id;
        match artifacts.iter_mut().rfind(|artifact| artifact.artifact_id == *id) {
            Some(artifact) if self.append => append(artifact, &self.artifact),
            Some(artifact) => artifact.clone_from(&self.artifact),
            None => artifacts.push(self.artifact.clone()),
        }
    }

    /// Takes in `next` if that continues this chunk.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let continues = next.append && next.artifact.artifact_id == self.artifact.artifact_id;
        if continues {
            append(&mut self.artifact, &next.artifact);
            self.last = next.last;
        }
        continues
    }
}

/// The artifacts that the entries add up to.
pub fn artifacts<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<Artifact> {
    let mut artifacts = Vec::new();
    for entry in entries {
        if let Event::Output(chunk) = &entry.event {
            chunk.apply_to(&mut artifacts);
        }
    }
    artifacts
}

fn append(artifact: &mut Artifact, more: &Artifact) {
    extend(&mut artifact.parts, &more.parts);
    artifact.name = more.name.clone().or(artifact.name.take());
    artifact.description = more.description.clone().or(artifact.description.take());
    artifact.metadata.extend(more.metadata.clone());
}

fn has_same_labels(one: &Artifact, other: &Artifact) -> bool {
    one.name == other.name && one.description == other.description && one.metadata == other.metadata
}

/// Text that arrives in pieces reads back as one part.
fn extend(parts: &mut Vec<Part>, more: &[Part]) {
    let joint = more.first().and_then(Part::as_bare_text);
    let end = parts.last_mut().filter(|part| part.as_bare_text().is_some());
    let joined = match (end, joint) {
        (Some(Part { content: Content::Text(text), .. }), Some(joint)) => {
            text.push_str(joint);
            1
        }
        _ => 0,
    };
    parts.extend_from_slice(&more[joined..]);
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

/// Gathers a backend's chunks into as few log events as it can, within the limits.
pub struct Buffer {
    artifacts: Vec<Artifact>,
    output_bytes: usize,
    log_bytes: usize,
    pending: Vec<Event>,
}

impl Buffer {
    pub fn continuing(log: &Log) -> Self {
        Self::over(log.artifacts(), log.size())
    }

    fn over(artifacts: Vec<Artifact>, log_bytes: usize) -> Self {
        let output_bytes = artifacts.iter().map(size).sum();
        Self { artifacts, output_bytes, log_bytes, pending: Vec::new() }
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
            let can_mark_end =
                chunk.last && known.parts.last().and_then(Part::as_bare_text).is_some();
            if added.is_empty() && !can_mark_end {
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
        if let Some(Event::Output(previous)) = self.pending.last_mut()
            && previous.absorb(&chunk)
        {
            self.log_bytes += added;
        } else {
            self.note(Event::Output(chunk));
        }
        if fits { Ok(()) } else { Err(Full) }
    }

    /// Says what the agent is doing, in place of anything of the kind that is not yet stored.
    pub fn progress(&mut self, parts: Vec<Part>) {
        let event = Event::Status { state: protocol::State::Working, parts };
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
        self.pending.is_empty()
    }

    pub fn take(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.pending)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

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
            let entries =
                buffer.take().into_iter().map(|event| Entry { at: crate::Time(0), event });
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
