//! The AWS endpoint. It records each of the functions' calls, and can delay or fail them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use local_dynamo::Database;
use serde::Serialize;
use serde_json::{Value, json};

use crate::partitions::Partitions;
use crate::units::{self, Meter};
use crate::{Host, micros, secrets};

pub(crate) struct Services {
    database: Database,
    forwarder: reqwest::Client,
    state: Mutex<Recorded>,
    /// Held over a whole call, so that the meter sees the writes in their order.
    capacity: Mutex<(Meter, Partitions)>,
}

#[derive(Default)]
pub(crate) struct Recorded {
    pub(crate) calls: Vec<Call>,
    pub(crate) failing: Vec<String>,
    pub(crate) denies: bool,
    pub(crate) notices: Vec<String>,
    secrets: secrets::Vault,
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
    /// It was refused for its partition's limit.
    throttled: bool,
}

impl Services {
    pub(crate) fn new() -> anyhow::Result<Self> {
        let forwarder = reqwest::Client::builder().no_proxy().build()?;
        let (state, capacity) = Default::default();
        Ok(Self { database: Database::memory()?, forwarder, state, capacity })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, Recorded> {
        self.state.lock().expect("the host does not panic")
    }
}

pub(crate) fn router() -> Router<Arc<Host>> {
    Router::new().route("/", post(json_or_query_service))
}

pub(crate) fn header(headers: &HeaderMap, name: impl http::header::AsHeaderName) -> &str {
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

pub(crate) fn refusal(status: StatusCode, kind: &'static str) -> Response {
    (status, [("x-amzn-errortype", kind)], Json(json!({ "__type": kind, "message": kind })))
        .into_response()
}

fn access_key(headers: &HeaderMap) -> Option<&str> {
    header(headers, AUTHORIZATION).split_once("Credential=")?.1.split('/').next()
}

/// Each access key belongs to a user of the same name.
fn caller_identity(headers: &HeaderMap) -> Response {
    let arn = format!("arn:aws:iam::000000000000:user/{}", access_key(headers).unwrap_or_default());
    let result = format!("<GetCallerIdentityResult><Arn>{arn}</Arn></GetCallerIdentityResult>");
    format!("<GetCallerIdentityResponse>{result}</GetCallerIdentityResponse>").into_response()
}

/// Begins the record of a call, after any delay. An error is the injected failure.
pub(crate) async fn begin(
    host: &Host,
    headers: &HeaderMap,
    service: &'static str,
    operation: &str,
) -> Result<Call, Response> {
    let function = access_key(headers).filter(|key| host.functions.contains_key(*key));
    let function = function.unwrap_or_default().to_owned();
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
    let state = host.aws.state();
    match (state.failing.iter().any(|failing| failing == service), state.denies) {
        (true, true) => {
            eprintln!("denied: {} {}", call.function, call.operation);
            Err(refusal(StatusCode::BAD_REQUEST, "AccessDeniedException"))
        }
        (true, false) => Err(refusal(StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError")),
        (false, _) => Ok(call),
    }
}

pub(crate) fn end(host: &Host, call: Call) {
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
        let mut form: BTreeMap<_, _> = url::form_urlencoded::parse(&body).into_owned().collect();
        if form.get("Action").is_some_and(|it| it == "GetCallerIdentity") {
            return Ok(caller_identity(&headers));
        }
        let mut call = begin(&host, &headers, "sns", "Publish").await?;
        call.keys.extend(form.remove("TopicArn"));
        host.aws.state().notices.extend(form.remove("Message"));
        end(&host, call);
        return Ok("<PublishResponse><PublishResult><MessageId>1</MessageId></PublishResult></PublishResponse>".into_response());
    };
    let service = if prefix == "secretsmanager" { "secretsmanager" } else { "dynamodb" };
    let mut call = begin(&host, &headers, service, operation).await?;
    let request: Value = serde_json::from_slice(&body).unwrap_or_default();
    let answer = if service == "dynamodb" {
        tokio::task::block_in_place(|| dynamodb(&host, &mut call, &request, &body))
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

fn dynamodb(host: &Host, call: &mut Call, request: &Value, body: &[u8]) -> (u16, String) {
    let error = |kind: &str, message: &str| {
        let kind = format!("com.amazonaws.dynamodb.v20120810#{kind}");
        json!({ "__type": kind, "message": message })
    };
    let is_functions = !call.function.is_empty();
    if is_functions && !Meter::can_price(&call.operation) {
        return (400, error("ValidationException", "the meter cannot price this").to_string());
    }
    let actions = units::actions(&call.operation, request);
    call.index = request["IndexName"].as_str().map(str::to_owned);
    call.keys = match actions.is_empty() {
        true => vec![units::partition_read(request)],
        false => actions.iter().map(units::Action::partition).collect(),
    };
    if call.operation == "TransactWriteItems" {
        call.actions = actions.iter().map(|action| action.name).collect();
    }

    let (meter, partitions) = &mut *host.aws.capacity.lock().expect("the host does not panic");
    let (is_limited, now) = (is_functions && host.options.partition_limit, Instant::now());
    let has_room = |key: &String| {
        partitions.has_room(call.index.clone(), key.clone(), !actions.is_empty(), now)
    };
    if is_limited && !call.keys.iter().all(has_room) {
        call.throttled = true;
        let mut refusal = error("ProvisionedThroughputExceededException", "the partition is hot");
        if !call.actions.is_empty() {
            refusal = error("TransactionCanceledException", "the partition is hot");
            refusal["CancellationReasons"] = json!([{ "Code": "ThrottlingError" }]);
        }
        return (400, refusal.to_string());
    }
    let (answer, charges) = meter.call(&host.aws.database, &call.operation, (request, body));
    for charge in charges {
        call.read_units += charge.read_units;
        call.write_units += charge.write_units;
        if is_limited {
            partitions.charge(charge, now);
        }
    }
    answer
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
