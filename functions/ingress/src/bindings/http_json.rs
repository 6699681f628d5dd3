//! The HTTP+JSON binding of A2A 1.0 (spec §11).

use std::collections::BTreeMap;
use std::sync::Arc;

use engine::operations::{Operation, Outcome, PeerRequest, Reply};
use futures_util::{FutureExt, StreamExt};
use percent_encoding::percent_decode_str;
use protocol::{Dialect, Error, ErrorKind, Json, Method};
use runtime::HttpRequest;
use serde_json::value::RawValue;

use super::{Decoded, WebhookShape, WireReply, decode_operation, encode, version};
use crate::response::{self, Document, Response};

/// A2A's own type, unless the peer lists the types that it takes and that is not among them.
/// a2a-go lists one, and reads an error only as `application/json`.
fn media_type(http: &HttpRequest) -> &'static str {
    const OWN: &str = "application/a2a+json";
    let takes_own =
        |accepted: &str| [OWN, "*/*", "application/*"].iter().any(|it| accepted.contains(it));
    if http.header("accept").is_none_or(takes_own) { OWN } else { "application/json" }
}

pub(crate) fn refuse(error: &Error, http: &HttpRequest) -> Response {
    let body = encode(&error.to_http_json());
    Document { status: error.kind.http_status(), retry_after: error.retry_after, body }
        .send(media_type(http))
}

/// `path` is what follows `/a2a/v1/`.
pub(crate) async fn serve(request: Arc<PeerRequest>, http: &HttpRequest, path: &str) -> Response {
    let decoded = version(http).and_then(|_| decode(http, path));
    let (method, operation, shape) = match decoded {
        Ok((method, (operation, shape))) => (Some(method), Ok(operation), shape),
        Err(error) => (None, Err(error), WebhookShape::default()),
    };
    let document = move |reply: Reply| {
        Document::ok(encode(&WireReply { reply: &reply, dialect: Dialect::V1, shape }))
    };
    match request.handler(method).perform(operation).await {
        Ok(Outcome::Now(reply)) => document(*reply).send(media_type(http)),
        Ok(Outcome::Later(reply)) => {
            response::when_ready(&request, media_type(http), reply.map(document)).await
        }
        Ok(Outcome::Stream(updates)) => {
            response::event_stream(updates.map(|update| match update {
                Ok(update) => {
                    response::frame(Some(format!("id: {}", update.seq)), &encode(&update.event))
                }
                Err(error) => {
                    response::frame(Some("event: error".to_owned()), &encode(&error.to_http_json()))
                }
            }))
        }
        Err(error) => refuse(&error, http),
    }
}

/// Otherwise the parameters are in the path and the query.
fn has_body(method: Method) -> bool {
    use Method::*;
    match method {
        Send | SendStreaming | CreateWebhook => true,
        Get | List | Cancel | Subscribe | GetWebhook | ListWebhooks | DeleteWebhook
        | ExtendedCard => false,
    }
}

fn decode(http: &HttpRequest, path: &str) -> Result<(Method, Decoded), Error> {
    const PUSH: &str = "pushNotificationConfigs";
    let decoded: Vec<_> =
        path.split('/').map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
    let mut segments: Vec<&str> = decoded.iter().map(AsRef::as_ref).collect();
    if let ["tasks", last] = segments[..]
        && let Some((id, verb)) = last.rsplit_once(':')
    {
        segments = vec!["tasks", id, ":", verb];
    }
    let (method, ids) = match (http.method.as_str(), &segments[..]) {
        ("POST", ["message:send"]) => (Method::Send, vec![]),
        ("POST", ["message:stream"]) => (Method::SendStreaming, vec![]),
        ("GET", ["tasks"]) => (Method::List, vec![]),
        ("GET", ["tasks", id]) => (Method::Get, vec![("id", *id)]),
        ("POST", ["tasks", id, ":", "cancel"]) => (Method::Cancel, vec![("id", *id)]),
        // The spec's text says POST and its proto says GET.
        ("GET" | "POST", ["tasks", id, ":", "subscribe"]) => (Method::Subscribe, vec![("id", *id)]),
        ("POST", ["tasks", task, PUSH]) => (Method::CreateWebhook, vec![("taskId", *task)]),
        ("GET", ["tasks", task, PUSH]) => (Method::ListWebhooks, vec![("taskId", *task)]),
        ("GET", ["tasks", task, PUSH, id]) => {
            (Method::GetWebhook, vec![("taskId", *task), ("id", *id)])
        }
        ("DELETE", ["tasks", task, PUSH, id]) => {
            (Method::DeleteWebhook, vec![("taskId", *task), ("id", *id)])
        }
        ("GET", ["extendedAgentCard"]) => (Method::ExtendedCard, vec![]),
        (verb, _) => {
            return Err(
                ErrorKind::MethodNotFound.because(format!("No operation is {verb} /{path}"))
            );
        }
    };

    if !has_body(method) {
        let query = http.query.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let params: BTreeMap<_, _> =
            query.filter(|(_, value)| !value.is_empty()).chain(ids).collect();
        let decoded = decode_operation(http, method, Dialect::V1, Json::of(&params).as_str())?;
        return Ok((method, decoded));
    }
    let body = serde_json::from_slice::<&RawValue>(&http.body);
    let body = body.map_err(|error| ErrorKind::Parse.because(format!("Parse error: {error}")))?;
    let (mut operation, shape) = decode_operation(http, method, Dialect::V1, body.get())?;
    if let (Operation::CreateWebhook(config), [(_, task)]) = (&mut operation, &ids[..]) {
        (*task).clone_into(&mut config.task_id);
    }
    Ok((method, (operation, shape)))
}
