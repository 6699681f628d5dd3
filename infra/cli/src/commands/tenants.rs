use std::io::IsTerminal;

use anyhow::{Result, ensure};
use domain::{AgentId, Tenant};
use serde::Serialize;
use serde_json::json;

use super::apply;
use crate::args::TenantCommand;
use crate::target::{Target, each};
use crate::terminal::{self, Output, list, table};

#[derive(Serialize)]
struct Row {
    tenant: Tenant,
    name: String,
    agents: Vec<AgentId>,
}

pub(crate) async fn run(target: Target, command: TenantCommand, out: Output) -> Result<()> {
    match command {
        TenantCommand::List => {
            let tenants = target.store.tenants().await?.into_iter();
            let rows: Vec<_> = tenants
                .map(|(tenant, it)| Row {
                    tenant,
                    name: it.name,
                    agents: it.agents.into_keys().collect(),
                })
                .collect();
            out.show(&rows, |rows| {
                let cells = rows
                    .iter()
                    .map(|row| [row.tenant.to_string(), row.name.clone(), list(&row.agents)]);
                table(["TENANT", "NAME", "AGENTS"], cells, "No tenants.")
            });
        }
        TenantCommand::Remove { name, yes } => {
            let target = &Target { tenant: name, ..target };
            let (config, peers) =
                (target.config().await?, target.store.peers(&target.tenant).await?);
            if !yes {
                confirm(&target.tenant, peers.len())?;
            }
            apply::remove_keys(target, apply::key_names(&config, &peers).into_iter().collect())
                .await?;
            each(
                "Removing peers",
                peers,
                |peer| async move { apply::remove_peer(target, &peer).await },
            )
            .await?;
            target.store.delete_tenant(&target.tenant).await?;
            out.show(&json!({ "removed": target.tenant }), |_| {
                format!("Removed {}. Its peers are locked out within 30 s.", target.tenant)
            });
        }
    }
    Ok(())
}

fn confirm(tenant: &Tenant, peers: usize) -> Result<()> {
    ensure!(
        std::io::stdin().is_terminal(),
        "this removes {tenant} and its peers; add --yes to go ahead"
    );
    terminal::note(format!(
        "This removes {tenant} and its peers ({peers}). Type its name to go ahead:"
    ));
    let typed = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    ensure!(typed.trim() == tenant.as_str(), "nothing was removed");
    Ok(())
}
