//! The AWS endpoint. It records each of the functions' calls, and can delay or fail them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use local_dynamo::Database;
use serde::Serialize;
use serde_json::{Value, json};

use crate::units::Meter;
use crate::{Host, function, micros, secrets};

pub(crate) struct Services {
    database: Database,
    forwarder: reqwest::Client,
    state: Mutex<Recorded>,
}

#[derive(Default)]
pub(crate) struct Recorded {
    pub(crate) calls: Vec<Call>,
    pub(crate) failing: Vec<String>,
    pub(crate) notices: Vec<String>,
    secrets: secrets::Vault,
    meter: Meter,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Call {
    function: String,
    service: &'static str,
    pub(crate) operation: String,
    pub(crate) index: Option<String>,
    pub(crate) keys: Vec<String>,
    pub(crate) actions: Vec<&'static str>,
    start_us: u64,
    end_us: u64,
    pub(crate) read_units: f64,
    pub(crate) write_units: u64,
}

impl Services {
    pub(crate) fn new() -> anyhow::Result<Self> {
        let forwarder = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self { database: Database::memory()?, forwarder, state: Mutex::default() })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, Recorded> {
        self.state.lock().expect("the host does not panic")
    }
}

pub(crate) fn router() -> Router<Arc<Host>> {
    let account = json!({ "AccountLimit": { "ConcurrentExecutions": 1000, "UnreservedConcurrentExecutions": 1000 } });
    Router::new()
        .route("/", post(json_or_query_service))
        .route("/2015-03-31/functions/{name}/invocations", post(invoke))
        .route("/2015-03-31/functions/{name}/configuration", get(configuration))
        .route("/2016-08-19/account-settings", get(async move || Json(account)))
}

fn header(headers: &HeaderMap, name: impl http::header::AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn reply((status, body): (u16, String)) -> Response {
    (
        StatusCode::from_u16(status).unwrap_or_default(),
        [(CONTENT_TYPE, local_dynamo::MEDIA_TYPE)],
        body,
    )
        .into_response()
}

fn refusal(status: StatusCode, kind: &'static str) -> Response {
    (status, [("x-amzn-errortype", kind)], Json(json!({ "__type": kind, "message": kind })))
        .into_response()
}

/// Begins the record of a call, after any delay. An error is the injected failure.
async fn begin(
    host: &Host,
    headers: &HeaderMap,
    service: &'static str,
    operation: &str,
) -> Result<Call, Response> {
    let key = header(headers, AUTHORIZATION)
        .split_once("Credential=")
        .and_then(|(_, rest)| rest.split('/').next());
    let function =
        key.filter(|key| host.functions.contains_key(*key)).unwrap_or_default().to_owned();
    let call = Call {
        function,
        service,
        operation: operation.to_owned(),
        start_us: micros(),
        ..Call::default()
    };
    if call.function.is_empty() {
        return Ok(call);
    }
    if host.options.aws_delay_ms > 0 {
        // Tokio's timer would add up to a millisecond of its own.
        let delay = Duration::from_millis(host.options.aws_delay_ms);
        _ = tokio::task::spawn_blocking(move || std::thread::sleep(delay)).await;
    }
    if host.aws.state().failing.iter().any(|failing| failing == service) {
        return Err(refusal(StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError"));
    }
    Ok(call)
}

fn end(host: &Host, call: Call) {
    if !call.function.is_empty() {
        host.aws.state().calls.push(Call { end_us: micros(), ..call });
    }
}

async fn json_or_query_service(
    State(host): State<Arc<Host>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, Response> {
    let Some((prefix, operation)) = header(&headers, "x-amz-target").split_once('.') else {
        let mut call = begin(&host, &headers, "sns", "Publish").await?;
        let mut form: BTreeMap<_, _> = url::form_urlencoded::parse(&body).into_owned().collect();
        call.keys.extend(form.remove("TopicArn"));
        host.aws.state().notices.extend(form.remove("Message"));
        end(&host, call);
        return Ok("<PublishResponse><PublishResult><MessageId>1</MessageId></PublishResult></PublishResponse>".into_response());
    };
    let service = if prefix == "secretsmanager" { "secretsmanager" } else { "dynamodb" };
    let mut call = begin(&host, &headers, service, operation).await?;
    let request: Value = serde_json::from_slice(&body).unwrap_or_default();
    let answer = if service == "dynamodb" {
        let answer = tokio::task::block_in_place(|| {
            local_dynamo::call(&host.aws.database, operation, &body)
        });
        host.aws.state().meter.charge(&mut call, &request, &answer);
        answer
    } else {
        let ids =
            request["SecretIdList"].as_array().into_iter().flatten().chain([&request["SecretId"]]);
        call.keys = ids.filter_map(Value::as_str).map(str::to_owned).collect();
        match &host.options.secrets_endpoint {
            Some(endpoint) => {
                forward(&host, endpoint, &headers, body).await.unwrap_or((502, "{}".to_owned()))
            }
            None => host.aws.state().secrets.call(operation, &request),
        }
    };
    end(&host, call);
    Ok(reply(answer))
}

async fn forward(
    host: &Host,
    endpoint: &str,
    headers: &HeaderMap,
    body: Bytes,
) -> reqwest::Result<(u16, String)> {
    let kept = ["x-amz-target", "content-type", "authorization", "x-amz-date"].into_iter();
    let request = kept.fold(host.aws.forwarder.post(endpoint), |request, name| {
        request.header(name, header(headers, name))
    });
    let response = request.body(body).send().await?;
    Ok((response.status().as_u16(), response.text().await?))
}

async fn invoke(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
    headers: HeaderMap,
    payload: Bytes,
) -> Result<Response, Response> {
    let mut call = begin(&host, &headers, "lambda", "Invoke").await?;
    let name = name.rsplit(':').next().unwrap_or_default();
    let function = host
        .functions
        .get(name)
        .ok_or_else(|| refusal(StatusCode::NOT_FOUND, "ResourceNotFoundException"))?;
    call.keys.push(name.to_owned());
    end(&host, call);
    Ok(match header(&headers, "x-amz-invocation-type") {
        "DryRun" => StatusCode::NO_CONTENT.into_response(),
        "Event" if payload.len() > 1 << 20 => {
            refusal(StatusCode::PAYLOAD_TOO_LARGE, "RequestTooLargeException")
        }
        "Event" => {
            function.invoke(payload);
            StatusCode::ACCEPTED.into_response()
        }
        _ => match function::collect(function.invoke(payload)).await {
            Some((body, false)) => body.into_response(),
            failed => {
                ([("x-amz-function-error", "Unhandled")], failed.map_or(b"{}".to_vec(), |it| it.0))
                    .into_response()
            }
        },
    })
}

async fn configuration(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
) -> Result<Json<Value>, Response> {
    let function = host
        .functions
        .get(&name)
        .ok_or_else(|| refusal(StatusCode::NOT_FOUND, "ResourceNotFoundException"))?;
    let variables: BTreeMap<_, _> = function.environment.iter().cloned().collect();
    Ok(Json(
        json!({ "Timeout": function.timeout.as_secs(), "Environment": { "Variables": variables } }),
    ))
}
