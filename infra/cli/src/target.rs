//! The gateway that a command works on. A local `dev` answers the same AWS calls as a stack.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use aws::{Dynamo, LambdaInvoker, SdkConfig, SecretsManager};
use aws_config::BehaviorVersion;
use aws_config::retry::RetryConfig;
use aws_sdk_lambda::error::ProvideErrorMetadata;
use aws_sdk_lambda::primitives::Blob;
use backends::AllBackends;
use domain::config::{TenantConfig, is_loopback};
use domain::{AgentId, Scope, Tenant};
use engine::Engine;
use engine::control::{DesiredTenant, Operator};
use engine::ports::table::FORMAT;
use engine::ports::{Job, Ports, SecretWriter, Secrets};
use engine::worker::JobResult;
use protocol::Json;
use runtime::SecretsFile;
use serde::{Deserialize, Serialize};

use crate::args::TargetArgs;
use crate::config;
use crate::terminal::TerminalProgress;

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

/// What the worker function's configuration says about the deployment.
#[derive(Default)]
pub(crate) struct Deployment {
    pub(crate) environment: BTreeMap<String, String>,
    pub(crate) worker_timeout_seconds: u64,
    /// Really on AWS, where nothing listens on loopback.
    pub(crate) on_aws: bool,
}

pub(crate) struct Target {
    pub(crate) operator: Operator,
    pub(crate) lambda: aws_sdk_lambda::Client,
    pub(crate) stack: String,
    pub(crate) deployment: Deployment,
    /// It is given with --tenant.
    has_chosen_tenant: bool,
}

impl Target {
    pub(crate) async fn open(args: &TargetArgs) -> Result<Self> {
        let folder = args.data_dir();
        let no_dev = || {
            format!(
                "no `a2a-gateway dev` is running in {}; start one, or use --stack NAME",
                folder.display()
            )
        };
        let (stack, aws) = match &args.stack {
            Some(stack) => (stack.as_str(), standard_aws_settings().await),
            None => {
                let access =
                    std::fs::read(DevAccess::file(&folder)).map_err(|_| anyhow!(no_dev()))?;
                let access: DevAccess = serde_json::from_slice(&access).with_context(no_dev)?;
                (DEV_STACK, access.aws())
            }
        };
        let region = region(&aws)?;
        let lambda = aws_sdk_lambda::Client::new(&aws);
        let worker = lambda
            .get_function_configuration()
            .function_name(format!("{stack}-worker"))
            .send()
            .await;
        let worker = worker.map_err(|error| match error.code() {
            _ if args.stack.is_none() => anyhow!(no_dev()),
            Some("ResourceNotFoundException") => {
                anyhow!("there is no stack {stack} in {region}; check --stack and AWS_REGION")
            }
            _ => anyhow!(aws::call_failed("GetFunctionConfiguration", error))
                .context("cannot reach the stack; check your AWS credentials"),
        })?;

        let deployment = Deployment {
            worker_timeout_seconds: worker.timeout.unwrap_or_default().try_into()?,
            environment: worker
                .environment
                .and_then(|it| it.variables)
                .into_iter()
                .flatten()
                .collect(),
            on_aws: is_on_aws(&aws),
        };
        let (reader, writer) = match args.stack {
            Some(_) => {
                let kms_key = deployment.setting("KMS_KEY").map(str::to_owned);
                both_ports(SecretsManager::new(&aws, stack).with_kms_key(kms_key))
            }
            None => both_ports(DevAccess::secrets(&folder)),
        };
        let operator = Operator {
            engine: Engine::new(ports(&aws, stack, reader)),
            secrets: writer,
            tenant: args.tenant.clone().unwrap_or_default(),
            progress: Arc::new(TerminalProgress),
        };
        let has_chosen_tenant = args.tenant.is_some();
        Ok(Self { operator, lambda, stack: stack.to_owned(), deployment, has_chosen_tenant })
    }

    /// Reads a config file, and works on the tenant that it names unless --tenant names one.
    pub(crate) fn load_config(&mut self, file: &Path) -> Result<DesiredTenant> {
        let desired = config::load(file, &self.deployment)?;
        if let Some(name) = desired.name.clone().filter(|_| !self.has_chosen_tenant) {
            self.operator.tenant = name;
        }
        Ok(desired)
    }

    /// Works on a tenant that exists, if there is one that --tenant allows.
    pub(crate) async fn choose_existing_tenant(&mut self) -> Result<bool> {
        let tenants = self.operator.engine.store.configs.all().await?;
        if !self.has_chosen_tenant
            && !tenants.contains_key(&self.operator.tenant)
            && let Some(other) = tenants.keys().next()
        {
            self.operator.tenant = other.clone();
        }
        Ok(tenants.contains_key(&self.operator.tenant))
    }

    /// Has the worker do a job, and waits for it.
    pub(crate) async fn ask_worker(&self, job: &Job) -> Result<JobResult> {
        let invoke = self.lambda.invoke().function_name(format!("{}-worker", self.stack));
        let output = invoke.payload(Blob::new(Json::of(job).as_str())).send().await;
        let output = output
            .map_err(|error| aws::call_failed("Invoke", error))
            .context("cannot invoke the worker")?;
        ensure!(output.function_error.is_none(), "the worker failed; check its log");
        Ok(serde_json::from_slice(output.payload.unwrap_or_default().as_ref())?)
    }

    /// Older functions could not read what this command writes, and would serve nobody.
    pub(crate) async fn ensure_format_is_read(&self) -> Result<()> {
        let format = match self.deployment.setting("FORMAT") {
            Some(declared) => declared.parse().context("A2A_GATEWAY_FORMAT")?,
            // The template of format 1 declares none, but `cargo lambda deploy` may have updated its
            // code. Workers of every format answer a probe, here of an agent that does not exist.
            None => {
                let none = "format-check".to_owned();
                let (tenant, agent) = (Tenant::trusted(none.clone()), AgentId::trusted(none));
                self.ask_worker(&Job::Probe { tenant, agent }).await?.format.unwrap_or(1)
            }
        };
        ensure!(
            format >= FORMAT,
            "the gateway reads only format {format}, and this command writes format {FORMAT}; deploy this version first"
        );
        Ok(())
    }

    /// The tenant's base URL, with the trailing slash that the JavaScript client needs.
    pub(crate) fn base_url(&self, config: &TenantConfig) -> String {
        let scope = Scope { tenant: self.operator.tenant.clone(), agent: None };
        scope.base_url(config, self.deployment.setting("URL").unwrap_or_default()) + "/"
    }

    /// Where this very gateway listens, whatever its card advertises. Tokens are sent only here.
    pub(crate) fn own_url(&self) -> String {
        self.base_url(&TenantConfig::default())
    }

    /// For requests to this gateway. A proxy cannot reach one on this machine.
    pub(crate) fn http(&self) -> reqwest::Result<reqwest::Client> {
        let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        if self.deployment.on_aws { client } else { client.no_proxy() }.build()
    }
}

impl Deployment {
    /// One of the template's `A2A_GATEWAY_…` variables.
    pub(crate) fn setting(&self, name: &str) -> Option<&str> {
        self.environment
            .get(&format!("A2A_GATEWAY_{name}"))
            .map(String::as_str)
            .filter(|value| !value.is_empty())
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

/// The backends as this machine reaches them, with its standard AWS settings for `lambda`.
pub(crate) fn local_backends() -> Result<AllBackends> {
    let aws = aws_config::load_defaults(BehaviorVersion::latest());
    Ok(AllBackends::new(aws)?.with_direct_loopback()?)
}
