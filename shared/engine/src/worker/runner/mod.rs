//! Runs one task: asks [`next_step`] what to do, does it, and asks again.
//!
//! A server has thousands of these, which mostly listen. So the large futures of other steps are boxed.

mod call;
mod claim;

use std::sync::Arc;
use std::time::Duration;

use domain::approval::Decider;
use domain::history::{SessionChange, UnstoppedRun};
use domain::limits::OUTPUT_BYTES;
use domain::run::RunEvent;
use domain::step::{Connection, Step, WorkerState, next_step};
use domain::trace::Span;
use domain::{
    Draft, Ending, Failure, Head, Log, LogEvent, Phase, Refusal, TaskKey, Time, WorkerId,
};
use futures_util::StreamExt;
use futures_util::future::OptionFuture;

use super::session::TurnRecording;
use super::{Reporter, Worker};
use crate::config::TaskAgent;
use crate::ports::{Backend, Caller, Credentials, Job, JustCreated, RunEvents};
use crate::store::ExtraWrite;
use crate::update::{Change, Update};
use crate::watch::TaskWatch;
use crate::{Engine, UpdateError};

impl Worker {
    pub(super) async fn run(
        &self,
        key: &TaskKey,
        new: Option<Box<JustCreated>>,
        mut reporter: Reporter,
        deadline: Time,
    ) -> Result<(), UpdateError> {
        let engine = &self.engine;
        let log = match new.map(|it| *it) {
            Some(JustCreated { log, config_read_at }) => {
                engine.config_was_current(&key.tenant, log.head.origin.revision, config_read_at);
                Some(log)
            }
            None => engine.open(key).await?,
        };
        log.iter().for_each(|log| reporter.begin_after(log));
        let Some(mut log) = log.filter(|log| log.head.may_be_claimed(engine.now())) else {
            return Ok(());
        };
        tracing::Span::current().record("peer", log.head.owner.peer.as_str());
        let Some(agent) = engine.agent_of(&log.head).await? else {
            return fail_without_backend(engine, &mut log, claim::AGENT_IS_GONE).await;
        };
        let mut runner = Runner {
            worker: self,
            engine,
            watch: TaskWatch::new(engine, key.id),
            log,
            state: WorkerState::new(&agent.newest),
            agent: &agent,
            deadline,
            reporter,
            claim_to_announce: None,
            turn_recording: None,
            credentials: Credentials::default(),
            backend: None,
            events: None,
            backend_span: None,
        };
        let outcome = runner.run().await;
        runner.hang_up();
        engine.record_spans(runner.backend_span.map(|span| span.with_ending(&runner.log.head)));
        outcome
    }
}

/// One worker's time with one task.
struct Runner<'a> {
    worker: &'a Worker,
    engine: &'a Engine,
    log: Log,
    watch: TaskWatch,
    state: WorkerState<'a>,
    agent: &'a TaskAgent,
    /// When the invocation is cut off.
    deadline: Time,
    reporter: Reporter,
    claim_to_announce: Option<Box<Change>>,
    turn_recording: Option<TurnRecording>,
    /// Read with the claim.
    credentials: Credentials,
    backend: Option<Arc<dyn Backend>>,
    /// What the backend is saying. Dropping it hangs up.
    events: Option<RunEvents>,
    /// From its first call of the backend to the end of its last.
    backend_span: Option<Box<Span>>,
}

impl Runner<'_> {
    async fn run(&mut self) -> Result<(), UpdateError> {
        let claimed = self.take_steps(|state| state.lease_id.is_some()).await;
        self.reporter.report_claim(&self.log);
        // Waking the next in the queue must not hold up this task's call.
        let engine = self.engine;
        let announce = OptionFuture::from(
            self.claim_to_announce.take().map(|it| Box::pin(engine.announce(*it))),
        );
        let rest = async {
            claimed?;
            self.take_steps(|state| state.lease_id.is_none()).await
        };
        tokio::join!(biased; rest, announce).0
    }

    /// Until the step is to leave, or the worker `is_done`.
    async fn take_steps(
        &mut self,
        is_done: fn(&WorkerState<'_>) -> bool,
    ) -> Result<(), UpdateError> {
        let mut event = None;
        while !is_done(&self.state) {
            let now = self.engine.now();
            if event.is_some() {
                self.state.heard(now);
            }
            self.state.host_is_stopping = self.engine.is_stopping();
            let step = next_step(&self.log, &self.state, event.take(), now);
            if matches!(step, Step::Leave) {
                break;
            }
            let (version, had_begun) = (self.log.head.version, self.log.head.has_begun());
            match self.carry_out(step, now).await {
                Ok(next) => event = next,
                // The task changed between the look and the claim, so look again. If another worker
                // has begun it, this job is a late copy, and may have read the wrong agent.
                Err(UpdateError::Refused(_))
                    if self.state.lease_id.is_none()
                        && self.log.head.version > version
                        && self.log.head.has_begun() == had_begun => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Returns an event that the next step is to handle, if there is one.
    async fn carry_out(&mut self, step: Step, now: Time) -> Result<Option<RunEvent>, UpdateError> {
        let abilities = self.state.abilities;
        match step {
            Step::Leave | Step::Ignore => {}
            Step::Claim => Box::pin(self.claim(false)).await?,
            Step::ClaimInTurn => Box::pin(self.claim(true)).await?,
            Step::WaitForHolder => Box::pin(self.wait_for_holder()).await?,
            Step::FailWithoutBackend(reason) => {
                fail_without_backend(self.engine, &mut self.log, reason).await?
            }

            Step::RecordIntent => {
                Box::pin(self.read_key_again()).await;
                // If the task is already calling, a try that reported failure did happen.
                self.commit(|draft| _ = draft.begin_call()).await?;
                if matches!(self.log.head.phase, Phase::Calling(_)) {
                    self.state.connection = Connection::AboutToCall;
                }
            }
            Step::Call => {
                self.events = self.call();
                self.state.connection = Connection::Following { since: now };
            }
            Step::Rejoin => {
                let run = self.log.head.run.clone().unwrap_or_default();
                let pause = self.log.head.pause().map(|pause| pause.handle.clone());
                self.events = Some(self.backend().rejoin(run, pause));
                self.state.connection = Connection::Following { since: now };
            }
            Step::Stop => {
                Box::pin(self.read_key_again()).await;
                self.events = Some(self.backend().stop(self.log.head.run.clone()));
                self.state.connection = Connection::Stopping { since: now };
            }
            Step::Listen { until } => return Ok(self.listen(until - now).await),

            Step::RenewLease => {
                self.commit_with(Vec::new(), Draft::renew).await?;
                self.state.has_just_renewed = true;
            }
            Step::StoreOutput => {
                let output = self.state.take_due_output(now);
                self.commit_with(output, |_| {}).await?;
            }
            Step::RefreshTask => {
                if let Err(error) = self.watch.refresh(self.engine, &mut self.log).await {
                    tracing::warn!(%error, "could not look at the task");
                }
                self.reporter.report(&self.log);
                self.state.used_store(&self.log.head, now, self.engine.now());
                self.state.refreshed(self.engine.now());
            }
            Step::ClearRetryStatus(event) => {
                self.commit(Draft::clear_retry_status).await?;
                return Ok(event);
            }

            Step::RecordRun(run) => {
                if self.state.session.unstopped_run.take().is_some() {
                    self.state.change_session(SessionChange::ForgetUnstoppedRun);
                }
                self.commit(|draft| draft.record_run(run.clone())).await?;
            }
            Step::ChangeSession(change) => self.state.change_session(change),
            Step::BufferOutput(chunk) => match self.state.output.push(chunk) {
                Ok(()) => self.state.buffered(now),
                Err(_) => {
                    let mib = OUTPUT_BYTES >> 20;
                    let reason = format!("The agent's output passed the limit of {mib} MiB.");
                    return Ok(Some(RunEvent::lost(&reason)));
                }
            },
            Step::BufferProgress(parts) => self.state.output.progress(parts),

            Step::NoteTokens(tokens) => self.state.tokens = Some(tokens),
            Step::ReadPeer(request) => {
                // In doubt, the operator decides.
                let Head { owner, agent, .. } = &self.log.head;
                let peer = self.engine.store.peers.of_owner(owner).await.ok().flatten();
                self.state.peer_may_approve =
                    Some(peer.is_some_and(|peer| peer.settings.may_approve.contains(agent)));
                return Ok(Some(RunEvent::Paused(request)));
            }
            Step::Pause { request, policy, finishes_artifacts } => {
                self.state.peer_may_approve = None;
                if finishes_artifacts {
                    self.state.output.finish_artifacts();
                }
                let tokens = self.state.tokens.take();
                self.commit(|draft| {
                    draft.add_tokens(tokens);
                    draft.pause(&request, policy, abilities)
                })
                .await?;
                if let Some((approval, _)) = self.log.head.pending_approval() {
                    tracing::info!(approval, "an approval waits");
                }
            }
            Step::RecordLapse => self.commit(Draft::record_lapse).await?,
            // Refused only if a decision came first.
            Step::Deny(denial) => {
                self.commit(|draft| _ = draft.decide(&denial, Decider::Deadline)).await?;
            }
            Step::ReleasePaused => {
                self.hang_up();
                self.commit(|draft| _ = draft.release_paused()).await?;
            }
            Step::RetryLater { asked_delay, cause } => self.retry_later(asked_delay, cause).await?,
            Step::HandOver => {
                self.hang_up();
                self.commit(Draft::hand_over).await?;
                tracing::info!("handing the task to another worker");
                self.engine.wake(Job::run(self.log.head.key())).await;
            }

            Step::Finish(ending) => {
                let ending = match ending {
                    Ending::Failed(failure) => Ending::Failed(self.redact_and_log(failure)),
                    ending => ending,
                };
                self.end(|draft| draft.finish(ending.clone())).await?;
            }
            Step::FailAndStopRun(failure) => {
                tracing::warn!(reason = failure.reason, "giving up on the run");
                let failure = self.redact_and_log(failure);
                self.end(|draft| draft.fail_and_stop_run(failure.clone(), abilities)).await?;
            }
            Step::WithdrawCancel => {
                self.hang_up();
                self.commit(Draft::withdraw_cancel).await?;
            }
            Step::RecordUnconfirmedStop(failure) => {
                self.hang_up();
                tracing::warn!(reason = failure.reason, "giving up on the run");
                self.redact_and_log(failure);
                // The session's next task tries once more.
                if self.log.head.is_on_last_stop() {
                    let run = UnstoppedRun { id: self.log.head.run.clone() };
                    self.state.change_session(SessionChange::RememberUnstoppedRun(run));
                }
                self.commit(Draft::record_unconfirmed_stop).await?;
            }
            Step::Settle => self.commit(Draft::settle).await?,
        }
        Ok(None)
    }

    /// The backend's next event, if it comes within `timeout` and before a notice of a change.
    async fn listen(&mut self, timeout: Duration) -> Option<RunEvent> {
        self.state.has_just_renewed = false;
        let next = match &mut self.events {
            Some(events) => tokio::select! {
                biased;
                next = tokio::time::timeout(timeout, events.next()) => next.ok()?,
                () = self.watch.news(&self.log) => {
                    self.state.learned_of_change();
                    return None;
                }
            },
            None => None,
        };
        Some(next.unwrap_or_else(|| RunEvent::lost("The agent's answer ended early.")))
    }

    /// Stores the rest of the output with a change that ends the task.
    async fn end(&mut self, mut change: impl FnMut(&mut Draft)) -> Result<(), UpdateError> {
        self.hang_up();
        self.state.output.finish_artifacts();
        let recording = OptionFuture::from(self.turn_recording.take().map(|it| it.succeeded()));
        let has_recorded_turn = recording.await == Some(true);
        self.reporter.report_ending();
        let tokens = self.state.tokens.take();
        let output_bytes =
            self.state.abilities.reports_tokens.then(|| self.state.output.output_bytes());
        self.commit(|draft| {
            draft.add_tokens(tokens);
            draft.head.unrecorded_turn.take_if(|_| has_recorded_turn);
            change(draft);
            draft.estimate_tokens(output_bytes.unwrap_or(0));
        })
        .await
    }

    /// Stores the buffered output and `change` together, if this worker still has the lease.
    async fn commit<T>(&mut self, change: impl FnMut(&mut Draft) -> T) -> Result<T, UpdateError> {
        let output = self.state.output.take();
        self.commit_with(output, change).await
    }

    async fn commit_with<T>(
        &mut self,
        output: Vec<LogEvent>,
        mut change: impl FnMut(&mut Draft) -> T,
    ) -> Result<T, UpdateError> {
        let id = self.state.lease_id.ok_or(Refusal::Overtaken)?;
        let (seq, began) = (self.log.seq(), self.engine.now());
        let session_changes = self.state.take_session_changes();
        let extra = (!session_changes.is_empty()).then_some(ExtraWrite::Session(&session_changes));
        // Nobody else may have the run's answer, so this lasts through an outage.
        let update =
            Update::new(self.engine).until(self.deadline).commit(&mut self.log, extra, |draft| {
                draft.check_lease(id)?;
                draft.append(&output);
                Ok(change(draft))
            });
        let (result, change) = Box::pin(update).await?;
        self.reporter.report(&self.log);
        Box::pin(self.engine.announce(change)).await;
        self.state.used_store(&self.log.head, began, self.engine.now());
        if !output.is_empty() {
            self.state.stored_output(began, self.engine.now());
        }
        // Getting the next number in the log proves that nobody else wrote.
        if self.log.seq() > seq {
            self.state.refreshed(self.engine.now());
        }
        Ok(result)
    }

    fn backend(&mut self) -> Arc<dyn Backend> {
        let (engine, config, task) = (self.engine, &self.state.agent.backend, &self.log.head);
        if engine.ports.traces.is_some() && self.backend_span.is_none() {
            let span =
                Span::of_backend(task, config.name(), engine.random() as u64 | 1, engine.now());
            self.backend_span = span.map(Box::new);
        }
        let open = || {
            let mut caller = Caller::of(task);
            let own = self.backend_span.as_ref().map(|span| span.context.to_string());
            caller.traceparent = own.or(caller.traceparent);
            self.worker.ports.backends.open(config, &self.credentials, caller)
        };
        self.backend.get_or_insert_with(open).clone()
    }

    fn hang_up(&mut self) {
        if let (Some(_), Some(span)) = (self.events.take(), &mut self.backend_span) {
            span.end = self.engine.now();
        }
        self.state.connection = Connection::Closed;
    }

    /// What to hide in the backend's words.
    fn secrets(&self) -> Vec<String> {
        self.credentials.secrets(&self.state.agent.backend)
    }

    /// Logs the failure, and keeps its cause from the peer unless the operator has said otherwise.
    fn redact_and_log(&self, failure: Failure) -> Failure {
        let mut failure = failure.redacted(&self.secrets());
        let code = failure.cause.as_ref().and_then(|cause| cause.code.as_deref());
        tracing::warn!(status = failure.status(), code, "the run failed");
        if self.state.agent.show_failures {
            failure.reason = failure.to_string();
        }
        failure
    }
}

/// Ends a task whose backend cannot be called at all, not even to stop it.
async fn fail_without_backend(
    engine: &Engine,
    log: &mut Log,
    reason: &str,
) -> Result<(), UpdateError> {
    let (id, had_begun) = (WorkerId(engine.ports.random.id()), log.head.has_begun());
    let fail = |draft: &mut Draft| {
        // A late job must not end a task whose run it knows nothing of.
        if draft.head.has_begun() != had_begun {
            return Err(Refusal::Overtaken);
        }
        draft.claim(id).map(|()| draft.finish(Ending::Failed(reason.into())))
    };
    Box::pin(engine.update(log, fail)).await
}
