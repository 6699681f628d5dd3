//! Prepares a call of the backend, makes it, and arranges its retry.

use std::sync::Arc;
use std::time::Duration;

use domain::abilities::StopMethod;
use domain::config::Agent;
use domain::history::{self, Session, UnstoppedRun};
use domain::prompt::Prompt;
use domain::run::RunEvent;
use domain::step::Connection;
use domain::{Cause, ContinuationKind, Head, Phase, Refusal, WorkerId};
use futures_util::{StreamExt, stream};

use super::Runner;
use crate::ports::{Backend, Decided, Job, Resumption, RunEvents, Turn};
use crate::{Engine, Freshness, ServiceError, UpdateError};

/// How long a start waits for the stop of a run that an earlier task left behind.
const LEFTOVER_STOP_TIMEOUT: Duration = Duration::from_secs(5);

impl Runner<'_> {
    /// Takes the lease, and meanwhile reads what calling the backend needs.
    pub(super) async fn claim(&mut self) -> Result<(), UpdateError> {
        let (engine, agent, seen) = (self.engine, self.state.agent, self.log.head.clone());
        let id = WorkerId(engine.ports.random.id());
        let claim = engine.update(&mut self.log, |draft| {
            if draft.head.version != seen.version {
                return Err(Refusal::Overtaken);
            }
            draft.claim(id)?;
            // One write serves as both the lease and the record of intent.
            Ok(draft.now < draft.head.deadline() && draft.begin_call().is_ok())
        });
        let freshness = Freshness::AtLeast(self.revision);
        let credentials = self.worker.credentials(&seen.owner.tenant, agent, freshness);
        let reads = async { tokio::try_join!(credentials, session(engine, &seen, agent)) };
        let (has_recorded_intent, reads) = tokio::join!(claim, reads);
        let has_recorded_intent = has_recorded_intent?;

        self.state.claimed(id, &self.log, self.deadline, engine.now());
        match reads {
            Ok(read) => (self.credentials, self.state.session) = read,
            Err(error) => {
                self.commit(|draft| draft.could_not_prepare(has_recorded_intent)).await?;
                return Err(error.into());
            }
        }
        if has_recorded_intent {
            self.state.connection = Connection::AboutToCall;
        }
        Ok(())
    }

    /// Starts the run, or continues it after a pause.
    pub(super) fn call(&mut self) -> Option<RunEvents> {
        let (backend, log, session) = (self.backend(), &self.log, &self.state.session);
        let Phase::Calling(continuation) = &log.head.phase else { return None };
        let (message, request_metadata) = log.newest_message()?;
        let mut earlier = session.history.clone();
        if self.state.abilities.needs_history && continuation.is_some() {
            earlier.extend(history::of_task(log));
            earlier.pop();
        }
        let turn = Turn {
            prompt: Prompt::new(message, self.state.abilities.files),
            message: message.clone(),
            request_metadata: request_metadata.clone(),
            context: session.context.clone(),
            opens_context: log.head.origin.opens_context,
            history: history::bounded(earlier),
            seq: log.seq(),
        };
        let Some(continuation) = continuation else {
            return Some(start(backend, turn, session.unstopped_run.clone()));
        };
        let approval =
            log.approvals().pop().filter(|_| continuation.kind != ContinuationKind::Message);
        Some(backend.resume(Resumption {
            run: log.head.run.clone().unwrap_or_default(),
            handle: continuation.pause.handle.clone(),
            decided: approval.map(|it| Decided { resolution: it.resolution(), request: it.parts }),
            turn,
        }))
    }

    /// The retry is a new invocation, which has the whole of Lambda's time limit for the run.
    pub(super) async fn retry_later(
        &mut self,
        asked_delay: Option<Duration>,
        cause: Cause,
    ) -> Result<(), UpdateError> {
        self.hang_up();
        let cause = Box::new(cause.redacted(&self.secrets()));
        let delay =
            self.commit(|draft| draft.call_refused(asked_delay, Some(cause.clone()))).await?;
        let head = &self.log.head;
        let (attempts, status, code) = (head.attempts, cause.status, cause.code);
        tracing::info!(attempts, status, code, "the backend is busy or down");
        let delay = if head.cancel_requested { Duration::ZERO } else { delay };
        if self.state.may_sleep(delay, self.engine.now()) {
            tokio::time::sleep(delay).await;
            self.engine.wake(Job::run(head.key())).await;
        }
        Ok(())
    }
}

/// Read only before a call, and only if earlier tasks can have left anything.
async fn session(engine: &Engine, task: &Head, agent: &Agent) -> Result<Session, ServiceError> {
    let turns = if task.origin.keeps_history { agent.history_turns } else { 0 };
    let is_wanted = (turns > 0 || agent.backend.abilities().stop == StopMethod::ByRequest)
        && !task.origin.opens_context
        && matches!(task.phase, Phase::Ready(_));
    if is_wanted {
        engine.store.sessions.of(task, turns, engine.now()).await
    } else {
        Ok(Session::default())
    }
}

/// Starts a run. One that an earlier task could not stop is stopped first, since it may hold the
/// session. If that fails too, the start shows what is wrong.
fn start(backend: Arc<dyn Backend>, turn: Turn, unstopped_run: Option<UnstoppedRun>) -> RunEvents {
    let is_over = |event| {
        let goes_on =
            matches!(event, RunEvent::Output(_) | RunEvent::Progress(_) | RunEvent::Lapsed);
        std::future::ready(!goes_on)
    };
    let started = async move {
        if let Some(run) = unstopped_run {
            let stop = backend.clone().stop(run.id);
            _ = tokio::time::timeout(LEFTOVER_STOP_TIMEOUT, stop.any(is_over)).await;
        }
        backend.start(turn)
    };
    stream::once(started).flatten().boxed()
}
