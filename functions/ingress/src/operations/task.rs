//! GetTask, CancelTask and SubscribeToTask.

use std::time::Duration;

use domain::{Refusal, Task};
use protocol::{Error, ErrorKind, State, TaskQuery};
use store::UpdateError;

use super::follow::{self, Until};
use super::{Answer, Outcome, refused};
use crate::call::Exchange;
use crate::response::KEEP_ALIVE;

/// How long a cancel waits for the backend to stop before it returns the working task.
const CANCEL_PATIENCE: Duration = Duration::from_secs(30);

impl Exchange {
    pub(super) async fn get(&mut self, query: &TaskQuery) -> Result<Answer, Error> {
        let log = self.task(&query.id).await?;
        self.store().nudge(&log.task).await;
        Ok(Answer::Task(log.view(self.shown(query.history_length))))
    }

    pub(super) async fn cancel(&mut self, query: &TaskQuery) -> Result<Outcome, Error> {
        let mut log = self.task(&query.id).await?;
        let stop = self.call.config.stop_of(&log.task.agent);
        let ended = || ErrorKind::TaskNotCancelable.because("The task has already ended");
        self.store().update(&mut log, |draft| draft.cancel(stop)).await.map_err(
            |error| match error {
                UpdateError::Refused(Refusal::Ended) => ended(),
                other => refused(other),
            },
        )?;
        tracing::info!(task = %log.task.id, "a cancel was requested");

        // Until the first byte is due, the answer can still be a refusal.
        let is_decided = |task: &Task| !task.is_being_canceled();
        let log = follow::until(&self.call, log, self.call.received + KEEP_ALIVE, is_decided).await;
        let shown = self.shown(None);
        match log.task.state {
            State::Canceled => Ok(Answer::Task(log.view(shown)).into()),
            state if state.is_terminal() => Err(ended()),
            _ if !log.task.cancel_requested => Err(refused(Refusal::Unstoppable.into())),
            _ => {
                let wait = follow::wait(self.call.clone(), log, CANCEL_PATIENCE, is_decided);
                Ok(Outcome::Later(Box::pin(async move { Answer::Task(wait.await.view(shown)) })))
            }
        }
    }

    pub(super) async fn subscribe(&mut self, query: &TaskQuery) -> Result<Outcome, Error> {
        let log = self.task(&query.id).await?;
        let resumes_at = follow::last_event_id(&self.call)?;
        if resumes_at.is_some_and(|seq| seq > log.seq()) {
            return Err(Error::invalid("Last-Event-ID", "the task has no such event"));
        }
        let has_missed_some = resumes_at.is_some_and(|seq| log.has_status_after(seq));
        if log.task.state.is_terminal() && !has_missed_some {
            return Err(refused(Refusal::Ended.into()));
        }
        Ok(follow::stream(self.stream_slot().await?, log, self.shown(None), Until::Ended))
    }
}
