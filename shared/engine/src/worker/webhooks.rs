//! Calls a task's webhooks: in order, at least once, and in an invocation apart from the run.

use std::time::Duration;

use domain::delivery::{Delivery, Feed};
use domain::limits::LEASE;
use domain::outline::Need;
use domain::output::Chunk;
use domain::webhook::{self, Reach, Webhook};
use domain::{Head, Lease, Log, LogEvent, Seq, TaskKey, Time, ViewOptions, WorkerId};
use futures_util::future::join_all;
use protocol::v03::V03;
use protocol::{Dialect, Json, Part, StreamEvent};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

use super::Worker;
use crate::ServiceError;
use crate::ports::Metric;
use crate::store::StoredWebhook;

/// A longer wait for a retry is left to the sweeper.
pub(super) const LONGEST_SLEEP: Duration = Duration::from_secs(8);
/// The output that one call carries, when chunks are joined.
const JOINED_BYTES: usize = 256 * 1024;
/// For the bodies of the calls that are under way, in KiB.
const BODIES_KIB: usize = 24 * 1024;

/// What the deliveries to one task's webhooks share. Each goes at its own webhook's pace.
struct Deliveries<'a> {
    worker: &'a Worker,
    log: Mutex<Log>,
    memory: Semaphore,
    deadline: Time,
}

impl Worker {
    pub(super) async fn deliver(&self, key: &TaskKey, deadline: Time) -> Result<(), ServiceError> {
        let engine = &self.engine;
        // The task is read second, so that it is no older than the reminder.
        let (mut webhooks, reminder) = engine.store.webhooks.with_reminder(key).await?;
        let log = engine.open(key).await?;
        webhooks.retain(|stored| stored.webhook.may_be_called(engine.now()));
        let Some(log) = log else { return engine.store.webhooks.delete_all(key).await };
        let task = &log.head.clone();
        tracing::Span::current().record("peer", task.owner.peer.as_str());
        // The list is read again here, so that taking an origin off it stops calls that are owed.
        let peer = engine.store.peers.of_owner(&task.owner).await?;
        let settings = &peer.map(|peer| peer.settings).unwrap_or_default();
        let deliveries = &Deliveries {
            worker: self,
            log: log.into(),
            memory: Semaphore::new(BODIES_KIB),
            deadline,
        };
        let each = webhooks.into_iter().map(|mut stored| async move {
            let Some(reach) = webhook::reach(&settings.webhooks, &stored.webhook.config.url) else {
                stored.webhook.give_up();
                self.report_given_up();
                return engine.store.webhooks.save(task, &mut stored).await;
            };
            let delivery = settings.delivery(stored.webhook.wants_chunks);
            deliveries.deliver_to(task, stored, reach, delivery).await
        });
        let mut outcomes = join_all(each.collect::<Vec<_>>()).await;
        if let Some(written) = reminder {
            outcomes.push(engine.store.webhooks.end_reminder(task, written).await);
        }
        // A conflict means that another worker has the webhook, or that it was replaced or deleted.
        outcomes
            .into_iter()
            .filter(|outcome| !matches!(outcome, Err(ServiceError::Conflict)))
            .collect()
    }

    fn report_given_up(&self) {
        tracing::error!("gave up on a webhook");
        self.engine.ports.metrics.report(Metric::WebhookGivenUp);
    }
}

impl Deliveries<'_> {
    async fn deliver_to(
        &self,
        task: &Head,
        mut stored: StoredWebhook,
        reach: Reach,
        delivery: Delivery,
    ) -> Result<(), ServiceError> {
        let engine = &self.worker.engine;
        let worker = WorkerId(engine.ports.random.id());
        loop {
            let out_of_time =
                engine.now() + Duration::from_secs(2) >= self.deadline || engine.is_stopping();
            let (mut memory, mut log) = (self.reserve_memory().await, self.log.lock().await);
            engine.fill(&mut log, Need::Events(stored.webhook.delivered, delivery)).await?;
            if stored.webhook.dialect == Dialect::V03
                && log.has_status_after(stored.webhook.delivered)
            {
                engine.fill(&mut log, Need::View(ViewOptions::all(delivery, Dialect::V03))).await?;
            }
            let next = next_calls(&log, &stored.webhook, delivery).filter(|_| !out_of_time);
            let Some((seq, bodies)) = next else {
                let seen = log.seq();
                stored.webhook.release(&log, engine.now());
                drop((log, memory));
                engine.store.webhooks.save(task, &mut stored).await?;
                // A wake-up that came while the lease was held was turned away, so look once more.
                if stored.webhook.due().is_some()
                    && !out_of_time
                    && self.has_news_after(seen).await?
                {
                    continue;
                }
                return Ok(());
            };
            let used = bodies.iter().map(|body| body.as_str().len()).sum::<usize>() / 1024;
            drop((log, memory.split(memory.num_permits().saturating_sub(used))));

            let mut problem = None;
            for body in bodies {
                stored.webhook.lease = Some(Lease { worker, until: engine.now() + LEASE });
                engine.store.webhooks.save(task, &mut stored).await?;
                let Webhook { config, dialect, .. } = &stored.webhook;
                problem =
                    self.worker.ports.webhooks.post(config, *dialect, reach, body).await.err();
                if problem.is_some() {
                    break;
                }
            }
            drop(memory);
            let webhook = &mut stored.webhook;
            let Some(problem) = problem else {
                (webhook.delivered, webhook.failures) = (seq, 0);
                continue;
            };
            tracing::warn!(problem, failures = webhook.failures, "a webhook call failed");
            let delay = webhook.failed(engine.now());
            engine.store.webhooks.save(task, &mut stored).await?;
            match delay {
                Some(delay) if delay <= LONGEST_SLEEP && engine.now() + delay < self.deadline => {
                    tokio::time::sleep(delay).await
                }
                Some(_) => return Ok(()),
                None => {
                    self.worker.report_given_up();
                    return Ok(());
                }
            }
            engine.refresh(&mut *self.log.lock().await).await?;
        }
    }

    /// Enough for any body. What turns out to be too much is given back.
    async fn reserve_memory(&self) -> SemaphorePermit<'_> {
        let kib = (self.log.lock().await.size() / 1024).min(BODIES_KIB);
        self.memory.acquire_many(kib as u32).await.expect("it is never closed")
    }

    async fn has_news_after(&self, seen: Seq) -> Result<bool, ServiceError> {
        let mut log = self.log.lock().await;
        self.worker.engine.refresh(&mut log).await?;
        Ok(log.after(seen).any(|(_, entry)| entry.event.is_urgent()))
    }
}

/// The calls for the next entry that tells anything, and the last entry that they cover.
fn next_calls(log: &Log, webhook: &Webhook, delivery: Delivery) -> Option<(Seq, Vec<Json>)> {
    if webhook.dialect == Dialect::V03 {
        // 0.3 sends the whole task, at each change of status.
        let (seq, _) = log
            .after(webhook.delivered)
            .find(|(_, it)| matches!(it.event, LogEvent::Status { .. }))?;
        let then = Log::new(log.head.clone(), log.write, log.entries[..seq as usize].to_vec());
        return Some((
            seq,
            vec![Json::of(&V03(&then.view_for_send(ViewOptions::all(delivery, Dialect::V03))))],
        ));
    }
    let mut feed = Feed::after(log, webhook.delivered, delivery);
    let (mut seq, mut events) = feed.next_entry(log)?;
    if let [StreamEvent::ArtifactUpdate(update)] = &mut events[..] {
        let mut joined = Chunk::from(update.clone());
        while joined.artifact.parts.iter().map(Part::size).sum::<usize>() < JOINED_BYTES
            && let Some((next_seq, next)) = feed.next_entry(log)
            && let [StreamEvent::ArtifactUpdate(next)] = &next[..]
            && joined.absorb(&next.clone().into())
        {
            seq = next_seq;
        }
        (update.artifact, update.last_chunk) = (joined.artifact, joined.last);
    }
    Some((seq, events.iter().map(Json::of).collect()))
}
