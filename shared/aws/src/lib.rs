//! DynamoDB, Secrets Manager, Lambda, SNS and CloudWatch behind the engine's ports.

mod dynamo;
mod invoker;
mod metrics;
mod notifier;
mod secrets;

use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::SdkError;
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use engine::ServiceError;

pub use aws_types::SdkConfig;

pub use crate::dynamo::Dynamo;
pub use crate::invoker::LambdaInvoker;
pub use crate::metrics::EmbeddedMetrics;
pub use crate::notifier::SnsNotifier;
pub use crate::secrets::{SecretVersion, SecretsManager};

/// The error of the SDK call `operation`. Only a request that is itself wrong is past retrying:
/// even a denial may pass, since IAM changes take seconds to spread.
pub fn call_failed<E>(operation: &str, error: SdkError<E, HttpResponse>) -> ServiceError
where
    E: std::error::Error + ProvideErrorMetadata + Send + Sync + 'static,
{
    let is_malformed = matches!(error, SdkError::ConstructionFailure(_))
        || matches!(error.code(), Some("ValidationException" | "SerializationException"));
    match is_malformed {
        true => ServiceError::permanent(operation, error),
        false => ServiceError::transient(operation, error),
    }
}

/// Settings for a stand-in for AWS at `endpoint`, which checks no signature.
pub fn emulator_config(endpoint: &str, access_key: &str) -> SdkConfig {
    use aws_sdk_dynamodb::config::{
        BehaviorVersion, Credentials, Region, SharedCredentialsProvider,
    };
    let credentials = Credentials::new(access_key, "unused", None, None, "emulator");
    SdkConfig::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new("us-east-1"))
        .credentials_provider(SharedCredentialsProvider::new(credentials))
        .endpoint_url(endpoint)
        .build()
}
