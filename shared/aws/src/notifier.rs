//! [`Notifier`] on an SNS topic.

use async_trait::async_trait;
use domain::Head;
use engine::ServiceError;
use engine::ports::Notifier;

use crate::{SdkConfig, call_failed};

/// Publishes to the operator's topic.
pub struct SnsNotifier {
    pub config: SdkConfig,
    pub topic_arn: String,
    /// The command line with the options that choose this gateway.
    pub command: String,
}

#[async_trait]
impl Notifier for SnsNotifier {
    async fn approval_waits(&self, task: &Head, approval: &str) -> Result<(), ServiceError> {
        // The request itself stays out of mailboxes.
        let message = format!(
            "Agent {} waits for approval {approval} on a task of peer {}.\n\n\
             {} --tenant {} approvals list",
            task.agent, task.owner.peer, self.command, task.owner.tenant,
        );
        let publish = aws_sdk_sns::Client::new(&self.config).publish().topic_arn(&self.topic_arn);
        let sent = publish.subject("a2a-gateway: an approval waits").message(message).send().await;
        sent.map(drop).map_err(|error| call_failed("Publish", error))
    }
}
