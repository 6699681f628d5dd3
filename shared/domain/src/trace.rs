//! A task's spans. They hold ids, names and times, and nothing that a peer or an agent wrote.
//!
//! A task outlives the processes that work on it. So its spans follow from its stored changes, and
//! their ids from its own, and whichever process commits the end of one reports it whole.

use std::fmt;

use protocol::State;

use crate::approval::{Approval, from_entries};
use crate::{Continuation, Draft, Head, Log, LogEvent, PauseKind, Phase, Time, digest};

/// A span's place in its trace, as W3C's `traceparent` header carries it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SpanContext {
    pub trace: u128,
    pub span: u64,
    pub is_sampled: bool,
}

impl SpanContext {
    /// Version, trace id, parent id and flags, in lower-case hex. An id of zeros is none.
    pub fn parse(traceparent: &str) -> Option<Self> {
        let fields: Vec<_> = traceparent.split('-').collect();
        let is_hex = traceparent.bytes().all(|byte| b"0123456789abcdef-".contains(&byte));
        if !is_hex || fields.iter().map(|it| it.len()).ne([2, 32, 16, 2]) {
            return None;
        }
        let number = |index: usize| u128::from_str_radix(fields[index], 16).ok();
        let (trace, span) = (number(1)?, number(2)? as u64);
        (trace != 0 && span != 0).then_some(Self { trace, span, is_sampled: number(3)? & 1 == 1 })
    }

    /// That of the call which started a task, if its trace is recorded.
    pub fn of_call(task: &Head) -> Option<Self> {
        Self::parse(task.origin.traceparent.as_ref()?).filter(|it| it.is_sampled)
    }

    fn of_part(self, task: &Head, part: &str) -> Self {
        let id = u64::from_str_radix(&digest(format!("{} {part}", task.id))[..16], 16);
        Self { span: id.expect("a digest is hex"), ..self }
    }
}

impl fmt::Display for SpanContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace, self.span, u8::from(self.is_sampled))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpanKind {
    Server,
    Internal,
    Client,
}

#[derive(Clone, Debug)]
pub struct Span {
    pub name: &'static str,
    pub kind: SpanKind,
    pub context: SpanContext,
    pub parent: Option<u64>,
    pub start: Time,
    pub end: Time,
    pub attributes: Vec<(&'static str, String)>,
    pub has_failed: bool,
}

impl Span {
    fn of_task(
        name: &'static str,
        task: &Head,
        (parent, context): (SpanContext, SpanContext),
        (start, end): (Time, Time),
    ) -> Self {
        let attributes = vec![
            ("a2a.tenant", task.owner.tenant.to_string()),
            ("a2a.peer", task.owner.peer.to_string()),
            ("a2a.agent", task.agent.to_string()),
            ("a2a.task.id", task.id.to_string()),
        ];
        let (kind, parent) = (SpanKind::Internal, Some(parent.span));
        Self { name, kind, context, parent, start, end, attributes, has_failed: false }
    }

    pub fn set(&mut self, key: &'static str, value: impl ToString) {
        self.attributes.retain(|(known, _)| *known != key);
        self.attributes.push((key, value.to_string()));
    }

    fn with(mut self, key: &'static str, value: impl ToString) -> Self {
        self.set(key, value);
        self
    }

    /// For the span in which the task has ended, if it has.
    pub fn with_ending(self, task: &Head) -> Self {
        match task.state {
            state if !state.is_terminal() => self,
            state => Self { has_failed: state == State::Failed, ..self }
                .with("a2a.task.state", state.name()),
        }
    }

    /// One worker's calls of the task's backend, which begin `now`. `id` is random.
    pub fn of_backend(task: &Head, backend: &'static str, id: u64, now: Time) -> Option<Self> {
        let run = SpanContext::of_call(task)?.of_part(task, "run");
        let span =
            Self::of_task("backend", task, (run, SpanContext { span: id, ..run }), (now, now));
        Some(Self { kind: SpanKind::Client, ..span }.with("a2a.backend", backend))
    }

    /// The spans that end with a change to a task.
    pub fn of_change(log: &Log, draft: &Draft) -> Vec<Self> {
        let (before, after) = (&log.head, &draft.head);
        let ends = after.state.is_terminal() && !before.state.is_terminal();
        let has_waited = before.started_at.is_none() && (after.started_at.is_some() || ends);
        // The worker that takes a decision up reports it, since a command exports nothing.
        let approval = unpassed_approval(before)
            .filter(|id| unpassed_approval(after) != Some(id) && before.attempts == 0)
            .and_then(|id| {
                let approvals = from_entries(log.entries.iter().chain(&draft.entries));
                approvals.into_iter().find(|it| it.approval_id == id)
            });
        Self::ending_at(draft.at, after, (has_waited, ends), approval)
    }

    /// The same for the change that ended a task, afterwards. `log` has its approvals.
    pub fn of_end(log: &Log) -> Vec<Self> {
        let (task, mut last) = (&log.head, log.entries.iter().rev().take(2));
        // An approval that was still open has lapsed just before the last status.
        let has_lapsed = last.any(|it| matches!(it.event, LogEvent::Approval(_)));
        let approval = log.approvals().pop().filter(|_| has_lapsed);
        Self::ending_at(task.status_at, task, (task.started_at.is_none(), true), approval)
    }

    fn ending_at(
        end: Time,
        task: &Head,
        (queue, run): (bool, bool),
        approval: Option<Approval>,
    ) -> Vec<Self> {
        let Some(call) = SpanContext::of_call(task) else { return Vec::new() };
        let part = |name, start| {
            Self::of_task(name, task, (call, call.of_part(task, name)), (start, end))
                .with_ending(task)
        };
        let approval = approval.map(|it| {
            let contexts = (call.of_part(task, "run"), call.of_part(task, &it.approval_id));
            Self::of_task("approval", task, contexts, (it.asked_at, it.decided_at.unwrap_or(end)))
                .with("a2a.approval.outcome", it.outcome.name())
        });
        let queue = queue.then(|| part("queue", task.created));
        let run = task.started_at.filter(|_| run).map(|start| part("run", start));
        [queue, run, approval].into_iter().flatten().collect()
    }
}

/// The approval that waits, or whose decision the backend is yet to be sent.
fn unpassed_approval(task: &Head) -> Option<&str> {
    let (Phase::Paused(pause) | Phase::Ready(Some(Continuation { pause, .. }))) = &task.phase
    else {
        return None;
    };
    if let PauseKind::Approval { id, .. } = &pause.kind { Some(id) } else { None }
}

#[test]
fn a_traceparent_is_read_as_it_is_written_and_a_malformed_one_is_none() {
    let good = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    assert_eq!(SpanContext::parse(good).unwrap().to_string(), good);
    assert!(!SpanContext::parse(&good.replace("-01", "-02")).unwrap().is_sampled);
    for bad in
        [good.to_uppercase(), good.replace("f067aa0ba902b7", &"0".repeat(14)), good[3..].to_owned()]
    {
        assert_eq!(SpanContext::parse(&bad), None, "{bad}");
    }
}
