//! SendMessage and SendStreamingMessage: a new task, or the input that one waits for.
//!
//! [`domain::send`] decides what a message does. This module stores that and replies.

use std::time::Duration;

use domain::delivery::{Delivery, TOKENS_EXTENSION};
use domain::limits::QUEUED_PER_CONTEXT;
use domain::send::{Incoming, Sender};
use domain::webhook::Registration;
use domain::{Draft, Log, Origin};
use futures_util::future::{join, try_join};
use protocol::{Dialect, Error, ErrorKind, SendMessage};

use super::wait::{ClosesAt, OpenWait};
use super::{Handler, Outcome, PeerRequest, Reply, SendMode};
use crate::tasks::Created;

impl Handler {
    pub(super) async fn send(
        &mut self,
        mut send: SendMessage,
        mode: SendMode,
    ) -> Result<Outcome, Error> {
        self.wants_chunks |= send.message.extensions.iter().any(|uri| uri == TOKENS_EXTENSION);
        let (origin, history) = (self.origin(&send, mode), send.configuration.history_length);
        let webhook = send.configuration.task_push_notification_config.take();
        let message = Incoming::check(send)?;
        let webhook = webhook.map(|config| self.registration(config)).transpose()?;

        // A stream takes its slot before anything is stored, so that a refusal stores nothing.
        let mut slot = None;
        let stored = match message.task_id() {
            None => self.start_task(message, origin, webhook, mode, &mut slot).await,
            Some(task) => self.continue_task(task, &message, webhook, mode, &mut slot).await,
        };

        let view = self.view_options(history);
        match (stored, slot) {
            (Ok(log), Some(slot)) => Ok(slot.stream(log, view, ClosesAt::EndOrQuestion)),
            (Ok(log), None) if mode == SendMode::Blocking && !log.head.state.ends_a_send() => {
                let timeout = Duration::from_millis(self.request.peer.config.reply_timeout_ms);
                let wait = self.request.clone().wait(log, timeout, |task| task.state.ends_a_send());
                Ok(Outcome::Later(Box::pin(
                    async move { Reply::Sent(wait.await.view_for_send(view)) },
                )))
            }
            (Ok(log), None) => Ok(Reply::Sent(log.view_for_send(view)).into()),
            (Err(error), Some(slot)) => {
                slot.close().await;
                Err(error)
            }
            (Err(error), None) => Err(error),
        }
    }

    async fn start_task(
        &self,
        message: Incoming,
        origin: Origin,
        webhook: Option<Registration>,
        mode: SendMode,
        slot: &mut Option<OpenWait>,
    ) -> Result<Log, Error> {
        let (engine, sender) = (self.engine(), self.request.sender());
        let (new, agent) = message.new_task(sender, origin, webhook, || engine.random())?;

        // The rate count, the slot and the reads go at once, unless the peer is known to be over
        // its limit.
        self.start_rate_count()?;
        let reads = async { Ok(engine.store.tasks.read_queue_and_duplicate(&new).await?) };
        let (found, opened) = join(try_join(self.admitted(), reads), self.slot_for(mode)).await;
        // The slot is kept first, so that it is given back if the send is refused.
        *slot = opened?;
        let ((), found) = found?;

        // This also wakes the worker.
        match engine.create(&new, (sender.config, agent), found).await? {
            Created::New(log) => {
                tracing::info!(task = %new.id, agent = %new.agent, "accepted a task");
                Ok(log)
            }
            Created::Duplicate(log) => Ok(log),
            Created::ContextFull => {
                let why = format!("The context already has {QUEUED_PER_CONTEXT} unfinished tasks");
                Err(ErrorKind::Exhausted.because(why).retry_after_secs(5))
            }
        }
    }

    async fn continue_task(
        &mut self,
        task: &str,
        message: &Incoming,
        webhook: Option<Registration>,
        mode: SendMode,
        slot: &mut Option<OpenWait>,
    ) -> Result<Log, Error> {
        *slot = self.slot_for(mode).await?;
        let mut log = self.task(task).await?;
        let (engine, sender) = (self.engine(), self.request.sender());
        let Some(follow_up) = message.follow_up(sender, &log, engine.now(), || engine.random())?
        else {
            return Ok(log);
        };
        let change = |draft: &mut Draft| follow_up.apply(draft);
        let outcome = match webhook {
            Some(webhook) => self.put_webhook(&mut log, webhook, change).await.map(drop),
            None => engine.update(&mut log, change).await,
        };
        // A copy of this very message may have won the race.
        match outcome {
            Err(error) if !message.is_in(&log, sender.config, engine.now()) => Err(error.into()),
            _ => Ok(log),
        }
    }

    async fn slot_for(&self, mode: SendMode) -> Result<Option<OpenWait>, Error> {
        if mode == SendMode::Streamed { self.open_stream().await.map(Some) } else { Ok(None) }
    }

    /// What a task remembers of this request.
    fn origin(&self, send: &SendMessage, mode: SendMode) -> Origin {
        let options = &self.request.options;
        Origin {
            streamed: mode == SendMode::Streamed && self.delivery() != Delivery::Answer,
            has_v03_name_in_v1: self.has_v03_method_name && self.dialect == Dialect::V1,
            accepts_only_json: self.dialect == Dialect::V03
                && send.configuration.accepts_only_json(),
            hops: options.hops,
            traceparent: options.traceparent.clone(),
            ..Origin::default()
        }
    }
}

impl PeerRequest {
    fn sender(&self) -> Sender<'_> {
        Sender { peer: &self.peer.record, scope: &self.scope, config: &self.peer.config }
    }
}
