//! A Lambda client whose failures say whether the function was invoked.
//!
//! The SDK's own HTTP client has no TCP keep-alive, so it runs on the one that all backends use.

use aws_sdk_lambda::Client;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::retry::RetryConfig;
use aws_smithy_types::timeout::TimeoutConfig;
use domain::{Cause, Failure};
use tokio::sync::OnceCell;

use crate::http::LazyAws;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) struct LazyClient {
    aws: LazyAws,
    client: OnceCell<Client>,
}

impl LazyClient {
    pub(crate) fn new(aws: LazyAws) -> Self {
        Self { aws, client: OnceCell::new() }
    }

    pub(super) async fn get(&self) -> Result<&Client, Failure> {
        let build = async || {
            let aws = self.aws.clone().await;
            let connector = SharedHttpConnector::new(Transport::new()?);
            // A retry could run the function twice, and the task's own timeout bounds the wait.
            let once = aws_sdk_lambda::config::Builder::from(&aws)
                .retry_config(RetryConfig::disabled())
                .timeout_config(TimeoutConfig::disabled())
                .http_client(http_client_fn(move |_, _| connector.clone()));
            Ok::<_, BoxError>(Client::from_conf(once.build()))
        };
        self.client.get_or_try_init(build).await.map_err(|error| {
            Failure::from("The gateway cannot call Lambda.")
                .because(Cause::saying(error.to_string()))
        })
    }
}

#[derive(Clone, Debug)]
struct Transport(reqwest::Client);

impl Transport {
    fn new() -> Result<Self, BoxError> {
        // Like the gateway's other AWS calls, these take no proxy and honour `AWS_CA_BUNDLE`.
        let mut client = crate::http::client().no_proxy();
        if let Some(bundle) = std::env::var_os("AWS_CA_BUNDLE") {
            let roots = reqwest::Certificate::from_pem_bundle(&std::fs::read(bundle)?)?;
            client = client.tls_certs_only(roots);
        }
        Ok(Self(client.build()?))
    }

    async fn send(self, request: HttpRequest) -> Result<HttpResponse, BoxError> {
        let request =
            request.try_into_http1x()?.map(|body| body.bytes().unwrap_or_default().to_vec());
        let response = self.0.execute(request.try_into()?).await?;
        let (status, headers) = (response.status(), response.headers().clone());
        let mut whole = http::Response::new(SdkBody::from(response.bytes().await?));
        (*whole.status_mut(), *whole.headers_mut()) = (status, headers);
        Ok(whole.try_into()?)
    }
}

impl HttpConnector for Transport {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let reply = self.clone().send(request);
        HttpConnectorFuture::new(async { reply.await.map_err(ConnectorError::io) })
    }
}
