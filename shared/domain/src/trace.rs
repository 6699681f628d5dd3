//! A task's spans. They hold ids, names and times, and nothing that a peer or an agent wrote.
//!
//! A task outlives the processes that work on it. So its spans follow from its stored changes, and
//! their ids from its own, and whichever process commits the end of one reports it whole.

use std::fmt;

use protocol::State;

use crate::approval::from_entries;
use crate::{Continuation, Draft, Head, Log, PauseKind, Phase, Time, digest};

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
    fn of_call(task: &Head) -> Option<Self> {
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
        let Some(call) = SpanContext::of_call(after) else { return Vec::new() };
        let (run, mut spans) = (call.of_part(after, "run"), Vec::new());
        let ends = after.state.is_terminal() && !before.state.is_terminal();
        if before.started_at.is_none() && (after.started_at.is_some() || ends) {
            let contexts = (call, call.of_part(after, "queue"));
            spans.push(
                Self::of_task("queue", after, contexts, (after.created, draft.at))
                    .with_ending(after),
            );
        }
        if let Some(start) = after.started_at.filter(|_| ends) {
            spans.push(
                Self::of_task("run", after, (call, run), (start, draft.at)).with_ending(after),
            );
        }
        // A decision is reported by the worker that takes it up, since a command exports nothing.
        if let Some(id) = unpassed_approval(before)
            && unpassed_approval(after) != Some(id)
            && before.attempts == 0
            && let Some(approval) = from_entries(log.entries.iter().chain(&draft.entries))
                .into_iter()
                .find(|it| it.approval_id == id)
        {
            let times = (approval.asked_at, approval.decided_at.unwrap_or(draft.at));
            let span = Self::of_task("approval", after, (run, call.of_part(after, id)), times);
            spans.push(span.with("a2a.approval.outcome", approval.outcome.name()));
        }
        spans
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
