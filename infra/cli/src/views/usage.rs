//! What was used, by day, peer and agent.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use domain::usage::{Day, Usage};
use domain::{AgentId, PeerName};
use engine::control::Operator;
use serde::{Deserialize, Serialize};

use crate::args::UsageColumn;

const USUAL_DAYS: u64 = 30;

#[derive(clap::Args, Deserialize)]
pub(crate) struct UsageQuery {
    /// The first day (UTC), as in 2027-01-01 [default: that of the last 30]
    #[arg(long, value_name = "DAY")]
    since: Option<Day>,
    /// The last day [default: today]
    #[arg(long, value_name = "DAY")]
    until: Option<Day>,
    /// Only this peer's
    #[arg(long)]
    pub(crate) peer: Option<PeerName>,
    /// Only this agent's
    #[arg(long)]
    pub(crate) agent: Option<AgentId>,
}

/// A day, peer or agent is unset where the row is the sum of all. Tokens are unset if none of its
/// tasks has reported any.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct UsageRow {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) day: Option<Day>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) peer: Option<PeerName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) agent: Option<AgentId>,
    pub(crate) tasks: u64,
    pub(crate) completed: u64,
    pub(crate) failed: u64,
    pub(crate) canceled: u64,
    pub(crate) rejected: u64,
    pub(crate) run_seconds: f64,
    pub(crate) input_tokens: Option<u64>,
    pub(crate) output_tokens: Option<u64>,
    pub(crate) total_tokens: Option<u64>,
    pub(crate) tasks_with_unknown_tokens: u64,
    /// Of those that were cut off. A budget counts these beside the total.
    pub(crate) estimated_tokens: u64,
}

impl UsageRow {
    /// One row for each value of the columns in `by`, oldest first.
    pub(crate) async fn read(
        operator: &Operator,
        query: UsageQuery,
        by: &[UsageColumn],
    ) -> Result<Vec<Self>> {
        let (UsageQuery { since, until, peer, agent }, engine) = (query, &operator.engine);
        let until = until.unwrap_or(Day::of(engine.now()).max(since.unwrap_or(Day(0))));
        let since = since.unwrap_or(Day(until.0.saturating_sub(USUAL_DAYS - 1)));
        ensure!(since <= until, "`since` is after `until`");
        let read = engine.store.usage.between(
            &operator.tenant,
            peer.as_ref(),
            (since, until),
            engine.now(),
        );
        let mut sums = BTreeMap::<_, Usage>::new();
        for (key, usage) in read.await? {
            if agent.as_ref().is_none_or(|it| *it == key.agent) {
                let day = by.contains(&UsageColumn::Day).then_some(key.day);
                let peer = by.contains(&UsageColumn::Peer).then_some(key.peer);
                let agent = by.contains(&UsageColumn::Agent).then_some(key.agent);
                *sums.entry((day, peer, agent)).or_default() += usage;
            }
        }
        let row = |((day, peer, agent), usage): (_, Usage)| Self {
            day,
            peer,
            agent,
            tasks: usage.tasks(),
            completed: usage.completed,
            failed: usage.failed,
            canceled: usage.canceled,
            rejected: usage.rejected,
            run_seconds: usage.run_ms as f64 / 1000.0,
            input_tokens: usage.tokens.map(|it| it.input),
            output_tokens: usage.tokens.map(|it| it.output),
            total_tokens: usage.tokens.map(|it| it.total),
            tasks_with_unknown_tokens: usage.with_unknown_tokens,
            estimated_tokens: usage.estimated_tokens,
        };
        Ok(sums.into_iter().map(row).collect())
    }
}
