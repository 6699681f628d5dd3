//! Peer tokens and backend keys. Names here are relative to the stack.

mod file;
mod manager;

use std::collections::BTreeMap;

use async_trait::async_trait;
use domain::{PeerName, Tenant};

pub use file::SecretsFile;
pub use manager::SecretsManager;

use crate::Error;

/// The most that [`Secrets::get_many`] takes.
pub const BATCH: usize = 20;

#[async_trait]
pub trait Secrets: Send + Sync {
    /// Opens the connection ahead of need.
    async fn connect(&self) {}

    async fn get(&self, name: &str) -> Result<Option<String>, Error>;

    /// Leaves out any that could not be read. `None` is one that does not exist.
    async fn get_many(&self, names: &[String]) -> Result<BTreeMap<String, Option<String>>, Error>;

    /// Creates or replaces a secret.
    async fn put(&self, name: &str, value: &str) -> Result<(), Error>;

    async fn delete(&self, name: &str) -> Result<(), Error>;
}

pub fn peer_secret(tenant: &Tenant, peer: &PeerName) -> String {
    format!("{tenant}/peers/{peer}")
}

/// Under a prefix that ingress cannot read.
pub fn backend_secret(tenant: &Tenant, key: &str) -> String {
    format!("{tenant}/keys/{key}")
}
