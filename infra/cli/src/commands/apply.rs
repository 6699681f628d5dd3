//! `apply`: reads a config file, has the engine apply it, and says how to call the result.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use domain::text::list;
use domain::token::Token;
use domain::{AgentId, PeerName};
use engine::control::{ControlError, DesiredTenant, Plan};
use serde::Serialize;

use crate::serve;
use crate::target::Target;
use crate::terminal::{self, OutputFormat};

#[derive(Serialize)]
struct Applied<'a> {
    changes: &'a [String],
    /// The agents of each peer that changes.
    reach: BTreeMap<&'a PeerName, BTreeSet<&'a AgentId>>,
    /// The tokens that were issued just now.
    tokens: BTreeMap<PeerName, Token>,
    url: String,
}

pub(crate) async fn run(
    mut target: Target,
    file: &Path,
    dry_run: bool,
    yes: bool,
    out: OutputFormat,
) -> Result<()> {
    let desired = target.load_config(file).await?;
    if let Some(database) = target.database().filter(|_| !dry_run) {
        database.store.migrate().await?;
    }
    let has_url = match target.database() {
        Some(database) => serve::own_url(database, &[]).await?.is_some(),
        None => true,
    };
    ensure!(
        has_url || !desired.config.sign_cards || desired.config.advertised_url.is_some(),
        "signCards: a signed card names a fixed URL, and no server has started yet; set advertisedUrl, or start `serve` first"
    );
    let mut plan = target.operator.plan(desired.clone()).await?;
    if !plan.replaced.is_empty() {
        terminal::note(format!(
            "Tasks that have not yet started on {} will fail. Runs go on.",
            list(&plan.replaced)
        ));
    }
    if !(dry_run || yes || plan.removals.is_empty()) {
        let (removals, tenant) = (list(&plan.removals), &target.operator.tenant);
        terminal::confirm(&format!("removes from the tenant {tenant}: {removals}"), "yes")?;
    }
    let tokens = if dry_run { BTreeMap::new() } else { store(&target, &mut plan, desired).await? };
    if !has_url {
        terminal::note(
            "No server has started yet, so the URL below is that of `serve` with no options.",
        );
    }
    let followers = if target.has_functions() { "functions" } else { "servers" };
    let applied = Applied {
        url: target.base_url(&plan.config),
        changes: &plan.changes,
        reach: plan.reach(),
        tokens,
    };
    out.show(&applied, |applied| {
        let mut lines = plan.lines();
        lines.push(match (lines.is_empty(), dry_run) {
            (true, _) => "Nothing changes.".to_owned(),
            (false, true) => "Nothing was applied.".to_owned(),
            (false, false) => format!("Applied. The {followers} follow within 30 s."),
        });
        lines.push(format!("\nBase URL: {}", applied.url));
        lines.extend(
            applied
                .tokens
                .iter()
                .map(|(peer, token)| format!("Token of {peer}: {}", token.reveal())),
        );
        let token = applied.tokens.values().next();
        lines.push(format!("\n{}", curl_line(&target.own_url(), token)));
        lines.join("\n")
    });
    Ok(())
}

/// Servers that start together may each apply the same file, and none of them should fail for it.
async fn store(
    target: &Target,
    plan: &mut Plan,
    desired: DesiredTenant,
) -> Result<BTreeMap<PeerName, Token>> {
    match target.operator.apply(plan).await {
        Err(refusal @ ControlError::Refused(_)) => {
            *plan = target.operator.plan(desired).await?;
            if plan.changes.is_empty() { Ok(BTreeMap::new()) } else { Err(refusal.into()) }
        }
        applied => Ok(applied?),
    }
}

pub(crate) fn curl_line(base_url: &str, token: Option<&Token>) -> String {
    let body = r#"{"jsonrpc":"2.0","id":1,"method":"SendMessage","params":{"message":{"role":"ROLE_USER","parts":[{"text":"Hello"}]}}}"#;
    let header = match token {
        Some(token) => format!("'Authorization: Bearer {}'", token.reveal().replace('\'', r"'\''")),
        None => r#""Authorization: Bearer $TOKEN""#.to_owned(),
    };
    format!("curl {base_url}a2a/v1 -H {header} -H 'Content-Type: application/json' -d '{body}'")
}
