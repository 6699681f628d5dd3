//! The HTTP+JSON binding of A2A 1.0 (spec §11).

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::StreamExt;
use percent_encoding::percent_decode_str;
use protocol::{Dialect, Error, ErrorKind, Json, Method};
use serde_json::value::RawValue;

use super::{Spelled, encode};
use crate::call::{Call, Exchange, Ticket, allowance_of};
use crate::operations::{Answer, Operation, Outcome};
use crate::response::{self, Document, Response};

/// A2A's own type, unless the caller lists the types that it takes and that is not among them.
/// a2a-go lists one, and reads an error only as `application/json`.
pub(crate) fn media_type(request: &runtime::Request) -> &'static str {
    const OWN: &str = "application/a2a+json";
    let takes_own =
        |accepted: &str| [OWN, "*/*", "application/*"].iter().any(|it| accepted.contains(it));
    if request.header("accept").is_none_or(takes_own) { OWN } else { "application/json" }
}

pub(crate) fn refuse(error: &Error, media_type: &'static str) -> Response {
    let body = encode(&error.to_http_json());
    Document { status: error.kind.http_status(), retry_after: error.retry_after, body }
        .send(media_type)
}

/// `path` is what follows `/a2a/v1/`.
pub(crate) async fn serve(call: Call, path: &str) -> Response {
    let call = Arc::new(call);
    let operation = call.version().and_then(|_| decode(&call, path));
    let document = |answer: Answer| Document::ok(encode(&Spelled(&answer, Dialect::V1)));
    let polls = matches!(operation, Ok(Operation::Get(_))).then_some(Method::Get);
    let media_type = media_type(&call.request);
    match Exchange::new(&call, Ticket::single(&call, allowance_of(polls))).perform(operation).await
    {
        Ok(Outcome::Now(answer)) => document(*answer).send(media_type),
        Ok(Outcome::Later(answer)) => {
            response::when_ready(&call, media_type, async move { document(answer.await) }).await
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
        Err(error) => refuse(&error, media_type),
    }
}

fn decode(call: &Call, path: &str) -> Result<Operation, Error> {
    const PUSH: &str = "pushNotificationConfigs";
    let decoded: Vec<_> =
        path.split('/').map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
    let mut segments: Vec<&str> = decoded.iter().map(AsRef::as_ref).collect();
    if let ["tasks", last] = segments[..]
        && let Some((id, verb)) = last.rsplit_once(':')
    {
        segments = vec!["tasks", id, ":", verb];
    }
    let (method, ids) = match (call.request.method.as_str(), &segments[..]) {
        ("POST", ["message:send"]) => (Method::Send, vec![]),
        ("POST", ["message:stream"]) => (Method::SendStreaming, vec![]),
        ("GET", ["tasks"]) => (Method::List, vec![]),
        ("GET", ["tasks", id]) => (Method::Get, vec![("id", *id)]),
        ("POST", ["tasks", id, ":", "cancel"]) => (Method::Cancel, vec![("id", *id)]),
        // The spec's text says POST and its proto says GET.
        ("GET" | "POST", ["tasks", id, ":", "subscribe"]) => (Method::Subscribe, vec![("id", *id)]),
        ("POST", ["tasks", task, PUSH]) => (Method::CreatePush, vec![("taskId", *task)]),
        ("GET", ["tasks", task, PUSH]) => (Method::ListPush, vec![("taskId", *task)]),
        ("GET", ["tasks", task, PUSH, id]) => {
            (Method::GetPush, vec![("taskId", *task), ("id", *id)])
        }
        ("DELETE", ["tasks", task, PUSH, id]) => {
            (Method::DeletePush, vec![("taskId", *task), ("id", *id)])
        }
        ("GET", ["extendedAgentCard"]) => (Method::ExtendedCard, vec![]),
        (verb, _) => {
            return Err(
                ErrorKind::MethodNotFound.because(format!("No operation is {verb} /{path}"))
            );
        }
    };

    if !matches!(method, Method::Send | Method::SendStreaming | Method::CreatePush) {
        let query = call.request.query.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let params: BTreeMap<_, _> =
            query.filter(|(_, value)| !value.is_empty()).chain(ids).collect();
        return Operation::decode(method, Dialect::V1, Json::of(&params).as_str());
    }
    let body = serde_json::from_slice::<&RawValue>(&call.request.body);
    let body = body.map_err(|error| ErrorKind::Parse.because(format!("Parse error: {error}")))?;
    let mut operation = Operation::decode(method, Dialect::V1, body.get())?;
    if let (Operation::CreatePush(config) | Operation::CreateNestedPush(config), [(_, task)]) =
        (&mut operation, &ids[..])
    {
        (*task).clone_into(&mut config.task_id);
    }
    Ok(operation)
}
