//! JSON-RPC 2.0, in A2A 1.0 and 0.3, with batches and notifications.

use std::future::ready;
use std::sync::Arc;

use domain::limits::{BATCH_ENTRIES, ID_BYTES, RESPONSE_BYTES};
use engine::operations::{Handler, Outcome, PeerRequest, Reply};
use futures_util::{StreamExt, stream};
use protocol::{Dialect, Error, ErrorKind, Json, Method, present, v03};
use runtime::HttpRequest;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Decoded, WebhookShape, WireReply, decode_operation, encode, version};
use crate::response::{self, Document, Response};

const MEDIA_TYPE: &str = "application/json";
/// Kept free in a batch's response for each entry's refusal.
const REFUSAL_BYTES: usize = 1024;

#[derive(Deserialize)]
struct Envelope<'a> {
    jsonrpc: Option<String>,
    method: Option<String>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
}

/// Read apart from the envelope, so that a malformed request still gets its id back.
#[derive(Deserialize)]
struct Identified {
    /// A null id gets an answer; only a missing one makes a notification.
    #[serde(default, deserialize_with = "present")]
    id: Option<Json>,
}

/// Whom a reply goes to. A notification has none.
#[derive(Clone)]
struct ReplyTo {
    id: Json,
    dialect: Dialect,
    shape: WebhookShape,
}

#[derive(Serialize)]
struct RpcSuccess<'a, T> {
    jsonrpc: &'a str,
    id: &'a Json,
    result: T,
}

#[derive(Serialize)]
struct RpcFailure<'a> {
    jsonrpc: &'a str,
    id: &'a Json,
    error: serde_json::Value,
}

impl ReplyTo {
    fn unknown() -> Self {
        Self { id: Json::of(&()), dialect: Dialect::V1, shape: WebhookShape::default() }
    }

    fn result(&self, result: impl Serialize) -> Vec<u8> {
        encode(&RpcSuccess { jsonrpc: "2.0", id: &self.id, result })
    }

    fn reply(&self, reply: &Reply) -> Vec<u8> {
        self.result(WireReply { reply, dialect: self.dialect, shape: self.shape })
    }

    fn refusal(&self, error: &Error) -> Document {
        let body = encode(&RpcFailure {
            jsonrpc: "2.0",
            id: &self.id,
            error: error.to_json_rpc(self.dialect),
        });
        Document { status: error.kind.json_rpc_status(), retry_after: error.retry_after, body }
    }
}

/// Where an entry stands in its request.
#[derive(Clone, Copy, PartialEq)]
enum Framing {
    Alone,
    InBatch,
}

/// An entry that has been carried out as far as its first byte.
struct Performed {
    to: Option<ReplyTo>,
    streams: bool,
    outcome: Result<Outcome, Error>,
}

pub(crate) fn refuse(error: &Error) -> Response {
    ReplyTo::unknown().refusal(error).send(MEDIA_TYPE)
}

pub(crate) async fn serve(request: Arc<PeerRequest>, http: HttpRequest) -> Response {
    let body = match serde_json::from_slice::<&RawValue>(&http.body) {
        Ok(body) => body,
        Err(error) => return refuse(&ErrorKind::Parse.because(format!("Parse error: {error}"))),
    };
    let Ok(entries) = serde_json::from_str::<Vec<&RawValue>>(body.get()) else {
        let performed =
            perform(request.handler(method_of(body)), &http, body, Framing::Alone).await;
        return single(&request, performed).await;
    };
    if entries.is_empty() {
        return refuse(&invalid("the batch is empty"));
    }
    if entries.len() > BATCH_ENTRIES {
        if let Err(error) = request.handler(None).admitted().await {
            return refuse(&error);
        }
        let error = ErrorKind::TooLarge
            .because(format!("The batch exceeds the {BATCH_ENTRIES} request limit"));
        return Document { status: 200, ..ReplyTo::unknown().refusal(&error) }.send(MEDIA_TYPE);
    }
    let methods: Vec<_> = entries.iter().map(|entry| method_of(entry)).collect();
    let entries = match request.handlers(&methods).await {
        Ok(handlers) => entries.into_iter().map(RawValue::to_owned).zip(handlers).collect(),
        Err(error) => return refuse(&error),
    };
    response::when_ready(&request, MEDIA_TYPE, batch(http, entries)).await
}

fn method_of(entry: &RawValue) -> Option<Method> {
    let name = serde_json::from_str::<Envelope>(entry.get()).ok()?.method?;
    Method::named(&name).map(|(method, _)| method)
}

fn invalid(problem: &str) -> Error {
    ErrorKind::InvalidRequest.because(format!("Invalid JSON-RPC request: {problem}"))
}

/// A notification's reply: a streamed body must not be empty.
fn no_reply() -> Document {
    Document::ok(b"\n".to_vec())
}

async fn perform(
    mut handler: Handler,
    http: &HttpRequest,
    entry: &RawValue,
    framing: Framing,
) -> Performed {
    let identified = serde_json::from_str::<Identified>(entry.get())
        .ok()
        .filter(|_| entry.get().starts_with('{'));
    let is_usable =
        |id: &Json| id.as_str().len() <= ID_BYTES && !id.as_str().starts_with(['{', '[', 't', 'f']);
    let id = identified.map(|it| it.id).filter(|id| id.as_ref().is_none_or(is_usable));
    let envelope = match (&id, serde_json::from_str::<Envelope>(entry.get())) {
        (None, _) => {
            Err(invalid("expected an object whose id is a short string, a number or null"))
        }
        (_, Ok(Envelope { jsonrpc: Some(version), method: Some(method), params }))
            if version == "2.0" =>
        {
            Ok((method, params.map_or("{}", RawValue::get)))
        }
        _ => Err(invalid(r#"it needs "jsonrpc": "2.0" and a method"#)),
    };
    // A malformed request is answered even without an id.
    let id = id.flatten().or(envelope.is_err().then(|| Json::of(&())));

    let operation = envelope.and_then(|(name, params)| decode(&mut handler, http, &name, params));
    let (method, operation) =
        operation.map_or_else(|error| (None, Err(error)), |(method, it)| (Some(method), it));
    let streams = method.is_some_and(Method::streams);
    let shape = operation.as_ref().map_or_else(|_| WebhookShape::default(), |(_, shape)| *shape);
    let operation = operation.and_then(|(operation, _)| match id {
        None => Ok(operation.without_reply()),
        Some(_) if framing == Framing::InBatch && streams => {
            Err(ErrorKind::UnsupportedOperation.because("A batch cannot hold a stream"))
        }
        Some(_) => Ok(operation),
    });
    let outcome = handler.perform(operation).await;
    Performed { to: id.map(|id| ReplyTo { id, dialect: handler.dialect, shape }), streams, outcome }
}

/// Chooses the dialect. A slash name is 0.3, unless the request shows OpenClaw's habit of using
/// one with a 1.0 header or body.
fn decode(
    handler: &mut Handler,
    http: &HttpRequest,
    name: &str,
    params: &str,
) -> Result<(Method, Result<Decoded, Error>), Error> {
    #[derive(Deserialize)]
    struct Params {
        message: WithRole,
    }
    #[derive(Deserialize)]
    struct WithRole {
        role: String,
    }
    let unknown = || ErrorKind::MethodNotFound.because(format!("Method not found: {name}"));
    let (method, dialect) = Method::named(name).ok_or_else(unknown)?;
    let version = version(http);
    let has_v1_role = || {
        serde_json::from_str::<Params>(params).is_ok_and(|it| it.message.role.starts_with("ROLE_"))
    };
    handler.has_v03_method_name = dialect == Dialect::V03;
    if handler.has_v03_method_name && version != Ok(Some(Dialect::V1)) && !has_v1_role() {
        handler.dialect = Dialect::V03;
    }
    Ok((method, version.and_then(|_| decode_operation(http, method, handler.dialect, params))))
}

async fn single(request: &PeerRequest, Performed { to, streams, outcome }: Performed) -> Response {
    let Some(to) = to else {
        let http_error = outcome.err().filter(|error| error.kind.json_rpc_status() != 200);
        return http_error.map_or_else(|| no_reply().send(MEDIA_TYPE), |error| refuse(&error));
    };
    match outcome {
        Ok(Outcome::Now(reply)) => Document::ok(to.reply(&reply)).send(MEDIA_TYPE),
        Ok(Outcome::Later(reply)) => {
            response::when_ready(request, MEDIA_TYPE, async move {
                Document::ok(to.reply(&reply.await))
            })
            .await
        }
        Ok(Outcome::Stream(updates)) => {
            response::event_stream(updates.map(move |update| match update {
                Ok(update) => {
                    let data = match to.dialect {
                        Dialect::V1 => to.result(&update.event),
                        Dialect::V03 => {
                            to.result(v03::StreamItem { event: &update.event, last: update.last })
                        }
                    };
                    response::frame(Some(format!("id: {}", update.seq)), &data)
                }
                Err(error) => response::frame(None, &to.refusal(&error).body),
            }))
        }
        // The 0.3 Python client loses an error's code unless it comes as an event.
        Err(error)
            if streams && to.dialect == Dialect::V03 && error.kind.json_rpc_status() == 200 =>
        {
            response::event_stream(stream::once(ready(response::frame(
                None,
                &to.refusal(&error).body,
            ))))
        }
        Err(error) => to.refusal(&error).send(MEDIA_TYPE),
    }
}

/// Entries begin in order, so messages to one context keep theirs. Their runs overlap, but they
/// are waited for one at a time, which keeps one task in memory and not thirty.
async fn batch(http: HttpRequest, entries: Vec<(Box<RawValue>, Handler)>) -> Document {
    let mut replies =
        Replies { room: RESPONSE_BYTES - entries.len() * REFUSAL_BYTES, ..Replies::default() };
    let mut waiting = Vec::new();
    for (index, (entry, handler)) in entries.into_iter().enumerate() {
        let Performed { to: Some(to), outcome, .. } =
            perform(handler, &http, &entry, Framing::InBatch).await
        else {
            continue;
        };
        match outcome {
            Ok(Outcome::Now(reply)) => replies.reply(index, &to, &reply),
            Ok(Outcome::Later(reply)) => waiting.push((index, to, reply)),
            Ok(Outcome::Stream(_)) => unreachable!("`perform` refuses streams in a batch"),
            Err(error) => replies.refuse(index, &to, &error),
        }
    }
    for (index, to, reply) in waiting {
        replies.reply(index, &to, &reply.await);
    }
    replies.into_document()
}

#[derive(Default)]
struct Replies {
    bodies: std::collections::BTreeMap<usize, Vec<u8>>,
    room: usize,
    retry_after: Option<u64>,
    unavailable: usize,
}

impl Replies {
    fn reply(&mut self, index: usize, to: &ReplyTo, reply: &Reply) {
        let body = to.reply(reply);
        let Some(room) = self.room.checked_sub(body.len()) else {
            let advice = match reply {
                Reply::Sent(task) | Reply::Task(task) => {
                    format!("get task {} on its own", task.id)
                }
                _ => "send this request on its own".to_owned(),
            };
            let error = ErrorKind::TooLarge
                .because(format!("The response exceeds the 1 MiB limit; {advice}"));
            return self.refuse(index, to, &error);
        };
        self.room = room;
        self.bodies.insert(index, body);
    }

    fn refuse(&mut self, index: usize, to: &ReplyTo, error: &Error) {
        self.retry_after = self.retry_after.max(error.retry_after);
        self.unavailable += usize::from(error.kind == ErrorKind::Unavailable);
        self.bodies.insert(index, to.refusal(error).body);
    }

    fn into_document(self) -> Document {
        if self.bodies.is_empty() {
            return no_reply();
        }
        let status = if self.unavailable == self.bodies.len() { 503 } else { 200 };
        let bodies: Vec<_> = self.bodies.into_values().collect();
        Document {
            status,
            retry_after: self.retry_after,
            body: [&b"["[..], &bodies.join(&b','), b"]"].concat(),
        }
    }
}
