//! What AgentCore Runtime adds in front of an agent: sessions, and errors of its own.

use std::time::Duration;

use super::ErrorReply;
use crate::{Caller, RunEvent};

pub(super) const SESSION_HEADER: &str = "x-amzn-bedrock-agentcore-runtime-session-id";

/// Each session is a machine of its own, which holds its tasks in memory. An id needs 33 to 100
/// characters.
pub(super) fn session_id(caller: &Caller) -> String {
    domain::digest(&caller.session)
}

/// What a status proves where it can only be AgentCore's, since it reports any of the agent's as 424.
pub(super) fn read(refusal: ErrorReply) -> Result<ErrorReply, RunEvent> {
    let event = match refusal.status {
        // The session is starting or stopping, and the agent has not seen the request.
        409 => return Err(RunEvent::Busy(Some(Duration::from_secs(1)), refusal.cause)),
        400 => RunEvent::failed("AgentCore refused the request."),
        404 => RunEvent::failed("AgentCore has no such runtime or endpoint."),
        424 => RunEvent::lost("The agent failed inside AgentCore."),
        _ => return Ok(refusal),
    };
    Err(event.because(refusal.cause))
}
