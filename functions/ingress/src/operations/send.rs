//! SendMessage and SendStreamingMessage: a new task, or the answer that one waits for.

use std::pin::pin;
use std::time::Duration;

use domain::abilities::Abilities;
use domain::approval::{Decider, Verdict};
use domain::delivery::{Delivery, TOKENS_EXTENSION};
use domain::limits::{HOPS, HOPS_HEADER, ID_BYTES, LOG_BYTES, MESSAGE_PARTS, QUEUED_PER_CONTEXT};
use domain::prompt::{Prompt, SLASH_REFUSAL};
use domain::{AgentId, ContextId, Draft, Event, Log, NewTask, Origin, Received, Refusal, TaskId};
use futures_util::future::{OptionFuture, maybe_done};
use protocol::{
    Dialect, Error, ErrorKind, Json, Message, Metadata, PushConfig, Role, SendMessage, State,
};
use store::{Arrival, Created};

use super::follow::{self, Until};
use super::{Answer, Outcome, no_such_agent, refused};
use crate::call::Exchange;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reply {
    AtOnce,
    Blocking,
    Streamed,
}

impl Exchange {
    pub(super) async fn send(
        &mut self,
        SendMessage { mut message, configuration, metadata, unreadable_parts }: SendMessage,
        reply: Reply,
    ) -> Result<Outcome, Error> {
        if message.parts.is_empty() || message.parts.len() + unreadable_parts.len() > MESSAGE_PARTS
        {
            return Err(Error::invalid(
                "message.parts",
                format_args!("send 1 to {MESSAGE_PARTS} parts"),
            ));
        }
        message.parts.extend(unreadable_parts.into_iter().map(domain::prompt::stand_in));
        if message.message_id.len() > ID_BYTES {
            return Err(Error::invalid(
                "message.messageId",
                format_args!("longer than {ID_BYTES} bytes"),
            ));
        }
        let context = message.context_id.as_deref().map(str::parse::<ContextId>).transpose();
        let context = context.map_err(|rule| Error::invalid("message.contextId", rule))?;
        self.asks_for_tokens |= message.extensions.iter().any(|uri| uri == TOKENS_EXTENSION);
        let origin = Origin {
            streamed: reply == Reply::Streamed && self.delivery() != Delivery::Answer,
            accepts_only_json: self.dialect == Dialect::V03 && configuration.accepts_only_json(),
            ..Origin::default()
        };
        let webhook = configuration
            .task_push_notification_config
            .map(|config| self.checked_webhook(config))
            .transpose()?;
        // A stream that would be refused must be refused before its task is stored.
        let slot = OptionFuture::from((reply == Reply::Streamed).then(|| self.stream_slot()));
        let mut slot = pin!(maybe_done(slot));
        let has_slot = async {
            slot.as_mut().await;
            let refusal =
                slot.as_mut().output_mut().and_then(|slot| slot.as_ref()?.as_ref().err().cloned());
            refusal.map_or(Ok(()), Err)
        };
        let log = match message.task_id.clone() {
            Some(task) => match has_slot.await {
                Ok(()) => self.continue_task(&task, context, message, metadata, webhook).await,
                Err(error) => Err(error),
            },
            None => self.start_task(context, message, metadata, webhook, origin, has_slot).await,
        };
        slot.as_mut().await;
        let slot = slot.take_output().flatten().and_then(Result::ok);
        let shown = self.shown(configuration.history_length);
        match (log, slot) {
            (Err(error), Some(slot)) => {
                slot.close().await;
                Err(error)
            }
            (log, Some(slot)) => Ok(follow::stream(slot, log?, shown, Until::Answered)),
            (Ok(log), None) if reply == Reply::Blocking && !log.task.state.ends_a_send() => {
                let patience = Duration::from_millis(self.call.config.reply_timeout_ms);
                let wait =
                    follow::wait(self.call.clone(), log, patience, |task| task.state.ends_a_send());
                Ok(Outcome::Later(Box::pin(async move { Answer::Sent(wait.await.reply(shown)) })))
            }
            (log, None) => Ok(Answer::Sent(log?.reply(shown)).into()),
        }
    }

    async fn start_task(
        &self,
        context: Option<ContextId>,
        message: Message,
        metadata: Metadata,
        webhook: Option<PushConfig>,
        origin: Origin,
        has_slot: impl Future<Output = Result<(), Error>>,
    ) -> Result<Log, Error> {
        let (call, store) = (&self.call, self.store());
        let opens_context = context.is_none();
        let context = context.unwrap_or_else(|| ContextId::generated(store.random()));
        let routed = call.peer.route(&context, call.scope.agent.as_ref());
        let (agent_id, agent) =
            routed.and_then(|id| call.config.agents.get_key_value(id)).ok_or_else(no_such_agent)?;
        let abilities = agent.backend.abilities();
        let prompt = Prompt::new(&message, abilities.files);
        prompt.check()?;

        let hops =
            call.request.header(HOPS_HEADER).map_or(0, |hops| hops.parse().unwrap_or(u8::MAX));
        let rejection = match prompt.is_slash_command() {
            true => Some(SLASH_REFUSAL.to_owned()),
            false => (hops >= HOPS).then(|| {
                format!("The message has passed {HOPS} gateways, which looks like a loop.")
            }),
        };
        let id = TaskId::generated(store.random());
        let arrival = Arrival {
            fingerprint: self.fingerprint(agent_id, &message),
            webhook: webhook.map(|config| self.registration(config, id)),
            config: &call.config,
            agent,
            new: NewTask {
                id,
                owner: call.peer.owner.clone(),
                context,
                agent: agent_id.clone(),
                origin: Origin {
                    revision: call.config.revision,
                    keeps_history: abilities.needs_history && agent.history_turns > 0,
                    slash_in_v1: self.slash && self.dialect == Dialect::V1,
                    traceparent: call
                        .request
                        .header("traceparent")
                        .filter(|it| is_traceparent(it))
                        .map(str::to_owned),
                    opens_context,
                    hops,
                    ..origin
                },
                received: self.received(message, metadata, &prompt, abilities),
                rejection,
            },
        };
        let permit = async { tokio::try_join!(biased; self.admitted(), has_slot).map(drop) };
        match store.create(&arrival, permit).await? {
            Created::New(log, jobs) => {
                store.wake_all(jobs).await;
                tracing::info!(task = %id, agent = %agent_id, "accepted a task");
                Ok(log)
            }
            Created::Duplicate(log) => {
                store.nudge(&log.task).await;
                Ok(log)
            }
            Created::ContextFull => {
                let message =
                    format!("The context already has {QUEUED_PER_CONTEXT} unfinished tasks");
                Err(ErrorKind::Exhausted.because(message).retry_after(5))
            }
        }
    }

    async fn continue_task(
        &mut self,
        task: &str,
        context: Option<ContextId>,
        message: Message,
        metadata: Metadata,
        webhook: Option<PushConfig>,
    ) -> Result<Log, Error> {
        let mut log = self.task(task).await?;
        if context.is_some_and(|context| context != log.task.context) {
            return Err(Error::invalid("message.contextId", "the task belongs to another context"));
        }
        if self.is_resend(&log, &message) {
            return Ok(log);
        }
        let change = self.change_for(&log, message.clone(), metadata)?;
        let store = self.store();
        let outcome = match webhook {
            Some(config) => {
                let webhook = self.registration(config, log.task.id);
                store.put_webhook(&mut log, &webhook, change).await
            }
            None => store.update(&mut log, change).await,
        };
        // A copy of this very message may have won the race.
        match outcome {
            Err(error) if !self.is_resend(&log, &message) => Err(refused(error)),
            _ => Ok(log),
        }
    }

    /// What a message to a waiting task does to it: decide its approval, or answer its question.
    fn change_for(
        &self,
        log: &Log,
        message: Message,
        metadata: Metadata,
    ) -> Result<impl FnMut(&mut Draft) -> Result<(), Refusal> + use<>, Error> {
        let (task, peer) = (&log.task, &self.call.peer);
        if task.state.is_terminal() {
            let advice = "Not possible: the task has already ended; to go on in its context, leave out taskId";
            return Err(ErrorKind::UnsupportedOperation.because(advice));
        }
        if task.state != State::InputRequired {
            return Err(refused(Refusal::NotWaiting.into()));
        }
        if task.pending_approval().is_some() && !peer.settings.may_approve.contains(&task.agent) {
            return Err(ErrorKind::UnsupportedOperation
                .because("This peer may no longer approve; the operator decides"));
        }
        let verdict = task.pending_approval().map(|_| Verdict::of(&message)).transpose()?;
        let still_open = peer.route(&task.context, Some(&task.agent));
        let agent =
            still_open.and_then(|id| self.call.config.agents.get(id)).ok_or_else(no_such_agent)?;
        let abilities = agent.backend.abilities();
        let prompt = Prompt::new(&message, abilities.files);
        prompt.check()?;
        if verdict.is_none() && prompt.is_slash_command() {
            return Err(Error::invalid("message.parts", SLASH_REFUSAL));
        }
        if log.size() > LOG_BYTES {
            return Err(ErrorKind::TooLarge
                .because("The task has grown too large to continue; start a new one"));
        }
        let (asked, by) = (task.status_seq, Decider::Peer(peer.name.clone()));
        let received = self.received(message, metadata, &prompt, abilities);
        Ok(move |draft: &mut Draft| match &verdict {
            Some(verdict) => draft.decide(verdict, by.clone(), Some(received.message.clone())),
            // An answer to one question must not land on the next.
            None if draft.task.status_seq != asked => Err(Refusal::NotWaiting),
            None => draft.answer(received.clone()),
        })
    }

    fn is_resend(&self, log: &Log, message: &Message) -> bool {
        let window = Duration::from_millis(self.call.config.dedupe_window_ms);
        // The first message had no task id, so it is never the same as one that has.
        log.entries.iter().skip(1).any(|entry| {
            let same = |earlier: &Message| {
                earlier.message_id == message.message_id && earlier.parts == message.parts
            };
            matches!(&entry.event, Event::Message(earlier) if same(earlier))
                && self.store().now() < entry.at + window
        })
    }

    fn fingerprint(&self, agent: &AgentId, message: &Message) -> Option<String> {
        let wanted = self.call.config.dedupe_window_ms > 0 && !message.message_id.is_empty();
        let same = (agent, &message.message_id, &message.context_id, &message.parts);
        wanted.then(|| domain::digest(Json::of(&same).as_str())[..32].to_owned())
    }

    /// The head has the ids, and whatever a peer sends is the user's side of the conversation.
    fn received(
        &self,
        mut message: Message,
        metadata: Metadata,
        prompt: &Prompt,
        abilities: Abilities,
    ) -> Received {
        if message.message_id.is_empty() {
            message.message_id = TaskId::generated(self.store().random()).to_string();
        }
        Received {
            message: Message { task_id: None, context_id: None, role: Role::User, ..message },
            request_metadata: if abilities.takes_metadata { metadata } else { Metadata::new() },
            notes: prompt.notes(),
        }
    }
}

/// W3C Trace Context: version, trace id, parent id and flags, in lower-case hex.
fn is_traceparent(value: &str) -> bool {
    value.split('-').map(str::len).eq([2, 32, 16, 2])
        && value.bytes().all(|byte| b"0123456789abcdef-".contains(&byte))
}
