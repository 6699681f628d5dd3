//! Who runs a command on a stack or on `dev`. No variable of theirs can change the answer.

use async_trait::async_trait;
use aws::SdkConfig;
use engine::ServiceError;
use engine::ports::OperatorName;
use tokio::sync::OnceCell;

/// The ARN of the credentials that sign the command's calls. Asking for it needs no permission.
pub(super) struct IamCaller {
    aws: SdkConfig,
    arn: OnceCell<String>,
}

impl IamCaller {
    pub(super) fn new(aws: &SdkConfig) -> Self {
        Self { aws: aws.clone(), arn: OnceCell::new() }
    }
}

#[async_trait]
impl OperatorName for IamCaller {
    async fn vouched_name(&self) -> Result<String, ServiceError> {
        let ask = async || {
            let caller = aws_sdk_sts::Client::new(&self.aws).get_caller_identity().send().await;
            let caller = caller.map_err(|error| aws::call_failed("GetCallerIdentity", error))?;
            caller
                .arn
                .ok_or_else(|| ServiceError::unavailable("STS does not say who the caller is"))
        };
        self.arn.get_or_try_init(ask).await.cloned()
    }
}

/// The account that the process runs as, which alone can read `dev`'s folder.
pub(super) struct LocalAccount;

#[async_trait]
impl OperatorName for LocalAccount {
    async fn vouched_name(&self) -> Result<String, ServiceError> {
        // A container may run as a user id that has no name.
        Ok(whoami::username().unwrap_or_else(|_| "of this machine".to_owned()))
    }
}
