//! Streamed HTTP responses. None has an empty body, which API Gateway's streaming can hang on.

use std::future::ready;

use async_stream::stream;
use bytes::Bytes;
use domain::limits::KEEP_ALIVE;
use engine::operations::PeerRequest;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use tokio::time::timeout;

/// A response whose body comes as it is made.
pub type Response = http::Response<BoxStream<'static, Bytes>>;

/// A JSON body with its status.
pub(crate) struct Document {
    pub(crate) status: u16,
    pub(crate) retry_after: Option<u64>,
    pub(crate) body: Vec<u8>,
}

impl Document {
    pub(crate) fn ok(body: Vec<u8>) -> Self {
        Self { status: 200, retry_after: None, body }
    }

    pub(crate) fn send(self, media_type: &'static str) -> Response {
        let mut response = with_headers(media_type, stream::once(ready(self.body.into())));
        *response.status_mut() = StatusCode::from_u16(self.status).unwrap_or_default();
        let headers = response.headers_mut();
        headers.extend(self.retry_after.map(|seconds| (RETRY_AFTER, seconds.into())));
        match self.status {
            401 => headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            405 => headers.insert(ALLOW, HeaderValue::from_static("POST")),
            _ => None,
        };
        response
    }
}

/// Sends the document as it is if it comes soon, and otherwise after white space and with a 200.
pub(crate) async fn when_ready(
    request: &PeerRequest,
    media_type: &'static str,
    document: impl Future<Output = Document> + Send + 'static,
) -> Response {
    let mut document = tracing::Instrument::in_current_span(document).boxed();
    match timeout(KEEP_ALIVE.saturating_sub(request.age()), &mut document).await {
        Ok(document) => document.send(media_type),
        Err(_) => {
            let body = document.map(|document| document.body.into()).into_stream();
            with_headers(
                media_type,
                stream::once(ready(Bytes::from_static(b" "))).chain(kept_alive(body, b" ")),
            )
        }
    }
}

pub(crate) fn event_stream(frames: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    // A resumed stream may have nothing to say at first, and its headers must not wait.
    // No blank line follows a comment: older Python clients would read it as an empty event.
    let opening = stream::once(ready(Bytes::from_static(b": open\n")));
    with_headers("text/event-stream", opening.chain(kept_alive(frames, b": waiting\n")))
}

/// One server-sent event. `data` is compact JSON, which has no line break.
pub(crate) fn frame(field: Option<String>, data: &[u8]) -> Bytes {
    let field = field.map(|field| field + "\n").unwrap_or_default();
    [field.as_bytes(), b"data: ", data, b"\n\n"].concat().into()
}

fn kept_alive(
    body: impl Stream<Item = Bytes> + Send,
    filler: &'static [u8],
) -> impl Stream<Item = Bytes> + Send {
    stream! {
        let mut body = std::pin::pin!(body);
        while let Some(bytes) = timeout(KEEP_ALIVE, body.next()).await.unwrap_or(Some(Bytes::from_static(filler))) {
            yield bytes;
        }
    }
}

fn with_headers(
    media_type: &'static str,
    body: impl Stream<Item = Bytes> + Send + 'static,
) -> Response {
    let mut response = Response::new(body.boxed());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
