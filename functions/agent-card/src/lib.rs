//! Serves the public Agent Cards. It reads the configuration and nothing else.

use domain::{Scope, card};
use engine::Engine;
use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, ALLOW, CACHE_CONTROL, CONTENT_TYPE, ETAG};
use http::{HeaderValue, Method, Response, StatusCode};
use runtime::HttpRequest;
use serde_json::json;

const FILES: [&str; 2] = ["/.well-known/agent-card.json", "/.well-known/agent.json"];

/// Answers a request to `[/t/{tenant}][/agents/{id}]/.well-known/agent-card.json`.
pub async fn handle(engine: &Engine, request: &HttpRequest) -> Response<String> {
    let missing = || refusal(StatusCode::NOT_FOUND, "No Agent Card here");
    let Some((scope, _)) = Scope::split(&request.path).filter(|(_, file)| FILES.contains(file))
    else {
        return missing();
    };
    if !matches!(request.method, Method::GET | Method::HEAD) {
        let mut response = refusal(StatusCode::METHOD_NOT_ALLOWED, "Use GET");
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    let config = match engine.enabled_config(&scope.tenant).await {
        Ok(config) => config,
        Err(error) => {
            tracing::error!(%error, request = request.id, tenant = %scope.tenant, "the store failed");
            return refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                "The gateway is unavailable; try again",
            );
        }
    };
    let Some(card) = config.and_then(|config| card::public(&config, &scope, &request.origin()))
    else {
        return missing();
    };

    let body = card.to_string();
    let etag = format!("\"{}\"", &domain::digest(&body)[..32]);
    let unchanged =
        request.header("if-none-match").is_some_and(|tags| tags == "*" || tags.contains(&etag));
    let status = if unchanged { StatusCode::NOT_MODIFIED } else { StatusCode::OK };
    let mut response = json_response(
        status,
        if unchanged || request.method == Method::HEAD { String::new() } else { body },
    );
    let headers = response.headers_mut();
    headers.extend(HeaderValue::try_from(etag).map(|etag| (ETAG, etag)));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("public, max-age=60"));
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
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
