//! The audit's records.

use std::num::NonZeroUsize;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, ensure};
use domain::audit::{AuditFilter, AuditKind, AuditRecord};
use domain::usage::Day;
use domain::{AgentId, PeerName, Time};
use engine::control::Operator;
use serde::{Deserialize, Serialize};

#[derive(clap::Args, Deserialize)]
pub(crate) struct AuditQuery {
    /// From this day (UTC) or time on, as in 2027-01-31 or 2027-01-31T14:00:00Z
    #[arg(long, value_name = "WHEN")]
    since: Option<When>,
    /// Up to and including this day or time
    #[arg(long, value_name = "WHEN")]
    until: Option<When>,
    /// Only what concerns this peer
    #[arg(long)]
    pub(crate) peer: Option<PeerName>,
    /// Only what concerns this agent
    #[arg(long)]
    pub(crate) agent: Option<AgentId>,
    /// Only approval, apply, token, cancel, card-key or tenant
    #[arg(long)]
    kind: Option<AuditKind>,
    /// At most this many [default: 100]
    #[arg(long)]
    limit: Option<NonZeroUsize>,
    /// The next page, by the place that the last one names
    #[arg(long, value_name = "PLACE")]
    before: Option<String>,
}

/// A day or a moment, as its first and its last millisecond.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct When(Time, Time);

impl FromStr for When {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let day =
            text.parse().map(|day: Day| Self(day.start(), day.end() - Duration::from_millis(1)));
        let either = day.or_else(|_| text.parse().map(|time| Self(time, time)));
        either.map_err(|_| "expected a day or a time, such as 2027-01-31 or 2027-01-31T14:00:00Z")
    }
}

impl TryFrom<String> for When {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[derive(Serialize)]
pub(crate) struct AuditRow {
    id: String,
    #[serde(flatten)]
    pub(crate) record: AuditRecord,
}

#[derive(Serialize)]
pub(crate) struct AuditPage {
    pub(crate) records: Vec<AuditRow>,
    /// The `before` of the next page, if there is one.
    pub(crate) next: Option<String>,
}

impl AuditPage {
    pub(crate) async fn read(operator: &Operator, query: AuditQuery) -> Result<Self> {
        let AuditQuery { since, until, peer, agent, kind, limit, before } = query;
        let is_place = |id: &String| id.split_once('.').is_some_and(|(time, _)| time.len() == 20);
        ensure!(
            before.iter().all(is_place),
            "before: expected the place that an earlier page ended with"
        );
        let (since, until) = (since.map(|it| it.0), until.map(|it| it.1));
        ensure!(
            since.unwrap_or_default() <= until.unwrap_or(Time::NEVER),
            "`since` is after `until`"
        );
        let (filter, limit) =
            (AuditFilter { since, until, peer, agent, kind }, limit.map_or(100, usize::from));
        let (engine, page) = (&operator.engine, (before.as_deref(), limit.saturating_add(1)));
        let mut found =
            engine.store.audit.list(&operator.tenant, &filter, page, engine.now()).await?;
        let next = (found.len() > limit).then(|| found[limit - 1].0.clone());
        found.truncate(limit);
        Ok(Self {
            records: found.into_iter().map(|(id, record)| AuditRow { id, record }).collect(),
            next,
        })
    }
}
