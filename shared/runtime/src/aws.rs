use std::env;
use std::sync::Arc;
use std::time::Duration;

use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::identity::IdentityCache;
use aws_config::retry::RetryConfig;
use aws_config::stalled_stream_protection::StalledStreamProtectionConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_types::sdk_config::SharedCredentialsProvider;
use store::secrets::{SecretsFile, SecretsManager};
use store::{Dynamo, LambdaInvoker, Secrets, Store, System};

use crate::{Error, telemetry};

/// The roots of every AWS endpoint's certificate. Reading the system's would add 5 ms to each
/// cold start. `AWS_CA_BUNDLE` replaces them.
const AMAZON_ROOTS: &[u8] = include_bytes!("amazon_roots.pem");

/// What the template tells a function.
pub struct Environment {
    /// Also the table's name, and the prefix of the secrets and functions.
    pub stack: String,
    pub aws: SdkConfig,
}

impl Environment {
    /// Reads the environment and starts logging.
    pub fn load() -> Result<Self, Error> {
        let stack = env::var("A2A_GATEWAY_STACK").map_err(|_| "A2A_GATEWAY_STACK is not set")?;
        telemetry::start_for_lambda(&stack);

        let roots =
            env::var_os("AWS_CA_BUNDLE").map_or(Ok(AMAZON_ROOTS.to_vec()), std::fs::read)?;
        let trust = TrustStore::empty().with_native_roots(false).with_pem_certificate(roots);
        let http = aws_smithy_http_client::Builder::new()
            .tls_provider(Provider::Rustls(CryptoMode::AwsLc))
            .tls_context(TlsContext::builder().with_trust_store(trust).build()?)
            .build_https();
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(1))
            .operation_attempt_timeout(Duration::from_secs(3))
            .operation_timeout(Duration::from_secs(6));
        // Lambda puts everything in the environment, so the SDK's search of files is left out.
        let mut aws = SdkConfig::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(env::var("AWS_REGION").ok().map(Region::new))
            .credentials_provider(SharedCredentialsProvider::new(
                EnvironmentVariableCredentialsProvider::new(),
            ))
            .identity_cache(IdentityCache::no_cache())
            .http_client(http)
            .retry_config(RetryConfig::standard().with_initial_backoff(Duration::from_millis(25)))
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .timeout_config(timeouts.build());
        aws.set_endpoint_url(env::var("AWS_ENDPOINT_URL").ok());
        Ok(Self { stack, aws: aws.build() })
    }

    pub fn secrets_manager(&self) -> Arc<SecretsManager> {
        Arc::new(SecretsManager::new(&self.aws, &self.stack, None))
    }

    /// `A2A_GATEWAY_SECRETS_FILE` stands in for Secrets Manager under `make watch`.
    pub fn secrets(&self) -> Arc<dyn Secrets> {
        match env::var_os("A2A_GATEWAY_SECRETS_FILE") {
            Some(path) => Arc::new(SecretsFile(path.into())),
            None => self.secrets_manager(),
        }
    }

    pub fn store(&self) -> Store {
        let table = Arc::new(Dynamo::new(&self.aws, &self.stack));
        let invoker = Arc::new(LambdaInvoker::new(&self.aws, &self.stack));
        Store::new(table, self.secrets(), invoker, Arc::new(System))
    }
}

/// Opens the connection to DynamoDB, and caches the usual tenant on the way. Lambda gives the init
/// phase a whole CPU whatever the memory size, so TLS is cheapest there.
pub async fn warm_up(store: &Store) {
    if let Err(error) = store.tenant(&domain::Tenant::default(), 0).await {
        tracing::warn!(%error, "could not read the configuration");
    }
}
