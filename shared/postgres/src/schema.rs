//! Makes the tables, and brings those of an earlier release up to date.

use std::sync::atomic::Ordering::Relaxed;

use deadpool_postgres::{Object, Transaction};
use engine::ServiceError;
use tokio_postgres::error::SqlState;
use tokio_postgres::{GenericClient, IsolationLevel};

use crate::pool::{column, failed, only};
use crate::{OpenError, Postgres};

/// A released one is never edited. Servers of the release before must work on after each.
const MIGRATIONS: [&str; 1] = [include_str!("schema/1.sql")];
pub(crate) const VERSION: i32 = MIGRATIONS.len() as i32;

/// A transaction that is the only one to change the tables or the keys, and sees all earlier ones.
pub(crate) async fn lock(connection: &mut Object) -> Result<Transaction<'_>, ServiceError> {
    let transaction = connection.build_transaction().isolation_level(IsolationLevel::ReadCommitted);
    let transaction = transaction.start().await.map_err(failed)?;
    // The number spells `a2a-gate`.
    transaction
        .batch_execute("SELECT pg_advisory_xact_lock(7003767218150405221)")
        .await
        .map_err(failed)?;
    Ok(transaction)
}

/// 0 if there are no tables.
pub(crate) async fn version(client: &impl GenericClient) -> Result<i32, OpenError> {
    let exists =
        "SELECT FROM pg_tables WHERE schemaname = 'a2a_gateway' AND tablename = 'migrations'";
    if client.query_typed(exists, &[]).await.map_err(failed)?.is_empty() {
        return Ok(0);
    }
    let newest = client.query_typed("SELECT max(version) FROM a2a_gateway.migrations", &[]).await;
    match column(&only(newest.map_err(failed)?)?, 0)? {
        version @ ..=VERSION => Ok(version),
        newer => Err(OpenError::NewerTables(newer)),
    }
}

impl Postgres {
    /// All in one transaction, which waits for any other that does the same.
    pub async fn migrate(&self) -> Result<(), OpenError> {
        let mut connection = self.pool.connection().await?;
        let transaction = lock(&mut connection).await?;
        let found = version(&*transaction).await?;
        for (version, sql) in (1..).zip(MIGRATIONS).skip(found as usize) {
            let record =
                format!("{sql}; INSERT INTO a2a_gateway.migrations (version) VALUES ({version})");
            transaction.batch_execute(&record).await.map_err(|error| match error.code() {
                Some(&SqlState::INSUFFICIENT_PRIVILEGE) => OpenError::NotOwner(failed(error)),
                _ => failed(error).into(),
            })?;
        }
        match found {
            0 => self.keys.add(&*transaction).await?,
            _ => drop(self.keys.read(&*transaction).await?),
        }
        transaction.commit().await.map_err(failed)?;
        drop(connection);
        self.has_tables.store(true, Relaxed);
        self.load_keys().await
    }
}
