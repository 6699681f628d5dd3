//! Whose turn it is in a context, or at an agent with `maxConcurrentRuns`.
//!
//! A queue has slots, one for a context and `maxConcurrentRuns` for an agent. A task holds a slot
//! while it runs. Until then it waits, in the order of its peer's tickets, and the peers take turns.
//!
//! Most tasks are alone in their context, and spend no write on passing it on. So the first task
//! that comes to wait there tells the one ahead of it, with [`crate::Draft::share_context`].

use crate::limits::WAKE_GRACE;
use crate::{AgentId, ContextId, Head, Owner, PeerName, TaskId, TaskKey, Tenant, Time, WriteId};

/// New tasks pick among this many free slots, so that those which come together seldom collide.
const SLOTS_TO_PICK_FROM: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QueueId {
    Context(Owner, ContextId),
    Agent(Tenant, AgentId),
}

/// Where a task stands in one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Place {
    #[default]
    Outside,
    Waiting,
    Holding(Slot),
    /// It holds its context, and knows of no task that waits there.
    Alone,
    /// It was stored in format 1, and is in the queue's [`QueueState::line`].
    InLine,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot {
    pub index: usize,
    /// Rises with each start in the queue. The highest tells which peer had the last turn.
    pub turn: u64,
}

impl Slot {
    pub const FIRST: Self = Self { index: 0, turn: 1 };
}

/// A slot that is held, or was.
#[derive(Clone, Debug)]
pub struct SlotState {
    pub slot: Slot,
    pub peer: PeerName,
    pub holder: Option<TaskId>,
    /// Its holder took it as [`Place::Alone`], so only that task's head tells whether it is free.
    pub is_alone: bool,
    /// It is a context's, and its holder waits for an answer.
    pub asks: bool,
    /// See [`Head::outages`].
    pub outages: u32,
    /// See [`Head::unrecorded_turn`].
    pub unrecorded_turn: Option<TaskId>,
    /// When it was taken or freed.
    pub since: Time,
    /// Unset if it is not stored, which the slot of a context's opener is not.
    pub write: Option<WriteId>,
}

impl SlotState {
    /// See [`QueueId::opener`].
    pub fn of_opener(opener: TaskId, peer: PeerName) -> Self {
        Self {
            slot: Slot::FIRST,
            peer,
            holder: Some(opener),
            is_alone: true,
            asks: false,
            outages: 0,
            unrecorded_turn: None,
            since: Time(0),
            write: None,
        }
    }
}

/// A free slot, as it was read. Taking it fails if it has changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vacancy {
    pub slot: Slot,
    /// Unset if it was never used.
    pub write: Option<WriteId>,
    pub outages: u32,
    pub unrecorded_turn: Option<TaskId>,
}

/// A task that waits.
#[derive(Clone, Debug)]
pub struct Waiter {
    pub task: TaskId,
    pub agent: AgentId,
}

/// What a queue says to a task that is ready to run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admission {
    /// It may run, and needs no slot that it does not have.
    Pass,
    Take(Vacancy),
    Wait,
}

/// What a task's two queues say. The agent's counts only if the context lets the task in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Admissions {
    pub context: Admission,
    pub agent: Admission,
}

impl Admissions {
    pub const PASS: Self = Self { context: Admission::Pass, agent: Admission::Pass };

    pub fn let_in(self) -> bool {
        self.context != Admission::Wait && self.agent != Admission::Wait
    }
}

/// The front of one queue, as it was read.
#[derive(Clone, Debug, Default)]
pub struct QueueState {
    /// How many may run at once. Unset if there is no limit, or no longer one.
    pub capacity: Option<usize>,
    pub slots: Vec<SlotState>,
    /// The tasks that format 1 queued, running or not. They come before all others.
    pub line: Vec<TaskId>,
    /// The waiter whose turn is next.
    pub next: Option<Waiter>,
    /// How many waiters were read.
    pub waiting: usize,
}

impl QueueState {
    /// The tasks that hold its slots.
    pub fn holders(&self) -> impl Iterator<Item = TaskId> {
        self.slots.iter().filter_map(|it| it.holder)
    }

    /// The task that has, or had, the context to itself.
    pub fn lone_holder(&self) -> Option<TaskId> {
        self.slots.iter().find(|it| it.is_alone)?.holder
    }

    /// Frees the slot of the [`Self::lone_holder`] if that task, as just read, has left or is gone.
    pub fn check_lone_holder(&mut self, holder: Option<&Head>) {
        let has_left = holder.is_none_or(|it| it.in_context == Place::Outside);
        if let Some(slot) = self.slots.iter_mut().find(|it| it.is_alone && has_left) {
            (slot.holder, slot.is_alone) = (None, false);
            slot.outages = holder.map_or(0, |it| it.outages);
            slot.unrecorded_turn = holder.and_then(|it| it.unrecorded_turn);
        }
    }

    /// How many tasks it has, as far as they were read.
    pub fn length(&self) -> usize {
        self.holders().count() + self.line.len() + self.waiting
    }

    pub fn last_turn(&self) -> u64 {
        self.slots.iter().map(|it| it.slot.turn).max().unwrap_or(0)
    }

    /// The peer that had the last turn.
    pub fn last_peer(&self) -> Option<&PeerName> {
        self.slots.iter().max_by_key(|it| it.slot.turn).map(|it| &it.peer)
    }

    /// How many more may run, were there no line. Slots beyond a lowered limit count too.
    fn room(&self) -> usize {
        self.capacity.unwrap_or(usize::MAX).saturating_sub(self.holders().count())
    }

    pub fn has_room(&self) -> bool {
        self.room() > self.line.len()
    }

    /// The task that may be holding a context with an unanswered question. A line does not say.
    pub fn asking(&self) -> Option<TaskId> {
        let holder = self.slots.iter().find(|it| it.asks).and_then(|it| it.holder);
        holder.or(self.line.first().copied())
    }

    /// The task behind the one that holds a context.
    pub fn second(&self) -> Option<TaskId> {
        self.line.get(1).copied().or(self.next.as_ref().map(|next| next.task))
    }

    /// The next waiter, if it may start, or has something to tell the task ahead of it: that it
    /// waits, or that the other's question is canceled.
    pub fn waiter_to_wake(&self) -> Option<TaskId> {
        let next = self.next.as_ref()?.task;
        (self.has_room() || self.asking().or(self.lone_holder()).is_some()).then_some(next)
    }

    /// The waiter whose wake-up was lost, and since when at most. The `oldest` one came then.
    pub fn stalled_waiter(&self, oldest: Time, now: Time) -> Option<(TaskId, Time)> {
        let since = self.slots.iter().map(|slot| slot.since).fold(oldest, Time::max);
        let stalled = self.waiter_to_wake().filter(|_| now >= since + WAKE_GRACE)?;
        // Behind a line there is no telling whether it is late.
        Some((stalled, if self.line.is_empty() { since } else { now }))
    }

    /// The task to wake after another has left: the next in the line if there is one.
    pub fn next_to_wake(&self) -> Option<TaskId> {
        match self.line.is_empty() || self.has_room() {
            true => self.waiter_to_wake(),
            false => self.line.get(self.room().checked_sub(1)?).copied(),
        }
    }

    /// For `task`, which stands at `place`. `pick` chooses among the free slots.
    pub fn admission(&self, task: TaskId, place: Place, pick: usize) -> Admission {
        if let Some(ahead) = self.line.iter().position(|it| *it == task) {
            return if ahead < self.room() { Admission::Pass } else { Admission::Wait };
        }
        let is_next = match &self.next {
            Some(next) => next.task == task,
            None => place != Place::Waiting,
        };
        match self.capacity {
            _ if !(is_next && self.has_room()) => Admission::Wait,
            Some(capacity) => Admission::Take(self.vacancy(capacity, pick)),
            None => Admission::Pass,
        }
    }

    fn vacancy(&self, capacity: usize, pick: usize) -> Vacancy {
        let state = |index| self.slots.iter().find(|it| it.slot.index == index);
        let free = (0..capacity).filter(|index| state(*index).is_none_or(|it| it.holder.is_none()));
        let free: Vec<_> = free.take(SLOTS_TO_PICK_FROM).collect();
        let index = free[pick % free.len()];
        let turn = self.last_turn() + 1;
        let (write, outages, unrecorded_turn) =
            state(index).map(|it| (it.write, it.outages, it.unrecorded_turn)).unwrap_or_default();
        Vacancy { slot: Slot { index, turn }, write, outages, unrecorded_turn }
    }
}

impl Head {
    /// Whether it waits for a queue to wake it.
    pub fn waits(&self) -> bool {
        [self.in_context, self.at_agent].contains(&Place::Waiting)
    }

    /// The queue in which it [`Self::waits`].
    pub fn queue_waited_in(&self) -> QueueId {
        if self.in_context == Place::Waiting { self.context_queue() } else { self.agent_queue() }
    }

    pub fn context_queue(&self) -> QueueId {
        QueueId::Context(self.owner.clone(), self.context.clone())
    }

    pub fn agent_queue(&self) -> QueueId {
        QueueId::Agent(self.owner.tenant.clone(), self.agent.clone())
    }
}

impl QueueId {
    /// The task that holds a context before any slot is stored, if the gateway made up its id.
    pub fn opener(&self) -> Option<TaskId> {
        if let Self::Context(_, context) = self { context.opener() } else { None }
    }

    /// The key of a task in this queue.
    pub fn task(&self, id: TaskId) -> TaskKey {
        let (Self::Context(Owner { tenant, .. }, _) | Self::Agent(tenant, _)) = self;
        TaskKey { tenant: tenant.clone(), id }
    }
}

#[cfg(test)]
mod tests;
