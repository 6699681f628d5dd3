use anyhow::Result;
use domain::approval::Decision;

use crate::args::ApprovalsCommand;
use crate::target::Target;
use crate::terminal::{OutputFormat, table};
use crate::views::{self, ApprovalRow};

pub(crate) async fn run(
    target: &Target,
    command: ApprovalsCommand,
    out: OutputFormat,
) -> Result<()> {
    let (id, decision) = match command {
        ApprovalsCommand::Approve { id } => (id, Decision::Approve),
        ApprovalsCommand::Deny { id } => (id, Decision::Deny),
        ApprovalsCommand::List => {
            out.show(&views::waiting_approvals(&target.operator).await?, |waiting| {
                let rows = waiting.iter().map(|row| {
                    let approval = &row.approval;
                    let cells: [&dyn ToString; 5] = [
                        &approval.approval_id,
                        &views::sender(&row.peer, row.subject.as_ref()),
                        &row.agent,
                        &approval.deadline,
                        &approval.request,
                    ];
                    cells.map(|cell| cell.to_string())
                });
                table(
                    ["APPROVAL", "PEER", "AGENT", "DEADLINE", "REQUEST"],
                    rows,
                    "No approval waits.",
                )
            });
            return Ok(());
        }
    };
    let row = decide(target, &id, decision).await?;
    out.show(&row, |row| format!("{id} is {}.", row.approval.outcome_in_words()));
    Ok(())
}

/// Decides in the name of whoever is logged in here.
pub(crate) async fn decide(target: &Target, id: &str, decision: Decision) -> Result<ApprovalRow> {
    let user = std::env::var("USER").or_else(|_| std::env::var("USERNAME"));
    let (task, approval) =
        target.operator.decide(id, decision, user.as_deref().unwrap_or("unknown")).await?;
    Ok(ApprovalRow::of(&task, approval))
}
