//! Turns what a downstream agent says into events, each once, however often it is polled.

use std::collections::{BTreeMap, BTreeSet};

use domain::Cause;
use domain::history::readable;
use domain::output::Chunk;
use protocol::{Artifact, Json, Message, Part, Role, State, Status, StreamEvent, Task};

use super::adk::{self, Call};
use super::pause::Waiting;
use crate::{Event, reason};

#[derive(Default)]
pub(super) struct Relay {
    /// The pause that the worker knows of.
    pub(super) open: Option<Waiting>,
    /// The pause that was just answered, which a snapshot may still show.
    pub(super) answered: Option<Waiting>,
    /// Events may have been missed since the last snapshot.
    pub(super) has_gap: bool,
    /// The digest of each artifact as it was in the last snapshot.
    snapshots: BTreeMap<String, String>,
    /// The artifacts that have something for the caller, and those whose end has not been seen.
    with_output: BTreeSet<String>,
    unfinished: BTreeSet<String>,
    /// If it came whole. LangGraph's own A2A server sends what it asks in this way.
    newest_artifact: Vec<Part>,
    progress: Vec<Part>,
    /// What the agent said last, in case it has no other answer.
    last_words: Words,
    /// Those came in a message of their own, and not as progress.
    spoke_aside: bool,
    error: Option<Cause>,
}

/// The parts of a message, which may come in pieces under one id.
#[derive(Default)]
struct Words {
    id: String,
    chunk: Option<Chunk>,
}

impl Words {
    fn hear(&mut self, message: &Message) {
        let results = message.parts.iter().filter_map(adk::tool_result);
        let parts =
            Some(public(message)).filter(|it| !it.is_empty()).unwrap_or_else(|| results.collect());
        let piece = Chunk { append: true, ..Chunk::answer(parts) };
        match &mut self.chunk {
            Some(chunk) if self.id == message.message_id && !self.id.is_empty() => {
                _ = chunk.absorb(&piece)
            }
            chunk => (*chunk, self.id) = (Some(piece), message.message_id.clone()),
        }
    }

    fn take(&mut self) -> Vec<Part> {
        self.chunk.take().map(|chunk| chunk.artifact.parts).unwrap_or_default()
    }
}

/// What a message has for the caller. Some servers echo the caller's own as a status.
pub(super) fn public(message: &Message) -> Vec<Part> {
    let parts =
        message.parts.iter().filter(|it| !adk::is_private(it) && message.role == Role::Agent);
    parts.cloned().collect()
}

fn has_content(parts: &[Part]) -> bool {
    !parts.iter().all(Part::is_white_space)
}

impl Relay {
    /// Whether `event` completes the task with no sure answer, so that its record must be read.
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
            && !self.spoke_aside
            && !status.message.iter().any(|message| has_content(&public(message)))
            && !artifacts.iter().any(|artifact| has_content(&artifact.parts))
    }

    pub(super) fn translate(&mut self, event: StreamEvent) -> Vec<Event> {
        match event {
            // Only its status ends a task.
            StreamEvent::Message(message) => {
                self.spoke_aside |= message.role == Role::Agent;
                self.note(&message).into_iter().collect()
            }
            StreamEvent::StatusUpdate(update) => self.status(update.status),
            StreamEvent::ArtifactUpdate(update) => {
                self.snapshots.remove(&update.artifact.artifact_id);
                self.output(update.artifact, update.append, update.last_chunk)
            }
            StreamEvent::Task(task) => self.snapshot(task),
        }
    }

    fn snapshot(&mut self, Task { status, artifacts, history, .. }: Task) -> Vec<Event> {
        let (artifacts, last) = (artifacts.unwrap_or_default(), status.state == State::Completed);
        if std::mem::take(&mut self.has_gap)
            && last
            && artifacts.is_empty()
            && !self.unfinished.is_empty()
        {
            let why = Cause::saying(
                "the stream broke, and the agent's record of the task has no artifacts",
            );
            return vec![Event::failed(reason::CUT).because(why)];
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
        if last && !reply.is_empty() && !self.spoke_aside {
            self.last_words = Words::default();
            reply.iter().for_each(|message| self.last_words.hear(message));
        }
        events.extend(self.status(status));
        events
    }

    fn output(&mut self, mut artifact: Artifact, append: bool, last: bool) -> Vec<Event> {
        let id = artifact.artifact_id.clone();
        let call = artifact.parts.iter().find_map(Call::of);
        if artifact.parts.iter().any(|part| adk::tool_result(part).is_some()) {
            self.last_words.hear(&Message::new(Role::Agent, String::new(), artifact.parts.clone()));
        }
        let had_parts = !artifact.parts.is_empty();
        artifact.parts.retain(|part| !adk::is_private(part));
        artifact.metadata.retain(|key, _| !key.starts_with(adk::KEY_PREFIX));
        let using = call.as_ref().map(|call| Event::using(&call.name));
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
        [Event::Output(Chunk { artifact, append, last, inner })].into_iter().chain(using).collect()
    }

    /// A message that comes while the task goes on.
    fn note(&mut self, message: &Message) -> Option<Event> {
        if let Some(code) = adk::error_code(message) {
            self.error = Some(Cause { code: Some(code), ..Cause::saying(message.text()) });
            return None;
        }
        if message.role == Role::Agent && message.parts != self.progress {
            self.progress.clone_from(&message.parts);
            self.last_words.hear(message);
            let using =
                message.parts.iter().find_map(Call::of).map(|call| Event::using(&call.name));
            return using
                .or(Some(public(message)).filter(|it| !it.is_empty()).map(Event::Progress));
        }
        None
    }

    fn status(&mut self, status: Status) -> Vec<Event> {
        let waiting = Waiting::of(&status);
        let is = |known: &Option<Waiting>| {
            known.as_ref().zip(waiting.as_ref()).is_some_and(|(a, b)| a.digest == b.digest)
        };
        // On an answer, the Python server takes the question off the status and leaves the rest.
        let is_leftover = status.message.is_none()
            && self.answered.as_ref().is_some_and(|it| it.since == status.timestamp);
        if is(&self.open) || is(&self.answered) || (waiting.is_some() && is_leftover) {
            return Vec::new();
        }
        let lapsed = std::mem::replace(&mut self.open, waiting.clone()).map(|_| Event::Lapsed);
        self.answered = None;
        let Status { state, message, .. } = status;
        let words = message.as_ref().map(public).unwrap_or_default();
        let mut cause = || match self.error.take().unwrap_or_default() {
            error if error.message.is_empty() => Cause { message: readable(&words), ..error },
            error => error,
        };
        let events = match (state, waiting) {
            (_, Some(waiting)) => {
                let asked = message.map(|it| it.parts).filter(|parts| has_content(parts));
                let asked = asked.unwrap_or_else(|| std::mem::take(&mut self.newest_artifact));
                vec![Event::Paused(waiting.pause(state, asked))]
            }
            (State::Completed, _) => self.completion(words),
            (State::Failed, _) => vec![Event::failed(reason::ERROR).because(cause())],
            (State::Rejected, _) => {
                vec![Event::failed("The agent rejected the task.").because(cause())]
            }
            (State::Canceled, _) => vec![Event::Stopped],
            _ => match message {
                Some(message) => self.note(&message).into_iter().collect(),
                // The note has been withdrawn, so it was no answer.
                None => {
                    self.last_words.chunk.take_if(|_| !self.spoke_aside);
                    Vec::new()
                }
            },
        };
        lapsed.into_iter().chain(events).collect()
    }

    fn completion(&mut self, closing: Vec<Part>) -> Vec<Event> {
        let closing = Some(closing).filter(|parts| has_content(parts));
        if self.with_output.is_empty() {
            // Some agents put their whole answer in their last words.
            let answer = closing.unwrap_or_else(|| self.last_words.take());
            return match self.error.take().filter(|_| !has_content(&answer)) {
                Some(cause) => vec![Event::failed(reason::ERROR).because(cause)],
                None => vec![Event::Output(Chunk::answer(answer)), Event::Done],
            };
        }
        vec![closing.map_or(Event::Done, Event::DoneSaying)]
    }
}
