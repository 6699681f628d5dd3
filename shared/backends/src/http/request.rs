//! A request, which gets its OAuth token or AWS signature at the moment that it is sent.

use std::sync::Arc;
use std::time::Duration;

use domain::outbound::OutboundAuth;
use reqwest::{RequestBuilder, Response, StatusCode};

use super::oauth::TokenSource;
use super::sigv4::Signer;
use super::{Clients, unanswered};
use crate::{Credentials, RunEvent};

pub(crate) struct Request {
    pub(super) builder: RequestBuilder,
    pub(super) authorizer: Option<Authorizer>,
    pub(super) is_agentcore: bool,
}

#[derive(Clone)]
pub(super) enum Authorizer {
    Aws(Arc<Signer>),
    OAuth(Arc<TokenSource>),
}

impl Authorizer {
    pub(super) fn new(clients: &Clients, credentials: &Credentials) -> Option<Self> {
        Some(match credentials.auth.clone()? {
            OutboundAuth::Aws { service, region } => {
                let (role, obtained) = (clients.role.clone(), credentials.obtained.clone());
                Self::Aws(Signer { role, service, region, obtained }.into())
            }
            OutboundAuth::OAuth(client) => {
                Self::OAuth(TokenSource::new(clients, *client, credentials).into())
            }
        })
    }
}

impl From<RequestBuilder> for Request {
    fn from(builder: RequestBuilder) -> Self {
        Self { builder, authorizer: None, is_agentcore: false }
    }
}

impl Request {
    pub(crate) fn header(self, name: &'static str, value: impl ToString) -> Self {
        Self { builder: self.builder.header(name, value.to_string()), ..self }
    }

    pub(crate) fn timeout(self, timeout: Duration) -> Self {
        Self { builder: self.builder.timeout(timeout), ..self }
    }

    /// [`Self::send`] would pass with a token from before the client's secret was withdrawn.
    pub(super) async fn renew_token(&self) -> Result<(), RunEvent> {
        match &self.authorizer {
            Some(Authorizer::OAuth(source)) => source.renew_now().await,
            _ => Ok(()),
        }
    }

    /// Every open stream has held this future, so the rarer ways are boxed.
    pub(super) async fn send(self) -> Result<Response, RunEvent> {
        match self.authorizer {
            None => plainly(self.builder).await,
            Some(Authorizer::Aws(signer)) => Box::pin(signed(self.builder, &signer)).await,
            Some(Authorizer::OAuth(source)) => Box::pin(with_token(self.builder, &source)).await,
        }
    }
}

async fn plainly(builder: RequestBuilder) -> Result<Response, RunEvent> {
    builder.send().await.map_err(|error| unanswered(&error))
}

async fn signed(builder: RequestBuilder, signer: &Signer) -> Result<Response, RunEvent> {
    let (client, request) = builder.build_split();
    let mut request = request.map_err(|error| unanswered(&error))?;
    signer.sign(&mut request).await?;
    plainly(RequestBuilder::from_parts(client, request)).await
}

/// A 401 shows that nothing was started, so the request goes once more with a new token.
async fn with_token(builder: RequestBuilder, source: &TokenSource) -> Result<Response, RunEvent> {
    let (again, token) = (builder.try_clone(), source.token(None).await?);
    let response = plainly(builder.bearer_auth(token.reveal())).await?;
    match again.filter(|_| response.status() == StatusCode::UNAUTHORIZED) {
        Some(again) => plainly(again.bearer_auth(source.token(Some(&token)).await?.reveal())).await,
        None => Ok(response),
    }
}
