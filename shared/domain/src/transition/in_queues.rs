//! How a task moves through its context's queue and its agent's. The store writes what follows.

use super::Draft;
use crate::limits::RECHECK;
use crate::queue::{Admission, Admissions, Place, Slot};

impl Draft {
    /// Takes the slots that the task is given, and otherwise waits. Returns whether it may run.
    pub fn enter(&mut self, admissions: Admissions) -> bool {
        let (head, Admissions { context, agent }) = (&mut self.head, admissions);
        let had_to_wait = head.in_context == Place::Waiting;
        let mut queues = vec![(&mut head.in_context, context), (&mut head.at_agent, agent)];
        queues.truncate(if context == Admission::Wait { 1 } else { 2 });
        for (place, admission) in queues {
            match (*place, admission) {
                (was, Admission::Take(vacancy)) => {
                    *place = Place::Holding(vacancy.slot);
                    // Only a task that was queued has met the outage that ended the one before.
                    if was == Place::Waiting {
                        head.outages = head.outages.max(vacancy.outages);
                    }
                }
                (Place::Waiting, Admission::Pass) => *place = Place::Outside,
                (Place::Outside, Admission::Wait) => *place = Place::Waiting,
                _ => {}
            }
        }
        if let Admission::Take(vacancy) = context {
            head.unrecorded_turn = vacancy.unrecorded_turn;
            if !had_to_wait {
                head.in_context = Place::Alone;
            }
        }
        self.admissions = admissions;
        if !admissions.let_in() {
            // Time in a queue does not count toward `timeoutMs`, even between two attempts.
            head.run_deadline = None;
            // A waiter is woken by its queue, which has a due time of its own. A line has none.
            head.wake_at =
                if head.waits() { head.ends_by } else { head.ends_by.min(self.now + RECHECK) };
        }
        admissions.let_in()
    }

    /// Another task has come to wait in the context, so this one must pass it on when it ends.
    pub fn share_context(&mut self) {
        if self.head.in_context == Place::Alone {
            self.head.in_context = Place::Holding(Slot::FIRST);
        }
    }

    /// A task that will not take its turn must not hold up those behind it.
    pub(super) fn stop_waiting(&mut self) {
        for place in [&mut self.head.in_context, &mut self.head.at_agent] {
            if *place == Place::Waiting {
                *place = Place::Outside;
            }
        }
    }
}
