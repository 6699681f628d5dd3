//! [`next_step`] as tables. Times are seconds after the task was accepted. An agent's run has 300 s,
//! an approval 60 s, and the worker's invocation 900 s unless a row says otherwise.

use super::Connection::{AboutToCall, Closed};
use super::*;
use crate::approval::Decider;
use crate::config::{Agent, BackendConfig};
use crate::fixtures::{at, new_log, received};
use crate::queue::{Admission, Admissions};
use crate::{Draft, Pace, WorkerId};

const ME: WorkerId = WorkerId(7);
const FOLLOWING: Connection = Connection::Following { since: Time(1_800_000_000_000) };
const STOPPING: Connection = Connection::Stopping { since: Time(1_800_000_000_000) };
const AGENT_IS_FULL: Admissions = Admissions { agent: Admission::Wait, ..Admissions::PASS };
const MINUTE: Duration = Duration::from_secs(60);

/// Its runs have ids, so they can be rejoined and stopped, and they stay alive in a pause.
fn hermes() -> Agent {
    let url = "https://a.example".parse().unwrap();
    let backend = BackendConfig::Hermes { url, model: None, instructions: None };
    Agent { backend, approval_timeout_ms: 60_000, ..Agent::default() }
}

/// Its run is one connection, and is stopped by hanging up.
fn echo() -> Agent {
    Agent::default()
}

fn ready() -> Log {
    new_log().with(0, |draft| draft.claim(ME))
}

fn calling() -> Log {
    ready().with(0, Draft::begin_call)
}

fn running() -> Log {
    calling().with(0, |draft| draft.record_run("r".to_owned()))
}

/// The first call was refused, and the next is due after a minute.
fn refused() -> Log {
    calling().with(0, |draft| draft.call_refused(Some(MINUTE), None))
}

fn calling_again() -> Log {
    refused().with(0, |draft| draft.claim(ME).and(draft.begin_call()))
}

fn request(kind: PauseRequestKind) -> PauseRequest {
    PauseRequest { kind, parts: vec![Part::text("May I?")], handle: "h".to_owned() }
}

fn paused(policy: PausePolicy) -> Log {
    let request = request(PauseRequestKind::Either);
    running().with(0, |draft| draft.pause(&request, policy, hermes().backend.abilities()))
}

fn asking() -> Log {
    paused(PausePolicy::Question)
}

fn approving() -> Log {
    paused(PausePolicy::Approval { timeout: MINUTE, peer_decides: false })
}

fn denial() -> Verdict {
    Verdict::new(approving().head.pending_approval().unwrap().0, Decision::Deny)
}

fn decided() -> Log {
    approving().with(0, |draft| draft.decide(&denial(), Decider::Deadline))
}

/// It has failed, and its run is still to be stopped.
fn owing_a_stop() -> Log {
    running().with(0, |draft| draft.fail_and_stop_run("x".into(), hermes().backend.abilities()))
}

fn canceled(log: Log) -> Log {
    log.with(0, |draft| draft.cancel(StopMethod::ByRequest))
}

fn released(log: Log) -> Log {
    log.with(0, Draft::hand_over)
}

/// A worker that took the lease at second 0, in an invocation of `seconds`.
fn worker<'a>(
    agent: &'a Agent,
    log: &Log,
    connection: Connection,
    seconds: u64,
) -> WorkerState<'a> {
    let mut worker = WorkerState::new(agent);
    worker.claimed(ME, log, at(seconds), at(0));
    worker.connection = connection;
    worker
}

fn fail_and_stop(reason: &str) -> Step {
    Step::FailAndStopRun(reason.into())
}

fn fail(reason: &str) -> Step {
    Step::Finish(Ending::Failed(reason.into()))
}

#[test]
fn a_woken_worker_claims_only_a_task_that_needs_it() {
    let mut looping = new_log();
    looping.head.claims = MAX_CLAIMS;
    let parked = || asking().with(0, Draft::release_paused);
    let stop_failed = || owing_a_stop().with(0, Draft::record_unconfirmed_stop);
    for (case, log, now, expected) in [
        ("new", new_log(), 0, Step::ClaimInTurn),
        ("new, and past its age", new_log(), 86_400, Step::Claim),
        ("settled", canceled(new_log()), 0, Step::Leave),
        ("held", running(), 29, Step::Leave),
        ("its lease has expired", running(), 30, Step::Claim),
        ("its lease has expired, during a call", calling(), 30, Step::WaitForHolder),
        ("handed over", released(running()), 0, Step::Claim),
        ("a retry is not due", refused(), 59, Step::Leave),
        ("a retry is due", refused(), 60, Step::ClaimInTurn),
        (
            "a retry has met a new limit",
            refused().with(60, |draft| draft.enter(AGENT_IS_FULL)),
            400,
            Step::ClaimInTurn,
        ),
        ("a question waits", parked(), 3600, Step::Leave),
        ("a question is canceled", canceled(parked()), 1, Step::Claim),
        ("a live approval needs watching", released(approving()), 0, Step::Claim),
        ("a stop is owed", released(owing_a_stop()), 0, Step::Claim),
        ("the next stop is not due", stop_failed(), 29, Step::Leave),
        ("the next stop is due", stop_failed(), 30, Step::Claim),
        (
            "it loops",
            looping,
            0,
            Step::FailWithoutBackend("The task was picked up too many times."),
        ),
    ] {
        assert_eq!(
            next_step(&log, &WorkerState::new(&hermes()), None, at(now)),
            expected,
            "{case}"
        );
    }
}

#[test]
fn a_worker_whose_host_stops_hands_over_only_what_another_can_take_on() {
    let (hermes, echo) = (&hermes(), &echo());
    for (case, agent, log, hands_over) in [
        ("the run has an id", hermes, running(), true),
        ("an approval waits", hermes, approving(), true),
        ("the id is yet to come", hermes, calling(), false),
        ("the run is its connection", echo, calling(), false),
        ("it has an id, but cannot be rejoined", echo, running(), false),
    ] {
        let mut worker = worker(agent, &log, FOLLOWING, 900);
        worker.host_is_stopping = true;
        let expected =
            if hands_over { Step::HandOver } else { Step::Listen { until: worker.refresh_at } };
        assert_eq!(next_step(&log, &worker, None, at(0)), expected, "{case}");
    }
}

#[test]
fn each_phase_owes_its_step() {
    let listen = |now| Step::Listen { until: at(now) + worker::REFRESH_EVERY };
    let too_slow = || fail_and_stop("The agent did not finish in time.");
    let busy =
        fail_and_stop("The agent was busy or could not be reached until the task timed out.");
    let outlasted = fail_and_stop("The run outlasted the gateway's time limit.");
    let cancel = || Step::Finish(Ending::Canceled);
    let unconfirmed = Step::RecordUnconfirmedStop("The agent did not confirm the stop.".into());
    let (hermes, echo) = (&hermes(), &echo());
    // The invocation's length, and the time.
    for (case, agent, log, connection, (seconds, now), expected) in [
        ("ready, but not given its turn", hermes, ready(), Closed, (900, 0), Step::HandOver),
        (
            "answered before the worker left",
            hermes,
            asking().with(0, |draft| draft.answer(received("a"))),
            FOLLOWING,
            (900, 0),
            Step::HandOver,
        ),
        ("decided", hermes, decided(), FOLLOWING, (900, 1), Step::RecordIntent),
        ("ready, too late to call", hermes, ready(), Closed, (100, 55), Step::HandOver),
        ("our intent", hermes, calling(), AboutToCall, (900, 0), Step::Call),
        ("a dead worker's intent", hermes, calling(), Closed, (900, 0), fail_and_stop(WORKER_LOST)),
        ("in a call", hermes, calling(), FOLLOWING, (900, 1), listen(1)),
        ("in a call, out of time", echo, calling(), FOLLOWING, (100, 95), outlasted),
        ("in a call, canceled", hermes, canceled(calling()), FOLLOWING, (900, 1), listen(1)),
        ("canceled by hanging up", echo, canceled(calling()), FOLLOWING, (900, 1), cancel()),
        (
            "nothing to hang up",
            echo,
            canceled(calling()),
            Closed,
            (900, 1),
            fail_and_stop(WORKER_LOST),
        ),
        ("running", hermes, running(), FOLLOWING, (100, 94), listen(94)),
        ("running, out of time", hermes, running(), FOLLOWING, (100, 95), Step::HandOver),
        ("taken over", hermes, running(), Closed, (900, 0), Step::Rejoin),
        (
            "taken over, with no rejoin",
            echo,
            running(),
            Closed,
            (900, 0),
            fail_and_stop(WORKER_LOST),
        ),
        ("timed out", hermes, running(), FOLLOWING, (900, 300), too_slow()),
        ("timed out in a cancel", hermes, canceled(running()), STOPPING, (900, 300), too_slow()),
        ("always busy", hermes, refused().with(0, |it| it.claim(ME)), Closed, (900, 300), busy),
        ("canceled", hermes, canceled(running()), FOLLOWING, (900, 1), Step::Stop),
        ("canceled, stop sent", hermes, canceled(running()), STOPPING, (900, 99), listen(99)),
        ("question", hermes, asking(), FOLLOWING, (900, 1), Step::ReleasePaused),
        ("question, canceled", hermes, canceled(asking()), Closed, (900, 1), Step::Stop),
        ("approval", hermes, approving(), FOLLOWING, (900, 59), listen(59)),
        ("approval, taken over", hermes, approving(), Closed, (900, 1), Step::Rejoin),
        ("approval, overdue", hermes, approving(), FOLLOWING, (900, 60), Step::Deny(denial())),
        ("aborted", hermes, owing_a_stop(), Closed, (900, 400), Step::Stop),
        ("aborted, stop sent", hermes, owing_a_stop(), STOPPING, (900, 59), listen(59)),
        ("stop unanswered", hermes, owing_a_stop(), STOPPING, (900, 60), unconfirmed),
        ("released", hermes, released(running()), Closed, (900, 0), Step::Leave),
    ] {
        // No upkeep is due.
        let log = log.with(now, Draft::renew);
        let mut worker = worker(agent, &log, connection, seconds);
        worker.refreshed(at(now));
        assert_eq!(next_step(&log, &worker, None, at(now)), expected, "{case}");
    }
}

#[test]
fn upkeep_comes_before_all_else() {
    let (agent, millis) = (hermes(), |millis| at(0) + Duration::from_millis(millis));
    let read_at = |pace| running().with(0, |draft| draft.raise_pace(pace));
    let taken_over = running().with(30, |draft| draft.claim(WorkerId(8)));
    for (case, log, connection, has_output, now, expected) in [
        ("idle", running(), FOLLOWING, false, 249, Step::Listen { until: millis(250) }),
        ("look for a cancel", running(), FOLLOWING, false, 250, Step::RefreshTask),
        ("unread output waits", running(), FOLLOWING, true, 9999, Step::RefreshTask),
        ("unread output is due", running(), FOLLOWING, true, 10_000, Step::StoreOutput),
        ("polled output waits", read_at(Pace::Polled), FOLLOWING, true, 999, Step::RefreshTask),
        ("polled output is due", read_at(Pace::Polled), FOLLOWING, true, 1000, Step::StoreOutput),
        ("followed output", read_at(Pace::Followed), FOLLOWING, true, 0, Step::StoreOutput),
        (
            "the retry was taken",
            calling_again(),
            FOLLOWING,
            false,
            5751,
            Step::ClearRetryStatus(None),
        ),
        ("the lease ages", running(), FOLLOWING, true, 15_000, Step::RenewLease),
        ("frozen before its call", calling(), AboutToCall, false, 40_000, Step::RenewLease),
        ("frozen past the timeout", running(), FOLLOWING, false, 400_000, Step::RenewLease),
        ("overtaken", taken_over, FOLLOWING, true, 31_000, Step::Leave),
    ] {
        let mut worker = worker(&agent, &log, connection, 900);
        if has_output {
            worker.output.push(Chunk::text("a")).unwrap();
        }
        assert_eq!(next_step(&log, &worker, None, millis(now)), expected, "{case}");
    }
}

#[test]
fn slow_renewals_do_not_keep_a_task_from_timing_out() {
    let (agent, log) = (hermes(), running());
    let mut worker = worker(&agent, &log, FOLLOWING, 900);
    worker.has_just_renewed = true;
    worker.refreshed(at(300));
    assert_eq!(
        next_step(&log, &worker, None, at(300)),
        fail_and_stop("The agent did not finish in time.")
    );
}

#[test]
fn each_event_has_its_step() {
    use RunEvent::{Busy, Context, Lapsed, Paused, Progress, Started, Stopped, Unstoppable};
    let (text, cancel) = (RunEvent::text, || Step::Finish(Ending::Canceled));
    let too_long = fail_and_stop("The agent's id for the run or its context is too long.");
    let retry = Step::RetryLater { asked_delay: Some(MINUTE), cause: Cause::default() };
    let context = Step::ChangeSession(SessionChange::Context("c".into()));
    let question = Paused(request(PauseRequestKind::Question));
    for (log, connection, event, expected) in [
        (calling(), FOLLOWING, Started("r".into()), Step::RecordRun("r".into())),
        (calling(), FOLLOWING, Started("r".repeat(2049)), too_long),
        (calling(), FOLLOWING, Context("c".into()), context),
        (calling(), FOLLOWING, Busy(Some(MINUTE), Cause::default()), retry),
        (calling(), FOLLOWING, RunEvent::HistoryTooLong, Step::Ignore),
        (calling_again(), FOLLOWING, text("a"), Step::ClearRetryStatus(Some(text("a")))),
        (calling_again(), FOLLOWING, text(""), Step::BufferOutput(Chunk::text(""))),
        (running(), FOLLOWING, text("a"), Step::BufferOutput(Chunk::text("a"))),
        (running(), FOLLOWING, Progress(vec![]), Step::BufferProgress(vec![])),
        (running(), FOLLOWING, RunEvent::failed("x"), fail("x")),
        (running(), FOLLOWING, RunEvent::lost("x"), fail_and_stop("x")),
        (running(), FOLLOWING, Stopped, fail("The run was stopped on the agent's side.")),
        (approving(), FOLLOWING, Lapsed, Step::RecordLapse),
        (canceled(running()), STOPPING, Stopped, cancel()),
        (canceled(running()), STOPPING, RunEvent::failed("x"), fail("x")),
        (canceled(running()), STOPPING, question, Step::Ignore),
        (canceled(running()), STOPPING, Unstoppable, Step::WithdrawCancel),
        (canceled(asking()), STOPPING, Unstoppable, cancel()),
        (owing_a_stop(), STOPPING, text("a"), Step::Ignore),
        (owing_a_stop(), STOPPING, RunEvent::lost("x"), Step::RecordUnconfirmedStop("x".into())),
        (owing_a_stop(), STOPPING, Unstoppable, Step::Settle),
    ] {
        let (agent, case) = (hermes(), format!("{event:?} in {:?}", log.head.phase));
        let worker = worker(&agent, &log, connection, 900);
        assert_eq!(next_step(&log, &worker, Some(event), at(0)), expected, "{case}");
    }
}

#[test]
fn success_completes_a_task_only_with_an_answer() {
    let lambda = Agent { backend: BackendConfig::Lambda { function: "f".into() }, ..echo() };
    let (hermes, huge) = (hermes(), "x".repeat(STATUS_BYTES));
    let completed = |parts| Step::Finish(Ending::Completed(parts));
    for (agent, output, closing_words, expected) in [
        (&hermes, "Yes", "Done.", completed(vec![Part::text("Done.")])),
        (&hermes, "Yes", "Yes", completed(vec![])),
        (&hermes, "Yes", &huge, fail("The agent's closing message is too large.")),
        (&hermes, " ", "Done.", fail(EMPTY_ANSWER)),
        (&lambda, "", "Done.", completed(vec![Part::text("Done.")])),
    ] {
        let (log, event) = (running(), RunEvent::DoneSaying(vec![Part::text(closing_words)]));
        let mut worker = worker(agent, &log, FOLLOWING, 900);
        worker.output.push(Chunk::text(output)).unwrap();
        assert_eq!(next_step(&log, &worker, Some(event), at(0)), expected);
    }
}

#[test]
fn a_peer_decides_only_an_approval_that_it_may() {
    use PauseRequestKind::{Approval, ApprovalForOperator, Either, Question};
    let by_peer = PausePolicy::Approval { timeout: MINUTE, peer_decides: true };
    let by_operator = PausePolicy::Approval { timeout: MINUTE, peer_decides: false };
    let (usual, questions) = (hermes(), Agent { pauses_are_questions: true, ..hermes() });
    // The policy and whether the artifacts so far are finished, or none if the peer must be read.
    for (agent, kind, peer_may_approve, expected) in [
        (&usual, Question, None, Some((PausePolicy::Question, true))),
        (&questions, Either, None, Some((PausePolicy::Question, true))),
        (&usual, Either, None, None),
        (&questions, Approval, None, None),
        (&usual, Either, Some(true), Some((by_peer, true))),
        (&usual, Either, Some(false), Some((by_operator, false))),
        (&questions, Approval, Some(true), Some((by_peer, false))),
        (&questions, Approval, Some(false), Some((by_operator, false))),
        (&usual, ApprovalForOperator, Some(true), Some((by_operator, false))),
    ] {
        let log = running();
        let mut worker = worker(agent, &log, FOLLOWING, 900);
        worker.peer_may_approve = peer_may_approve;
        let expected = match expected {
            Some((policy, finishes_artifacts)) => {
                Step::Pause { request: request(kind), policy, finishes_artifacts }
            }
            None => Step::ReadPeer(request(kind)),
        };
        assert_eq!(
            next_step(&log, &worker, Some(RunEvent::Paused(request(kind))), at(0)),
            expected
        );
    }
}
