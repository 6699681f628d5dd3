//! Turns what a downstream agent says into events, each once, however often it is polled.

use std::collections::BTreeMap;

use domain::approval::requested_id;
use domain::output::Chunk;
use protocol::{Artifact, Json, Part, State, Status, StreamEvent, Time};
use serde::{Deserialize, Serialize};

use crate::{Event, Pause, PauseKind, reason};

/// The token of a pause.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Waiting {
    /// Set when the downstream agent is a gateway that asks for a decision.
    pub(super) approval: Option<String>,
    digest: String,
    since: Option<Time>,
}

impl Waiting {
    pub(super) fn of(status: &Status) -> Option<Self> {
        matches!(status.state, State::InputRequired | State::AuthRequired).then(|| {
            let message = status.message.as_ref().map(|it| (&it.message_id, &it.parts));
            Self {
                since: status.timestamp,
                approval: status.message.iter().flat_map(|it| &it.parts).find_map(requested_id),
                digest: domain::digest(Json::of(&(message, status.timestamp)).as_str())[..16]
                    .to_owned(),
            }
        })
    }
}

#[derive(Default)]
pub(super) struct Relay {
    /// The pause that the worker knows of.
    pub(super) open: Option<Waiting>,
    /// The pause that was just answered, which a snapshot may still show.
    pub(super) answered: Option<Waiting>,
    /// The digest of each artifact as it was in the last snapshot.
    snapshots: BTreeMap<String, String>,
    progress: Vec<Part>,
    /// The last message that came outside a status.
    aside: Vec<Part>,
    has_output: bool,
}

impl Relay {
    pub(super) fn translate(&mut self, event: StreamEvent) -> Vec<Event> {
        match event {
            // Only its status ends a task.
            StreamEvent::Message(message) => {
                self.aside.clone_from(&message.parts);
                vec![Event::Progress(message.parts)]
            }
            StreamEvent::StatusUpdate(update) => self.status(update.status),
            StreamEvent::ArtifactUpdate(update) => {
                self.has_output |= !update.artifact.is_blank();
                self.snapshots.remove(&update.artifact.artifact_id);
                vec![Event::Output(Chunk {
                    artifact: update.artifact,
                    append: update.append,
                    last: update.last_chunk,
                })]
            }
            StreamEvent::Task(task) => {
                let last = task.status.state == State::Completed;
                let artifacts = task.artifacts.into_iter().flatten();
                let mut events: Vec<_> =
                    artifacts.filter_map(|it| self.snapshot(it, last)).collect();
                events.extend(self.status(task.status));
                events
            }
        }
    }

    fn snapshot(&mut self, artifact: Artifact, last: bool) -> Option<Event> {
        self.has_output |= !artifact.is_blank();
        let digest = domain::digest(Json::of(&artifact).as_str());
        let unchanged =
            self.snapshots.insert(artifact.artifact_id.clone(), digest.clone()) == Some(digest);
        (!unchanged).then_some(Event::Output(Chunk { artifact, append: false, last }))
    }

    fn status(&mut self, status: Status) -> Vec<Event> {
        let waiting = Waiting::of(&status);
        // On an answer, the Python server takes the question off the status and leaves the rest.
        let is_leftover = status.message.is_none()
            && self.answered.as_ref().is_some_and(|it| it.since == status.timestamp);
        if waiting.is_some() && (waiting == self.open || waiting == self.answered || is_leftover) {
            return Vec::new();
        }
        let lapsed = std::mem::replace(&mut self.open, waiting.clone()).map(|_| Event::Lapsed);
        self.answered = None;
        let parts = status.message.map(|message| message.parts).unwrap_or_default();
        let events = match (status.state, waiting) {
            (state, Some(waiting)) => vec![pause(state, &waiting, parts)],
            (State::Completed, _) => self.completion(parts),
            (State::Failed, _) => vec![Event::failed(reason::ERROR)],
            (State::Rejected, _) => vec![Event::failed("The agent rejected the task.")],
            (State::Canceled, _) => vec![Event::Stopped],
            _ if parts.is_empty() || parts == self.progress => Vec::new(),
            _ => {
                self.progress.clone_from(&parts);
                vec![Event::Progress(parts)]
            }
        };
        lapsed.into_iter().chain(events).collect()
    }

    fn completion(&mut self, parts: Vec<Part>) -> Vec<Event> {
        let words = if parts.is_empty() { std::mem::take(&mut self.aside) } else { parts };
        match (words.is_empty(), self.has_output) {
            (true, _) => vec![Event::Done],
            (false, true) => vec![Event::DoneSaying(words)],
            // Some agents put their whole answer in their last words.
            (false, false) => whole_answer(words),
        }
    }
}

pub(super) fn whole_answer(parts: Vec<Part>) -> Vec<Event> {
    vec![Event::Output(Chunk::answer(parts)), Event::Done]
}

fn pause(state: State, waiting: &Waiting, mut parts: Vec<Part>) -> Event {
    // A gateway's request for a decision is never passed on as a question, or a peer that may not
    // approve here could answer it.
    let is_approval = state == State::AuthRequired || waiting.approval.is_some();
    parts.retain(|part| requested_id(part).is_none());
    if parts.is_empty() {
        parts.push(Part::text("The agent waits for an answer."));
    }
    let kind = if is_approval { PauseKind::Approval } else { PauseKind::Either };
    Event::Paused(Pause { kind, parts, token: Json::of(waiting).as_str().to_owned() })
}
