//! Accepting a task: its head, first entries, place in line and fingerprint, in one transaction.

use std::time::Duration;

use domain::config::{Agent, TenantConfig};
use domain::limits::QUEUED_PER_CONTEXT;
use domain::webhook::{Registration, Webhook};
use domain::{Draft, Log, NewTask, Phase, Stamp, TaskId, TaskKey, Time};
use futures_util::future::{join_all, try_join};
use serde::{Deserialize, Serialize};

use crate::commit::head_item;
use crate::line::Line;
use crate::table::{Expect, Item, Write};
use crate::{Error, Job, Store, keys, webhooks};

/// Larger tasks are read by the worker and not sent to it.
const INLINE_BYTES: usize = 100_000;

pub struct Arrival<'a> {
    pub new: NewTask,
    pub config: &'a TenantConfig,
    pub agent: &'a Agent,
    /// Equal for resends of one message. Unset if there is to be no deduplication.
    pub fingerprint: Option<String>,
    pub webhook: Option<Registration>,
}

pub enum Created {
    /// Pass the jobs to [`Store::wake_all`].
    New(Log, Vec<Job>),
    Duplicate(Log),
    ContextFull,
}

#[derive(Serialize, Deserialize)]
struct Sent {
    task: TaskId,
    until: Time,
}

impl Store {
    /// Nothing is written before `permit` is given, but the reads run beside it.
    pub async fn create<E: From<Error>>(
        &self,
        arrival: &Arrival<'_>,
        permit: impl Future<Output = Result<(), E>>,
    ) -> Result<Created, E> {
        let ((), mut found) = try_join(permit, async { Ok(self.survey(arrival).await?) }).await?;
        let (since, stamp) = (self.now(), self.stamp());
        let key = TaskKey { tenant: arrival.new.owner.tenant.clone(), id: arrival.new.id };
        loop {
            let (line, sent) = found;
            if let Some(first) = self.first_task(arrival, sent.as_ref()).await? {
                return Ok(Created::Duplicate(first));
            }
            if line.tasks().len() >= QUEUED_PER_CONTEXT {
                return Ok(Created::ContextFull);
            }
            let error = match self.insert(arrival, line, sent.map(|item| item.stamp), stamp).await {
                Ok(created) => return Ok(created),
                Err(error) => error,
            };
            self.back_off(since, error).await?;
            // The line is read first: if the write did happen, it must not be joined twice.
            found = self.survey(arrival).await?;
            if let Some(log) = self.load(&key).await? {
                return Ok(Created::New(log, vec![Job::run(key)]));
            }
        }
    }

    pub async fn wake_all(&self, jobs: Vec<Job>) {
        join_all(jobs.into_iter().map(|job| self.wake(job))).await;
    }

    async fn survey(&self, arrival: &Arrival<'_>) -> Result<(Line, Option<Item>), Error> {
        let NewTask { owner, context, .. } = &arrival.new;
        let key = keys::context_line(owner, context);
        let line = async {
            if arrival.new.origin.opens_context {
                Ok(Line::empty(key))
            } else {
                self.line(key).await
            }
        };
        let sent = async {
            let Some(fingerprint) = &arrival.fingerprint else { return Ok(None) };
            self.table.get(&keys::sent(owner, fingerprint)).await
        };
        try_join(line, sent).await
    }

    async fn first_task(
        &self,
        arrival: &Arrival<'_>,
        sent: Option<&Item>,
    ) -> Result<Option<Log>, Error> {
        match sent.map(Item::parse::<Sent>).transpose()? {
            Some(sent) if self.now() < sent.until => {
                self.load_own(&arrival.new.owner, sent.task).await
            }
            _ => Ok(None),
        }
    }

    async fn insert(
        &self,
        arrival: &Arrival<'_>,
        line: Line,
        stale_fingerprint: Option<Stamp>,
        stamp: Stamp,
    ) -> Result<Created, Error> {
        let (now, first) = (self.now(), line.tasks().is_empty());
        let draft = Draft::create(&arrival.new, arrival.config, arrival.agent, first, now);
        let mut log = Log { task: draft.task, stamp, entries: draft.entries };
        log.task.seq = log.seq();
        log.task.origin.alone = first.then_some(stamp);
        log.task.webhooks = arrival.webhook.iter().count();
        let task = &log.task;

        let batch = self.prepare_batch(task, 1, &log.entries, stamp).await?;
        let is_small = batch.body.len() < INLINE_BYTES && !crate::batch::is_in_pieces(&batch);
        let mut writes = vec![
            Write::put(head_item(task, stamp), Expect::Absent),
            Write::put(batch, Expect::Absent),
        ];
        let mut jobs = Vec::new();
        if task.phase != Phase::Settled {
            writes.push(line.joined_by(task, 1, stamp));
            jobs.push(Job::Run {
                task: task.key(),
                fresh: is_small.then(|| Box::new(log.clone())),
            });
        }
        if let Some(fingerprint) = &arrival.fingerprint {
            let sent = Sent {
                task: task.id,
                until: now + Duration::from_millis(arrival.config.dedupe_window_ms),
            };
            let expires = Some(sent.until.min(task.kept_until()));
            let item = Item::new(keys::sent(&task.owner, fingerprint), stamp, &sent, expires);
            writes.push(Write::put(item, stale_fingerprint.into()));
        }
        if let Some(registration) = &arrival.webhook {
            let webhook = Webhook::new(registration, &log, 0, now);
            writes.push(Write::put(webhooks::item(task, &webhook, stamp), Expect::Absent));
            jobs.push(Job::Deliver(task.key()));
        }
        self.table.write(writes).await?;
        Ok(Created::New(log, jobs))
    }
}
