//! How a task ends, whatever its backend.

use backends::reason;
use domain::abilities::Stop;
use domain::history::SessionChange;
use domain::{Draft, Ending, Failure};
use protocol::Part;
use store::UpdateError;

use super::Attendant;
use super::listen::STATUS_BYTES;

impl Attendant<'_> {
    /// The one rule for COMPLETED: the backend reports success, and the peer has an answer.
    pub(super) async fn complete(
        &mut self,
        mut closing_words: Vec<Part>,
    ) -> Result<(), UpdateError> {
        if !self.output.has_answer() && !self.abilities.may_say_nothing {
            return self.fail(reason::EMPTY.into()).await;
        }
        if self.output.is_repeated_by(&closing_words) {
            closing_words.clear();
        }
        if Part::memory(&closing_words) > STATUS_BYTES {
            return self.fail("The agent's closing message is too large.".into()).await;
        }
        self.finish(Ending::Completed(closing_words)).await
    }

    /// Fails the task when its run is known to be over.
    pub(super) async fn fail(&mut self, failure: Failure) -> Result<(), UpdateError> {
        let ending = self.failed(failure);
        self.finish(ending).await
    }

    /// Ends the task when its run is known to be over.
    pub(super) async fn finish(&mut self, ending: Ending) -> Result<(), UpdateError> {
        self.events = None;
        self.output.finish_artifacts();
        self.commit(|draft| {
            draft.end(ending.clone(), false);
            draft.settle();
        })
        .await
    }

    /// Fails the task although its run may be alive, which then owes the backend a stop. If no
    /// stop is ever confirmed, that is left to the session's next task.
    pub(super) async fn abort(&mut self, failure: impl Into<Failure>) -> Result<(), UpdateError> {
        (self.events, self.stopping_since) = (None, None);
        let failure = failure.into();
        tracing::warn!(reason = failure.reason, "giving up on the run");
        let ending = self.failed(failure);
        let task = &self.log.task;
        if task.state.is_terminal() {
            if task.is_on_last_stop() {
                self.change_session(SessionChange::UnstoppedRun(Some(
                    task.run.clone().unwrap_or_default(),
                )));
            }
            return self.commit(Draft::stop_unconfirmed).await;
        }
        self.output.finish_artifacts();
        let abilities = self.abilities;
        self.commit(|draft| {
            let can_stop = abilities.stop == Stop::ByRequest
                && (draft.task.run.is_some() || abilities.stops_without_id);
            draft.end(ending.clone(), can_stop && draft.task.may_be_alive());
        })
        .await
    }

    /// Logs the failure, and keeps its cause from the peer unless the operator has said otherwise.
    fn failed(&self, failure: Failure) -> Ending {
        let mut failure = failure.redacted(&self.secrets);
        let (status, code) =
            failure.cause.as_ref().map(|it| (it.status, it.code.as_deref())).unwrap_or_default();
        tracing::warn!(status, code, "the run failed");
        if self.agent.show_failures {
            failure.reason = failure.to_string();
        }
        Ending::Failed(failure)
    }
}
