//! How often a downstream task is polled.

use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(15);

/// Pauses that grow with the time already waited.
#[derive(Default)]
pub(super) struct PollSchedule {
    waited: Duration,
}

impl PollSchedule {
    /// An agent with a rate limit gets six polls in a task's first minute and four in each later
    /// one, so that several long tasks leave room for a new one in OpenClaw's thirty.
    pub(super) fn next(&mut self, is_limited: bool) -> Duration {
        let pause = match is_limited {
            true => (self.waited * 3).clamp(Duration::from_millis(500), LONGEST),
            false => {
                let early = (self.waited / 2)
                    .clamp(Duration::from_millis(200), Duration::from_millis(2500));
                early.max(self.waited / 20).min(LONGEST)
            }
        };
        self.waited += pause;
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_long_tasks_leave_room_in_thirty_calls_a_minute() {
        let mut schedule = PollSchedule::default();
        let polls = std::iter::repeat_with(|| (schedule.next(true), schedule.waited).1);
        let in_first_minute = polls.take_while(|at| at.as_secs() < 60).count();
        // Each task also makes two calls to start.
        assert_eq!(3 * (in_first_minute + 2), 24);
    }
}
