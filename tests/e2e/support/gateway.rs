//! A gateway of its own for each test, configured through the real command line.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Arc, Mutex};

use aws::SecretsManager;
use engine::ports::{SecretWriter, Secrets};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::HOST;
use super::servers::{Servers, on_database};
use super::{Mock, Peer, Process, cli, eventually, items, merged, stdout};

pub(crate) struct Gateway {
    pub(crate) process: Process,
    pub(crate) folder: TempDir,
    pub(crate) mock: Mock,
    pub(crate) url: String,
    pub(crate) aws: String,
    pub(crate) http: reqwest::Client,
    /// Set if `serve` runs it. The test host is then only its AWS, for `lambda` agents and notices.
    pub(crate) servers: Option<Arc<Servers>>,
    tokens: Mutex<BTreeMap<(String, String), String>>,
}

impl Gateway {
    /// A host with nothing applied.
    pub(crate) async fn bare(options: &[&str]) -> Self {
        let (folder, mock) = (TempDir::new().unwrap(), Mock::start().await);
        let relay = format!("agent={} {}/lambda", env!("CARGO_BIN_EXE_relay-function"), mock.url);
        let process = Process::spawn(
            Command::new(HOST).args(["--function", &relay]).args(options),
            folder.path().join("log"),
        );
        let banner: Value = serde_json::from_str(&process.line_with("\"stack\"").await).unwrap();
        let [url, aws] = ["url", "aws"].map(|key| banner[key].as_str().unwrap().to_owned());
        let mut http = reqwest::Client::builder().no_proxy();
        let mut servers = None;
        if std::env::var_os("TEST_POSTGRES").is_some() {
            servers = Some(Servers::start(folder.path(), &aws, options).await);
            // Each request then finds the servers that are current.
            http = http.pool_max_idle_per_host(0);
        }
        let (url, http) =
            (servers.as_ref().map_or(url, |it| it.url.clone()), http.build().unwrap());
        Self { process, folder, mock, url, aws, http, servers, tokens: Mutex::default() }
    }

    /// [`Self::usual`] with `settings` over it.
    pub(crate) async fn with(settings: Value) -> Self {
        let gateway = Self::bare(&[]).await;
        gateway.apply("default", settings).await;
        gateway
    }

    /// Peers `ann` and `bob`, who reach an agent for each backend, named after it.
    pub(crate) fn usual(&self) -> Value {
        let server = |backend: &str, more| {
            merged(
                json!({ "backend": backend, "url": format!("{}/{backend}", self.mock.url), "headers": { "x-key": super::SECRET } }),
                more,
            )
        };
        let agents = json!({
            "echo": { "backend": "echo" },
            "openai": server("openai", json!({ "model": "m", "apiKey": super::SECRET, "images": true })),
            "hermes": server("hermes", json!({ "shared": true })),
            "openclaw": server("openclaw", json!({ "shared": true })),
            "langgraph": server("langgraph", json!({})),
            "crewai": server("crewai", json!({})),
            "crewai-clients": server("crewai", json!({ "url": format!("{}/crewai-clients", self.mock.url) })),
            "lambda": { "backend": "lambda", "function": "agent" },
            "a2a": { "backend": "a2a", "peer": "far" },
        });
        let peer = json!({ "agents": agents.as_object().unwrap().keys().collect::<Vec<_>>(), "webhooks": [self.mock.url] });
        let peers = json!({
            "ann": merged(peer.clone(), json!({ "mayApprove": ["hermes"] })), "bob": peer,
            "far": { "inbound": false, "url": format!("{}/a2a", self.mock.url), "outboundToken": super::SECRET },
        });
        json!({ "agents": agents, "peers": peers, "defaultAgent": "openai", "rateLimitPerMinute": 0 })
    }

    /// Applies, and drops the idle instances so that the change shows at once.
    pub(crate) async fn apply(&self, tenant: &str, settings: Value) -> Value {
        std::fs::write(
            self.folder.path().join("gateway.json5"),
            merged(self.usual(), settings).to_string(),
        )
        .unwrap();
        let applied = self.json(&["--tenant", tenant, "apply", "gateway.json5", "--yes"]).await;
        for (peer, token) in applied["tokens"].as_object().unwrap() {
            self.tokens
                .lock()
                .unwrap()
                .insert((tenant.to_owned(), peer.clone()), token.as_str().unwrap().to_owned());
        }
        self.order("recycle", json!({})).await;
        applied
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = cli(self.folder.path());
        match &self.servers {
            Some(servers) => on_database(&mut command, &servers.database_url),
            None => command.args(["--stack", "test"]),
        };
        command.env("AWS_ENDPOINT_URL", &self.aws).args(arguments);
        command
    }

    pub(crate) async fn run(&self, arguments: &[&str]) -> Result<String, String> {
        stdout(tokio::process::Command::from(self.command(arguments)).output().await.unwrap())
    }

    /// Standard output and standard error, whatever the exit code.
    pub(crate) async fn printed(&self, arguments: &[&str]) -> [String; 2] {
        let output = tokio::process::Command::from(self.command(arguments)).output().await.unwrap();
        [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap())
    }

    /// All of `tasks list`, by the options that each page names for the next.
    pub(crate) async fn tasks_page_by_page(&self, limit: &str) -> Vec<Value> {
        let (mut tasks, mut next) = (Vec::new(), String::new());
        loop {
            let list = ["tasks", "list", "--json", "--limit", limit].into_iter();
            let [page, note] =
                self.printed(&Vec::from_iter(list.chain(next.split_whitespace()))).await;
            tasks.extend(serde_json::from_str::<Vec<Value>>(&page).unwrap());
            let Some((_, options)) = note.split_once(", add ") else { return tasks };
            assert_ne!(options, next, "the same page again");
            next = options.to_owned();
        }
    }

    /// Whom STS or PostgreSQL takes the commands to come from. Their `USER` says otherwise.
    pub(crate) async fn operator(&self) -> String {
        let name = match &self.servers {
            Some(servers) => {
                servers.sql.query_one("SELECT session_user::text", &[]).await.unwrap().get(0)
            }
            None => "arn:aws:iam::000000000000:user/test".to_owned(),
        };
        format!("operator {name}")
    }

    /// What `doctor` prints, whether or not all of it passes.
    pub(crate) async fn findings(&self) -> String {
        let [findings, _] = self.printed(&["doctor"]).await;
        findings
    }

    /// What `check-token` prints for this input, whether or not it is accepted.
    pub(crate) async fn check_token(&self, input: &str) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, input).unwrap();
        let mut command = tokio::process::Command::from(self.command(&["check-token"]));
        let output = command.stdin(file.reopen().unwrap()).output().await.unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.success(), printed.starts_with("Accepted"), "{printed}");
        printed
    }

    pub(crate) async fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat()).await.unwrap()).unwrap()
    }

    /// The task as the operator sees it.
    pub(crate) async fn shown(&self, task: &Value) -> Value {
        self.json(&["tasks", "show", task["id"].as_str().unwrap()]).await
    }

    /// The approval that waits, once there is one.
    pub(crate) async fn approval(&self) -> Value {
        eventually("an approval", async || self.json(&["approvals", "list"]).await.get(0).cloned())
            .await
    }

    /// Approves or denies the approval that waits, and returns it.
    pub(crate) async fn decide(&self, verb: &str) -> Value {
        let approval = self.approval().await;
        self.json(&["approvals", verb, approval["approvalId"].as_str().unwrap()]).await
    }

    pub(crate) fn peer(&self, name: &str) -> Peer {
        self.peer_of("default", name)
    }

    pub(crate) fn peer_of(&self, tenant: &str, name: &str) -> Peer {
        let token = self
            .tokens
            .lock()
            .unwrap()
            .get(&(tenant.to_owned(), name.to_owned()))
            .cloned()
            .unwrap_or_default();
        let base =
            if tenant == "default" { self.url.clone() } else { format!("{}t/{tenant}/", self.url) };
        Peer { http: self.http.clone(), base, token, headers: Vec::new() }
    }

    /// One of the host's records.
    pub(crate) async fn record(&self, what: &str) -> Vec<Value> {
        self.http
            .get(format!("{}/_host/{what}", self.aws))
            .send()
            .await
            .unwrap()
            .json()
            .await
            .unwrap()
    }

    pub(crate) async fn order(&self, what: &str, body: Value) {
        if let Some(servers) = &self.servers {
            return servers.order(what, body).await;
        }
        self.http
            .post(format!("{}/_host/{what}", self.aws))
            .json(&body)
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap();
    }

    /// Calls DynamoDB or Secrets Manager, as the AWS command line would.
    pub(crate) async fn aws_call(&self, target: &str, body: Value) -> Value {
        let response = self
            .http
            .post(&self.aws)
            .header("x-amz-target", target)
            .json(&body)
            .send()
            .await
            .unwrap();
        response.error_for_status().unwrap().json().await.unwrap()
    }

    fn secrets_manager(&self) -> SecretsManager {
        SecretsManager::new(&aws::emulator_config(&self.aws, "test"), "test")
    }

    pub(crate) async fn has_secret(&self, name: &str) -> bool {
        match &self.servers {
            Some(servers) => Secrets::get(&servers.database, name).await,
            None => self.secrets_manager().get(name).await,
        }
        .unwrap()
        .is_some()
    }

    /// Behind the gateway's back.
    pub(crate) async fn put_secret(&self, name: &str, value: &str) {
        match &self.servers {
            Some(servers) => servers.database.put(name, value).await,
            None => self.secrets_manager().put(name, value).await,
        }
        .unwrap()
    }

    pub(crate) async fn make_unreadable(&self, secret: &str) {
        let Some(servers) = &self.servers else {
            return self.put_secret(secret, "undecryptable").await;
        };
        let damage = "UPDATE a2a_gateway.secrets SET encrypted = 'x' || encrypted WHERE name = $1";
        servers.sql.execute(damage, &[&secret]).await.unwrap();
    }

    /// Replaces the body of one of [`Self::stored`].
    pub(crate) async fn put_body(&self, mut item: Value, body: String) {
        if let Some(servers) = &self.servers {
            return servers.put_body(&item, body).await;
        }
        item["body"]["S"] = json!(body);
        self.aws_call("DynamoDB_20120810.PutItem", json!({ "TableName": "test", "Item": item }))
            .await;
    }

    /// The stored items whose partition key starts with `prefix`, in DynamoDB's form.
    pub(crate) async fn stored(&self, prefix: &str) -> Vec<Value> {
        if let Some(servers) = &self.servers {
            return servers.stored(prefix).await;
        }
        let (mut found, mut scan) = (Vec::new(), json!({ "TableName": "test" }));
        loop {
            let page = self.aws_call("DynamoDB_20120810.Scan", scan.clone()).await;
            let is_wanted = |item: &&Value| item["pk"]["S"].as_str().unwrap().starts_with(prefix);
            found.extend(items(&page["Items"]).iter().filter(is_wanted).cloned());
            let Some(last) = page.get("LastEvaluatedKey") else { return found };
            scan["ExclusiveStartKey"] = last.clone();
        }
    }

    /// By the metrics.
    pub(crate) async fn failed_tasks(&self) -> u64 {
        match &self.servers {
            Some(servers) => servers.metric("tasks_failed_total").await,
            None => self.process.log().matches(r#""TasksFailed":1"#).count() as u64,
        }
    }

    /// Waits until every task is settled and every webhook served.
    pub(crate) async fn until_nothing_is_owed(&self) {
        let is_idle = |items: Vec<Value>| items.iter().all(|item| item.get("dueAt").is_none());
        eventually("the last task", async || is_idle(self.stored("").await).then_some(())).await
    }

    /// The read and write units that the functions spend during `work`.
    pub(crate) async fn units<T>(&self, work: impl Future<Output = T>) -> (f64, f64, T) {
        self.record("calls").await;
        let result = work.await;
        let calls = self.record("calls").await;
        let sum = |units: &str| calls.iter().map(|call| call[units].as_f64().unwrap()).sum();
        (sum("readUnits"), sum("writeUnits"), result)
    }

    /// Fails if any instance or server has had more memory than the smallest function has.
    pub(crate) async fn assert_fits_in_128_mib(&self) {
        let peak = |pid: u64| {
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()
        };
        let pids = match &self.servers {
            Some(servers) => servers.pids().await,
            None => {
                self.record("instances").await.iter().filter_map(|it| it["pid"].as_u64()).collect()
            }
        };
        assert!(
            self.record("invocations").await.iter().all(|it| it["ok"] == true),
            "an instance has died"
        );
        let peaks = pids.into_iter().map(|it| peak(it).expect("it is alive") / 1024);
        let highest = peaks.max().expect("one is alive");
        assert!(highest < 128, "a process has had {highest} MiB");
    }
}
