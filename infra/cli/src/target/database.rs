//! A gateway that `serve` runs, which commands reach through its database.

use std::env::var;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use engine::ports::Ports;
use postgres::{KEY_VARIABLE, Notices, Postgres, Settings};

#[derive(Clone)]
pub(crate) struct Database {
    pub(crate) store: Arc<Postgres>,
    pub(crate) notices: Arc<Notices>,
}

impl Database {
    /// Checks the secret key, and changes nothing.
    pub(crate) async fn open(url: &str) -> Result<Self> {
        let settings: Settings =
            url.parse().map_err(|problem| anyhow!("the database's URL: {problem}"))?;
        let keys = var(KEY_VARIABLE).ok().filter(|keys| !keys.trim().is_empty()).with_context(|| {
            format!("{KEY_VARIABLE} is not set; for a new database, make one with `openssl rand -hex 32`, and keep it")
        })?;
        let keys = keys.parse().map_err(|problem| anyhow!("{KEY_VARIABLE}: {problem}"))?;
        let store =
            Arc::new(Postgres::open(settings.or_password(var("PGPASSWORD").ok()), keys).await?);
        Ok(Self { notices: Notices::start(store.clone()), store })
    }

    pub(crate) fn ensure_tables(&self) -> Result<()> {
        ensure!(
            self.store.has_tables(),
            "the database {} has no gateway yet; `a2a-gateway apply FILE` makes its tables",
            self.store.name()
        );
        Ok(())
    }

    /// Its invoker leaves each job for a server.
    pub(crate) fn ports(&self) -> Ports {
        Ports {
            secrets: self.store.clone(),
            invoker: self.store.clone(),
            changes: Some(Arc::new(self.notices.watchers.clone())),
            ..Ports::with_table(self.store.clone())
        }
    }
}
