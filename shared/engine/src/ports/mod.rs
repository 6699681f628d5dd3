//! All that the engine reaches outside its process, as traits that a host supplies.
//!
//! The crates `aws`, `backends` and `jose` have the real ones. The simulation has its own, with faults.

mod backend;
mod changes;
mod credentials;
mod identity;
mod invoker;
pub mod table;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use domain::token::Token;
use domain::trace::{Span, SpanContext};
use domain::webhook::Reach;
use domain::{Head, PeerName, Tenant, Time};
use protocol::{Dialect, Json, PushConfig};

pub use self::backend::{Backend, Backends, Caller, Decided, Resumption, RunEvents, Turn};
pub use self::changes::{Changes, Watch};
pub use self::credentials::{Credentials, ObtainedTokens};
pub use self::identity::{CardSigner, IssuerClient, JwtVerifier};
pub use self::invoker::{CallError, Invoker, Job, JustCreated, Report, Reports};
pub use self::table::Table;
use crate::ServiceError;

/// The ports of an [`crate::Engine`].
#[derive(Clone)]
pub struct Ports {
    pub table: Arc<dyn Table>,
    pub secrets: Arc<dyn Secrets>,
    pub invoker: Arc<dyn Invoker>,
    /// Without it, whoever follows a task polls.
    pub changes: Option<Arc<dyn Changes>>,
    pub jwts: Arc<dyn JwtVerifier>,
    pub signer: Arc<dyn CardSigner>,
    pub metrics: Arc<dyn Metrics>,
    /// Without it, a caller's `traceparent` is only passed on.
    pub traces: Option<Arc<dyn Traces>>,
    pub clock: Arc<dyn Clock>,
    pub random: Arc<dyn Random>,
}

/// The ports that only a [`crate::worker::Worker`] has.
pub struct WorkerPorts {
    pub backends: Arc<dyn Backends>,
    pub issuers: Arc<dyn IssuerClient>,
    pub webhooks: Arc<dyn WebhookClient>,
    pub notifier: Arc<dyn Notifier>,
    pub approvers: Arc<dyn ApproverClient>,
    /// The gateway's own URL, for approvers' links.
    pub own_url: String,
}

pub trait Clock: Send + Sync {
    fn now(&self) -> Time;
}

pub trait Random: Send + Sync {
    /// At least 122 bits that no one can guess.
    fn bits(&self) -> u128;

    /// For a write, a worker or an epoch. 53 bits survive tools that read JSON numbers as floats.
    fn id(&self) -> u64 {
        self.bits() as u64 & ((1 << 53) - 1)
    }
}

/// The most names that [`Secrets::get_many`] takes.
pub const SECRETS_PER_READ: usize = 20;

/// Reads peers' tokens and backends' keys, by [`token_secret`] and [`key_secret`].
#[async_trait]
pub trait Secrets: Send + Sync {
    /// Opens the connection ahead of need.
    async fn connect(&self) {}

    async fn get(&self, name: &str) -> Result<Option<String>, ServiceError>;

    /// Leaves out any that could not be read. `None` is one that does not exist.
    async fn get_many(
        &self,
        names: &[String],
    ) -> Result<BTreeMap<String, Option<String>>, ServiceError>;
}

/// Writes secrets, which only the operator may.
#[async_trait]
pub trait SecretWriter: Send + Sync {
    /// Creates or replaces a secret.
    async fn put(&self, name: &str, value: &str) -> Result<(), ServiceError>;

    /// Succeeds too if there is none.
    async fn delete(&self, name: &str) -> Result<(), ServiceError>;
}

/// The name of the secret with a peer's token.
pub fn token_secret(tenant: &Tenant, peer: &PeerName) -> String {
    format!("{tenant}/peers/{peer}")
}

/// The reverse of [`token_secret`].
pub fn owner_of_token_secret(name: &str) -> Option<(Tenant, PeerName)> {
    let (tenant, peer) = name.split_once("/peers/")?;
    Some((tenant.parse().ok()?, peer.parse().ok()?))
}

/// The name of the secret with a backend's key, under a prefix that ingress cannot read.
pub fn key_secret(tenant: &Tenant, key: &str) -> String {
    format!("{tenant}/keys/{key}")
}

/// The name of the secret with the keys that sign a tenant's cards. No function can read it.
pub fn card_keys_secret(tenant: &Tenant) -> String {
    format!("{tenant}/card-keys")
}

/// Something that the operator's alarms and graphs count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    TaskFailed,
    /// It ended in any other state.
    TaskFinished,
    WebhookGivenUp,
    /// How late the oldest work that a sweep found was.
    Overdue {
        seconds: u64,
    },
}

pub trait Metrics: Send + Sync {
    fn report(&self, metric: Metric);
}

/// Takes spans to a collector.
#[async_trait]
pub trait Traces: Send + Sync {
    /// Whether to record a trace that a call begins, or continues for its `caller`.
    fn samples(&self, trace: u128, caller: Option<SpanContext>) -> bool;

    /// Never waits. A span that there is no room for is dropped.
    fn record(&self, span: Span);

    /// Waits a short while for all that was recorded to be sent.
    async fn flush(&self);
}

#[async_trait]
pub trait WebhookClient: Send + Sync {
    /// Calls a webhook once. The error is safe to log.
    async fn post(
        &self,
        to: &PushConfig,
        dialect: Dialect,
        reach: Reach,
        body: Json,
    ) -> Result<(), String>;
}

/// Reaches the operator.
#[async_trait]
pub trait Notifier: Send + Sync {
    async fn approval_waits(&self, task: &Head, approval: &str) -> Result<(), ServiceError>;
}

#[async_trait]
pub trait ApproverClient: Send + Sync {
    /// Posts a notice once, to a URL that is a secret. The error is safe to log.
    async fn post(&self, url: &Token, text: &str) -> Result<(), String>;
}

/// Knows who runs a command.
#[async_trait]
pub trait OperatorName: Send + Sync {
    /// A name that they cannot choose, since the platform vouches for it.
    async fn vouched_name(&self) -> Result<String, ServiceError>;
}

/// The machine's own clock and random numbers.
pub struct System;

impl Clock for System {
    fn now(&self) -> Time {
        Time(0) + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

impl Random for System {
    fn bits(&self) -> u128 {
        uuid::Uuid::new_v4().as_u128()
    }
}

/// For a port that a host has no use for, so that it links no client for it. Reports are dropped,
/// and any other use fails.
pub struct Unused;

impl Unused {
    fn refuse<T>(port: &str) -> Result<T, ServiceError> {
        Err(ServiceError::permanent(port, "this host has none"))
    }
}

#[async_trait]
impl Secrets for Unused {
    async fn get(&self, _: &str) -> Result<Option<String>, ServiceError> {
        Self::refuse("secrets")
    }

    async fn get_many(
        &self,
        _: &[String],
    ) -> Result<BTreeMap<String, Option<String>>, ServiceError> {
        Self::refuse("secrets")
    }
}

#[async_trait]
impl Invoker for Unused {
    async fn invoke(&self, _: &Job) -> Result<(), ServiceError> {
        Self::refuse("workers")
    }

    async fn call(&self, _: &Job) -> Result<Reports, CallError> {
        Self::refuse("workers").map_err(CallError::Failed)
    }
}

impl Metrics for Unused {
    fn report(&self, _: Metric) {}
}

#[async_trait]
impl Notifier for Unused {
    async fn approval_waits(&self, _: &Head, _: &str) -> Result<(), ServiceError> {
        Ok(())
    }
}

impl Ports {
    /// `table`, the machine's clock and random numbers, and no other port.
    pub fn with_table(table: Arc<dyn Table>) -> Self {
        let (system, unused) = (Arc::new(System), Arc::new(Unused));
        Self {
            table,
            secrets: unused.clone(),
            invoker: unused.clone(),
            changes: None,
            jwts: unused.clone(),
            signer: unused.clone(),
            metrics: unused,
            traces: None,
            clock: system.clone(),
            random: system,
        }
    }
}
