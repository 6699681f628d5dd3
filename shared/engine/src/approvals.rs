//! What the holder of an approver's link can do: read one request, and decide it.

use domain::approval::{Approval, Decider, Verdict};
use domain::approver::Link;
use domain::{ApproverName, Log, TaskKey, Tenant};

use crate::{Engine, Freshness, ServiceError, UpdateError};

/// The approval that a valid link is for.
pub struct LinkedApproval {
    pub approver: ApproverName,
    /// As the operator has named the tenant.
    pub gateway: String,
    pub approval: Approval,
    pub log: Log,
}

impl Engine {
    /// Without approvers, there is no page for links.
    pub async fn has_approvers(&self, tenant: &Tenant) -> Result<bool, ServiceError> {
        Ok(self.enabled_config(tenant).await?.is_some_and(|it| !it.approvers.is_empty()))
    }

    /// Unset for a link that is wrong, whose task has expired, or whose approver has changed.
    pub async fn open_link(
        &self,
        tenant: &Tenant,
        link: &Link,
    ) -> Result<Option<LinkedApproval>, ServiceError> {
        let Some(grant) = self.store.notifications.grant_of(tenant, link).await? else {
            return Ok(None);
        };
        let key = TaskKey { tenant: tenant.clone(), id: link.task };
        let read = tokio::try_join!(biased; self.config(tenant, Freshness::Current), self.with_approvals(&key))?;
        let (Some(config), Some(log)) = read else { return Ok(None) };
        if !grant.holds(&config) {
            return Ok(None);
        }
        Ok(log.approval(&grant.approval).map(|approval| LinkedApproval {
            approver: grant.approver,
            gateway: config.name.clone(),
            approval,
            log,
        }))
    }
}

impl LinkedApproval {
    /// Whether a decision would be taken now.
    pub fn can_be_decided(&self, engine: &Engine) -> bool {
        let pending = self.log.head.pending_approval();
        pending.is_some_and(|(id, deadline)| {
            id == self.approval.approval_id && engine.now() < deadline
        })
    }

    /// Returns whether this was the first decision. Either way, [`Self::approval`] is then current.
    pub async fn decide(
        &mut self,
        engine: &Engine,
        verdict: &Verdict,
    ) -> Result<bool, ServiceError> {
        let by = Decider::Approver(self.approver.clone());
        let outcome = engine.update(&mut self.log, |draft| draft.decide(verdict, by.clone())).await;
        if let Some(current) = self.log.approval(&self.approval.approval_id) {
            self.approval = current;
        }
        match outcome {
            Err(UpdateError::Service(error)) => Err(error),
            outcome => Ok(outcome.is_ok()),
        }
    }
}
