//! The eleven operations of A2A, whatever binding or dialect they came in.
//!
//! A binding authenticates the peer, makes a [`PeerRequest`], and gives each [`Operation`] that it
//! decodes to a [`Handler`]. Nothing here reads a header or writes a byte.

mod list;
mod push;
mod rate_limit;
mod send;
mod task;
mod wait;

use std::sync::Arc;

use domain::delivery::Delivery;
use domain::send::no_such_agent;
use domain::{Log, Scope, Seq, Time, ViewOptions, card};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use protocol::{
    Dialect, Error, ErrorKind, ListTasks, PushConfig, PushConfigRef, SendMessage, StreamEvent,
    Task, TaskList, TaskQuery,
};

use self::rate_limit::Permit;
use crate::{AuthenticatedPeer, Engine};

/// What a peer asks for.
pub enum Operation {
    Send(Box<SendMessage>, SendMode),
    Get(TaskQuery),
    List(ListTasks),
    Cancel(TaskQuery),
    Subscribe(TaskQuery),
    CreatePush(PushConfig),
    GetPush(PushConfigRef),
    ListPush(PushConfigRef),
    DeletePush(PushConfigRef),
    /// The card names the gateway at `origin`, unless the config advertises another URL.
    ExtendedCard {
        origin: String,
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
    pub asks_for_tokens: bool,
    /// The last event of a stream that the peer has seen. A malformed id fails only a stream.
    pub resumes_after: Result<Option<Seq>, Error>,
    /// The gateways that it has passed.
    pub hops: u8,
    pub traceparent: Option<String>,
    /// When the host cuts it off.
    pub deadline: Time,
}

/// One authenticated request. It has one operation, or several if it is a batch.
pub struct PeerRequest {
    engine: Arc<Engine>,
    caller: AuthenticatedPeer,
    scope: Scope,
    options: RequestOptions,
    received: Time,
    span: tracing::Span,
}

/// Carries out one operation of a request. [`PeerRequest::handler`] makes one.
pub struct Handler {
    /// Of the reply. Finding a task that was sent with [`Self::has_slash_name`] in 1.0 changes it.
    pub dialect: Dialect,
    /// The method had a name of 0.3, which OpenClaw also uses in 1.0.
    pub has_slash_name: bool,
    request: Arc<PeerRequest>,
    /// By the request, or by the message that it sends.
    asks_for_tokens: bool,
    permit: Permit,
}

impl PeerRequest {
    /// `agent` is the one that the request is addressed to, if any.
    pub fn new(
        engine: Arc<Engine>,
        caller: AuthenticatedPeer,
        agent: Option<domain::AgentId>,
        options: RequestOptions,
    ) -> Arc<Self> {
        let scope = Scope { tenant: caller.owner.tenant.clone(), agent };
        let (received, span) = (engine.now(), tracing::Span::current());
        Arc::new(Self { engine, caller, scope, options, received, span })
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
        let (request, asks_for_tokens) = (request.clone(), request.options.asks_for_tokens);
        Self { dialect: Dialect::V1, has_slash_name: false, request, asks_for_tokens, permit }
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
        self.admitted().await.and(outcome)
    }

    async fn dispatch(&mut self, operation: Operation) -> Result<Outcome, Error> {
        Ok(match operation {
            Operation::Send(send, mode) => self.send(*send, mode).await?,
            Operation::Get(query) => self.get(&query).await?.into(),
            Operation::List(list) => self.list(&list).await?.into(),
            Operation::Cancel(query) => self.cancel(&query).await?,
            Operation::Subscribe(query) => self.subscribe(&query).await?,
            Operation::CreatePush(config) => self.create_push(config).await?.into(),
            Operation::GetPush(which) => self.get_push(&which).await?.into(),
            Operation::ListPush(which) => Reply::Webhooks(self.webhooks(&which).await?).into(),
            Operation::DeletePush(which) => self.delete_push(&which).await?.into(),
            Operation::ExtendedCard { origin } => self.extended_card(&origin)?.into(),
        })
    }

    fn extended_card(&self, origin: &str) -> Result<Reply, Error> {
        let PeerRequest { caller, scope, .. } = &*self.request;
        let card = card::extended(&caller.config, scope, origin, &caller.peer);
        card.map(Reply::Card).ok_or_else(no_such_agent)
    }

    /// The peer's task with this id, once the operation is admitted.
    async fn task(&mut self, id: &str) -> Result<Log, Error> {
        let PeerRequest { engine, caller, scope, options, span, .. } = &*self.request;
        let load = async {
            let Ok(id) = id.parse() else { return Ok(None) };
            Ok(engine.load_own(&caller.owner, id).await?)
        };
        let ((), log) = tokio::try_join!(biased; self.admitted(), load)?;
        let in_scope = |log: &Log| scope.agent.as_ref().is_none_or(|it| *it == log.head.agent);
        let log = log.filter(in_scope).ok_or_else(Error::task_not_found)?;
        span.record("task", tracing::field::display(log.head.id));
        if log.head.origin.slash_in_v1 && !options.names_version {
            self.dialect = Dialect::V1;
        }
        Ok(log)
    }

    fn engine(&self) -> &Engine {
        &self.request.engine
    }

    fn delivery(&self) -> Delivery {
        self.request.caller.peer.settings.delivery(self.asks_for_tokens)
    }

    /// How this peer sees a task, with at most `history` messages.
    fn view_options(&self, history: Option<usize>) -> ViewOptions {
        ViewOptions { history, ..ViewOptions::all(self.delivery(), self.dialect) }
    }
}
