//! PostgreSQL behind the engine's ports, for `serve` and the commands that operate it.
//!
//! Each use is one call of a function in `schema/1.sql`. That takes one round trip, has its plan
//! cached, and leaves nothing on the connection, so a pooler in transaction mode can be in between.

mod admission;
mod jobs;
mod keys;
mod notices;
mod pool;
mod role;
mod schema;
mod secrets;
mod settings;
mod table;
mod tls;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use engine::ServiceError;
use tokio_postgres::Row;

use crate::keys::DataKeys;
pub use crate::keys::{KEY_VARIABLE, SecretKeys};
pub use crate::notices::Notices;
use crate::pool::{Parameter, Pool, Priority};
pub use crate::settings::Settings;

/// Why the database cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(
        "{KEY_VARIABLE} is not the key that this database is encrypted with; nothing was changed"
    )]
    WrongKey,
    #[error(
        "the database has tables of version {0}, and this release knows only {known}; upgrade a2a-gateway", known = schema::VERSION
    )]
    NewerTables(i32),
    #[error("to make the tables, the URL's role must own the database, or the schema a2a_gateway")]
    NotOwner(#[source] ServiceError),
    #[error(transparent)]
    Service(#[from] ServiceError),
}

/// One database: the table, the secrets, and the jobs that wait for a server.
pub struct Postgres {
    pool: Pool,
    keys: DataKeys,
    has_tables: AtomicBool,
}

impl Postgres {
    /// Connects and checks the key, and changes nothing. Until [`Self::migrate`] has made its
    /// tables, a database reads as empty.
    pub async fn open(settings: Settings, keys: SecretKeys) -> Result<Self, OpenError> {
        let (pool, keys) = (Pool::new(settings)?, DataKeys::new(keys));
        let connection = pool.connection().await?;
        // A pooler takes the connection although its database is down.
        let version = tokio::time::timeout(pool::TIMEOUT, schema::version(&**connection)).await;
        let has_tables = version.map_err(|late| ServiceError::transient("PostgreSQL", late))?? > 0;
        drop(connection);
        let database = Self { pool, keys, has_tables: has_tables.into() };
        if has_tables {
            database.load_keys().await?;
        }
        Ok(database)
    }

    pub fn has_tables(&self) -> bool {
        self.has_tables.load(Relaxed)
    }

    /// The server and the database, for people to read.
    pub fn name(&self) -> String {
        self.pool.settings.name()
    }

    async fn read(
        &self,
        priority: Priority,
        sql: &str,
        parameters: &[Parameter<'_>],
    ) -> Result<Vec<Row>, ServiceError> {
        if self.has_tables() {
            self.pool.query_with(priority, sql, parameters).await
        } else {
            Ok(Vec::new())
        }
    }
}
