//! The A2A endpoint: authenticates a peer, stores its task, wakes the worker and follows the log.
//!
//! The [`bindings`] are shells that decode into one set of [`operations`].

mod auth;
mod bindings;
mod call;
mod operations;
mod response;

use std::sync::Arc;

use domain::Scope;
use domain::limits::REQUEST_BYTES;
use domain::token::Token;
use http::Method;
use protocol::{Error, ErrorKind};
use runtime::Request;
use store::Store;
use tracing::Instrument;
use tracing::field::Empty;

pub use response::Response;

use crate::bindings::{http_json, json_rpc};
use crate::call::Call;

pub struct Ingress {
    pub store: Store,
    tokens: auth::Tokens,
}

impl Ingress {
    pub fn new(store: Store) -> Arc<Self> {
        Arc::new(Self { store, tokens: auth::Tokens::default() })
    }

    pub async fn handle(self: Arc<Self>, request: Request) -> Response {
        let span = tracing::info_span!(
            "call",
            request = request.id,
            tenant = Empty,
            peer = Empty,
            task = Empty
        );
        let asks_for_tokens = call::asks_for_tokens(&request);
        let mut response = self.route(request).instrument(span.clone()).await;
        // The extension's name in the reply says that it is in use (spec §4.6.3).
        for name in call::EXTENSION_HEADERS.into_iter().filter(|_| asks_for_tokens) {
            response
                .headers_mut()
                .insert(name, http::HeaderValue::from_static(domain::delivery::TOKENS_EXTENSION));
        }
        span.in_scope(|| tracing::info!(status = response.status().as_u16(), "answered"));
        response
    }

    async fn route(self: Arc<Self>, request: Request) -> Response {
        let endpoint = Scope::split(&request.path).and_then(|(scope, path)| {
            let rest = path
                .strip_prefix("/a2a/v1")
                .filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
            Some((scope, rest.trim_matches('/').to_owned()))
        });
        let media_type = http_json::media_type(&request);
        match endpoint {
            None => http_json::refuse(
                &ErrorKind::NoSuchPath.because("The endpoint is /a2a/v1"),
                media_type,
            ),
            Some((_, rest)) if rest.is_empty() && request.method != Method::POST => {
                json_rpc::refuse(&ErrorKind::WrongHttpMethod.because("Use POST"))
            }
            Some((scope, rest)) => match (self.let_in(scope, request).await, rest.is_empty()) {
                (Ok(call), true) => json_rpc::serve(call).await,
                (Ok(call), false) => http_json::serve(call, &rest).await,
                (Err(error), true) => json_rpc::refuse(&error),
                (Err(error), false) => http_json::refuse(&error, media_type),
            },
        }
    }

    async fn let_in(self: Arc<Self>, scope: Scope, mut request: Request) -> Result<Call, Error> {
        let span = tracing::Span::current();
        span.record("tenant", scope.tenant.as_str());
        let bearer = request.header("authorization").and_then(|value| value.trim().split_once(' '));
        let token = bearer
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, token)| Token::new(token));
        let token = token.filter(|token| token.weakness().is_none()).ok_or_else(auth::refusal)?;
        let config = self.store.tenant(&scope.tenant, 0).await?;
        let config = config.filter(|config| config.enabled).ok_or_else(auth::refusal)?;
        let peer = self.tokens.authenticate(&self.store, &scope.tenant, token).await?;
        span.record("peer", peer.name.as_str());
        // The peer may have been read after an apply that the cached tenant is from before.
        let config = match config.revision < peer.settings.revision {
            true => {
                self.store.tenant(&scope.tenant, peer.settings.revision).await?.unwrap_or(config)
            }
            false => config,
        };

        if request.body.len() > REQUEST_BYTES {
            return Err(ErrorKind::TooLarge.because("The request body exceeds the 1 MiB limit"));
        }
        // Windows editors put one at the start of a file that is then sent as it is.
        const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
        if request.body.starts_with(BYTE_ORDER_MARK) {
            request.body = request.body.slice(BYTE_ORDER_MARK.len()..);
        }
        Ok(Call { received: self.store.now(), ingress: self, request, scope, config, peer, span })
    }
}
