//! What a backend tells the worker.

use std::time::Duration;

use domain::output::Chunk;
use domain::{Cause, Failure};
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use protocol::Part;

#[derive(Debug, PartialEq)]
pub enum Event {
    /// The call was taken, and this names the run. Only a backend that can rejoin sends it.
    Started(String),
    /// The backend's own id for the conversation, which comes back with the session's next task.
    Context(String),
    Output(Chunk),
    /// What the agent is doing: a tool's name, never its arguments.
    Progress(Vec<Part>),
    Paused(Pause),
    /// The backend stopped waiting without an answer from us.
    Lapsed,
    /// The backend reports success, and all that it had to say has been passed on. The worker
    /// decides whether that is an answer.
    Done,
    /// The same, with closing words beside the output.
    DoneSaying(Vec<Part>),
    /// The history leaves the model no room, so the session's next task needs a shorter one.
    HistoryTooLong,
    /// The run is over, or never began and will not.
    Failed(Failure),
    Stopped,
    /// The call provably did not happen, and may be made again, perhaps only after this long.
    Busy(Option<Duration>, Cause),
    /// There is no telling what became of the run. It may be alive.
    Lost(Failure),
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

impl PauseKind {
    /// What a request says of itself, with `"a2a": "question"` or `"a2a": "approval"`.
    pub(crate) fn declared_by(request: &serde_json::Value) -> Option<Self> {
        match request["a2a"].as_str()? {
            "question" => Some(Self::Question),
            "approval" => Some(Self::Approval),
            _ => None,
        }
    }
}

/// Nothing happens until the stream is polled, and dropping it hangs up.
pub type Events = BoxStream<'static, Event>;

impl Event {
    pub(crate) fn text(text: impl Into<String>) -> Self {
        Self::Output(Chunk::text(text))
    }

    pub(crate) fn answer(text: impl Into<String>) -> Self {
        Self::Output(Chunk::answer(vec![Part::text(text)]))
    }

    pub(crate) fn using(tool: &str) -> Self {
        Self::Progress(vec![Part::text(format!("Using {}", domain::prompt::cut(tool, 100)))])
    }

    pub(crate) fn failed(reason: &str) -> Self {
        Self::Failed(reason.into())
    }

    pub(crate) fn lost(reason: &str) -> Self {
        Self::Lost(reason.into())
    }

    /// Adds the backend's own words to a failure.
    pub(crate) fn because(self, cause: Cause) -> Self {
        match self {
            Self::Failed(failure) => Self::Failed(failure.because(cause)),
            Self::Lost(failure) => Self::Lost(failure.because(cause)),
            other => other,
        }
    }

    /// For a failure that leaves the run on the backend, which is then owed a stop.
    pub(crate) fn with_run_alive(self) -> Self {
        if let Self::Failed(failure) = self { Self::Lost(failure) } else { self }
    }

    /// For a failure after the run is known to have ended.
    pub(crate) fn with_run_over(self) -> Self {
        if let Self::Lost(failure) = self { Self::Failed(failure) } else { self }
    }
}

/// The reasons that several backends give. Peers see them.
pub mod reason {
    pub const EMPTY: &str = "The agent gave an empty answer.";
    pub(crate) const ERROR: &str = "The agent reported an error.";
    pub(crate) const CUT: &str = "The connection to the agent ended before its answer did.";
    pub(crate) const INCOMPLETE: &str = "The agent's answer was cut short.";
    pub(crate) const FORGOTTEN: &str = "The agent no longer knows this run; it may have restarted.";
    pub(crate) const GARBLED: &str = "The agent's reply could not be understood.";
    pub(crate) const TOO_LARGE: &str = "The agent sent more at once than the gateway takes.";
}

/// For a backend that passes a deadline on in words.
pub(crate) const NOBODY_DECIDED: &str = "Nobody decided in time. Do not proceed.";
pub(crate) const DENIED: &str = "Denied. Do not proceed.";

pub(crate) fn just(event: Event) -> Events {
    stream::iter([event]).boxed()
}

/// Lets a backend end its stream early with `?`: the error is the last event.
pub(crate) fn events(
    fallible: impl Stream<Item = Result<Event, Event>> + Send + 'static,
) -> Events {
    fallible.map(|event| event.unwrap_or_else(|last| last)).boxed()
}

/// The events that follow from a first step, or that step's failure.
pub(crate) fn then(step: impl Future<Output = Result<Events, Event>> + Send + 'static) -> Events {
    stream::once(step).flat_map(|rest| rest.unwrap_or_else(just)).boxed()
}

pub(crate) fn started(run: &str, rest: Events) -> Events {
    just(Event::Started(run.to_owned())).chain(rest).boxed()
}
