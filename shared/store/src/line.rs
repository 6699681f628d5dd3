//! First come, first served: the tasks of a context, or of an agent with `maxConcurrentRuns`.
//!
//! A task joins and leaves a line in the same transaction as the change to its head.

use domain::limits::QUEUED_PER_AGENT;
use domain::{Stamp, Task, TaskId, TaskKey, Time};
use serde::{Deserialize, Serialize};

use crate::table::{Expect, Item, Key, Write};
use crate::{Error, Job, Store, keys};

#[derive(Serialize, Deserialize)]
struct Stored {
    tasks: Vec<TaskId>,
    /// How many at the front may run.
    capacity: usize,
}

pub(crate) struct Line {
    key: Key,
    stamp: Option<Stamp>,
    expires: Time,
    stored: Stored,
}

/// Where a task stands in a line.
pub enum Place {
    Front,
    /// Behind these, which have the turn.
    Behind(Vec<TaskId>),
    Outside {
        has_room: bool,
    },
}

impl Line {
    pub(crate) fn empty(key: Key) -> Self {
        Self {
            key,
            stamp: None,
            expires: Time(0),
            stored: Stored { tasks: Vec::new(), capacity: 1 },
        }
    }

    /// The line as it is if nothing has joined since `task` did.
    pub(crate) fn holding_only(key: Key, task: TaskId, stamp: Stamp) -> Self {
        Self {
            stamp: Some(stamp),
            stored: Stored { tasks: vec![task], capacity: 1 },
            ..Self::empty(key)
        }
    }

    pub(crate) fn tasks(&self) -> &[TaskId] {
        &self.stored.tasks
    }

    pub(crate) fn joined_by(mut self, task: &Task, capacity: usize, stamp: Stamp) -> Write {
        self.stored.tasks.push(task.id);
        self.stored.capacity = capacity;
        self.expires = self.expires.max(task.kept_until());
        self.into_write(stamp)
    }

    /// The write that takes `task` out, and the task that gets its turn.
    pub(crate) fn left_by(mut self, task: TaskId, stamp: Stamp) -> Option<(Write, Option<TaskId>)> {
        let Stored { tasks, capacity } = &mut self.stored;
        let place = tasks.iter().position(|id| *id == task)?;
        let next = tasks.get(*capacity).copied().filter(|_| place < *capacity);
        tasks.remove(place);
        Some((self.into_write(stamp), next))
    }

    fn into_write(self, stamp: Stamp) -> Write {
        let expect = Expect::from(self.stamp);
        if self.stored.tasks.is_empty() {
            return Write::Delete(self.key, expect);
        }
        Write::put(Item::new(self.key, stamp, &self.stored, Some(self.expires)), expect)
    }

    fn place(&self, task: TaskId, capacity: usize) -> Place {
        match self.tasks().iter().position(|id| *id == task) {
            Some(place) if place < capacity => Place::Front,
            Some(_) => Place::Behind(self.tasks()[..capacity].to_vec()),
            None => Place::Outside { has_room: self.tasks().len() < QUEUED_PER_AGENT },
        }
    }
}

impl Store {
    pub(crate) async fn line(&self, key: Key) -> Result<Line, Error> {
        let Some(item) = self.table.get(&key).await? else { return Ok(Line::empty(key)) };
        let expires = item.expires.unwrap_or_default();
        Ok(Line { key, stamp: Some(item.stamp), expires, stored: item.parse()? })
    }

    pub async fn place_in_context(&self, task: &Task) -> Result<Place, Error> {
        Ok(self.line(keys::context_line(&task.owner, &task.context)).await?.place(task.id, 1))
    }

    pub async fn place_at_agent(&self, task: &Task, capacity: usize) -> Result<Place, Error> {
        Ok(self
            .line(keys::agent_line(&task.owner.tenant, &task.agent))
            .await?
            .place(task.id, capacity))
    }

    /// Takes a task that expired unfinished, as after a long outage, out of the lines of `behind`.
    pub async fn evict(&self, gone: TaskId, behind: &Task) -> Result<(), Error> {
        let tenant = &behind.owner.tenant;
        for key in [
            keys::context_line(&behind.owner, &behind.context),
            keys::agent_line(tenant, &behind.agent),
        ] {
            if let Some((write, next)) = self.line(key).await?.left_by(gone, self.stamp()) {
                self.table.write(vec![write]).await?;
                if let Some(id) = next {
                    self.wake(Job::run(TaskKey { tenant: tenant.clone(), id })).await;
                }
            }
        }
        Ok(())
    }
}
