//! `approvals`: lists the requests that wait, and decides one.

use anyhow::Result;
use domain::approval::Decision;

use crate::args::{ApprovalsCommand, Decide};
use crate::target::Target;
use crate::terminal::{self, OutputFormat, table};
use crate::views::{self, ApprovalList, ApprovalRow};

pub(crate) async fn run(
    target: &Target,
    command: ApprovalsCommand,
    out: OutputFormat,
) -> Result<()> {
    let (Decide { id, reason }, decision) = match command {
        ApprovalsCommand::Approve(decide) => (decide, Decision::Approve),
        ApprovalsCommand::Deny(decide) => (decide, Decision::Deny),
        ApprovalsCommand::List => return list(target, out).await,
    };
    let row = ApprovalRow::decide(&target.operator, &id, decision, &reason).await?;
    out.show(&row, |row| format!("{id} is {}.", row.approval.outcome_in_words()));
    Ok(())
}

async fn list(target: &Target, out: OutputFormat) -> Result<()> {
    let ApprovalList { waiting, elsewhere } = ApprovalList::read(&target.operator).await?;
    out.show(&waiting, |waiting| {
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
        let none = format!("No approval waits in the tenant {}.", target.operator.tenant);
        table(["APPROVAL", "PEER", "AGENT", "DEADLINE", "REQUEST"], rows, &none)
    });
    for (tenant, count) in elsewhere {
        let wait = if count == 1 { "waits" } else { "wait" };
        terminal::note(format!("{count} {wait} in the tenant {tenant}; add --tenant {tenant}."));
    }
    Ok(())
}
