//! The AWS calls that functions and operator commands make, answered locally.

use std::sync::Arc;

use anyhow::Result;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use engine::worker::Reporter;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use local_dynamo::Database;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use url::Url;

use crate::host::Host;
use crate::target::Deployment;

/// Lambda's own limit.
const PAYLOAD_BYTES: usize = 6 << 20;

pub(super) struct Services {
    pub(super) database: Database,
    /// The access key id that a caller must sign with. It keeps out other users and web pages.
    pub(super) key: String,
    pub(super) functions: Functions,
    pub(super) deployment: Deployment,
}

#[derive(Clone)]
pub(super) enum Functions {
    Here(Arc<Host>),
    /// Under `cargo lambda watch`, whose own async invoke blocks until the worker is done.
    Watched(Url),
}

type ServicesState = State<Arc<Services>>;

impl Services {
    pub(super) fn router(self) -> Router {
        let services = Arc::new(self);
        Router::new()
            .route("/", post(dynamodb))
            .route("/2015-03-31/functions/dev-worker/invocations", post(invoke))
            .route("/2015-03-31/functions/dev-worker/configuration", get(configuration))
            .route("/2016-08-19/account-settings", get(async || Json(json!({}))))
            .layer(middleware::from_fn_with_state(services.clone(), authorize))
            .layer(DefaultBodyLimit::max(3 * PAYLOAD_BYTES))
            .with_state(services)
    }

    async fn run_worker(&self, payload: Bytes, is_async: bool) -> Result<Bytes> {
        match &self.functions {
            // A stop waits for the jobs that come this way.
            Functions::Here(host) if is_async => {
                host.engine.ports.invoker.invoke(&serde_json::from_slice(&payload)?).await?;
                Ok(Bytes::new())
            }
            Functions::Here(host) => {
                let job = serde_json::from_slice(&payload)?;
                Ok(serde_json::to_vec(&host.workers.run(job, Reporter::default()).await?)?.into())
            }
            Functions::Watched(url) => {
                let invoke = reqwest::Client::builder()
                    .no_proxy()
                    .build()?
                    .post(url.join("2015-03-31/functions/worker/invocations")?);
                Ok(invoke.body(payload).send().await?.error_for_status()?.bytes().await?)
            }
        }
    }
}

async fn authorize(State(services): ServicesState, request: Request, next: Next) -> Response {
    let signature = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let key = signature
        .and_then(|it| it.split_once("Credential=")?.1.split('/').next())
        .unwrap_or_default();
    if key.as_bytes().ct_eq(services.key.as_bytes()).into() {
        next.run(request).await
    } else {
        StatusCode::FORBIDDEN.into_response()
    }
}

async fn dynamodb(State(services): ServicesState, headers: HeaderMap, body: Bytes) -> Response {
    let target = headers.get("x-amz-target").and_then(|value| value.to_str().ok()?.split_once('.'));
    let operation = target.map_or("", |(_, operation)| operation);
    let (status, body) =
        tokio::task::block_in_place(|| local_dynamo::call(&services.database, operation, &body));
    (
        StatusCode::from_u16(status).unwrap_or_default(),
        [(CONTENT_TYPE, local_dynamo::MEDIA_TYPE)],
        body,
    )
        .into_response()
}

async fn invoke(State(services): ServicesState, headers: HeaderMap, payload: Bytes) -> Response {
    let is_async = headers.get("x-amz-invocation-type").is_some_and(|kind| kind == "Event");
    let run = tokio::spawn(async move {
        services
            .run_worker(payload, is_async)
            .await
            .inspect_err(|error| tracing::error!(%error, "the worker failed"))
    });
    if is_async {
        return StatusCode::ACCEPTED.into_response();
    }
    match run.await {
        Ok(Ok(report)) => report.into_response(),
        _ => ([("x-amz-function-error", "Unhandled")], "{}").into_response(),
    }
}

async fn configuration(State(services): ServicesState) -> Json<Value> {
    let Deployment { environment, worker_timeout_seconds, .. } = &services.deployment;
    Json(json!({ "Timeout": worker_timeout_seconds, "Environment": { "Variables": environment } }))
}
