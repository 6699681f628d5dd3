//! How a worker is started, and what it tells a reader that waits for its task.

use async_trait::async_trait;
use domain::{AgentId, Entry, Head, IssuerName, Log, Seq, TaskKey, Tenant, Time, WriteId};
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};

use crate::ServiceError;
use crate::store::record;

/// Starts workers.
#[async_trait]
pub trait Invoker: Send + Sync {
    /// Does not wait for the worker. The job may arrive late, twice or never.
    async fn invoke(&self, job: &Job) -> Result<(), ServiceError>;

    /// Starts a worker now, with one try. It goes on whether or not its reports are read.
    async fn call(&self, job: &Job) -> Result<Reports, CallError>;
}

/// What a worker is woken for. What to do is decided from the stored task, so a job that comes
/// late or twice does no harm.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Job {
    /// Take a task's next steps.
    Run {
        task: TaskKey,
        #[serde(default)]
        new: Option<Box<JustCreated>>,
        /// It comes by [`Invoker::call`].
        #[serde(default)]
        reports: bool,
    },
    /// Call a task's webhooks.
    Deliver(TaskKey),
    /// Tell the operator and the approvers of a task's approval.
    Notify(TaskKey),
    /// Export the last spans of a task that a command has ended.
    Trace(TaskKey),
    /// Check that an agent's backend can be reached, for `doctor`.
    Probe { tenant: Tenant, agent: AgentId },
    /// Fetch and store an issuer's keys. If that was done just now, only `doctor` has it `forced`.
    FetchKeys { tenant: Tenant, issuer: IssuerName, forced: bool },
}

/// What the sender of a new task's job knows, which saves the worker two reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JustCreated {
    #[serde(with = "record")]
    pub log: Log,
    /// When the task's revision of the configuration was last seen to be the current one.
    #[serde(with = "record")]
    pub config_read_at: Time,
}

impl Job {
    pub fn run(task: TaskKey) -> Self {
        Self::Run { task, new: None, reports: false }
    }

    /// The same job, for [`Invoker::call`].
    pub fn with_reports(mut self) -> Self {
        if let Self::Run { reports, .. } = &mut self {
            *reports = true;
        }
        self
    }
}

/// Why [`Invoker::call`] gives no reports.
#[derive(Debug)]
pub enum CallError {
    /// There is no room for another worker just now, and none was started.
    Throttled,
    /// A worker may have been started even so.
    Failed(ServiceError),
}

/// They come in order, and end when the worker does or when the connection breaks.
pub type Reports = BoxStream<'static, Report>;

/// What a worker tells its reader.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Report {
    /// The stored task has these entries after number `after`.
    Stored {
        after: Seq,
        #[serde(with = "record")]
        entries: Vec<Entry>,
        /// Unset if it is as last reported.
        #[serde(with = "record")]
        head: Option<Box<Head>>,
        write: WriteId,
    },
    /// The worker is about to store the task's end.
    Ending,
}
