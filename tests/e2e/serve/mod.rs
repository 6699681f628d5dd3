//! What only `serve` has. These need PostgreSQL, and so run in `make test-postgres`.

mod database;
mod guards;
mod servers;

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// An empty database, on which a test starts what it likes.
struct Site {
    folder: TempDir,
    url: String,
    mock: Mock,
}

async fn output(command: &mut Command) -> Result<String, String> {
    let command = std::mem::replace(command, Command::new(""));
    stdout(tokio::process::Command::from(command).output().await.unwrap())
}

impl Site {
    async fn new() -> Self {
        let site = Self {
            folder: TempDir::new().unwrap(),
            url: crate::database::create().await,
            mock: Mock::start().await,
        };
        site.write_config(json!({}));
        site
    }

    /// The peer `ann`, who reaches `hermes` and by default `openai`.
    fn write_config(&self, settings: Value) {
        let url = |backend| format!("{}/{backend}", self.mock.url);
        let config = json!({
            "agents": {
                "openai": { "backend": "openai", "url": url("openai"), "model": "m", "apiKey": SECRET },
                "hermes": { "backend": "hermes", "url": url("hermes") },
            },
            "defaultAgent": "openai", "peers": { "ann": { "agents": ["hermes"] } }, "rateLimitPerMinute": 0,
        });
        std::fs::write(
            self.folder.path().join("gateway.json5"),
            merged(config, settings).to_string(),
        )
        .unwrap();
    }

    async fn applied(settings: Value) -> Self {
        let site = Self::new().await;
        site.write_config(settings);
        site.run(&["apply", "gateway.json5"]).await.unwrap();
        site
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = cli(self.folder.path());
        on_database(&mut command, &self.url).args(arguments);
        command
    }

    async fn run(&self, arguments: &[&str]) -> Result<String, String> {
        output(&mut self.command(arguments)).await
    }

    async fn start(&self, serve: &mut Command) -> Server {
        Server::start(serve, self.folder.path().join(uuid::Uuid::new_v4().to_string())).await
    }

    /// A server, and `ann` as she calls it.
    async fn serve(&self, options: &[&str]) -> (Server, Peer) {
        let server = self.start(self.command(&["serve"]).args(options)).await;
        let token = self.run(&["peer", "token", "ann"]).await.unwrap().trim().to_owned();
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let ann =
            Peer { http, base: format!("http://{}/", server.listen), token, headers: Vec::new() };
        (server, ann)
    }

    async fn count(&self, rows: &str) -> i64 {
        let sql = crate::database::connect(&self.url).await;
        sql.query_one(&format!("SELECT count(*) FROM {rows}"), &[]).await.unwrap().get(0)
    }
}
