//! How the worker calls an agent. A backend knows nothing of the store or of the peer's dialect.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use domain::approval::Resolution;
use domain::config::BackendConfig;
use domain::history::ChatMessage;
use domain::prompt::Prompt;
use domain::run::RunEvent;
use domain::{AgentId, ContextId, Failure, Head, Owner, Seq, TaskId};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt};
use protocol::{Json, Message, Metadata, Part, Role};
use serde_json::json;

use super::Credentials;

/// Nothing happens until the stream is polled, and dropping it hangs up.
pub type RunEvents = BoxStream<'static, RunEvent>;

/// Makes the backend that a configuration names.
pub trait Backends: Send + Sync {
    /// This calls nothing yet.
    fn open(
        &self,
        config: &BackendConfig,
        credentials: &Credentials,
        caller: Caller,
    ) -> Arc<dyn Backend>;
}

/// One task's use of one framework. Its [`domain::abilities`] say which methods it needs.
pub trait Backend: Send + Sync {
    /// Starts a run, and follows it.
    fn start(self: Arc<Self>, turn: Turn) -> RunEvents;

    /// Follows a run that another worker started. `pause` is the handle of the one it is in.
    fn rejoin(self: Arc<Self>, _run: String, _pause: Option<String>) -> RunEvents {
        stream::iter([RunEvent::lost("This agent's runs cannot be rejoined.")]).boxed()
    }

    /// Answers a pause, and follows the run from there.
    fn resume(self: Arc<Self>, _resumption: Resumption) -> RunEvents {
        stream::iter([RunEvent::lost("This agent's runs cannot be resumed.")]).boxed()
    }

    /// Asks for a stop, and follows the run to its end, whichever that is. `run` is unset if its
    /// id never arrived, which only a backend with `stops_without_id` is asked to bear.
    fn stop(self: Arc<Self>, _run: Option<String>) -> RunEvents {
        stream::iter([RunEvent::Unstoppable]).boxed()
    }

    /// Checks the address and the key without starting a run. The error is for the operator.
    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>>;
}

/// Whose work it is.
#[derive(Clone, Debug)]
pub struct Caller {
    pub owner: Owner,
    /// The `sub` of the JWT that the task came with.
    pub subject: Option<String>,
    pub agent: AgentId,
    pub task: TaskId,
    pub context: ContextId,
    /// What a backend keys its conversations by. See [`Owner::session`].
    pub session: String,
    /// The gateways that the message passed before this one.
    pub hops: u8,
    pub traceparent: Option<String>,
    /// How long to keep asking an A2A agent that is down. A worker has its task's timeout instead.
    pub gives_up_after: Option<Duration>,
}

impl Caller {
    pub(crate) fn of(task: &Head) -> Self {
        Self {
            owner: task.owner.clone(),
            subject: task.origin.subject.clone(),
            agent: task.agent.clone(),
            task: task.id,
            context: task.context.clone(),
            session: task.session(),
            hops: task.origin.hops,
            traceparent: task.origin.traceparent.clone(),
            gives_up_after: None,
        }
    }

    /// For a call that no peer made: a probe, or a message from the command line.
    pub fn of_operator(task: TaskId, context: ContextId) -> Self {
        let name = || "operator".to_owned();
        let (tenant, epoch) = Default::default();
        Self {
            owner: Owner { tenant, peer: domain::PeerName::trusted(name()), epoch, subject: None },
            subject: None,
            agent: AgentId::trusted(name()),
            task,
            session: context.to_string(),
            context,
            hops: 0,
            traceparent: None,
            gives_up_after: Some(Duration::from_secs(20)),
        }
    }

    /// Who is calling, as the token proves.
    pub fn identity(&self) -> Json {
        let Self { owner: Owner { tenant, peer, .. }, task, context, .. } = self;
        let mut identity =
            json!({ "tenant": tenant, "peer": peer, "taskId": task, "contextId": context });
        self.subject.iter().for_each(|subject| identity["subject"] = json!(subject));
        Json::of(&identity)
    }
}

/// One message for an agent, with all that goes with it.
#[derive(Clone, Debug)]
pub struct Turn {
    pub message: Message,
    pub request_metadata: Metadata,
    pub prompt: Prompt,
    /// Earlier messages, if the backend needs them.
    pub history: Vec<ChatMessage>,
    /// The backend's own id for the conversation, from an earlier [`RunEvent::Context`].
    pub context: Option<String>,
    /// No task came before this one in its session.
    pub opens_context: bool,
    /// Differs between the calls of one task.
    pub seq: Seq,
}

/// What a paused run goes on with.
#[derive(Debug)]
pub struct Resumption {
    pub run: String,
    pub handle: String,
    /// Unset when `turn` answers a question.
    pub decided: Option<Decided>,
    pub turn: Turn,
}

/// A request for approval, and how it ended.
#[derive(Debug)]
pub struct Decided {
    pub request: Vec<Part>,
    pub resolution: Resolution,
}

impl Resumption {
    pub fn resolution(&self) -> Option<Resolution> {
        self.decided.as_ref().map(|decided| decided.resolution)
    }
}

impl Turn {
    /// A text with nothing before it and nothing beside it. With a `task_id`, it is an answer.
    pub fn of_operator(text: &str, task_id: Option<String>) -> Self {
        let message = Message::new(Role::User, "cli".to_owned(), vec![Part::text(text)]);
        Self {
            prompt: Prompt::uncut(text),
            message: Message { task_id, ..message },
            request_metadata: Metadata::new(),
            history: Vec::new(),
            context: None,
            opens_context: false,
            seq: 0,
        }
    }

    /// The parts for a backend that takes them as they are.
    pub fn parts(&self) -> Vec<Part> {
        if self.prompt.is_whole() {
            return self.message.parts.clone();
        }
        [Part::text(&self.prompt.text)].into_iter().chain(self.prompt.files.clone()).collect()
    }

    /// What the peer wrote as metadata. None of it is vouched for.
    pub fn metadata(&self) -> Json {
        let both = [("message", &self.message.metadata), ("request", &self.request_metadata)];
        Json::of(&BTreeMap::from(both))
    }
}
