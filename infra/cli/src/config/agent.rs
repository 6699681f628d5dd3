//! One agent's settings: its own, else those in `defaults`, else the worker's environment.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use domain::config::{Agent, BackendConfig, Forward, PeerSettings};
use domain::limits::{HANDOVER_MARGIN, HISTORY_TURNS};
use domain::token::Token;
use domain::{AgentId, PeerName};
use engine::control::DesiredPeer;
use protocol::Json;
use reqwest::header::{HeaderName, HeaderValue};
use serde_json::{Map, Value, json};

use super::file::{self, BackendKind, Forwarded, Pauses};
use super::resolver::{Resolver, within};
use super::{auth, card};
use crate::target::Deployment;

const FOR_ALL: &[&str] = &[
    "backend",
    "name",
    "description",
    "version",
    "inputModes",
    "outputModes",
    "skills",
    "timeoutMs",
    "approvalTimeoutMs",
    "maxConcurrentRuns",
    "showFailures",
];
const FOR_SERVERS: &[&str] = &["url", "apiKey", "auth", "headers", "caFile", "allowHttp"];
/// Inherited only together, so that a key never goes to another address than its own.
const ADDRESS: [&str; 5] = ["url", "apiKey", "auth", "headers", "peer"];
const THIRTY_DAYS_MS: u64 = 2_592_000_000;

impl BackendKind {
    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn keys(self) -> [&'static [&'static str]; 2] {
        match self {
            Self::Echo => [&[], &[]],
            Self::OpenAi => [
                FOR_SERVERS,
                &["model", "instructions", "images", "body", "historyTurns", "forward"],
            ],
            Self::Hermes => [FOR_SERVERS, &["model", "instructions", "shared", "historyTurns"]],
            Self::OpenClaw => {
                [FOR_SERVERS, &["agent", "instructions", "shared", "allowOwnerTools"]]
            }
            Self::LangGraph => [FOR_SERVERS, &["assistant", "images", "pauses", "outputKey"]],
            Self::CrewAi => [FOR_SERVERS, &["input", "inputs"]],
            Self::Lambda => [&[], &["function", "historyTurns"]],
            Self::A2a => [FOR_SERVERS, &["peer", "tenant", "pauses", "forward"]],
        }
    }
}

/// The keys that are set.
fn given(settings: &file::AgentEntry) -> Map<String, Value> {
    let Value::Object(fields) = json!(settings) else { return Map::new() };
    fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
}

pub(super) fn check_keys(kind: BackendKind, settings: &file::AgentEntry) -> Result<()> {
    let own = kind.keys().concat();
    if let Some((key, _)) = given(settings)
        .iter()
        .find(|(_, value)| value.as_str().is_some_and(|it| it.trim().is_empty()))
    {
        bail!("{key}: it is empty; leave it out or give it a value");
    }
    match given(settings)
        .keys()
        .find(|key| !FOR_ALL.contains(&key.as_str()) && !own.contains(&key.as_str()))
    {
        Some(key) => bail!(
            "{key}: the {} backend has no such setting; it takes {}",
            kind.name(),
            [&FOR_ALL[1..], &own].concat().join(", ")
        ),
        None => Ok(()),
    }
}

/// `A2A_HERMES_URL` and the like.
fn from_environment(kind: BackendKind, deployment: &Deployment) -> Map<String, Value> {
    let names =
        [("url", "URL"), ("apiKey", "API_KEY"), ("model", "MODEL"), ("timeoutMs", "TIMEOUT_MS")];
    let set = names.into_iter().filter_map(|(key, suffix)| {
        let value =
            deployment.environment.get(&format!("A2A_{}_{suffix}", kind.name().to_uppercase()))?;
        let number = value.parse::<u64>().ok().filter(|_| key == "timeoutMs");
        (!value.is_empty())
            .then(|| (key.to_owned(), number.map_or(json!(value), |number| json!(number))))
    });
    set.collect()
}

fn inherit(
    kind: BackendKind,
    own: &file::AgentEntry,
    defaults: Option<&file::AgentEntry>,
    deployment: &Deployment,
) -> Result<file::AgentEntry> {
    let mut merged = given(own);
    for mut layer in [defaults.map(given).unwrap_or_default(), from_environment(kind, deployment)] {
        if ADDRESS.iter().any(|key| merged.contains_key(*key)) {
            layer.retain(|key, _| !ADDRESS.contains(&key.as_str()));
        }
        layer.extend(merged);
        merged = layer;
    }
    serde_path_to_error::deserialize(Value::Object(merged)).map_err(|error| {
        anyhow!(
            "{}: in the worker's environment, {}",
            error.path(),
            super::text::explain(error.inner())
        )
    })
}

pub(super) fn resolve(
    id: &AgentId,
    own: &file::AgentEntry,
    defaults: &BTreeMap<String, file::AgentEntry>,
    peers: &BTreeMap<PeerName, DesiredPeer>,
    resolver: &mut Resolver<'_>,
) -> Result<Agent> {
    let kind = own.backend.context("backend: it is missing; use echo, openai, hermes, openclaw, langgraph, crewai, lambda or a2a")?;
    check_keys(kind, own)?;
    let settings = inherit(kind, own, defaults.get(&kind.name()), resolver.deployment)?;
    let usual = Agent::default();
    let mut agent = Agent {
        description: settings.description.clone(),
        approval_timeout_ms: within(
            "approvalTimeoutMs",
            settings.approval_timeout_ms,
            1000..=THIRTY_DAYS_MS,
        )?
        .unwrap_or(usual.approval_timeout_ms),
        max_concurrent_runs: within("maxConcurrentRuns", settings.max_concurrent_runs, 1..=500)?
            .map(|runs| runs as usize),
        pauses_are_questions: settings.pauses == Some(Pauses::Questions),
        shared: settings.shared == Some(true),
        show_failures: settings.show_failures == Some(true),
        history_turns: within("historyTurns", settings.history_turns, 0..=HISTORY_TURNS as u64)?
            .map_or(usual.history_turns, |turns| turns as usize),
        ..usual
    };
    let downstream = settings
        .peer
        .as_ref()
        .map(|name| peers.get(name).with_context(|| format!("peer: there is no peer {name}")));
    let downstream = downstream.transpose()?.map(|peer| &peer.settings);
    agent.backend = backend(kind, settings.clone(), downstream, resolver)?;
    agent.key = downstream.and_then(|peer| peer.outbound_key.clone());
    if let Some(url) = agent.backend.url() {
        if let Some(key) = &settings.api_key {
            agent.key = Some(resolver.keep(format!("agent.{id}"), url, key).context("apiKey")?);
        }
        if let Some(headers) = &settings.headers {
            for (name, value) in headers {
                ensure!(
                    HeaderName::try_from(name).is_ok()
                        && HeaderValue::from_str(value.reveal()).is_ok(),
                    "headers.{name}: not a valid HTTP header"
                );
            }
            agent.headers = Some(
                resolver
                    .keep(format!("headers.{id}"), url, &Token::new(Json::of(headers).as_str()))
                    .context("headers")?,
            );
        }
    }
    auth::resolve(id, &mut agent, &settings, resolver)?;
    agent.ca = resolver.certificates(settings.ca_file.as_deref())?;
    agent.card = card::agent_profile(id, &agent, &settings)?;
    agent.timeout_ms = timeout(&agent, settings.timeout_ms, resolver.deployment)?;
    Ok(agent)
}

fn backend(
    kind: BackendKind,
    settings: file::AgentEntry,
    downstream: Option<&PeerSettings>,
    resolver: &Resolver<'_>,
) -> Result<BackendConfig> {
    let file::AgentEntry { model, instructions, agent, .. } = settings;
    let images = settings.images == Some(true);
    let forwards = |what| settings.forward.as_ref().is_some_and(|all| all.contains(&what));
    let forward =
        Forward { caller: forwards(Forwarded::Caller), metadata: forwards(Forwarded::Metadata) };
    let url = || {
        let url = settings
            .url
            .clone()
            .context("url: it is missing (a URL and its key are inherited only together)")?;
        let url = match kind {
            BackendKind::A2a => auth::with_runtime_escaped(url).context("url")?,
            _ => url,
        };
        resolver.check_url(&url, settings.allow_http == Some(true)).context("url")?;
        anyhow::Ok(url)
    };
    Ok(match kind {
        BackendKind::Echo => BackendConfig::Echo,
        BackendKind::A2a => {
            let url = match downstream {
                Some(_) if settings.url.is_some() || settings.api_key.is_some() => {
                    bail!(
                        "peer: it gives the URL and the token, so leave out either it or `url` and `apiKey`"
                    )
                }
                Some(peer) => peer.url.clone().context("peer: name a peer that has a `url`")?,
                None => url()?,
            };
            ensure!(
                !url.path().contains("/.well-known/"),
                "url: this is the address of a card; give the JSON-RPC endpoint that the card names"
            );
            BackendConfig::A2a { url, tenant: settings.tenant, forward }
        }
        BackendKind::OpenAi => {
            let body = settings.body.clone().unwrap_or_default();
            if let Some(key) = ["messages", "stream"].iter().find(|key| body.contains_key(**key)) {
                bail!("body.{key}: the gateway writes this field itself; leave it out");
            }
            let model = model.context("model: it is missing");
            BackendConfig::OpenAi {
                url: url()?,
                model: model?,
                instructions,
                images,
                body,
                forward,
            }
        }
        BackendKind::Hermes => BackendConfig::Hermes { url: url()?, model, instructions },
        BackendKind::OpenClaw => {
            let is_bearer = |(name, value): (&String, &Token)| {
                name.eq_ignore_ascii_case("authorization")
                    && value.reveal().to_lowercase().starts_with("bearer ")
            };
            let has_token =
                settings.api_key.is_some() || settings.headers.iter().flatten().any(is_bearer);
            ensure!(
                !has_token || settings.allow_owner_tools == Some(true),
                "apiKey: OpenClaw's gateway token makes every peer its owner, with all of its tools. Safe set-ups: \
                 its trusted-proxy mode, with `headers` and no bearer token; or backend: \"a2a\" to its A2A channel. \
                 To accept the risk, set allowOwnerTools: true"
            );
            BackendConfig::OpenClaw { url: url()?, agent, instructions }
        }
        BackendKind::LangGraph => BackendConfig::LangGraph {
            url: url()?,
            assistant: settings.assistant.unwrap_or("agent".to_owned()),
            images,
            output_key: settings.output_key,
        },
        BackendKind::CrewAi => {
            let (url, inputs) = (url()?, settings.inputs.unwrap_or_default());
            let input = settings.input.unwrap_or("message".to_owned());
            ensure!(
                !inputs.contains_key(&input),
                "inputs.{input}: this input takes the peer's text; name another in `input`"
            );
            BackendConfig::CrewAi { url, input, inputs }
        }
        BackendKind::Lambda => {
            let function = settings.function.context("function: it is missing")?;
            ensure!(
                may_invoke(resolver.deployment, &function),
                "function: the worker may not invoke {function}; add its ARN to the stack's AgentFunctionArns"
            );
            BackendConfig::Lambda { function }
        }
    })
}

/// A run that no other worker can rejoin has to fit in one invocation.
fn timeout(agent: &Agent, given: Option<u64>, deployment: &Deployment) -> Result<u64> {
    let given = within("timeoutMs", given, 1000..=THIRTY_DAYS_MS)?;
    let Some(seconds) =
        deployment.worker_timeout_seconds.filter(|_| !agent.backend.abilities().rejoins)
    else {
        return Ok(given.unwrap_or(agent.timeout_ms));
    };
    let longest =
        (seconds * 1000).saturating_sub(2 * HANDOVER_MARGIN.as_millis() as u64).max(seconds * 500);
    ensure!(
        given.is_none_or(|given| given <= longest),
        "timeoutMs: a run on {} cannot pass from one worker to the next, and a worker lives {seconds} s; use at most {longest}",
        agent.backend.name()
    );
    Ok(given.unwrap_or(agent.timeout_ms.min(longest)))
}

/// Only a clear miss is refused: IAM has the last word on patterns and aliases.
fn may_invoke(deployment: &Deployment, function: &str) -> bool {
    fn name(function: &str) -> Option<&str> {
        function.rsplit("function:").next()?.split(':').next()
    }
    let Some(allowed) = deployment.environment.get("A2A_GATEWAY_AGENT_FUNCTIONS") else {
        return true;
    };
    allowed.contains('*') || allowed.split(',').any(|arn| name(arn.trim()) == name(function))
}
