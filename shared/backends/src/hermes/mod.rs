//! Hermes Agent's runs API.
//!
//! A run's event stream is kept across an approval and a stop. Once it is lost, it is opened again
//! if its events had ids. Otherwise the run is followed by polling its status.

mod wire;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use domain::approval::Resolution;
use domain::{Cause, Failure};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use protocol::Part;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use self::wire::{Accepted, HermesReport, PendingRequest, RequestRef, SessionMessages};
use crate::http::{self, Backoff, ErrorReply, Frames, Http};
use crate::{
    Backend, Caller, PauseRequestKind, Resumption, RunEvent, RunEvents, Turn, events, just, reason,
    started, then,
};

const TWO_AT_ONCE: &str =
    "The agent asked for two approvals at once, and cannot tell the answers apart.";
/// The codes of a 503 after which the run may exist. The same idempotency key finds it, or starts it.
const ASK_AGAIN: &[&str] =
    &["admission_queued", "idempotency_key_in_flight", "storage_unavailable", "chain_moved"];

pub(crate) struct Hermes {
    http: Http,
    model: Option<String>,
    instructions: Option<String>,
    caller: Caller,
    stream: Mutex<Listener>,
}

/// The run's events, and what they have said that its status may not.
#[derive(Default)]
struct Listener {
    frames: Option<Frames>,
    /// The id of the newest event, until the stream has been opened again from there.
    resumes_at: Option<Arc<str>>,
    tools_in_flight: isize,
    /// Requests that wait behind the open one.
    queued: VecDeque<PendingRequest>,
}

impl Listener {
    /// What an event means, given the request that the worker knows of.
    fn translate(
        &mut self,
        report: HermesReport,
        open: &mut Option<RequestRef>,
    ) -> Result<Vec<RunEvent>, RunEvent> {
        let mut events = Vec::new();
        match report.event.as_deref().unwrap_or_default() {
            "message.delta" => events.push(RunEvent::text(report.delta.unwrap_or_default())),
            "tool.started" => {
                self.tools_in_flight += 1;
                events.push(RunEvent::using(report.tool.as_deref().unwrap_or("a tool")));
            }
            "tool.completed" => {
                self.tools_in_flight -= 1;
                // While any tool is in flight, it may be the one that asked.
                if self.tools_in_flight <= 0 {
                    self.queued.clear();
                    events.extend(open.take().map(|_| RunEvent::Lapsed));
                }
            }
            "approval.request" | "clarify.request" => {
                ensure_answerable(open.as_ref())?;
                if open.as_ref().is_none_or(|open| !open.is(&report.request())) {
                    self.queued.push_back(report.asking());
                }
            }
            "approval.settled" | "clarify.settled" => {
                self.queued.retain(|asking| !asking.request.is(&report.request()));
                events.extend(
                    open.take_if(|open| open.is(&report.request())).map(|_| RunEvent::Lapsed),
                );
            }
            // Events are missing, so only the status can be trusted.
            "replay.truncated" => (self.frames, self.resumes_at) = (None, None),
            // The status may have what this event lacks.
            "run.completed" if report.output.is_none() => {
                (self.frames, self.resumes_at) = (None, None)
            }
            name => events = report.ending(name.strip_prefix("run.")),
        }
        Ok(events)
    }
}

impl Hermes {
    pub(crate) fn new(
        http: Http,
        model: Option<String>,
        instructions: Option<String>,
        caller: Caller,
    ) -> Self {
        Self { http, model, instructions, caller, stream: Mutex::default() }
    }

    async fn create(&self, body: &Value) -> Result<String, RunEvent> {
        let request = || {
            self.http.post(&["runs"], body).header("idempotency-key", self.caller.task.to_string())
        };
        let (mut backoff, mut may_exist) = (Backoff::default(), false);
        loop {
            let failure = match http::send_once(request()).await {
                Ok(Ok(response)) => {
                    return Ok(http::parse::<Accepted>(http::body(response).await?)?.run_id);
                }
                Ok(Err(refusal)) if refusal.has_code(ASK_AGAIN) => {
                    let reply: Value = http::parse(&refusal.body)?;
                    if let Some(run) =
                        reply["run_id"].as_str().or(reply["error"]["run_id"].as_str())
                    {
                        return Ok(run.to_owned());
                    }
                    may_exist = true;
                    refusal.into_busy()
                }
                Ok(Err(refusal)) => refusal.into(),
                Err(failure) => failure,
            };
            // The worker takes a busy backend to have started nothing.
            if !may_exist || !matches!(failure, RunEvent::Busy(..)) {
                return Err(failure);
            }
            backoff.wait().await;
        }
    }

    async fn status(&self, run: &str) -> Result<HermesReport, RunEvent> {
        http::read_json_retrying(|| self.http.get(&["runs", run]))
            .await?
            .ok_or(RunEvent::failed(reason::FORGOTTEN))
    }

    async fn listen(&self, run: &str, after: Option<&str>) -> Option<Frames> {
        let request = self.http.get(&["runs", run, "events"]);
        let request = after.into_iter().fold(request, |it, id| it.header("last-event-id", id));
        Some(Frames::of(http::send_once_for_success(request).await.ok()?).with_keep_alives())
    }

    /// What the stream says next; `None` once it is lost.
    async fn next_events(
        &self,
        run: &str,
        open: &mut Option<RequestRef>,
    ) -> Result<Option<Vec<RunEvent>>, RunEvent> {
        let stream = &mut *self.stream.lock().await;
        if open.is_none()
            && let Some(asking) = stream.queued.pop_front()
        {
            *open = Some(asking.request.clone());
            return Ok(Some(vec![asking.into()]));
        }
        loop {
            if let Some(frame) = Frames::next_of(&mut stream.frames).await? {
                stream.resumes_at = frame.last_event_id;
                // An event of a later version, whose fields may have other types, is skipped.
                return stream
                    .translate(http::parse(frame.data).unwrap_or_default(), open)
                    .map(Some);
            }
            let Some(id) = stream.resumes_at.take() else { return Ok(None) };
            stream.frames = self.listen(run, Some(&id)).await;
        }
    }

    /// `open` is the request that the worker already knows of.
    fn follow(self: Arc<Self>, run: String, mut open: Option<RequestRef>) -> RunEvents {
        events(try_stream! {
            while let Some(events) = self.next_events(&run, &mut open).await? {
                for event in events {
                    yield event;
                }
            }
            let mut backoff = Backoff::default();
            loop {
                let status = self.status(&run).await?;
                let waiting = status.waiting();
                if let Some(gone) = open.take_if(|open| !waiting.iter().any(|it| it.request.is(open))) {
                    if waiting.is_empty() {
                        self.withdraw(&run, &gone).await;
                    } else {
                        ensure_answerable(Some(&gone))?;
                    }
                    yield RunEvent::Lapsed;
                }
                if let Some(asking) = waiting.into_iter().next().filter(|_| open.is_none()) {
                    open = Some(asking.request.clone());
                    yield self.described(asking).await.into();
                }
                if status.status.as_deref() == Some("unknown") {
                    Err(self.resolve_unknown(&run, &status).await)?;
                }
                for event in status.ending(status.status.as_deref()) {
                    yield event;
                }
                backoff.wait().await;
            }
        })
    }

    /// After a crash, 0.23 holds the session's later runs until the one that was cut off is closed.
    async fn resolve_unknown(&self, run: &str, status: &HermesReport) -> RunEvent {
        let body = json!({ "admission_id": status.admission_id, "execution_generation": status.execution_generation });
        match http::read_retrying(|| self.http.post(&["runs", run, "resolve-unknown"], &body)).await
        {
            Ok(_) => RunEvent::failed(
                "The agent restarted during the run, and cannot tell how far it got.",
            )
            .because(Cause::saying("the run's status is unknown")),
            Err(failure) => failure,
        }
    }

    /// 0.19.0's status does not say what waits. The session does, but without redaction.
    async fn described(&self, asking: PendingRequest) -> PendingRequest {
        if !asking.parts.is_empty() {
            return asking;
        }
        let path = ["..", "api", "sessions", &self.caller.session, "messages"];
        let read = http::read_json_retrying::<SessionMessages>(|| self.http.get(&path));
        let messages = tokio::time::timeout(Duration::from_secs(5), read).await;
        let calls = messages.ok().and_then(|messages| messages.ok()??.newest_calls());
        PendingRequest {
            kind: PauseRequestKind::ApprovalForOperator,
            parts: calls.map(Part::text).into_iter().collect(),
            ..asking
        }
    }

    /// For a request that the status no longer shows. Before 0.23, that may be a lapse or only
    /// another tool's event. If it does still wait, it must not take a later one's answer.
    async fn withdraw(&self, run: &str, request: &RequestRef) {
        if request.id.is_none() || request.generation.is_none() {
            _ = self.reply(run, request, "approval", json!({ "choice": "deny" })).await;
        }
    }

    /// Whether the reply reached its request.
    async fn reply(
        &self,
        run: &str,
        request: &RequestRef,
        route: &str,
        mut body: Value,
    ) -> Result<bool, RunEvent> {
        if let Some(id) = &request.id {
            body["request_id"] = json!(id);
        }
        if let Some(generation) = &request.generation {
            body["execution_generation"] = generation.clone();
        }
        match http::send_once(self.http.post(&["runs", run, route], &body))
            .await
            .map_err(RunEvent::with_run_alive)?
        {
            Ok(response) => {
                let reply: Value =
                    http::parse(http::body(response).await.unwrap_or_default()).unwrap_or_default();
                Ok(reply["status"] != "already_resolved")
            }
            Err(ErrorReply { status: 409, .. }) => Ok(false),
            Err(refusal) => Err(RunEvent::from(refusal).with_run_alive()),
        }
    }
}

/// An answer without an id goes to the oldest request, so none may be `outstanding` before it.
fn ensure_answerable(outstanding: Option<&RequestRef>) -> Result<(), RunEvent> {
    match outstanding {
        Some(RequestRef { id: None, .. }) => Err(RunEvent::lost(TWO_AT_ONCE)),
        _ => Ok(()),
    }
}

impl Backend for Hermes {
    fn start(self: Arc<Self>, turn: Turn) -> RunEvents {
        let mut body = json!({
            "input": turn.prompt.text, "session_id": self.caller.session, "conversation_history": turn.history,
        });
        // Given no history, 0.22 loads its own, with the turns that were canceled or have expired.
        // It does not if an earlier response is named, and it ignores a name that it does not know.
        if turn.history.is_empty() && !turn.opens_context {
            body["previous_response_id"] = json!("none");
        }
        for (key, value) in [("model", &self.model), ("instructions", &self.instructions)] {
            if let Some(value) = value {
                body[key] = json!(value);
            }
        }
        then(async move {
            let run = self.create(&body).await?;
            let id = run.clone();
            let rest = then(async move {
                self.stream.lock().await.frames = self.listen(&run, None).await;
                Ok(self.follow(run, None))
            });
            Ok(started(&id, rest))
        })
    }

    fn rejoin(self: Arc<Self>, run: String, pause: Option<String>) -> RunEvents {
        self.follow(run, pause.and_then(|handle| serde_json::from_str(&handle).ok()))
    }

    fn resume(self: Arc<Self>, resumption: Resumption) -> RunEvents {
        let (route, body) = match resumption.resolution() {
            Some(Resolution::Approved) => ("approval", json!({ "choice": "once" })),
            Some(_) => ("approval", json!({ "choice": "deny" })),
            None => ("clarify", json!({ "answer": resumption.turn.prompt.text })),
        };
        let Resumption { run, handle, .. } = resumption;
        then(async move {
            let mut request: RequestRef = http::parse(handle)?;
            let status = self.status(&run).await?;
            request.generation = request.generation.or(status.execution_generation.clone());
            // A reply without an id goes to whatever waits, so that must be this request.
            match status.waiting().first().filter(|_| request.id.is_none()) {
                Some(other) if !other.request.is(&request) => {
                    return Ok(self.follow(run, Some(request)));
                }
                None if request.id.is_none() => self.withdraw(&run, &request).await,
                _ if self.reply(&run, &request, route, body).await? => {
                    return Ok(started(&run.clone(), self.follow(run, None)));
                }
                _ => {}
            }
            Ok(just(RunEvent::Lapsed).chain(self.follow(run, None)).boxed())
        })
    }

    fn stop(self: Arc<Self>, run: Option<String>) -> RunEvents {
        let Some(run) = run else { return just(RunEvent::Unstoppable) };
        then(async move {
            match http::read_retrying(|| self.http.post(&["runs", &run, "stop"], &json!({}))).await
            {
                // A 404 or a 409 means that the run is over or was cut off. Following it tells which.
                Err(RunEvent::Lost(failure)) if failure.status() == Some(409) => {}
                outcome => _ = outcome?,
            }
            Ok(self.follow(run, None))
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async { http::probe(self.http.get(&["capabilities"])).await.map(drop) })
    }
}
