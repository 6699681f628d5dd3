//! What a test may ask of the host itself.

use std::sync::Arc;

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Host;

#[derive(Deserialize)]
struct Failing {
    services: Vec<String>,
    /// They refuse as IAM does, and not as in an outage.
    #[serde(default)]
    denied: bool,
}

pub(crate) fn router() -> Router<Arc<Host>> {
    let report = |read: fn(&Host) -> Value| {
        get(async move |State(host): State<Arc<Host>>| Json(read(&host)))
    };
    let recycle = async |State(host): State<Arc<Host>>| {
        host.functions.values().for_each(|function| function.recycle());
        Json(json!({}))
    };
    let fail = async |State(host): State<Arc<Host>>, Json(failing): Json<Failing>| {
        let state = &mut *host.aws.state();
        (state.failing, state.denies) = (failing.services, failing.denied);
        Json(json!({}))
    };
    let fail_streams = async |State(host): State<Arc<Host>>, Json(fault)| {
        host.function("worker").set_stream_fault(fault);
        Json(json!({}))
    };
    Router::new()
        .route("/_host/calls", report(|host| json!(std::mem::take(&mut host.aws.state().calls))))
        .route("/_host/notices", report(|host| json!(host.aws.state().notices)))
        .route(
            "/_host/invocations",
            report(|host| host.functions.values().flat_map(|it| it.take_invocations()).collect()),
        )
        .route(
            "/_host/instances",
            report(|host| host.functions.values().flat_map(|it| it.instances()).collect()),
        )
        .route(
            "/_host/throttles",
            report(|host| host.functions.values().flat_map(|it| it.take_throttles()).collect()),
        )
        .route("/_host/recycle", post(recycle))
        .route("/_host/fail", post(fail))
        .route("/_host/fail-streams", post(fail_streams))
}
