//! A queue is one partition, with an item for each slot and one for each waiting task.
//!
//! A task writes only its own items, in the same transaction as the change to its head. So a task
//! that joins and a run that ends never touch the same one. Only tasks that take a slot can collide.
//!
//! A task that is [`Place::Alone`] writes less. If it opened its context, the context's id names it
//! and no slot is stored. Otherwise it frees its slot after its last commit, at half the price.

use std::time::Duration;

use domain::queue::{Admission, Admissions, Place, QueueId, QueueState, Slot, SlotState, Waiter};
use domain::{AgentId, Draft, Head, PeerName, TaskId, Time, WriteId};
use serde::{Deserialize, Serialize};

use super::record::is_default;
use super::{Items, keys, record};
use crate::ServiceError;
use crate::ports::table::{Condition, Due, Item, ItemKey, Range, Write};

/// Format 1 kept a whole queue in one item. These three sort in this order.
const LINE: &str = "line";
const SLOT: &str = "slot/";
const WAITER: &str = "wait/";
/// A free slot says only whose turn it was last, unless it names a turn for the history.
const FREE_SLOT_KEPT: Duration = Duration::from_secs(3600);

/// The queues of all contexts and agents.
pub struct Queues(pub(super) Items);

#[derive(Serialize, Deserialize)]
struct SlotRecord {
    index: usize,
    turn: u64,
    #[serde(with = "record")]
    peer: PeerName,
    #[serde(default, skip_serializing_if = "is_default")]
    holder: Option<TaskId>,
    #[serde(default, skip_serializing_if = "is_default")]
    alone: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    unrecorded: Option<TaskId>,
    #[serde(default, skip_serializing_if = "is_default")]
    asks: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    outages: u32,
    #[serde(with = "record")]
    since: Time,
}

#[derive(Serialize, Deserialize)]
struct WaiterRecord {
    task: TaskId,
    #[serde(with = "record")]
    agent: AgentId,
}

#[derive(Serialize, Deserialize)]
struct LineRecord {
    tasks: Vec<TaskId>,
    capacity: usize,
}

impl Queues {
    /// The queue's slots and its next waiter. It counts up to `depth` waiters, at least one.
    pub async fn read(
        &self,
        id: &QueueId,
        capacity: Option<usize>,
        depth: usize,
        now: Time,
    ) -> Result<QueueState, ServiceError> {
        let mut state = QueueState { capacity, ..QueueState::default() };
        let first = self.scan(id, LINE.to_owned(), depth, now, &mut state).await?;
        if let (QueueId::Context(owner, _), Some(opener)) = (id, id.opener())
            && state.slots.is_empty()
            && state.line.is_empty()
        {
            state.slots.push(SlotState::of_opener(opener, owner.peer.clone()));
        }
        // Each peer's waiters are together, so the next turn is that of the first after the last peer's.
        let after_last = state.last_peer().map(|peer| format!("{WAITER}{peer}0"));
        if let (QueueId::Agent(..), Some(first), Some(from)) = (id, first, after_last)
            && first < from
            && state.has_room()
        {
            let mut later = QueueState::default();
            self.scan(id, from, 1, now, &mut later).await?;
            state.next = later.next.or(state.next);
        }
        Ok(state)
    }

    /// Frees the slot of a task that has left its context as [`Place::Alone`], unless another has
    /// taken it. This only saves the next task a read, so it may fail.
    pub(crate) async fn free_context(&self, task: &Head, now: Time) -> Result<(), ServiceError> {
        if task.origin.opens_context {
            return Ok(());
        }
        let slot =
            Member::of_context(task, now, self.0.write_id()).slot(Slot::FIRST, Place::Outside);
        self.0.table.write(vec![Write::put(slot, Condition::WrittenBy(task.id.as_write()))]).await
    }

    /// Adds the items `from` a sort key on to `state`, and returns the key of the first waiter.
    async fn scan(
        &self,
        id: &QueueId,
        mut from: String,
        depth: usize,
        now: Time,
        state: &mut QueueState,
    ) -> Result<Option<String>, ServiceError> {
        let (mut limit, mut first) = (state.capacity.unwrap_or(0) + depth + 1, None);
        loop {
            let range = Range::between(keys::queue(id), from, format!("{WAITER}~"));
            let items = self.0.table.range(&Range { limit: Some(limit), ..range }).await?;
            for item in &items {
                // A task can expire unfinished, after a long outage.
                let is_live = item.expires.is_some_and(|expiry| now < expiry);
                if item.key.sk.starts_with(SLOT) {
                    let record: SlotRecord = item.parse()?;
                    state.slots.push(SlotState {
                        slot: Slot { index: record.index, turn: record.turn },
                        peer: record.peer,
                        holder: record.holder.filter(|_| is_live),
                        is_alone: record.alone && is_live,
                        asks: record.asks,
                        outages: record.outages,
                        unrecorded_turn: record.unrecorded,
                        since: record.since,
                        write: Some(item.write),
                    });
                } else if is_live && item.key.sk == LINE {
                    state.line = item.parse::<LineRecord>()?.tasks;
                } else if is_live {
                    let WaiterRecord { task, agent } = item.parse()?;
                    state.next.get_or_insert(Waiter { task, agent });
                    first.get_or_insert_with(|| item.key.sk.clone());
                    state.waiting += 1;
                }
            }
            match items.last() {
                Some(last) if items.len() == limit && state.waiting < depth => {
                    (from, limit) = (format!("{}!", last.key.sk), limit * 4)
                }
                _ => return Ok(first),
            }
        }
    }
}

/// The writes that take a task from its places `before` to those in `draft`.
pub(super) async fn moves(
    items: &Items,
    before: Option<&Head>,
    draft: &Draft,
    write: WriteId,
) -> Result<Vec<Write>, ServiceError> {
    let (task, Admissions { context, agent }) = (&draft.head, draft.admissions);
    let (in_context, at_agent) = before.map(|it| (it.in_context, it.at_agent)).unwrap_or_default();
    let (of_context, mut writes) = (Member::of_context(task, draft.now, write), Vec::new());
    let (pk, is_context) = (keys::queue(&task.agent_queue()), false);
    let of_agent = Member { pk, is_context, ..of_context };
    if let Place::Holding(held) = task.in_context
        && before.is_some_and(|it| {
            it.in_context == Place::Alone || it.has_open_question() != task.has_open_question()
        })
    {
        writes.push(Write::put(of_context.slot(held, task.in_context), Condition::None));
    }
    for (member, from, to, admission) in [
        (of_context, in_context, task.in_context, context),
        (of_agent, at_agent, task.at_agent, agent),
    ] {
        if from != to {
            writes.extend(member.leave(from, items).await?);
            writes.extend(member.enter(to, admission));
        }
    }
    Ok(writes)
}

/// One task in one queue.
struct Member<'a> {
    pk: String,
    is_context: bool,
    task: &'a Head,
    now: Time,
    write: WriteId,
}

impl<'a> Member<'a> {
    fn of_context(task: &'a Head, now: Time, write: WriteId) -> Self {
        Self { pk: keys::queue(&task.context_queue()), is_context: true, task, now, write }
    }

    fn key(&self, sk: String) -> ItemKey {
        ItemKey { pk: self.pk.clone(), sk }
    }

    /// Tasks without a ticket go by their clocks.
    fn waiter(&self) -> ItemKey {
        let Head { owner, ticket, created, id, .. } = self.task;
        self.key(format!("{WAITER}{}/{ticket:012x}/{:012x}/{id}", owner.peer, created.0))
    }

    /// The slot while the task stands at `place`.
    fn slot(&self, Slot { index, turn }: Slot, place: Place) -> Item {
        let Self { task, is_context, now, .. } = *self;
        let record = SlotRecord {
            index,
            turn,
            peer: task.owner.peer.clone(),
            holder: (place != Place::Outside).then_some(task.id),
            alone: place == Place::Alone,
            unrecorded: task.unrecorded_turn.filter(|_| is_context),
            asks: is_context && task.has_open_question(),
            outages: task.outages,
            since: now,
        };
        let is_needed = record.holder.or(record.unrecorded).is_some();
        let expires = if is_needed { task.kept_until() } else { now + FREE_SLOT_KEPT };
        Item::new(self.key(format!("{SLOT}{index:03}")), self.write, &record, Some(expires))
    }

    fn enter(&self, place: Place, admission: Admission) -> Option<Write> {
        let task = self.task;
        match (place, admission) {
            (Place::Holding(slot), Admission::Take(vacancy)) => {
                Some(Write::put(self.slot(slot, place), vacancy.write.into()))
            }
            (Place::Alone, Admission::Take(vacancy)) if !task.origin.opens_context => {
                let slot = Item { write: task.id.as_write(), ..self.slot(Slot::FIRST, place) };
                Some(Write::put(slot, vacancy.write.into()))
            }
            (Place::Waiting, _) => {
                let record = WaiterRecord { task: task.id, agent: task.agent.clone() };
                let item = Item::new(self.waiter(), self.write, &record, Some(task.kept_until()));
                // This is how the sweep finds every queue that is not empty.
                let due = Some(Due { shard: keys::due_shard(task.id), at: self.now });
                Some(Write::put(Item { due, ..item }, Condition::None))
            }
            _ => None,
        }
    }

    async fn leave(&self, place: Place, items: &Items) -> Result<Option<Write>, ServiceError> {
        Ok(match place {
            Place::Outside | Place::Alone => None,
            Place::Waiting => Some(Write::Delete(self.waiter(), Condition::None)),
            Place::Holding(slot) => {
                Some(Write::put(self.slot(slot, Place::Outside), Condition::None))
            }
            Place::InLine => {
                let line = items.table.get(&self.key(LINE.to_owned())).await?;
                line.map(|line| self.leave_line(line)).transpose()?
            }
        })
    }

    /// The line keeps its format, since the workers that run its other tasks read no later one.
    fn leave_line(&self, line: Item) -> Result<Write, ServiceError> {
        let (mut record, unchanged) =
            (line.parse::<LineRecord>()?, Condition::WrittenBy(line.write));
        record.tasks.retain(|queued| *queued != self.task.id);
        if record.tasks.is_empty() {
            return Ok(Write::Delete(line.key, unchanged));
        }
        let shorter = Item::new(line.key, self.write, &record, line.expires);
        Ok(Write::put(Item { format: line.format, ..shorter }, unchanged))
    }
}
