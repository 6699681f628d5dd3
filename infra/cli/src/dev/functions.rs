//! What API Gateway does on AWS: routes requests to agent-card and ingress.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Query, State};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use http::request::Parts;
use ingress::Ingress;

pub(super) const TIMEOUT: Duration = Duration::from_secs(900);
/// Lambda's own limit. Ingress refuses at a lower one, with a proper error.
pub(super) const PAYLOAD_BYTES: usize = 6 << 20;

pub(super) fn router(ingress: Arc<Ingress>) -> Router {
    Router::new().fallback(handle).layer(DefaultBodyLimit::max(PAYLOAD_BYTES)).with_state(ingress)
}

async fn handle(
    State(ingress): State<Arc<Ingress>>,
    Query(query): Query<Vec<(String, String)>>,
    parts: Parts,
    body: Bytes,
) -> Response {
    let request = runtime::Request {
        method: parts.method,
        path: parts.uri.path().to_owned(),
        query,
        headers: parts.headers,
        body,
        prefix: String::new(),
        id: uuid::Uuid::new_v4().to_string(),
        deadline: ingress.store.now() + TIMEOUT,
    };
    if request.path.contains("/.well-known/") {
        return agent_card::handle(&ingress.store, &request).await.into_response();
    }
    // As on Lambda, a client that hangs up does not cut a write short.
    match tokio::spawn(ingress.handle(request)).await {
        Ok(response) => response.map(|body| Body::from_stream(body.map(Ok::<_, Infallible>))),
        Err(_) => http::StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
