//! What the stored task and the clock demand of the worker.

use std::time::Duration;

use backends::{Decided, Resumption, Turn};
use domain::abilities::Stop;
use domain::approval::{Decider, Decision, Verdict};
use domain::prompt::Prompt;
use domain::{Answer, Draft, Ending, Failure, Phase, history};
use store::{Job, UpdateError};

use super::Attendant;

/// How long a task that has ended waits for word that its run has stopped.
const STOP_PATIENCE: Duration = Duration::from_secs(60);
const WORKER_LOST: &str =
    "The gateway lost contact with the run and cannot tell how far it got. It was not run again.";

impl Attendant<'_> {
    /// Takes the next step that is owed, and says whether there was one.
    pub(super) async fn steer(&mut self) -> Result<bool, UpdateError> {
        let (task, now) = (&self.log.task, self.now());
        let listening = self.events.is_some();
        let wants_stop = task.phase == Phase::Stopping || task.cancel_requested;
        let in_call = matches!(task.phase, Phase::Calling(_));

        if !task.state.is_terminal() && now >= task.deadline() {
            self.abort(self.timed_out()).await?;
        } else if task.cancel_requested
            && (!task.may_be_alive() || listening && self.abilities.stop == Stop::ByHangingUp)
        {
            self.finish(Ending::Canceled).await?;
        } else if !listening && (in_call || task.phase == Phase::Running && !self.abilities.rejoins)
        {
            self.abort(WORKER_LOST).await?;
        } else if now >= self.leave_at && !in_call
            || now >= self.last_call_at && matches!(task.phase, Phase::Ready(_))
        {
            self.hand_over().await?;
        } else if now >= self.leave_at {
            self.abort("The run outlasted the gateway's time limit.").await?;
        } else if let Some(since) = self.stopping_since {
            if !task.state.is_terminal() || now < since + STOP_PATIENCE {
                return Ok(false);
            }
            self.abort("The agent did not confirm the stop.").await?;
        } else if wants_stop && !in_call {
            self.events = Some(self.backend.clone().stop(task.run.clone().unwrap_or_default()));
            self.stopping_since = Some(now);
        } else if matches!(task.phase, Phase::Ready(_)) {
            if self.commit(|draft| draft.begin_call().is_ok()).await? {
                self.call().await?;
            }
        } else if let Some((id, _)) =
            task.pending_approval().filter(|(_, deadline)| now >= *deadline)
        {
            let denial = Verdict::new(id, Decision::Deny);
            // Refused only if a decision came first.
            self.commit(|draft| draft.decide(&denial, Decider::Deadline, None).is_ok()).await?;
        } else if task.pause().is_some_and(|pause| !pause.needs_watching()) {
            self.events = None;
            self.commit(|draft| draft.park().is_ok()).await?;
        } else if !listening {
            let pause = task.pause().map(|pause| pause.token.clone());
            self.events =
                Some(self.backend.clone().rejoin(task.run.clone().unwrap_or_default(), pause));
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Makes the call whose intent this worker has just recorded.
    pub(super) async fn call(&mut self) -> Result<(), UpdateError> {
        // If recording it took long, another worker may have failed the task meanwhile.
        while self.holds_lease() && self.now() >= self.renew_at() {
            self.commit(Draft::renew).await?;
        }
        let (Phase::Calling(reply), Some((message, request_metadata))) =
            (&self.log.task.phase, self.log.newest_message())
        else {
            return Ok(());
        };
        let mut lines = self.session.history.clone();
        if self.abilities.needs_history && reply.is_some() {
            lines.extend(history::of_task(self.log));
            lines.pop();
        }
        let turn = Turn {
            prompt: Prompt::new(message, self.abilities.files),
            message: message.clone(),
            request_metadata: request_metadata.clone(),
            context: self.session.context.clone(),
            opens_context: self.log.task.origin.opens_context,
            history: history::bounded(lines),
            seq: self.log.seq(),
        };
        let backend = self.backend.clone();
        self.called_at = self.now();
        self.events = Some(match reply {
            None => backends::start(backend, turn, self.session.unstopped_run.clone()),
            Some(reply) => backend.resume(Resumption {
                run: self.log.task.run.clone().unwrap_or_default(),
                token: reply.pause.token.clone(),
                decided: self
                    .log
                    .approvals()
                    .pop()
                    .filter(|_| reply.answer != Answer::Message)
                    .map(|approval| Decided {
                        resolution: approval.resolution(),
                        request: approval.parts,
                    }),
                turn,
            }),
        });
        Ok(())
    }

    async fn hand_over(&mut self) -> Result<(), UpdateError> {
        self.events = None;
        self.commit(Draft::hand_over).await?;
        tracing::info!("handing the task to another invocation");
        self.worker.store.wake(Job::run(self.log.task.key())).await;
        Ok(())
    }

    fn timed_out(&self) -> Failure {
        let task = &self.log.task;
        match task.phase {
            Phase::Ready(_) | Phase::Calling(_) if task.attempts > 0 => {
                let reason = "The agent was busy or could not be reached until the task timed out.";
                Failure::from(reason).because(self.log.cause().cloned().unwrap_or_default())
            }
            _ if self.now() >= task.ends_by => "The task reached its maximum age.".into(),
            _ => "The agent did not finish in time.".into(),
        }
    }
}
