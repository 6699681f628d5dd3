//! GetTask, CancelTask and SubscribeToTask.

use domain::limits::KEEP_ALIVE;
use domain::{CancelOutcome, Pace, Refusal};
use futures_util::FutureExt;
use protocol::{Error, ErrorKind, TaskQuery};

use super::wait::ClosesAt;
use super::{Handler, Outcome, Reply};
use crate::follow::{CANCEL_WAIT, cancel_has_outcome};
use crate::{Interest, UpdateError};

impl Handler {
    pub(super) async fn get(&mut self, query: &TaskQuery) -> Result<Reply, Error> {
        let mut log = self.task(&query.id).await?;
        let view = self.view_options(query.history_length);
        self.engine().wake_if_overdue(&log.head).await;
        self.engine().raise_pace(&mut log, self.pace(Pace::Polled)).await;
        self.fill(&mut log, view).await?;
        Ok(Reply::Task(log.view(view)))
    }

    pub(super) async fn cancel(&mut self, query: &TaskQuery) -> Result<Outcome, Error> {
        let log = self.task(&query.id).await?;
        let (request, view) = (&self.request, self.view_options(None));
        let has_ended = || ErrorKind::TaskNotCancelable.because("The task has already ended");
        // Until the first byte is due, the reply can still be a refusal.
        let deadline = request.within_limit(request.received + KEEP_ALIVE);
        let mut follower = request.follower(log, Interest::Outcome);
        match follower.cancel(&request.peer.config, None, deadline).await {
            Err(UpdateError::Refused(Refusal::Ended)) => return Err(has_ended()),
            outcome => _ = outcome?,
        }
        let mut log = follower.log;
        match log.head.cancel_outcome() {
            CancelOutcome::EndedOtherwise => return Err(has_ended()),
            CancelOutcome::Declined => return Err(Refusal::Unstoppable.into()),
            CancelOutcome::Canceled | CancelOutcome::Pending => self.fill(&mut log, view).await?,
        }
        if cancel_has_outcome(&log.head) {
            return Ok(Reply::Task(log.view(view)).into());
        }
        let wait = request.clone().wait((log, None), view, CANCEL_WAIT, cancel_has_outcome);
        Ok(Outcome::Later(wait.map(move |log| Reply::Task(log.view(view))).boxed()))
    }

    pub(super) async fn subscribe(&mut self, query: &TaskQuery) -> Result<Outcome, Error> {
        let mut log = self.task(&query.id).await?;
        let resumes_after = self.request.options.resumes_after.clone()?;
        if resumes_after.is_some_and(|seq| seq > log.seq()) {
            return Err(Error::invalid("Last-Event-ID", "the task has no such event"));
        }
        let has_missed_some = resumes_after.is_some_and(|seq| log.has_status_after(seq));
        if log.head.state.is_terminal() && !has_missed_some {
            return Err(Refusal::Ended.into());
        }
        let view = self.view_options(None);
        if resumes_after.is_none() {
            self.fill(&mut log, view).await?;
        }
        let slot = self.open_stream(log.head.id).await?;
        // On a copy, since what the update learns of must come as events.
        if log.head.is_slower_than(self.pace(Pace::Followed)) {
            self.engine().raise_pace(&mut log.clone(), Pace::Followed).await;
        }
        Ok(slot.stream((log, None), view, ClosesAt::End))
    }
}
