//! The eleven operations of A2A, whatever binding or dialect they came in.
//!
//! A host calls [`Engine::authenticate`] and makes a [`PeerRequest`]. Its binding then gives each
//! [`Operation`] that it decodes to a [`Handler`]. Nothing here reads a header or writes a byte.

mod list;
mod rate_limit;
mod reader;
mod send;
mod slot;
mod span;
mod task;
mod wait;
mod webhooks;
mod worker_call;

use std::sync::Arc;

use domain::delivery::Delivery;
use domain::outline::Need;
use domain::send::no_such_agent;
use domain::trace::SpanContext;
use domain::{Log, Pace, Scope, Seq, Time, ViewOptions, card};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use protocol::{
    Dialect, Error, ErrorKind, ListTasks, PushConfig, PushConfigRef, SendMessage, StreamEvent,
    Task, TaskList, TaskQuery,
};

use self::rate_limit::Permit;
use self::span::CallSpan;
use crate::{AuthenticatedPeer, Engine};

/// What a peer asks for. A2A calls a webhook a push notification config.
pub enum Operation {
    Send(Box<SendMessage>, SendMode),
    Get(TaskQuery),
    List(ListTasks),
    Cancel(TaskQuery),
    Subscribe(TaskQuery),
    CreateWebhook(PushConfig),
    GetWebhook(PushConfigRef),
    ListWebhooks(PushConfigRef),
    DeleteWebhook(PushConfigRef),
    /// The card names the gateway at `base_url`, unless the config advertises another URL.
    ExtendedCard {
        base_url: String,
    },
}

/// When a send replies.
#[derive(Clone, Copy, PartialEq)]
pub enum SendMode {
    /// As soon as the task is stored.
    Immediate,
    /// When the task has ended or waits for the peer.
    Blocking,
    /// With each event until then.
    Streamed,
}

/// The result of an operation that does not stream.
pub enum Reply {
    Sent(Task),
    Task(Task),
    Tasks(TaskList),
    Webhook(PushConfig),
    Webhooks(Vec<PushConfig>),
    Deleted,
    Card(serde_json::Value),
}

/// How a result comes. Refusals come before it, so a reply that waits can no longer fail.
pub enum Outcome {
    Now(Box<Reply>),
    Later(BoxFuture<'static, Reply>),
    /// An error is the last item.
    Stream(BoxStream<'static, Result<Update, Error>>),
}

/// One event of a stream.
pub struct Update {
    /// The id from which a peer can resume.
    pub seq: Seq,
    pub event: StreamEvent,
    /// The stream closes after this.
    pub last: bool,
}

/// What a request says about itself beside its operations. Over HTTP, these are headers.
pub struct RequestOptions {
    /// It names the version of A2A that it speaks.
    pub names_version: bool,
    /// It activates [`domain::delivery::TOKENS_EXTENSION`].
    pub wants_chunks: bool,
    /// The last event of a stream that the peer has seen. A malformed id fails only a stream.
    pub resumes_after: Result<Option<Seq>, Error>,
    /// The gateways that it has passed.
    pub hops: u8,
    pub traceparent: Option<SpanContext>,
    /// When the host began to check its token.
    pub arrived: Time,
    /// When the host cuts it off.
    pub deadline: Time,
}

impl RequestOptions {
    /// For a request that says nothing about itself.
    pub fn until(deadline: Time) -> Self {
        Self {
            names_version: false,
            wants_chunks: false,
            resumes_after: Ok(None),
            hops: 0,
            traceparent: None,
            arrived: Time::NEVER,
            deadline,
        }
    }
}

/// For a peer that is at one of its bounds.
fn exhausted(why: impl Into<String>) -> Error {
    ErrorKind::Exhausted.because(why.into()).retry_after_secs(5)
}

/// One authenticated request. It has one operation, or several if it is a batch.
pub struct PeerRequest {
    engine: Arc<Engine>,
    peer: AuthenticatedPeer,
    scope: Scope,
    options: RequestOptions,
    received: Time,
    /// For the logs.
    span: tracing::Span,
    call_span: Option<Box<CallSpan>>,
}

/// Carries out one operation of a request. [`PeerRequest::handler`] makes one.
pub struct Handler {
    /// The reply's dialect. Loading a task that was sent in 1.0 by a method name of 0.3 may switch
    /// it to 1.0.
    pub dialect: Dialect,
    /// The method had a name of 0.3, such as `tasks/get`, which OpenClaw also uses in 1.0.
    pub has_v03_method_name: bool,
    request: Arc<PeerRequest>,
    /// By the request, or by the message that it sends.
    wants_chunks: bool,
    permit: Permit,
}

impl PeerRequest {
    /// `agent` is the one that the request is addressed to, if any.
    pub fn new(
        engine: Arc<Engine>,
        peer: AuthenticatedPeer,
        agent: Option<domain::AgentId>,
        options: RequestOptions,
    ) -> Arc<Self> {
        let scope = Scope { tenant: peer.owner.tenant.clone(), agent };
        let (received, span) = (engine.now(), tracing::Span::current());
        let call_span = CallSpan::begin(&engine, &peer, &options);
        Arc::new(Self { engine, peer, scope, options, received, span, call_span })
    }

    /// How long ago it was authenticated.
    pub fn age(&self) -> std::time::Duration {
        self.engine.now() - self.received
    }
}

impl Operation {
    /// The same effect, for a peer that will read no reply.
    pub fn without_reply(self) -> Self {
        match self {
            Self::Send(send, _) => Self::Send(send, SendMode::Immediate),
            Self::Subscribe(query) => Self::Get(query),
            other => other,
        }
    }
}

impl From<Reply> for Outcome {
    fn from(reply: Reply) -> Self {
        Self::Now(Box::new(reply))
    }
}

impl Handler {
    fn new(request: &Arc<PeerRequest>, permit: Permit) -> Self {
        let (request, wants_chunks) = (request.clone(), request.options.wants_chunks);
        Self { dialect: Dialect::V1, has_v03_method_name: false, request, wants_chunks, permit }
    }

    /// An operation that could not be decoded is passed as its error, since it still counts against
    /// the rate limit.
    pub async fn perform(&mut self, operation: Result<Operation, Error>) -> Result<Outcome, Error> {
        let outcome = match operation {
            Ok(operation) => self.dispatch(operation).await,
            Err(error) => Err(error),
        };
        // Neither a refusal for the rate nor the store's failure is the peer's doing.
        let is_miss =
            |error: &Error| !matches!(error.kind, ErrorKind::Exhausted | ErrorKind::Unavailable);
        if outcome.as_ref().is_err_and(is_miss) {
            self.count_as_request();
        }
        self.admitted().await.and(outcome).inspect_err(|error| self.request.trace_error(error))
    }

    async fn dispatch(&mut self, operation: Operation) -> Result<Outcome, Error> {
        Ok(match operation {
            Operation::Send(send, mode) => self.send(*send, mode).await?,
            Operation::Get(query) => self.get(&query).await?.into(),
            Operation::List(list) => self.list(&list).await?.into(),
            Operation::Cancel(query) => self.cancel(&query).await?,
            Operation::Subscribe(query) => self.subscribe(&query).await?,
            Operation::CreateWebhook(config) => self.create_webhook(config).await?.into(),
            Operation::GetWebhook(which) => self.get_webhook(&which).await?.into(),
            Operation::ListWebhooks(which) => Reply::Webhooks(self.webhooks(&which).await?).into(),
            Operation::DeleteWebhook(which) => self.delete_webhook(&which).await?.into(),
            Operation::ExtendedCard { base_url } => self.extended_card(&base_url)?.into(),
        })
    }

    fn extended_card(&self, base_url: &str) -> Result<Reply, Error> {
        let PeerRequest { peer, scope, .. } = &*self.request;
        let card = card::extended(&peer.config, scope, base_url, &peer.record);
        card.map(Reply::Card).ok_or_else(no_such_agent)
    }

    /// The peer's task with this id, once the operation is admitted. Only its newest entries are read.
    async fn task(&mut self, id: &str) -> Result<Log, Error> {
        let PeerRequest { engine, peer, scope, options, span, .. } = &*self.request;
        let load = async {
            let Ok(id) = id.parse() else { return Ok(None) };
            Ok(engine.open_own(&peer.owner, id).await?)
        };
        let ((), log) = tokio::try_join!(biased; self.admitted(), load)?;
        let in_scope = |log: &Log| scope.agent.as_ref().is_none_or(|it| *it == log.head.agent);
        let log = log.filter(in_scope).ok_or_else(Error::task_not_found)?;
        span.record("task", tracing::field::display(log.head.id));
        self.request.trace_task(log.head.id);
        if log.head.origin.has_v03_name_in_v1 && !options.names_version {
            self.dialect = Dialect::V1;
        }
        Ok(log)
    }

    /// Reads what `view` shows.
    async fn fill(&self, log: &mut Log, view: ViewOptions) -> Result<(), Error> {
        Ok(self.engine().fill(log, Need::View(view)).await.map(drop)?)
    }

    fn engine(&self) -> &Engine {
        &self.request.engine
    }

    fn delivery(&self) -> Delivery {
        self.request.peer.record.settings.delivery(self.wants_chunks)
    }

    /// `pace` if this peer sees unfinished output.
    fn pace(&self, pace: Pace) -> Pace {
        if self.delivery() == Delivery::Answer { Pace::Unread } else { pace }
    }

    /// How this peer sees a task, with at most `history` messages.
    fn view_options(&self, history: Option<usize>) -> ViewOptions {
        ViewOptions { history, ..ViewOptions::all(self.delivery(), self.dialect) }
    }
}
