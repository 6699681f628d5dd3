//! Storing a new task: within its peer's bounds, once for each message, and in its queues.

use std::time::Duration;

use domain::active::PeerLimits;
use domain::config::{Agent, TenantConfig};
use domain::limits::QUEUED_PER_CONTEXT;
use domain::queue::{Admission, Admissions, Place, QueueId, QueueState};
use domain::usage::{Budgets, SpentBudget};
use domain::{Draft, Head, Log, NewTask, Owner, TaskKey};
use futures_util::future::{OptionFuture, try_join4};

use crate::ports::{Job, JustCreated};
use crate::retry::Retry;
use crate::store::Duplicate;
use crate::{Engine, ServiceError};

/// Larger tasks are read by the worker and not sent to it.
const INLINE_BYTES: usize = 100_000;
/// A message up to this size is not looked for before it is stored. If it is a resend, that fails.
const SMALL_BYTES: usize = 4096;
const TRIES_FOR_CONTEXT: u32 = 3;

/// What became of a [`NewTask`].
pub(crate) enum Created {
    /// The caller is yet to announce it, and to give a worker its job.
    New(Log),
    /// The same message has already started this task.
    Duplicate(Log),
    ContextFull,
    PeerFull,
    OverBudget(SpentBudget),
}

/// What is read before a task is stored.
pub(crate) struct FirstReads {
    context: QueueState,
    /// Unset without `maxConcurrentRuns`.
    agent: Option<QueueState>,
    /// Drawn if the task may have to wait.
    ticket: Option<u64>,
    peer_has_room: bool,
    budgets: Budgets,
    spent: Option<SpentBudget>,
    /// Read for a peer with a budget of tasks, since a resend must spend none.
    duplicate: Option<Duplicate>,
}

impl FirstReads {
    /// A task that has collided with others joins the queue, which cannot collide, and looks at it
    /// afterwards. It is slower to give up on its context, since a later send could pass it there.
    fn admissions(&self, new: &NewTask, pick: usize, failures: u32) -> Admissions {
        let of = |queue: &QueueState, may_take| match may_take {
            true => queue.admission(new.id, Place::Outside, pick),
            false => Admission::Wait,
        };
        Admissions {
            context: of(&self.context, failures < TRIES_FOR_CONTEXT || new.origin.opens_context),
            agent: self.agent.as_ref().map_or(Admission::Pass, |queue| of(queue, failures == 0)),
        }
    }
}

impl Engine {
    /// The reads for [`Self::create`], all at once. The caller waits for its permission meanwhile.
    pub(crate) async fn first_reads(
        &self,
        new: &NewTask,
        agent: &Agent,
        (limits, budgets): (PeerLimits, Budgets),
    ) -> Result<FirstReads, ServiceError> {
        let (store, now) = (&self.store, self.now());
        let context = self.context_of(new);
        let at_agent = OptionFuture::from(agent.max_concurrent_runs.map(|capacity| async move {
            let id = QueueId::Agent(new.owner.tenant.clone(), new.agent.clone());
            let queue = store.queues.read(&id, Some(capacity), 1, now);
            tokio::try_join!(biased; queue, store.quotas.draw_ticket(&new.owner))
        }));
        let duplicate = async {
            let read = budgets.max_tasks_per_day.map(|_| store.tasks.duplicate(new));
            OptionFuture::from(read).await.transpose()
        };
        let (has_room, spent) =
            (self.has_room(&new.owner, limits), self.spent_tokens(&new.owner, budgets));
        let (own, at_agent) =
            tokio::join!(biased; try_join4(context, has_room, spent, duplicate), at_agent);
        let (context, peer_has_room, spent, duplicate) = own?;
        let (agent, ticket) = at_agent.transpose()?.unzip();
        Ok(FirstReads { context, agent, ticket, peer_has_room, budgets, spent, duplicate })
    }

    async fn context_of(&self, new: &NewTask) -> Result<QueueState, ServiceError> {
        if new.origin.opens_context {
            return Ok(QueueState { capacity: Some(1), ..QueueState::default() });
        }
        let id = QueueId::Context(new.owner.clone(), new.context.clone());
        self.read_queue(&id, QUEUED_PER_CONTEXT).await
    }

    /// Counts in the list index, so the bound costs no write and tasks share no item for it.
    async fn has_room(&self, owner: &Owner, limits: PeerLimits) -> Result<bool, ServiceError> {
        let (key, now) = ((owner.whole_peer(), limits), self.now());
        let mut left = self.rooms.get(&key).and_then(|room| room.after_one_more(now));
        if left.is_none() {
            let active = self.store.listings.count_unfinished(owner, now).await?;
            left = limits.room(active as u64, now).after_one_more(now);
        }
        self.rooms.insert(key, left.unwrap_or_default());
        Ok(left.is_some())
    }

    /// Stores a task, unless the same message already has one.
    pub(crate) async fn create(
        &self,
        new: &NewTask,
        config: &TenantConfig,
        agent: &Agent,
        mut found: FirstReads,
    ) -> Result<Created, ServiceError> {
        let (mut retry, mut attempts) = (Retry::new(self), self.store.tasks.attempts());
        let key = TaskKey { tenant: new.owner.tenant.clone(), id: new.id };
        let dedupe_window = Duration::from_millis(config.dedupe_window_ms);
        let may_start =
            found.peer_has_room && found.spent.is_none() && found.admissions(new, 0, 0).let_in();
        let mut duplicate = match found.duplicate.take() {
            Some(duplicate) => duplicate,
            None if may_start && new.received.size() <= SMALL_BYTES => Duplicate::default(),
            None => self.store.tasks.duplicate(new).await?,
        };
        let mut counted_at = None;
        let outcome = loop {
            if let Some(first) = duplicate.task(self.now())
                && let Some(log) = self.open_own(&new.owner, first).await?
            {
                self.wake_if_overdue(&log.head).await;
                break Created::Duplicate(log);
            }
            if found.context.length() >= QUEUED_PER_CONTEXT {
                break Created::ContextFull;
            }
            if !found.peer_has_room {
                break Created::PeerFull;
            }
            if let Some(budget) = found.spent {
                break Created::OverBudget(budget);
            }
            if let Some(size) = found.budgets.max_tasks_per_day.filter(|_| counted_at.is_none()) {
                let now = self.now();
                if !self.spend_task(&new.owner, size, now).await? {
                    // A copy of this very message may have just taken the last.
                    duplicate = self.store.tasks.duplicate(new).await?;
                    found.spent = Some(SpentBudget::Tasks(size));
                    continue;
                }
                counted_at = Some(now);
            }
            let admissions = found.admissions(new, self.random() as usize, retry.failures);
            if !admissions.let_in() && found.ticket.is_none() {
                found.ticket = Some(self.store.quotas.draw_ticket(&new.owner).await?);
            }
            let draft = Draft::create(
                new,
                (config, agent),
                found.ticket.unwrap_or(0),
                admissions,
                self.now(),
            );
            let first_copy = (&duplicate, dedupe_window);
            match self.store.tasks.insert(new, draft, first_copy, &mut attempts).await {
                Ok(log) => break Created::New(log),
                Err(error) => retry.back_off(error).await?,
            }
            // These are read first: if the write did happen, the task must not find itself there.
            (duplicate, found.context) =
                tokio::try_join!(biased; self.store.tasks.duplicate(new), self.context_of(new))?;
            if let Some(log) = self.load(&key).await? {
                break Created::New(log);
            }
        };
        if let Some(at) = counted_at.filter(|_| !matches!(outcome, Created::New(_))) {
            self.give_task_back(&new.owner, at).await;
        }
        Ok(outcome)
    }

    /// Wakes whoever a new task concerns, but for its own worker: see [`Self::first_job`].
    pub(crate) async fn announce_new(&self, task: &Head) {
        let deliver = (task.webhooks > 0).then(|| self.wake(Job::Deliver(task.key())));
        let look = task.waits().then(|| self.look_after_joining(task));
        tokio::join!(biased; OptionFuture::from(deliver), OptionFuture::from(look));
    }

    /// The job of a new task, unless it must wait or has ended at once.
    pub(crate) fn first_job(&self, log: &Log) -> Option<Job> {
        log.head.due().filter(|_| !log.head.waits())?;
        let config_read_at = self.config_read_at(&log.head.owner.tenant, log.head.origin.revision);
        let new = (log.size() < INLINE_BYTES)
            .then(|| JustCreated { log: log.clone(), config_read_at }.into());
        Some(Job::Run { task: log.head.key(), new, reports: false })
    }
}
