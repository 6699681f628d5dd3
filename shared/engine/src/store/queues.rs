//! First come, first served: the tasks of a context, or of an agent with `maxConcurrentRuns`.
//!
//! A task joins and leaves a queue in the same transaction as the change to its head.

use domain::limits::QUEUED_PER_AGENT;
use domain::{Head, TaskId, Time, WriteId};
use serde::{Deserialize, Serialize};

use super::{Items, keys};
use crate::ServiceError;
use crate::ports::table::{Condition, Item, ItemKey, Write};

/// The queues of all contexts and agents.
pub struct Queues(pub(super) Items);

/// Where a task stands in a queue.
#[derive(Debug, PartialEq)]
pub enum Position {
    /// It may run.
    Front,
    /// It waits for one of these, which may.
    Behind(Vec<TaskId>),
    NotQueued {
        has_room: bool,
    },
}

impl Queues {
    pub async fn position_in_context(&self, task: &Head) -> Result<Position, ServiceError> {
        let queue = Queue::read(&self.0, keys::context_queue(&task.owner, &task.context)).await?;
        Ok(queue.position(task.id, 1))
    }

    /// `capacity` is the agent's `maxConcurrentRuns`.
    pub async fn position_at_agent(
        &self,
        task: &Head,
        capacity: usize,
    ) -> Result<Position, ServiceError> {
        let queue =
            Queue::read(&self.0, keys::agent_queue(&task.owner.tenant, &task.agent)).await?;
        Ok(queue.position(task.id, capacity))
    }

    /// Takes a task that expired unfinished, as after a long outage, out of the queues of `behind`.
    /// Returns the tasks that this brings to the front.
    pub(crate) async fn remove_expired(
        &self,
        expired: TaskId,
        behind: &Head,
    ) -> Result<Vec<TaskId>, ServiceError> {
        let mut at_front = Vec::new();
        for key in [
            keys::context_queue(&behind.owner, &behind.context),
            keys::agent_queue(&behind.owner.tenant, &behind.agent),
        ] {
            let queue = Queue::read(&self.0, key).await?;
            if let Some((write, next)) = queue.left_by(expired, self.0.write_id()) {
                self.0.table.write(vec![write]).await?;
                at_front.extend(next);
            }
        }
        Ok(at_front)
    }
}

#[derive(Serialize, Deserialize)]
struct QueueRecord {
    tasks: Vec<TaskId>,
    /// How many at the front may run.
    capacity: usize,
}

/// One queue as it was read.
pub(super) struct Queue {
    key: ItemKey,
    /// Unset if it has no item.
    write: Option<WriteId>,
    expires: Time,
    record: QueueRecord,
}

impl Queue {
    pub(super) async fn read(items: &Items, key: ItemKey) -> Result<Self, ServiceError> {
        let Some(item) = items.table.get(&key).await? else { return Ok(Self::empty(key)) };
        let expires = item.expires.unwrap_or_default();
        Ok(Self { key, write: Some(item.write), expires, record: item.parse()? })
    }

    pub(super) fn empty(key: ItemKey) -> Self {
        let record = QueueRecord { tasks: Vec::new(), capacity: 1 };
        Self { key, write: None, expires: Time(0), record }
    }

    /// The queue as it is if nothing has joined since `task` did, with `write`.
    pub(super) fn holding_only(key: ItemKey, task: TaskId, write: WriteId) -> Self {
        let record = QueueRecord { tasks: vec![task], capacity: 1 };
        Self { write: Some(write), record, ..Self::empty(key) }
    }

    pub(super) fn tasks(&self) -> &[TaskId] {
        &self.record.tasks
    }

    pub(super) fn joined_by(mut self, task: &Head, capacity: usize, id: WriteId) -> Write {
        self.record.tasks.push(task.id);
        self.record.capacity = capacity;
        self.expires = self.expires.max(task.kept_until());
        self.into_write(id)
    }

    /// The write that takes `task` out, and the task that this brings to the front.
    pub(super) fn left_by(mut self, task: TaskId, id: WriteId) -> Option<(Write, Option<TaskId>)> {
        let QueueRecord { tasks, capacity } = &mut self.record;
        let place = tasks.iter().position(|queued| *queued == task)?;
        let next = tasks.get(*capacity).copied().filter(|_| place < *capacity);
        tasks.remove(place);
        Some((self.into_write(id), next))
    }

    fn into_write(self, id: WriteId) -> Write {
        let unchanged = Condition::from(self.write);
        if self.record.tasks.is_empty() {
            return Write::Delete(self.key, unchanged);
        }
        Write::put(Item::new(self.key, id, &self.record, Some(self.expires)), unchanged)
    }

    fn position(&self, task: TaskId, capacity: usize) -> Position {
        match self.tasks().iter().position(|id| *id == task) {
            Some(place) if place < capacity => Position::Front,
            Some(_) => Position::Behind(self.tasks()[..capacity].to_vec()),
            None => Position::NotQueued { has_room: self.tasks().len() < QUEUED_PER_AGENT },
        }
    }
}
