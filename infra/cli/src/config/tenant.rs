//! Checks a file's settings, peers and bindings. Every error names its place.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use domain::config::{BackendConfig, Peer, PeerSettings, StreamSetting, TenantConfig, is_loopback};
use domain::limits::HOUR_MS;
use domain::text::list;
use domain::token::Token;
use domain::usage::Budgets;
use domain::webhook::ANY_PUBLIC;
use domain::{AgentId, Epoch, PeerName};
use engine::control::{DesiredPeer, DesiredTenant};
use engine::ports::table::BODY_BYTES;
use url::Url;

use super::file::{self, ConfigFile};
use super::resolver::{Resolver, check_base_url, within};
use super::{agent, approver, card, identity};
use crate::target::Deployment;

const ACTIVE_TASKS: RangeInclusive<u64> = 1..=100_000;
const RATES: RangeInclusive<u64> = 0..=100_000_000;

pub(super) fn resolve(
    file: ConfigFile,
    folder: &Path,
    deployment: &Deployment,
) -> Result<DesiredTenant> {
    let mut resolver = Resolver { deployment, folder, keys: BTreeMap::new() };
    let mut config = settings(&file, deployment)?;
    config.issuers = identity::issuers(&file, &resolver)?;
    let mut peers = BTreeMap::new();
    for (name, peer) in &file.peers {
        let resolved = resolve_peer(name, peer, file.stream, &mut resolver);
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
        let resolved = agent::resolve(id, own, &file.defaults, &peers, &mut resolver);
        config
            .agents
            .insert(id.clone(), resolved.map_err(|error| anyhow!("agents.{id}.{error:#}"))?);
    }
    for (name, entry) in &file.approvers {
        let resolved = approver::resolve(name, entry, &config, &mut resolver);
        let resolved = resolved.map_err(|error| anyhow!("approvers.{name}.{error:#}"))?;
        config.approvers.insert(name.clone(), resolved);
    }
    config.push = peers.values().any(|peer| !peer.settings.webhooks.is_empty());
    config.takes_only_jwts =
        !config.issuers.is_empty() && !peers.values().any(DesiredPeer::has_token);
    card::check_skills(&config)?;

    let (name, origin) =
        (file.tenant.clone(), deployment.setting("URL").unwrap_or_default().into());
    let mut desired = DesiredTenant { name, config, peers, keys: resolver.keys, origin };
    choose_agents(&mut desired, &file)?;
    for (index, binding) in file.bindings.iter().enumerate() {
        bind(&mut desired, binding).map_err(|error| anyhow!("bindings[{index}].{error:#}"))?;
    }
    for peer in desired.peers.values_mut().filter(|peer| peer.settings.agent.is_none()) {
        peer.settings.agent.clone_from(&desired.config.default_agent);
    }
    check_peers(&desired)?;
    let size = protocol::Json::of(&desired.config).as_str().len();
    ensure!(
        size <= BODY_BYTES,
        "agents, issuers and approvers: together they take {size} bytes, and a tenant holds {BODY_BYTES}"
    );
    Ok(desired)
}

/// The settings that another one cuts short.
pub(super) fn without_effect(desired: &DesiredTenant) -> Vec<String> {
    let config = &desired.config;
    let TenantConfig { max_task_hours, retention_hours, .. } = config;
    let forgets = (config.dedupe_window_ms > retention_hours * HOUR_MS).then(|| {
        format!("dedupeWindowMs: a task is kept for only {retention_hours} h after it ends, and a later resend starts a new one; raise retentionHours")
    });
    let waits = config.agents.iter().flat_map(|(id, agent)| {
        let limits = [("approvalTimeoutMs", agent.approval_timeout_ms), ("timeoutMs", agent.timeout_ms)];
        limits.into_iter().filter(|(_, millis)| *millis > max_task_hours * HOUR_MS).map(move |(key, _)| {
            format!("agents.{id}.{key}: a task fails after {max_task_hours} h, which is sooner; raise maxTaskHours")
        })
    });
    forgets.into_iter().chain(waits).chain(uncounted_agents(desired)).collect()
}

/// The agents that a token budget is meant to limit, but whose tokens nobody reports.
fn uncounted_agents(DesiredTenant { config, peers, .. }: &DesiredTenant) -> Vec<String> {
    let mut limited = BTreeMap::<_, Vec<_>>::new();
    for (name, desired) in peers.iter().filter(|(_, it)| it.settings.inbound) {
        let peer = Peer {
            name: name.clone(),
            epoch: Epoch::default(),
            settings: desired.settings.clone(),
        };
        if Budgets::of(&peer, config).max_tokens_per_day.is_some() {
            for id in config.reachable(&peer) {
                limited.entry(id.clone()).or_default().push(name);
            }
        }
    }
    limited.retain(|id, _| !config.agents[id].backend.abilities().reports_tokens);
    let warning = |(id, peers): (AgentId, Vec<_>)| {
        let others =
            if peers.len() > 3 { format!(" and {} more", peers.len() - 3) } else { String::new() };
        let peers = list(peers.iter().take(3));
        format!(
            "maxTokensPerDay: the agent {id} reports no tokens, so its tasks never use up the budget of {peers}{others}; use maxTasksPerDay for them"
        )
    };
    limited.into_iter().map(warning).collect()
}

fn budgets(tasks: Option<u64>, tokens: Option<u64>) -> Result<Budgets> {
    // Elsewhere 0 is no limit, and here it would read as "none at all". So it is neither.
    Ok(Budgets {
        max_tasks_per_day: within("maxTasksPerDay", tasks, 1..=1_000_000_000)?,
        max_tokens_per_day: within("maxTokensPerDay", tokens, 1..=1_000_000_000_000_000)?,
    })
}

fn settings(file: &ConfigFile, deployment: &Deployment) -> Result<TenantConfig> {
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
        ("maxActiveTasks", file.max_active_tasks, ACTIVE_TASKS, &mut config.max_active_tasks),
        ("maxTaskHours", file.max_task_hours, 1..=720, &mut config.max_task_hours),
        ("retentionHours", file.retention_hours, 1..=8760, &mut config.retention_hours),
        ("auditDays", file.audit_days, 1..=3660, &mut config.audit_days),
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
        check_base_url(url).context("advertisedUrl")?;
        ensure!(
            !(is_loopback(url) && deployment.on_aws),
            "advertisedUrl: peers cannot reach a loopback address"
        );
        ensure!(
            url.scheme() == "https" || is_loopback(url),
            "advertisedUrl: peers would send their tokens over plain HTTP; use https"
        );
    }
    if let Some(address) = &file.advertised_grpc {
        let parsed = address.parse::<http::uri::Authority>().ok();
        ensure!(
            parsed.is_some_and(|it| it.port().is_some()
                && !it.host().is_empty()
                && !address.contains('@')),
            "advertisedGrpc: expected host:port, such as gateway.example.com:8788"
        );
        ensure!(
            !deployment.on_aws,
            "advertisedGrpc: API Gateway cannot carry gRPC; only `serve` has it"
        );
    }
    Ok(TenantConfig {
        advertised_grpc: file.advertised_grpc.clone(),
        card: card::tenant_profile(file)?,
        sign_cards: file.sign_cards,
        budgets: budgets(file.max_tasks_per_day, file.max_tokens_per_day)?,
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
    peer: &file::PeerEntry,
    tenants_stream: Option<file::StreamEntry>,
    resolver: &mut Resolver<'_>,
) -> Result<DesiredPeer> {
    let inbound = peer.inbound.unwrap_or(true);
    let token = peer.token.as_ref().map(|token| Token::new(token.reveal()));
    if let Some(token) = &token {
        ensure!(inbound, "token: a peer with inbound: false has none");
        token.weakness().map_or(Ok(()), |weakness| Err(anyhow!("token: {weakness}")))?;
    }
    ensure!(inbound || peer.identity.is_none(), "identity: a peer with inbound: false has none");
    if let Some(url) = &peer.url {
        resolver.check_url(url, peer.allow_http).context("url")?;
    }
    let outbound_key = peer.outbound_token.as_ref().map(|token| {
        resolver.keep(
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
            resolver.check_url(&url, peer.allow_http)?;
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
        identity: peer.identity.as_ref().map(identity::identity),
        agents: peer.agents.clone(),
        may_approve: peer.may_approve.clone(),
        webhooks: peer.webhooks.iter().enumerate().map(origin).collect::<Result<_>>()?,
        rate_limit_per_minute: within("rateLimitPerMinute", peer.rate_limit_per_minute, RATES)?,
        max_active_tasks: within("maxActiveTasks", peer.max_active_tasks, ACTIVE_TASKS)?,
        budgets: budgets(peer.max_tasks_per_day, peer.max_tokens_per_day)?,
        stream: match peer.stream.or(tenants_stream) {
            Some(file::StreamEntry::Tokens) => StreamSetting::Tokens,
            Some(file::StreamEntry::Answer) | None => StreamSetting::Answer,
        },
        url: peer.url.clone(),
        outbound_key,
        ..PeerSettings::default()
    };
    Ok(DesiredPeer { settings, token })
}

fn known_agent<'a>(config: &'a TenantConfig, id: &AgentId) -> Result<&'a BackendConfig> {
    let agents = &config.agents;
    agents
        .get(id)
        .map(|agent| &agent.backend)
        .with_context(|| format!("there is no agent {id}; the agents are: {}", list(agents.keys())))
}

pub(super) fn check_approvable(config: &TenantConfig, id: &AgentId) -> Result<()> {
    ensure!(
        !matches!(known_agent(config, id)?, BackendConfig::OpenClaw { .. }),
        "OpenClaw shows no approvals over HTTP; those of {id} stay with its own operator"
    );
    Ok(())
}

fn choose_agents(desired: &mut DesiredTenant, file: &ConfigFile) -> Result<()> {
    for (key, id) in file
        .default_agent
        .iter()
        .map(|id| ("defaultAgent", id))
        .chain(file.expose_agents.iter().map(|id| ("exposeAgents", id)))
    {
        known_agent(&desired.config, id).context(key)?;
    }
    let config = &mut desired.config;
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

fn bind(desired: &mut DesiredTenant, binding: &file::Binding) -> Result<()> {
    known_agent(&desired.config, &binding.agent).context("agent")?;
    let (name, context) = binding
        .peer
        .split_once(':')
        .map_or((&*binding.peer, None), |(name, context)| (name, Some(context)));
    let peer = name.parse().ok().and_then(|name: PeerName| desired.peers.get_mut(&name));
    let settings = &mut peer.with_context(|| format!("peer: there is no peer {name}"))?.settings;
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

fn check_peers(desired: &DesiredTenant) -> Result<()> {
    let mut holders = BTreeMap::new();
    for (name, DesiredPeer { settings, token }) in &desired.peers {
        if let Some(other) = token.as_ref().and_then(|token| holders.insert(token.digest(), name)) {
            bail!("peers.{name}.token: {other} has the same one, and a token must name one peer");
        }
        for id in &settings.agents {
            known_agent(&desired.config, id).with_context(|| format!("peers.{name}.agents"))?;
        }
        for id in &settings.may_approve {
            check_approvable(&desired.config, id)
                .with_context(|| format!("peers.{name}.mayApprove"))?;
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
