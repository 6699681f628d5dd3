//! JSON-RPC calls to another A2A agent.

use std::time::Duration;

use domain::limits::HOPS_HEADER;
use protocol::{Dialect, ErrorKind, Json, Method, StreamEvent};
use reqwest::RequestBuilder;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use serde::{Deserialize, Serialize};

use crate::http::{self, Frames, Http};
use crate::{Event, reason};

pub(super) struct Client {
    pub(super) http: Http,
    pub(super) hops: u8,
}

#[derive(Serialize)]
struct Request<'a> {
    jsonrpc: &'a str,
    id: &'a str,
    method: &'a str,
    params: &'a Json,
}

#[derive(Deserialize)]
struct Response {
    result: Option<Box<serde_json::value::RawValue>>,
    error: Option<Refusal>,
}

#[derive(Deserialize)]
pub(super) struct Refusal {
    code: i32,
    #[serde(default)]
    message: String,
}

impl Refusal {
    pub(super) fn is(&self, kinds: &[ErrorKind]) -> bool {
        kinds.iter().any(|kind| kind.code() == self.code)
    }

    /// The method, its dialect or streaming is not on offer, so nothing was started.
    pub(super) fn wants_another_way(&self) -> bool {
        // The 0.3 Python server has no code of its own for this.
        self.message.starts_with("Streaming is not supported")
            || self.is(&[
                ErrorKind::MethodNotFound,
                ErrorKind::UnsupportedOperation,
                ErrorKind::VersionNotSupported,
            ])
    }

    pub(super) fn into_event(self) -> Event {
        // OpenClaw's way of saying 429.
        if self.code == -32000 && self.message.contains("rate limited") {
            return Event::Busy(Some(Duration::from_secs(5)));
        }
        Event::Failed(format!("The agent refused the request (error {}).", self.code))
    }
}

/// The first event of a reply, and the rest if it is a stream.
pub(super) struct Reply {
    pub(super) first: StreamEvent,
    pub(super) rest: Option<Frames>,
}

pub(super) fn read(response: impl AsRef<[u8]>) -> Result<Result<StreamEvent, Refusal>, Event> {
    match http::parse(response)? {
        Response { error: Some(refusal), .. } => Ok(Err(refusal)),
        Response { result, .. } => {
            let event = result.and_then(|result| StreamEvent::parse(result.get()).ok());
            event.map(Ok).ok_or(Event::lost(reason::GARBLED))
        }
    }
}

/// Some agents give a JSON-RPC error an HTTP 4xx. Only one of A2A's own says more than the status.
fn refusal_in(body: &[u8]) -> Option<Refusal> {
    use ErrorKind::{InvalidParams, TaskNotCancelable, TaskNotFound};
    let is_telling = |it: &Refusal| {
        it.wants_another_way() || it.is(&[InvalidParams, TaskNotCancelable, TaskNotFound])
    };
    read(body).ok()?.err().filter(is_telling)
}

impl Client {
    pub(super) fn request(
        &self,
        method: Method,
        dialect: Dialect,
        params: &Json,
    ) -> RequestBuilder {
        self.http
            .post(&[], &Request { jsonrpc: "2.0", id: "1", method: method.name(dialect), params })
            .header("a2a-version", if dialect == Dialect::V1 { "1.0" } else { "0.3" })
            .header(
                ACCEPT,
                if method.streams() {
                    "text/event-stream, application/json"
                } else {
                    "application/json"
                },
            )
            .header(HOPS_HEADER, u16::from(self.hops) + 1)
    }

    pub(super) async fn call(
        &self,
        method: Method,
        dialect: Dialect,
        params: &Json,
    ) -> Result<Result<Reply, Refusal>, Event> {
        let response = http::send_once(self.request(method, dialect, params)).await?;
        let status = response.status();
        if status.is_client_error() {
            let body = http::body(response).await.unwrap_or_default();
            return refusal_in(&body).map(Err).ok_or(http::not_accepted(status));
        }
        let response = http::accepted(response)?;
        let media_type = response.headers().get(CONTENT_TYPE);
        if !media_type.is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream")) {
            return Ok(read(http::body(response).await?)?.map(|first| Reply { first, rest: None }));
        }
        let mut frames = Frames::with_keep_alives(response);
        let first = frames.next().await?.ok_or(Event::lost(reason::CUT))?;
        Ok(read(first.data)?.map(|first| Reply { first, rest: Some(frames) }))
    }

    /// A harmless call, repeated until it is answered.
    pub(super) async fn ask(
        &self,
        method: Method,
        dialect: Dialect,
        params: &Json,
    ) -> Result<Result<StreamEvent, Refusal>, Event> {
        let answered = http::insist(|| self.request(method, dialect, params)).await?;
        if answered.is_refusal()
            && let Some(refusal) = refusal_in(&answered.body)
        {
            return Ok(Err(refusal));
        }
        read(answered.found()?.ok_or(Event::lost(reason::FORGOTTEN))?)
    }
}
