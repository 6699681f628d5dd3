//! Tells the page when the gateway does not answer, and finds the gateway again afterwards.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::{Method, StatusCode};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::api::ConsoleState;
use crate::target::Target;

/// A read that has taken this long may only be a large one, so a small one is tried beside it.
const SLOW_READ: Duration = Duration::from_secs(2);
const SMALL_READ_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) fn response(detail: &str) -> Response {
    let problem = json!({ "error": "The gateway does not answer.", "detail": detail });
    (StatusCode::SERVICE_UNAVAILABLE, Json(problem)).into_response()
}

/// Only a read is given up. A change that is under way is left to finish.
pub(super) async fn watch(State(console): ConsoleState, request: Request, next: Next) -> Response {
    let (target, is_read) = (console.target().await, request.method() == Method::GET);
    let response = tokio::select! {
        response = next.run(request) => response,
        () = until_silent(&target), if is_read => response("a read timed out"),
    };
    if response.status() == StatusCode::SERVICE_UNAVAILABLE {
        tokio::spawn(async move {
            if let Ok(Some(reopened)) = timeout(SMALL_READ_TIMEOUT, target.reopened()).await {
                *console.target.write().await = Arc::new(reopened);
            }
        });
    }
    response
}

async fn until_silent(target: &Target) {
    loop {
        sleep(SLOW_READ).await;
        if timeout(SMALL_READ_TIMEOUT, target.operator.config()).await.is_err() {
            return;
        }
    }
}
