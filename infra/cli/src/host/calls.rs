//! Reads one call within its bounds, and routes it to the cards, ingress or the gRPC binding.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use domain::Time;
use domain::limits::REQUEST_BYTES;
use futures_util::{StreamExt, stream};
use http::header::{HOST, RETRY_AFTER};
use http::request::Parts;
use http::uri::Authority;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use protocol::ErrorKind;
use runtime::{Base, HttpRequest};
use tokio::sync::mpsc;
use tokio::time::timeout;
use url::Url;

use super::callers::{Caller, Standing, Verdict};
use super::connections::{Connection, STALLED};
use super::{Host, Service};

const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// What a gRPC call holds beside its headers and body. One connection can have many.
const CALL_BYTES: usize = 16 * 1024;
const PIECE_BYTES: usize = 16 * 1024;

/// What the cards name as the gateway's URL, unless the config advertises one.
pub(crate) struct PublicUrl {
    /// Without a trailing slash.
    pub(crate) own: String,
    /// The operator gave it. Otherwise a card names the host that it was fetched from.
    pub(crate) is_given: bool,
    pub(crate) allows_http: bool,
}

pub(super) async fn answer(
    host: Arc<Host>,
    connection: Arc<Connection>,
    service: Service,
    request: Request<Incoming>,
) -> Response {
    let (parts, body) = request.into_parts();
    let mut caller = Caller::new(host.clone(), connection, &parts.headers);
    let header_bytes = parts.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
    if service == Service::Grpc
        && let Err(refusal) =
            caller.hold(CALL_BYTES + parts.uri.path().len() + header_bytes.sum::<usize>())
    {
        return grpc::refuse(refusal).map(Body::new);
    }
    let body = match timeout(BODY_TIMEOUT, read(body, &mut caller, service)).await {
        Ok(Ok(body)) => body,
        Ok(Err(_)) => return StatusCode::BAD_REQUEST.into_response(),
        Err(_) => return StatusCode::REQUEST_TIMEOUT.into_response(),
    };
    let query = url::form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
    let request = HttpRequest {
        path: parts.uri.path().to_owned(),
        query: query.into_owned().collect(),
        base: base(&host, service, &parts),
        method: parts.method,
        headers: parts.headers,
        body,
        id: uuid::Uuid::new_v4().to_string(),
        deadline: Time::NEVER,
    };
    // A client that hangs up does not cut a write short.
    let routed = host.open.spawn(route(host.clone(), caller, service, request)).await;
    routed.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

/// Of a body that is too large, it keeps just enough for a binding to refuse it in A2A's terms.
async fn read(
    mut incoming: Incoming,
    caller: &mut Caller,
    service: Service,
) -> hyper::Result<Bytes> {
    let mut body = Vec::new();
    while let Some(frame) = incoming.frame().await {
        let chunk = frame?.into_data().unwrap_or_default();
        body.extend_from_slice(&chunk);
        if body.len() > REQUEST_BYTES || caller.hold(chunk.len()).is_err() {
            // Over HTTP/1, a client that is cut off while it writes never sees the reply.
            if service == Service::Http {
                tokio::spawn(timeout(BODY_TIMEOUT, async move {
                    while let Some(Ok(_)) = incoming.frame().await {}
                }));
            }
            break;
        }
    }
    Ok(body.into())
}

fn base(host: &Host, service: Service, request: &Parts) -> Base {
    let PublicUrl { own, is_given, allows_http } = &host.url;
    let name = request.headers.get(HOST).and_then(|it| Authority::try_from(it.as_bytes()).ok());
    let is_proxied = || request.headers.get("x-forwarded-proto").is_some_and(|it| it == "https");
    match name.or_else(|| request.uri.authority().cloned()).filter(|_| !is_given) {
        None => Base::Url(own.clone()),
        Some(name) if service == Service::Grpc => {
            Base::Url(on_host(own, name.host()).unwrap_or_else(|| own.clone()))
        }
        Some(name) if host.certificate.is_some() => Base::Url(format!("https://{name}")),
        Some(name) if *allows_http && !is_proxied() => Base::Url(format!("http://{name}")),
        // Any name but a loopback one is then a proxy's, and a card must not send tokens there in plain.
        Some(_) => Base::Prefix(String::new()),
    }
}

fn on_host(url: &str, host: &str) -> Option<String> {
    let mut url: Url = url.parse().ok()?;
    url.set_host(Some(host)).ok().map(|()| url.origin().ascii_serialization())
}

async fn route(
    host: Arc<Host>,
    caller: Caller,
    service: Service,
    request: HttpRequest,
) -> Response {
    let (engine, began) = (&host.engine, Instant::now());
    let (endpoint, response) = if service == Service::Grpc {
        let response = match caller.has_room() {
            Ok(()) => Box::pin(grpc::handle(engine, &caller, request)).await,
            Err(refusal) => grpc::refuse(refusal),
        };
        ("grpc", response.map(|body| while_it_is_read(Body::new(body))))
    } else if request.path.contains("/.well-known/") {
        let card = async { agent_card::handle(engine, &request).await.into_response() };
        ("card", Box::pin(without_token(&host, host.callers.key(&request.path), card)).await)
    } else {
        let link = ingress::is_link(&request.path).then(|| host.callers.key(&request.path));
        let response = async {
            let response = Box::pin(ingress::handle(engine, &caller, request)).await;
            response.map(|body| Body::from_stream(body.map(Ok::<_, Infallible>)))
        };
        match link {
            Some(key) => ("approval", Box::pin(without_token(&host, key, response)).await),
            None => ("http", response.await),
        }
    };
    let status = response
        .extensions()
        .get()
        .copied()
        .map_or(response.status().as_u16(), ErrorKind::http_status);
    host.metrics.count_call(endpoint, status, began.elapsed());
    let call = caller.into_peer_call();
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _kept = &call;
            error
        }))
    })
}

/// For a card or a link. One that does not exist is looked for each time, so any that was never
/// served takes a turn.
async fn without_token(
    host: &Host,
    key: u64,
    response: impl Future<Output = Response>,
) -> Response {
    let verdict = |response: &Response| match response.status() {
        StatusCode::OK | StatusCode::NOT_MODIFIED => Verdict::Served,
        StatusCode::NOT_FOUND => Verdict::Refused,
        _ => Verdict::Unknown,
    };
    let standing = host.callers.last_served(key).map_or(Standing::Stranger, |_| Standing::Known);
    match host.callers.check(key, standing, response, verdict).await {
        Ok(response) => response,
        Err(error) => {
            let status = StatusCode::from_u16(error.kind.http_status()).unwrap_or_default();
            (status, [(RETRY_AFTER, "1")], error.message).into_response()
        }
    }
}

/// An HTTP/2 client can stop reading one reply and keep its connection busy, so no write times out.
/// This passes the reply on in pieces, and drops it when one is not taken.
fn while_it_is_read(mut body: Body) -> Body {
    if hyper::body::Body::is_end_stream(&body) {
        return body;
    }
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let pass = async |frame| timeout(STALLED, sender.send(frame)).await.ok()?.ok();
        let all = async {
            loop {
                match body.frame().await?.ok()?.into_data() {
                    Ok(data) => {
                        for piece in data.chunks(PIECE_BYTES) {
                            pass(Frame::data(Bytes::copy_from_slice(piece))).await?;
                        }
                    }
                    Err(trailers) => return pass(trailers).await,
                }
            }
        };
        tokio::select! { _ = all => {}, () = sender.closed() => {} }
    });
    // The trailers are the last frame that is asked for, so any other end is a failure.
    let frames = stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|frame| Some(frame.ok_or("it was not read in time")))
    });
    Body::new(StreamBody::new(frames))
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_is_not_read_is_dropped_and_a_slow_reader_gets_it_all() {
    for (pause, is_whole) in [(STALLED / 2, true), (STALLED * 2, false)] {
        let frames = [
            Frame::data(Bytes::from(vec![0; 5 * PIECE_BYTES])),
            Frame::trailers(Default::default()),
        ];
        let mut body = while_it_is_read(Body::new(StreamBody::new(stream::iter(
            frames.map(Ok::<_, Infallible>),
        ))));
        let mut bytes = 0;
        let last = loop {
            tokio::time::sleep(pause).await;
            match body.frame().await.unwrap().map(Frame::into_data) {
                Ok(Ok(data)) => bytes += data.len(),
                last => break last,
            }
        };
        assert_eq!((last.is_ok(), bytes == 5 * PIECE_BYTES), (is_whole, is_whole));
    }
}
