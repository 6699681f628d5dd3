//! The two indexes: each peer's tasks, and all unfinished work.

use domain::{AgentId, ContextId, Head, Owner, TaskId, TaskKey, Tenant, Time};
use protocol::State;

use super::{Items, keys};
use crate::ServiceError;
use crate::ports::Job;
use crate::ports::table::{Listing, Search};

/// The attributes that a search can filter on.
const LABELS: [&str; 3] = ["listState", "listContext", "listAgent"];

/// Finds tasks without their ids. An index may lag, so what it finds is checked against the head.
pub struct Listings(pub(super) Items);

/// Which of a peer's tasks to list.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub state: Option<State>,
    pub context: Option<ContextId>,
    pub agent: Option<AgentId>,
    /// The earliest status time, inclusive.
    pub since: Option<Time>,
}

/// A place in a list, which runs from the newest status to the oldest.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Listed {
    pub status_at: Time,
    pub id: TaskId,
}

impl Listed {
    fn order(self) -> String {
        format!("{:015}/{}", self.status_at.0, self.id)
    }

    fn parse(order: &str) -> Option<Self> {
        let (at, id) = order.split_once('/')?;
        Some(Self { status_at: Time(at.parse().ok()?), id: id.parse().ok()? })
    }
}

pub(super) fn of(task: &Head) -> Listing {
    let [state, context, agent] = LABELS;
    Listing {
        owner: task.owner.to_string(),
        order: Listed { status_at: task.status_at, id: task.id }.order(),
        labels: [
            (state, task.state.name().to_owned()),
            (context, task.context.to_string()),
            (agent, task.agent.to_string()),
        ],
        until: task.visible_until(),
    }
}

impl Filter {
    /// The index lags, so the head has the last word.
    pub(crate) fn still_matches(&self, task: &Head, now: Time) -> bool {
        self.state.is_none_or(|state| state == task.state) && now < task.visible_until()
    }

    fn search(&self, owner: &Owner, after: Option<Listed>, now: Time) -> Search {
        let values = [
            self.state.map(|state| state.name().to_owned()),
            self.context.as_ref().map(ContextId::to_string),
            self.agent.as_ref().map(AgentId::to_string),
        ];
        let labels =
            LABELS.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?)));
        let from = format!("{:015}", self.since.unwrap_or_default().0);
        // DynamoDB refuses a range whose ends are the wrong way round.
        let to = after.map_or("~".to_owned(), Listed::order).max(from.clone());
        Search { owner: owner.to_string(), from, to, labels: labels.collect(), now }
    }
}

impl Listings {
    /// Up to `limit` tasks that come after `after`.
    pub(crate) async fn list(
        &self,
        owner: &Owner,
        filter: &Filter,
        after: Option<Listed>,
        limit: usize,
        now: Time,
    ) -> Result<Vec<Listed>, ServiceError> {
        let orders = self.0.table.search(&filter.search(owner, after, now), limit + 1).await?;
        let listed = orders.iter().filter_map(|order| Listed::parse(order));
        Ok(listed.filter(|listed| Some(*listed) != after).take(limit).collect())
    }

    /// How many tasks match. This reads the index for all of the owner's.
    pub async fn count(
        &self,
        owner: &Owner,
        filter: &Filter,
        now: Time,
    ) -> Result<usize, ServiceError> {
        self.0.table.count(&filter.search(owner, None, now)).await
    }

    /// The tenant's tasks that wait for a decision, as far as the index knows.
    pub async fn awaiting_approval(&self, tenant: &Tenant) -> Result<Vec<TaskKey>, ServiceError> {
        let waiting = self.0.table.due(keys::APPROVAL_SHARD, Time(u64::MAX)).await?;
        let tasks = waiting.iter().filter_map(|(key, _)| keys::task_of(key));
        Ok(tasks.filter(|task| task.tenant == *tenant).collect())
    }

    /// The jobs that are overdue in one of [`keys::due_shards`], and when each fell due.
    pub(crate) async fn overdue(
        &self,
        shard: &str,
        now: Time,
    ) -> Result<Vec<(Job, Time)>, ServiceError> {
        let due = self.0.table.due(shard, now).await?;
        let jobs = due.into_iter().filter_map(|(key, at)| {
            let task = keys::task_of(&key)?;
            Some((if key.sk == keys::HEAD { Job::run(task) } else { Job::Deliver(task) }, at))
        });
        Ok(jobs.collect())
    }
}
