//! Serves the public Agent Cards, and the keys that they are signed with. It reads no secret.

use domain::Scope;
use engine::Engine;
use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_ORIGIN, ALLOW, CACHE_CONTROL, CONTENT_TYPE,
    ETAG,
};
use http::{HeaderValue, Method, Response, StatusCode};
use runtime::HttpRequest;
use serde_json::json;

const KEYS: &str = "/.well-known/jwks.json";
const FILES: [&str; 3] = ["/.well-known/agent-card.json", "/.well-known/agent.json", KEYS];

/// Answers a request to `[/t/{tenant}][/agents/{id}]/.well-known/{file}`.
pub async fn handle(engine: &Engine, request: &HttpRequest) -> Response<String> {
    let mut response = answer(engine, request).await;
    // Copilot Studio reads a card from the browser.
    response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    response
}

async fn answer(engine: &Engine, request: &HttpRequest) -> Response<String> {
    let missing = || refusal(StatusCode::NOT_FOUND, "No Agent Card here");
    let Some((scope, file)) = Scope::split(&request.path).filter(|(_, it)| FILES.contains(it))
    else {
        return missing();
    };
    if request.method == Method::OPTIONS {
        let mut response = json_response(StatusCode::NO_CONTENT, String::new());
        let allowed = HeaderValue::from_static("*, Authorization");
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_HEADERS, allowed);
        return response;
    }
    if !matches!(request.method, Method::GET | Method::HEAD) {
        let mut response = refusal(StatusCode::METHOD_NOT_ALLOWED, "Use GET");
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD, OPTIONS"));
        return response;
    }
    let document = match file {
        KEYS => engine.card_keys(&scope).await,
        _ => engine.public_card(&scope, &request.origin()).await,
    };
    match document {
        Ok(Some(text)) => cacheable(&text, request),
        Ok(None) => missing(),
        Err(error) => {
            tracing::error!(%error, request = request.id, tenant = %scope.tenant, "the store failed");
            refusal(StatusCode::SERVICE_UNAVAILABLE, "The gateway is unavailable; try again")
        }
    }
}

fn cacheable(text: &str, request: &HttpRequest) -> Response<String> {
    let etag = format!("\"{}\"", &domain::digest(text)[..32]);
    let unchanged =
        request.header("if-none-match").is_some_and(|tags| tags == "*" || tags.contains(&etag));
    let status = if unchanged { StatusCode::NOT_MODIFIED } else { StatusCode::OK };
    let body = if unchanged || request.method == Method::HEAD { "" } else { text };
    let mut response = json_response(status, body.to_owned());
    let headers = response.headers_mut();
    headers.extend(HeaderValue::try_from(etag).map(|etag| (ETAG, etag)));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("public, max-age=60"));
    response
}

fn refusal(status: StatusCode, message: &str) -> Response<String> {
    json_response(
        status,
        json!({ "error": { "code": status.as_u16(), "message": message } }).to_string(),
    )
}

fn json_response(status: StatusCode, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
