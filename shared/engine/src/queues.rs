//! Keeps queues moving.
//!
//! Whoever changes a queue looks at it afterwards, and wakes the task whose turn has come. Of two
//! changes at once, at least one look sees both. If a look or its wake-up is lost, the sweep looks.

use std::time::Duration;

use domain::queue::{Admission, Admissions, Place, QueueId, QueueState, Waiter};
use domain::{Draft, Head, TaskId, TaskKey};

use crate::ports::Job;
use crate::retry::Retry;
use crate::update::Update;
use crate::{Engine, Freshness, ServiceError, UpdateError};

/// From a wake-up until its worker has usually taken a slot.
const TIME_TO_START: Duration = Duration::from_millis(300);

impl Engine {
    /// Looks at a queue. Afterwards, whoever is ahead of its waiters knows to wake them.
    pub(crate) async fn look_at_queue(&self, id: &QueueId) -> Result<QueueState, ServiceError> {
        let mut retry = Retry::new(self);
        loop {
            let queue = self.read_queue(id, 1).await?;
            let Some(holder) = queue.next.as_ref().and(queue.lone_holder()) else {
                return Ok(queue);
            };
            if let Some(mut log) = self.open(&id.task(holder)).await? {
                // This gives no task its turn, so there is nothing to announce.
                let (mut update, mut draft) = (Update::new(self), Draft::of(&log, self.now()));
                draft.share_context();
                _ = update.try_commit(&mut log, draft, None).await?;
            }
            retry.back_off(ServiceError::Conflict).await?;
        }
    }

    /// The queue with up to `depth` of its waiters, and with a context freed if its holder has left.
    pub(crate) async fn read_queue(
        &self,
        id: &QueueId,
        depth: usize,
    ) -> Result<QueueState, ServiceError> {
        let (capacity, now) = (self.capacity(id).await?, self.now());
        let head_of = async |task: Option<TaskId>| match task {
            Some(task) => self.store.tasks.head(&id.task(task), now).await,
            None => Ok(None),
        };
        let read = self.store.queues.read(id, capacity, depth, now);
        let (mut queue, mut holder) = tokio::try_join!(biased; read, head_of(id.opener()))?;
        if queue.lone_holder() != id.opener() {
            holder = head_of(queue.lone_holder()).await?;
        }
        queue.check_lone_holder(holder.as_ref().filter(|it| it.context_queue() == *id));
        Ok(queue)
    }

    pub(crate) async fn capacity(&self, id: &QueueId) -> Result<Option<usize>, ServiceError> {
        let QueueId::Agent(tenant, agent) = id else { return Ok(Some(1)) };
        Ok(self.config(tenant, Freshness::Cached).await?.and_then(|config| config.capacity(agent)))
    }

    /// What its queues say to a task that is ready to run. A question that keeps it out is canceled.
    pub(crate) async fn admissions(&self, task: &Head) -> Result<Admissions, ServiceError> {
        let context = self.admission(task, &task.context_queue(), task.in_context).await?;
        if context == Admission::Wait {
            return Ok(Admissions { context, agent: Admission::Wait });
        }
        let agent = self.admission(task, &task.agent_queue(), task.at_agent).await?;
        Ok(Admissions { context, agent })
    }

    async fn admission(
        &self,
        task: &Head,
        id: &QueueId,
        place: Place,
    ) -> Result<Admission, ServiceError> {
        let needs_no_slot = place == Place::Outside && self.capacity(id).await?.is_none();
        if needs_no_slot || matches!(place, Place::Holding(_) | Place::Alone) {
            return Ok(Admission::Pass);
        }
        let queue = self.look_at_queue(id).await?;
        let admission = queue.admission(task.id, place, 0);
        if let (Admission::Wait, QueueId::Context(..), Some(asking)) =
            (admission, id, queue.asking())
        {
            self.supersede(&id.task(asking)).await?;
        }
        Ok(admission)
    }

    /// A newer task in a context cancels a question that is still unanswered.
    async fn supersede(&self, asking: &TaskKey) -> Result<(), ServiceError> {
        let Some(mut log) = self.open(asking).await? else { return Ok(()) };
        match self.update(&mut log, Draft::supersede).await {
            Err(UpdateError::Service(error)) => Err(error),
            _ => Ok(()),
        }
    }

    async fn wake_in(&self, queue: &QueueId, id: TaskId) {
        self.wake(Job::run(queue.task(id))).await;
    }

    /// Wakes a task that has just joined a queue, if it need not wait after all. Any other is left
    /// to whoever made room for it.
    pub(crate) async fn look_after_joining(&self, task: &Head) {
        let id = task.queue_waited_in();
        let look = async {
            if self.look_at_queue(&id).await?.waiter_to_wake() == Some(task.id) {
                self.wake_in(&id, task.id).await;
            }
            Ok(())
        };
        warn_of(look.await);
    }

    /// A task that keeps this one waiting, and whose worker should have come by now. It may be
    /// this one itself. Of several that hold slots, one is looked at.
    pub(crate) async fn overdue_ahead_of(
        &self,
        task: &Head,
    ) -> Result<Option<TaskKey>, ServiceError> {
        let mut waiter = task.clone();
        // The holder of a context can wait for its agent.
        for _ in 0..2 {
            let id = waiter.queue_waited_in();
            let queue = self.read_queue(&id, 1).await?;
            if let Some((stalled, _)) = queue.stalled_waiter(waiter.created, self.now()) {
                return Ok(Some(id.task(stalled)));
            }
            let holders: Vec<_> = queue.holders().collect();
            let Some(holder) = holders.get(self.random() as usize % holders.len().max(1)) else {
                break;
            };
            match self.store.tasks.head(&id.task(*holder), self.now()).await? {
                Some(holder) if holder.is_overdue(self.now()) => return Ok(Some(holder.key())),
                Some(holder) if holder.waits() => waiter = holder,
                _ => break,
            }
        }
        Ok(None)
    }

    /// Looks at each queue in which a task's change may have given another its turn.
    pub(crate) async fn advance_queues(&self, before: &Head, after: &Head) {
        let look = async {
            // The context's next task may be older than all who wait for the same agent. It looks
            // at that queue itself, once it has joined.
            match self.advance_context(before, after).await? {
                Some(woken) if woken.agent == after.agent => Ok(()),
                _ => self.advance_agent(before, after).await,
            }
        };
        warn_of(look.await);
    }

    /// Returns the waiter that has been woken to take the context, if any.
    async fn advance_context(
        &self,
        before: &Head,
        after: &Head,
    ) -> Result<Option<Waiter>, ServiceError> {
        let has_asked = after.has_open_question() && !before.has_open_question();
        let has_left = after.in_context == Place::Outside && before.in_context != Place::Outside;
        if before.in_context == Place::Alone && has_left {
            _ = self.store.queues.free_context(after, self.now()).await;
        }
        if before.in_context == Place::Alone || !(has_asked || has_left) {
            return Ok(None);
        }
        let id = after.context_queue();
        let queue = self.look_at_queue(&id).await?;
        if let Some(next) = if has_asked { queue.second() } else { queue.next_to_wake() } {
            self.wake_in(&id, next).await;
        }
        Ok(queue.next.clone().filter(|_| queue.has_room()))
    }

    async fn advance_agent(&self, before: &Head, after: &Head) -> Result<(), ServiceError> {
        let id = after.agent_queue();
        let was_left_to_it =
            before.in_context != after.in_context && self.capacity(&id).await?.is_some();
        if !was_left_to_it && before.at_agent == after.at_agent {
            return Ok(());
        }
        let next = async || {
            self.look_at_queue(&id)
                .await
                .map(|queue| Some((queue.next_to_wake()?, queue.last_turn())))
        };
        let Some(wake_up) = next().await? else { return Ok(()) };
        // A short run ends before the task that its start woke has begun, and two workers would
        // collide. That one may also have been turned away, so it is woken again if it stays.
        if let Some(at) = self.woken.get(&wake_up).filter(|at| self.now() < *at + TIME_TO_START) {
            tokio::time::sleep(at + TIME_TO_START - self.now()).await;
            if next().await? != Some(wake_up) {
                return Ok(());
            }
        }
        self.woken.insert(wake_up, self.now());
        self.wake_in(&id, wake_up.0).await;
        Ok(())
    }
}

fn warn_of(look: Result<(), ServiceError>) {
    if let Err(error) = look {
        tracing::warn!(%error, "could not look at a queue");
    }
}
