//! The two indexes: each peer's tasks, and all unfinished work.

use std::collections::BTreeMap;

use domain::queue::QueueId;
use domain::{AgentId, ContextId, Head, Owner, TaskId, TaskKey, Tenant, Time};
use protocol::State;

use super::{Items, keys};
use crate::ServiceError;
use crate::ports::Job;
use crate::ports::table::{LABELS, Listing, Search};

/// Before the order of an unfinished task. That keeps them together, where they can be counted.
const UNFINISHED: &str = "u";
/// Sorts after every order, and before [`UNFINISHED`].
const END: &str = ":";

/// Finds tasks without their ids. An index may lag, so what it finds is checked against the head.
pub struct Listings(pub(super) Items);

/// What the sweep finds.
pub(crate) enum Overdue {
    Job(Job),
    /// A task waits in this queue, which may or may not be stalled.
    Waiter(QueueId),
}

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
        let (at, id) = order.trim_start_matches(UNFINISHED).split_once('/')?;
        Some(Self { status_at: Time(at.parse().ok()?), id: id.parse().ok()? })
    }
}

pub(super) fn of(task: &Head) -> Listing {
    let [state, context, agent] = LABELS;
    let prefix = if task.state.is_terminal() { "" } else { UNFINISHED };
    Listing {
        owner: task.owner.to_string(),
        order: format!("{prefix}{}", Listed { status_at: task.status_at, id: task.id }.order()),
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

    /// One for the unfinished tasks and one for the others. In that order, none that ends is missed.
    fn searches(&self, owner: &Owner, after: Option<Listed>, now: Time) -> [Search; 2] {
        let values = [
            self.state.map(|state| state.name().to_owned()),
            self.context.as_ref().map(ContextId::to_string),
            self.agent.as_ref().map(AgentId::to_string),
        ];
        let labels =
            LABELS.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?)));
        let from = format!("{:015}", self.since.unwrap_or_default().0);
        // DynamoDB refuses a range whose ends are the wrong way round.
        let to = after.map_or(END.to_owned(), Listed::order).max(from.clone());
        let search = Search { owner: owner.to_string(), from, to, labels: labels.collect(), now };
        let [from, to] = [&search.from, &search.to].map(|order| format!("{UNFINISHED}{order}"));
        [Search { from, to, ..search.clone() }, search]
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
        let mut newest = BTreeMap::new();
        for search in filter.searches(owner, after, now) {
            let orders = self.0.table.search(&search, limit + 1).await?;
            newest.extend(orders.iter().filter_map(|it| Listed::parse(it)).map(|it| (it.id, it)));
        }
        let mut listed: Vec<_> = newest.into_values().filter(|it| Some(*it) != after).collect();
        listed.sort_by(|a, b| b.cmp(a));
        listed.truncate(limit);
        Ok(listed)
    }

    /// How many tasks match. This reads the index for all of the owner's.
    pub async fn count(
        &self,
        owner: &Owner,
        filter: &Filter,
        now: Time,
    ) -> Result<usize, ServiceError> {
        let (table, [unfinished, others]) = (&self.0.table, filter.searches(owner, None, now));
        match filter.since {
            None => table.count(&Search { to: unfinished.to, ..others }).await,
            Some(_) => Ok(table.count(&unfinished).await? + table.count(&others).await?),
        }
    }

    pub(crate) async fn count_unfinished(
        &self,
        owner: &Owner,
        now: Time,
    ) -> Result<usize, ServiceError> {
        let [unfinished, _] = Filter::default().searches(owner, None, now);
        self.0.table.count(&unfinished).await
    }

    /// The tenant's tasks in one of [`keys::due_shards`] that are owed anything, whoever owns them.
    pub(crate) async fn unsettled(
        &self,
        tenant: &Tenant,
        shard: &str,
    ) -> Result<Vec<TaskKey>, ServiceError> {
        let due = self.0.table.due(shard, Time(u64::MAX)).await?;
        let heads = due.iter().filter(|(key, _)| key.sk == keys::HEAD);
        Ok(heads
            .filter_map(|(key, _)| keys::task_of(key))
            .filter(|it| it.tenant == *tenant)
            .collect())
    }

    /// The tenant's tasks that wait for a decision, as far as the index knows.
    pub async fn awaiting_approval(&self, tenant: &Tenant) -> Result<Vec<TaskKey>, ServiceError> {
        self.unsettled(tenant, keys::APPROVAL_SHARD).await
    }

    /// What is overdue in one of [`keys::due_shards`], and when it fell due.
    pub(crate) async fn overdue(
        &self,
        shard: &str,
        now: Time,
    ) -> Result<Vec<(Overdue, Time)>, ServiceError> {
        let due = self.0.table.due(shard, now).await?;
        let jobs = due.into_iter().filter_map(|(key, at)| {
            let overdue = match keys::task_of(&key) {
                Some(task) if key.sk == keys::HEAD => Overdue::Job(Job::run(task)),
                Some(task) => Overdue::Job(Job::Deliver(task)),
                None => Overdue::Waiter(keys::queue_of(&key)?),
            };
            Some((overdue, at))
        });
        Ok(jobs.collect())
    }
}
