//! The A2A endpoint over HTTP: finds the binding, reads the headers and has the engine check the
//! token. The [`bindings`] then decode operations for the engine and encode their outcomes.
//! Beside the endpoint is the page for approvers.

mod approvals;
mod bindings;
mod response;

use std::sync::Arc;

use domain::auth::Presented;
use domain::delivery::TOKENS_EXTENSION;
use domain::limits::{HOPS_HEADER, REQUEST_BYTES};
use domain::token::Token;
use domain::trace::SpanContext;
use domain::{Scope, Tenant, Time};
use engine::operations::{PeerRequest, RequestOptions};
use engine::{AuthenticatedPeer, Engine};
use http::{HeaderMap, HeaderValue, Method};
use protocol::{Error, ErrorKind};
use runtime::HttpRequest;
use tracing::Instrument;
use tracing::field::Empty;

pub use crate::response::Response;

use crate::bindings::{http_json, json_rpc};

/// In 1.0 and in 0.3.
const EXTENSION_HEADERS: [&str; 2] = ["a2a-extensions", "x-a2a-extensions"];
/// Windows editors put one at the start of a file that is then sent as it is.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Checks tokens. The engine does, and a host that has no API Gateway in front puts its guards here.
pub trait Authenticator: Sync {
    fn authenticate(
        &self,
        tenant: &Tenant,
        token: Option<Presented>,
    ) -> impl Future<Output = Result<AuthenticatedPeer, Error>> + Send;
}

impl Authenticator for Engine {
    fn authenticate(
        &self,
        tenant: &Tenant,
        token: Option<Presented>,
    ) -> impl Future<Output = Result<AuthenticatedPeer, Error>> + Send {
        self.authenticate(tenant, token)
    }
}

/// Whether the path is that of an approver's link, which comes with no token.
pub fn is_link(path: &str) -> bool {
    approvals::link_in(path).is_some()
}

/// Answers a request to `[/t/{tenant}][/agents/{id}]/a2a/v1`, or to an approver's link.
pub async fn handle(
    engine: &Arc<Engine>,
    tokens: &impl Authenticator,
    http: HttpRequest,
) -> Response {
    let (span, wants_chunks) = (span(&http), wants_chunks(&http));
    let mut response = route(engine, tokens, http).instrument(span.clone()).await;
    // The extension's name in the reply says that it is in use (spec §4.6.3).
    for name in EXTENSION_HEADERS.into_iter().filter(|_| wants_chunks) {
        response.headers_mut().insert(name, HeaderValue::from_static(TOKENS_EXTENSION));
    }
    span.in_scope(|| tracing::info!(status = response.status().as_u16(), "answered"));
    response
}

/// For the logs of one call. The engine fills in who it is from.
pub fn span(http: &HttpRequest) -> tracing::Span {
    tracing::info_span!("call", request = http.id, tenant = Empty, peer = Empty, task = Empty)
}

/// The endpoint itself is JSON-RPC, and the paths below it are HTTP+JSON.
async fn route(
    engine: &Arc<Engine>,
    tokens: &impl Authenticator,
    mut http: HttpRequest,
) -> Response {
    let endpoint = Scope::split(&http.path).and_then(|(scope, path)| {
        let rest =
            path.strip_prefix("/a2a/v1").filter(|it| it.is_empty() || it.starts_with('/'))?;
        Some((scope, rest.trim_matches('/').to_owned()))
    });
    let Some((scope, rest)) = endpoint else {
        let missing =
            || http_json::refuse(&ErrorKind::NoSuchPath.because("The endpoint is /a2a/v1"), &http);
        return Box::pin(approvals::handle(engine, &http)).await.unwrap_or_else(missing);
    };
    let is_json_rpc = rest.is_empty();
    if is_json_rpc && http.method != Method::POST {
        return json_rpc::refuse(&ErrorKind::WrongHttpMethod.because("Use POST"));
    }
    let request = authenticate(engine, tokens, scope, &http).await;
    if http.body.starts_with(BYTE_ORDER_MARK) {
        http.body = http.body.slice(BYTE_ORDER_MARK.len()..);
    }
    match request {
        Ok(request) if is_json_rpc => json_rpc::serve(request, http).await,
        Ok(request) => http_json::serve(request, &http, &rest).await,
        Err(error) if is_json_rpc => json_rpc::refuse(&error),
        Err(error) => http_json::refuse(&error, &http),
    }
}

/// The request as the engine takes it, by its headers. gRPC's metadata has the same names.
pub async fn authenticate(
    engine: &Arc<Engine>,
    tokens: &impl Authenticator,
    scope: Scope,
    http: &HttpRequest,
) -> Result<Arc<PeerRequest>, Error> {
    let arrived = engine.now();
    let peer = tokens.authenticate(&scope.tenant, token_in(&http.headers)).await?;
    if http.body.len() > REQUEST_BYTES {
        return Err(ErrorKind::TooLarge.because("The request body exceeds the 1 MiB limit"));
    }
    Ok(PeerRequest::new(engine.clone(), peer, scope.agent, options(http, arrived)))
}

/// A bearer token goes before an API key.
pub fn token_in(headers: &HeaderMap) -> Option<Presented> {
    let header = |name| headers.get(name)?.to_str().ok();
    let authorization = header("authorization").and_then(|value| value.trim().split_once(' '));
    match authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
        Some((_, token)) => Some(Presented::Bearer(Token::new(token))),
        None => header("x-api-key").map(Token::new).map(Presented::ApiKey),
    }
}

fn options(http: &HttpRequest, arrived: Time) -> RequestOptions {
    let last_event = http.header("last-event-id").filter(|id| !id.is_empty()).map(str::parse);
    let malformed = |_| Error::invalid("Last-Event-ID", "expected the id of an event");
    RequestOptions {
        names_version: bindings::version(http).is_ok_and(|named| named.is_some()),
        wants_chunks: wants_chunks(http),
        resumes_after: last_event.transpose().map_err(malformed),
        hops: http.header(HOPS_HEADER).map_or(0, |hops| hops.parse().unwrap_or(u8::MAX)),
        traceparent: http.header("traceparent").and_then(SpanContext::parse),
        arrived,
        deadline: http.deadline,
    }
}

/// Whether the request activates [`TOKENS_EXTENSION`].
pub fn wants_chunks(http: &HttpRequest) -> bool {
    let values = EXTENSION_HEADERS.iter().flat_map(|name| http.headers.get_all(*name));
    let lists = values.filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).any(|uri| uri.trim() == TOKENS_EXTENSION)
}
