use anyhow::Result;
use domain::text::list;
use domain::{AgentId, Tenant};
use engine::control::Operator;
use serde::Serialize;
use serde_json::json;

use crate::args::TenantCommand;
use crate::target::Target;
use crate::terminal::{self, OutputFormat, table};

#[derive(Serialize)]
struct TenantRow {
    tenant: Tenant,
    name: String,
    agents: Vec<AgentId>,
    enabled: bool,
}

pub(crate) async fn run(target: Target, command: TenantCommand, out: OutputFormat) -> Result<()> {
    match command {
        TenantCommand::List => {
            let tenants = target.operator.engine.store.configs.all().await?.into_iter();
            let rows: Vec<_> = tenants
                .map(|(tenant, it)| TenantRow {
                    tenant,
                    name: it.name,
                    enabled: it.enabled,
                    agents: it.agents.into_keys().collect(),
                })
                .collect();
            out.show(&rows, |rows| {
                let cells = rows.iter().map(|row| {
                    let state = if row.enabled { "enabled" } else { "disabled" };
                    [row.tenant.to_string(), row.name.clone(), list(&row.agents), state.to_owned()]
                });
                table(["TENANT", "NAME", "AGENTS", "STATE"], cells, "No tenants.")
            });
        }
        TenantCommand::Remove { name, yes } => {
            let operator = Operator { tenant: name, ..target.operator };
            operator.config().await?;
            if !yes {
                let (tenant, peers) = (&operator.tenant, operator.peers().await?.len());
                let what =
                    format!("removes {tenant} and its peers ({peers}), and cancels its tasks");
                terminal::confirm(&what, tenant.as_str())?;
            }
            operator.remove_tenant().await?;
            out.show(&json!({ "removed": operator.tenant }), |_| {
                format!("Removed {}. Its peers are locked out.", operator.tenant)
            });
        }
    }
    Ok(())
}
