//! The control plane: what an operator does to a tenant. The command line and the console only
//! read their input and print the result.

mod apply;
mod cards;
mod explain;
mod keys;
mod lock;
mod peers;
mod plan;
mod tasks;

use std::sync::Arc;

use domain::Tenant;
use domain::approval::Decider;
use domain::audit::AuditRecord;
use domain::config::TenantConfig;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

pub use self::explain::TokenReport;
pub use self::peers::OldTokens;
pub use self::plan::{DesiredPeer, DesiredTenant, Plan};
pub use self::tasks::{TaskSelection, WaitingApprovals};
use crate::audit::Unconfirmed;
use crate::ports::{OperatorName, SecretWriter};
use crate::{Engine, Freshness, ServiceError, UpdateError};

const AT_ONCE: usize = 8;

/// Why a command failed, in words for the operator.
#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    /// The command cannot work as it was given.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Service(#[from] ServiceError),
    /// An apply failed after it had begun to issue tokens.
    #[error(
        "some peers are stored; run `apply` again, and get their tokens with `peer token NAME`: {0}"
    )]
    CutShort(ServiceError),
}

impl From<UpdateError> for ControlError {
    fn from(error: UpdateError) -> Self {
        match error {
            UpdateError::Refused(refusal) => Self::Refused(refusal.to_string()),
            UpdateError::Service(error) => Self::Service(error),
        }
    }
}

fn refuse<T>(why: String) -> Result<T, ControlError> {
    Err(ControlError::Refused(why))
}

/// What a long command says while it works.
pub trait Progress: Send + Sync {
    /// `done` of `total` steps of `what` are done.
    fn step(&self, what: &str, done: usize, total: usize);

    /// Something to know that does not stop the command.
    fn warn(&self, problem: &str);
}

/// Acts on one tenant, with the right to write its secrets.
pub struct Operator {
    pub engine: Engine,
    pub secrets: Arc<dyn SecretWriter>,
    pub name: Arc<dyn OperatorName>,
    pub tenant: Tenant,
    pub progress: Arc<dyn Progress>,
}

impl Operator {
    /// The tenant's configuration as it is now.
    pub async fn config(&self) -> Result<Arc<TenantConfig>, ControlError> {
        self.engine.existing_config(&self.tenant).await
    }

    /// The operator, as the audit and a task's timeline name them.
    async fn decider(&self) -> Result<Decider, ServiceError> {
        self.name.vouched_name().await.map(Decider::Operator)
    }

    async fn in_own_name(&self, record: AuditRecord) -> Result<AuditRecord, ServiceError> {
        Ok(AuditRecord { by: self.decider().await?.to_string(), ..record })
    }

    /// [`Engine::audited`], in the operator's name.
    async fn audited<T>(
        &self,
        record: AuditRecord,
        action: impl Future<Output = Result<T, ServiceError>>,
    ) -> Result<T, ControlError> {
        let (kept, record) =
            ((&self.tenant, self.config().await?.audit_days), self.in_own_name(record).await?);
        Ok(self.engine.audited(kept, record, action).await?)
    }

    /// The same for several steps, to be kept for `days`. If one fails, those before it have taken
    /// effect, so the records stay, unconfirmed.
    async fn audited_steps(
        &self,
        records: impl IntoIterator<Item = AuditRecord>,
        days: u64,
        steps: impl Future<Output = Result<(), ControlError>>,
    ) -> Result<(), ControlError> {
        let mut begun = Vec::new();
        for record in records.into_iter().collect::<Vec<_>>() {
            let record = self.in_own_name(record).await?;
            begun.push(self.engine.begin_audited((&self.tenant, days), record).await?);
        }
        steps.await?;
        join_all(begun.into_iter().map(Unconfirmed::confirm)).await;
        Ok(())
    }

    /// [`several_at_once`], which reports its progress as `what`.
    async fn with_progress<T, E>(
        &self,
        what: &str,
        steps: impl IntoIterator<Item = impl Future<Output = Result<T, E>>>,
    ) -> Result<Vec<T>, E> {
        let steps: Vec<_> = steps.into_iter().collect();
        let (total, mut results) = (steps.len(), Vec::new());
        let mut steps = stream::iter(steps).buffered(AT_ONCE);
        while let Some(result) = steps.next().await {
            results.push(result?);
            self.progress.step(what, results.len(), total);
        }
        Ok(results)
    }
}

impl Engine {
    pub async fn existing_config(
        &self,
        tenant: &Tenant,
    ) -> Result<Arc<TenantConfig>, ControlError> {
        match self.config(tenant, Freshness::Current).await? {
            Some(config) => Ok(config),
            None => refuse(format!(
                "tenant {tenant} does not exist; choose one from `tenant list` with --tenant, or add it with `apply FILE`"
            )),
        }
    }
}

/// The results of `steps` in their order, or the first error.
async fn several_at_once<T, E>(
    steps: impl IntoIterator<Item = impl Future<Output = Result<T, E>>>,
) -> Result<Vec<T>, E> {
    stream::iter(steps.into_iter().collect::<Vec<_>>()).buffered(AT_ONCE).try_collect().await
}
