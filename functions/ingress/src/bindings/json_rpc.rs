//! JSON-RPC 2.0, in A2A 1.0 and 0.3, with batches and notifications.

use std::future::ready;
use std::sync::Arc;

use domain::limits::{BATCH_ENTRIES, ID_BYTES, RESPONSE_BYTES};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use protocol::{Dialect, Error, ErrorKind, Json, Method, v03};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use store::Allowance;

use super::{Spelled, encode};
use crate::call::{Call, Exchange, Ticket, allowance_of};
use crate::operations::{Answer, Operation, Outcome};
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

fn present<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Json>, D::Error> {
    Json::deserialize(deserializer).map(Some)
}

/// Whom a reply goes to. A notification has none.
#[derive(Clone)]
struct Addressee {
    id: Json,
    dialect: Dialect,
}

#[derive(Serialize)]
struct Success<'a, T> {
    jsonrpc: &'a str,
    id: &'a Json,
    result: T,
}

#[derive(Serialize)]
struct Failure<'a> {
    jsonrpc: &'a str,
    id: &'a Json,
    error: serde_json::Value,
}

impl Addressee {
    fn unknown() -> Self {
        Self { id: Json::of(&()), dialect: Dialect::V1 }
    }

    fn result(&self, result: impl Serialize) -> Vec<u8> {
        encode(&Success { jsonrpc: "2.0", id: &self.id, result })
    }

    fn answer(&self, answer: &Answer) -> Vec<u8> {
        self.result(Spelled(answer, self.dialect))
    }

    fn refusal(&self, error: &Error) -> Document {
        let body = encode(&Failure {
            jsonrpc: "2.0",
            id: &self.id,
            error: error.to_json_rpc(self.dialect),
        });
        Document { status: error.kind.json_rpc_status(), retry_after: error.retry_after, body }
    }
}

/// An entry that has been carried out as far as its first byte.
struct Begun {
    to: Option<Addressee>,
    streams: bool,
    outcome: Result<Outcome, Error>,
}

pub(crate) fn refuse(error: &Error) -> Response {
    Addressee::unknown().refusal(error).send(MEDIA_TYPE)
}

pub(crate) async fn serve(call: Call) -> Response {
    let call = Arc::new(call);
    let body = match serde_json::from_slice::<&RawValue>(&call.request.body) {
        Ok(body) => body,
        Err(error) => return refuse(&ErrorKind::Parse.because(format!("Parse error: {error}"))),
    };
    let Ok(entries) = serde_json::from_str::<Vec<&RawValue>>(body.get()) else {
        let exchange = Exchange::new(&call, Ticket::single(&call, allowance(body)));
        return single(&call, begin(exchange, body, false).await).await;
    };
    if entries.is_empty() {
        return refuse(&invalid("the batch is empty"));
    }
    if entries.len() > BATCH_ENTRIES {
        if let Err(error) =
            Exchange::new(&call, Ticket::single(&call, Allowance::Requests)).admitted().await
        {
            return refuse(&error);
        }
        let error = ErrorKind::TooLarge
            .because(format!("The batch exceeds the {BATCH_ENTRIES} request limit"));
        return Document { status: 200, ..Addressee::unknown().refusal(&error) }.send(MEDIA_TYPE);
    }
    let tickets = tickets(&call, &entries);
    if let Err(error) = try_join_all(tickets.iter().map(|ticket| ticket.gate.clone())).await {
        return refuse(&error);
    }
    let entries = entries.into_iter().map(RawValue::to_owned).zip(tickets).collect();
    response::when_ready(&call, MEDIA_TYPE, batch(call.clone(), entries)).await
}

fn allowance(entry: &RawValue) -> Allowance {
    let name = serde_json::from_str::<Envelope>(entry.get()).ok().and_then(|it| it.method);
    allowance_of(name.as_deref().and_then(Method::named).map(|(method, _)| method))
}

/// A batch costs one write for each allowance that it draws on.
fn tickets(call: &Arc<Call>, entries: &[&RawValue]) -> Vec<Ticket> {
    let allowances: Vec<_> = entries.iter().map(|entry| allowance(entry)).collect();
    let count =
        |allowance, among: &[Allowance]| among.iter().filter(|it| **it == allowance).count();
    let [requests, polls] =
        [Allowance::Requests, Allowance::Polls].map(|it| call.gate(it, count(it, &allowances)));
    let ticket = |(place, &allowance)| {
        let gate = if allowance == Allowance::Polls { polls.clone() } else { requests.clone() };
        Ticket { allowance, gate, index: count(allowance, &allowances[..place]) }
    };
    allowances.iter().enumerate().map(ticket).collect()
}

fn invalid(problem: &str) -> Error {
    ErrorKind::InvalidRequest.because(format!("Invalid JSON-RPC request: {problem}"))
}

/// A notification's reply: a streamed body must not be empty.
fn silence() -> Document {
    Document::ok(b"\n".to_vec())
}

async fn begin(mut exchange: Exchange, entry: &RawValue, in_batch: bool) -> Begun {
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

    let operation = envelope.and_then(|(name, params)| decode(&mut exchange, &name, params));
    let (method, operation) =
        operation.map_or_else(|error| (None, Err(error)), |(method, it)| (Some(method), it));
    let streams = method.is_some_and(Method::streams);
    let operation = operation.and_then(|operation| match id {
        None => Ok(operation.unattended()),
        Some(_) if in_batch && streams => {
            Err(ErrorKind::UnsupportedOperation.because("A batch cannot hold a stream"))
        }
        Some(_) => Ok(operation),
    });
    let outcome = exchange.perform(operation).await;
    Begun { to: id.map(|id| Addressee { id, dialect: exchange.dialect }), streams, outcome }
}

/// Chooses the dialect. A slash name is 0.3, unless the request shows OpenClaw's habit of using
/// one with a 1.0 header or body.
fn decode(
    exchange: &mut Exchange,
    name: &str,
    params: &str,
) -> Result<(Method, Result<Operation, Error>), Error> {
    #[derive(Deserialize)]
    struct Params {
        message: Message,
    }
    #[derive(Deserialize)]
    struct Message {
        role: String,
    }
    let unknown = || ErrorKind::MethodNotFound.because(format!("Method not found: {name}"));
    let (method, dialect) = Method::named(name).ok_or_else(unknown)?;
    let version = exchange.call.version();
    let has_v1_role = || {
        serde_json::from_str::<Params>(params).is_ok_and(|it| it.message.role.starts_with("ROLE_"))
    };
    exchange.slash = dialect == Dialect::V03;
    if exchange.slash && version != Ok(Some(Dialect::V1)) && !has_v1_role() {
        exchange.dialect = Dialect::V03;
    }
    Ok((method, version.and_then(|_| Operation::decode(method, exchange.dialect, params))))
}

async fn single(call: &Call, Begun { to, streams, outcome }: Begun) -> Response {
    let Some(to) = to else {
        let felt = outcome.err().filter(|error| error.kind.json_rpc_status() != 200);
        return felt.map_or_else(|| silence().send(MEDIA_TYPE), |error| refuse(&error));
    };
    match outcome {
        Ok(Outcome::Now(answer)) => Document::ok(to.answer(&answer)).send(MEDIA_TYPE),
        Ok(Outcome::Later(answer)) => {
            response::when_ready(
                call,
                MEDIA_TYPE,
                async move { Document::ok(to.answer(&answer.await)) },
            )
            .await
        }
        Ok(Outcome::Stream(updates)) => {
            response::event_stream(updates.map(move |update| match update {
                Ok(update) => {
                    let data = match to.dialect {
                        Dialect::V1 => to.result(&update.event),
                        Dialect::V03 => {
                            to.result(v03::Event { event: &update.event, last: update.last })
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
async fn batch(call: Arc<Call>, entries: Vec<(Box<RawValue>, Ticket)>) -> Document {
    let mut replies =
        Replies { room: RESPONSE_BYTES - entries.len() * REFUSAL_BYTES, ..Replies::default() };
    let mut waiting = Vec::new();
    for (index, (entry, ticket)) in entries.into_iter().enumerate() {
        let Begun { to: Some(to), outcome, .. } =
            begin(Exchange::new(&call, ticket), &entry, true).await
        else {
            continue;
        };
        match outcome {
            Ok(Outcome::Now(answer)) => replies.answer(index, &to, &answer),
            Ok(Outcome::Later(answer)) => waiting.push((index, to, answer)),
            Ok(Outcome::Stream(_)) => unreachable!("`begin` refuses streams in a batch"),
            Err(error) => replies.refuse(index, &to, &error),
        }
    }
    for (index, to, answer) in waiting {
        replies.answer(index, &to, &answer.await);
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
    fn answer(&mut self, index: usize, to: &Addressee, answer: &Answer) {
        let body = to.answer(answer);
        let Some(room) = self.room.checked_sub(body.len()) else {
            let advice = match answer {
                Answer::Sent(task) | Answer::Task(task) => {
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

    fn refuse(&mut self, index: usize, to: &Addressee, error: &Error) {
        self.retry_after = self.retry_after.max(error.retry_after);
        self.unavailable += usize::from(error.kind == ErrorKind::Unavailable);
        self.bodies.insert(index, to.refusal(error).body);
    }

    fn into_document(self) -> Document {
        if self.bodies.is_empty() {
            return silence();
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
