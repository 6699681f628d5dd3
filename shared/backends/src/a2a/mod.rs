//! Another A2A agent, at a configured URL. No card is fetched, and a caller never picks the target.

mod adk;
mod client;
mod pace;
mod pause;
mod relay;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_stream::try_stream;
use domain::config::Forward;
use domain::output::Chunk;
use domain::{Cause, Failure};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use protocol::v03::V03;
use protocol::{Dialect, ErrorKind, Json, Message, Metadata, Method, Part, Role, StreamEvent};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::client::{Client, Refusal, Reply};
use self::pace::Pace;
use self::pause::{Waiting, without_authority};
use self::relay::Relay;
use crate::http::{self, Frames, Http};
use crate::{
    Backend, CALLER_KEY, Caller, Event, Events, Resumption, Turn, events, just, reason, then,
};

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

/// The task and the context that an event is about.
fn ids(event: &StreamEvent) -> (&str, &str) {
    match event {
        StreamEvent::Task(task) => (&task.id, &task.context_id),
        StreamEvent::StatusUpdate(update) => (&update.task_id, &update.context_id),
        StreamEvent::ArtifactUpdate(update) => (&update.task_id, &update.context_id),
        StreamEvent::Message(message) => ("", message.context_id.as_deref().unwrap_or_default()),
    }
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
    ) -> Result<Result<Reply, Refusal>, Event> {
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
            if outcome.as_ref().is_err_and(Refusal::may_blame_context)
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

    /// Reads a reply to its end. Until the agent names a task, its messages are the answer.
    /// `context` is the id that the session's next task would be sent with.
    fn take_reply(
        self: Arc<Self>,
        reply: Reply,
        way: Way,
        mut context: String,
        mut relay: Relay,
    ) -> Events {
        events(try_stream! {
            let Reply { mut first, mut rest } = reply;
            let mut said: Option<Chunk> = None;
            loop {
                let theirs = ids(&first).1;
                if !theirs.is_empty() && theirs != context {
                    theirs.clone_into(&mut context);
                    yield Event::Context(context.clone());
                }
                let StreamEvent::Message(message) = &first else { break };
                let parts = message.parts.iter().filter(|part| !adk::is_private(part)).cloned().collect();
                let piece = Chunk { append: true, ..Chunk::answer(parts) };
                let answer = said.get_or_insert(Chunk::answer(Vec::new()));
                answer.absorb(&piece);
                // If a task follows after all, this was only a note.
                yield Event::Output(Chunk { last: false, inner: true, ..piece });
                let frame = match &mut rest {
                    Some(frames) => frames.next().await?.filter(|frame| frame.data != "[DONE]"),
                    None => None,
                };
                let next = frame.map(|frame| client::read(frame.data).and_then(|it| Ok(it?)));
                let ending = match next {
                    Some(Ok(next)) => {
                        first = next;
                        continue;
                    }
                    None if rest.is_some_and(|frames| frames.was_cut()) => Event::lost(reason::CUT),
                    None => Event::Done,
                    Some(Err(Event::Busy(_, cause))) => Event::failed(reason::ERROR).because(cause),
                    Some(Err(failure)) => failure,
                };
                yield Event::Output(Chunk { last: ending == Event::Done, ..answer.clone() });
                yield ending;
                return;
            }
            let (id, theirs) = ids(&first);
            let is_limited = self.client.is_limited.load(Relaxed);
            let run = Run { id: id.to_owned(), context: theirs.to_owned(), dialect: way.dialect, streams: way.streams, is_limited };
            yield Event::Started(Json::of(&run).as_str().to_owned());
            if let Some(said) = said {
                relay.translate(StreamEvent::Message(Message::new(Role::Agent, String::new(), said.artifact.parts)));
            }
            for await event in self.follow(run, relay, Some(Reply { first, rest })) {
                yield event;
            }
        })
    }

    /// `None` if the agent will not say just now.
    async fn get(&self, run: &Run) -> Result<Option<StreamEvent>, Event> {
        match self.client.ask(Method::Get, run.dialect, &run.with_history(0)).await? {
            Err(refusal) if refusal.is(&[ErrorKind::TaskNotFound]) => {
                Err(Event::failed(reason::FORGOTTEN).because(refusal.cause))
            }
            Err(refusal) if refusal.wants_another_way() => {
                Err(Event::from(refusal).with_run_alive())
            }
            task => Ok(task.ok()),
        }
    }

    /// A completed task with its history, if the agent keeps one.
    async fn record(&self, run: &Run) -> Result<Option<StreamEvent>, Event> {
        let record =
            match self.client.ask(Method::Get, run.dialect, &run.with_history(100_000)).await {
                Err(Event::Lost(failure)) if failure.reason == reason::FORGOTTEN => None,
                record => record?.ok(),
            };
        Ok(record
            .filter(|it| matches!(it, StreamEvent::Task(task) if task.status.state.is_terminal())))
    }

    /// A stream that does not open with the task, as none does in 0.3, would hide what was missed.
    async fn subscribe(&self, run: &Run) -> Option<Reply> {
        if !run.streams || run.dialect == Dialect::V03 {
            return None;
        }
        let params = run.id_only();
        let call = self.client.call(Method::Subscribe, run.dialect, &params);
        let reply = tokio::time::timeout(std::time::Duration::from_secs(15), call).await.ok()?;
        reply.ok()?.ok().filter(|reply| matches!(reply.first, StreamEvent::Task(_)))
    }

    /// Streams while it can, and polls whenever a stream has ended or is refused.
    fn follow(self: Arc<Self>, run: Run, mut relay: Relay, mut reply: Option<Reply>) -> Events {
        events(try_stream! {
            let (mut pace, mut may_subscribe) = (Pace::default(), true);
            let mut must_wait = reply.is_some();
            loop {
                let (mut next, mut rest) = reply.take().map(|it| (it.first, it.rest)).unzip();
                let mut rest = rest.take().flatten();
                while let Some(mut update) = next.take() {
                    if relay.needs_record(&update) {
                        update = self.record(&run).await?.unwrap_or(update);
                    }
                    for event in relay.translate(update) {
                        // Strands refuses every later message of a context whose interrupt is left
                        // unanswered. An answer brings the context back.
                        if matches!(event, Event::Paused(_)) && relay.open.as_ref().is_some_and(|it| !it.interrupts.is_empty()) {
                            yield Event::Context(self.caller.task.to_string());
                        }
                        yield event;
                    }
                    next = match Frames::next_of(&mut rest).await?.map(|frame| client::read(frame.data)) {
                        Some(Ok(Ok(update))) => Some(update),
                        // The server made a task and then turned the message down.
                        Some(Ok(Err(refusal))) if refusal.is(&[ErrorKind::InvalidParams]) => {
                            Err(Event::from(refusal).with_run_alive())?
                        }
                        _ => None,
                    };
                }
                relay.has_gap = true;
                if std::mem::replace(&mut must_wait, true) {
                    tokio::time::sleep(pace.next(self.client.is_limited.load(Relaxed))).await;
                }
                // One refusal may be chance, but each try counts against the agent's rate limit.
                reply = if may_subscribe { self.subscribe(&run).await } else { None };
                may_subscribe = reply.is_some();
                if reply.is_none() {
                    reply = self.get(&run).await?.map(|first| Reply { first, rest: None });
                }
            }
        })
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
            if Waiting::of(&task.status).is_none_or(|now| now.digest != waiting.digest) {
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
        let way = Way { dialect: run.dialect, streams: run.streams };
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
            let way = Way { dialect: run.dialect, streams: run.streams };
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
