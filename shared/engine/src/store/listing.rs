//! The two indexes: each peer's tasks, and all unfinished work.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use domain::queue::QueueId;
use domain::{AgentId, ContextId, Head, Owner, TaskId, TaskKey, Time};
use protocol::State;

use super::{Items, keys};
use crate::ServiceError;
use crate::ports::Job;
use crate::ports::table::{LABELS, Listing, Search};

// A peer's orders are in groups, each by time. From the highest down:
//
//   u~SUBJECT/TIME/ID   unfinished, of a subject
//   uTIME/ID            unfinished, of the static token
//   TIME/ID             ended, of the static token
//   #SUBJECT/TIME/ID    ended, of a subject
//
// So each owner's tasks are two ranges, and all unfinished ones are one, which can be counted.
const LOWEST: &str = "#";
const UNFINISHED: &str = "u";
const HIGHEST: &str = "v";
/// Sorts after every time.
const END: &str = ":";
/// Of `TIME/ID`.
const PLACE_BYTES: usize = 15 + 1 + 36;

/// The prefixes of an owner's unfinished tasks and of its others.
fn groups(owner: &Owner) -> [String; 2] {
    match &owner.subject {
        None => [UNFINISHED.to_owned(), String::new()],
        Some(subject) => [format!("{UNFINISHED}~{subject}/"), format!("{LOWEST}{subject}/")],
    }
}

/// An order's group, and its place in that.
fn split(order: &str) -> (&str, &str) {
    order.split_at(order.len().saturating_sub(PLACE_BYTES))
}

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
        let (at, id) = split(order).1.split_once('/')?;
        Some(Self { status_at: Time(at.parse().ok()?), id: id.parse().ok()? })
    }
}

/// For the operator, who gives it back to get the next page.
impl fmt::Display for Listed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.order())
    }
}

impl FromStr for Listed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let listed = text.is_ascii().then(|| Self::parse(text)).flatten();
        listed.ok_or("expected the place that an earlier page ended with")
    }
}

pub(super) fn of(task: &Head) -> Listing {
    let [state, context, agent] = LABELS;
    let [unfinished, ended] = groups(&task.owner);
    let prefix = if task.state.is_terminal() { ended } else { unfinished };
    Listing {
        owner: task.owner.whole_peer().to_string(),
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

    /// For all of the peer's tasks, whichever subject's.
    fn search(&self, owner: &Owner, now: Time) -> Search {
        let values = [
            self.state.map(|state| state.name().to_owned()),
            self.context.as_ref().map(ContextId::to_string),
            self.agent.as_ref().map(AgentId::to_string),
        ];
        let labels =
            LABELS.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?)));
        let (owner, labels) = (owner.whole_peer().to_string(), labels.collect());
        Search { owner, from: LOWEST.to_owned(), to: HIGHEST.to_owned(), labels, now }
    }

    /// One for the unfinished tasks and one for the others. In that order, none that ends is missed.
    fn searches(&self, owner: &Owner, after: Option<Listed>, now: Time) -> [Search; 2] {
        let from = format!("{:015}", self.since.unwrap_or_default().0);
        // DynamoDB refuses a range whose ends are the wrong way round.
        let to = after.map_or(END.to_owned(), Listed::order).max(from.clone());
        groups(owner).map(|group| Search {
            from: format!("{group}{from}"),
            to: format!("{group}{to}"),
            ..self.search(owner, now)
        })
    }
}

/// The newest first. Of two orders of one task, the later in `orders` counts.
fn newest(orders: &[String], after: Option<Listed>, limit: usize) -> Vec<Listed> {
    let parsed = orders.iter().filter_map(|it| Listed::parse(it));
    let by_task: BTreeMap<_, _> = parsed.map(|it| (it.id, it)).collect();
    let mut listed: Vec<_> = by_task.into_values().filter(|it| Some(*it) != after).collect();
    listed.sort_by(|a, b| b.cmp(a));
    listed.truncate(limit);
    listed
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
        let mut orders = Vec::new();
        for search in filter.searches(owner, after, now) {
            orders.extend(self.0.table.search(&search, limit + 1).await?);
        }
        Ok(newest(&orders, after, limit))
    }

    /// The same for a peer and all of its subjects. Of each group, it reads what follows `after`.
    pub(crate) async fn list_whole_peer(
        &self,
        peer: &Owner,
        filter: &Filter,
        after: Option<Listed>,
        limit: usize,
        now: Time,
    ) -> Result<Vec<Listed>, ServiceError> {
        let (mut search, mut orders, mut page) = (filter.search(peer, now), Vec::new(), limit + 1);
        let start = after.map_or(END.to_owned(), Listed::order);
        loop {
            let mut found = self.0.table.search(&search, page).await?;
            let last = found.get(page - 1).cloned();
            found.retain(|order| split(order).1 < &*start);
            // A read starts with the order that the one before it ended with.
            orders.extend(found);
            orders.dedup();
            let Some(last) = last else { return Ok(newest(&orders, None, limit)) };
            let (group, place) = split(&last);
            let in_group = orders.iter().rev().take_while(|it| split(it).0 == group).count();
            let rest = if in_group >= limit { "0" } else { place.min(&start) };
            search.to = format!("{group}{rest}");
            page = (page * 2).min(limit + 2000);
        }
    }

    /// How many tasks match. This reads the index for all of the owner's.
    pub async fn count(
        &self,
        owner: &Owner,
        filter: &Filter,
        now: Time,
    ) -> Result<usize, ServiceError> {
        let (table, [unfinished, others]) = (&self.0.table, filter.searches(owner, None, now));
        match (filter.since, &owner.subject) {
            (None, None) => table.count(&Search { to: unfinished.to, ..others }).await,
            _ => Ok(table.count(&unfinished).await? + table.count(&others).await?),
        }
    }

    /// Of the whole peer, whose subjects share one bound.
    pub(crate) async fn count_unfinished(
        &self,
        owner: &Owner,
        now: Time,
    ) -> Result<usize, ServiceError> {
        let all = Filter::default().search(owner, now);
        self.0.table.count(&Search { from: UNFINISHED.to_owned(), ..all }).await
    }

    /// The tasks in one of [`keys::due_shards`] that are owed anything, whoever owns them.
    pub(crate) async fn unsettled(&self, shard: &str) -> Result<Vec<TaskKey>, ServiceError> {
        let due = self.0.table.due(shard, Time(u64::MAX)).await?;
        let heads = due.iter().filter(|(key, _)| key.sk == keys::HEAD);
        Ok(heads.filter_map(|(key, _)| keys::task_of(key)).collect())
    }

    /// The tasks of all tenants that wait for a decision, as far as the index knows.
    pub async fn awaiting_approval(&self) -> Result<Vec<TaskKey>, ServiceError> {
        self.unsettled(keys::APPROVAL_SHARD).await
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
                Some(task) if key.sk == keys::NOTIFICATION => Overdue::Job(Job::Notify(task)),
                Some(task) => Overdue::Job(Job::Deliver(task)),
                None => Overdue::Waiter(keys::queue_of(&key)?),
            };
            Some((overdue, at))
        });
        Ok(jobs.collect())
    }
}
