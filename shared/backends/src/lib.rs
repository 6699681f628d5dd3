//! Each backend translates one framework's API into a stream of a few [`Event`]s.
//!
//! A backend knows nothing of DynamoDB or of the peer's dialect. What it can do is declared in
//! [`domain::abilities`], and the worker asks for nothing else.

mod a2a;
mod cause;
mod crewai;
mod echo;
mod event;
mod hermes;
mod http;
mod lambda;
mod langgraph;
mod openai;
mod openclaw;
mod reasoning;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use domain::approval::Resolution;
use domain::config::Backend as Config;
use domain::history::Line;
use domain::prompt::Prompt;
use domain::token::Token;
use domain::{ContextId, Failure, Owner, Seq, TaskId};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use protocol::{Json, Message, Metadata, Part};
use serde_json::json;

pub use crate::a2a::task_id as a2a_task_id;
pub use crate::event::{Event, Events, Pause, PauseKind, reason};
use crate::event::{events, just, started, then};
pub use crate::http::CONNECT_TIMEOUT;
use crate::http::Http;

/// Where an agent finds who is calling. Only the gateway writes it.
const CALLER_KEY: &str = "a2a_caller";
/// Where an agent finds what the peer wrote as metadata.
const METADATA_KEY: &str = "a2a_metadata";

/// Whose work it is.
#[derive(Clone, Debug)]
pub struct Caller {
    pub owner: Owner,
    pub task: TaskId,
    pub context: ContextId,
    pub session: String,
    pub hops: u8,
    pub traceparent: Option<String>,
}

impl Caller {
    /// For a call that no peer made: a probe, or a message from the command line.
    pub fn of_operator(task: TaskId, context: ContextId) -> Self {
        let peer = "operator".parse().expect("it is a valid name");
        let owner = Owner { tenant: Default::default(), peer, epoch: Default::default() };
        Self { owner, task, session: context.to_string(), context, hops: 0, traceparent: None }
    }

    /// Who is calling, as the token proves.
    fn identity(&self) -> Json {
        let Self { owner: Owner { tenant, peer, .. }, task, context, .. } = self;
        Json::of(&json!({ "tenant": tenant, "peer": peer, "taskId": task, "contextId": context }))
    }
}

#[derive(Clone, Debug)]
pub struct Turn {
    pub message: Message,
    pub request_metadata: Metadata,
    pub prompt: Prompt,
    /// Earlier lines, if the backend needs them.
    pub history: Vec<Line>,
    /// The backend's own id for the conversation, from an earlier [`Event::Context`].
    pub context: Option<String>,
    /// No task came before this one in its session.
    pub opens_context: bool,
    /// Differs between the calls of one task.
    pub seq: Seq,
}

#[derive(Debug)]
pub struct Resumption {
    pub run: String,
    pub token: String,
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

pub trait Backend: Send + Sync {
    fn start(self: Arc<Self>, turn: Turn) -> Events;

    /// Follows a run that another worker started. `pause` is the token of the one it is in.
    fn rejoin(self: Arc<Self>, _run: String, _pause: Option<String>) -> Events {
        just(Event::lost("This agent's runs cannot be rejoined."))
    }

    /// Answers a pause, and follows the run from there.
    fn resume(self: Arc<Self>, _resumption: Resumption) -> Events {
        just(Event::lost("This agent's runs cannot be resumed."))
    }

    /// Asks for a stop, and follows the run to its end, whichever that is. `run` is empty if its
    /// id never arrived.
    fn stop(self: Arc<Self>, _run: String) -> Events {
        just(Event::Unstoppable)
    }

    /// Checks the address and the key without starting a run. The error is for the operator.
    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>>;
}

/// Starts a task's run. A run that an earlier task could not stop is stopped first, since it may
/// hold the session. If that fails too, the start shows what is wrong.
pub fn start(backend: Arc<dyn Backend>, turn: Turn, unstopped_run: Option<String>) -> Events {
    const PATIENCE: Duration = Duration::from_secs(5);
    then(async move {
        if let Some(run) = unstopped_run {
            let is_over = |event| {
                let goes_on =
                    matches!(event, Event::Output(_) | Event::Progress(_) | Event::Lapsed);
                std::future::ready(!goes_on)
            };
            _ = tokio::time::timeout(PATIENCE, backend.clone().stop(run).any(is_over)).await;
        }
        Ok(backend.start(turn))
    })
}

#[derive(Clone, Default)]
pub struct Credentials {
    pub key: Option<Token>,
    pub headers: BTreeMap<String, Token>,
}

impl Credentials {
    /// Whatever a backend could echo that must not be stored or shown, longest first.
    pub fn secrets(&self, backend: &Config) -> Vec<String> {
        // A shorter one would match ordinary words, and is no secret.
        const SHORTEST: usize = 6;
        let own = self.key.iter().chain(self.headers.values()).map(Token::reveal);
        // The token alone, from `Bearer TOKEN`.
        let own = own.flat_map(|it| [it, it.rsplit(' ').next().unwrap_or(it)]).map(str::to_owned);
        let query = backend.url().into_iter().flat_map(url::Url::query_pairs);
        let plain = own.chain(query.filter(|it| it.0 != "api-version").map(|it| it.1.into_owned()));
        let spellings = plain.filter(|secret| secret.len() >= SHORTEST).flat_map(|secret| {
            let in_json = Json::of(&secret).as_str().trim_matches('"').to_owned();
            let in_url = url::form_urlencoded::byte_serialize(secret.as_bytes()).collect();
            [in_url, in_json.replace('/', "\\/"), in_json, secret]
        });
        let mut secrets: Vec<String> = spellings.collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        secrets.dedup();
        secrets
    }
}

/// The clients that all of a process's backends share.
pub struct Connector {
    http: reqwest::Client,
    lambda: Arc<lambda::Clients>,
}

impl Connector {
    /// Without `aws`, the `lambda` backend uses the standard AWS settings.
    pub fn new(aws: Option<aws_config::SdkConfig>) -> reqwest::Result<Self> {
        Ok(Self { http: http::client().build()?, lambda: Arc::new(lambda::Clients::new(aws)) })
    }

    pub fn connect(
        &self,
        config: &Config,
        credentials: &Credentials,
        caller: Caller,
    ) -> Arc<dyn Backend> {
        let http = |url| Http::new(&self.http, url, credentials, &caller);
        match config.clone() {
            Config::Echo => Arc::new(echo::Echo),
            Config::OpenAi { url, model, instructions, body, forward, .. } => {
                let http =
                    http(url).without_endpoint("/chat/completions").forwarding(forward, &caller);
                Arc::new(openai::OpenAi { http, model, instructions, body, forward, caller })
            }
            Config::Hermes { url, model, instructions } => {
                let http = http(url).without_endpoint("/v1/runs").under_v1();
                Arc::new(hermes::Hermes::new(http, model, instructions, caller))
            }
            Config::OpenClaw { url, agent, instructions } => {
                let http = http(url).without_endpoint("/v1/responses").under_v1();
                Arc::new(openclaw::OpenClaw { http, agent, instructions, caller })
            }
            Config::LangGraph { url, assistant, output_key, .. } => {
                let http = http(url).with_api_key_header();
                Arc::new(langgraph::LangGraph::new(http, assistant, output_key, caller))
            }
            Config::CrewAi { url, input, inputs } => {
                let http = http(url).without_endpoint("/kickoff");
                Arc::new(crewai::CrewAi { http, input, fixed: inputs })
            }
            Config::Lambda { function } => {
                Arc::new(lambda::Lambda { clients: self.lambda.clone(), function, caller })
            }
            Config::A2a { url, tenant, forward } => {
                let http = http(url).forwarding(forward, &caller);
                Arc::new(a2a::Downstream::new(http, tenant, forward, caller))
            }
        }
    }
}

impl Turn {
    /// A message with nothing before it and nothing beside it.
    pub fn of(message: Message, takes: domain::abilities::Files) -> Self {
        Self {
            prompt: Prompt::new(&message, takes),
            message,
            request_metadata: Metadata::new(),
            history: Vec::new(),
            context: None,
            opens_context: false,
            seq: 0,
        }
    }

    /// The parts for a backend that takes them as they are.
    fn parts(&self) -> Vec<Part> {
        if self.prompt.is_whole() {
            return self.message.parts.clone();
        }
        [Part::text(&self.prompt.text)].into_iter().chain(self.prompt.files.clone()).collect()
    }

    /// What the peer wrote as metadata. None of it is vouched for.
    fn metadata(&self) -> Json {
        let both = [("message", &self.message.metadata), ("request", &self.request_metadata)];
        Json::of(&BTreeMap::from(both))
    }
}
