use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::log::artifacts;

fn read_back(events: &[LogEvent]) -> Vec<Part> {
    let mut assembly = Assembly::default();
    for event in events {
        let LogEvent::Output(chunk) = event else { panic!("{event:?}") };
        assert!(!chunk.append || !assembly.wholes.is_empty(), "appended to nothing");
        assembly.add(chunk);
    }
    assembly.into_artifacts().into_iter().flat_map(|artifact| artifact.parts).collect()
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
        let (mut buffer, mut events) = (Buffer::default(), Vec::new());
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
    let mut buffer = Buffer::default();
    buffer.push(Chunk::text("Hello")).unwrap();
    buffer.take();
    buffer.push(Chunk::answer(vec![Part::text("Hello there")])).unwrap();
    assert_eq!(buffer.take(), [LogEvent::Output(Chunk { last: true, ..Chunk::text(" there") })]);
}

#[test]
fn the_newest_piece_waits_to_be_marked_as_the_last() {
    let mut buffer = Buffer::default();
    buffer.push(Chunk::text("Ten mi")).unwrap();
    buffer.push(Chunk::text("les.")).unwrap();
    assert_eq!(read_back(&buffer.take_all_but_newest()), [Part::text("Ten mi")]);
    buffer.finish_artifacts();
    assert_eq!(buffer.take(), [LogEvent::Output(Chunk { last: true, ..Chunk::text("les.") })]);
}

#[test]
fn neither_white_space_nor_inner_text_is_an_answer() {
    let mut buffer = Buffer::default();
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
    let mut buffer = Buffer::default();
    buffer.push(Chunk::text("a".repeat(OUTPUT_BYTES - 3))).unwrap();
    assert_eq!(buffer.push(Chunk::text("éé")), Err(Full));
    assert_eq!(read_back(&buffer.take())[0].size(), OUTPUT_BYTES - 1);
}

#[test]
fn a_growing_snapshot_is_stored_once() {
    let mut buffer = Buffer::default();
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
        let mut buffer = Buffer::default();
        chunks.into_iter().for_each(|chunk| buffer.push(chunk).unwrap());
        let entries = buffer.take().into_iter().map(|event| Entry::new(crate::Time(0), event));
        assert_eq!(artifacts(&entries.collect::<Vec<_>>()), [named("ab", false).artifact]);
    }
}

#[test]
fn endless_new_labels_come_to_an_end() {
    let mut buffer = Buffer::default();
    assert!((0..100).any(|n| {
        let mut chunk = Chunk::answer(vec![Part::text("a")]);
        chunk.artifact.description = Some(format!("{n:03}").repeat(100_000));
        buffer.push(chunk).is_err()
    }));
}

#[test]
fn endless_replacements_come_to_an_end() {
    let mut buffer = Buffer::default();
    let version = |n: usize| Chunk::answer(vec![Part::text(format!("{n:03}").repeat(100_000))]);
    assert!((0..100).any(|n| buffer.push(version(n)).is_err()));
}
