//! `rekey`: changes the secret key of a database.

use anyhow::{Context, Result, ensure};
use postgres::KEY_VARIABLE;
use serde_json::json;

use crate::serve::Server;
use crate::target::Target;
use crate::terminal::OutputFormat;

pub(crate) async fn run(target: &Target, out: OutputFormat) -> Result<()> {
    let database = target.database().context("only a gateway with --database has a secret key")?;
    let (keys, servers) = (database.store.key_fingerprints(), Server::running(database).await?);
    let lacking = servers.iter().filter(|server| !server.keys.contains(&keys[0])).count();
    ensure!(
        lacking == 0,
        "{lacking} of {} running servers lack the new key, and could read nothing afterwards; first restart them with {KEY_VARIABLE}=NEW,OLD (one that was killed, or is in a restored backup, counts for 20 s)",
        servers.len()
    );
    ensure!(
        database.store.change_key().await?,
        "the database already has the first key; to change it, set {KEY_VARIABLE}=NEW,OLD"
    );
    out.show(&json!({ "changed": true }), |_| {
        format!("Only the new key opens the database now. Take the old one out of {KEY_VARIABLE}, but keep it with the backups made so far.")
    });
    Ok(())
}
