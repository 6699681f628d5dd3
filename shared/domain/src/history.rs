//! The conversation that the gateway keeps for backends that keep none.

use protocol::{Json, Message, Part, Role};
use serde::{Deserialize, Serialize};

use crate::approval::{Verdict, requested_id};
use crate::limits::{HISTORY_BYTES, PROMPT_BYTES};
use crate::prompt::{Prompt, cut};
use crate::{Entry, Log};

/// One side's words, in the shape that chat APIs take.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Line {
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
    pub history: Vec<Line>,
    /// The newest turn to forget, if the history must be halved.
    pub halfway: Option<String>,
    /// The backend's own id for the conversation, if it would not take ours.
    pub context: Option<String>,
    /// The run of an earlier task, whose stop was never confirmed.
    pub unstopped_run: Option<String>,
}

/// A change to a field of [`Session`].
#[derive(Clone, Debug)]
pub enum SessionChange {
    Context(String),
    /// Leaves the turns up to [`Session::halfway`] out from now on.
    ForgetUpTo(String),
    UnstoppedRun(Option<String>),
}

/// The text and data parts, one to a line.
pub fn readable(parts: &[Part]) -> String {
    let lines = parts.iter().filter_map(|part| part.as_text().or(part.as_data().map(Json::as_str)));
    lines.collect::<Vec<_>>().join("\n")
}

/// What was said in one task, without the traffic of approvals.
pub fn of_task(log: &Log) -> Vec<Line> {
    let conversation = log.conversation();
    let is_approval = |(at, message): &(usize, &Message)| match message.role {
        Role::User => *at > 0 && Verdict::of(message).is_ok(),
        Role::Agent => message.parts.iter().any(|part| requested_id(part).is_some()),
    };
    let lines = conversation.iter().enumerate().filter(|said| !is_approval(said));
    lines
        .map(|(_, message)| Line {
            role: if message.role == Role::User { Speaker::User } else { Speaker::Assistant },
            content: Prompt::remembered(message),
        })
        .collect()
}

/// What later turns remember of a task that completes with the entries `last`.
pub fn of_completed(log: &Log, last: &[Entry]) -> Vec<Line> {
    let artifacts = crate::output::artifacts(log.entries.iter().chain(last));
    let parts: Vec<_> = artifacts.into_iter().flat_map(|artifact| artifact.parts).collect();
    let content = cut(&readable(&parts), PROMPT_BYTES).to_owned();
    let mut lines = of_task(log);
    lines.push(Line { role: Speaker::Assistant, content });
    bounded(lines)
}

/// The newest lines that fit, starting with the user's.
pub fn bounded(mut lines: Vec<Line>) -> Vec<Line> {
    let mut total: usize = lines.iter().map(|line| line.content.len()).sum();
    let start = lines.iter().position(|line| {
        let fits = total <= HISTORY_BYTES && line.role == Speaker::User;
        total -= line.content.len();
        fits
    });
    lines.split_off(start.unwrap_or(lines.len()))
}
