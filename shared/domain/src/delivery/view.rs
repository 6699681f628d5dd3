//! A task as one A2A object, for a poll or the reply to a send.

use protocol::{Dialect, Message, Metadata, Status};

use super::{Delivery, Feed};
use crate::{Head, Log, LogEvent};

/// How much of a task to show.
#[derive(Clone, Copy, Debug)]
pub struct ViewOptions {
    /// The newest messages; all if unset.
    pub history: Option<usize>,
    pub artifacts: bool,
    pub delivery: Delivery,
    pub dialect: Dialect,
}

impl ViewOptions {
    /// With every message and artifact.
    pub fn all(delivery: Delivery, dialect: Dialect) -> Self {
        Self { history: None, artifacts: true, delivery, dialect }
    }
}

impl Log {
    /// The task as a peer that polls it sees it.
    pub fn view(&self, options: ViewOptions) -> protocol::Task {
        let mut view = self.head.bare_view(self.status());
        if options.history != Some(0) {
            view.history = self.conversation();
            keep_newest(&mut view.history, options);
        }
        view.artifacts = options
            .artifacts
            .then(|| Feed::after(self, self.seq(), options.delivery).artifacts(self));
        for entry in &self.entries {
            if let LogEvent::Notes(notes) = &entry.event {
                view.metadata.extend(notes.clone());
            }
        }
        // The frameworks that would take closing words for the answer all speak 0.3.
        if let (Some(output), Dialect::V03) = (&view.artifacts, options.dialect) {
            options.delivery.move_closing_words(&mut view.status, &mut view.metadata, output);
            self.head.repeat_answer_as_data(&mut view.status, output);
            // When it polls, CrewAI reads only the history.
            if self.head.origin.accepts_only_json {
                end_history_with_status(&mut view, options);
            }
        }
        view
    }

    /// The task as it goes out in reply to a send, in a stream or to a webhook.
    pub fn view_for_send(&self, options: ViewOptions) -> protocol::Task {
        let mut view = self.view(options);
        options.delivery.move_progress(&mut view.status, &mut view.metadata);
        // Without artifacts, Agent Framework takes the last message for the answer: the peer's own.
        if view.artifacts.as_ref().is_some_and(Vec::is_empty) {
            end_history_with_status(&mut view, options);
        }
        view
    }
}

impl Head {
    /// The task with no history or artifacts. Without a `status`, it has the head's.
    pub fn bare_view(&self, status: Option<Status>) -> protocol::Task {
        let of_head = Status { state: self.state, message: None, timestamp: Some(self.status_at) };
        protocol::Task {
            id: self.id.to_string(),
            context_id: self.context.to_string(),
            status: status.unwrap_or(of_head),
            artifacts: None,
            history: Vec::new(),
            metadata: Metadata::new(),
        }
    }
}

fn end_history_with_status(view: &mut protocol::Task, options: ViewOptions) {
    if view.status.state.is_terminal() && view.history.last() != view.status.message.as_ref() {
        view.history.extend(view.status.message.clone());
        keep_newest(&mut view.history, options);
    }
}

fn keep_newest(history: &mut Vec<Message>, options: ViewOptions) {
    history.drain(..options.history.map_or(0, |kept| history.len().saturating_sub(kept)));
}
