//! What a worker does next. [`next_step`] decides, and the engine's runner only carries steps out.

mod worker;

use std::time::Duration;

use protocol::Part;

pub use self::worker::{Connection, WorkerState};
use crate::abilities::StopMethod;
use crate::approval::{Decision, Verdict};
use crate::history::SessionChange;
use crate::limits::{CLOCK_SKEW, CONNECT_TIMEOUT, LOG_BYTES, MAX_CLAIMS};
use crate::output::Chunk;
use crate::run::{EMPTY_ANSWER, PauseRequest, PauseRequestKind, RunEvent};
use crate::usage::ModelTokens;
use crate::{Cause, Ending, Failure, Head, Log, PausePolicy, Phase, Time};

/// How long a task that has ended waits for word that its run has stopped.
const STOP_TIMEOUT: Duration = Duration::from_secs(60);
/// A run's id and a pause's handle go in the head, which must stay small.
const HANDLE_BYTES: usize = 2048;
const STATUS_BYTES: usize = 1 << 20;
const WORKER_LOST: &str =
    "The gateway lost contact with the run and cannot tell how far it got. It was not run again.";

/// One thing for a worker to do.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// End this job. Nothing is owed just now, or another worker has the task.
    Leave,
    /// Take the lease.
    Claim,
    /// If it is the task's turn, take its slots and the lease, and record the intent to call, all
    /// in one write. Otherwise leave it waiting. A decision's task has kept its slots.
    ClaimInTurn,
    /// Give the holder of an expired lease a moment more. It may only have been cut off from the
    /// store, and nobody else can get its run's answer.
    WaitForHolder,
    /// Fail the task without calling its backend, not even to stop a run.
    FailWithoutBackend(&'static str),

    /// Record the intent to call the backend.
    RecordIntent,
    /// Make that call: start the run, or continue it after a pause.
    Call,
    /// Follow a run that this worker is not connected to.
    Rejoin,
    /// Ask the backend to stop the run, and follow it to its end.
    Stop,
    /// Wait for the backend's next event.
    Listen { until: Time },

    /// Extend the lease.
    RenewLease,
    /// Write the buffered output to the log.
    StoreOutput,
    /// Read the task again, to learn of a cancel or a decision.
    RefreshTask,
    /// Withdraw the status that says that the call is being retried. The event is still to handle.
    ClearRetryStatus(Option<RunEvent>),

    /// Store the backend's id for the run.
    RecordRun(String),
    /// Keep something for the session's later tasks. It is stored with the next write.
    ChangeSession(SessionChange),
    /// Keep output in memory until the next write.
    BufferOutput(Chunk),
    /// The same for a status that says what the agent is doing.
    BufferProgress(Vec<Part>),
    /// Keep the run's model tokens until it pauses or ends. A worker that takes over hears of them
    /// again, so they are stored only then.
    NoteTokens(ModelTokens),
    /// Drop an event that changes nothing.
    Ignore,

    /// Look up whether the peer may approve. The request is still to handle.
    ReadPeer(PauseRequest),
    /// Store the pause, and tell the operator of an approval. With `finishes_artifacts`, the
    /// output so far is marked complete, so that the peer gets it with the question.
    Pause { request: PauseRequest, policy: PausePolicy, finishes_artifacts: bool },
    /// The backend stopped waiting before an answer or a decision reached it.
    RecordLapse,
    /// Deny an approval whose deadline has passed.
    Deny(Verdict),
    /// Give up the lease until the pause gets its answer or decision.
    ReleasePaused,
    /// Give up the lease, and have the call made again after a delay.
    RetryLater { asked_delay: Option<Duration>, cause: Cause },
    /// Give up the lease, and wake a worker that has more time.
    HandOver,

    /// End the task. Its run is known to be over.
    Finish(Ending),
    /// Fail the task although its run may be alive, which then owes the backend a stop.
    FailAndStopRun(Failure),
    /// The backend declines a cancel, so the run goes on.
    WithdrawCancel,
    /// The stop of an ended task's run was not confirmed. Try again later, or give up.
    RecordUnconfirmedStop(Failure),
    /// An ended task's run cannot be stopped, so nothing more is owed.
    Settle,
}

/// The next step, given the stored task, what the worker has done so far, what the backend has
/// just said (if anything) and the time.
pub fn next_step(log: &Log, worker: &WorkerState<'_>, event: Option<RunEvent>, now: Time) -> Step {
    let head = &log.head;
    match (worker.lease_id, event) {
        (None, _) if worker.waits_behind_another => Step::Leave,
        (None, _) => before_claim(head, worker, now),
        // An overtaken worker leaves for good: its invocation may be nearly spent.
        (Some(id), _) if !head.is_held_by(id) => Step::Leave,
        (_, Some(event)) => on_event(log, worker, event),
        (_, None) => upkeep(log, worker, now)
            .or_else(|| forced_end(log, worker, now))
            .or_else(|| owed(head, worker, now))
            .unwrap_or_else(|| Step::Listen { until: worker.next_upkeep(log) }),
    }
}

/// Whether the task needs a worker now.
fn before_claim(head: &Head, worker: &WorkerState<'_>, now: Time) -> Step {
    let is_due = now + CLOCK_SKEW >= head.wake_at;
    let is_retry_too_early = head.attempts > 0 && !is_due && !head.waits();
    let is_tied_to_holder = matches!(head.phase, Phase::Calling(_))
        || (head.phase == Phase::Running && !worker.abilities.rejoins);
    match &head.phase {
        _ if !head.may_be_claimed(now) => Step::Leave,
        _ if head.claims >= MAX_CLAIMS => {
            Step::FailWithoutBackend("The task was picked up too many times.")
        }
        _ if head.lease.is_some()
            && is_tied_to_holder
            && !worker.has_waited_for_holder(head, now) =>
        {
            Step::WaitForHolder
        }
        // That lease has expired, so its worker is dead.
        _ if head.lease.is_some() => Step::Claim,
        Phase::Stopping if is_retry_too_early => Step::Leave,
        _ if head.cancel_requested || now >= head.deadline() => Step::Claim,
        Phase::Ready(_) if is_retry_too_early => Step::Leave,
        Phase::Ready(_) => Step::ClaimInTurn,
        Phase::Paused(pause) if !is_due && !pause.needs_watching() => Step::Leave,
        _ => Step::Claim,
    }
}

/// What keeps the lease, the log and the worker's copy of the task current.
fn upkeep(log: &Log, worker: &WorkerState<'_>, now: Time) -> Option<Step> {
    let head = &log.head;
    let must_renew = now >= WorkerState::renew_at(head);
    let was_taken = |since| now > since + CONNECT_TIMEOUT + worker::REFRESH_EVERY;
    Some(match worker.connection {
        // If recording the intent took long, another worker may have failed the task.
        Connection::AboutToCall if must_renew => Step::RenewLease,
        Connection::AboutToCall => Step::Call,
        // With a very slow store, one renewal would be due as the last ends, and nothing else done.
        _ if must_renew && !worker.has_just_renewed => Step::RenewLease,
        _ if worker.store_output_at(log).is_some_and(|at| now >= at) => Step::StoreOutput,
        Connection::Following { since } if is_retried_call(head) && was_taken(since) => {
            Step::ClearRetryStatus(None)
        }
        _ if now >= worker.refresh_at => Step::RefreshTask,
        _ => return None,
    })
}

/// A deadline, or a cancel that needs no word from the backend, ends the task in any phase.
fn forced_end(log: &Log, worker: &WorkerState<'_>, now: Time) -> Option<Step> {
    let head = &log.head;
    if !head.state.is_terminal() && now >= head.deadline().max(worker.catch_up_until) {
        return Some(Step::FailAndStopRun(timed_out(log, now)));
    }
    let can_hang_up =
        worker.connection != Connection::Closed && worker.abilities.stop == StopMethod::ByHangingUp;
    (head.cancel_requested && (!head.may_be_alive() || can_hang_up))
        .then_some(Step::Finish(Ending::Canceled))
}

/// What the task's phase owes the backend. With nothing owed, the worker listens.
fn owed(head: &Head, worker: &WorkerState<'_>, now: Time) -> Option<Step> {
    use Connection::{Closed, Stopping};
    let is_out_of_time = now >= worker.leave_at;
    let overdue_approval = head.pending_approval().filter(|(_, deadline)| now >= *deadline);
    Some(match (&head.phase, worker.connection) {
        // Without the run's id, no other worker can take a call over, and none can stop it.
        (Phase::Calling(_), Closed) => Step::FailAndStopRun(WORKER_LOST.into()),
        (Phase::Calling(_), _) if is_out_of_time => {
            Step::FailAndStopRun("The run outlasted the gateway's time limit.".into())
        }
        (Phase::Calling(_), _) => return None,
        (Phase::Running, Closed) if !worker.abilities.rejoins => {
            Step::FailAndStopRun(WORKER_LOST.into())
        }

        _ if is_out_of_time => Step::HandOver,
        (_, connection)
            if worker.host_is_stopping && (connection == Closed || worker.abilities.rejoins) =>
        {
            Step::HandOver
        }
        (Phase::Ready(_), _) if now >= worker.last_call_at => Step::HandOver,

        (Phase::Stopping, Stopping { since }) if now >= since + STOP_TIMEOUT => {
            Step::RecordUnconfirmedStop("The agent did not confirm the stop.".into())
        }
        (_, Stopping { .. }) => return None,
        (phase, _) if *phase == Phase::Stopping || head.cancel_requested => Step::Stop,

        // A question gave up the task's slot, so its answer goes the way of any other message.
        _ if head.owes_message() => Step::HandOver,
        (Phase::Ready(_), _) => Step::RecordIntent,
        _ if let Some((id, _)) = overdue_approval => Step::Deny(Verdict::new(id, Decision::Deny)),
        (Phase::Paused(pause), _) if !pause.needs_watching() => Step::ReleasePaused,
        (_, Closed) => Step::Rejoin,
        _ => return None,
    })
}

/// What one of the backend's events means for the task.
fn on_event(log: &Log, worker: &WorkerState<'_>, event: RunEvent) -> Step {
    let head = &log.head;
    let has_ended = head.state.is_terminal();
    let is_stopping = matches!(worker.connection, Connection::Stopping { .. });
    match event {
        event if is_retried_call(head) && shows_work(&event) => Step::ClearRetryStatus(Some(event)),
        RunEvent::Started(id) | RunEvent::Context(id) if id.len() > HANDLE_BYTES => {
            on_run_lost(head, "The agent's id for the run or its context is too long.".into())
        }
        RunEvent::Started(run) => Step::RecordRun(run),
        RunEvent::Context(id) => Step::ChangeSession(SessionChange::Context(id)),
        RunEvent::HistoryTooLong => match &worker.session.halfway {
            Some(turn) => Step::ChangeSession(SessionChange::ForgetUpTo(turn.clone())),
            None => Step::Ignore,
        },

        RunEvent::Output(_) | RunEvent::Progress(_) if has_ended => Step::Ignore,
        RunEvent::Output(chunk) => Step::BufferOutput(chunk),
        RunEvent::Progress(parts) => Step::BufferProgress(parts),
        RunEvent::Used(tokens) => Step::NoteTokens(tokens),

        RunEvent::Paused(_) if is_stopping && worker.abilities.run_survives_pause => Step::Ignore,
        RunEvent::Paused(_) | RunEvent::Stopped if is_stopping => Step::Finish(Ending::Canceled),
        RunEvent::Paused(request) => on_pause(log, worker, request),
        RunEvent::Lapsed => Step::RecordLapse,

        RunEvent::Done => Step::Finish(on_success(worker, Vec::new())),
        RunEvent::DoneSaying(closing_words) => Step::Finish(on_success(worker, closing_words)),
        RunEvent::Stopped => {
            Step::Finish(Ending::Failed("The run was stopped on the agent's side.".into()))
        }
        RunEvent::Failed(failure) => Step::Finish(Ending::Failed(failure)),
        RunEvent::Lost(failure) => on_run_lost(head, failure),
        RunEvent::Busy(asked_delay, cause) => Step::RetryLater { asked_delay, cause },

        RunEvent::Unstoppable if has_ended => Step::Settle,
        // Nothing runs behind a question that will now never be answered.
        RunEvent::Unstoppable if head.pause().is_some_and(|pause| !pause.needs_watching()) => {
            Step::Finish(Ending::Canceled)
        }
        RunEvent::Unstoppable => Step::WithdrawCancel,
    }
}

fn on_pause(log: &Log, worker: &WorkerState<'_>, request: PauseRequest) -> Step {
    use PauseRequestKind::{Approval, ApprovalForOperator, Either, Question};
    if request.handle.len() > HANDLE_BYTES
        || Part::memory(&request.parts) > STATUS_BYTES
        || log.size() > LOG_BYTES
    {
        return on_run_lost(&log.head, "The agent's requests for input grew too large.".into());
    }
    let timeout = Duration::from_millis(worker.agent.approval_timeout_ms);
    let policy = match (request.kind, worker.peer_may_approve) {
        (Question, _) => PausePolicy::Question,
        (Either, _) if worker.agent.pauses_are_questions => PausePolicy::Question,
        (ApprovalForOperator, _) => PausePolicy::Approval { timeout, peer_decides: false },
        (Either | Approval, Some(peer_decides)) => PausePolicy::Approval { timeout, peer_decides },
        (Either | Approval, None) => return Step::ReadPeer(request),
    };
    // The peer may be asked about what has been made so far.
    let finishes_artifacts = matches!(request.kind, Question | Either)
        && !matches!(policy, PausePolicy::Approval { peer_decides: false, .. });
    Step::Pause { request, policy, finishes_artifacts }
}

/// The one rule for COMPLETED: the backend reports success, and the peer has an answer.
fn on_success(worker: &WorkerState<'_>, closing_words: Vec<Part>) -> Ending {
    if !worker.output.has_answer() && !worker.abilities.may_say_nothing {
        Ending::Failed(EMPTY_ANSWER.into())
    } else if worker.output.is_repeated_by(&closing_words) {
        Ending::Completed(Vec::new())
    } else if Part::memory(&closing_words) > STATUS_BYTES {
        Ending::Failed("The agent's closing message is too large.".into())
    } else {
        Ending::Completed(closing_words)
    }
}

/// The run can no longer be followed. If the task has already ended, the worker was stopping the
/// run, so that stop is unconfirmed.
fn on_run_lost(head: &Head, failure: Failure) -> Step {
    if head.state.is_terminal() {
        Step::RecordUnconfirmedStop(failure)
    } else {
        Step::FailAndStopRun(failure)
    }
}

/// Whether the call in flight follows one that was refused, which the task's status still says.
fn is_retried_call(head: &Head) -> bool {
    head.attempts > 0 && matches!(head.phase, Phase::Calling(_))
}

/// A server can send an empty chunk and refuse the call even so.
fn shows_work(event: &RunEvent) -> bool {
    match event {
        RunEvent::Output(chunk) => !chunk.artifact.is_blank(),
        event => matches!(event, RunEvent::Progress(_)),
    }
}

fn timed_out(log: &Log, now: Time) -> Failure {
    match log.head.phase {
        Phase::Ready(_) | Phase::Calling(_) if log.head.attempts > 0 => {
            let reason = "The agent was busy or could not be reached until the task timed out.";
            Failure::from(reason).because(log.cause().cloned().unwrap_or_default())
        }
        _ if now >= log.head.ends_by => "The task reached its maximum age.".into(),
        _ => "The agent did not finish in time.".into(),
    }
}

#[cfg(test)]
mod tests;
