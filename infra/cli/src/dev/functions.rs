//! What API Gateway does on AWS: routes requests to agent-card and ingress.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, BodyDataStream};
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use engine::Engine;
use futures_util::StreamExt;
use http::request::Parts;

pub(super) const TIMEOUT: Duration = Duration::from_secs(900);
/// Lambda's own limit.
pub(super) const PAYLOAD_BYTES: usize = 6 << 20;

pub(super) fn router(engine: Arc<Engine>) -> Router {
    Router::new().fallback(handle).with_state(engine)
}

/// Keeps just enough of a body that is too large for ingress to refuse it in A2A's terms. The rest
/// is read too, since a client that is cut off while it writes never sees the reply.
async fn read(mut chunks: BodyDataStream) -> Vec<u8> {
    let mut body = Vec::new();
    while let Some(Ok(chunk)) = chunks.next().await {
        if body.len() <= domain::limits::REQUEST_BYTES {
            body.extend_from_slice(&chunk);
        }
    }
    body
}

async fn handle(
    State(engine): State<Arc<Engine>>,
    Query(query): Query<Vec<(String, String)>>,
    parts: Parts,
    body: Body,
) -> Response {
    let request = runtime::HttpRequest {
        method: parts.method,
        path: parts.uri.path().to_owned(),
        query,
        headers: parts.headers,
        body: read(body.into_data_stream()).await.into(),
        prefix: String::new(),
        id: uuid::Uuid::new_v4().to_string(),
        deadline: engine.now() + TIMEOUT,
    };
    if request.path.contains("/.well-known/") {
        return agent_card::handle(&engine, &request).await.into_response();
    }
    // As on Lambda, a client that hangs up does not cut a write short.
    match tokio::spawn(ingress::handle(engine, request)).await {
        Ok(response) => response.map(|body| Body::from_stream(body.map(Ok::<_, Infallible>))),
        Err(_) => http::StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
