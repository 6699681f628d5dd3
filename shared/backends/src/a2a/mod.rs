//! Another A2A agent, at a configured URL. No card is fetched, and a caller never picks the target.

mod adk;
mod client;
mod follow;
mod messages;
mod pause;
mod schedule;
mod translator;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use domain::config::Forward;
use domain::send::SKILL_KEY;
use domain::{Cause, Failure};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use protocol::v03::V03;
use protocol::{Dialect, ErrorKind, Json, Message, Metadata, Method, Part, Role, StreamEvent};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::client::{Client, RpcRefusal, RpcReply};
use self::pause::{DownstreamPause, without_authority};
use self::translator::Translator;
use crate::http::{self, Http};
use crate::{
    Backend, CALLER_KEY, Caller, Resumption, RunEvent, RunEvents, Turn, just, reason, then,
};

/// How an agent takes calls.
#[derive(Clone, Copy)]
struct CallStyle {
    dialect: Dialect,
    streams: bool,
}

/// Tried in order until the agent knows the method.
const CALL_STYLES: [CallStyle; 4] = [
    CallStyle { dialect: Dialect::V1, streams: true },
    CallStyle { dialect: Dialect::V1, streams: false },
    CallStyle { dialect: Dialect::V03, streams: true },
    CallStyle { dialect: Dialect::V03, streams: false },
];

pub(crate) struct Downstream {
    client: Client,
    forward: Forward,
    caller: Caller,
}

/// The downstream task, and the way in which its agent takes calls.
#[derive(Clone, Serialize, Deserialize)]
struct DownstreamTask {
    id: String,
    context: String,
    dialect: Dialect,
    streams: bool,
    #[serde(default)]
    is_limited: bool,
}

impl DownstreamTask {
    fn style(&self) -> CallStyle {
        CallStyle { dialect: self.dialect, streams: self.streams }
    }

    fn id_only(&self) -> Json {
        Json::of(&json!({ "id": self.id }))
    }

    fn with_history(&self, length: u32) -> Json {
        Json::of(&json!({ "id": self.id, "historyLength": length }))
    }
}

/// The downstream task's id, from the name in [`RunEvent::Started`].
pub fn task_id(run: &str) -> Option<String> {
    serde_json::from_str::<DownstreamTask>(run).ok().map(|run| run.id)
}

#[derive(Serialize)]
struct SendParams {
    message: Json,
    configuration: serde_json::Value,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

impl Downstream {
    pub(crate) fn new(
        http: Http,
        tenant: Option<String>,
        forward: Forward,
        caller: Caller,
    ) -> Self {
        let Caller { hops, gives_up_after, .. } = caller;
        let client = Client { http, hops, gives_up_after, tenant, is_limited: false.into() };
        Self { client, forward, caller }
    }

    fn run_named(&self, name: &str) -> Result<DownstreamTask, RunEvent> {
        http::parse(name).inspect(|run: &DownstreamTask| {
            _ = self.client.is_limited.fetch_or(run.is_limited, Relaxed)
        })
    }

    /// The peer's ids mean nothing downstream, and its metadata goes on only if that is configured.
    fn message(&self, turn: &Turn, parts: Vec<Part>) -> Message {
        let id = domain::text::cut(&turn.message.message_id, 128);
        let id = format!("{id}.{}.{}", self.caller.task, turn.seq);
        Message {
            metadata: self.forwarded(&turn.message.metadata),
            ..Message::new(Role::User, id, parts)
        }
    }

    fn forwarded(&self, metadata: &Metadata) -> Metadata {
        // As a skill, the agent's id means something only to this gateway.
        let is_own = |(key, value): &(&String, &Json)| {
            *key == CALLER_KEY
                || (*key == SKILL_KEY && value.parse() == Some(self.caller.agent.clone()))
        };
        let allowed = metadata.iter().filter(|entry| self.forward.metadata && !is_own(entry));
        allowed.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    async fn send(
        &self,
        message: &Message,
        turn: &Turn,
        style: CallStyle,
    ) -> Result<Result<RpcReply, RpcRefusal>, RunEvent> {
        let (message, configuration) = match style.dialect {
            Dialect::V1 => (Json::of(message), json!({ "returnImmediately": !style.streams })),
            // The earliest servers require the list, and take an empty one as any mode.
            Dialect::V03 => (
                Json::of(&V03(message)),
                json!({ "blocking": style.streams, "acceptedOutputModes": [] }),
            ),
        };
        let mut metadata = self.forwarded(&turn.request_metadata);
        metadata
            .extend(self.forward.caller.then(|| (CALLER_KEY.to_owned(), self.caller.identity())));
        let method = if style.streams { Method::SendStreaming } else { Method::Send };
        let params = SendParams { message, configuration, metadata };
        self.client.call(method, style.dialect, &Json::of(&params)).await
    }

    /// Sends a new task's message, in the first way that the agent takes.
    async fn open(
        &self,
        mut message: Message,
        turn: &Turn,
    ) -> Result<(RpcReply, CallStyle), RunEvent> {
        let mut refusals = Vec::new();
        for style in CALL_STYLES {
            let mut outcome = self.send(&message, turn, style).await?;
            // Some agents take only context ids of their own, and forget those when they restart.
            if outcome.as_ref().is_err_and(RpcRefusal::may_blame_context)
                && message.context_id.is_some()
            {
                let without = Message { context_id: None, ..message.clone() };
                outcome = self.send(&without, turn, style).await?;
                message = if outcome.is_ok() { without } else { message };
            }
            match outcome {
                Ok(reply) => return Ok((reply, style)),
                Err(refusal) if refusal.wants_another_style() => refusals.push(refusal),
                Err(refusal) => return Err(refusal.into()),
            }
        }
        // That a method is unknown says the least about what is wrong.
        let telling =
            refusals.into_iter().rev().min_by_key(|it| it.is(&[ErrorKind::MethodNotFound]));
        Err(telling.map_or(RunEvent::failed(reason::ERROR), RunEvent::from))
    }

    /// Answers the question of a task that is known only by its id.
    async fn answer_by_id(self: Arc<Self>, id: String, turn: Turn) -> Result<RunEvents, RunEvent> {
        let mut run = DownstreamTask {
            id,
            context: String::new(),
            dialect: Dialect::V1,
            streams: false,
            is_limited: false,
        };
        let mut read = self.client.call(Method::Get, run.dialect, &run.id_only()).await?;
        if read.as_ref().is_err_and(RpcRefusal::wants_another_style) {
            run.dialect = Dialect::V03;
            read = self.client.call(Method::Get, run.dialect, &run.id_only()).await?;
        }
        let not_waiting = || RunEvent::failed("The task does not wait for an answer.");
        let StreamEvent::Task(task) = read?.first else { return Err(not_waiting()) };
        let waiting = DownstreamPause::of(&task.status).ok_or_else(not_waiting)?;
        if waiting.approval.is_some() {
            return Err(RunEvent::failed("The task waits for a decision, which a text is not."));
        }
        run.context.clone_from(&task.context_id);
        let (run, handle) = (Json::of(&run).into(), Json::of(&waiting).into());
        let rest = self.resume(Resumption { run, handle, decided: None, turn });
        Ok(just(RunEvent::Context(task.context_id)).chain(rest).boxed())
    }

    /// The reply to the answer, or `None` if the agent no longer waits for it.
    async fn answer(
        &self,
        run: &DownstreamTask,
        waiting: &DownstreamPause,
        resumption: &Resumption,
    ) -> Result<Option<RpcReply>, RunEvent> {
        // A decision without an id would apply to whatever waits now.
        if resumption.decided.is_some() && waiting.approval.is_none() {
            let Some(StreamEvent::Task(task)) = self.get(run).await? else {
                return Err(RunEvent::Busy(None, Cause::saying("it does not report on the task")));
            };
            if !waiting.is_shown_by(&task.status) {
                return Ok(None);
            }
        }
        let turn = &resumption.turn;
        let parts =
            resumption.resolution().map_or_else(|| waiting.answer(turn), |it| waiting.decision(it));
        let (task_id, context_id) =
            (Some(run.id.clone()), Some(run.context.clone()).filter(|it| !it.is_empty()));
        let message = Message { task_id, context_id, ..self.message(turn, parts) };
        // After a failure the downstream task is still there, and is owed a cancel.
        let style = run.style();
        match self.send(&message, turn, style).await.map_err(RunEvent::with_run_alive)? {
            Ok(reply) => Ok(Some(reply)),
            Err(refusal)
                if refusal.is(&[ErrorKind::UnsupportedOperation, ErrorKind::InvalidParams]) =>
            {
                Ok(None)
            }
            Err(refusal) => Err(RunEvent::from(refusal).with_run_alive()),
        }
    }
}

impl Backend for Downstream {
    fn start(self: Arc<Self>, turn: Turn) -> RunEvents {
        // Only the operator's `send` names a task. A peer's message is stored without its ids.
        if let Some(id) = turn.message.task_id.clone() {
            return then(self.answer_by_id(id, turn));
        }
        let context = turn.context.clone().unwrap_or_else(|| self.caller.session.clone());
        let parts = turn.parts().into_iter().map(without_authority).collect();
        let message = Message { context_id: Some(context.clone()), ..self.message(&turn, parts) };
        then(async move {
            let (reply, style) = self.open(message, &turn).await?;
            // A stored id expires unless it is stored again.
            let stored = turn.context.map(RunEvent::Context);
            let rest = self.take_reply(reply, style, context, Translator::default());
            Ok(futures_util::stream::iter(stored).chain(rest).boxed())
        })
    }

    fn rejoin(self: Arc<Self>, run: String, pause: Option<String>) -> RunEvents {
        let mut translator = Translator::default();
        translator.open = pause.and_then(|handle| serde_json::from_str(&handle).ok());
        self.run_named(&run).map_or_else(just, |run| self.follow(run, translator, None))
    }

    fn resume(self: Arc<Self>, resumption: Resumption) -> RunEvents {
        then(async move {
            let (run, waiting): (_, DownstreamPause) =
                (self.run_named(&resumption.run)?, http::parse(&resumption.handle)?);
            let mut translator = Translator::default();
            let Some(reply) = self.answer(&run, &waiting, &resumption).await? else {
                return Ok(just(RunEvent::Lapsed)
                    .chain(self.follow(run, translator, None))
                    .boxed());
            };
            let restored =
                (!waiting.interrupts.is_empty()).then(|| RunEvent::Context(run.context.clone()));
            translator.answered = Some(waiting);
            let style = run.style();
            let rest = self.take_reply(reply, style, run.context, translator);
            Ok(futures_util::stream::iter(restored).chain(rest).boxed())
        })
    }

    fn stop(self: Arc<Self>, run: Option<String>) -> RunEvents {
        then(async move {
            let run = self.run_named(&run.unwrap_or_default())?;
            let reply =
                match self.client.call_retrying(Method::Cancel, run.dialect, &run.id_only()).await?
                {
                    Ok(first) => first,
                    // Either it has ended, or the agent does not cancel.
                    Err(_) => match self.get(&run).await? {
                        Some(StreamEvent::Task(task)) if task.status.state.is_terminal() => {
                            StreamEvent::Task(task)
                        }
                        _ => return Err(RunEvent::Unstoppable),
                    },
                };
            Ok(self.follow(run, Translator::default(), Some(RpcReply { first: reply, rest: None })))
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>> {
        let params = Json::of(&json!({ "id": self.caller.task }));
        Box::pin(async move {
            let reply =
                match http::probe(self.client.request(Method::Get, Dialect::V1, &params)).await {
                    // Some agents give the JSON-RPC error for an unknown task an HTTP status.
                    Err(Failure { cause: Some(cause), .. })
                        if matches!(cause.status, Some(400 | 404))
                            && !self.client.http.is_agentcore()
                            && cause.code.as_ref().is_some_and(|it| it.starts_with("-32")) =>
                    {
                        return Ok(());
                    }
                    reply => reply?,
                };
            client::read(reply)
                .map(drop)
                .map_err(|_| "it does not answer in JSON-RPC; check the URL".into())
        })
    }
}
