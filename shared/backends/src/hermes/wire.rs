//! What Hermes sends, from 0.19.0 to 0.23. Versions are told apart by shape.

use domain::Cause;
use domain::output::Chunk;
use protocol::{Json, Part};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{PauseRequest, PauseRequestKind, RunEvent, cause, reason, tokens};

/// Hermes reports a run in which the model said nothing as completed, with a notice as its output.
/// The notice starts with this sign and one of these translations.
const NOTICE_SIGN: &str = "⚠️ ";
const NO_REPLY: &[&str] = &[
    "No reply",
    "Pas de réponse",
    "Keine Antwort",
    "Sin respuesta",
    "Nessuna risposta",
    "Sem resposta",
    "Geen antwoord",
    "Gan freagra",
    "Nincs válasz",
    "Yanıt yok",
    "Немає відповіді",
    "Нет ответа",
    "لا رد",
    "応答なし",
    "无回复",
    "沒有回覆",
    "응답 없음",
];

/// An event, a run's status or a waiting request: they share most of their fields.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct HermesReport {
    pub(super) event: Option<String>,
    pub(super) status: Option<String>,
    pub(super) delta: Option<String>,
    pub(super) tool: Option<String>,
    pub(super) admission_id: Value,
    pub(super) execution_generation: Option<Value>,
    pub(super) output: Option<String>,
    error: Value,
    usage: Value,
    partial: Option<bool>,
    turn_exit_reason: Option<String>,
    kind: Option<String>,
    command: Option<String>,
    description: Option<String>,
    edit: Option<Json>,
    question: Option<String>,
    choices: Value,
    approval: Option<Box<HermesReport>>,
    timestamp: Option<f64>,
    updated_at: Option<f64>,
    last_event: Option<String>,
    request_id: Option<String>,
    prompt_id: Option<String>,
    pending_controls: Option<Vec<HermesReport>>,
}

/// Which request is meant. This is the handle of a pause.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RequestRef {
    pub(super) id: Option<String>,
    pub(super) generation: Option<Value>,
    asked_at: f64,
}

/// A request for approval, or a question.
pub(super) struct PendingRequest {
    pub(super) request: RequestRef,
    pub(super) kind: PauseRequestKind,
    /// Empty if Hermes does not say what it asks.
    pub(super) parts: Vec<Part>,
}

impl From<PendingRequest> for RunEvent {
    fn from(PendingRequest { request, kind, mut parts }: PendingRequest) -> Self {
        if parts.is_empty() {
            parts.push(Part::text("An action that the agent did not describe."));
        }
        Self::Paused(PauseRequest { kind, parts, handle: Json::of(&request).as_str().to_owned() })
    }
}

impl RequestRef {
    /// Without ids, a request is known by its time. The status is stamped just after the event,
    /// and the next request cannot come until this one is answered or has timed out.
    pub(super) fn is(&self, other: &Self) -> bool {
        match (&self.id, &other.id) {
            (Some(id), Some(other)) => id == other,
            _ => (self.asked_at - other.asked_at).abs() < 0.5,
        }
    }
}

impl HermesReport {
    pub(super) fn request(&self) -> RequestRef {
        RequestRef {
            id: self.request_id.clone().or(self.prompt_id.clone()),
            generation: self.execution_generation.clone(),
            asked_at: self.timestamp.or(self.updated_at).unwrap_or_default(),
        }
    }

    pub(super) fn asking(&self) -> PendingRequest {
        let is_question = self.kind.as_deref() == Some("clarify")
            || self.event.as_deref() == Some("clarify.request");
        let (kind, texts) = if is_question {
            let choices = self.choices.as_array().into_iter().flatten().filter_map(Value::as_str);
            let question =
                self.question.clone().unwrap_or("The agent waits for an answer.".to_owned());
            let text = choices.fold(question, |text, it| format!("{text}\n- {it}"));
            (PauseRequestKind::Question, [Some(text), None])
        } else {
            // Apart, so that the description cannot be read as a line of the command.
            let why = self.command.as_ref().and(self.description.as_ref());
            (PauseRequestKind::Approval, [self.command.clone(), why.map(|why| format!("({why})"))])
        };
        let parts =
            texts.into_iter().flatten().map(Part::text).chain(self.edit.clone().map(Part::of_json));
        PendingRequest { request: self.request(), kind, parts: parts.collect() }
    }

    /// The requests that a status says are waiting, oldest first.
    pub(super) fn waiting(&self) -> Vec<PendingRequest> {
        let of_run = |mut asking: PendingRequest| {
            asking.request.generation =
                asking.request.generation.or(self.execution_generation.clone());
            asking
        };
        if let Some(controls) = &self.pending_controls {
            return controls.iter().map(Self::asking).map(of_run).collect();
        }
        // After a timeout, versions before 0.23 keep the status, and only `last_event` moves on.
        let is_open = self.status.as_deref() == Some("waiting_for_approval")
            && self.last_event.as_ref().is_none_or(|event| event == "approval.request");
        is_open
            .then(|| of_run(self.approval.as_deref().unwrap_or(self).asking()))
            .into_iter()
            .collect()
    }

    /// The events for a `state` in which a run is over; none for any other.
    pub(super) fn ending(&self, state: Option<&str>) -> Vec<RunEvent> {
        let outcome = self.outcome(state);
        // The count is of the whole run, pauses and all, so only the last one is taken.
        let used = tokens::counted_in(&self.usage).filter(|_| !outcome.is_empty());
        used.map(RunEvent::Used).into_iter().chain(outcome).collect()
    }

    fn outcome(&self, state: Option<&str>) -> Vec<RunEvent> {
        let output = self.output.as_deref().unwrap_or_default();
        let (text, notice) = output.split_at(notice_in(output).unwrap_or(output.len()));
        let has_text = !text.trim().is_empty();
        let why = |fallback: &str| match &self.error {
            Value::Null => Cause::saying(self.turn_exit_reason.as_deref().unwrap_or(fallback)),
            error => cause::in_json(error),
        };
        let (failure, cause) = match state {
            // The deltas also hold talk before tool calls, so `output` replaces them.
            Some("completed") if has_text && notice.is_empty() && self.partial != Some(true) => {
                return vec![RunEvent::answer(text), RunEvent::Done];
            }
            Some("completed") if has_text => (reason::INCOMPLETE, why(notice)),
            Some("completed") => (reason::EMPTY, why(notice)),
            Some("failed" | "interrupted") => (reason::ERROR, why(output)),
            Some("cancelled") => return vec![RunEvent::Stopped],
            _ => return Vec::new(),
        };
        // The output of a run that failed may be an error's text.
        let is_partial = has_text && (failure == reason::INCOMPLETE || self.partial == Some(true));
        let partial = is_partial
            .then(|| RunEvent::Output(Chunk { append: false, ..Chunk::text(text.trim_end()) }));
        let overflow = cause::is_context_overflow(&cause).then_some(RunEvent::HistoryTooLong);
        partial
            .into_iter()
            .chain(overflow)
            .chain([RunEvent::failed(failure).because(cause)])
            .collect()
    }
}

/// Where the notice starts, alone or after a fragment of an answer.
fn notice_in(output: &str) -> Option<usize> {
    let is_notice = |text: &str| {
        let named = text
            .strip_prefix(NOTICE_SIGN)
            .and_then(|it| NO_REPLY.iter().find_map(|name| it.strip_prefix(name)));
        // A build without its translations gives their key.
        named.is_some_and(|rest| rest.trim_start().starts_with([':', '：']))
            || text.starts_with("explainer.no_reply_prefix")
    };
    let mut starts =
        [0].into_iter().chain(output.match_indices("\n\n").map(|(at, gap)| at + gap.len()));
    starts.find(|at| is_notice(&output[*at..])).or((output == "(empty)").then_some(0))
}

#[derive(Deserialize)]
pub(super) struct Accepted {
    pub(super) run_id: String,
}

#[derive(Deserialize)]
pub(super) struct SessionMessages {
    data: Vec<SessionMessage>,
}

#[derive(Deserialize)]
struct SessionMessage {
    tool_calls: Option<Vec<Value>>,
}

impl SessionMessages {
    /// The newest tool calls, among which is the one that waits.
    pub(super) fn newest_calls(self) -> Option<String> {
        let calls = self.data.into_iter().rev().find_map(|message| message.tool_calls)?;
        let described = calls.iter().map(|call| {
            let field = |name: &str| call["function"][name].as_str().unwrap_or_default();
            format!("{} {}", field("name"), field("arguments"))
        });
        Some(described.collect::<Vec<_>>().join("\n"))
    }
}
