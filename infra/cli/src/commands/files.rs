//! The commands that need no gateway.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use domain::sharing::check_sharing;
use engine::control::DesiredTenant;
use serde_json::{Value, json};

use crate::config;
use crate::target::Deployment;
use crate::terminal::{self, OutputFormat};
use crate::views::masked;

pub(crate) fn init(file: &Path, out: OutputFormat) -> Result<()> {
    let created =
        File::create_new(file).and_then(|mut new| new.write_all(config::STARTER.as_bytes()));
    created.with_context(|| format!("cannot create {}", file.display()))?;
    out.show(&json!({ "file": file }), |_| {
        format!("Wrote {0}. Try it with `a2a-gateway dev --config {0}`.", file.display())
    });
    Ok(())
}

/// Makes every check that needs no gateway.
pub(crate) fn load_checked(file: &Path, deployment: &Deployment) -> Result<DesiredTenant> {
    let desired = config::load(file, deployment)?;
    check_sharing(&[desired.exposure(&desired.name.clone().unwrap_or_default())])
        .map_err(anyhow::Error::msg)?;
    Ok(desired)
}

pub(crate) fn check(file: &Path, deployment: &Deployment, out: OutputFormat) -> Result<()> {
    let desired = load_checked(file, deployment)?;
    let peers: std::collections::BTreeMap<_, _> =
        desired.peers.iter().map(|(name, peer)| (name, &peer.settings)).collect();
    let mut checked = json!({ "settings": desired.config, "peers": peers });
    mask_urls(&mut checked);
    out.show(&checked, |_| {
        format!(
            "{} is valid. Agents: {}. Peers: {}.",
            file.display(),
            desired.config.agents.len(),
            peers.len()
        )
    });
    Ok(())
}

fn mask_urls(value: &mut Value) {
    for (name, value) in value.as_object_mut().into_iter().flatten() {
        match value.as_str().and_then(|text| text.parse().ok()) {
            Some(url) if name == "url" => *value = json!(masked(&url)),
            _ => mask_urls(value),
        }
    }
}

pub(crate) fn schema() -> Result<()> {
    terminal::line(terminal::json(&config::schema()));
    Ok(())
}

/// The config goes to standard output and the remarks to standard error, so that `>` saves it.
pub(crate) fn import_openclaw(file: &Path, out: OutputFormat) -> Result<()> {
    let import = config::openclaw::import(file)?;
    out.show(&import, |import| terminal::json(&import.config));
    if !out.json {
        import
            .not_carried
            .iter()
            .for_each(|remark| terminal::note(format!("not carried: {remark}")));
        import.next_steps.iter().for_each(|step| terminal::note(format!("to do: {step}")));
    }
    Ok(())
}
