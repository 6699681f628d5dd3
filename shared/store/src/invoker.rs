use std::sync::OnceLock;

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_lambda::Client;
use aws_sdk_lambda::primitives::Blob;
use aws_sdk_lambda::types::InvocationType;
use domain::{AgentId, Log, TaskKey, Tenant};
use protocol::Json;
use serde::{Deserialize, Serialize};

use crate::Error;

/// What the worker is invoked with.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Job {
    /// See to a task. `fresh` is the task as just stored, which saves the worker a read.
    Run { task: TaskKey, fresh: Option<Box<Log>> },
    /// Call a task's webhooks.
    Deliver(TaskKey),
    /// Check that an agent's backend can be reached, for `doctor`.
    Probe { tenant: Tenant, agent: AgentId },
}

impl Job {
    pub fn run(task: TaskKey) -> Self {
        Self::Run { task, fresh: None }
    }
}

/// Starts a worker without waiting for it. A job may arrive late, twice or never.
#[async_trait]
pub trait Invoker: Send + Sync {
    async fn invoke(&self, job: &Job) -> Result<(), Error>;
}

pub struct LambdaInvoker {
    config: SdkConfig,
    client: OnceLock<Client>,
    function: String,
}

impl LambdaInvoker {
    pub fn new(config: &SdkConfig, stack: &str) -> Self {
        Self {
            config: config.clone(),
            client: OnceLock::new(),
            function: format!("{stack}-worker"),
        }
    }
}

#[async_trait]
impl Invoker for LambdaInvoker {
    async fn invoke(&self, job: &Job) -> Result<(), Error> {
        let client = self.client.get_or_init(|| Client::new(&self.config));
        let invoke =
            client.invoke().function_name(&self.function).invocation_type(InvocationType::Event);
        let sent = invoke.payload(Blob::new(Json::of(job).as_str())).send().await;
        sent.map(drop).map_err(|error| Error::of_call("Invoke", &error))
    }
}
