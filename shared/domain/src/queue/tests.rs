use super::*;
use crate::fixtures::peer;

fn task(number: u128) -> TaskId {
    TaskId::generated(number)
}

/// Each slot is its index and its holder, and its turn is its position.
fn queue(
    capacity: Option<usize>,
    slots: &[(usize, Option<u128>)],
    next: Option<u128>,
) -> QueueState {
    let slot = |(turn, (index, holder)): (usize, &(usize, Option<u128>))| SlotState {
        slot: Slot { index: *index, turn: turn as u64 },
        peer: peer().name,
        holder: holder.map(task),
        is_alone: false,
        asks: false,
        outages: 0,
        unrecorded_turn: None,
        since: Time(0),
        write: Some(WriteId(1)),
    };
    QueueState {
        capacity,
        slots: slots.iter().enumerate().map(slot).collect(),
        next: next.map(|next| Waiter { task: task(next), agent: "a".parse().unwrap() }),
        ..QueueState::default()
    }
}

#[test]
fn a_task_gets_a_slot_only_if_one_is_free_and_nobody_is_ahead() {
    use Place::{InLine, Outside, Waiting};
    let in_line = |line: &[u128], state| QueueState {
        line: line.iter().copied().map(task).collect(),
        ..state
    };
    // Task 9 asks. It gets the slot with this index, passes without one, or waits.
    for (what, state, place, expected) in [
        ("empty", queue(Some(1), &[], None), Outside, Ok(Some(0))),
        ("full", queue(Some(1), &[(0, Some(1))], None), Outside, Err(())),
        ("a second slot", queue(Some(2), &[(0, Some(1))], None), Outside, Ok(Some(1))),
        ("no overtaking", queue(Some(2), &[], Some(2)), Outside, Err(())),
        ("its turn", queue(Some(1), &[(0, None)], Some(9)), Waiting, Ok(Some(0))),
        ("it has been let in meanwhile", queue(Some(2), &[], None), Waiting, Err(())),
        (
            "lowered, still full",
            queue(Some(1), &[(0, None), (3, Some(1))], Some(9)),
            Waiting,
            Err(()),
        ),
        (
            "lowered, now free",
            queue(Some(1), &[(0, None), (3, None)], Some(9)),
            Waiting,
            Ok(Some(0)),
        ),
        ("the limit is gone", queue(None, &[(0, Some(1))], Some(9)), Waiting, Ok(None)),
        ("behind format 1", in_line(&[1], queue(Some(1), &[], Some(9))), Waiting, Err(())),
        ("first of format 1", in_line(&[9, 1], queue(Some(1), &[], Some(2))), InLine, Ok(None)),
        ("second of format 1", in_line(&[1, 9], queue(Some(1), &[], None)), InLine, Err(())),
    ] {
        let got = match state.admission(task(9), place, 0) {
            Admission::Take(vacancy) => Ok(Some(vacancy.slot.index)),
            Admission::Pass => Ok(None),
            Admission::Wait => Err(()),
        };
        assert_eq!(got, expected, "{what}");
        if place != Outside {
            assert_eq!(state.next_to_wake() == Some(task(9)), got.is_ok(), "{what}");
        }
    }
}
