//! Who runs a command, as the database has authenticated them.

use async_trait::async_trait;
use engine::ServiceError;
use engine::ports::OperatorName;

use crate::Postgres;
use crate::pool::{column, only};

#[async_trait]
impl OperatorName for Postgres {
    /// The role that logged in, whichever it has since become with `SET ROLE`.
    async fn vouched_name(&self) -> Result<String, ServiceError> {
        column(&only(self.pool.query("SELECT session_user::text", &[]).await?)?, 0)
    }
}
