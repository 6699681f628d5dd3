//! Lambda's API, as the functions and the command call it.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_stream::stream;
use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use crate::Host;
use crate::aws::{begin, end, header, refusal};
use crate::function::{self, Function, Output, StreamFault};

pub(crate) fn router() -> Router<Arc<Host>> {
    let account = async |State(host): State<Arc<Host>>| {
        let slots = host.options.concurrency;
        Json(
            json!({ "AccountLimit": { "ConcurrentExecutions": slots, "UnreservedConcurrentExecutions": slots } }),
        )
    };
    Router::new()
        .route("/2015-03-31/functions/{name}/invocations", post(invoke))
        .route("/2021-11-15/functions/{name}/response-streaming-invocations", post(invoke_streamed))
        .route("/2015-03-31/functions/{name}/configuration", get(configuration))
        .route("/2016-08-19/account-settings", get(account))
}

fn not_found() -> Response {
    refusal(StatusCode::NOT_FOUND, "ResourceNotFoundException")
}

fn throttled() -> Response {
    refusal(StatusCode::TOO_MANY_REQUESTS, "TooManyRequestsException")
}

/// Records the call, and finds the function that it names.
async fn called<'a>(
    host: &'a Host,
    headers: &HeaderMap,
    operation: &str,
    name: &str,
) -> Result<&'a Arc<Function>, Response> {
    let mut call = begin(host, headers, "lambda", operation).await?;
    let name = name.rsplit(':').next().unwrap_or_default();
    let function = host.functions.get(name).ok_or_else(not_found)?;
    call.keys.push(name.to_owned());
    end(host, call);
    Ok(function)
}

async fn invoke(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
    headers: HeaderMap,
    payload: Bytes,
) -> Result<Response, Response> {
    let function = called(&host, &headers, "Invoke", &name).await?;
    Ok(match header(&headers, "x-amz-invocation-type") {
        "DryRun" => StatusCode::NO_CONTENT.into_response(),
        "Event" if payload.len() > 1 << 20 => {
            refusal(StatusCode::PAYLOAD_TOO_LARGE, "RequestTooLargeException")
        }
        "Event" => {
            function.invoke_async(payload);
            StatusCode::ACCEPTED.into_response()
        }
        _ => match function::collect(function.invoke(payload).ok_or_else(throttled)?).await {
            Some((body, false)) => body.into_response(),
            failed => {
                ([("x-amz-function-error", "Unhandled")], failed.map_or(b"{}".to_vec(), |it| it.0))
                    .into_response()
            }
        },
    })
}

async fn invoke_streamed(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
    headers: HeaderMap,
    payload: Bytes,
) -> Result<Response, Response> {
    let function = called(&host, &headers, "InvokeWithResponseStream", &name).await?;
    let fault = function.stream_fault();
    let mut output = match fault {
        Some(StreamFault::Refused) => return Err(not_found()),
        Some(StreamFault::Throttled) => return Err(throttled()),
        _ => function.invoke(payload).ok_or_else(throttled)?,
    };
    let mut has_failed = !matches!(output.recv().await, Some(Output::Began { failed: false, .. }));
    let events = stream! {
        let mut lines = 0;
        while let Some(piece) = output.recv().await {
            let Output::Bytes(bytes) = piece else {
                has_failed = true;
                continue;
            };
            lines += usize::from(bytes.ends_with(b"\n"));
            if fault == Some(StreamFault::Broken) && lines > 2 {
                yield Ok(event("PayloadChunk", bytes.slice(..bytes.len() / 2)));
                // Lets that half go out.
                tokio::task::yield_now().await;
                yield Err("the connection breaks");
            }
            yield Ok(event("PayloadChunk", bytes));
        }
        let outcome = json!({ "ErrorCode": has_failed.then_some("Unhandled") });
        yield Ok(event("InvokeComplete", outcome.to_string().into()));
    };
    let media_type = [(CONTENT_TYPE, "application/vnd.amazon.eventstream")];
    Ok((media_type, Body::from_stream(events)).into_response())
}

fn event(kind: &'static str, payload: Bytes) -> Vec<u8> {
    let media_type =
        if kind == "PayloadChunk" { "application/octet-stream" } else { "application/json" };
    let headers =
        [(":message-type", "event"), (":event-type", kind), (":content-type", media_type)]
            .map(|(name, value)| Header::new(name, HeaderValue::String(value.into())));
    let mut frame = Vec::new();
    write_message_to(&Message::new_from_parts(headers.into(), payload), &mut frame)
        .expect("a chunk of a response fits in a message");
    frame
}

async fn configuration(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
) -> Result<Json<Value>, Response> {
    let function = host.functions.get(&name).ok_or_else(not_found)?;
    let variables: BTreeMap<_, _> = function.environment.iter().cloned().collect();
    Ok(Json(
        json!({ "Timeout": function.timeout.as_secs(), "Environment": { "Variables": variables } }),
    ))
}
