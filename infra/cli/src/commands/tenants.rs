use std::io::IsTerminal;

use anyhow::{Result, ensure};
use domain::{AgentId, Tenant};
use protocol::State;
use serde::Serialize;
use serde_json::json;

use super::apply;
use crate::args::{TaskFilter, TenantCommand};
use crate::target::{Target, each};
use crate::terminal::{self, Output, list, table};
use crate::views::TaskRow;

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
            cancel_unfinished(target).await?;
            apply::remove_keys(target, apply::key_names(target, &config, &peers).await?).await?;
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

/// Without the tenant's agents and keys, nobody could stop these runs.
async fn cancel_unfinished(target: &Target) -> Result<()> {
    // Queued tasks go first, or each would start as the one ahead of it stops.
    for state in [State::Submitted, State::Working, State::InputRequired] {
        let filter = TaskFilter { peer: None, state: Some(state), limit: Some(u16::MAX) };
        let cancel = |task: TaskRow| async move {
            if let Err(error) = target.cancel(task.id).await {
                terminal::note(format!("task {} was not canceled: {error:#}", task.id));
            }
            Ok(())
        };
        each("Canceling tasks", target.tasks(&filter).await?, cancel).await?;
    }
    Ok(())
}

fn confirm(tenant: &Tenant, peers: usize) -> Result<()> {
    ensure!(
        std::io::stdin().is_terminal(),
        "this removes {tenant} and its peers, and cancels its tasks; add --yes to go ahead"
    );
    terminal::note(format!(
        "This removes {tenant} and its peers ({peers}), and cancels its tasks. Type its name to go ahead:"
    ));
    let typed = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    ensure!(typed.trim() == tenant.as_str(), "nothing was removed");
    Ok(())
}
