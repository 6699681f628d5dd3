//! From a config file to the records and secrets that it asks for.

mod agent;
mod file;
pub(crate) mod openclaw;
mod resolve;
mod sharing;
mod text;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use domain::config::{Peer, PeerSettings, TenantConfig};
use domain::token::Token;
use domain::{PeerName, Stamp, Tenant};

pub(crate) use self::sharing::{Exposure, check_sharing};
use crate::target::Deployment;

pub(crate) const STARTER: &str = include_str!("starter.json5");

pub(crate) struct Desired {
    pub(crate) config: TenantConfig,
    pub(crate) peers: BTreeMap<PeerName, DesiredPeer>,
    /// Backend keys and outbound tokens, by the names that the records use.
    pub(crate) keys: BTreeMap<String, Token>,
}

pub(crate) struct DesiredPeer {
    pub(crate) settings: PeerSettings,
    pub(crate) token: Option<Token>,
}

impl Desired {
    pub(crate) fn load(path: &Path, deployment: &Deployment) -> Result<Self> {
        Self::parse(&text::read(path)?, deployment).with_context(|| path.display().to_string())
    }

    pub(crate) fn parse(source: &str, deployment: &Deployment) -> Result<Self> {
        let mut value = text::parse(source)?;
        text::substitute(&mut value, "")?;
        let file = text::typed(value)?;
        resolve::resolve(file, deployment)
    }

    pub(crate) fn exposure(&self, tenant: &Tenant) -> Exposure {
        let peer = |(name, it): (&PeerName, &DesiredPeer)| Peer {
            name: name.clone(),
            epoch: Stamp(0),
            settings: it.settings.clone(),
        };
        Exposure::of(tenant, &self.config, &self.peers.iter().map(peer).collect::<Vec<_>>())
    }
}

impl Deployment {
    /// This process standing in for the worker function, with the template's default timeout.
    pub(crate) fn local() -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let environment = variables.filter(|(name, _)| name.starts_with("A2A_")).collect();
        Self { environment, worker_timeout_seconds: 900, on_aws: false }
    }
}

pub(crate) fn schema() -> schemars::Schema {
    schemars::schema_for!(file::File)
}
