//! An HTTP request, whichever host received it.

use bytes::Bytes;
use domain::Time;
use http::{HeaderMap, Method};
use lambda_http::RequestExt;
use lambda_http::request::RequestContext;

/// An HTTP request, from API Gateway or from a server of our own.
pub struct HttpRequest {
    pub method: Method,
    /// As sent, without the stage.
    pub path: String,
    /// Decoded.
    pub query: Vec<(String, String)>,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub base: Base,
    /// For the logs.
    pub id: String,
    /// When the host cuts it off.
    pub deadline: Time,
}

/// What stood in the URL before a request's path.
pub enum Base {
    /// API Gateway's host, and then this: the stage, or a custom domain's base path.
    Prefix(String),
    /// All of it, without a trailing slash.
    Url(String),
}

impl HttpRequest {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The URL at which the caller reached the gateway. API Gateway speaks only HTTPS, and its
    /// local stand-ins only HTTP on loopback.
    pub fn origin(&self) -> String {
        let prefix = match &self.base {
            Base::Url(url) => return url.clone(),
            Base::Prefix(prefix) => prefix,
        };
        let host = self.header("host").and_then(|host| host.parse::<http::uri::Authority>().ok());
        let host = host.as_ref().map_or("localhost", |host| host.as_str());
        let is_local =
            format!("http://{host}").parse().is_ok_and(|url| domain::config::is_loopback(&url));
        let is_secure = self
            .header("x-forwarded-proto")
            .map_or(!is_local, |proto| proto != "http" || !is_local);
        format!("{}://{host}{prefix}", if is_secure { "https" } else { "http" })
    }
}

impl From<lambda_http::Request> for HttpRequest {
    fn from(request: lambda_http::Request) -> Self {
        let sent = request.raw_http_path();
        let (path, prefix) = match request.request_context_ref() {
            Some(RequestContext::ApiGatewayV1(context)) => {
                // On a custom domain the path starts with the base path, which the resource lacks.
                let is_mapped = context.path.as_deref() == Some(sent);
                let base = context
                    .resource_path
                    .as_deref()
                    .filter(|_| is_mapped)
                    .map_or(0, |it| base_path_len(sent, it));
                let path = &sent[base..];
                let full = context.path.as_deref().unwrap_or_default();
                (
                    path,
                    full.strip_suffix(path)
                        .map_or_else(|| stage_of(full, context.stage.as_deref()), str::to_owned),
                )
            }
            _ => (sent, String::new()),
        };
        let path = path.to_owned();
        let pairs = request.query_string_parameters();
        let query = pairs.iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        let context = request.lambda_context();
        let (parts, body) = request.into_parts();
        let body = match body {
            lambda_http::Body::Text(text) => text.into(),
            lambda_http::Body::Binary(bytes) => bytes.into(),
            _ => Bytes::new(),
        };
        let (deadline, id) = (crate::deadline(&context), context.request_id);
        Self {
            method: parts.method,
            path,
            query,
            headers: parts.headers,
            body,
            base: Base::Prefix(prefix),
            id,
            deadline,
        }
    }
}

/// How much of `path` comes before the part that matched `resource`.
fn base_path_len(path: &str, resource: &str) -> usize {
    let first = resource.split('/').nth(1).filter(|first| !first.starts_with('{'));
    first.and_then(|first| path.find(&format!("/{first}/"))).unwrap_or(0)
}

fn stage_of(full_path: &str, stage: Option<&str>) -> String {
    let prefix = stage.map(|stage| format!("/{stage}"));
    prefix.filter(|prefix| full_path.starts_with(prefix)).unwrap_or_default()
}
