//! JSON-RPC calls to another A2A agent.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use domain::Cause;
use domain::delivery::TOKENS_EXTENSION;
use domain::limits::HOPS_HEADER;
use protocol::{Dialect, ErrorKind, Json, Metadata, Method, StreamEvent};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::http::{self, Frames, Http};
use crate::{RunEvent, reason};

/// OpenClaw counts calls over a minute, and does not say when there is room again.
const LIMITED_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Client {
    pub(super) http: Http,
    pub(super) hops: u8,
    pub(super) gives_up_after: Option<Duration>,
    pub(super) tenant: Option<String>,
    /// The agent is known to limit how often it is called.
    pub(super) is_limited: AtomicBool,
}

#[derive(Serialize)]
struct RpcRequest<'a> {
    jsonrpc: &'a str,
    id: &'a str,
    method: &'a str,
    params: Metadata,
}

#[derive(Deserialize)]
struct RpcResponse {
    result: Option<Box<RawValue>>,
    error: Option<RpcError>,
}

#[derive(Deserialize)]
struct RpcError {
    code: i32,
    message: Option<String>,
    #[serde(default)]
    data: Value,
}

/// A JSON-RPC error, or an HTTP status that says no more than that the request was not taken.
pub(super) struct RpcRefusal {
    code: Option<i32>,
    pub(super) cause: Cause,
}

impl From<RpcError> for RpcRefusal {
    fn from(RpcError { code, message, data }: RpcError) -> Self {
        let detail = data.as_str().map(|detail| format!(": {detail}")).unwrap_or_default();
        let message = message.unwrap_or_default() + &detail;
        Self {
            code: Some(code),
            cause: Cause { status: None, code: Some(code.to_string()), message },
        }
    }
}

impl RpcRefusal {
    /// Some agents give a JSON-RPC error an HTTP 4xx.
    fn of_status(refusal: http::ErrorReply) -> Result<Self, RunEvent> {
        if !matches!(refusal.status, 400 | 404..=406 | 409 | 415 | 422 | 501) {
            return Err(refusal.into());
        }
        let error = http::parse::<RpcResponse>(&refusal.body).ok().and_then(|it| it.error);
        Ok(Self { code: error.map(|error| error.code), cause: refusal.cause })
    }

    pub(super) fn is(&self, kinds: &[ErrorKind]) -> bool {
        kinds.iter().any(|kind| Some(kind.code()) == self.code)
    }

    fn says(&self, words: &str) -> bool {
        self.cause.message.to_lowercase().contains(words)
    }

    /// The method, its dialect or streaming is not on offer, so nothing was started.
    pub(super) fn wants_another_style(&self) -> bool {
        use ErrorKind::{
            InvalidRequest, MethodNotFound, UnsupportedOperation, VersionNotSupported,
        };
        // The 0.3 Python server has no code of its own for the first. Before 0.3.1 it calls an
        // unknown method an invalid request.
        self.says("streaming is not supported")
            || self.code.is_none()
            || self.is(&[MethodNotFound, InvalidRequest, UnsupportedOperation, VersionNotSupported])
    }

    /// Nothing was started, and the `contextId` may be why.
    pub(super) fn may_blame_context(&self) -> bool {
        let names = ["contextid", "context_id", "context id"];
        // An internal error may come after the work, so it must say outright that the id is unknown.
        self.is(&[ErrorKind::InvalidParams, ErrorKind::TaskNotFound])
            || ["unknown context", "context not found"].iter().any(|words| self.says(words))
            || (!self.is_internal() && names.iter().any(|name| self.says(name)))
    }

    pub(super) fn is_internal(&self) -> bool {
        self.code == Some(-32603)
    }

    /// Another gateway ends a stream in this way while the task goes on.
    pub(super) fn asks_to_resubscribe(&self) -> bool {
        self.says("resubscribe")
    }

    /// OpenClaw's way of saying 429.
    fn is_rate_limit(&self) -> bool {
        self.code == Some(-32000) && self.says("rate limit")
    }

    /// OpenClaw's channel, which takes 30 calls a minute, turns a stream down in these words.
    fn reveals_a_limit(&self) -> bool {
        self.is_rate_limit() || self.says("supported methods are sendmessage and gettask")
    }
}

impl From<RpcRefusal> for RunEvent {
    fn from(refusal: RpcRefusal) -> Self {
        let name = match (refusal.code, refusal.cause.status) {
            _ if refusal.is_rate_limit() => return Self::Busy(Some(LIMITED_WAIT), refusal.cause),
            _ if refusal.is_internal() => {
                return Self::failed(reason::ERROR).because(refusal.cause);
            }
            (Some(code), _) => format!("error {code}"),
            (None, status) => format!("HTTP {}", status.unwrap_or_default()),
        };
        Self::failed(&format!("The agent refused the request ({name}).")).because(refusal.cause)
    }
}

/// The first event of a reply, and the rest if it is a stream.
pub(super) struct RpcReply {
    pub(super) first: StreamEvent,
    pub(super) rest: Option<Frames>,
}

pub(super) fn read(
    response: impl AsRef<[u8]>,
) -> Result<Result<StreamEvent, RpcRefusal>, RunEvent> {
    let unreadable = |problem: &dyn ToString| {
        http::unreadable(problem.to_string(), &String::from_utf8_lossy(response.as_ref()))
    };
    match http::parse(&response)? {
        RpcResponse { error: Some(error), .. } => Ok(Err(error.into())),
        RpcResponse { result: Some(result), .. } => {
            StreamEvent::parse(result.get()).map(Ok).map_err(|it| unreadable(&it))
        }
        RpcResponse { .. } => Err(unreadable(&"neither a result nor an error")),
    }
}

impl Client {
    pub(super) fn request(&self, method: Method, dialect: Dialect, params: &Json) -> http::Request {
        let mut params: Metadata = params.parse().unwrap_or_default();
        let tenant = self.tenant.as_ref().filter(|_| dialect == Dialect::V1);
        params.extend(tenant.map(|tenant| ("tenant".to_owned(), Json::of(tenant))));
        let accepted = if method.streams() {
            "text/event-stream, application/json"
        } else {
            "application/json"
        };
        let call = RpcRequest { jsonrpc: "2.0", id: "1", method: method.name(dialect), params };
        self.http
            .post(&[], &call)
            .header("a2a-version", if dialect == Dialect::V1 { "1.0" } else { "0.3" })
            // Another gateway then sends pieces, which this one's readers may want.
            .header("a2a-extensions", TOKENS_EXTENSION)
            .header("accept", accepted)
            .header(HOPS_HEADER, u16::from(self.hops) + 1)
    }

    pub(super) async fn call(
        &self,
        method: Method,
        dialect: Dialect,
        params: &Json,
    ) -> Result<Result<RpcReply, RpcRefusal>, RunEvent> {
        let reply = match http::send_once(self.request(method, dialect, params)).await? {
            Err(refusal) => Err(RpcRefusal::of_status(refusal)?),
            Ok(response) => {
                // Until the first event there is no task to ask about, so silence ends nothing.
                let mut frames = Frames::of(response);
                let first = frames.next().await?.ok_or_else(|| frames.ended_early())?;
                read(first.data)?
                    .map(|first| RpcReply { first, rest: Some(frames.with_keep_alives()) })
            }
        };
        Ok(reply.inspect_err(|it| _ = self.is_limited.fetch_or(it.reveals_a_limit(), Relaxed)))
    }

    /// A harmless call, repeated until it is answered.
    pub(super) async fn call_retrying(
        &self,
        method: Method,
        dialect: Dialect,
        params: &Json,
    ) -> Result<Result<StreamEvent, RpcRefusal>, RunEvent> {
        let mut wait = LIMITED_WAIT;
        loop {
            let request = || self.request(method, dialect, params);
            let answer = match http::retry_until_answered(request, self.gives_up_after).await? {
                Ok(body) => Some(read(body)?),
                Err(http::ErrorReply { status: 429, .. }) => None,
                Err(refusal) => {
                    Some(Err(RpcRefusal::of_status(refusal).map_err(RunEvent::with_run_alive)?))
                }
            };
            match answer {
                Some(Err(RpcRefusal { code: None, cause })) if cause.status == Some(404) => {
                    return Err(RunEvent::lost(reason::FORGOTTEN).because(cause));
                }
                Some(answer) if !answer.as_ref().is_err_and(RpcRefusal::is_rate_limit) => {
                    return Ok(answer);
                }
                _ => self.is_limited.store(true, Relaxed),
            }
            tokio::time::sleep(wait).await;
            wait = (wait * 2).min(4 * LIMITED_WAIT);
        }
    }
}
