//! Signs requests with the worker's AWS role.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_types::error::display::DisplayErrorContext;
use domain::Cause;
use domain::token::Token;
use engine::ports::ObtainedTokens;
use reqwest::Request;
use reqwest::header::{HeaderName, HeaderValue};
use tokio::sync::Mutex;

use super::LazyAws;
use crate::RunEvent;

/// Credentials are asked for again this often, and this long before they end.
const RENEWAL: Duration = Duration::from_mins(5);

type AnyError = Box<dyn std::error::Error + Send + Sync>;

/// The process's AWS credentials. The SDK caches them only inside its own clients.
pub(super) struct Role {
    aws: LazyAws,
    held: Mutex<Option<(Credentials, SystemTime)>>,
}

impl Role {
    pub(super) fn new(aws: LazyAws) -> Self {
        Self { aws, held: Mutex::default() }
    }

    async fn credentials(&self) -> Result<Credentials, String> {
        let (mut held, now) = (self.held.lock().await, SystemTime::now());
        if let Some((credentials, _)) = held.as_ref().filter(|(_, until)| now < *until) {
            return Ok(credentials.clone());
        }
        let provider = self.aws.clone().await.credentials_provider().ok_or("none are set")?;
        let found = provider.provide_credentials().await;
        let found = found.map_err(|error| DisplayErrorContext(error).to_string())?;
        let until = found.expiry().map_or(now + RENEWAL, |end| (end - RENEWAL).min(now + RENEWAL));
        Ok(held.insert((found, until)).0.clone())
    }
}

pub(super) struct Signer {
    pub(super) role: Arc<Role>,
    pub(super) service: String,
    pub(super) region: Option<String>,
    pub(super) obtained: ObtainedTokens,
}

impl Signer {
    pub(super) async fn sign(&self, request: &mut Request) -> Result<(), RunEvent> {
        // Nothing has been sent, and a provider that is down may come back.
        let credentials = self.role.credentials().await.map_err(|problem| {
            RunEvent::Busy(None, Cause::saying(format!("no AWS credentials: {problem}")))
        })?;
        // AWS quotes it when it refuses a signature.
        credentials.session_token().inspect(|token| self.obtained.add(&Token::new(token)));
        self.add_signature(request, credentials).await.map_err(|error| {
            RunEvent::failed("The gateway cannot sign for AWS.")
                .because(Cause::saying(error.to_string()))
        })
    }

    async fn add_signature(
        &self,
        request: &mut Request,
        credentials: Credentials,
    ) -> Result<(), AnyError> {
        let own_region = self.role.aws.clone().await.region().map(ToString::to_string);
        let region = self.region.clone().or(own_region);
        let region = region.ok_or("the URL names no region; set auth.region or AWS_REGION")?;
        let identity = credentials.into();
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(&region)
            .name(&self.service)
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()?;
        // A proxy on the way may continue the trace.
        let headers = request.headers().iter().filter(|(name, _)| *name != "traceparent");
        let headers =
            headers.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let body =
            SignableBody::Bytes(request.body().and_then(|it| it.as_bytes()).unwrap_or_default());
        let signable =
            SignableRequest::new(request.method().as_str(), request.url().as_str(), headers, body)?;
        let (instructions, _) = sign(signable, &parameters.into())?.into_parts();
        for (name, value) in instructions.headers() {
            request
                .headers_mut()
                .insert(HeaderName::try_from(name)?, HeaderValue::from_str(value)?);
        }
        Ok(())
    }
}
