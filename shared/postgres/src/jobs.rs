//! [`Invoker`] for a process that runs no task itself: it leaves its jobs for any server to take.

use async_trait::async_trait;
use engine::ServiceError;
use engine::ports::{CallError, Invoker, Job, Reports};
use tokio_postgres::types::Type;

use crate::Postgres;
use crate::notices::JOBS_WAIT;
use crate::pool::column;

impl Postgres {
    /// Leaves `job`, which must hold no secret, for one server. If a crash loses it, the sweep finds the work.
    pub async fn leave_job(&self, job: &str) -> Result<(), ServiceError> {
        let sql = "WITH job AS (INSERT INTO a2a_gateway.jobs (job) VALUES ($1)) SELECT a2a_gateway.notify(ARRAY[$2])";
        self.pool.query(sql, &[(&job, Type::TEXT), (&JOBS_WAIT, Type::TEXT)]).await.map(drop)
    }

    /// The oldest few, so that several servers share a backlog.
    pub async fn take_jobs(&self) -> Result<Vec<String>, ServiceError> {
        let sql = "DELETE FROM a2a_gateway.jobs WHERE id = ANY (ARRAY(
            SELECT id FROM a2a_gateway.jobs ORDER BY id LIMIT 20 FOR UPDATE SKIP LOCKED)) RETURNING job";
        self.pool.query(sql, &[]).await?.iter().map(|row| column(row, 0)).collect()
    }
}

#[async_trait]
impl Invoker for Postgres {
    async fn invoke(&self, job: &Job) -> Result<(), ServiceError> {
        // A new task's job holds the peer's message.
        let job = match job {
            Job::Run { task, .. } => &Job::run(task.clone()),
            other => other,
        };
        self.leave_job(&serde_json::to_string(job)?).await
    }

    async fn call(&self, _: &Job) -> Result<Reports, CallError> {
        Err(CallError::Failed(ServiceError::unavailable("the task runs on another server")))
    }
}
