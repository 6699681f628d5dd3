//! The conversation that the gateway keeps for backends that keep none.

use protocol::{Message, Role};
use serde::{Deserialize, Serialize};

use crate::approval::{Verdict, requested_id};
use crate::limits::{HISTORY_BYTES, PROMPT_BYTES};
use crate::prompt::Prompt;
use crate::text::{Detail, cut, parts_as_text};
use crate::{Entry, Log};

/// One side's words, in the shape that chat APIs take.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChatMessage {
    pub role: Speaker,
    pub content: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Speaker {
    User,
    Assistant,
}

/// What the gateway keeps of a session between its tasks.
#[derive(Clone, Debug, Default)]
pub struct Session {
    /// Earlier turns, oldest first, if the backend keeps none.
    pub history: Vec<ChatMessage>,
    /// The newest turn to forget, if the history must be halved.
    pub halfway: Option<String>,
    /// The backend's own id for the conversation, if it would not take ours.
    pub context: Option<String>,
    /// The run of an earlier task, whose stop was never confirmed.
    pub unstopped_run: Option<UnstoppedRun>,
}

/// A run that may still hold its session.
#[derive(Clone, Debug, PartialEq)]
pub struct UnstoppedRun {
    /// Unset if its id never arrived.
    pub id: Option<String>,
}

/// A change to a field of [`Session`].
#[derive(Clone, Debug, PartialEq)]
pub enum SessionChange {
    Context(String),
    /// Leaves the turns up to [`Session::halfway`] out from now on.
    ForgetUpTo(String),
    RememberUnstoppedRun(UnstoppedRun),
    /// A later run has started, so that one no longer holds the session.
    ForgetUnstoppedRun,
}

/// What was said in one task, without the traffic of approvals.
pub fn of_task(log: &Log) -> Vec<ChatMessage> {
    let conversation = log.conversation();
    let is_approval = |(at, message): &(usize, &Message)| match message.role {
        Role::User => *at > 0 && Verdict::of(message).is_ok(),
        Role::Agent => message.parts.iter().any(|part| requested_id(part).is_some()),
    };
    let messages = conversation.iter().enumerate().filter(|said| !is_approval(said));
    messages
        .map(|(_, message)| ChatMessage {
            role: if message.role == Role::User { Speaker::User } else { Speaker::Assistant },
            content: Prompt::remembered(message),
        })
        .collect()
}

/// What later turns remember of a task that completes with the entries `last`.
pub fn of_completed(log: &Log, last: &[Entry]) -> Vec<ChatMessage> {
    let artifacts = crate::log::artifacts(log.entries.iter().chain(last));
    let parts: Vec<_> = artifacts.into_iter().flat_map(|artifact| artifact.parts).collect();
    let content = cut(&parts_as_text(&parts, Detail::Data), PROMPT_BYTES).to_owned();
    let mut messages = of_task(log);
    messages.push(ChatMessage { role: Speaker::Assistant, content });
    bounded(messages)
}

/// The newest messages that fit, starting with the user's.
pub fn bounded(mut messages: Vec<ChatMessage>) -> Vec<ChatMessage> {
    let mut total: usize = messages.iter().map(|message| message.content.len()).sum();
    let start = messages.iter().position(|message| {
        let fits = total <= HISTORY_BYTES && message.role == Speaker::User;
        total -= message.content.len();
        fits
    });
    messages.split_off(start.unwrap_or(messages.len()))
}
