//! The gateway that a command works on. A local `dev` answers the same AWS calls as a stack.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use aws_config::retry::RetryConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_lambda::config::{Credentials, SharedCredentialsProvider};
use aws_sdk_lambda::error::ProvideErrorMetadata;
use domain::config::{Peer, TenantConfig, is_loopback};
use domain::token::{PeerSecret, Token};
use domain::{PeerName, Scope, Tenant};
use serde::{Deserialize, Serialize};
use store::secrets::{SecretsFile, SecretsManager, peer_secret};
use store::{Dynamo, LambdaInvoker, Secrets, Store, System};

use crate::args::Place;
use crate::terminal;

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
        let credentials = Credentials::new(&self.key, "unused", None, None, "dev");
        SdkConfig::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new("us-east-1"))
            .credentials_provider(SharedCredentialsProvider::new(credentials))
            .endpoint_url(&self.endpoint)
            .build()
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
    pub(crate) store: Store,
    pub(crate) tenant: Tenant,
    pub(crate) lambda: aws_sdk_lambda::Client,
    pub(crate) stack: String,
    pub(crate) deployment: Deployment,
}

impl Target {
    pub(crate) async fn open(place: &Place) -> Result<Self> {
        let folder = place.data_dir();
        let no_dev = || {
            format!(
                "no `a2a-gateway dev` is running in {}; start one, or use --stack NAME",
                folder.display()
            )
        };
        // An apply of many peers runs into Secrets Manager's quota of 50 writes a second.
        let retries =
            RetryConfig::adaptive().with_max_attempts(8).with_max_backoff(Duration::from_secs(2));
        let (stack, aws) = match &place.stack {
            Some(stack) => (
                stack.as_str(),
                aws_config::defaults(BehaviorVersion::latest()).retry_config(retries).load().await,
            ),
            None => {
                let access =
                    std::fs::read(DevAccess::file(&folder)).map_err(|_| anyhow!(no_dev()))?;
                (
                    DEV_STACK,
                    serde_json::from_slice::<DevAccess>(&access).with_context(no_dev)?.aws(),
                )
            }
        };
        let region = aws.region().context("no AWS region is set; set AWS_REGION or AWS_PROFILE")?;
        let lambda = aws_sdk_lambda::Client::new(&aws);
        let worker = lambda
            .get_function_configuration()
            .function_name(format!("{stack}-worker"))
            .send()
            .await;
        let worker = worker.map_err(|error| match error.code() {
            _ if place.stack.is_none() => anyhow!(no_dev()),
            Some("ResourceNotFoundException") => {
                anyhow!("there is no stack {stack} in {region}; check --stack and AWS_REGION")
            }
            _ => anyhow!(store::Error::of_call("GetFunctionConfiguration", &error))
                .context("cannot reach the stack; check your AWS credentials"),
        })?;

        let endpoint = aws.endpoint_url().and_then(|url| url.parse().ok());
        let deployment = Deployment {
            worker_timeout_seconds: worker.timeout.unwrap_or_default().try_into()?,
            environment: worker
                .environment
                .and_then(|it| it.variables)
                .into_iter()
                .flatten()
                .collect(),
            on_aws: !endpoint.is_some_and(|url| is_loopback(&url)),
        };
        let secrets: Arc<dyn Secrets> = match place.stack {
            Some(_) => Arc::new(SecretsManager::new(
                &aws,
                stack,
                deployment.setting("KMS_KEY").map(str::to_owned),
            )),
            None => Arc::new(DevAccess::secrets(&folder)),
        };
        let (table, invoker) =
            (Arc::new(Dynamo::new(&aws, stack)), Arc::new(LambdaInvoker::new(&aws, stack)));
        let store = Store::new(table, secrets, invoker, Arc::new(System));
        Ok(Self {
            store,
            tenant: place.tenant.clone(),
            lambda,
            stack: stack.to_owned(),
            deployment,
        })
    }

    pub(crate) async fn config(&self) -> Result<Arc<TenantConfig>> {
        let config = self.store.tenant(&self.tenant, u64::MAX).await?;
        config.with_context(|| {
            format!(
                "tenant {} does not exist; see `tenant list`, or add it with `apply FILE`",
                self.tenant
            )
        })
    }

    /// The tenant's base URL, with the trailing slash that the JavaScript client needs.
    pub(crate) fn base_url(&self, config: &TenantConfig) -> String {
        let scope = Scope { tenant: self.tenant.clone(), agent: None };
        scope.base_url(config, self.deployment.setting("URL").unwrap_or_default()) + "/"
    }

    /// Where this very gateway listens, whatever its card advertises. Tokens are sent only here.
    pub(crate) fn own_url(&self) -> String {
        self.base_url(&TenantConfig::default())
    }

    pub(crate) async fn peer(&self, name: &PeerName) -> Result<Peer> {
        let peer = self.store.peer(&self.tenant, name).await?;
        peer.with_context(|| {
            format!("tenant {} has no peer {name}; see `a2a-gateway peer list`", self.tenant)
        })
    }

    /// The named peer, or else the first that may call in.
    pub(crate) async fn inbound_peer(&self, name: Option<&PeerName>) -> Result<Peer> {
        let peer = match name {
            Some(name) => self.peer(name).await?,
            None => {
                let first = self
                    .store
                    .peers(&self.tenant)
                    .await?
                    .into_iter()
                    .find(|peer| peer.settings.inbound);
                first.context("no peer may call in; add one under `peers` and run `apply`")?
            }
        };
        ensure!(peer.settings.inbound, "peer {} has `inbound: false`, and so no token", peer.name);
        Ok(peer)
    }

    pub(crate) async fn secret(&self, peer: &PeerName) -> Result<PeerSecret> {
        let value = self.store.secrets.get(&peer_secret(&self.tenant, peer)).await?;
        Ok(value.as_deref().map(PeerSecret::parse).unwrap_or_default())
    }

    pub(crate) async fn token(&self, peer: &PeerName) -> Result<Token> {
        let token = self.secret(peer).await?.token;
        token.with_context(|| {
            format!(
                "peer {peer} has no valid token; issue one with `a2a-gateway peer rotate {peer}`"
            )
        })
    }

    pub(crate) async fn set_secret(&self, peer: &PeerName, secret: &PeerSecret) -> Result<()> {
        if let Some(token) = &secret.token {
            self.store.record_token(&self.tenant, peer, token).await?;
        }
        Ok(self.store.secrets.put(&peer_secret(&self.tenant, peer), &secret.to_value()).await?)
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

/// Runs `step` on every item, several at a time.
pub(crate) async fn each<I, T, F>(
    what: &str,
    items: Vec<I>,
    step: impl Fn(I) -> F,
) -> Result<Vec<T>>
where
    F: Future<Output = Result<T>>,
{
    use futures_util::StreamExt;
    let (total, mut results) = (items.len(), Vec::new());
    let steps: Vec<_> = items.into_iter().map(step).collect();
    let mut steps = futures_util::stream::iter(steps).buffered(8);
    while let Some(result) = steps.next().await {
        results.push(result?);
        if !what.is_empty() {
            terminal::progress(what, results.len(), total);
        }
    }
    Ok(results)
}
