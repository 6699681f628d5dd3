//! Recording an action that is more than one transaction, as any that writes a secret is.
//!
//! Its record is stored first, as unconfirmed, and confirmed afterwards. So there is no action
//! without a record, and no record claims what may not have happened.

use domain::Tenant;
use domain::audit::AuditRecord;

use crate::store::AuditPlace;
use crate::{Engine, ServiceError};

/// The record of an action that is under way.
#[must_use]
pub(crate) struct Unconfirmed<'a> {
    engine: &'a Engine,
    place: AuditPlace,
    record: AuditRecord,
}

impl Engine {
    /// Stores `record` as of now, to be kept for `days`.
    pub(crate) async fn begin_audited(
        &self,
        (tenant, days): (&Tenant, u64),
        record: AuditRecord,
    ) -> Result<Unconfirmed<'_>, ServiceError> {
        let record = AuditRecord { at: self.now(), unconfirmed: true, ..record };
        let place = self.store.audit.place(tenant, record.at, days);
        self.store.audit.put(&place, &record).await?;
        Ok(Unconfirmed { engine: self, place, record })
    }

    /// Does an action that takes effect with one write. If that is refused, no record is left.
    pub async fn audited<T>(
        &self,
        kept: (&Tenant, u64),
        record: AuditRecord,
        action: impl Future<Output = Result<T, ServiceError>>,
    ) -> Result<T, ServiceError> {
        let begun = self.begin_audited(kept, record).await?;
        let outcome = action.await;
        match &outcome {
            Ok(_) => begun.confirm().await,
            // A function's role cannot delete, so its record stays unconfirmed.
            Err(ServiceError::Permanent(_)) => _ = self.store.audit.delete(begun.place).await,
            Err(_) => {}
        }
        outcome
    }
}

impl Unconfirmed<'_> {
    /// The action is done, and its result, such as a new token, must not be lost if this fails.
    pub(crate) async fn confirm(self) {
        let record = AuditRecord { unconfirmed: false, ..self.record };
        if let Err(error) = self.engine.store.audit.put(&self.place, &record).await {
            tracing::error!(%error, "could not confirm a record in the audit");
        }
    }
}
