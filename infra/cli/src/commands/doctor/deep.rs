//! `doctor --deep`: tries what only a real deployment can show.
//!
//! It works in a tenant of its own, whose agents call nothing, and removes that tenant at the end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use domain::auth::Presented;
use domain::config::{Agent, BackendConfig, PeerSettings, TenantConfig};
use domain::limits::WAKE_GRACE;
use domain::token::Token;
use domain::{AgentId, Head, PeerName, Phase, Scope, TaskId, TaskKey, Tenant};
use engine::Engine;
use engine::control::{DesiredPeer, DesiredTenant, Operator};
use engine::operations::{Operation, Outcome, PeerRequest, Reply, RequestOptions, SendMode};
use engine::ports::{CallError, Job, Ports, Report, Unused};
use futures_util::StreamExt;
use futures_util::future::join_all;
use protocol::{Method, SendMessage, State};
use reqwest::Response;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{REQUEST_TIMEOUT, advice};
use crate::target::Target;
use crate::terminal;

/// The Python clients give up after this much silence.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
const KEEP_ALIVES: usize = 3;
/// Each takes two of Lambda's slots.
const STREAMS_AT_ONCE: usize = 10;
/// Two of the sweeper's minutes, and a little.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(130);
const UNBUFFER: &str = "the route must have ResponseTransferMode RESPONSE_STREAM on a regional \
    endpoint, with no buffering proxy or CDN in front; deploy template.yaml again";
const UNBUFFER_PROXY: &str = "turn off response buffering in the proxy that is in front";

struct Trial<'a> {
    target: &'a Target,
    operator: Operator,
    http: reqwest::Client,
    base_url: String,
    token: Token,
}

pub(super) async fn run(
    target: &Target,
    report: &mut impl FnMut(&str, Result<String>),
) -> Result<()> {
    let Operator { engine, secrets, name, progress, .. } = &target.operator;
    let tenant = Tenant::trusted(format!("doctor-{:08x}", engine.random() as u32));
    let scope = Scope { tenant: tenant.clone(), agent: None };
    let base_url = scope
        .base_url(&TenantConfig::default(), target.deployment.setting("URL").unwrap_or_default());
    let engine = Engine::new(engine.ports.clone());
    let operator = Operator {
        engine,
        secrets: secrets.clone(),
        name: name.clone(),
        tenant,
        progress: progress.clone(),
    };
    terminal::note(format!(
        "Trying the gateway in the tenant {}, which is removed afterwards.",
        operator.tenant
    ));
    let mut tokens = operator.apply(&operator.plan(trial_tenant()).await?).await?;
    let token = tokens.pop_first().context("no token was issued")?.1;
    let trial = Trial { target, operator, http: target.http()?, base_url, token };

    let checks = async {
        let unwoken = trial.store_without_waking().await;
        report("wake-up", trial.wake_up().await);
        if target.has_functions() {
            report("worker stream", trial.reports().await);
        }
        report("stream", trial.keep_alives("SendStreamingMessage").await);
        report("waiting send", trial.keep_alives("SendMessage").await);
        report("cancel", trial.cancel().await);
        report("sweeper", trial.sweeper(unwoken).await);
        report("slots", trial.slots().await);
    };
    let finished = tokio::select! {
        () = checks => Ok(()),
        _ = tokio::signal::ctrl_c() => Err(anyhow!("stopped")),
    };
    let tenant = &trial.operator.tenant;
    let removed = trial.operator.remove_tenant().await;
    removed.with_context(|| format!("run `a2a-gateway tenant remove {tenant}`")).and(finished)
}

fn trial_tenant() -> DesiredTenant {
    let agent = |backend: BackendConfig| {
        (AgentId::trusted(backend.name().to_owned()), Agent { backend, ..Agent::default() })
    };
    let agents = BTreeMap::from([BackendConfig::Echo, BackendConfig::Silent].map(agent));
    let settings = PeerSettings {
        inbound: true,
        agents: agents.keys().cloned().collect(),
        ..PeerSettings::default()
    };
    DesiredTenant {
        origin: String::new(),
        name: None,
        config: TenantConfig {
            agents,
            rate_limit_per_minute: 0,
            retention_hours: 1,
            audit_days: 1,
            ..TenantConfig::default()
        },
        peers: [(PeerName::trusted("doctor".to_owned()), DesiredPeer { settings, token: None })]
            .into(),
        keys: BTreeMap::new(),
    }
}

fn message(returns_immediately: bool) -> Value {
    let message =
        json!({ "role": "ROLE_USER", "parts": [{ "text": "This is a connection test." }] });
    json!({ "message": message, "configuration": { "returnImmediately": returns_immediately } })
}

fn id_of(task: &Value) -> Result<TaskId> {
    let id = task["id"].as_str().and_then(|id| id.parse().ok());
    id.context("the gateway returned no task; check its log")
}

impl Trial<'_> {
    fn unbuffer(&self) -> &'static str {
        if self.target.has_functions() { UNBUFFER } else { UNBUFFER_PROXY }
    }

    /// The response, once its headers have come.
    async fn call(&self, agent: &str, method: &str, params: Value) -> Result<Response> {
        let request = self.http.post(format!("{}/agents/{agent}/a2a/v1", self.base_url));
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let sent =
            timeout(REQUEST_TIMEOUT, request.bearer_auth(self.token.reveal()).json(&body).send())
                .await;
        let response =
            sent.map_err(|_| anyhow!("no first byte in {REQUEST_TIMEOUT:?}; {}", self.unbuffer()))?;
        let advice = advice(self.target, "check the ingress function's log and its throttles");
        response.and_then(Response::error_for_status).context(advice)
    }

    async fn submit(&self, agent: &str) -> Result<TaskId> {
        let reply: Value = self.call(agent, "SendMessage", message(true)).await?.json().await?;
        id_of(&reply["result"]["task"])
    }

    /// The task's head once it `is_ready`, or nothing after `patience`. Looking wakes nobody.
    async fn head_when(
        &self,
        id: TaskId,
        patience: Duration,
        is_ready: fn(&Head) -> bool,
    ) -> Result<Option<Head>> {
        let (Operator { engine, tenant, .. }, began) = (&self.operator, Instant::now());
        let key = TaskKey { tenant: tenant.clone(), id };
        loop {
            let head = engine.store.tasks.head(&key, engine.now()).await?.filter(is_ready);
            if head.is_some() || began.elapsed() > patience {
                return Ok(head);
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    async fn wake_up(&self) -> Result<String> {
        let ended = self
            .head_when(self.submit("echo").await?, WAKE_GRACE, |it| it.state == State::Completed);
        match ended.await?.map(|head| head.status_at - head.created) {
            // After that, it may have been the sweeper's doing.
            Some(took) if took < WAKE_GRACE => {
                Ok(format!("a woken worker ran a task in {} ms", took.as_millis()))
            }
            _ => bail!(
                "no worker ran the task within {WAKE_GRACE:?}; {}",
                advice(
                    self.target,
                    "look for \"could not wake the worker\" in \
                 the ingress function's log, and for the worker's errors and throttles"
                )
            ),
        }
    }

    /// Calls the worker as a waiting send does. The gateway works without that, so only this shows it.
    async fn reports(&self) -> Result<String> {
        const POLLS: &str = "so waiting sends poll the table, which is slower and costs more";
        let Operator { engine, tenant, .. } = &self.operator;
        let task = TaskKey { tenant: tenant.clone(), id: self.store_without_waking().await? };
        let began = Instant::now();
        let reports = match engine.ports.invoker.call(&Job::run(task).with_reports()).await {
            Ok(reports) => reports,
            Err(CallError::Throttled) => bail!("Lambda throttles the worker; see `slots`"),
            // A region without response streaming leaves the operator nothing to fix.
            Err(CallError::Failed(error)) => return Ok(format!("not available, {POLLS}: {error}")),
        };
        let has_ended = async |report| matches!(report, Report::Stored { head: Some(head), .. } if head.state.is_terminal());
        ensure!(
            timeout(REQUEST_TIMEOUT, reports.any(has_ended)).await == Ok(true),
            "the worker's response did not tell of the task's end, {POLLS}; check the worker's log"
        );
        Ok(format!("a streamed invoke reported a task's end in {} ms", began.elapsed().as_millis()))
    }

    async fn keep_alives(&self, method: &str) -> Result<String> {
        let began = Instant::now();
        let mut response = self.call("silent", method, message(false)).await?;
        let (mut last, mut gaps) = (began, Vec::new());
        // What arrives together is one sign of life.
        while gaps.len() <= KEEP_ALIVES {
            let chunk = timeout(LONGEST_SILENCE, response.chunk()).await;
            let chunk = chunk.map_err(|_| {
                anyhow!(
                    "nothing came for {LONGEST_SILENCE:?}, so Python clients give up; {}",
                    self.unbuffer()
                )
            })?;
            ensure!(
                chunk?.is_some(),
                "the reply ended early; {}",
                advice(self.target, "check the logs of ingress and the worker")
            );
            if gaps.is_empty() || last.elapsed() > Duration::from_millis(500) {
                gaps.push(std::mem::replace(&mut last, Instant::now()).elapsed());
            }
        }
        ensure!(
            gaps[0] < LONGEST_SILENCE,
            "the first byte took {:.1?}, so Python clients give up; {}",
            gaps[0],
            self.unbuffer()
        );
        let longest = gaps[1..].iter().max().copied().unwrap_or_default();
        Ok(format!(
            "the first byte came after {} ms, and then one at least every {longest:.1?}",
            gaps[0].as_millis()
        ))
    }

    async fn running(&self, id: TaskId) -> Result<bool> {
        Ok(self
            .head_when(id, REQUEST_TIMEOUT, |it| matches!(it.phase, Phase::Calling(_)))
            .await?
            .is_some())
    }

    async fn cancel(&self) -> Result<String> {
        let id = self.submit("silent").await?;
        ensure!(
            self.running(id).await?,
            "no run began that could be canceled; {}",
            advice(self.target, "check the worker's log and throttles")
        );
        let began = Instant::now();
        let reply: Value =
            self.call("silent", "CancelTask", json!({ "id": id })).await?.json().await?;
        ensure!(
            reply["result"]["status"]["state"] == "TASK_STATE_CANCELED",
            "the worker did not stop the run; {}",
            advice(self.target, "check its log for errors from DynamoDB")
        );
        Ok(format!("a run was stopped in {} ms", began.elapsed().as_millis()))
    }

    /// Sends as ingress does, but with no way to invoke the worker.
    async fn store_without_waking(&self) -> Result<TaskId> {
        let ports = Ports { invoker: Arc::new(Unused), ..self.operator.engine.ports.clone() };
        let engine = Arc::new(Engine::new(ports));
        let send = async {
            let peer = engine
                .authenticate(&self.operator.tenant, Some(Presented::Bearer(self.token.clone())))
                .await?;
            let options = RequestOptions::until(engine.now() + REQUEST_TIMEOUT);
            let request = PeerRequest::new(engine.clone(), peer, "echo".parse().ok(), options);
            let send = SendMessage::decode(&message(true).to_string())?;
            request
                .handler(Some(Method::Send))
                .perform(Ok(Operation::Send(send.into(), SendMode::Immediate)))
                .await
        };
        match &send.await.map_err(|error: protocol::Error| anyhow!(error.message))? {
            Outcome::Now(reply) if let Reply::Sent(task) = &**reply => id_of(&json!(task)),
            _ => bail!("the task was not stored"),
        }
    }

    async fn sweeper(&self, unwoken: Result<TaskId>) -> Result<String> {
        let ended =
            self.head_when(unwoken?, SWEEP_TIMEOUT, |it| it.state == State::Completed).await?;
        let head = ended.with_context(|| {
            let advice = advice(
                self.target,
                "check that its schedule in EventBridge is enabled, and its log and throttles",
            );
            format!(
                "it did not pick up a task in two minutes, so a lost wake-up strands one; {advice}"
            )
        })?;
        Ok(format!(
            "it picked up a task that nobody woke after {} s",
            (head.status_at - head.created).as_secs()
        ))
    }

    async fn slots(&self) -> Result<String> {
        let stream = async || {
            let mut response = self.call("silent", "SendStreamingMessage", message(false)).await?;
            let mut text = String::new();
            while !text.contains("\n\n") {
                let chunk =
                    timeout(REQUEST_TIMEOUT, response.chunk()).await??.context("it ended")?;
                text += &String::from_utf8_lossy(&chunk);
            }
            let event =
                text.lines().find_map(|line| line.strip_prefix("data: ")).unwrap_or_default();
            let id = id_of(&serde_json::from_str::<Value>(event)?["result"]["task"])?;
            anyhow::Ok(self.running(id).await?.then_some(response))
        };
        let open = join_all((0..STREAMS_AT_ONCE).map(|_| stream())).await;
        let ran = open.iter().filter(|it| matches!(it, Ok(Some(_)))).count();
        ensure!(
            ran == STREAMS_AT_ONCE,
            "only {ran} of {STREAMS_AT_ONCE} streamed tasks ran at once; {}",
            advice(
                self.target,
                "raise Lambda's \"Concurrent \
             executions\" in Service Quotas, and remove any reserved concurrency from ingress and the worker"
            )
        );
        Ok(format!("{STREAMS_AT_ONCE} streamed tasks ran at once"))
    }
}
