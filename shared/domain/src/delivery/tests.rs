use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::fixtures::new_log;
use crate::{Entry, Time};

fn log_of(events: impl IntoIterator<Item = LogEvent>) -> Log {
    let entries = events.into_iter().map(|event| Entry::new(Time(0), event)).collect();
    Log { entries, ..new_log() }
}

fn status(state: State) -> LogEvent {
    LogEvent::Status { state, parts: Vec::new(), cause: None }
}

/// `+` appends, `$` is a last chunk and `?` an inner one.
fn piece(marks: &str, text: &str) -> LogEvent {
    let (append, last, inner) = (marks.contains('+'), marks.contains('$'), marks.contains('?'));
    LogEvent::Output(Chunk { append, last, inner, ..Chunk::text(text) })
}

fn told(log: &Log, delivery: Delivery) -> String {
    let spell = |(_, event): (Seq, StreamEvent)| match event {
        StreamEvent::ArtifactUpdate(it) => {
            let (append, last) =
                (if it.append { "+" } else { "" }, if it.last_chunk { "$" } else { "" });
            format!("{append}{}{last}", parts_as_text(&it.artifact.parts, Detail::Data))
        }
        StreamEvent::StatusUpdate(it) => it.status.state.name().to_owned(),
        _ => unreachable!(),
    };
    Feed::after(log, 0, delivery).updates(log).map(spell).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_reader_is_told_its_share_of_one_log() {
    use State::{Completed, Failed, InputRequired};
    for (events, answer, requested, all) in [
        (
            vec![piece("", "a"), piece("+$", "b"), status(Completed)],
            "ab$ completed",
            "a +b$ completed",
            "a +b$ completed",
        ),
        (
            vec![piece("", "x"), piece("$", "b"), status(Completed)],
            "b$ completed",
            "x b$ completed",
            "x b$ completed",
        ),
        (vec![piece("", "a"), status(Failed)], "a$ failed", "a failed", "a failed"),
        (
            vec![piece("", "a"), status(InputRequired)],
            "input-required",
            "a input-required",
            "a input-required",
        ),
        (vec![piece("?", "x"), status(Failed)], "failed", "failed", "x failed"),
        (
            vec![piece("?", "a"), piece("+$", "b"), status(Completed)],
            "ab$ completed",
            "ab$ completed",
            "a +b$ completed",
        ),
        (
            vec![piece("$", "a"), piece("+$", ""), status(Completed)],
            "a$ completed",
            "a$ +$ completed",
            "a$ +$ completed",
        ),
        (
            vec![piece("$", "a"), piece("+$", "b"), piece("+$", "c"), status(Completed)],
            "a$ abc$ completed",
            "a$ +b$ +c$ completed",
            "a$ +b$ +c$ completed",
        ),
    ] {
        let log = log_of(events);
        let got = [Delivery::Answer, Delivery::RequestedChunks, Delivery::AllChunks]
            .map(|it| told(&log, it));
        assert_eq!(got, [answer, requested, all]);
    }
}

fn any_event() -> impl Strategy<Value = LogEvent> {
    let chunk =
        ("[ab]", "[xy]{1,2}", any::<[bool; 3]>()).prop_map(|(id, text, [append, last, inner])| {
            let mut chunk = Chunk { append, last, inner, ..Chunk::text(text) };
            chunk.artifact.artifact_id = id;
            LogEvent::Output(chunk)
        });
    prop_oneof![4 => chunk, 1 => Just(status(State::Working)), 1 => Just(status(State::InputRequired))]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_snapshot_and_the_events_after_it_add_up_to_the_last_poll(
        events in proptest::collection::vec(any_event(), 0..12),
        seen in 0..13u64,
    ) {
        let log = log_of(events.into_iter().chain([status(State::Failed)]));
        for delivery in [Delivery::Answer, Delivery::RequestedChunks, Delivery::AllChunks] {
            let mut feed = Feed::after(&log, seen, delivery);
            let mut known = Assembly::default();
            for artifact in feed.artifacts(&log) {
                known.add(&Chunk { artifact, ..Chunk::answer(Vec::new()) });
            }
            for (_, event) in feed.updates(&log) {
                if let StreamEvent::ArtifactUpdate(update) = event {
                    known.add(&update.into());
                }
            }
            let mut known = known.into_artifacts();
            let mut polled = Feed::after(&log, log.seq(), delivery).artifacts(&log);
            for all in [&mut known, &mut polled] { all.sort_by_key(|it| it.artifact_id.clone()); }
            prop_assert_eq!(known, polled);
        }
    }
}
