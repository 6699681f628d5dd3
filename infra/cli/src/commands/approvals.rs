use anyhow::Result;
use domain::approval::Decision;

use crate::args::ApprovalsCommand;
use crate::target::Target;
use crate::terminal::{Output, table};

pub(crate) async fn run(target: &Target, command: ApprovalsCommand, out: Output) -> Result<()> {
    let (id, decision) = match command {
        ApprovalsCommand::Approve { id } => (id, Decision::Approve),
        ApprovalsCommand::Deny { id } => (id, Decision::Deny),
        ApprovalsCommand::List => {
            out.show(&target.waiting_approvals().await?, |waiting| {
                let rows = waiting.iter().map(|row| {
                    let approval = &row.approval;
                    let cells: [&dyn ToString; 5] = [
                        &approval.approval_id,
                        &row.peer,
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
    out.show(&target.decide(&id, decision).await?, |row| format!("{id} is {}.", row.outcome()));
    Ok(())
}
