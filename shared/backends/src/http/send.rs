//! Sending a request, and the one rule for what is sent again: only what provably started nothing.

use std::time::Duration;

use domain::{Cause, Failure};
use reqwest::Response;
use reqwest::header::RETRY_AFTER;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::reply::{self, BodyError};
use super::{Request, agentcore};
use crate::{RunEvent, cause, reason};

const READ_TIMEOUT: Duration = Duration::from_secs(15);
const ERROR_BYTES: usize = 64 * 1024;
const NO_CREDIT: &str = "The agent's account has no credit or quota left.";

/// The codes with which Hermes and OpenClaw turn a request away at the door. A 503 without one may
/// be a proxy's, sent after it delivered the request.
const NOT_ADMITTED: [&str; 3] = ["gateway_draining", "runtime_draining", "gateway_unavailable"];

/// A reply that is not a success.
pub(crate) struct ErrorReply {
    pub(crate) status: u16,
    pub(crate) cause: Cause,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) body: Vec<u8>,
}

impl ErrorReply {
    async fn of(mut response: Response) -> Self {
        let status = response.status().as_u16();
        let seconds = response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok());
        let retry_after = seconds.and_then(|it| Duration::try_from_secs_f64(it.parse().ok()?).ok());
        let mut body = Vec::new();
        let read = async {
            while let (..ERROR_BYTES, Ok(Some(chunk))) = (body.len(), response.chunk().await) {
                body.extend_from_slice(&chunk);
            }
        };
        // The status is the verdict, so a body that stalls only costs its words.
        _ = tokio::time::timeout(Duration::from_secs(2), read).await;
        Self {
            status,
            cause: Cause { status: Some(status), ..cause::in_body(&body) },
            retry_after,
            body,
        }
    }

    pub(crate) fn has_code(&self, codes: &[&str]) -> bool {
        self.cause.code.as_deref().is_some_and(|code| codes.contains(&code))
    }

    /// For a backend whose own signal says that it started nothing.
    pub(crate) fn into_busy(self) -> RunEvent {
        if cause::is_out_of_credit(&self.cause) {
            return RunEvent::failed(NO_CREDIT).because(self.cause);
        }
        RunEvent::Busy(self.retry_after, self.cause)
    }
}

impl From<ErrorReply> for RunEvent {
    fn from(refusal: ErrorReply) -> Self {
        let failure = match refusal.status {
            ..500 if cause::is_out_of_credit(&refusal.cause) => Self::failed(NO_CREDIT),
            429 => return refusal.into_busy(),
            503 if refusal.has_code(&NOT_ADMITTED) => return refusal.into_busy(),
            code @ ..500 => Self::failed(&format!("The agent refused the request (HTTP {code}).")),
            code => Self::lost(&format!("The agent failed (HTTP {code}).")),
        };
        failure.because(refusal.cause)
    }
}

pub const UNTRUSTED_CERTIFICATE: &str = "The agent's certificate is not accepted.";

/// What it proves that a request got no reply.
pub(crate) fn unanswered(error: &reqwest::Error) -> RunEvent {
    // The deepest cause names neither URL nor headers.
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| (*it).source());
    let words = causes.skip(1).last().map_or("no reply".to_owned(), ToString::to_string);
    let event = match error.is_connect() {
        false => RunEvent::lost(reason::CUT),
        // The TLS library's errors reach here only as text.
        true if words.contains("certificate") || words.contains("Certificate") => {
            RunEvent::failed(UNTRUSTED_CERTIFICATE)
        }
        true if words.contains("corrupt message") => {
            RunEvent::failed("The agent's address does not speak HTTPS.")
        }
        true => return RunEvent::Busy(None, Cause::saying(words)),
    };
    event.because(Cause::saying(words))
}

/// Sends a request that must not be made twice, and returns whatever came back.
pub(crate) async fn send_once(request: Request) -> Result<Result<Response, ErrorReply>, RunEvent> {
    let is_agentcore = request.is_agentcore;
    let response = request.send().await?;
    if response.status().is_success() {
        return Ok(Ok(response));
    }
    let refusal = ErrorReply::of(response).await;
    Ok(Err(if is_agentcore { agentcore::read(refusal)? } else { refusal }))
}

/// [`send_once`], where only a success will do.
pub(crate) async fn send_once_for_success(request: Request) -> Result<Response, RunEvent> {
    Ok(send_once(request).await??)
}

/// One try at a harmless request. Trouble that may pass is [`RunEvent::Busy`], and `None` is a server
/// that has no such thing.
pub(crate) async fn read_once(request: Request) -> Result<Option<Response>, RunEvent> {
    match send_once(request).await {
        Ok(Ok(response)) => Ok(Some(response)),
        Ok(Err(refusal @ ErrorReply { status: 408 | 429 | 500.., .. })) => Err(refusal.into_busy()),
        Ok(Err(ErrorReply { status: 404 | 405, .. })) => Ok(None),
        Ok(Err(refusal)) => Err(refusal.into()),
        Err(RunEvent::Lost(failure)) => {
            Err(RunEvent::Busy(None, *failure.cause.unwrap_or_default()))
        }
        Err(event) => Err(event),
    }
}

/// Repeats a harmless request until it is answered; the task's timeout or `gives_up_after` ends
/// that. A 429 is an answer, once the time that it asks for has passed.
pub(crate) async fn retry_until_answered(
    request: impl Fn() -> Request,
    gives_up_after: Option<Duration>,
) -> Result<Result<Vec<u8>, ErrorReply>, RunEvent> {
    let (mut backoff, began) = (Backoff::default(), Instant::now());
    while gives_up_after.is_none_or(|limit| began.elapsed() < limit) {
        match send_once(request().timeout(READ_TIMEOUT)).await {
            Ok(Ok(response)) => match reply::body(response).await {
                Err(BodyError::Connection) => {}
                body => return Ok(Ok(body?)),
            },
            Ok(Err(refusal)) => {
                tokio::time::sleep(refusal.retry_after.unwrap_or_default()).await;
                if refusal.status < 500 && refusal.status != 408 {
                    return Ok(Err(refusal));
                }
            }
            Err(lasting @ RunEvent::Failed(_)) => return Err(lasting.with_run_alive()),
            Err(_) => {}
        }
        backoff.wait().await;
    }
    Err(RunEvent::lost("The agent no longer answers."))
}

/// The body of a harmless request's success. `None` is a 404.
pub(crate) async fn read_retrying(
    request: impl Fn() -> Request,
) -> Result<Option<Vec<u8>>, RunEvent> {
    let mut backoff = Backoff::default();
    loop {
        match retry_until_answered(&request, None).await? {
            Ok(body) => return Ok(Some(body)),
            Err(ErrorReply { status: 404, .. }) => return Ok(None),
            Err(ErrorReply { status: 429, .. }) => backoff.wait().await,
            Err(ErrorReply { status, cause, .. }) => {
                let reason = format!("The agent refused to report on the run (HTTP {status}).");
                return Err(RunEvent::lost(&reason).because(cause));
            }
        }
    }
}

/// [`read_retrying`] for JSON.
pub(crate) async fn read_json_retrying<T: DeserializeOwned>(
    request: impl Fn() -> Request,
) -> Result<Option<T>, RunEvent> {
    read_retrying(request).await?.map(reply::parse).transpose()
}

/// Growing pauses between polls.
#[derive(Default)]
pub(crate) struct Backoff(Duration);

impl Backoff {
    pub(crate) async fn wait(&mut self) {
        self.0 = (self.0 * 3 / 2).clamp(Duration::from_millis(200), Duration::from_millis(2500));
        tokio::time::sleep(self.0).await;
    }
}

/// The body of a request for `doctor`, or what to fix.
pub(crate) async fn probe(request: Request) -> Result<Vec<u8>, Failure> {
    // A new session of AgentCore's may have to start the agent first.
    let timeout = Duration::from_secs(if request.is_agentcore { 30 } else { 8 });
    let reply = async {
        request.renew_token().await?;
        send_once(request.timeout(timeout)).await
    };
    let refusal = match reply.await {
        Ok(Ok(response)) => return Ok(reply::body(response).await.unwrap_or_default()),
        Ok(Err(refusal)) => refusal,
        Err(RunEvent::Busy(_, cause)) => return Err(Failure::from("cannot connect").because(cause)),
        Err(RunEvent::Failed(failure)) => return Err(failure),
        Err(RunEvent::Lost(failure)) if failure.status().is_some() => return Err(failure),
        Err(_) => return Err("it does not answer".into()),
    };
    let advice = match refusal.status {
        401 | 403 => "it refuses the key or token",
        300..=399 => "it redirects; use the final URL",
        404 | 405 => "check the URL",
        _ => "it refuses the request",
    };
    Err(Failure::from(advice).because(refusal.cause))
}
