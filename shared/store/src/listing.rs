//! The two indexes: each peer's tasks, and all unfinished work.

use domain::{AgentId, ContextId, Owner, Task, TaskId, TaskKey, Tenant, Time};
use protocol::{State, Status};

use crate::table::{Listing, Range, Search};
use crate::{Error, Job, Store, batch, keys};

/// The attributes that a search can filter on.
const LABELS: [&str; 3] = ["listState", "listContext", "listAgent"];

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

pub(crate) fn of(task: &Task) -> Listing {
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
    pub fn still_matches(&self, task: &Task, now: Time) -> bool {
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

impl Store {
    pub async fn list(
        &self,
        owner: &Owner,
        filter: &Filter,
        after: Option<Listed>,
        limit: usize,
    ) -> Result<Vec<Listed>, Error> {
        let orders = self.table.search(&filter.search(owner, after, self.now()), limit + 1).await?;
        let listed = orders.iter().filter_map(|order| Listed::parse(order));
        Ok(listed.filter(|listed| Some(*listed) != after).take(limit).collect())
    }

    pub async fn count(&self, owner: &Owner, filter: &Filter) -> Result<usize, Error> {
        self.table.count(&filter.search(owner, None, self.now())).await
    }

    /// The head's status with its message, read without the rest of the log.
    pub async fn status_with_message(&self, task: &Task) -> Result<Option<Status>, Error> {
        let Some(seq) = task.status_seq else { return Ok(None) };
        let key = task.key();
        let up_to = |to: String| Range::between(keys::task(&key), "e/", to);
        // A batch is keyed by its first entry, so look back for the one that holds `seq`.
        let newest = Range { backward: true, limit: Some(1), ..up_to(keys::batch(&key, seq).sk) };
        let Some(found) = self.table.range(&newest).await?.pop() else { return Ok(None) };
        let first: u64 = found.key.sk.split('/').nth(1).and_then(|n| n.parse().ok()).unwrap_or(seq);
        let start = keys::batch(&key, first).sk;
        let items = if found.key.sk == start && !batch::is_in_pieces(&found) {
            vec![found]
        } else {
            self.table.range(&Range { from: start.clone(), ..up_to(format!("{start}~")) }).await?
        };
        let entries = batch::assemble(items)?.pop().map(|batch| batch.entries).unwrap_or_default();
        Ok(entries.get((seq - first) as usize).and_then(|entry| task.status(seq, entry)))
    }

    /// The tenant's tasks that wait for a decision, as far as the index knows.
    pub async fn awaiting_approval(&self, tenant: &Tenant) -> Result<Vec<TaskKey>, Error> {
        let waiting = self.table.due(keys::APPROVAL_SHARD, Time(u64::MAX)).await?;
        let tasks = waiting.iter().filter_map(|(key, _)| keys::task_of(key));
        Ok(tasks.filter(|task| task.tenant == *tenant).collect())
    }

    /// The jobs that are overdue in one of [`crate::due_shards`], and when each fell due.
    pub async fn overdue(&self, shard: &str) -> Result<Vec<(Job, Time)>, Error> {
        let due = self.table.due(shard, self.now()).await?;
        let jobs = due.into_iter().filter_map(|(key, at)| {
            let task = keys::task_of(&key)?;
            Some((if key.sk == keys::HEAD { Job::run(task) } else { Job::Deliver(task) }, at))
        });
        Ok(jobs.collect())
    }
}
