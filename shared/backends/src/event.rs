//! What all backends build their streams of events from.

use domain::run::RunEvent;
use engine::ports::RunEvents;
use futures_util::stream::{self, Stream, StreamExt};

/// The reasons that several backends give. Peers see them.
pub(crate) mod reason {
    pub(crate) use domain::run::EMPTY_ANSWER as EMPTY;

    pub(crate) const ERROR: &str = "The agent reported an error.";
    pub(crate) const CUT: &str = "The connection to the agent ended before its answer did.";
    pub(crate) const INCOMPLETE: &str = "The agent's answer was cut short.";
    pub(crate) const FORGOTTEN: &str = "The agent no longer knows this run; it may have restarted.";
    pub(crate) const UNREADABLE: &str = "The agent's reply could not be understood.";
    pub(crate) const TOO_LARGE: &str = "The agent sent more at once than the gateway takes.";
}

/// For a backend that passes a deadline on in words.
pub(crate) const NOBODY_DECIDED: &str = "Nobody decided in time. Do not proceed.";
pub(crate) const DENIED: &str = "Denied. Do not proceed.";

pub(crate) fn just(event: RunEvent) -> RunEvents {
    stream::iter([event]).boxed()
}

/// Lets a backend end its stream early with `?`: the error is the last event.
pub(crate) fn events(
    fallible: impl Stream<Item = Result<RunEvent, RunEvent>> + Send + 'static,
) -> RunEvents {
    fallible.map(|event| event.unwrap_or_else(|last| last)).boxed()
}

/// The events that follow from a first step, or that step's failure.
pub(crate) fn then(
    step: impl Future<Output = Result<RunEvents, RunEvent>> + Send + 'static,
) -> RunEvents {
    stream::once(step).flat_map(|rest| rest.unwrap_or_else(just)).boxed()
}

pub(crate) fn started(run: &str, rest: RunEvents) -> RunEvents {
    just(RunEvent::Started(run.to_owned())).chain(rest).boxed()
}
