//! `serve` in the test host's place: two servers on one database, behind a load balancer.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Weak};
use std::time::Duration;

use engine::ports::Table;
use engine::ports::table::{Condition, Item, ItemKey, Write};
use postgres::Postgres;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;

use super::{Process, cli, items};
use crate::database;

pub(crate) fn on_database<'a>(command: &'a mut Command, url: &str) -> &'a mut Command {
    command.env("A2A_GATEWAY_DATABASE", url).env("A2A_GATEWAY_SECRET_KEY", database::KEY)
}

/// One `serve`, on ports of its own choosing.
pub(crate) struct Server {
    pub(crate) process: Process,
    pub(crate) listen: String,
    pub(crate) admin: String,
}

impl Server {
    /// `serve` is `command` with its options. Several may share a `log`, if they start in turn.
    pub(crate) async fn start(serve: &mut Command, log: PathBuf) -> Self {
        let banners = |log: &str| -> Vec<Value> {
            let lines = log.lines().filter(|line| line.contains(r#""message":"serving""#));
            lines.filter_map(|line| serde_json::from_str(line).ok()).collect()
        };
        let earlier = banners(&std::fs::read_to_string(&log).unwrap_or_default()).len();
        serve.args(["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
        let mut process = Process::sharing_log(serve, log);
        // `eventually` would make a future that cannot be spawned.
        let banner = loop {
            assert_eq!(process.exit(), None);
            match banners(&process.log()).get(earlier) {
                Some(banner) => break banner.clone(),
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        };
        let [listen, admin] =
            ["listen", "admin"].map(|key| banner[key].as_str().unwrap().to_owned());
        Self { process, listen, admin }
    }

    pub(crate) async fn admin(&self, path: &str) -> (u16, String) {
        static HTTP: std::sync::LazyLock<reqwest::Client> = std::sync::LazyLock::new(|| {
            reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build().unwrap()
        });
        let response = HTTP.get(format!("http://{}/{path}", self.admin)).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    /// 0 for a series that has not begun.
    pub(crate) async fn metric(&self, series: &str) -> u64 {
        let (text, name) = (self.admin("metrics").await.1, format!("a2a_gateway_{series} "));
        text.lines().find_map(|line| line.strip_prefix(&name)).map_or(0, |it| it.parse().unwrap())
    }
}

pub(crate) struct Servers {
    pub(crate) url: String,
    pub(crate) database_url: String,
    pub(crate) database: Postgres,
    pub(crate) sql: tokio_postgres::Client,
    folder: PathBuf,
    aws: String,
    otlp_endpoint: Option<String>,
    /// Like Lambda's busy instances, a server that is replaced finishes its work.
    running: Mutex<Vec<Server>>,
    stopping: Mutex<Vec<Server>>,
    /// Where the load balancer sends connections, in turn.
    current: std::sync::Mutex<Vec<String>>,
}

impl Servers {
    /// Of the test host's `options`, a worker's time limit becomes a rolling restart that often.
    pub(super) async fn start(folder: &Path, aws: &str, options: &[&str]) -> Arc<Self> {
        let (front, database_url) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), database::create().await);
        let option = |name| Some(options.windows(2).find(|it| it[0] == name)?[1]);
        let servers = Arc::new(Self {
            url: format!("http://{}/", front.local_addr().unwrap()),
            database: database::open(&database_url).await,
            sql: database::connect(&database_url).await,
            database_url,
            folder: folder.to_owned(),
            aws: aws.to_owned(),
            otlp_endpoint: option("--otlp-endpoint").map(str::to_owned),
            running: Mutex::default(),
            stopping: Mutex::default(),
            current: Default::default(),
        });
        servers.replace(false).await;
        tokio::spawn(balance(front, Arc::downgrade(&servers)));
        if let Some(seconds) = option("--worker-timeout") {
            let (servers, every) =
                (Arc::downgrade(&servers), Duration::from_secs(seconds.parse().unwrap()));
            tokio::spawn(async move {
                while let ((), Some(servers)) = (tokio::time::sleep(every).await, servers.upgrade())
                {
                    servers.replace(true).await;
                }
            });
        }
        servers
    }

    /// Starts two servers with nothing cached, and stops the earlier ones that are idle, or `all`.
    async fn replace(&self, all: bool) {
        let (mut running, mut new) = (self.running.lock().await, Vec::new());
        for _ in 0..2 {
            let mut serve = cli(&self.folder);
            on_database(&mut serve, &self.database_url)
                .env("AWS_ENDPOINT_URL", &self.aws)
                // By default freed memory stays for a second, so a faster machine has a higher peak.
                .env("MIMALLOC_PURGE_DELAY", "0")
                .env("A2A_GATEWAY_TOPIC_ARN", "arn:aws:sns:us-east-1:000000000000:test")
                .envs(self.otlp_endpoint.as_ref().map(|it| ("OTEL_EXPORTER_OTLP_ENDPOINT", it)))
                .env("OTEL_BSP_SCHEDULE_DELAY", "100")
                .args(["serve", "--url", &self.url]);
            new.push(Server::start(&mut serve, self.folder.join("log")).await);
        }
        *self.current.lock().unwrap() = new.iter().map(|it| it.listen.clone()).collect();
        for old in std::mem::replace(&mut *running, new) {
            if all || old.metric("jobs").await + old.metric("connections").await == 0 {
                old.process.terminate();
                self.stopping.lock().await.push(old);
            } else {
                running.push(old);
            }
        }
    }

    pub(super) async fn order(&self, what: &str, body: Value) {
        if what == "recycle" {
            return self.replace(false).await;
        }
        assert_eq!(what, "fail", "list this test in lambda-only.txt");
        for (service, table) in [("dynamodb", "items"), ("secretsmanager", "secrets")] {
            let (working, failing) = (table.to_owned(), format!("hidden_{table}"));
            let fails = items(&body["services"]).contains(&json!(service));
            let (from, to) = if fails { (working, failing) } else { (failing, working) };
            let rename = format!("ALTER TABLE IF EXISTS a2a_gateway.{from} RENAME TO {to}");
            self.sql.batch_execute(&rename).await.unwrap();
        }
    }

    /// Without the servers' own records, which Lambda has no need of.
    pub(super) async fn stored(&self, prefix: &str) -> Vec<Value> {
        let sql = "SELECT pk, sk, due_at FROM a2a_gateway.items
            WHERE starts_with(pk, $1) AND pk NOT IN ('servers', 'gateway') ORDER BY pk, sk";
        let mut found = Vec::new();
        for row in self.sql.query(sql, &[&prefix]).await.unwrap() {
            let key = ItemKey { pk: row.get(0), sk: row.get(1) };
            let Some(Item { body, .. }) = self.database.get(&key).await.unwrap() else { continue };
            let mut item =
                json!({ "pk": { "S": key.pk }, "sk": { "S": key.sk }, "body": { "S": body } });
            if let Some(due) = row.get::<_, Option<i64>>(2) {
                item["dueAt"] = json!({ "N": due.to_string() });
            }
            found.push(item);
        }
        found
    }

    pub(super) async fn put_body(&self, item: &Value, body: String) {
        let [pk, sk] = ["pk", "sk"].map(|name| item[name]["S"].as_str().unwrap().to_owned());
        let stored = self.database.get(&ItemKey { pk, sk }).await.unwrap().unwrap();
        self.database
            .write(vec![Write::put(Item { body, ..stored }, Condition::None)])
            .await
            .unwrap();
    }

    pub(crate) async fn metric(&self, series: &str) -> u64 {
        let running = self.running.lock().await;
        futures_util::future::join_all(running.iter().map(|it| it.metric(series)))
            .await
            .iter()
            .sum()
    }

    pub(super) async fn pids(&self) -> Vec<u64> {
        self.running.lock().await.iter().map(|it| it.process.id().into()).collect()
    }
}

async fn balance(front: TcpListener, servers: Weak<Servers>) {
    for turn in 0.. {
        let (Ok((mut client, _)), Some(servers)) = (front.accept().await, servers.upgrade()) else {
            return;
        };
        let address = servers.current.lock().unwrap()[turn % 2].clone();
        tokio::spawn(async move {
            let mut server = TcpStream::connect(address).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        });
    }
}
