//! One process of a function, and its Runtime API.

use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http::{HeaderMap, StatusCode};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot};

use crate::function::Function;

/// What the process asks of the Runtime API.
pub(crate) enum Ask {
    Next(oneshot::Sender<Response>),
    /// Dropping `_taken` tells the process that its response has been read.
    Respond {
        streamed: bool,
        failed: bool,
        body: Body,
        _taken: oneshot::Sender<()>,
    },
}

pub(crate) struct Instance {
    pub(crate) pid: u32,
    child: Child,
    asks: mpsc::UnboundedReceiver<Ask>,
    /// The open request for the next event.
    pub(crate) waiting: Option<oneshot::Sender<Response>>,
    server: tokio::task::JoinHandle<std::io::Result<()>>,
}

type Asks = State<Arc<mpsc::UnboundedSender<Ask>>>;

impl Instance {
    pub(crate) async fn spawn(function: &Function) -> Result<Self> {
        let (listener, port) = crate::listen().await?;
        let (sender, asks) = mpsc::unbounded_channel();
        let api = Router::new()
            .route("/2018-06-01/runtime/invocation/next", get(next))
            .route(
                "/2018-06-01/runtime/invocation/{id}/response",
                post(|asks, headers, body| respond(asks, headers, body, false)),
            )
            .route(
                "/2018-06-01/runtime/invocation/{id}/error",
                post(|asks, headers, body| respond(asks, headers, body, true)),
            );
        let server = crate::serve(listener, api.with_state(Arc::new(sender)));
        let inherited = ["PATH", "PYTHONPATH"]
            .into_iter()
            .filter_map(|name| Some((name, std::env::var_os(name)?)));
        let child = Command::new(&function.command[0])
            .args(&function.command[1..])
            .env_clear()
            .envs(inherited)
            .envs(function.environment.iter().cloned())
            .envs([
                ("AWS_LAMBDA_RUNTIME_API", &*format!("127.0.0.1:{port}")),
                ("AWS_LAMBDA_FUNCTION_NAME", &function.name),
                ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST"),
                ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "128"),
                ("AWS_REGION", "us-east-1"),
                ("AWS_DEFAULT_REGION", "us-east-1"),
                // The key id is how the host tells whose AWS call it is.
                ("AWS_ACCESS_KEY_ID", &function.name),
                ("AWS_SECRET_ACCESS_KEY", "unused"),
                ("AWS_EC2_METADATA_DISABLED", "true"),
            ])
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| {
                format!("cannot start {}; run `cargo build --workspace`", function.command[0])
            })?;
        Ok(Self { pid: child.id().unwrap_or_default(), child, asks, waiting: None, server })
    }

    pub(crate) async fn ask(&mut self) -> Result<Ask> {
        tokio::select! {
            biased;
            Some(ask) = self.asks.recv() => Ok(ask),
            status = self.child.wait() => anyhow::bail!("the process ended: {}", status?),
        }
    }

    pub(crate) fn is_alive(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if let Some(pid) = self.child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            _ = kill_process(pid, signal);
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.server.abort();
    }
}

pub(crate) fn event(payload: Bytes, function: &Function) -> Response {
    let deadline = crate::micros() / 1000 + function.timeout.as_millis() as u64;
    let headers = [
        ("content-type", "application/json".to_owned()),
        ("lambda-runtime-aws-request-id", uuid::Uuid::new_v4().to_string()),
        ("lambda-runtime-deadline-ms", deadline.to_string()),
        (
            "lambda-runtime-invoked-function-arn",
            format!("arn:aws:lambda:us-east-1:000000000000:function:{}", function.name),
        ),
    ];
    (headers, payload).into_response()
}

async fn next(State(asks): Asks) -> Response {
    let (sender, event) = oneshot::channel();
    _ = asks.send(Ask::Next(sender));
    event.await.unwrap_or_else(|_| StatusCode::GONE.into_response())
}

async fn respond(State(asks): Asks, headers: HeaderMap, body: Body, failed: bool) -> StatusCode {
    let streamed = headers
        .get("lambda-runtime-function-response-mode")
        .is_some_and(|mode| mode == "streaming");
    let (_taken, taken) = oneshot::channel();
    _ = asks.send(Ask::Respond { streamed, failed, body, _taken });
    _ = taken.await;
    StatusCode::ACCEPTED
}
