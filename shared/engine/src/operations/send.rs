//! SendMessage and SendStreamingMessage: a new task, or the input that one waits for.
//!
//! [`domain::send`] decides what a message does. This module stores that and replies.

use std::sync::Arc;
use std::time::Duration;

use domain::active::PeerLimits;
use domain::config::{Peer, TenantConfig};
use domain::delivery::TOKENS_EXTENSION;
use domain::limits::QUEUED_PER_CONTEXT;
use domain::outline::Need;
use domain::send::{Incoming, Sender};
use domain::usage::Budgets;
use domain::webhook::Registration;
use domain::{Draft, Log, Origin, Pace, TaskId, TaskKey};
use futures_util::FutureExt;
use futures_util::future::{OptionFuture, join, try_join3};
use protocol::{Dialect, Error, SendMessage};

use super::slot::OpenWait;
use super::wait::ClosesAt;
use super::worker_call::WorkerCall;
use super::{Handler, Outcome, PeerRequest, Reply, SendMode, exhausted};
use crate::auth::refusal;
use crate::create::Created;
use crate::ports::Job;
use crate::retry::Retry;
use crate::update::Update;
use crate::{Freshness, ServiceError};

/// A send's task, and the worker that was called for it if the send is to wait.
type Sent = (Log, Option<WorkerCall>);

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
        let mut sent = match message.task_id() {
            None => self.start_task(&message, origin, webhook, mode, &mut slot).await,
            Some(task) => self.continue_task(task, &message, webhook, mode, &mut slot).await,
        };
        sent.iter().for_each(|(log, _)| self.request.trace_task(log.head.id));
        let view = self.view_options(history);
        if let Ok((log, worker)) = &mut sent
            && let Err(error) = self.fill(log, view).await
        {
            OptionFuture::from(worker.take().map(WorkerCall::close)).await;
            sent = Err(error);
        }

        match (sent, slot) {
            (Ok(sent), Some(slot)) => Ok(slot.stream(sent, view, ClosesAt::EndOrQuestion)),
            (Ok((log, None)), None)
                if mode == SendMode::Immediate || log.head.state.ends_a_send() =>
            {
                Ok(Reply::Sent(log.view_for_send(view)).into())
            }
            (Ok(sent), None) => {
                let timeout = Duration::from_millis(self.request.peer.config.reply_timeout_ms);
                let wait =
                    self.request.clone().wait(sent, view, timeout, |task| task.state.ends_a_send());
                Ok(Outcome::Later(
                    wait.map(move |log| Reply::Sent(log.view_for_send(view))).boxed(),
                ))
            }
            (Err(error), Some(slot)) => {
                slot.close().await;
                Err(error)
            }
            (Err(error), None) => Err(error),
        }
    }

    /// Gives a worker the task's job, if it has one. A send that waits is to hear from that worker.
    async fn start_worker(
        &self,
        task: TaskKey,
        job: Option<Job>,
        mode: SendMode,
    ) -> Option<WorkerCall> {
        if mode == SendMode::Immediate {
            self.engine().wake(job?).await;
            return None;
        }
        Some(WorkerCall::start(&self.request.engine, task, job?))
    }

    async fn start_task(
        &self,
        message: &Incoming,
        origin: Origin,
        webhook: Option<Registration>,
        mode: SendMode,
        slot: &mut Option<OpenWait>,
    ) -> Result<Sent, Error> {
        let PeerRequest { engine, peer: caller, scope, .. } = &*self.request;
        let (id, mut retry) = (TaskId::generated(engine.random()), Retry::new(engine));
        let (mut peer, mut config) = (caller.record.clone(), caller.config.clone());
        loop {
            let sender = Sender { peer: &peer, owner: &caller.owner, scope, config: &config };
            let routed =
                message.new_task(id, sender, origin.clone(), webhook.clone(), || engine.random());
            let (new, agent) = match routed {
                // The cached record may route to an agent that an apply has just renamed.
                Err(error) if Incoming::found_no_route(&error) => {
                    self.admitted().await?;
                    let current = self.request.current_peer().await?;
                    if current == *peer && !peer.settings.is_changing {
                        return Err(error);
                    }
                    (peer, config) = self.after_apply(current, &peer, &mut retry).await?;
                    continue;
                }
                routed => routed?,
            };
            let (limits, budgets) = (PeerLimits::of(&peer, &config), Budgets::of(&peer, &config));

            // The rate count, the slot and the reads go at once, unless the peer is known to be
            // over its limit.
            self.start_rate_count()?;
            let found = async { Ok(engine.first_reads(&new, agent, (limits, budgets)).await?) };
            let needs_slot = mode == SendMode::Streamed && slot.is_none();
            let opening = OptionFuture::from(needs_slot.then(|| self.open_stream(id)));
            let (read, opened) =
                join(try_join3(self.admitted(), found, self.request.current_peer()), opening).await;
            // The slot is kept first, so that it is given back if the send is refused.
            let mut no_slot = None;
            match opened.transpose() {
                Ok(Some(opened)) => *slot = Some(opened),
                Ok(None) => {}
                Err(refusal) => no_slot = Some(refusal),
            }
            let ((), found, current) = read?;
            if let Some(refusal) = no_slot {
                // A peer that sends again to reconnect takes the slot of its own earlier stream.
                let first = engine.store.tasks.duplicate(&new).await?.task(engine.now());
                *slot = Some(self.open_stream(first.ok_or(refusal)?).await?);
            }

            if current != *peer || peer.settings.is_changing || !peer.knows(agent) {
                (peer, config) = self.after_apply(current, &peer, &mut retry).await?;
                continue;
            }
            return match engine.create(&new, &config, agent, found).await? {
                Created::New(log) => {
                    tracing::info!(task = %new.id, agent = %new.agent, "accepted a task");
                    let worker = self.start_worker(log.head.key(), engine.first_job(&log), mode);
                    let (worker, ()) = join(worker, engine.announce_new(&log.head)).await;
                    Ok((log, worker))
                }
                Created::Duplicate(mut log) => {
                    engine.raise_pace(&mut log, origin.pace).await;
                    Ok((log, None))
                }
                Created::OverBudget(budget) => Err(budget.refusal(engine.now())),
                Created::ContextFull => Err(exhausted(format!(
                    "The context already has {QUEUED_PER_CONTEXT} unfinished tasks"
                ))),
                Created::PeerFull => Err(exhausted(format!(
                    "The peer has reached its limit of unfinished tasks (maxActiveTasks: {})",
                    limits.max_active_tasks
                ))),
            };
        }
    }

    /// The peer and the configuration to try again with, since an apply has changed one of them.
    async fn after_apply(
        &self,
        current: Peer,
        tried: &Peer,
        retry: &mut Retry<'_>,
    ) -> Result<(Arc<Peer>, Arc<TenantConfig>), Error> {
        if current == *tried && retry.back_off(ServiceError::Conflict).await.is_err() {
            tracing::warn!(
                "an apply has yet to store this peer; if it was cut short, run it again"
            );
            return Err(exhausted("The operator is changing this peer's agents; try again"));
        }
        let config = self.request.config_for(&current).await?;
        Ok((current.into(), config))
    }

    async fn continue_task(
        &mut self,
        task: &str,
        message: &Incoming,
        webhook: Option<Registration>,
        mode: SendMode,
        slot: &mut Option<OpenWait>,
    ) -> Result<Sent, Error> {
        let request = self.request.clone();
        let (mut log, peer) = tokio::try_join!(biased; self.task(task), request.current_peer())?;
        let config = request.config_for(&peer).await?;
        if mode == SendMode::Streamed {
            *slot = Some(self.open_stream(log.head.id).await?);
        }
        let engine = self.engine();
        let sender = Sender {
            peer: &peer,
            owner: &request.peer.owner,
            scope: &request.scope,
            config: &config,
        };
        let pace = self.pace_of(mode);
        let follow_up = match self.was_sent_long_before(message, &log).await? {
            true => None,
            false => message.follow_up(sender, &log, engine.now(), || engine.random())?,
        };
        let Some(follow_up) = follow_up else {
            engine.raise_pace(&mut log, pace).await;
            return Ok((log, None));
        };
        let change = |draft: &mut Draft| follow_up.apply(draft).map(|()| draft.raise_pace(pace));
        let outcome = match webhook {
            Some(webhook) => self.put_webhook(&mut log, webhook, change).await.map(|it| it.1),
            None => Update::new(engine).commit(&mut log, None, change).await.map(|it| it.1),
        };
        match outcome {
            Ok(mut change) => {
                let worker = self.start_worker(log.head.key(), change.run.take(), mode);
                let (worker, ()) = join(worker, engine.announce(change)).await;
                Ok((log, worker))
            }
            // A copy of this very message may have won the race.
            Err(_) if message.is_in(&log, sender.config, engine.now()) => Ok((log, None)),
            Err(error) => Err(error.into()),
        }
    }

    /// Whether this is a resend of a message that is not among the entries that were read.
    async fn was_sent_long_before(&self, message: &Incoming, log: &Log) -> Result<bool, Error> {
        if log.gap(Need::Everything).is_none() {
            return Ok(false);
        }
        let (engine, fingerprint) = (self.engine(), message.follow_up_fingerprint());
        let sent = engine.store.tasks.followed_up(&log.head.key(), &fingerprint).await?;
        let window = Duration::from_millis(self.request.peer.config.dedupe_window_ms);
        Ok(sent.is_some_and(|sent| engine.now() < sent + window))
    }

    /// How often the sender needs unfinished output to be stored.
    fn pace_of(&self, mode: SendMode) -> Pace {
        self.pace(match mode {
            SendMode::Immediate => Pace::Polled,
            SendMode::Blocking => Pace::Unread,
            SendMode::Streamed => Pace::Followed,
        })
    }

    /// What a task remembers of this request.
    fn origin(&self, send: &SendMessage, mode: SendMode) -> Origin {
        let options = &self.request.options;
        Origin {
            pace: self.pace_of(mode),
            has_v03_name_in_v1: self.has_v03_method_name && self.dialect == Dialect::V1,
            accepts_only_json: self.dialect == Dialect::V03
                && send.configuration.accepts_only_json(),
            hops: options.hops,
            traceparent: self.request.traceparent(),
            subject: self.request.peer.subject().map(str::to_owned),
            ..Origin::default()
        }
    }
}

impl PeerRequest {
    /// The peer's record as it is now, so that no message is taken by a grant that has ended.
    async fn current_peer(&self) -> Result<Peer, Error> {
        let peer = self.engine.store.peers.of_owner(&self.peer.owner).await?;
        peer.filter(|peer| peer.settings.inbound).ok_or_else(refusal)
    }

    /// A configuration that is no older than the record, if the caller is still that peer by both.
    async fn config_for(&self, peer: &Peer) -> Result<Arc<TenantConfig>, Error> {
        let freshness = Freshness::AtLeast(peer.settings.revision);
        let config = self.engine.config(&self.scope.tenant, freshness).await?;
        config.filter(|config| self.peer.is_still(peer, config)).ok_or_else(refusal)
    }
}
