//! The connections, and how long a statement may take on one.

use std::time::Duration;

use deadpool_postgres::{Manager, Object, PoolError, Runtime};
use engine::ServiceError;
use tokio::time::timeout;
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::admission::Admission;
use crate::{Settings, tls};

/// For a free connection, and then for the statement.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

/// Each waits for connections apart from the other.
#[derive(Clone, Copy)]
pub(crate) enum Priority {
    /// Reads of one item or secret, and notices. If a backlog held these up, tokens could not be
    /// checked and every task would be polled.
    High,
    Normal,
}

pub(crate) struct Pool {
    pub(crate) settings: Settings,
    pub(crate) tls: MakeRustlsConnect,
    connections: deadpool_postgres::Pool,
    admissions: [Admission; 2],
}

impl Pool {
    pub(crate) fn new(settings: Settings) -> Result<Self, ServiceError> {
        let tls = tls::connector(&settings.tls)?;
        // The client's own timeout ends with the TCP handshake.
        let to_connect = settings
            .config
            .get_connect_timeout()
            .map(|each| *each * settings.config.get_hosts().len().max(1) as u32);
        let connections =
            deadpool_postgres::Pool::builder(Manager::new(settings.config.clone(), tls.clone()))
                .max_size(settings.connections)
                .runtime(Runtime::Tokio1)
                .wait_timeout(Some(TIMEOUT))
                .create_timeout(to_connect)
                .build();
        let connections =
            connections.map_err(|error| ServiceError::permanent("PostgreSQL", error))?;
        let admissions = [settings.connections; 2].map(Admission::new);
        Ok(Self { settings, tls, connections, admissions })
    }

    pub(crate) async fn connection(&self) -> Result<Object, ServiceError> {
        let what = || format!("no connection to PostgreSQL at {}", self.settings.name());
        self.connections.get().await.map_err(|error| match error {
            PoolError::Backend(error) => ServiceError::transient(what(), error),
            error => ServiceError::transient(what(), error),
        })
    }

    pub(crate) async fn query(
        &self,
        sql: &str,
        parameters: &[Parameter<'_>],
    ) -> Result<Vec<Row>, ServiceError> {
        self.query_with(Priority::Normal, sql, parameters).await
    }

    /// One statement, in a transaction of its own.
    pub(crate) async fn query_with(
        &self,
        priority: Priority,
        sql: &str,
        parameters: &[Parameter<'_>],
    ) -> Result<Vec<Row>, ServiceError> {
        let admission = &self.admissions[priority as usize];
        let _permit = admission.wait().await?;
        let connection = self.connection().await?;
        let rows = match timeout(TIMEOUT, connection.query_typed(sql, parameters)).await {
            Ok(rows) => rows.inspect(|_| admission.count_answer()).map_err(failed),
            Err(_) => {
                // Otherwise, statements that wait for a lock would use up the server's connections.
                let (statement, tls) = (connection.cancel_token(), self.tls.clone());
                tokio::spawn(timeout(TIMEOUT, async move { statement.cancel_query(tls).await }));
                Err(ServiceError::unavailable("PostgreSQL did not answer in time"))
            }
        };
        // The connection may lead nowhere, or to a server that has become a standby.
        rows.inspect_err(|_| drop(Object::take(connection)))
    }
}

/// All but bad data may heal: a restart, a failover, a full disk or a changed password. So a run that
/// has its answer keeps trying.
pub(crate) fn failed(error: tokio_postgres::Error) -> ServiceError {
    match error.code().map(|code| code.code()) {
        Some("40001" | "40P01") => ServiceError::Conflict,
        Some(code) if code.starts_with("22") => ServiceError::permanent("PostgreSQL", error),
        _ => ServiceError::transient("PostgreSQL", error),
    }
}

/// A column of a row. It has another type only if the tables were changed by hand.
pub(crate) fn column<'a, T: tokio_postgres::types::FromSql<'a>>(
    row: &'a Row,
    index: usize,
) -> Result<T, ServiceError> {
    row.try_get(index).map_err(ServiceError::unreadable)
}

/// The one row of a statement that always has one.
pub(crate) fn only(rows: Vec<Row>) -> Result<Row, ServiceError> {
    rows.into_iter().next().ok_or_else(|| ServiceError::unreadable("a function returned no row"))
}

/// For a time or a count, whose highest value means no limit.
pub(crate) fn bigint(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
