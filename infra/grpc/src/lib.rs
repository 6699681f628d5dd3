//! The gRPC binding of A2A 1.0 (spec §10).
//!
//! Every call has one request, which the host has read. tonic does the framing and the statuses.

mod decode;
mod encode;
mod json;
mod messages;

use std::future::ready;
use std::sync::Arc;

use domain::delivery::TOKENS_EXTENSION;
use domain::limits::REQUEST_BYTES;
use engine::Engine;
use engine::operations::Outcome;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use http::HeaderValue;
use http::header::CONTENT_TYPE;
use http_body_util::Full;
use ingress::Authenticator;
use prost::bytes::{Buf, BufMut, Bytes};
use protocol::{Dialect, Error, ErrorKind, Method};
use runtime::HttpRequest;
use tonic::codec::{BufferSettings, DecodeBuf, Decoder, EncodeBody, EncodeBuf, Encoder, Streaming};
use tonic::{Code, Status};
use tracing::Instrument;

const SERVICE: &str = "/lf.a2a.v1.A2AService/";

pub type Response = http::Response<tonic::body::Body>;

type Replies = BoxStream<'static, Result<Vec<u8>, Status>>;

/// Answers one call. If it is refused, the response has the [`ErrorKind`] as an extension.
pub async fn handle(
    engine: &Arc<Engine>,
    tokens: &impl Authenticator,
    http: HttpRequest,
) -> Response {
    let span = ingress::span(&http);
    let response = match perform(engine, tokens, &http).instrument(span.clone()).await {
        Ok(replies) => {
            let body = EncodeBody::new_server(Encoded, replies, None, Default::default(), None);
            let mut response = Response::new(tonic::body::Body::new(body));
            let headers = response.headers_mut();
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            if ingress::wants_chunks(&http) {
                headers.insert("a2a-extensions", HeaderValue::from_static(TOKENS_EXTENSION));
            }
            response
        }
        Err(error) => refuse(error),
    };
    let code = response.extensions().get::<Status>().map_or(Code::Ok, Status::code);
    span.in_scope(|| tracing::info!(grpc = code as i32, "answered"));
    response
}

pub fn refuse(error: Error) -> Response {
    let (kind, mut response) = (error.kind, encode::error(error).into_http());
    response.extensions_mut().insert(kind);
    response
}

async fn perform(
    engine: &Arc<Engine>,
    tokens: &impl Authenticator,
    http: &HttpRequest,
) -> Result<Replies, Error> {
    let named = http.path.strip_prefix(SERVICE).and_then(Method::named);
    let Some((method, Dialect::V1)) = named else {
        return Err(
            ErrorKind::MethodNotFound.because("The service is lf.a2a.v1.A2AService, of A2A 1.0")
        );
    };
    let message = request_message(http).await?;
    let request =
        ingress::authenticate(engine, tokens, decode::scope(method, &message)?, http).await?;
    // Only 1.0 has this service, so no version says the same as 1.0.
    let operation = match http.header("a2a-version").map(Dialect::of_version) {
        None | Some(Ok(None | Some(Dialect::V1))) => {
            decode::operation(method, &message, http.origin())
        }
        Some(_) => {
            Err(ErrorKind::VersionNotSupported.because("Over gRPC, A2A-Version must be 1.0"))
        }
    };
    Ok(match request.handler(Some(method)).perform(operation).await? {
        Outcome::Now(reply) => stream::once(ready(encode::reply(*reply))).boxed(),
        Outcome::Later(reply) => reply.map(encode::reply).in_current_span().into_stream().boxed(),
        Outcome::Stream(updates) => updates
            .map(|update| update.map(|it| encode::event(it.event)).map_err(encode::error))
            .boxed(),
    })
}

async fn request_message(http: &HttpRequest) -> Result<Bytes, Error> {
    if http.body.len() > REQUEST_BYTES {
        return Err(ErrorKind::TooLarge.because("The request exceeds the 1 MiB limit"));
    }
    let malformed = |why: &str| {
        ErrorKind::InvalidRequest
            .because(format!("The request is not one uncompressed gRPC message: {why}"))
    };
    let mut messages =
        Streaming::new_request(Encoded, Full::new(http.body.clone()), None, Some(REQUEST_BYTES));
    messages
        .message()
        .await
        .map_err(|it| malformed(it.message()))?
        .ok_or_else(|| malformed("it is empty"))
}

/// Passes messages through as bytes, so that one path serves all eleven calls.
struct Encoded;

impl Encoder for Encoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, to: &mut EncodeBuf<'_>) -> Result<(), Status> {
        to.put_slice(&message);
        Ok(())
    }

    /// tonic's own 8 KiB would be held by each open stream.
    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(1024, 32 * 1024)
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(from.copy_to_bytes(from.remaining())))
    }
}
