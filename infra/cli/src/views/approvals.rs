//! Requests for approval.

use std::collections::BTreeMap;

use anyhow::Result;
use domain::approval::{Approval, Decision, Verdict};
use domain::{AgentId, Head, PeerName, TaskId, Tenant};
use engine::control::{Operator, WaitingApprovals};
use serde::Serialize;

#[derive(Serialize)]
pub(crate) struct ApprovalList {
    pub(crate) waiting: Vec<ApprovalRow>,
    /// How many wait in each other tenant.
    pub(crate) elsewhere: BTreeMap<Tenant, usize>,
}

impl ApprovalList {
    pub(crate) async fn read(operator: &Operator) -> Result<Self> {
        let WaitingApprovals { here, elsewhere } = operator.waiting_approvals().await?;
        let waiting = here.into_iter().map(|(task, approval)| ApprovalRow::of(&task, approval));
        Ok(Self { waiting: waiting.collect(), elsewhere })
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ApprovalRow {
    #[serde(flatten)]
    pub(crate) approval: Approval,
    decided_by: Option<String>,
    pub(crate) task_id: TaskId,
    pub(crate) peer: PeerName,
    /// The `sub` of the JWT that the task came with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) subject: Option<String>,
    pub(crate) agent: AgentId,
}

impl ApprovalRow {
    pub(crate) fn of(task: &Head, approval: Approval) -> Self {
        Self {
            decided_by: approval.decided_by.as_ref().map(ToString::to_string),
            approval,
            task_id: task.id,
            peer: task.owner.peer.clone(),
            subject: task.origin.subject.clone(),
            agent: task.agent.clone(),
        }
    }

    /// Decides, and returns the approval as it then is.
    pub(crate) async fn decide(
        operator: &Operator,
        id: &str,
        decision: Decision,
        reason: &str,
    ) -> Result<Self> {
        let verdict = Verdict::new(id, decision).because(reason).map_err(anyhow::Error::msg)?;
        let (task, approval) = operator.decide(&verdict).await?;
        Ok(Self::of(&task, approval))
    }
}
