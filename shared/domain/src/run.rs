//! What a backend reports about a run. docs/adding-a-backend.md says when to send each event.

use std::time::Duration;

use protocol::Part;

use crate::output::Chunk;
use crate::usage::ModelTokens;
use crate::{Cause, Failure};

/// The reason for a run that succeeds with nothing to say.
pub const EMPTY_ANSWER: &str = "The agent gave an empty answer.";

/// One thing that a backend reports.
#[derive(Debug, PartialEq)]
pub enum RunEvent {
    /// The call was taken, and this names the run. Needed to rejoin it, or to stop it by request.
    Started(String),
    /// The backend's own id for the conversation, which comes back with the session's next task.
    Context(String),
    Output(Chunk),
    /// What the agent is doing: a tool's name, never its arguments.
    Progress(Vec<Part>),
    /// The model tokens that the run has used so far, in place of any earlier count. Tokens that
    /// were reported before a pause are not reported again.
    Used(ModelTokens),
    /// The run waits for an answer or a decision.
    Paused(PauseRequest),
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
    /// The run was stopped before its end, by us or by someone else.
    Stopped,
    /// The call provably did not happen, and may be made again, perhaps only after this long.
    Busy(Option<Duration>, Cause),
    /// There is no telling what became of the run. It may be alive.
    Lost(Failure),
    /// The backend declines to stop the run.
    Unstoppable,
}

/// What a paused run asks for.
#[derive(Debug, PartialEq)]
pub struct PauseRequest {
    pub kind: PauseRequestKind,
    pub parts: Vec<Part>,
    /// The backend's own name for the pause. It comes back with the answer or decision, which
    /// therefore cannot reach a later pause.
    pub handle: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PauseRequestKind {
    /// The peer answers it with a message.
    Question,
    /// The operator decides it, or a peer with `mayApprove`.
    Approval,
    /// An approval whose text may hold secrets, so that no peer may see it.
    ApprovalForOperator,
    /// The backend does not say which; the agent's `pauses` setting does.
    Either,
}

impl PauseRequestKind {
    /// What a request says of itself, with `"a2a": "question"` or `"a2a": "approval"`.
    pub fn declared_by(request: &serde_json::Value) -> Option<Self> {
        match request["a2a"].as_str()? {
            "question" => Some(Self::Question),
            "approval" => Some(Self::Approval),
            _ => None,
        }
    }
}

impl RunEvent {
    /// The next piece of the answer.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Output(Chunk::text(text))
    }

    /// The whole answer, in place of any pieces.
    pub fn answer(text: impl Into<String>) -> Self {
        Self::Output(Chunk::answer(vec![Part::text(text)]))
    }

    /// Progress: the agent has called a tool.
    pub fn using(tool: &str) -> Self {
        Self::Progress(vec![Part::text(format!("Using {}", crate::text::cut(tool, 100)))])
    }

    pub fn failed(reason: &str) -> Self {
        Self::Failed(reason.into())
    }

    pub fn lost(reason: &str) -> Self {
        Self::Lost(reason.into())
    }

    /// Adds the backend's own words to a failure.
    pub fn because(self, cause: Cause) -> Self {
        match self {
            Self::Failed(failure) => Self::Failed(failure.because(cause)),
            Self::Lost(failure) => Self::Lost(failure.because(cause)),
            other => other,
        }
    }

    /// For a failure that leaves the run on the backend, which is then owed a stop.
    pub fn with_run_alive(self) -> Self {
        if let Self::Failed(failure) = self { Self::Lost(failure) } else { self }
    }

    /// For a failure after the run is known to have ended.
    pub fn with_run_over(self) -> Self {
        if let Self::Lost(failure) = self { Self::Failed(failure) } else { self }
    }
}
