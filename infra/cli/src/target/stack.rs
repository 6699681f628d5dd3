//! A gateway on Lambda. A local `dev` answers the same AWS calls.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use aws::{Dynamo, LambdaInvoker, SdkConfig, SecretsManager};
use aws_config::BehaviorVersion;
use aws_config::retry::RetryConfig;
use aws_sdk_lambda::error::ProvideErrorMetadata;
use aws_sdk_lambda::primitives::Blob;
use domain::config::is_loopback;
use engine::ports::{Job, OperatorName, Ports, SecretWriter, Secrets};
use engine::worker::JobResult;
use protocol::Json;
use runtime::SecretsFile;
use serde::{Deserialize, Serialize};

use super::operator_name::{IamCaller, LocalAccount};
use super::{Deployment, Opened, Platform};
use crate::args::TargetArgs;

pub(crate) const DEV_STACK: &str = "dev";

/// What a running `dev` leaves in its folder for other commands.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DevAccess {
    pub(crate) endpoint: String,
    pub(crate) key: String,
}

impl DevAccess {
    pub(crate) fn file(folder: &Path) -> PathBuf {
        folder.join("access.json")
    }

    pub(crate) fn secrets(folder: &Path) -> SecretsFile {
        SecretsFile(folder.join("secrets.json"))
    }

    pub(crate) fn aws(&self) -> SdkConfig {
        aws::emulator_config(&self.endpoint, &self.key)
    }
}

pub(crate) struct Stack {
    pub(crate) name: String,
    pub(crate) lambda: aws_sdk_lambda::Client,
}

pub(super) async fn open(args: &TargetArgs) -> Result<Opened> {
    let folder = args.data_dir();
    let no_dev = || {
        format!(
            "no `a2a-gateway dev` is running in {}; start one, or use --stack NAME or --database URL",
            folder.display()
        )
    };
    let (stack, aws) = match &args.stack {
        Some(stack) => (stack.as_str(), standard_aws_settings().await),
        None => {
            let access = std::fs::read(DevAccess::file(&folder)).map_err(|_| anyhow!(no_dev()))?;
            let access: DevAccess = serde_json::from_slice(&access).with_context(no_dev)?;
            (DEV_STACK, access.aws())
        }
    };
    let region = region(&aws)?;
    let lambda = aws_sdk_lambda::Client::new(&aws);
    let worker =
        lambda.get_function_configuration().function_name(format!("{stack}-worker")).send().await;
    let worker = worker.map_err(|error| match error.code() {
        _ if args.stack.is_none() => anyhow!(no_dev()),
        Some("ResourceNotFoundException") => {
            anyhow!("there is no stack {stack} in {region}; check --stack and AWS_REGION")
        }
        _ => anyhow!(aws::call_failed("GetFunctionConfiguration", error))
            .context("cannot reach the stack; check your AWS credentials"),
    })?;

    let deployment = Deployment {
        worker_timeout_seconds: worker.timeout.map(u64::try_from).transpose()?,
        environment: worker.environment.and_then(|it| it.variables).into_iter().flatten().collect(),
        on_aws: is_on_aws(&aws),
    };
    let (reader, writer) = match args.stack {
        Some(_) => {
            let kms_key = deployment.setting("KMS_KEY").map(str::to_owned);
            both_ports(SecretsManager::new(&aws, stack).with_kms_key(kms_key))
        }
        None => both_ports(DevAccess::secrets(&folder)),
    };
    let name: Arc<dyn OperatorName> = match args.stack {
        Some(_) => Arc::new(IamCaller::new(&aws)),
        None => Arc::new(LocalAccount),
    };
    let platform = Platform::Lambda(Stack { name: stack.to_owned(), lambda });
    Ok(Opened { platform, deployment, ports: ports(&aws, stack, reader), secrets: writer, name })
}

impl Stack {
    pub(super) async fn ask_worker(&self, job: &Job) -> Result<JobResult> {
        let invoke = self.lambda.invoke().function_name(format!("{}-worker", self.name));
        let output = invoke.payload(Blob::new(Json::of(job).as_str())).send().await;
        let output = output
            .map_err(|error| aws::call_failed("Invoke", error))
            .context("cannot invoke the worker")?;
        ensure!(output.function_error.is_none(), "the worker failed; check its log");
        Ok(serde_json::from_slice(output.payload.unwrap_or_default().as_ref())?)
    }
}

pub(crate) async fn standard_aws_settings() -> SdkConfig {
    // An apply of many peers runs into Secrets Manager's quota of 50 writes a second.
    let retries =
        RetryConfig::adaptive().with_max_attempts(8).with_max_backoff(Duration::from_secs(2));
    aws_config::defaults(BehaviorVersion::latest()).retry_config(retries).load().await
}

pub(crate) fn region(aws: &SdkConfig) -> Result<&str> {
    let region = aws.region().context("no AWS region is set; set AWS_REGION or AWS_PROFILE")?;
    Ok(region.as_ref())
}

pub(crate) fn is_on_aws(aws: &SdkConfig) -> bool {
    !aws.endpoint_url().and_then(|url| url.parse().ok()).is_some_and(|url| is_loopback(&url))
}

fn both_ports(
    secrets: impl Secrets + SecretWriter + 'static,
) -> (Arc<dyn Secrets>, Arc<dyn SecretWriter>) {
    let secrets = Arc::new(secrets);
    (secrets.clone(), secrets)
}

/// The ports of an engine that works on `stack`.
pub(crate) fn ports(aws: &SdkConfig, stack: &str, secrets: Arc<dyn Secrets>) -> Ports {
    let invoker = Arc::new(LambdaInvoker::new(aws, stack));
    Ports { secrets, invoker, ..Ports::with_table(Arc::new(Dynamo::new(aws, stack))) }
}
