//! Another A2A agent, at a configured URL. No card is fetched, and a caller never picks the target.

mod client;
mod relay;

use std::sync::Arc;

use async_stream::try_stream;
use domain::approval::{Decision, Verdict};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use protocol::v03::V03;
use protocol::{Dialect, ErrorKind, Json, Message, Method, Part, Role, StreamEvent};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::client::{Client, Refusal, Reply};
use self::relay::{Relay, Waiting, whole_answer};
use crate::http::{self, Frames, Http, Pace};
use crate::{
    Backend, Caller, Event, Events, Resumption, Turn, events, just, reason, started, then,
};

/// Tried in order until the agent knows the method.
const WAYS: [(Dialect, bool); 4] =
    [(Dialect::V1, true), (Dialect::V1, false), (Dialect::V03, true), (Dialect::V03, false)];

pub(crate) struct Downstream {
    client: Client,
    caller: Caller,
}

/// The downstream task, and the way in which its agent takes calls.
#[derive(Clone, Serialize, Deserialize)]
struct Run {
    id: String,
    context: String,
    dialect: Dialect,
    streams: bool,
}

impl Run {
    fn params(&self) -> Json {
        Json::of(&json!({ "id": self.id, "historyLength": 0 }))
    }

    fn id_only(&self) -> Json {
        Json::of(&json!({ "id": self.id }))
    }

    fn name(&self) -> String {
        Json::of(self).as_str().to_owned()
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
}

impl Downstream {
    pub(crate) fn new(http: Http, caller: Caller) -> Self {
        Self { client: Client { http, hops: caller.hops }, caller }
    }

    /// Only the parts go on: the peer's ids and metadata mean nothing, or too much, downstream.
    fn message(&self, turn: &Turn, parts: Vec<Part>) -> Message {
        let id = domain::prompt::cut(&turn.message.message_id, 128);
        Message::new(Role::User, format!("{id}.{}.{}", self.caller.task, turn.seq), parts)
    }

    async fn send(
        &self,
        message: &Message,
        (dialect, streams): (Dialect, bool),
    ) -> Result<Result<Reply, Refusal>, Event> {
        let params = match dialect {
            Dialect::V1 => SendParams {
                message: Json::of(message),
                configuration: json!({ "returnImmediately": !streams }),
            },
            Dialect::V03 => SendParams {
                message: Json::of(&V03(message)),
                configuration: json!({ "blocking": streams }),
            },
        };
        let method = if streams { Method::SendStreaming } else { Method::Send };
        self.client.call(method, dialect, &Json::of(&params)).await
    }

    /// `None` if the agent will not say just now.
    async fn get(&self, run: &Run) -> Result<Option<StreamEvent>, Event> {
        match self.client.ask(Method::Get, run.dialect, &run.params()).await? {
            Err(refusal) if refusal.is(&[ErrorKind::TaskNotFound]) => {
                Err(Event::failed(reason::FORGOTTEN))
            }
            task => Ok(task.ok()),
        }
    }

    /// A stream that does not open with the task, as none does in 0.3, would hide what was missed.
    async fn subscribe(&self, run: &Run) -> Option<Reply> {
        if !run.streams || run.dialect == Dialect::V03 {
            return None;
        }
        let reply = self.client.call(Method::Subscribe, run.dialect, &run.id_only()).await;
        reply.ok()?.ok().filter(|reply| matches!(reply.first, StreamEvent::Task(_)))
    }

    /// Streams while it can, and polls whenever a stream has ended or is refused.
    fn follow(self: Arc<Self>, run: Run, mut relay: Relay, mut reply: Option<Reply>) -> Events {
        events(try_stream! {
            let mut pace = Pace::default();
            loop {
                if let Some(Reply { first, mut rest }) = reply.take() {
                    let mut next = Some(first);
                    while let Some(update) = next.take() {
                        for event in relay.translate(update) {
                            yield event;
                        }
                        if let Some(frame) = Frames::next_of(&mut rest).await? {
                            next = client::read(frame.data).ok().and_then(Result::ok);
                        }
                    }
                    pace.wait().await;
                }
                reply = self.subscribe(&run).await;
                if reply.is_none() {
                    reply = self.get(&run).await?.map(|first| Reply { first, rest: None });
                }
                if reply.is_none() {
                    pace.wait().await;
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
        if resumption.decision.is_some() && waiting.approval.is_none() {
            let Some(StreamEvent::Task(task)) = self.get(run).await? else {
                return Err(Event::Busy(None));
            };
            if Waiting::of(&task.status).as_ref() != Some(waiting) {
                return Ok(None);
            }
        }
        let parts = match (resumption.decision, waiting.approval.clone()) {
            (Some(decision), Some(approval_id)) => {
                vec![Part::data(&Verdict { approval_id, decision })]
            }
            (Some(Decision::Approve), None) => vec![Part::text("Approved.")],
            (Some(Decision::Deny), None) => vec![Part::text("Denied. Do not proceed.")],
            // The pause may have turned into an approval, which this peer must not be able to grant.
            (None, _) => resumption.turn.parts().into_iter().map(disarmed).collect(),
        };
        let (task_id, context_id) =
            (Some(run.id.clone()), Some(run.context.clone()).filter(|it| !it.is_empty()));
        let message = Message { task_id, context_id, ..self.message(&resumption.turn, parts) };
        match self.send(&message, (run.dialect, run.streams)).await {
            Ok(Ok(reply)) => Ok(Some(reply)),
            Ok(Err(refusal))
                if refusal.is(&[ErrorKind::UnsupportedOperation, ErrorKind::InvalidParams]) =>
            {
                Ok(None)
            }
            // The downstream task is still there, and is owed a cancel.
            Ok(Err(refusal)) => Err(still_alive(refusal.into_event())),
            Err(event) => Err(still_alive(event)),
        }
    }
}

/// A data part that would decide an approval, as text, which never does.
fn disarmed(part: Part) -> Part {
    let verdict = part.as_data().filter(|data| data.parse::<Verdict>().is_some());
    verdict.map(|data| Part::text(data.as_str())).unwrap_or(part)
}

fn still_alive(event: Event) -> Event {
    if let Event::Failed(reason) = event { Event::Lost(reason) } else { event }
}

impl Backend for Downstream {
    fn start(self: Arc<Self>, turn: Turn) -> Events {
        let context_id = Some(self.caller.session.clone());
        let message = Message { context_id, ..self.message(&turn, turn.parts()) };
        then(async move {
            for (dialect, streams) in WAYS {
                let reply = match self.send(&message, (dialect, streams)).await? {
                    Ok(reply) => reply,
                    Err(refusal) if refusal.wants_another_way() => continue,
                    Err(refusal) => return Err(refusal.into_event()),
                };
                let (id, context) = match &reply.first {
                    StreamEvent::Task(task) => (task.id.clone(), task.context_id.clone()),
                    StreamEvent::StatusUpdate(update) => {
                        (update.task_id.clone(), update.context_id.clone())
                    }
                    StreamEvent::ArtifactUpdate(update) => {
                        (update.task_id.clone(), update.context_id.clone())
                    }
                    StreamEvent::Message(message) => {
                        return Ok(stream::iter(whole_answer(message.parts.clone())).boxed());
                    }
                };
                let run = Run { id, context, dialect, streams };
                return Ok(started(&run.name(), self.follow(run, Relay::default(), Some(reply))));
            }
            Err(Event::failed("The agent takes messages in neither A2A 1.0 nor 0.3."))
        })
    }

    fn rejoin(self: Arc<Self>, run: String, pause: Option<String>) -> Events {
        let mut relay = Relay::default();
        relay.open = pause.and_then(|token| serde_json::from_str(&token).ok());
        http::parse(run).map_or_else(just, |run| self.follow(run, relay, None))
    }

    fn resume(self: Arc<Self>, resumption: Resumption) -> Events {
        then(async move {
            let (run, waiting): (Run, Waiting) =
                (http::parse(&resumption.run)?, http::parse(&resumption.token)?);
            let reply = self.answer(&run, &waiting, &resumption).await?;
            if let Some(Reply { first: StreamEvent::Message(message), .. }) = reply {
                return Ok(started(
                    &resumption.run,
                    stream::iter(whole_answer(message.parts)).boxed(),
                ));
            }
            let mut relay = Relay::default();
            relay.answered = reply.is_some().then_some(waiting);
            let first =
                if reply.is_some() { Event::Started(resumption.run) } else { Event::Lapsed };
            Ok(just(first).chain(self.follow(run, relay, reply)).boxed())
        })
    }

    fn stop(self: Arc<Self>, run: String) -> Events {
        then(async move {
            let run: Run = http::parse(run)?;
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

    fn probe(&self) -> BoxFuture<'_, Result<(), String>> {
        let params = Json::of(&json!({ "id": self.caller.task }));
        Box::pin(http::probe(self.client.request(Method::Get, Dialect::V1, &params)))
    }
}
