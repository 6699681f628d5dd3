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
pub use crate::invoker::{LambdaInvoker, report_lines};
pub use crate::metrics::EmbeddedMetrics;
pub use crate::notifier::SnsNotifier;
pub use crate::secrets::{SecretVersion, SecretsManager};

/// The error of the SDK call `operation`. A request that is wrong or not allowed is past retrying.
pub fn call_failed<E>(operation: &str, error: SdkError<E, HttpResponse>) -> ServiceError
where
    E: std::error::Error + ProvideErrorMetadata + Send + Sync + 'static,
{
    match error.code() {
        // SNS has the third name, and Secrets Manager the fourth for a KMS key that it may not use.
        Some(
            "AccessDeniedException" | "AccessDenied" | "AuthorizationError" | "DecryptionFailure",
        ) => ServiceError::permanent(format!("IAM denies {operation}"), error),
        Some("ValidationException" | "SerializationException") => {
            ServiceError::permanent(operation, error)
        }
        _ if matches!(error, SdkError::ConstructionFailure(_)) => {
            ServiceError::permanent(operation, error)
        }
        _ => ServiceError::transient(operation, error),
    }
}

/// Settings for a stand-in for AWS at `endpoint`, which checks no signature. They use no proxy.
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
        .http_client(aws_smithy_http_client::Builder::new().build_http())
        .build()
}
