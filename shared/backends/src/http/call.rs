//! Sending a request, and the one rule for what is sent again: only what provably started nothing.

use std::time::Duration;

use domain::{Cause, Failure};
use reqwest::header::RETRY_AFTER;
use reqwest::{RequestBuilder, Response};
use serde::de::DeserializeOwned;

use super::reply::{self, Cut};
use crate::{Event, cause, reason};

const READ_TIMEOUT: Duration = Duration::from_secs(15);
const ERROR_BYTES: usize = 64 * 1024;
const NO_CREDIT: &str = "The agent's account has no credit or quota left.";

/// The codes with which Hermes and OpenClaw turn a request away at the door. A 503 without one may
/// be a proxy's, sent after it delivered the request.
const NOT_ADMITTED: [&str; 3] = ["gateway_draining", "runtime_draining", "gateway_unavailable"];

/// A reply that is not a success.
pub(crate) struct Refusal {
    pub(crate) status: u16,
    pub(crate) cause: Cause,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) body: Vec<u8>,
}

impl Refusal {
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
    pub(crate) fn into_busy(self) -> Event {
        if cause::is_out_of_credit(&self.cause) {
            return Event::failed(NO_CREDIT).because(self.cause);
        }
        Event::Busy(self.retry_after, self.cause)
    }
}

impl From<Refusal> for Event {
    fn from(refusal: Refusal) -> Self {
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

/// What it proves that a request got no reply.
pub(crate) fn unanswered(error: &reqwest::Error) -> Event {
    // The deepest cause names neither URL nor headers.
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| (*it).source());
    let words = causes.skip(1).last().map_or("no reply".to_owned(), ToString::to_string);
    let event = match error.is_connect() {
        false => Event::lost(reason::CUT),
        // The TLS library's errors reach here only as text.
        true if words.contains("certificate") || words.contains("Certificate") => {
            Event::failed("The agent's certificate is not accepted.")
        }
        true if words.contains("corrupt message") => {
            Event::failed("The agent's address does not speak HTTPS.")
        }
        true => return Event::Busy(None, Cause::saying(words)),
    };
    event.because(Cause::saying(words))
}

/// Sends a request that must not be made twice, and returns whatever came back.
pub(crate) async fn send_once(request: RequestBuilder) -> Result<Result<Response, Refusal>, Event> {
    let response = request.send().await.map_err(|error| unanswered(&error))?;
    Ok(if response.status().is_success() { Ok(response) } else { Err(Refusal::of(response).await) })
}

/// [`send_once`], where only a success will do.
pub(crate) async fn call(request: RequestBuilder) -> Result<Response, Event> {
    Ok(send_once(request).await??)
}

/// One try at a harmless request. Trouble that may pass is [`Event::Busy`], and `None` is a server
/// that has no such thing.
pub(crate) async fn try_read(request: RequestBuilder) -> Result<Option<Response>, Event> {
    match send_once(request).await {
        Ok(Ok(response)) => Ok(Some(response)),
        Ok(Err(refusal @ Refusal { status: 408 | 429 | 500.., .. })) => Err(refusal.into_busy()),
        Ok(Err(Refusal { status: 404 | 405, .. })) => Ok(None),
        Ok(Err(refusal)) => Err(refusal.into()),
        Err(Event::Lost(failure)) => Err(Event::Busy(None, *failure.cause.unwrap_or_default())),
        Err(event) => Err(event),
    }
}

/// Repeats a harmless request until it is answered; the task's timeout ends that. A 429 is an
/// answer, once the time that it asks for has passed.
pub(crate) async fn insist(
    request: impl Fn() -> RequestBuilder,
) -> Result<Result<Vec<u8>, Refusal>, Event> {
    let mut pace = Pace::default();
    loop {
        match send_once(request().timeout(READ_TIMEOUT)).await {
            Ok(Ok(response)) => match reply::body(response).await {
                Err(Cut::Connection) => {}
                body => return Ok(Ok(body?)),
            },
            Ok(Err(refusal)) => {
                tokio::time::sleep(refusal.retry_after.unwrap_or_default()).await;
                if refusal.status < 500 && refusal.status != 408 {
                    return Ok(Err(refusal));
                }
            }
            Err(lasting @ Event::Failed(_)) => return Err(lasting.with_run_alive()),
            Err(_) => {}
        }
        pace.wait().await;
    }
}

/// The body of a harmless request's success. `None` is a 404.
pub(crate) async fn fetch(request: impl Fn() -> RequestBuilder) -> Result<Option<Vec<u8>>, Event> {
    let mut pace = Pace::default();
    loop {
        match insist(&request).await? {
            Ok(body) => return Ok(Some(body)),
            Err(Refusal { status: 404, .. }) => return Ok(None),
            Err(Refusal { status: 429, .. }) => pace.wait().await,
            Err(Refusal { status, cause, .. }) => {
                let reason = format!("The agent refused to report on the run (HTTP {status}).");
                return Err(Event::lost(&reason).because(cause));
            }
        }
    }
}

/// [`fetch`] for JSON.
pub(crate) async fn poll<T: DeserializeOwned>(
    request: impl Fn() -> RequestBuilder,
) -> Result<Option<T>, Event> {
    fetch(request).await?.map(reply::parse).transpose()
}

/// Growing pauses between polls.
#[derive(Default)]
pub(crate) struct Pace(Duration);

impl Pace {
    pub(crate) async fn wait(&mut self) {
        self.0 = (self.0 * 3 / 2).clamp(Duration::from_millis(200), Duration::from_millis(2500));
        tokio::time::sleep(self.0).await;
    }
}

/// The body of a request for `doctor`, or what to fix.
pub(crate) async fn probe(request: RequestBuilder) -> Result<Vec<u8>, Failure> {
    let refusal = match send_once(request.timeout(Duration::from_secs(8))).await {
        Ok(Ok(response)) => return Ok(reply::body(response).await.unwrap_or_default()),
        Ok(Err(refusal)) => refusal,
        Err(Event::Busy(_, cause)) => return Err(Failure::from("cannot connect").because(cause)),
        Err(Event::Failed(failure)) => return Err(failure),
        Err(_) => return Err("it does not answer".into()),
    };
    let advice = match refusal.status {
        401 | 403 => "it refuses the key",
        300..=399 => "it redirects; use the final URL",
        404 | 405 => "check the URL",
        _ => "it refuses the request",
    };
    Err(Failure::from(advice).because(refusal.cause))
}
