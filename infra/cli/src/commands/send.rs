//! Sends a task as any A2A client would, by way of the `a2a` backend.

use anyhow::{Context, Result, anyhow, bail, ensure};
use domain::config::{BackendConfig, Peer, is_loopback};
use domain::output::Assembly;
use domain::run::{PauseRequestKind, RunEvent};
use domain::text::{Detail, list, parts_as_text};
use domain::token::Token;
use domain::{AgentId, ContextId, Failure, PeerName, TaskId};
use engine::ports::{Backends, Caller, Credentials, Random, RunEvents, System, Turn};
use futures_util::StreamExt;
use protocol::Artifact;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::args::{Send, TargetArgs, misuse};
use crate::serve::Server;
use crate::target::{Target, local_backends};
use crate::terminal::{self, OutputFormat, Streamed};
use crate::views::{masked, words};

pub(crate) struct Destination {
    pub(crate) url: Url,
    pub(crate) token: Option<Token>,
    /// The task whose question the text answers.
    pub(crate) task: Option<String>,
}

/// Who sends to this gateway, and where in it. Whatever is unset has its default.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Address {
    pub(crate) peer: Option<PeerName>,
    pub(crate) agent: Option<AgentId>,
    pub(crate) context_id: Option<ContextId>,
    pub(crate) task_id: Option<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SendResult {
    pub(crate) id: Option<String>,
    context_id: String,
    pub(crate) state: &'static str,
    pub(crate) message: Option<String>,
    #[serde(skip)]
    needs_decision: bool,
    text: String,
    artifacts: Vec<Artifact>,
}

pub(crate) async fn run(args: &TargetArgs, options: Send, out: OutputFormat) -> Result<()> {
    let mut own = None;
    let (destination, text) = match (&options.words[..], options.url) {
        ([text], _)
            if text.strip_prefix("a2a:").is_some_and(|name| name.parse::<PeerName>().is_ok()) =>
        {
            misuse(&format!("the text is missing after {text}"))
        }
        ([text], Some(url)) => {
            let token = std::env::var("A2A_TOKEN").ok().as_deref().map(Token::new);
            ensure!(
                token.is_none() || url.scheme() == "https" || is_loopback(&url),
                "A2A_TOKEN is sent only over HTTPS or to loopback"
            );
            (Destination { url, token, task: options.task }, text)
        }
        ([text], None) => {
            let target = own.insert(Target::open(args).await?);
            let (context_id, task_id) = (options.context.clone(), options.task);
            let address = Address { peer: options.peer, agent: options.agent, context_id, task_id };
            let destination = Destination::gateway(target, &address).await?;
            if let Some(task) = destination.task.as_ref().filter(|_| address.task_id.is_none()) {
                terminal::note(format!("This answers the question of task {task}."));
            }
            (destination, text)
        }
        ([to, text], None) if to.starts_with("a2a:") => {
            let name = to["a2a:".len()..].parse().map_err(anyhow::Error::msg)?;
            (Destination::peer(&Target::open(args).await?, &name, options.task).await?, text)
        }
        _ => misuse("give one text, in quotes, after either a2a:PEER or --url"),
    };
    let mut printed = Streamed::default();
    let sent = destination.exchange(text, options.context, |event| match event {
        _ if out.json => {}
        RunEvent::Output(chunk) => printed.write(chunk),
        RunEvent::Progress(parts) => printed.interrupt(&words(parts)),
        _ => {}
    });
    let sent = sent.await;
    printed.end_line();
    let mut sent = sent?;
    if let Some(target) = own.filter(|_| sent.state != "completed") {
        target.explain(&mut sent).await;
    }
    if out.json {
        out.show(&sent, |_| String::new());
    }
    match (sent.state, sent.message) {
        ("completed", Some(words)) if !out.json => terminal::note(words),
        ("completed", _) => {}
        (state, message) => {
            let task = sent.id.map(|id| match state {
                "input-required" if !sent.needs_decision => {
                    format!(" (task {id}; to answer, send with --task {id})")
                }
                _ => format!(" (task {id})"),
            });
            bail!("{state}: {}{}", message.unwrap_or_default(), task.unwrap_or_default())
        }
    }
    Ok(())
}

impl Destination {
    /// This gateway, as one of its peers.
    pub(crate) async fn gateway(target: &Target, address: &Address) -> Result<Self> {
        let (mut peer, agent) = (address.peer.clone(), address.agent.as_ref());
        if let Some(database) = target.database() {
            Server::at_least_one(database).await?;
        }
        if let Some(id) = address.task_id.as_ref().filter(|_| peer.is_none()) {
            let task = target.operator.task(id.parse().map_err(anyhow::Error::msg)?).await?;
            peer = Some(task.head.owner.peer);
        }
        let scope = agent.map(|agent| format!("agents/{agent}/")).unwrap_or_default();
        let config = target.operator.config().await?;
        let peer = target.operator.peer_with_token(peer.as_ref()).await.map_err(|error| {
            match config.issuers.is_empty() {
                true => anyhow!(error),
                false => anyhow!(
                    "{error}. To send with a JWT: A2A_TOKEN=… a2a-gateway send --url {}a2a/v1 TEXT",
                    target.own_url()
                ),
            }
        })?;
        ensure!(config.enabled, "the config says `enabled: false`, so every call is refused");
        let reachable = config.reachable(&peer);
        if let Some(agent) = agent.filter(|agent| !reachable.contains(agent)) {
            bail!("peer {} does not reach {agent}; it reaches {}", peer.name, list(reachable));
        }
        let token = target.operator.token(&peer.name).await?;
        let url = format!("{}{scope}a2a/v1", target.own_url()).parse();
        let url =
            url.context("the worker function lacks A2A_GATEWAY_URL; deploy the template again")?;
        Ok(Self { url, token: Some(token), task: address.question(target, &peer).await? })
    }

    async fn peer(target: &Target, name: &PeerName, task: Option<String>) -> Result<Self> {
        let peer = target.operator.peer(name).await?;
        let url = peer.settings.url.clone();
        let url = url.with_context(|| format!("peer {name} has no `url` in the config"))?;
        Ok(Self { url, token: target.operator.outbound_token(&peer).await?, task })
    }

    fn start(self, text: &str, context: &ContextId) -> Result<RunEvents> {
        ensure!(!text.trim().is_empty(), "the text is empty");
        let caller = Caller::of_operator(TaskId::generated(System.bits()), context.clone());
        let backend =
            BackendConfig::A2a { url: self.url, tenant: None, forward: Default::default() };
        let credentials = Credentials { key: self.token, ..Credentials::default() };
        let mut secrets = credentials.secrets(&backend);
        // That list leaves out a very short token.
        secrets.extend(
            credentials.key.iter().map(|it| it.reveal().to_owned()).filter(|it| !it.is_empty()),
        );
        // An error may quote the request's URL or headers.
        let redacted = move |event| match event {
            RunEvent::Failed(failure) => RunEvent::Failed(failure.redacted(&secrets)),
            RunEvent::Lost(failure) => RunEvent::Lost(failure.redacted(&secrets)),
            RunEvent::Busy(delay, cause) => RunEvent::Busy(delay, cause.redacted(&secrets)),
            other => other,
        };
        Ok(local_backends()?
            .open(&backend, &credentials, caller)
            .start(Turn::of_operator(text, self.task))
            .map(redacted)
            .boxed())
    }

    /// Follows the task until it ends or asks for input, showing `watch` each event.
    pub(crate) async fn exchange(
        self,
        text: &str,
        context: Option<ContextId>,
        mut watch: impl FnMut(&RunEvent),
    ) -> Result<SendResult> {
        let context = context.unwrap_or_else(|| ContextId::generated(System.bits()));
        let (url, is_answer) = (masked(&self.url), self.task.is_some());
        let mut events = self.start(text, &context)?;
        let mut sent = SendResult { context_id: context.to_string(), ..SendResult::default() };
        let mut output = Assembly::default();
        while sent.state.is_empty() {
            let event = events.next().await.context("the answer ended early")?;
            watch(&event);
            match event {
                RunEvent::Started(run) => sent.id = backends::a2a_task_id(&run),
                RunEvent::Output(chunk) => output.add(&chunk),
                RunEvent::Done => sent.state = "completed",
                RunEvent::DoneSaying(parts) => {
                    (sent.state, sent.message) = ("completed", Some(words(&parts)))
                }
                RunEvent::Paused(pause) => {
                    sent.needs_decision = pause.kind == PauseRequestKind::Approval;
                    (sent.state, sent.message) = ("input-required", Some(words(&pause.parts)))
                }
                RunEvent::Stopped => {
                    (sent.state, sent.message) =
                        ("canceled", Some("The task was canceled.".to_owned()))
                }
                RunEvent::Failed(failure) | RunEvent::Lost(failure)
                    if is_answer && sent.id.is_none() =>
                {
                    bail!("{url} took no answer: {failure}")
                }
                RunEvent::Failed(failure) if sent.id.is_none() => {
                    bail!("{url} took no task: {failure} {}", what_to_check(&failure))
                }
                RunEvent::Failed(failure) => {
                    (sent.state, sent.message) = ("failed", Some(failure.to_string()))
                }
                RunEvent::Lost(failure) => match &sent.id {
                    Some(id) => {
                        bail!("lost contact with task {id}, which may still go on: {failure}")
                    }
                    None => bail!(failure),
                },
                RunEvent::Busy(_, cause) => match cause.status {
                    Some(429) => bail!("{url} took no task: {}", cause.message),
                    _ => bail!("{url} cannot be reached, or its rate limit is used up: {cause}"),
                },
                RunEvent::Context(id) => sent.context_id = id,
                RunEvent::Progress(_)
                | RunEvent::Used(_)
                | RunEvent::Lapsed
                | RunEvent::HistoryTooLong
                | RunEvent::Unstoppable => {}
            }
        }
        sent.artifacts = output.into_artifacts();
        sent.text = sent
            .artifacts
            .iter()
            .map(|artifact| words(&artifact.parts))
            .collect::<Vec<_>>()
            .join("\n");
        Ok(sent)
    }
}

impl Address {
    /// The task that it names, or else the one that asks in its context, which a new task would cancel.
    async fn question(&self, target: &Target, peer: &Peer) -> Result<Option<String>> {
        let (None, Some(context)) = (&self.task_id, &self.context_id) else {
            return Ok(self.task_id.clone());
        };
        let Some(task) = target.operator.open_question(peer, context).await? else {
            return Ok(None);
        };
        ensure!(
            self.agent.as_ref().is_none_or(|agent| *agent == task.agent),
            "task {} of the agent {} waits for an answer in that context; answer or cancel it first",
            task.id,
            task.agent
        );
        Ok(Some(task.id.to_string()))
    }
}

fn what_to_check(refusal: &Failure) -> &'static str {
    match refusal.reason.as_str() {
        backends::UNTRUSTED_CERTIFICATE => "For a private CA, name its file in SSL_CERT_FILE.",
        _ => {
            "Check the token (with --url, A2A_TOKEN), and that this is the JSON-RPC endpoint, as in …/a2a/v1. A gateway takes up to 30 s to follow an apply."
        }
    }
}

impl Target {
    /// Why a task of this gateway ended as it did, with the agent's own words.
    pub(crate) async fn explain(&self, sent: &mut SendResult) {
        let Some(id) = sent.id.as_ref().and_then(|id| id.parse().ok()) else { return };
        if let Ok(log) = self.operator.task(id).await
            && let Some(message) = log.status().and_then(|status| status.message)
        {
            let said = log.failure().map(|cause| format!(" The agent said: {cause}"));
            (sent.state, sent.message) = (
                log.head.state.name(),
                Some(parts_as_text(&message.parts, Detail::Text) + &said.unwrap_or_default()),
            );
        }
    }
}
