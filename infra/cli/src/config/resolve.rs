//! Checks a file's settings, peers and bindings. Every error names its place.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, anyhow, bail, ensure};
use domain::config::{Backend, PeerSettings, Stream, TenantConfig, is_loopback};
use domain::token::Token;
use domain::webhook::ANY_PUBLIC;
use domain::{AgentId, PeerName};
use url::Url;

use super::file::{self, File};
use super::{Desired, DesiredPeer, agent};
use crate::target::Deployment;
use crate::terminal::list;

const RATES: RangeInclusive<u64> = 0..=100_000_000;

/// What agents and peers are checked against, and the secrets that they turn out to need.
pub(super) struct Surroundings<'a> {
    pub(super) deployment: &'a Deployment,
    keys: BTreeMap<String, Token>,
}

impl Surroundings<'_> {
    pub(super) fn check_url(&self, url: &Url, allow_http: bool) -> Result<()> {
        check_plain_url(url)?;
        let is_local = is_loopback(url);
        ensure!(
            !(is_local && self.deployment.on_aws),
            "on AWS this is the Lambda function itself; use an address that the worker can reach"
        );
        ensure!(
            url.scheme() == "https" || is_local || allow_http,
            "plain HTTP would show keys and messages to the network; use https, or set allowHttp: true"
        );
        Ok(())
    }

    /// Files a secret under a name that includes its origin. A worker with an older config then
    /// cannot send a new key to the old address.
    pub(super) fn keep(&mut self, label: String, url: &Url, secret: &Token) -> Result<String> {
        let secret = Token::new(secret.reveal());
        let fits_a_header =
            |text: &str| !text.is_empty() && reqwest::header::HeaderValue::from_str(text).is_ok();
        ensure!(fits_a_header(secret.reveal()), "it is empty or has a line break");
        let name = format!("{label}.{}", &domain::digest(url.origin().ascii_serialization())[..8]);
        self.keys.insert(name.clone(), secret);
        Ok(name)
    }
}

fn check_plain_url(url: &Url) -> Result<()> {
    ensure!(matches!(url.scheme(), "http" | "https"), "expected a URL that starts with https://");
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        "a URL is not kept secret; put credentials in their own setting"
    );
    Ok(())
}

pub(super) fn within(
    key: &str,
    value: Option<u64>,
    range: RangeInclusive<u64>,
) -> Result<Option<u64>> {
    ensure!(
        value.is_none_or(|value| range.contains(&value)),
        "{key}: use {} to {}",
        range.start(),
        range.end()
    );
    Ok(value)
}

pub(super) fn resolve(file: File, deployment: &Deployment) -> Result<Desired> {
    let mut surroundings = Surroundings { deployment, keys: BTreeMap::new() };
    let mut config = settings(&file, deployment)?;
    let mut peers = BTreeMap::new();
    for (name, peer) in &file.peers {
        let resolved = resolve_peer(name, peer, file.stream, &mut surroundings);
        peers.insert(name.clone(), resolved.map_err(|error| anyhow!("peers.{name}.{error:#}"))?);
    }
    for (name, defaults) in &file.defaults {
        let kind = serde_json::from_value(name.as_str().into())
            .with_context(|| format!("defaults.{name}"))?;
        ensure!(
            defaults.backend.is_none(),
            "defaults.{name}.backend: the key above already names the backend"
        );
        agent::check_keys(kind, defaults).map_err(|error| anyhow!("defaults.{name}.{error:#}"))?;
    }
    for (id, own) in &file.agents {
        let resolved = agent::resolve(id, own, &file.defaults, &peers, &mut surroundings);
        config
            .agents
            .insert(id.clone(), resolved.map_err(|error| anyhow!("agents.{id}.{error:#}"))?);
    }
    config.push = peers.values().any(|peer| !peer.settings.webhooks.is_empty());

    let mut desired = Desired { config, peers, keys: surroundings.keys };
    desired.choose_agents(&file)?;
    for (index, binding) in file.bindings.iter().enumerate() {
        desired.bind(binding).map_err(|error| anyhow!("bindings[{index}].{error:#}"))?;
    }
    for peer in desired.peers.values_mut().filter(|peer| peer.settings.agent.is_none()) {
        peer.settings.agent.clone_from(&desired.config.default_agent);
    }
    desired.check_peers()?;
    let size = protocol::Json::of(&desired.config).as_str().len();
    ensure!(
        size <= store::table::BODY_BYTES,
        "agents: together they take {size} bytes, and a tenant holds {}",
        store::table::BODY_BYTES
    );
    Ok(desired)
}

fn settings(file: &File, deployment: &Deployment) -> Result<TenantConfig> {
    let mut config = TenantConfig::default();
    let mut max_open_waits = config.max_open_waits as u64;
    for (key, given, range, setting) in [
        ("replyTimeoutMs", file.reply_timeout_ms, 5000..=600_000, &mut config.reply_timeout_ms),
        (
            "rateLimitPerMinute",
            file.rate_limit_per_minute,
            RATES,
            &mut config.rate_limit_per_minute,
        ),
        ("maxOpenWaits", file.max_open_waits, 1..=10_000, &mut max_open_waits),
        ("maxTaskHours", file.max_task_hours, 1..=720, &mut config.max_task_hours),
        ("retentionHours", file.retention_hours, 1..=8760, &mut config.retention_hours),
        ("dedupeWindowMs", file.dedupe_window_ms, 0..=2_592_000_000, &mut config.dedupe_window_ms),
        (
            "tokenOverlapMinutes",
            file.token_overlap_minutes,
            0..=10_080,
            &mut config.token_overlap_minutes,
        ),
    ] {
        *setting = within(key, given, range)?.unwrap_or(*setting);
    }
    ensure!(file.name.as_ref().is_none_or(|name| !name.trim().is_empty()), "name: it is empty");
    if let Some(url) = &file.advertised_url {
        check_plain_url(url).context("advertisedUrl")?;
        ensure!(
            url.query().is_none() && url.fragment().is_none(),
            "advertisedUrl: a base URL has no ? or #"
        );
        ensure!(
            !url.path().trim_end_matches('/').ends_with("/a2a/v1"),
            "advertisedUrl: leave out /a2a/v1, which is added"
        );
        ensure!(
            !(is_loopback(url) && deployment.on_aws),
            "advertisedUrl: peers cannot reach a loopback address"
        );
        ensure!(
            url.scheme() == "https" || is_loopback(url),
            "advertisedUrl: peers would send their tokens over plain HTTP; use https"
        );
    }
    Ok(TenantConfig {
        enabled: file.enabled.unwrap_or(true),
        name: file.name.clone().unwrap_or(config.name),
        description: file.description.clone().unwrap_or(config.description),
        advertised_url: file.advertised_url.clone(),
        max_open_waits: max_open_waits.try_into()?,
        ..config
    })
}

fn resolve_peer(
    name: &PeerName,
    peer: &file::Peer,
    tenants_stream: Option<file::Stream>,
    surroundings: &mut Surroundings<'_>,
) -> Result<DesiredPeer> {
    let inbound = peer.inbound.unwrap_or(true);
    let token = peer.token.as_ref().map(|token| Token::new(token.reveal()));
    if let Some(token) = &token {
        ensure!(inbound, "token: a peer with inbound: false has none");
        token.weakness().map_or(Ok(()), |weakness| Err(anyhow!("token: {weakness}")))?;
    }
    if let Some(url) = &peer.url {
        surroundings.check_url(url, peer.allow_http).context("url")?;
    }
    let outbound_key = peer.outbound_token.as_ref().map(|token| {
        surroundings.keep(
            format!("outbound.{name}"),
            peer.url.as_ref().context("it needs a `url` to be sent to")?,
            token,
        )
    });
    let outbound_key = outbound_key.transpose().context("outboundToken")?;
    let origin = |(index, text): (usize, &String)| {
        let origin = || {
            let url: Url = text
                .parse()
                .context(r#"expected an origin such as https://hooks.example.com, or "*""#)?;
            surroundings.check_url(&url, peer.allow_http)?;
            ensure!(
                !text.contains('*'),
                r#"there are no patterns; list each origin, or "*" alone"#
            );
            ensure!(
                url.path() == "/" && url.query().is_none(),
                "give only the origin, without a path"
            );
            Ok(url.origin().ascii_serialization())
        };
        if text == ANY_PUBLIC {
            Ok(text.clone())
        } else {
            origin().with_context(|| format!("webhooks[{index}]"))
        }
    };
    let settings = PeerSettings {
        inbound,
        agents: peer.agents.clone(),
        may_approve: peer.may_approve.clone(),
        webhooks: peer.webhooks.iter().enumerate().map(origin).collect::<Result<_>>()?,
        rate_limit_per_minute: within("rateLimitPerMinute", peer.rate_limit_per_minute, RATES)?,
        stream: match peer.stream.or(tenants_stream) {
            Some(file::Stream::Tokens) => Stream::Tokens,
            Some(file::Stream::Answer) | None => Stream::Answer,
        },
        url: peer.url.clone(),
        outbound_key,
        ..PeerSettings::default()
    };
    Ok(DesiredPeer { settings, token })
}

impl Desired {
    fn known_agent(&self, id: &AgentId) -> Result<&Backend> {
        let agents = &self.config.agents;
        agents.get(id).map(|agent| &agent.backend).with_context(|| {
            format!("there is no agent {id}; the agents are: {}", list(agents.keys()))
        })
    }

    fn choose_agents(&mut self, file: &File) -> Result<()> {
        for (key, id) in file
            .default_agent
            .iter()
            .map(|id| ("defaultAgent", id))
            .chain(file.expose_agents.iter().map(|id| ("exposeAgents", id)))
        {
            self.known_agent(id).context(key)?;
        }
        let config = &mut self.config;
        let only = config.agents.keys().next().filter(|_| config.agents.len() == 1);
        config.default_agent = file.default_agent.as_ref().or(only).cloned();
        for id in file
            .expose_agents
            .iter()
            .chain(config.default_agent.iter().filter(|_| file.expose_agents.is_empty()))
        {
            if !config.expose_agents.contains(id) {
                config.expose_agents.push(id.clone());
            }
        }
        Ok(())
    }

    fn bind(&mut self, binding: &file::Binding) -> Result<()> {
        self.known_agent(&binding.agent).context("agent")?;
        let (name, context) = binding
            .peer
            .split_once(':')
            .map_or((&*binding.peer, None), |(name, context)| (name, Some(context)));
        let peer = name.parse().ok().and_then(|name: PeerName| self.peers.get_mut(&name));
        let settings =
            &mut peer.with_context(|| format!("peer: there is no peer {name}"))?.settings;
        let earlier = match context {
            Some(context) => {
                let context =
                    context.parse().map_err(|rule| anyhow!("peer: for the context, {rule}"))?;
                settings.bound_contexts.insert(context, binding.agent.clone())
            }
            None => settings.agent.replace(binding.agent.clone()),
        };
        match earlier.filter(|earlier| *earlier != binding.agent) {
            Some(earlier) => bail!("peer: {} is already bound to {earlier}", binding.peer),
            None => Ok(()),
        }
    }

    fn check_peers(&self) -> Result<()> {
        let mut holders = BTreeMap::new();
        for (name, DesiredPeer { settings, token }) in &self.peers {
            if let Some(other) =
                token.as_ref().and_then(|token| holders.insert(token.digest(), name))
            {
                bail!(
                    "peers.{name}.token: {other} has the same one, and a token must name one peer"
                );
            }
            for id in &settings.agents {
                self.known_agent(id).with_context(|| format!("peers.{name}.agents"))?;
            }
            for id in &settings.may_approve {
                let backend =
                    self.known_agent(id).with_context(|| format!("peers.{name}.mayApprove"))?;
                ensure!(
                    !matches!(backend, Backend::OpenClaw { .. }),
                    "peers.{name}.mayApprove: OpenClaw shows no approvals over HTTP; those of {id} stay with its own operator"
                );
            }
            let has_agent = settings.agent.is_some()
                || !(settings.bound_contexts.is_empty() && settings.agents.is_empty());
            ensure!(
                has_agent || !settings.inbound,
                "peers.{name}: it reaches no agent; add an agent, and defaultAgent or a binding"
            );
        }
        Ok(())
    }
}
