//! `/healthz`, `/readyz` and `/metrics`.

use std::time::Duration;

use axum::response::{IntoResponse, Response};
use engine::Freshness;
use http::header::CONTENT_TYPE;
use http::{Request, StatusCode};
use hyper::body::Incoming;

use super::Host;

const STORE_TIMEOUT: Duration = Duration::from_secs(2);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) async fn answer(host: &Host, request: &Request<Incoming>) -> Response {
    let not_ready = |why: &'static str| (StatusCode::SERVICE_UNAVAILABLE, why).into_response();
    match request.uri().path() {
        // A restart would not bring the database back, and would lose the answers that wait for it.
        "/healthz" => "ok\n".into_response(),
        "/readyz" if host.engine.is_stopping() => not_ready("stopping\n"),
        "/readyz" if !reads_store(host).await => not_ready("the database cannot be read\n"),
        "/readyz" => "ready\n".into_response(),
        "/metrics" => {
            let metrics = &host.metrics;
            metrics.connections.set(host.connections.count() as i64);
            metrics.jobs.set(host.workers.count() as i64);
            ([(CONTENT_TYPE, OPEN_METRICS)], metrics.text()).into_response()
        }
        _ => (StatusCode::NOT_FOUND, "use /healthz, /readyz or /metrics\n").into_response(),
    }
}

async fn reads_store(host: &Host) -> bool {
    let tenant = domain::Tenant::default();
    let read = tokio::time::timeout(
        STORE_TIMEOUT,
        Box::pin(host.engine.config(&tenant, Freshness::Current)),
    );
    matches!(read.await, Ok(Ok(_)))
}
