//! The gateway's rules. Nothing here does I/O or reads a clock: time is an argument.
//!
//! Three modules decide what happens next, and the engine carries it out: [`auth`] for a token,
//! [`send`] for a message and [`step`] for a worker. A [`Draft`] makes each change to a task.

pub mod abilities;
pub mod active;
pub mod approval;
pub mod approver;
pub mod audit;
pub mod auth;
pub mod buffer;
pub mod card;
pub mod config;
pub mod delivery;
mod failure;
#[cfg(test)]
mod fixtures;
mod head;
pub mod history;
pub mod identity;
mod ids;
pub mod issuer_keys;
pub mod limits;
mod log;
pub mod outbound;
pub mod outline;
pub mod output;
pub mod prompt;
pub mod queue;
pub mod rate;
mod routing;
pub mod run;
pub mod send;
pub mod sharing;
mod size;
pub mod step;
pub mod text;
pub mod token;
pub mod trace;
mod transition;
pub mod usage;
pub mod webhook;

pub use delivery::ViewOptions;
pub use failure::{Cause, Failure};
pub use head::{
    CancelOutcome, Continuation, ContinuationKind, Head, Lease, Origin, Pace, Pause, PauseKind,
    Phase,
};
pub use ids::{
    AgentId, ApproverName, ContextId, Epoch, IssuerName, Owner, PeerName, SubjectId, TaskId,
    TaskKey, Tenant, WorkerId, WriteId, digest,
};
pub use log::{Entry, Log, LogEvent, Position, Seq};
pub use protocol::Time;
pub use routing::Scope;
pub use transition::{Draft, Ending, NewTask, PausePolicy, Received, Refusal};
