//! Another A2A agent, at a configured URL. No card is fetched, and a caller never picks the target.

mod adk;
mod client;
mod follow;
mod pause;
mod relay;
mod remarks;
mod schedule;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use domain::config::Forward;
use domain::{Cause, Failure};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use protocol::v03::V03;
use protocol::{Dialect, ErrorKind, Json, Message, Metadata, Method, Part, Role, StreamEvent};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::client::{Client, Reply, RpcRefusal};
use self::pause::{Waiting, without_authority};
use self::relay::Relay;
use crate::http::{self, Http};
use crate::{Backend, CALLER_KEY, Caller, Event, Events, Resumption, Turn, just, reason, then};

/// How an agent takes calls.
#[derive(Clone, Copy)]
struct Way {
    dialect: Dialect,
    streams: bool,
}

/// Tried in order until the agent knows the method.
const WAYS: [Way; 4] = [
    Way { dialect: Dialect::V1, streams: true },
    Way { dialect: Dialect::V1, streams: false },
    Way { dialect: Dialect::V03, streams: true },
    Way { dialect: Dialect::V03, streams: false },
];

pub(crate) struct Downstream {
    client: Client,
    forward: Forward,
    caller: Caller,
}

/// The downstream task, and the way in which its agent takes calls.
#[derive(Clone, Serialize, Deserialize)]
struct Run {
    id: String,
    context: String,
    dialect: Dialect,
    streams: bool,
    #[serde(default)]
    is_limited: bool,
}

impl Run {
    fn way(&self) -> Way {
        Way { dialect: self.dialect, streams: self.streams }
    }

    fn id_only(&self) -> Json {
        Json::of(&json!({ "id": self.id }))
    }

    fn with_history(&self, length: u32) -> Json {
        Json::of(&json!({ "id": self.id, "historyLength": length }))
    }
}

/// The downstream task's id, from the name in [`Event::Started`].
pub fn task_id(run: &str) -> Option<String> {
    serde_json::from_str::<Run>(run).ok().map(|run| run.id)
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
        let client = Client { http, hops: caller.hops, tenant, is_limited: false.into() };
        Self { client, forward, caller }
    }

    fn run_named(&self, name: &str) -> Result<Run, Event> {
        http::parse(name)
            .inspect(|run: &Run| _ = self.client.is_limited.fetch_or(run.is_limited, Relaxed))
    }

    /// The peer's ids mean nothing downstream, and its metadata goes on only if that is configured.
    fn message(&self, turn: &Turn, parts: Vec<Part>) -> Message {
        let id = domain::prompt::cut(&turn.message.message_id, 128);
        let id = format!("{id}.{}.{}", self.caller.task, turn.seq);
        Message {
            metadata: self.forwarded(&turn.message.metadata),
            ..Message::new(Role::User, id, parts)
        }
    }

    fn forwarded(&self, metadata: &Metadata) -> Metadata {
        let allowed =
            metadata.iter().filter(|(key, _)| self.forward.metadata && *key != CALLER_KEY);
        allowed.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    async fn send(
        &self,
        message: &Message,
        turn: &Turn,
        way: Way,
    ) -> Result<Result<Reply, RpcRefusal>, Event> {
        let (message, configuration) = match way.dialect {
            Dialect::V1 => (Json::of(message), json!({ "returnImmediately": !way.streams })),
            // The earliest servers require the list, and take an empty one as any mode.
            Dialect::V03 => (
                Json::of(&V03(message)),
                json!({ "blocking": way.streams, "acceptedOutputModes": [] }),
            ),
        };
        let mut metadata = self.forwarded(&turn.request_metadata);
        metadata
            .extend(self.forward.caller.then(|| (CALLER_KEY.to_owned(), self.caller.identity())));
        let method = if way.streams { Method::SendStreaming } else { Method::Send };
        let params = SendParams { message, configuration, metadata };
        self.client.call(method, way.dialect, &Json::of(&params)).await
    }

    /// Sends a new task's message, in the first way that the agent takes.
    async fn open(&self, mut message: Message, turn: &Turn) -> Result<(Reply, Way), Event> {
        let mut refusals = Vec::new();
        for way in WAYS {
            let mut outcome = self.send(&message, turn, way).await?;
            // Some agents take only context ids of their own, and forget those when they restart.
            if outcome.as_ref().is_err_and(RpcRefusal::may_blame_context)
                && message.context_id.is_some()
            {
                let without = Message { context_id: None, ..message.clone() };
                outcome = self.send(&without, turn, way).await?;
                message = if outcome.is_ok() { without } else { message };
            }
            match outcome {
                Ok(reply) => return Ok((reply, way)),
                Err(refusal) if refusal.wants_another_way() => refusals.push(refusal),
                Err(refusal) => return Err(refusal.into()),
            }
        }
        // That a method is unknown says the least about what is wrong.
        let telling =
            refusals.into_iter().rev().min_by_key(|it| it.is(&[ErrorKind::MethodNotFound]));
        Err(telling.map_or(Event::failed(reason::ERROR), Event::from))
    }

    /// The reply to the answer, or `None` if the agent no longer waits for it.
    async fn answer(
        &self,
        run: &Run,
        waiting: &Waiting,
        resumption: &Resumption,
    ) -> Result<Option<Reply>, Event> {
        // A decision without an id would apply to whatever waits now.
        if resumption.decided.is_some() && waiting.approval.is_none() {
            let Some(StreamEvent::Task(task)) = self.get(run).await? else {
                return Err(Event::Busy(None, Cause::saying("it does not report on the task")));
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
        let way = run.way();
        match self.send(&message, turn, way).await.map_err(Event::with_run_alive)? {
            Ok(reply) => Ok(Some(reply)),
            Err(refusal)
                if refusal.is(&[ErrorKind::UnsupportedOperation, ErrorKind::InvalidParams]) =>
            {
                Ok(None)
            }
            Err(refusal) => Err(Event::from(refusal).with_run_alive()),
        }
    }
}

impl Backend for Downstream {
    fn start(self: Arc<Self>, turn: Turn) -> Events {
        let context = turn.context.clone().unwrap_or_else(|| self.caller.session.clone());
        let parts = turn.parts().into_iter().map(without_authority).collect();
        let message = Message { context_id: Some(context.clone()), ..self.message(&turn, parts) };
        then(async move {
            let (reply, way) = self.open(message, &turn).await?;
            // A stored id expires unless it is stored again.
            let stored = turn.context.map(Event::Context);
            let rest = self.take_reply(reply, way, context, Relay::default());
            Ok(futures_util::stream::iter(stored).chain(rest).boxed())
        })
    }

    fn rejoin(self: Arc<Self>, run: String, pause: Option<String>) -> Events {
        let mut relay = Relay::default();
        relay.open = pause.and_then(|token| serde_json::from_str(&token).ok());
        self.run_named(&run).map_or_else(just, |run| self.follow(run, relay, None))
    }

    fn resume(self: Arc<Self>, resumption: Resumption) -> Events {
        then(async move {
            let (run, waiting): (_, Waiting) =
                (self.run_named(&resumption.run)?, http::parse(&resumption.token)?);
            let mut relay = Relay::default();
            let Some(reply) = self.answer(&run, &waiting, &resumption).await? else {
                return Ok(just(Event::Lapsed).chain(self.follow(run, relay, None)).boxed());
            };
            let restored =
                (!waiting.interrupts.is_empty()).then(|| Event::Context(run.context.clone()));
            relay.answered = Some(waiting);
            let way = run.way();
            let rest = self.take_reply(reply, way, run.context, relay);
            Ok(futures_util::stream::iter(restored).chain(rest).boxed())
        })
    }

    fn stop(self: Arc<Self>, run: String) -> Events {
        then(async move {
            let run = self.run_named(&run)?;
            let reply = match self.client.ask(Method::Cancel, run.dialect, &run.id_only()).await? {
                Ok(first) => first,
                // Either it has ended, or the agent does not cancel.
                Err(_) => match self.get(&run).await? {
                    Some(StreamEvent::Task(task)) if task.status.state.is_terminal() => {
                        StreamEvent::Task(task)
                    }
                    _ => return Err(Event::Unstoppable),
                },
            };
            Ok(self.follow(run, Relay::default(), Some(Reply { first: reply, rest: None })))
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
