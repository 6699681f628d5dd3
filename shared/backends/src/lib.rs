//! Each backend translates one framework's API into a stream of a few [`Event`]s.
//!
//! A backend knows nothing of DynamoDB or of the peer's dialect. What it can do is declared in
//! [`domain::abilities`], and the worker asks for nothing else.

mod a2a;
mod crewai;
mod echo;
mod hermes;
mod http;
mod lambda;
mod langgraph;
mod openai;
mod openclaw;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use domain::approval::Decision;
use domain::config::Backend as Config;
use domain::history::Line;
use domain::output::Chunk;
use domain::prompt::Prompt;
use domain::token::Token;
use domain::{ContextId, Owner, Seq, TaskId};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use protocol::{Message, Part};

pub use crate::a2a::task_id as a2a_task_id;
use crate::http::Http;

/// A reason is shown to the peer, so it never holds a URL, a key or the backend's own words.
#[derive(Debug, PartialEq)]
pub enum Event {
    /// The call was taken, and this names the run. Only a backend that can rejoin sends it.
    Started(String),
    Output(Chunk),
    /// What the agent is doing: a tool's name, never its arguments.
    Progress(Vec<Part>),
    Paused(Pause),
    /// The backend stopped waiting without an answer from us.
    Lapsed,
    /// The backend's own signal of success.
    Done,
    /// The same, with closing words beside the output.
    DoneSaying(Vec<Part>),
    /// The run is over, or never began and will not.
    Failed(String),
    Stopped,
    /// The call provably did not happen, and may be made again, perhaps only after this long.
    Busy(Option<Duration>),
    /// There is no telling what became of the run. It may be alive.
    Lost(String),
    /// The backend declines to stop the run.
    Unstoppable,
}

#[derive(Debug, PartialEq)]
pub struct Pause {
    pub kind: PauseKind,
    pub parts: Vec<Part>,
    /// Comes back with the answer, so that it cannot reach a later pause.
    pub token: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PauseKind {
    Question,
    Approval,
    /// An approval whose text may hold secrets.
    ApprovalForOperator,
    /// The backend does not say which; the agent's `pauses` setting does.
    Either,
}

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
}

#[derive(Clone, Debug)]
pub struct Turn {
    pub message: Message,
    pub prompt: Prompt,
    /// Earlier lines, if the backend needs them.
    pub history: Vec<Line>,
    /// Differs between the calls of one task.
    pub seq: Seq,
}

#[derive(Debug)]
pub struct Resumption {
    pub run: String,
    pub token: String,
    /// Unset when `turn` answers a question.
    pub decision: Option<Decision>,
    pub turn: Turn,
}

/// Nothing happens until the stream is polled, and dropping it hangs up.
pub type Events = BoxStream<'static, Event>;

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

    /// Asks for a stop, and follows the run to its end, whichever that is.
    fn stop(self: Arc<Self>, _run: String) -> Events {
        just(Event::Unstoppable)
    }

    /// Checks the address and the key without starting a run. The error is for the operator.
    fn probe(&self) -> BoxFuture<'_, Result<(), String>>;
}

#[derive(Clone, Default)]
pub struct Credentials {
    pub key: Option<Token>,
    pub headers: BTreeMap<String, Token>,
}

/// The clients that all of a process's backends share.
pub struct Connector {
    http: reqwest::Client,
    lambda: Arc<lambda::Clients>,
}

impl Connector {
    /// Without `aws`, the `lambda` backend uses the standard AWS settings.
    pub fn new(aws: Option<aws_config::SdkConfig>) -> reqwest::Result<Self> {
        Ok(Self { http: http::client()?, lambda: Arc::new(lambda::Clients::new(aws)) })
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
            Config::OpenAi { url, model, instructions, .. } => {
                Arc::new(openai::OpenAi { http: http(url), model, instructions })
            }
            Config::Hermes { url, model, instructions } => {
                Arc::new(hermes::Hermes::new(http(url).under_v1(), model, instructions, caller))
            }
            Config::OpenClaw { url, agent, instructions } => Arc::new(openclaw::OpenClaw {
                http: http(url).under_v1(),
                agent,
                instructions,
                caller,
            }),
            Config::LangGraph { url, assistant, .. } => Arc::new(langgraph::LangGraph::new(
                http(url).with_api_key_header(),
                assistant,
                &caller,
            )),
            Config::CrewAi { url, input } => Arc::new(crewai::CrewAi { http: http(url), input }),
            Config::Lambda { function } => {
                Arc::new(lambda::Lambda { clients: self.lambda.clone(), function, caller })
            }
            Config::A2a { url } => Arc::new(a2a::Downstream::new(http(url), caller)),
        }
    }
}

impl Event {
    fn text(text: impl Into<String>) -> Self {
        Self::Output(Chunk::text(text))
    }

    fn answer(text: impl Into<String>) -> Self {
        Self::Output(Chunk::answer(vec![Part::text(text)]))
    }

    fn using(tool: &str) -> Self {
        Self::Progress(vec![Part::text(format!("Using {}", domain::prompt::cut(tool, 100)))])
    }

    fn failed(reason: &str) -> Self {
        Self::Failed(reason.to_owned())
    }

    fn lost(reason: &str) -> Self {
        Self::Lost(reason.to_owned())
    }
}

/// The reasons that several backends give.
mod reason {
    pub(crate) const ERROR: &str = "The agent reported an error.";
    pub(crate) const CUT: &str = "The connection to the agent ended before its answer did.";
    pub(crate) const EMPTY: &str = "The agent gave an empty answer.";
    pub(crate) const INCOMPLETE: &str = "The agent's answer was cut short.";
    pub(crate) const FORGOTTEN: &str = "The agent no longer knows this run; it may have restarted.";
    pub(crate) const GARBLED: &str = "The agent's reply could not be understood.";
}

impl Turn {
    /// The parts for a backend that takes them as they are.
    fn parts(&self) -> Vec<Part> {
        if self.prompt.is_whole() {
            return self.message.parts.clone();
        }
        [Part::text(&self.prompt.text)].into_iter().chain(self.prompt.files.clone()).collect()
    }
}

fn just(event: Event) -> Events {
    stream::iter([event]).boxed()
}

/// Lets a backend end its stream early with `?`: the error is the last event.
fn events(fallible: impl Stream<Item = Result<Event, Event>> + Send + 'static) -> Events {
    fallible.map(|event| event.unwrap_or_else(|last| last)).boxed()
}

/// The events that follow from a first step, or that step's failure.
fn then(step: impl Future<Output = Result<Events, Event>> + Send + 'static) -> Events {
    stream::once(step).flat_map(|rest| rest.unwrap_or_else(just)).boxed()
}

fn started(run: &str, rest: Events) -> Events {
    just(Event::Started(run.to_owned())).chain(rest).boxed()
}
