//! The operator's web page. It acts with the operator's credentials, so it lets in only a
//! browser on this machine that has this launch's secret.

mod api;
mod outage;
mod page;
mod send;

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::extract::{Path, Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, ORIGIN,
    REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderName, StatusCode};
use subtle::ConstantTimeEq;

use crate::dev;
use crate::target::Target;
use crate::terminal::{self, OutputFormat};

const HARDENING: [(HeaderName, &str); 4] = [
    (
        CONTENT_SECURITY_POLICY,
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (REFERRER_POLICY, "same-origin"),
    (CACHE_CONTROL, "no-store"),
];

struct Access {
    hosts: [String; 2],
    secret: String,
}

pub(crate) async fn run(target: Target, port: u16, out: OutputFormat) -> Result<()> {
    let listener = dev::listen("--port", port)?;
    let port = listener.local_addr()?.port();
    let secret =
        format!("{:032x}{:032x}", target.operator.engine.random(), target.operator.engine.random());
    // A fragment is never sent to a server, so it stays out of logs.
    let url = format!("http://127.0.0.1:{port}/#{secret}");
    out.show(&serde_json::json!({ "url": url }), |_| url.clone());
    terminal::note("Open that address. It works until you stop this command.");

    let access = Arc::new(Access {
        hosts: [format!("127.0.0.1:{port}"), format!("localhost:{port}")],
        secret,
    });
    let router = Router::new()
        .route("/", get(async || file("index.html")))
        .route("/{name}", get(async |Path(name): Path<String>| file(&name)))
        .nest("/api", api::router(target))
        .layer(middleware::from_fn_with_state(access, guard));
    Ok(dev::serve(listener, router).await?)
}

fn file(name: &str) -> Response {
    let Some((_, text)) = page::FILES.iter().find(|it| it.0 == name) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let media_type = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    ([(CONTENT_TYPE, media_type)], *text).into_response()
}

async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let (headers, is_api) = (request.headers(), request.uri().path().starts_with("/api/"));
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    // A foreign Host is DNS rebinding; a foreign Origin is another site's script.
    let host = header(HOST).filter(|host| access.hosts.iter().any(|own| own == host));
    let is_local = host.is_some()
        && header(ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == host);
    let secret =
        header(AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default();
    let has_secret = bool::from(secret.as_bytes().ct_eq(access.secret.as_bytes()));
    let response = if !is_local {
        api::refusal(StatusCode::FORBIDDEN, "The console answers only its own page, on 127.0.0.1.")
    } else if is_api && !has_secret {
        api::refusal(
            StatusCode::UNAUTHORIZED,
            "Open the address that `a2a-gateway console` printed.",
        )
    } else {
        next.run(request).await
    };
    (HARDENING, response).into_response()
}
