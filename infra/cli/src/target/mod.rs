//! The gateway that a command works on: a stack, a local `dev`, or the servers of a database.

mod database;
mod issuers;
mod operator_name;
mod stack;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use aws_config::BehaviorVersion;
use backends::AllBackends;
use domain::config::{TenantConfig, is_loopback};
use domain::{AgentId, Scope, Tenant};
use engine::Engine;
use engine::control::{DesiredTenant, Operator};
use engine::ports::table::FORMAT;
use engine::ports::{Job, OperatorName, Ports, SecretWriter};
use engine::worker::JobResult;

pub(crate) use self::database::Database;
pub(crate) use self::stack::{
    DEV_STACK, DevAccess, Stack, is_on_aws, ports, region, standard_aws_settings,
};
use crate::args::{DEFAULT_LISTEN, TargetArgs};
use crate::config;
use crate::serve::{self, Server};
use crate::terminal::TerminalProgress;

/// What a config is checked against, and where the gateway is.
#[derive(Default)]
pub(crate) struct Deployment {
    /// The worker function's, or else this command's.
    pub(crate) environment: BTreeMap<String, String>,
    /// Unset where nothing cuts a run off.
    pub(crate) worker_timeout_seconds: Option<u64>,
    /// Really on AWS, where nothing listens on loopback.
    pub(crate) on_aws: bool,
}

pub(crate) enum Platform {
    Lambda(Stack),
    Servers(Database),
}

struct Opened {
    platform: Platform,
    deployment: Deployment,
    ports: Ports,
    secrets: Arc<dyn SecretWriter>,
    name: Arc<dyn OperatorName>,
}

pub(crate) struct Target {
    pub(crate) operator: Operator,
    pub(crate) platform: Platform,
    pub(crate) deployment: Deployment,
    /// What it was opened with.
    args: TargetArgs,
}

async fn open_database(url: &str) -> Result<Opened> {
    let database = Database::open(url).await?;
    let servers = Server::running(&database).await?;
    let url =
        serve::own_url(&database, &servers).await?.unwrap_or(format!("http://{DEFAULT_LISTEN}"));
    let format = servers.iter().map(|server| server.format).min().unwrap_or(FORMAT);
    let (ports, secrets) = (database.ports(), database.store.clone());
    Ok(Opened {
        platform: Platform::Servers(database),
        deployment: Deployment::self_hosted().at(url, format),
        ports,
        name: secrets.clone(),
        secrets,
    })
}

impl Target {
    pub(crate) async fn open(args: &TargetArgs) -> Result<Self> {
        let Opened { platform, deployment, ports, secrets, name } = match args.database() {
            Some(url) => open_database(&url).await?,
            None => stack::open(args).await?,
        };
        let operator = Operator {
            engine: Engine::new(with_signatures(ports)),
            secrets,
            name,
            tenant: args.tenant.clone().unwrap_or_default(),
            progress: Arc::new(TerminalProgress),
        };
        Ok(Self { operator, platform, deployment, args: args.clone() })
    }

    /// The same gateway, found anew: `dev` has another port after a restart, and AWS credentials
    /// may have been renewed. A database's connections mend themselves, so it needs none of that.
    pub(crate) async fn reopened(&self) -> Option<Self> {
        if self.database().is_some() { None } else { Self::open(&self.args).await.ok() }
    }

    /// The stack's or the database's.
    pub(crate) fn name(&self) -> String {
        match &self.platform {
            Platform::Lambda(stack) => stack.name.clone(),
            Platform::Servers(database) => database.store.name(),
        }
    }

    pub(crate) fn database(&self) -> Option<&Database> {
        match &self.platform {
            Platform::Lambda(_) => None,
            Platform::Servers(database) => Some(database),
        }
    }

    /// Whether Lambda runs it, and not `serve` or `dev`.
    pub(crate) fn has_functions(&self) -> bool {
        matches!(&self.platform, Platform::Lambda(stack) if stack.name != DEV_STACK)
    }

    /// Reads a config file, and works on the tenant that it names unless --tenant names one.
    pub(crate) async fn load_config(&mut self, file: &Path) -> Result<DesiredTenant> {
        let mut desired = config::load(file, &self.deployment)?;
        if let Some(name) = desired.name.clone().filter(|_| self.args.tenant.is_none()) {
            self.operator.tenant = name;
        }
        issuers::find_token_urls(&self.operator, &mut desired.config).await?;
        Ok(desired)
    }

    /// Works on a tenant that exists, if there is one that --tenant allows.
    pub(crate) async fn choose_existing_tenant(&mut self) -> Result<bool> {
        let tenants = self.operator.engine.store.configs.all().await?;
        if self.args.tenant.is_none()
            && !tenants.contains_key(&self.operator.tenant)
            && let Some(other) = tenants.keys().next()
        {
            self.operator.tenant = other.clone();
        }
        Ok(tenants.contains_key(&self.operator.tenant))
    }

    /// Has the worker do a job, and waits for it.
    pub(crate) async fn ask_worker(&self, job: &Job) -> Result<JobResult> {
        match &self.platform {
            Platform::Lambda(stack) => stack.ask_worker(job).await,
            Platform::Servers(database) => serve::ask(database, job).await,
        }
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
        let is_local = self.own_url().parse().is_ok_and(|url| is_loopback(&url));
        if is_local { client.no_proxy() } else { client }.build()
    }
}

impl Deployment {
    /// With the settings that the template gives a worker.
    pub(crate) fn at(mut self, url: String, format: u64) -> Self {
        let settings = [("A2A_GATEWAY_URL", url), ("A2A_GATEWAY_FORMAT", format.to_string())];
        self.environment.extend(settings.map(|(name, value)| (name.to_owned(), value)));
        self
    }

    /// One of the template's `A2A_GATEWAY_…` variables.
    pub(crate) fn setting(&self, name: &str) -> Option<&str> {
        self.environment
            .get(&format!("A2A_GATEWAY_{name}"))
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }
}

/// `ports`, which can also check JWTs and sign cards.
pub(crate) fn with_signatures(ports: Ports) -> Ports {
    Ports { jwts: Arc::new(jose::StrictVerifier), signer: Arc::new(jose::Es256Signer), ..ports }
}

/// The backends as this machine reaches them, with its standard AWS settings.
pub(crate) fn local_backends() -> Result<AllBackends> {
    let aws = aws_config::load_defaults(BehaviorVersion::latest());
    Ok(AllBackends::new(aws)?.with_direct_loopback()?)
}
