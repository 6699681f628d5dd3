//! Each framework's way of telling a [`Mock`] run. The real programs are in `make interop`; these
//! add what they cannot be made to do, and stand in for CrewAI and the later Hermes.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;

use super::mock::{Mock, Run, Step, complaint};
use super::{items, merged};

type Reply = Result<Response, Box<Response>>;

pub(super) fn router() -> Router<Mock> {
    type Start = fn(Mock, HeaderMap, Value) -> Reply;
    let start = |begin: Start| {
        post(async move |State(mock), headers, Json(body)| {
            begin(mock, headers, body).unwrap_or_else(|refusal| *refusal)
        })
    };
    let status = |tell: fn(Run) -> Value| {
        get(async move |State(mock), Path(ids): Path<Vec<String>>| {
            report(&mock, ids.last().unwrap(), tell)
        })
    };
    let stop = || {
        post(async |State(mock), Path(ids): Path<Vec<String>>| {
            Json(halt(&mock, ids.last().unwrap()))
        })
    };
    Router::new()
        .route("/openai/chat/completions", start(openai))
        .route("/openclaw/v1/responses", start(openclaw))
        .route("/hermes/v1/runs", start(hermes))
        .route("/hermes/v1/runs/{id}", status(hermes_status))
        .route("/hermes/v1/runs/{id}/events", get(hermes_events))
        .route("/hermes/v1/runs/{id}/approval", post(hermes_approval))
        .route("/hermes/v1/runs/{id}/stop", stop())
        .route("/langgraph/threads/{thread}/state", get(langgraph_state))
        .route("/langgraph/threads/{thread}/runs/stream", start(langgraph))
        .route("/langgraph/threads/{thread}/runs/{id}", status(|run| json!({ "status": spell(&run, ["running", "success", "error", "interrupted"]) })))
        .route("/langgraph/threads/{thread}/runs/{id}/cancel", stop())
        .route("/langgraph/threads/{thread}/runs/{id}/join", status(|_| json!({ "__error__": { "error": "ValueError", "message": complaint() } })))
        .route("/crewai/kickoff", start(crewai))
        .route("/crewai/status/{id}", status(|run| json!({ "status": spell(&run, ["running", "completed", "error", ""]), "result": { "output": run.output }, "error": complaint() })))
        .route("/crewai-clients/kickoff", start(crewai))
        .route("/crewai-clients/{id}/status", status(|run| json!({ "state": spell(&run, ["STARTED", "SUCCESS", "FAILED", ""]), "status": complaint(), "result": run.output })))
        .route("/a2a", start(a2a))
        .route("/lambda", post(lambda))
}

/// What every run that completes reports, where its framework does.
fn usage() -> Value {
    json!({ "input_tokens": 10, "output_tokens": 5, "total_tokens": 15 })
}

fn spell<'a>(run: &Run, [running, completed, failed, stopped]: [&'a str; 4]) -> &'a str {
    match run.status {
        "completed" => completed,
        "failed" => failed,
        "stopped" => stopped,
        _ => running,
    }
}

fn find(mock: &Mock, id: &str) -> Option<Run> {
    mock.seen().runs.get(id.parse::<usize>().ok()?).filter(|run| run.status != "forgotten").cloned()
}

fn report(mock: &Mock, id: &str, tell: fn(Run) -> Value) -> Response {
    find(mock, id)
        .map_or(StatusCode::NOT_FOUND.into_response(), |run| Json(tell(run)).into_response())
}

fn halt(mock: &Mock, id: &str) -> Value {
    let run = &mut mock.seen().runs[id.parse::<usize>().unwrap()];
    if matches!(run.status, "running" | "waiting") {
        run.status = "stopped";
    }
    json!({})
}

/// `tell` gives a step's data; null is none.
fn sse(
    opening: String,
    name: &'static str,
    mut steps: Receiver<Step>,
    tell: impl Fn(Step) -> Value + Send + 'static,
) -> Reply {
    let frames =
        stream::poll_fn(move |context| steps.poll_recv(context)).map(move |step| match step {
            Step::Raw(bytes) => bytes,
            step => Some(tell(step))
                .filter(|data| !data.is_null())
                .map_or(":\n".to_owned(), |data| format!("event: {name}\r\ndata: {data}\r\n\r\n")),
        });
    let body = Body::from_stream(stream::iter([opening]).chain(frames).map(Ok::<_, Infallible>));
    Ok(([("content-type", "text/event-stream")], body).into_response())
}

fn openai(mock: Mock, headers: HeaderMap, body: Value) -> Reply {
    let (_, steps) =
        mock.begin(&items(&body["messages"]).last().unwrap()["content"], &body, headers, true)?;
    let usage = (body["stream_options"]["include_usage"] == true)
        .then(|| json!({ "prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15 }));
    sse(":\n".to_owned(), "message", steps, move |step| match step {
        Step::Text(text) => {
            json!({ "choices": [{ "delta": { "content": text }, "finish_reason": null }] })
        }
        Step::Done => {
            json!({ "choices": [{ "delta": {}, "finish_reason": "stop" }], "usage": usage })
        }
        _ => {
            json!({ "choices": [{ "delta": { "content": complaint() }, "finish_reason": "error" }] })
        }
    })
}

fn openclaw(mock: Mock, headers: HeaderMap, body: Value) -> Reply {
    let (id, steps) = mock.begin(&body["input"][0]["content"], &body, headers, true)?;
    sse(":\n".to_owned(), "any", steps, move |step| match step {
        Step::Text(text) => json!({ "type": "response.output_text.delta", "delta": text }),
        Step::Done => {
            let output = json!([{ "type": "message", "content": [{ "type": "output_text", "text": mock.seen().runs[id].output }] }]);
            json!({ "type": "response.completed", "response": { "output": output, "usage": usage() } })
        }
        _ => {
            json!({ "type": "response.failed", "response": { "error": { "message": complaint() } } })
        }
    })
}

fn hermes(mock: Mock, headers: HeaderMap, body: Value) -> Reply {
    let run = mock.begin(&body["input"], &body, headers, false)?;
    let id = run.0.to_string();
    mock.seen().unheard.push(run);
    Ok(Json(json!({ "run_id": id })).into_response())
}

async fn hermes_events(State(mock): State<Mock>, Path(id): Path<usize>) -> Response {
    let (_, steps) = mock.seen().unheard.extract_if(.., |run| run.0 == id).next().unwrap();
    let tell = move |step| match step {
        Step::Text(text) => json!({ "event": "message.delta", "delta": text }),
        Step::Ask => {
            json!({ "event": "approval.request", "prompt_id": "p1", "command": "rm -rf \u{1b}[2Jdata" })
        }
        Step::Done => {
            json!({ "event": "run.completed", "output": mock.seen().runs[id].output, "usage": usage() })
        }
        Step::Stopped => json!({ "event": "run.cancelled" }),
        _ => json!({ "event": "run.failed", "error": complaint() }),
    };
    sse(":\n".to_owned(), "message", steps, tell).unwrap()
}

fn hermes_status(run: Run) -> Value {
    let status = json!({ "status": spell(&run, ["running", "completed", "failed", "cancelled"]), "output": run.output, "execution_generation": 7, "usage": usage() });
    let waiting = json!({ "status": "waiting_for_approval", "pending_controls": [{ "prompt_id": "p1", "kind": "approval" }] });
    if run.status == "waiting" { merged(status, waiting) } else { status }
}

async fn hermes_approval(
    State(mock): State<Mock>,
    Path(id): Path<usize>,
    Json(body): Json<Value>,
) -> StatusCode {
    let run = &mut mock.seen().runs[id];
    run.decisions.push(body);
    if std::mem::replace(&mut run.status, "running") == "waiting" {
        StatusCode::OK
    } else {
        StatusCode::CONFLICT
    }
}

fn langgraph(mock: Mock, headers: HeaderMap, body: Value) -> Reply {
    let (id, steps) =
        mock.begin(&body["input"]["messages"][0]["content"], &body, headers, false)?;
    sse(
        format!("event: metadata\r\ndata: {{\"run_id\":\"{id}\"}}\r\n\r\n"),
        "messages",
        steps,
        |step| match step {
            Step::Text(text) => json!([{ "type": "AIMessageChunk", "content": text }, {}]),
            Step::Done => {
                json!([{ "type": "AIMessageChunk", "content": "", "usage_metadata": usage() }, {}])
            }
            _ => Value::Null,
        },
    )
}

/// The message `breakpoint` leaves the thread as `interrupt_before` does.
async fn langgraph_state(State(mock): State<Mock>) -> Json<Value> {
    let run = mock.last_run();
    let next = if run.text == "breakpoint" { vec!["node"] } else { vec![] };
    Json(
        json!({ "next": next, "values": { "messages": [{ "type": "ai", "content": run.output }] }, "interrupts": [] }),
    )
}

fn crewai(mock: Mock, headers: HeaderMap, body: Value) -> Reply {
    let (id, _) = mock.begin(&body["inputs"]["message"], &body, headers, false)?;
    Ok(Json(json!({ "kickoff_id": id.to_string() })).into_response())
}

/// A task that asks a question for good. Its cancel is refused, or for `deaf`, never answered.
fn stubborn(name: &str, method: &Value) -> Response {
    let status = json!({ "state": "TASK_STATE_INPUT_REQUIRED" });
    match (name, method == "CancelTask") {
        ("deaf", true) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        (_, true) => Json(json!({ "error": { "code": -32002 } })).into_response(),
        _ => Json(json!({ "result": { "id": name, "status": status } })).into_response(),
    }
}

fn a2a(mock: Mock, headers: HeaderMap, body: Value) -> Reply {
    let named =
        body["params"]["id"].as_str().or(body["params"]["message"]["parts"][0]["text"].as_str());
    if let Some(name @ ("stubborn" | "deaf")) = named {
        return Ok(stubborn(name, &body["method"]));
    }
    let task = |id: &str, run: &Run| {
        let state =
            format!("TASK_STATE_{}", spell(run, ["WORKING", "COMPLETED", "FAILED", "CANCELED"]));
        let said =
            json!({ "messageId": "m", "role": "ROLE_AGENT", "parts": [{ "text": complaint() }] });
        json!({ "id": id, "status": { "state": state, "message": (run.status == "failed").then_some(said) } })
    };
    if let Some(id) = body["params"]["id"].as_str() {
        if body["method"] == "CancelTask" {
            halt(&mock, id);
        }
        let artifacts = |run: &Run| json!({ "artifacts": [{ "artifactId": "a", "parts": [{ "text": run.output }] }] });
        let found =
            find(&mock, id).map(|run| json!({ "result": merged(task(id, &run), artifacts(&run)) }));
        return Ok(Json(
            found.unwrap_or(json!({ "error": { "code": -32001, "message": complaint() } })),
        )
        .into_response());
    }
    let (id, steps) = mock.begin(&body["params"]["message"]["parts"], &body, headers, false)?;
    let opening = json!({ "result": { "task": { "id": id.to_string(), "status": { "state": "TASK_STATE_WORKING" } } } });
    sse(format!("data: {opening}\n\n"), "message", steps, move |step| {
        let update = match step {
            Step::Text(text) => {
                json!({ "artifactUpdate": { "taskId": "t", "append": true, "artifact": { "artifactId": "a", "parts": [{ "text": text }] } } })
            }
            _ => {
                json!({ "statusUpdate": { "taskId": "t", "status": task("t", &mock.seen().runs[id])["status"] } })
            }
        };
        json!({ "result": update })
    })
}

/// `ask` is a question, whose answer comes back with the history, and `pay` needs approval.
/// `reply` returns what the message's metadata has under that name.
async fn lambda(State(mock): State<Mock>, headers: HeaderMap, Json(body): Json<Value>) -> Response {
    let (id, mut steps) = match mock.begin(&body["text"], &body, headers, false) {
        Ok(run) => run,
        Err(refusal) => return *refusal,
    };
    while steps.recv().await.is_some() {}
    let run = mock.seen().runs[id].clone();
    match run.status {
        "completed" if run.text == "ask" => {
            Json(json!({ "question": "Which one?", "usage": usage() })).into_response()
        }
        "completed" if run.text == "pay" && body["approval"].is_null() => {
            Json(json!({ "approval": { "amount": 5 } })).into_response()
        }
        "completed" if run.text == "reply" && body["approval"].is_null() => {
            Json(&body["message"]["metadata"]["reply"]).into_response()
        }
        "completed" if run.text == "proxy reply" => {
            Json(json!({ "statusCode": 200, "body": "Hi" })).into_response()
        }
        "completed" => Json(json!({ "text": run.output, "usage": usage() })).into_response(),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, complaint()).into_response(),
    }
}
