//! A model at `/openai` and an A2A agent at `/a2a`, which take no time to think.

use std::convert::Infallible;
use std::time::Duration;

use async_stream::stream;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};
use tokio::net::TcpSocket;
use tokio::sync::watch;

pub(crate) const ANSWER: &str = "forty-two";
/// With this prompt, the model goes on until `/release`.
pub(crate) const HOLD: &str = "hold";
const TOKEN_GAP: Duration = Duration::from_secs(10);

pub(crate) async fn serve() -> anyhow::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.bind("127.0.0.1:0".parse()?)?;
    let listener = socket.listen(4096)?;
    let url = format!("http://{}", listener.local_addr()?);
    let endpoint = format!("{url}/a2a");
    let card = json!({
        "name": "agent", "description": "Answers at once.", "version": "1", "skills": [],
        "capabilities": { "streaming": true }, "defaultInputModes": ["text/plain"], "defaultOutputModes": ["text/plain"],
        "supportedInterfaces": [{ "url": endpoint, "protocolBinding": "JSONRPC", "protocolVersion": "1.0" }],
    });
    let router = Router::new()
        .route("/openai/chat/completions", post(complete))
        .route(
            "/release",
            post(async |State(release): State<watch::Sender<()>>| release.send_replace(())),
        )
        .route("/a2a", post(a2a))
        .route("/a2a/.well-known/agent-card.json", get(async move || Json(card)))
        .with_state(watch::Sender::new(()));
    println!("{}", json!({ "url": url }));
    Ok(axum::serve(listener.tap_io(|it| _ = it.set_nodelay(true)), router).await?)
}

fn events(body: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, "text/event-stream")], body.into()).into_response()
}

async fn complete(
    State(release): State<watch::Sender<()>>,
    Json(request): Json<Value>,
) -> Response {
    let token = format!("data: {}\n\n", json!({ "choices": [{ "delta": { "content": ANSWER } }] }));
    let end = format!(
        "data: {}\n\ndata: [DONE]\n\n",
        json!({ "choices": [{ "delta": {}, "finish_reason": "stop" }], "usage": { "total_tokens": 15 } })
    );
    let prompt = request["messages"].as_array().and_then(|all| all.last()?["content"].as_str());
    let (holds, mut released) = (prompt == Some(HOLD), release.subscribe());
    if prompt == Some(crate::streams::PROBE) || holds {
        // As a model does, it has more to say straight after its first token.
        return events(Body::from_stream(stream! {
            yield Ok::<_, Infallible>(token.repeat(2));
            let gap = if holds { TOKEN_GAP } else { Duration::from_millis(50) };
            while tokio::time::timeout(gap, released.changed()).await.is_err() && holds {
                yield Ok(token.clone());
            }
            yield Ok(end);
        }));
    }
    events(token + &end)
}

async fn a2a(Json(request): Json<Value>) -> Response {
    let id = uuid::Uuid::new_v4();
    let task = json!({
        "id": id, "contextId": id, "status": { "state": "TASK_STATE_COMPLETED" },
        "artifacts": [{ "artifactId": "a", "parts": [{ "text": ANSWER }] }],
    });
    let reply = json!({ "jsonrpc": "2.0", "id": request["id"], "result": { "task": task } });
    match request["method"].as_str() {
        Some("SendStreamingMessage") => events(format!("data: {reply}\n\n")),
        _ => Json(reply).into_response(),
    }
}
