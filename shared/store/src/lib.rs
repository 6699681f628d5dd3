//! Everything that the gateway keeps, and the AWS services behind it.
//!
//! [`Store`] holds the logic. Below it are four narrow ports, [`Table`], [`Secrets`], [`Invoker`]
//! and [`Ambient`], which are where the simulation injects its faults.

mod ambient;
mod batch;
mod commit;
mod create;
mod directory;
mod dynamo;
mod error;
mod follow;
mod invoker;
mod keys;
mod line;
mod listing;
mod load;
mod quota;
pub mod secrets;
mod session;
pub mod table;
mod webhooks;

use std::sync::Arc;
use std::time::Duration;

use domain::{Stamp, Time};

pub use ambient::{Ambient, System};
pub use commit::UpdateError;
pub use create::{Arrival, Created};
pub use directory::TokenOwner;
pub use dynamo::Dynamo;
pub use error::Error;
pub use follow::Follower;
pub use invoker::{Invoker, Job, LambdaInvoker};
pub use keys::due_shards;
pub use line::Place;
pub use listing::{Filter, Listed};
pub use quota::{Admission, Allowance, WaitSlot};
pub use secrets::Secrets;
pub use table::Table;
pub use webhooks::StoredWebhook;

pub struct Store {
    pub table: Arc<dyn Table>,
    pub secrets: Arc<dyn Secrets>,
    pub invoker: Arc<dyn Invoker>,
    ambient: Arc<dyn Ambient>,
    /// How long a write is retried.
    patience: Duration,
    tenants: directory::TenantCache,
    windows: quota::WindowCache,
}

impl Store {
    pub fn new(
        table: Arc<dyn Table>,
        secrets: Arc<dyn Secrets>,
        invoker: Arc<dyn Invoker>,
        ambient: Arc<dyn Ambient>,
    ) -> Self {
        let (tenants, windows) = Default::default();
        // A caller is waiting, and the Python clients give up after 5 s.
        Self {
            table,
            secrets,
            invoker,
            ambient,
            patience: Duration::from_secs(3),
            tenants,
            windows,
        }
    }

    /// For the worker, which loses a run if it gives up on a write.
    pub fn patient(self) -> Self {
        Self { patience: domain::limits::LEASE, ..self }
    }

    pub fn now(&self) -> Time {
        self.ambient.now()
    }

    pub fn random(&self) -> u128 {
        self.ambient.random()
    }

    pub fn stamp(&self) -> Stamp {
        // 53 bits survive every tool that reads JSON numbers as floats.
        Stamp(self.random() as u64 & ((1 << 53) - 1))
    }

    /// Hurries work along. A wake-up may be lost, since whatever is owed is also in the due index.
    pub async fn wake(&self, job: Job) {
        if let Err(error) = self.invoker.invoke(&job).await {
            tracing::warn!(%error, "could not wake the worker");
        }
    }

    /// Sleeps before another try at what began at `since`, or gives `error` back if time is up.
    async fn back_off(&self, since: Time, error: Error) -> Result<(), Error> {
        let spent = self.now() - since;
        if spent >= self.patience || matches!(error, Error::Unreadable(_)) {
            return Err(error);
        }
        let widest = (spent.as_millis() / 2).clamp(4, 1000);
        tokio::time::sleep(Duration::from_millis((1 + self.random() % widest) as u64)).await;
        Ok(())
    }
}
