//! From a config file to the records and secrets that it asks for.

mod agent;
mod approver;
mod auth;
mod card;
mod file;
mod identity;
pub(crate) mod openclaw;
mod resolver;
mod tenant;
mod text;

use std::path::Path;

use anyhow::{Context, Result};
use engine::control::DesiredTenant;

pub(crate) use self::identity::has_clients;
pub(crate) use self::resolver::check_base_url;
use crate::target::Deployment;
use crate::terminal;

pub(crate) const STARTER: &str = include_str!("starter.json5");

pub(crate) fn load(path: &Path, deployment: &Deployment) -> Result<DesiredTenant> {
    let folder = path.parent().unwrap_or(path);
    let desired = parse(&text::read(path)?, folder, deployment)
        .with_context(|| path.display().to_string())?;
    for warning in tenant::without_effect(&desired) {
        terminal::note(format!("warning: {}: {warning}", path.display()));
    }
    Ok(desired)
}

/// `folder` is what the files that it names are relative to.
pub(crate) fn parse(source: &str, folder: &Path, deployment: &Deployment) -> Result<DesiredTenant> {
    let mut value = text::parse(source)?;
    text::substitute(&mut value, "")?;
    tenant::resolve(text::typed(value)?, folder, deployment)
}

impl Deployment {
    /// `serve` or `dev`, whose backends have the defaults in this command's environment.
    pub(crate) fn self_hosted() -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        // The gateway's own variables are the template's, or secrets.
        let is_default = |name: &str| name.starts_with("A2A_") && !name.starts_with("A2A_GATEWAY_");
        Self {
            environment: variables.filter(|(name, _)| is_default(name)).collect(),
            ..Self::default()
        }
    }

    /// This process standing in for the worker function, with the template's default timeout.
    pub(crate) fn local() -> Self {
        Self { worker_timeout_seconds: Some(900), ..Self::self_hosted() }
    }

    /// A worker that is yet to be deployed. Its environment may give any backend a URL and a model.
    pub(crate) fn planned(on_aws: bool) -> Self {
        let kinds = ["OPENAI", "HERMES", "OPENCLAW", "LANGGRAPH", "CREWAI", "A2A"];
        let unknown = kinds.into_iter().flat_map(|kind| {
            let url = format!("https://{}.invalid", kind.to_lowercase());
            [(format!("A2A_{kind}_URL"), url), (format!("A2A_{kind}_MODEL"), "unknown".to_owned())]
        });
        Self { environment: unknown.collect(), on_aws, ..Self::local() }
    }
}

pub(crate) fn schema() -> schemars::Schema {
    schemars::schema_for!(file::ConfigFile)
}
