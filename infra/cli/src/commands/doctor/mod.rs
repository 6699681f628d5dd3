//! Tries each link between a peer and an agent, and says what to fix.

mod deep;

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use domain::approver;
use domain::config::{TenantConfig, is_loopback};
use domain::run::RunEvent;
use domain::text::list;
use domain::{AgentId, IssuerName, PeerName, TaskId, TaskKey};
use engine::control::Operator;
use engine::ports::Job;
use serde::Serialize;
use serde_json::{Value, json};

use super::send::{Address, Destination};
use crate::serve::Server;
use crate::target::{Database, Platform, Stack, Target};
use crate::terminal::{self, OutputFormat};

/// A waiting send holds two of Lambda's slots, and new accounts may have only ten.
const LEAST_CONCURRENCY: i32 = 50;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const TASK_TIMEOUT: Duration = Duration::from_secs(120);
const TEST_MESSAGE: &str = "This is a connection test. Answer with one word.";

#[derive(Serialize)]
struct Finding {
    check: String,
    ok: bool,
    detail: String,
}

struct Doctor<'a> {
    target: &'a Target,
    base_url: String,
    peer: Option<PeerName>,
    http: reqwest::Client,
}

pub(crate) async fn run(
    target: &Target,
    peer: Option<PeerName>,
    deep: bool,
    out: OutputFormat,
) -> Result<()> {
    let config = target.operator.config().await?;
    let doctor = Doctor { target, base_url: target.base_url(&config), peer, http: target.http()? };
    let mut findings = Vec::new();
    let mut report = |check: &str, outcome: Result<String>| {
        let (ok, detail) =
            outcome.map_or_else(|error| (false, format!("{error:#}")), |detail| (true, detail));
        if !out.json {
            terminal::line(format!("{}  {check}: {detail}", if ok { "ok  " } else { "FAIL" }));
        }
        findings.push(Finding { check: check.to_owned(), ok, detail });
    };
    let (platform, capacity) = match &target.platform {
        Platform::Lambda(stack) => ("concurrency", concurrency(stack).await),
        Platform::Servers(database) => ("servers", servers(database).await),
    };
    // With no server, every other check would fail for the same reason.
    if capacity.is_err() && target.database().is_some() {
        report(platform, capacity);
    } else {
        report("card", doctor.card(&config).await);
        // The gateway cannot make a JWT, so without a static token it cannot call itself.
        let can_send = !config.takes_only_jwts || doctor.peer.is_some();
        if can_send {
            report("token", doctor.token().await);
        }
        for name in config.issuers.keys() {
            report(&format!("issuer {name}"), doctor.issuer(name).await);
        }
        for id in config.agents.keys() {
            report(&format!("agent {id}"), doctor.backend(id).await);
        }
        if !config.approvers.is_empty() && target.database().is_some() {
            report("approvers", doctor.links(&config));
        }
        report(platform, capacity);
        if can_send {
            report("task", doctor.task().await);
        } else {
            terminal::note(
                "No peer has a static token, so no task was sent. Try a JWT with `check-token`.",
            );
        }
        if deep {
            deep::run(target, &mut report).await?;
        }
    }

    if out.json {
        out.show(&findings, |_| String::new());
    }
    let failed = findings.iter().filter(|finding| !finding.ok).count();
    ensure!(failed == 0, "{failed} of {} checks failed", findings.len());
    Ok(())
}

impl Doctor<'_> {
    async fn card(&self, config: &TenantConfig) -> Result<String> {
        ensure!(config.enabled, "the config says `enabled: false`, so there is no card");
        let url = format!("{}.well-known/agent-card.json", self.base_url);
        let advice = match config.advertised_url {
            Some(_) => "check that advertisedUrl leads to this gateway",
            None if self.target.has_functions() => "check the agent-card function's log",
            None => "check that the server runs, and that its --url leads to it",
        };
        let fetch = async {
            self.http
                .get(&url)
                .timeout(REQUEST_TIMEOUT)
                .send()
                .await?
                .error_for_status()?
                .json::<Value>()
                .await
        };
        let card = fetch.await.with_context(|| format!("cannot fetch {url}; {advice}"))?;
        let (named, expected) =
            (&card["supportedInterfaces"][0]["url"], format!("{}a2a/v1", self.base_url));
        let advice = match config.sign_cards {
            true => "a signed card keeps its URL until the next apply",
            false => "set advertisedUrl, or wait 30 s after an apply",
        };
        ensure!(*named == *expected, "it names {named}, not {expected}; {advice}");
        Ok(url)
    }

    /// A server without --url knows only the address that it listens on.
    fn links(&self, config: &TenantConfig) -> Result<String> {
        let own_url = self.target.deployment.setting("URL").unwrap_or_default();
        let base = approver::base_url(&self.target.operator.tenant, config, own_url);
        ensure!(
            base.parse().is_ok_and(|url| !is_loopback(&url)),
            "their links lead to {base}, which only this machine reaches; start `serve` with --url"
        );
        Ok(format!("their links lead to {base}"))
    }

    async fn token(&self) -> Result<String> {
        let peer = self.target.operator.peer_with_token(self.peer.as_ref()).await?.name;
        let request = self
            .http
            .post(format!("{}a2a/v1", self.target.own_url()))
            .bearer_auth(self.target.operator.token(&peer).await?.reveal());
        let response = request
            .timeout(REQUEST_TIMEOUT)
            .json(&json!({ "jsonrpc": "2.0", "id": 1, "method": "GetExtendedAgentCard" }))
            .send()
            .await;
        match response.context("the endpoint cannot be reached")?.status().as_u16() {
            200 => Ok(format!("the token of {peer} is accepted")),
            401 => bail!("the token of {peer} is refused; wait 30 s after a change, or rotate it"),
            429 => bail!("{peer} has used up its rate limit; try --as with another peer"),
            status => bail!(
                "the endpoint answers HTTP {status}; {}",
                advice(self.target, "check the ingress function's log")
            ),
        }
    }

    /// The worker does the asking, since it is the worker's network and keys that matter.
    async fn backend(&self, agent: &AgentId) -> Result<String> {
        let job = Job::Probe { tenant: self.target.operator.tenant.clone(), agent: agent.clone() };
        match self.target.ask_worker(&job).await?.problem {
            Some(problem) if problem.starts_with(backends::UNTRUSTED_CERTIFICATE) => {
                bail!("{problem} For a private CA or a self-signed certificate, set caFile.")
            }
            Some(problem) => bail!(problem),
            None => Ok("the worker reaches it".to_owned()),
        }
    }

    async fn issuer(&self, issuer: &IssuerName) -> Result<String> {
        let (tenant, issuer) = (self.target.operator.tenant.clone(), issuer.clone());
        match self
            .target
            .ask_worker(&Job::FetchKeys { tenant, issuer, forced: true })
            .await?
            .problem
        {
            Some(problem) => bail!(problem),
            None => Ok("the worker gets its keys".to_owned()),
        }
    }

    async fn task(&self) -> Result<String> {
        let address = Address { peer: self.peer.clone(), ..Address::default() };
        let (destination, id) =
            (Destination::gateway(self.target, &address).await?, OnceLock::new());
        let exchange = destination.exchange(TEST_MESSAGE, None, |event| {
            if let RunEvent::Started(run) = event {
                _ = backends::a2a_task_id(run).and_then(|it| it.parse().ok()).map(|it| id.set(it));
            }
        });
        let (ended, is_late) = tokio::select! {
            sent = exchange => (Some(sent?).filter(|it| it.state != "input-required"), false),
            () = self.until_paused(&id) => (None, false),
            () = tokio::time::sleep(TASK_TIMEOUT) => (None, true),
        };
        let Some(mut sent) = ended else {
            // It would otherwise wait, or run, in a peer's name.
            let id = id.get().context("no task began in two minutes")?;
            self.cancel(*id).await?;
            ensure!(!is_late, "task {id} had no answer in two minutes, so it was canceled");
            return Ok(format!(
                "task {id} reached the agent, which paused for an answer or an approval, so it was canceled"
            ));
        };
        self.target.explain(&mut sent).await;
        let id = sent.id.unwrap_or_default();
        ensure!(
            sent.state == "completed",
            "task {id} is {}: {}",
            sent.state,
            sent.message.unwrap_or_default()
        );
        Ok(format!("task {id} completed"))
    }

    /// A peer is not told of an approval that the operator decides, so this reads the store.
    async fn until_paused(&self, id: &OnceLock<TaskId>) {
        let Operator { engine, tenant, .. } = &self.target.operator;
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            if let Some(&id) = id.get()
                && let Ok(Some(task)) = engine
                    .store
                    .tasks
                    .head(&TaskKey { tenant: tenant.clone(), id }, engine.now())
                    .await
                && task.pause().is_some()
            {
                return;
            }
        }
    }

    async fn cancel(&self, id: TaskId) -> Result<()> {
        let cancel = async {
            self.target.ensure_format_is_read().await?;
            anyhow::Ok(self.target.operator.cancel(id).await?)
        };
        cancel
            .await
            .map(drop)
            .with_context(|| format!("task {id} has not finished, and was not canceled"))
    }
}

/// Where to look. A server has one log for everything.
fn advice(target: &Target, on_lambda: &'static str) -> &'static str {
    if target.has_functions() { on_lambda } else { "check the server's log" }
}

async fn concurrency(stack: &Stack) -> Result<String> {
    let settings = stack.lambda.get_account_settings().send().await;
    let settings = settings.map_err(|error| aws::call_failed("GetAccountSettings", error))?;
    let Some(limit) = settings.account_limit else {
        return Ok("no limit is reported".to_owned());
    };
    let slots = limit.unreserved_concurrent_executions.unwrap_or(limit.concurrent_executions);
    ensure!(
        slots >= LEAST_CONCURRENCY,
        "the account runs only {slots} functions at once, and each waiting send takes two; \
             raise Lambda's \"Concurrent executions\" in Service Quotas"
    );
    Ok(format!("the account runs {slots} functions at once"))
}

async fn servers(database: &Database) -> Result<String> {
    let servers = Server::at_least_one(database).await?;
    let versions: BTreeSet<_> = servers.iter().map(|server| &server.version).collect();
    let notifications = match servers.iter().filter(|server| !server.is_notified).count() {
        0 => "notifications arrive".to_owned(),
        deaf => format!("{deaf} without notifications, as behind PgBouncer, so polling"),
    };
    Ok(format!("{} running, of version {}; {notifications}", servers.len(), list(versions)))
}
