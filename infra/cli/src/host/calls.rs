//! Reads one call within its bounds, and routes it to the cards, ingress or the gRPC binding.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use domain::limits::REQUEST_BYTES;
use futures_util::StreamExt;
use http::header::{HOST, RETRY_AFTER};
use http::request::Parts;
use http::uri::Authority;
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use protocol::ErrorKind;
use runtime::{Base, HttpRequest};
use tokio::time::timeout;

use super::connections::Connection;
use super::strangers::Caller;
use super::{Host, NO_DEADLINE, Service};

const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// What a call holds beside its headers and body.
const CALL_BYTES: usize = 16 * 1024;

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
    caller.may_hold(CALL_BYTES + parts.headers.values().map(|it| it.len()).sum::<usize>());
    let body = match timeout(BODY_TIMEOUT, read(body, &mut caller)).await {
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
        deadline: NO_DEADLINE,
    };
    // A client that hangs up does not cut a write short.
    let routed = host.open.spawn(route(host.clone(), caller, service, request)).await;
    routed.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

/// Of a body that is too large, it keeps just enough for a binding to refuse it in A2A's terms.
async fn read(mut incoming: Incoming, caller: &mut Caller) -> hyper::Result<Bytes> {
    let mut body = Vec::new();
    while let Some(frame) = incoming.frame().await {
        let chunk = frame?.into_data().unwrap_or_default();
        body.extend_from_slice(&chunk);
        if body.len() > REQUEST_BYTES || !caller.may_hold(chunk.len()) {
            // A client that is cut off while it writes never sees the reply.
            tokio::spawn(timeout(BODY_TIMEOUT, async move {
                while let Some(Ok(_)) = incoming.frame().await {}
            }));
            break;
        }
    }
    Ok(body.into())
}

fn base(host: &Host, service: Service, request: &Parts) -> Base {
    let PublicUrl { own, is_given, allows_http } = &host.url;
    let name = request.headers.get(HOST).and_then(|it| Authority::try_from(it.as_bytes()).ok());
    let is_proxied = || request.headers.get("x-forwarded-proto").is_some_and(|it| it == "https");
    match name.filter(|_| !is_given && service == Service::Http) {
        None => Base::Url(own.clone()),
        Some(name) if host.certificate.is_some() => Base::Url(format!("https://{name}")),
        Some(name) if *allows_http && !is_proxied() => Base::Url(format!("http://{name}")),
        // Any name but a loopback one is then a proxy's, and a card must not send tokens there in plain.
        Some(_) => Base::Prefix(String::new()),
    }
}

async fn route(
    host: Arc<Host>,
    caller: Caller,
    service: Service,
    request: HttpRequest,
) -> Response {
    let (engine, began) = (&host.engine, Instant::now());
    let (endpoint, response) = if service == Service::Grpc {
        let response = match caller.refusal() {
            Some(refusal) => grpc::refuse(refusal),
            None => Box::pin(grpc::handle(engine, &caller, request)).await,
        };
        ("grpc", response.map(Body::new))
    } else if request.path.contains("/.well-known/") {
        ("card", Box::pin(card(&host, &caller, &request)).await)
    } else {
        let response = Box::pin(ingress::handle(engine, &caller, request)).await;
        ("http", response.map(|body| Body::from_stream(body.map(Ok::<_, Infallible>))))
    };
    let status = response
        .extensions()
        .get()
        .copied()
        .map_or(response.status().as_u16(), ErrorKind::http_status);
    host.metrics.count_call(endpoint, status, began.elapsed());
    response
}

/// A tenant that does not exist is looked for each time, so cards too take turns.
async fn card(host: &Host, caller: &Caller, request: &HttpRequest) -> Response {
    let is_miss = |card: &http::Response<String>| card.status() == StatusCode::NOT_FOUND;
    let card = host.strangers.in_turn(agent_card::handle(&host.engine, request), is_miss);
    if caller.refusal().is_none()
        && let Ok(card) = card.await
    {
        return card.into_response();
    }
    (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")]).into_response()
}
