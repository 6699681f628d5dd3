//! Requests to a backend, and what each way of failing proves.

use std::num::NonZeroUsize;
use std::time::Duration;

use domain::limits::OUTPUT_BYTES;
use futures_util::stream::{BoxStream, StreamExt};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sse_core::{MessageEvent, SseDecoder, SseEvent, SseStream, SseStreamError};
use url::Url;

use crate::{Caller, Credentials, Event, reason};

/// One reply or event. The largest output fits even with every character escaped as `\uXXXX`.
const REPLY_BYTES: NonZeroUsize = NonZeroUsize::new(3 * OUTPUT_BYTES + (1 << 20)).unwrap();
const READ_TIMEOUT: Duration = Duration::from_secs(15);
const TOO_LARGE: &str = "The agent sent more at once than the gateway takes.";

pub(crate) fn client() -> reqwest::Result<Client> {
    Client::builder()
        .user_agent(concat!("a2a-gateway/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(5))
        // A connection that died while Lambda was frozen fails in a way that does not prove that
        // the run never began. A new one that fails does.
        .pool_max_idle_per_host(0)
        .build()
}

pub(crate) struct Http {
    client: Client,
    base: Url,
    headers: HeaderMap,
}

impl Http {
    pub(crate) fn new(
        client: &Client,
        base: Url,
        credentials: &Credentials,
        caller: &Caller,
    ) -> Self {
        let bearer = credentials.key.as_ref().map(|key| format!("Bearer {}", key.reveal()));
        let own =
            [("authorization", bearer.as_deref()), ("traceparent", caller.traceparent.as_deref())];
        let extra =
            credentials.headers.iter().map(|(name, value)| (name.as_str(), Some(value.reveal())));
        let headers = own.into_iter().chain(extra).filter_map(|(name, value)| {
            let mut value = HeaderValue::from_str(value?).ok()?;
            value.set_sensitive(true);
            Some((HeaderName::try_from(name).ok()?, value))
        });
        Self { client: client.clone(), base, headers: headers.collect() }
    }

    /// For servers whose paths start with `/v1`: the URL works with or without it.
    pub(crate) fn under_v1(mut self) -> Self {
        let path = self.base.path().trim_end_matches('/');
        self.base.set_path(&format!("{}/v1", path.strip_suffix("/v1").unwrap_or(path)));
        self
    }

    /// Sends the key as `x-api-key` too.
    pub(crate) fn with_api_key_header(mut self) -> Self {
        let key =
            self.headers.get(AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
        if let Some(Ok(mut key)) = key.map(HeaderValue::from_bytes) {
            key.set_sensitive(true);
            self.headers.entry("x-api-key").or_insert(key);
        }
        self
    }

    /// A leading `..` leaves the base's last segment. Others are escaped, being a backend's ids.
    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let (Some(first), Ok(mut segments)) = (path.first(), url.path_segments_mut()) {
            segments.pop_if_empty();
            if *first == ".." {
                segments.pop();
            }
            segments.extend(path);
        }
        self.client.request(method, url).headers(self.headers.clone())
    }

    pub(crate) fn get(&self, path: &[&str]) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    pub(crate) fn post(&self, path: &[&str], body: &impl Serialize) -> RequestBuilder {
        self.request(Method::POST, path).json(body)
    }
}

/// Sends a request that must not be made twice, and returns whatever came back.
pub(crate) async fn send_once(request: RequestBuilder) -> Result<Response, Event> {
    let response = request.send().await.map_err(|error| {
        let never_sent = error.is_connect();
        tracing::warn!(error = %describe(error), "a call to the backend failed");
        if never_sent { Event::Busy(None) } else { Event::lost(reason::CUT) }
    })?;
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        let seconds =
            response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        return Err(Event::Busy(seconds.map(Duration::from_secs)));
    }
    Ok(response)
}

pub(crate) fn accepted(response: Response) -> Result<Response, Event> {
    let status = response.status();
    if status.is_success() { Ok(response) } else { Err(not_accepted(status)) }
}

pub(crate) fn not_accepted(status: StatusCode) -> Event {
    match status.as_u16() {
        code @ 300..500 => Event::Failed(format!("The agent refused the request (HTTP {code}).")),
        code => Event::Lost(format!("The agent failed (HTTP {code}).")),
    }
}

/// [`send_once`], where only a success will do.
pub(crate) async fn call(request: RequestBuilder) -> Result<Response, Event> {
    accepted(send_once(request).await?)
}

/// Repeats a harmless request until it is answered; the task's timeout ends that.
pub(crate) async fn insist(request: impl Fn() -> RequestBuilder) -> Result<Answered, Event> {
    let mut pace = Pace::default();
    loop {
        if let Ok(response) = send_once(request().timeout(READ_TIMEOUT)).await
            && let status @ 0..500 = response.status().as_u16()
            && status != 408
        {
            match body(response).await {
                Err(Cut::Connection) => {}
                body => return Ok(Answered { status, body: body? }),
            }
        }
        pace.wait().await;
    }
}

pub(crate) struct Answered {
    status: u16,
    pub(crate) body: Vec<u8>,
}

impl Answered {
    /// The body of a success. `None` is a 404.
    pub(crate) fn found(self) -> Result<Option<Vec<u8>>, Event> {
        match self.status {
            200..300 => Ok(Some(self.body)),
            404 => Ok(None),
            code => {
                Err(Event::Lost(format!("The agent refused to report on the run (HTTP {code}).")))
            }
        }
    }

    pub(crate) fn is_refusal(&self) -> bool {
        self.status >= 400
    }
}

pub(crate) async fn fetch(request: impl Fn() -> RequestBuilder) -> Result<Option<Vec<u8>>, Event> {
    insist(request).await?.found()
}

/// [`fetch`] for JSON.
pub(crate) async fn poll<T: DeserializeOwned>(
    request: impl Fn() -> RequestBuilder,
) -> Result<Option<T>, Event> {
    fetch(request).await?.map(parse).transpose()
}

pub(crate) fn parse<T: DeserializeOwned>(json: impl AsRef<[u8]>) -> Result<T, Event> {
    serde_json::from_slice(json.as_ref()).map_err(|_| Event::lost(reason::GARBLED))
}

/// Why a body could not be read to its end.
pub(crate) enum Cut {
    Connection,
    TooLarge,
}

impl From<Cut> for Event {
    fn from(cut: Cut) -> Self {
        Self::lost(if matches!(cut, Cut::TooLarge) { TOO_LARGE } else { reason::CUT })
    }
}

pub(crate) async fn body(mut response: Response) -> Result<Vec<u8>, Cut> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|_| Cut::Connection)? {
        if body.len() + chunk.len() > REPLY_BYTES.get() {
            return Err(Cut::TooLarge);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// The events of a response. Waiting for the next may be abandoned without losing any.
pub(crate) struct Frames(BoxStream<'static, Result<SseEvent, SseStreamError<reqwest::Error>>>);

impl Frames {
    pub(crate) fn of(response: Response) -> Self {
        Self::ending_after(Duration::MAX, response)
    }

    /// Ends after a silence, since a connection that a NAT has dropped is silent for ever.
    /// For runs that can be followed in another way. Hermes is the slowest to speak, every 30 s.
    pub(crate) fn with_keep_alives(response: Response) -> Self {
        Self::ending_after(Duration::from_secs(70), response)
    }

    fn ending_after(silence: Duration, response: Response) -> Self {
        let chunks = futures_util::stream::unfold(response, move |mut response| async move {
            let chunk = tokio::time::timeout(silence, response.chunk()).await.ok()?.transpose()?;
            Some((chunk, response))
        });
        let mut frames = SseStream::with_decoder(SseDecoder::with_limit(REPLY_BYTES));
        frames.attach(chunks.boxed());
        Self(frames.boxed())
    }

    /// The next event of a stream that may be missing. One that ends is dropped.
    pub(crate) async fn next_of(stream: &mut Option<Self>) -> Result<Option<MessageEvent>, Event> {
        let Some(frames) = stream else { return Ok(None) };
        let frame = frames.next().await?;
        stream.take_if(|_| frame.is_none());
        Ok(frame)
    }

    /// `None` when the connection has ended, cleanly or not: neither says how the run did.
    pub(crate) async fn next(&mut self) -> Result<Option<MessageEvent>, Event> {
        loop {
            match self.0.next().await {
                Some(Ok(SseEvent::Message(frame)))
                    if !frame.data.is_empty() && frame.event != "ping" =>
                {
                    return Ok(Some(frame));
                }
                Some(Ok(_)) => {}
                Some(Err(SseStreamError::PayloadTooLarge(_))) => return Err(Cut::TooLarge.into()),
                Some(Err(_)) | None => return Ok(None),
            }
        }
    }
}

/// Growing pauses between polls. The longest stays under OpenClaw's 30 calls a minute.
#[derive(Default)]
pub(crate) struct Pace(Duration);

impl Pace {
    pub(crate) async fn wait(&mut self) {
        self.0 = (self.0 * 3 / 2).clamp(Duration::from_millis(200), Duration::from_millis(2500));
        tokio::time::sleep(self.0).await;
    }
}

pub(crate) async fn probe(request: RequestBuilder) -> Result<(), String> {
    let response = request.timeout(Duration::from_secs(8)).send().await;
    let response = response.map_err(|error| format!("cannot connect: {}", describe(error)))?;
    match response.status().as_u16() {
        200..300 => Ok(()),
        code @ (401 | 403) => Err(format!("it refuses the key (HTTP {code})")),
        code @ 300..=399 => Err(format!("it redirects (HTTP {code}); use the final URL")),
        code => Err(format!("it answers HTTP {code}; check the URL")),
    }
}

/// The deepest cause, which names neither URL nor headers.
fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| (*it).source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
