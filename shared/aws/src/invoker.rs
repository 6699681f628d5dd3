//! [`Invoker`] on Lambda's async invoke.

use std::sync::OnceLock;

use async_trait::async_trait;
use aws_sdk_lambda::Client;
use aws_sdk_lambda::primitives::Blob;
use aws_sdk_lambda::types::InvocationType;
use engine::ServiceError;
use engine::ports::{Invoker, Job};
use protocol::Json;

use crate::{SdkConfig, call_failed};

/// Invokes a stack's worker function. Many requests wake none, so the client is built when needed.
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
    async fn invoke(&self, job: &Job) -> Result<(), ServiceError> {
        let client = self.client.get_or_init(|| Client::new(&self.config));
        let invoke =
            client.invoke().function_name(&self.function).invocation_type(InvocationType::Event);
        let sent = invoke.payload(Blob::new(Json::of(job).as_str())).send().await;
        sent.map(drop).map_err(|error| call_failed("Invoke", error))
    }
}
