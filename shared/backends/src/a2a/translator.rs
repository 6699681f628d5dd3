//! Turns what a downstream agent says into events, each once, however often it is polled.

use std::collections::{BTreeMap, BTreeSet};

use domain::Cause;
use domain::output::Chunk;
use domain::text::{Detail, parts_as_text};
use protocol::{Artifact, Json, Message, Part, Role, State, Status, StreamEvent, Task};

use super::adk::{self, ToolCall};
use super::messages::{StatusMessages, public};
use super::pause::DownstreamPause;
use crate::{RunEvent, reason};

#[derive(Default)]
pub(super) struct Translator {
    /// The pause that the worker knows of.
    pub(super) open: Option<DownstreamPause>,
    /// The pause that was just answered, which a snapshot may still show.
    pub(super) answered: Option<DownstreamPause>,
    /// Events may have been missed since the last snapshot.
    pub(super) has_gap: bool,
    /// The digest of each artifact as it was in the last snapshot.
    snapshots: BTreeMap<String, String>,
    /// The artifacts that have something for the caller, and those whose end has not been seen.
    with_output: BTreeSet<String>,
    unfinished: BTreeSet<String>,
    /// If it came whole. LangGraph's own A2A server sends what it asks in this way.
    newest_artifact: Vec<Part>,
    /// The message of the last status, which a snapshot shows again.
    noted: Option<Message>,
    pub(super) messages: StatusMessages,
    /// An error that ADK reported as progress.
    error: Option<Cause>,
}

fn has_content(parts: &[Part]) -> bool {
    !parts.iter().all(Part::is_white_space)
}

impl Translator {
    /// Whether `event` completes the task before any artifact has come, so that the agent's record
    /// of the task must be read.
    pub(super) fn needs_record(&self, event: &StreamEvent) -> bool {
        let (status, artifacts) = match event {
            StreamEvent::StatusUpdate(update) => (&update.status, &[][..]),
            StreamEvent::Task(task) => {
                (&task.status, task.artifacts.as_deref().unwrap_or_default())
            }
            _ => return false,
        };
        status.state == State::Completed
            && self.with_output.is_empty()
            && !artifacts.iter().any(|artifact| has_content(&artifact.parts))
    }

    pub(super) fn translate(&mut self, event: StreamEvent) -> Vec<RunEvent> {
        match event {
            // Only its status ends a task.
            StreamEvent::Message(message) => self.note(&message).into_iter().collect(),
            StreamEvent::StatusUpdate(update) => {
                // A note that is withdrawn was no answer.
                let is_bare =
                    update.status.state == State::Working && update.status.message.is_none();
                if self.noted.take().is_some() && is_bare {
                    self.messages = StatusMessages::default();
                }
                self.status(update.status)
            }
            StreamEvent::ArtifactUpdate(update) => {
                self.snapshots.remove(&update.artifact.artifact_id);
                self.output(update.artifact, update.append, update.last_chunk)
            }
            StreamEvent::Task(task) => self.snapshot(task),
        }
    }

    fn snapshot(&mut self, Task { status, artifacts, history, .. }: Task) -> Vec<RunEvent> {
        let (artifacts, last) = (artifacts.unwrap_or_default(), status.state == State::Completed);
        if std::mem::take(&mut self.has_gap)
            && last
            && artifacts.is_empty()
            && !self.unfinished.is_empty()
        {
            let why = Cause::saying(
                "the stream broke, and the agent's record of the task has no artifacts",
            );
            return vec![RunEvent::failed(reason::CUT).because(why)];
        }
        let mut events = Vec::new();
        for (place, mut artifact) in artifacts.into_iter().enumerate() {
            if artifact.artifact_id.is_empty() && place > 0 {
                artifact.artifact_id = place.to_string();
            }
            let digest = domain::digest(Json::of(&artifact).as_str());
            if self.snapshots.insert(artifact.artifact_id.clone(), digest.clone()) != Some(digest) {
                events.extend(self.output(artifact, false, last));
            }
        }
        let reply = history.rsplit(|message| message.role == Role::User).next().unwrap_or_default();
        if last && !reply.is_empty() {
            self.messages = StatusMessages::default();
            reply.iter().for_each(|message| self.messages.add(message));
        }
        events.extend(self.status(status));
        events
    }

    fn output(&mut self, mut artifact: Artifact, append: bool, last: bool) -> Vec<RunEvent> {
        let id = artifact.artifact_id.clone();
        let call = artifact.parts.iter().find_map(ToolCall::of);
        if artifact.parts.iter().any(|part| adk::tool_result(part).is_some()) {
            self.messages.add(&Message::new(Role::Agent, String::new(), artifact.parts.clone()));
        }
        let had_parts = !artifact.parts.is_empty();
        artifact.parts.retain(|part| !adk::is_private(part));
        artifact.metadata.retain(|key, _| !key.starts_with(adk::KEY_PREFIX));
        let using = call.as_ref().map(|call| RunEvent::using(&call.name));
        if had_parts && artifact.parts.is_empty() && !self.unfinished.contains(&id) {
            return using.into_iter().collect();
        }
        // Text beside a tool call is talk on the way to the answer.
        let inner = call.is_some();
        if inner {
            self.with_output.remove(&id);
        } else if has_content(&artifact.parts) {
            self.with_output.insert(id.clone());
        }
        _ = if last { self.unfinished.remove(&id) } else { self.unfinished.insert(id) };
        self.newest_artifact = if append { Vec::new() } else { artifact.parts.clone() };
        [RunEvent::Output(Chunk { artifact, append, last, inner })]
            .into_iter()
            .chain(using)
            .collect()
    }

    /// A message that comes while the task goes on.
    fn note(&mut self, message: &Message) -> Option<RunEvent> {
        if let Some(code) = adk::error_code(message) {
            self.error = Some(Cause {
                code: Some(code),
                ..Cause::saying(parts_as_text(&message.parts, Detail::Text))
            });
            return None;
        }
        self.messages.add(message);
        let using =
            message.parts.iter().find_map(ToolCall::of).map(|call| RunEvent::using(&call.name));
        using.or(Some(public(message)).filter(|it| !it.is_empty()).map(RunEvent::Progress))
    }

    fn status(&mut self, status: Status) -> Vec<RunEvent> {
        let waiting = DownstreamPause::of(&status);
        let is = |known: &Option<DownstreamPause>| {
            known.as_ref().is_some_and(|it| it.is_shown_by(&status))
        };
        // On an answer, the Python server takes the question off the status and leaves the rest.
        let is_leftover = status.message.is_none()
            && self.answered.as_ref().is_some_and(|it| it.since == status.timestamp);
        if is(&self.open) || is(&self.answered) || (waiting.is_some() && is_leftover) {
            return Vec::new();
        }
        let lapsed = std::mem::replace(&mut self.open, waiting.clone()).map(|_| RunEvent::Lapsed);
        self.answered = None;
        let Status { state, message, .. } = status;
        let words = message.as_ref().map(public).unwrap_or_default();
        let mut cause = || match self.error.take().unwrap_or_default() {
            error if error.message.is_empty() => {
                Cause { message: parts_as_text(&words, Detail::Data), ..error }
            }
            error => error,
        };
        let events = match (state, waiting) {
            (_, Some(waiting)) => {
                let asked = message.map(|it| it.parts).filter(|parts| has_content(parts));
                let asked = asked.unwrap_or_else(|| std::mem::take(&mut self.newest_artifact));
                vec![RunEvent::Paused(waiting.pause(state, asked))]
            }
            (State::Completed, _) => self.completion(words),
            (State::Failed, _) => vec![RunEvent::failed(reason::ERROR).because(cause())],
            (State::Rejected, _) => {
                vec![RunEvent::failed("The agent rejected the task.").because(cause())]
            }
            (State::Canceled, _) => vec![RunEvent::Stopped],
            _ if message == self.noted => Vec::new(),
            _ => {
                self.noted.clone_from(&message);
                message.and_then(|message| self.note(&message)).into_iter().collect()
            }
        };
        lapsed.into_iter().chain(events).collect()
    }

    fn completion(&mut self, closing: Vec<Part>) -> Vec<RunEvent> {
        let closing = Some(closing).filter(|parts| has_content(parts));
        if self.with_output.is_empty() {
            if closing.is_none() && self.messages.is_too_large() {
                return vec![RunEvent::failed(reason::TOO_LARGE)];
            }
            // Some agents put their whole answer in their last words.
            let answer = closing.unwrap_or_else(|| self.messages.answer());
            return match self.error.take().filter(|_| !has_content(&answer)) {
                Some(cause) => vec![RunEvent::failed(reason::ERROR).because(cause)],
                None => vec![RunEvent::Output(Chunk::answer(answer)), RunEvent::Done],
            };
        }
        vec![closing.map_or(RunEvent::Done, RunEvent::DoneSaying)]
    }
}
