//! The gateway's rules. Nothing here does I/O or reads a clock: time is an argument.

pub mod abilities;
pub mod approval;
pub mod buffer;
pub mod card;
pub mod config;
pub mod delivery;
mod failure;
pub mod history;
mod ids;
pub mod limits;
mod log;
pub mod output;
pub mod prompt;
pub mod rate;
mod routing;
mod task;
pub mod token;
mod transition;
pub mod webhook;

pub use failure::{Cause, Failure};
pub use ids::{AgentId, ContextId, Owner, PeerName, Stamp, TaskId, TaskKey, Tenant, digest};
pub use log::{Entry, Event, Log, Seq, Shown};
pub use protocol::Time;
pub use routing::Scope;
pub use task::{Answer, Lease, Origin, Pause, PauseKind, Phase, Reply, Task};
pub use transition::{Draft, Ending, Interruption, NewTask, Received, Refusal};
