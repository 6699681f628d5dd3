//! Calls a task's webhooks: in order, at least once, and in an invocation apart from the run.

use std::time::Duration;

use domain::delivery::{Delivery, Feed};
use domain::limits::{LEASE, WEBHOOKS_PER_TASK};
use domain::output::Chunk;
use domain::webhook::{self, Reach, Webhook};
use domain::{Lease, Log, LogEvent, Seq, TaskKey, Time, ViewOptions, WorkerId};
use futures_util::{StreamExt, stream};
use protocol::v03::V03;
use protocol::{Dialect, Json, Part, StreamEvent};

use super::Worker;
use crate::ServiceError;
use crate::ports::Metric;
use crate::store::StoredWebhook;

/// A longer wait for a retry is left to the sweeper.
const LONGEST_SLEEP: Duration = Duration::from_secs(8);
/// The output that one call carries, when chunks are joined.
const JOINED_BYTES: usize = 256 * 1024;

impl Worker {
    pub(super) async fn deliver(&self, key: &TaskKey, deadline: Time) -> Result<(), ServiceError> {
        let engine = &self.engine;
        let (log, mut webhooks) =
            tokio::try_join!(engine.load(key), engine.store.webhooks.of(key))?;
        webhooks.retain(|stored| stored.webhook.may_be_called(engine.now()));
        let Some(log) = log else { return engine.store.webhooks.delete_all(key).await };
        let owner = &log.head.owner;
        tracing::Span::current().record("peer", owner.peer.as_str());
        // The list is read again here, so that taking an origin off it stops calls that are owed.
        let peer = engine.store.peers.of_owner(owner).await?;
        let settings = peer.map(|peer| peer.settings).unwrap_or_default();
        // Each delivery has its own copy of the log and of its body.
        let at_once = if log.size() > JOINED_BYTES { 1 } else { WEBHOOKS_PER_TASK };
        let (log, settings) = (&log, &settings);
        let deliveries: Vec<_> = webhooks
            .into_iter()
            .map(|stored| async move {
                let reach = webhook::reach(&settings.webhooks, &stored.webhook.config.url);
                let delivery = settings.delivery(stored.webhook.wants_chunks);
                self.deliver_to(log.clone(), stored, reach, delivery, deadline).await
            })
            .collect();
        let outcomes: Vec<_> = stream::iter(deliveries).buffer_unordered(at_once).collect().await;
        // A conflict means that another worker has the webhook, or that it was replaced or deleted.
        outcomes
            .into_iter()
            .filter(|outcome| !matches!(outcome, Err(ServiceError::Conflict)))
            .collect()
    }

    async fn deliver_to(
        &self,
        mut log: Log,
        mut stored: StoredWebhook,
        reach: Option<Reach>,
        delivery: Delivery,
        deadline: Time,
    ) -> Result<(), ServiceError> {
        let (engine, worker) = (&self.engine, WorkerId(self.engine.ports.random.id()));
        let Some(reach) = reach else {
            stored.webhook.give_up();
            self.report_given_up();
            return engine.store.webhooks.save(&log.head, &mut stored).await;
        };
        loop {
            let out_of_time = engine.now() + Duration::from_secs(2) >= deadline;
            let next = next_calls(&log, &stored.webhook, delivery).filter(|_| !out_of_time);
            let Some((seq, bodies)) = next else {
                stored.webhook.release(&log, engine.now());
                engine.store.webhooks.save(&log.head, &mut stored).await?;
                // A wake-up that came while the lease was held was turned away, so look once more.
                let seen = log.seq();
                if stored.webhook.due().is_some() && !out_of_time {
                    engine.refresh(&mut log).await?;
                }
                if log.after(seen).any(|(_, entry)| entry.event.is_urgent()) {
                    continue;
                }
                return Ok(());
            };

            let mut problem = None;
            for body in bodies {
                stored.webhook.lease = Some(Lease { worker, until: engine.now() + LEASE });
                engine.store.webhooks.save(&log.head, &mut stored).await?;
                problem = self
                    .ports
                    .webhooks
                    .post(&stored.webhook.config, stored.webhook.dialect, reach, body)
                    .await
                    .err();
                if problem.is_some() {
                    break;
                }
            }
            let webhook = &mut stored.webhook;
            let Some(problem) = problem else {
                (webhook.delivered, webhook.failures) = (seq, 0);
                continue;
            };
            tracing::warn!(problem, failures = webhook.failures, "a webhook call failed");
            let delay = webhook.failed(engine.now());
            engine.store.webhooks.save(&log.head, &mut stored).await?;
            match delay {
                Some(delay) if delay <= LONGEST_SLEEP && engine.now() + delay < deadline => {
                    tokio::time::sleep(delay).await
                }
                Some(_) => return Ok(()),
                None => {
                    self.report_given_up();
                    return Ok(());
                }
            }
            engine.refresh(&mut log).await?;
        }
    }

    fn report_given_up(&self) {
        tracing::error!("gave up on a webhook");
        self.engine.ports.metrics.report(Metric::WebhookGivenUp);
    }
}

/// The calls for the next entry that tells anything, and the last entry that they cover.
fn next_calls(log: &Log, webhook: &Webhook, delivery: Delivery) -> Option<(Seq, Vec<Json>)> {
    if webhook.dialect == Dialect::V03 {
        // 0.3 sends the whole task, at each change of status.
        let (seq, _) = log
            .after(webhook.delivered)
            .find(|(_, it)| matches!(it.event, LogEvent::Status { .. }))?;
        let then = Log {
            entries: log.entries[..seq as usize].to_vec(),
            head: log.head.clone(),
            write: log.write,
        };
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
