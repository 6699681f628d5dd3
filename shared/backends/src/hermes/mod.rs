//! Hermes Agent's runs API.
//!
//! A run's event stream can be opened once. It is kept across an approval and a stop; once it is
//! lost, the run is followed by polling its status.

mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::time::Duration;

use async_stream::try_stream;
use domain::approval::Decision;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use protocol::{Json, Part};
use reqwest::StatusCode;
use serde_json::json;
use tokio::sync::Mutex;

use self::wire::{Accepted, Report, Request, SessionMessages};
use crate::http::{self, Frames, Http, Pace};
use crate::{
    Backend, Caller, Event, Events, Pause, PauseKind, Resumption, Turn, events, just, reason,
    started, then,
};

/// How Hermes starts the output of a run that it reports as completed although the model said nothing.
const NO_REPLY: &str = "⚠️ No reply:";
const TWO_AT_ONCE: &str =
    "The agent asked for two approvals at once, and cannot tell the answers apart.";

pub(crate) struct Hermes {
    http: Http,
    model: Option<String>,
    instructions: Option<String>,
    caller: Caller,
    stream: Mutex<Option<Frames>>,
    tools_in_flight: AtomicIsize,
}

impl Hermes {
    pub(crate) fn new(
        http: Http,
        model: Option<String>,
        instructions: Option<String>,
        caller: Caller,
    ) -> Self {
        Self {
            http,
            model,
            instructions,
            caller,
            stream: Mutex::new(None),
            tools_in_flight: AtomicIsize::new(0),
        }
    }

    async fn status(&self, run: &str) -> Result<Report, Event> {
        http::poll(|| self.http.get(&["runs", run])).await?.ok_or(Event::failed(reason::FORGOTTEN))
    }

    async fn next_event(&self) -> Result<Option<Report>, Event> {
        let frame = Frames::next_of(&mut *self.stream.lock().await).await?;
        // An event of a later version, whose fields may have other types, is skipped.
        Ok(frame.map(|frame| serde_json::from_str(&frame.data).unwrap_or_default()))
    }

    /// `open` is the request for approval that the worker already knows of.
    fn follow(self: Arc<Self>, run: String, mut open: Option<Request>) -> Events {
        events(try_stream! {
            while let Some(report) = self.next_event().await? {
                match report.event.as_deref().unwrap_or_default() {
                    "message.delta" => yield Event::text(report.delta.unwrap_or_default()),
                    "tool.started" => {
                        self.tools_in_flight.fetch_add(1, Relaxed);
                        yield Event::using(report.tool.as_deref().unwrap_or("a tool"));
                    }
                    // While any tool is in flight, it may be the one that asked.
                    "tool.completed" => {
                        if self.tools_in_flight.fetch_sub(1, Relaxed) <= 1 && open.take().is_some() {
                            yield Event::Lapsed;
                        }
                    }
                    "approval.request" => {
                        ensure_answerable(open.replace(report.request()))?;
                        yield approval(&report.request(), PauseKind::Approval, describe(&report));
                    }
                    name => {
                        for event in ending(name.strip_prefix("run."), report.output) {
                            yield event;
                        }
                    }
                }
            }
            let mut pace = Pace::default();
            loop {
                let status = self.status(&run).await?;
                let waiting = status.waiting();
                let is_gone = |open: &mut Request| !waiting.as_ref().is_some_and(|it| it.is(open));
                if let Some(gone) = open.take_if(is_gone) {
                    if waiting.is_some() {
                        ensure_answerable(Some(gone))?;
                    } else {
                        self.withdraw(&run, &gone).await;
                    }
                    yield Event::Lapsed;
                }
                if let Some(request) = waiting.filter(|_| open.is_none()) {
                    yield self.approval_from_status(&request, &status).await;
                    open = Some(request);
                }
                for event in ending(status.status.as_deref(), status.output) {
                    yield event;
                }
                pace.wait().await;
            }
        })
    }

    /// 0.19.0's status does not say what waits. The session does, but without redaction.
    async fn approval_from_status(&self, request: &Request, status: &Report) -> Event {
        if let Some(details) = status.approval.as_deref().filter(|it| it.command.is_some()) {
            return approval(request, PauseKind::Approval, describe(details));
        }
        let path = ["..", "api", "sessions", &self.caller.session, "messages"];
        let read = http::poll::<SessionMessages>(|| self.http.get(&path));
        let messages = tokio::time::timeout(Duration::from_secs(5), read).await;
        let calls = messages.ok().and_then(|messages| messages.ok()??.newest_calls());
        let text = calls.unwrap_or("An action that the agent did not describe.".to_owned());
        approval(request, PauseKind::ApprovalForOperator, text)
    }

    /// For a request that the status no longer shows. Without ids, that may be a lapse or only
    /// another tool's event. If it does still wait, it must not take a later one's answer.
    async fn withdraw(&self, run: &str, request: &Request) {
        if request.id.is_none() {
            let deny = json!({ "choice": "deny" });
            _ = http::send_once(self.http.post(&["runs", run, "approval"], &deny)).await;
        }
    }

    /// Whether the decision reached its request, which is the one `waiting`.
    async fn decide(
        &self,
        run: &str,
        request: &Request,
        waiting: Request,
        decision: Option<Decision>,
    ) -> Result<bool, Event> {
        let choice = if decision == Some(Decision::Approve) { "once" } else { "deny" };
        let mut body = json!({ "choice": choice });
        if let Some(id) = request.id.clone().or(waiting.id) {
            body["request_id"] = json!(id);
        }
        if let Some(generation) = request.generation.clone().or(waiting.generation) {
            body["execution_generation"] = generation;
        }
        let response = http::send_once(self.http.post(&["runs", run, "approval"], &body)).await?;
        if response.status() == StatusCode::CONFLICT {
            return Ok(false);
        }
        http::accepted(response)
            .map(|_| true)
            .map_err(|_| Event::lost("The agent did not take the decision."))
    }
}

/// An answer without an id goes to the oldest request, so none may be `outstanding` before it.
fn ensure_answerable(outstanding: Option<Request>) -> Result<(), Event> {
    match outstanding {
        Some(Request { id: None, .. }) => Err(Event::lost(TWO_AT_ONCE)),
        _ => Ok(()),
    }
}

fn describe(request: &Report) -> String {
    let command = request.command.as_deref().unwrap_or_default();
    request.description.as_ref().map_or(command.to_owned(), |why| format!("{command}\n({why})"))
}

fn approval(request: &Request, kind: PauseKind, text: String) -> Event {
    Event::Paused(Pause {
        kind,
        parts: vec![Part::text(text)],
        token: Json::of(request).as_str().to_owned(),
    })
}

/// The events for a state in which a run is over; none for any other.
fn ending(state: Option<&str>, output: Option<String>) -> Vec<Event> {
    let output = output.filter(|text| !text.trim().is_empty() && !text.starts_with(NO_REPLY));
    match (state, output) {
        // The deltas also hold talk before tool calls, so `output` replaces them.
        (Some("completed"), Some(output)) => vec![Event::answer(output), Event::Done],
        (Some("completed"), None) => vec![Event::failed(reason::EMPTY)],
        (Some("failed" | "interrupted"), _) => vec![Event::failed(reason::ERROR)],
        (Some("cancelled"), _) => vec![Event::Stopped],
        _ => Vec::new(),
    }
}

impl Backend for Hermes {
    fn start(self: Arc<Self>, turn: Turn) -> Events {
        // A run writes to its session but does not read from it, hence the history.
        let mut body = json!({
            "input": turn.prompt.text, "session_id": self.caller.session, "conversation_history": turn.history,
        });
        for (key, value) in [("model", &self.model), ("instructions", &self.instructions)] {
            if let Some(value) = value {
                body[key] = json!(value);
            }
        }
        let request = self
            .http
            .post(&["runs"], &body)
            .header("idempotency-key", self.caller.task.to_string());
        then(async move {
            let Accepted { run_id: run } =
                http::parse(http::body(http::call(request).await?).await?)?;
            let listen = http::call(self.http.get(&["runs", &run, "events"]));
            Ok(started(
                &run.clone(),
                then(async move {
                    *self.stream.lock().await = listen.await.ok().map(Frames::with_keep_alives);
                    Ok(self.follow(run, None))
                }),
            ))
        })
    }

    fn rejoin(self: Arc<Self>, run: String, pause: Option<String>) -> Events {
        self.follow(run, pause.and_then(|token| serde_json::from_str(&token).ok()))
    }

    fn resume(self: Arc<Self>, Resumption { run, token, decision, .. }: Resumption) -> Events {
        then(async move {
            let request = http::parse(token)?;
            let Some(waiting) = self.status(&run).await?.waiting() else {
                self.withdraw(&run, &request).await;
                return Ok(just(Event::Lapsed).chain(self.follow(run, None)).boxed());
            };
            if waiting.is(&request) && self.decide(&run, &request, waiting, decision).await? {
                return Ok(started(&run.clone(), self.follow(run, None)));
            }
            // Following the run tells whether the request has lapsed or has company.
            Ok(self.follow(run, Some(request)))
        })
    }

    fn stop(self: Arc<Self>, run: String) -> Events {
        then(async move {
            // 404 means that the run is over, and following it tells how.
            http::fetch(|| self.http.post(&["runs", &run, "stop"], &json!({}))).await?;
            Ok(self.follow(run, None))
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(http::probe(self.http.get(&["capabilities"])))
    }
}
