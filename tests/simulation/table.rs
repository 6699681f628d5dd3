//! DynamoDB at its worst: transactions that a query sees half of, writes that land after they
//! time out, indexes that lag, and a TTL that never deletes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use domain::Time;
use domain::rate::Window;
use engine::ServiceError;
use engine::ports::table::{Condition, Item, ItemKey, Range, Search, Table, WindowUpdate, Write};

use crate::process::Process;
use crate::promises;
use crate::world::World;

#[derive(Default)]
pub(crate) struct Items {
    pub(crate) items: BTreeMap<ItemKey, Item>,
    in_transaction: BTreeSet<ItemKey>,
    /// Each item's versions, with the time from which the indexes show them.
    indexed: BTreeMap<ItemKey, Vec<(Time, Option<Item>)>>,
    windows: BTreeMap<ItemKey, Window>,
    pub(crate) sets: BTreeMap<ItemKey, BTreeSet<String>>,
}

impl Items {
    pub(crate) fn has_due_work(&self) -> bool {
        self.items.values().any(|item| item.due.is_some())
    }

    fn index(&self, now: Time) -> impl Iterator<Item = &Item> {
        self.indexed
            .values()
            .filter_map(move |versions| versions.iter().rfind(|(from, _)| *from <= now)?.1.as_ref())
    }

    fn matching(&self, search: &Search, now: Time) -> Vec<String> {
        let listings = self.index(now).filter_map(|item| item.listing.as_ref()).filter(|it| {
            it.owner == search.owner
                && (&search.from..=&search.to).contains(&&it.order)
                && it.until > search.now
                && search.labels.iter().all(|label| it.labels.contains(label))
        });
        listings.map(|it| it.order.clone()).collect::<BTreeSet<_>>().into_iter().rev().collect()
    }
}

fn target(write: &Write) -> (&ItemKey, Condition) {
    match write {
        Write::Put(item, condition) => (&item.key, *condition),
        Write::Delete(key, condition) => (key, *condition),
    }
}

async fn apply(world: Arc<World>, writer: u64, mut writes: Vec<Write>) -> Result<(), ServiceError> {
    let keys: Vec<_> = writes.iter().map(|write| target(write).0.clone()).collect();
    {
        let state = &mut *world.state();
        let holds = |(key, condition): (&ItemKey, Condition)| {
            let found = Condition::from(state.table.items.get(key).map(|item| item.write));
            !state.table.in_transaction.contains(key)
                && (condition == Condition::None || condition == found)
        };
        if !writes.iter().map(target).all(holds) {
            return Err(ServiceError::Conflict);
        }
        state.table.in_transaction.extend(keys.iter().cloned());
        state.rng.shuffle(&mut writes);
    }
    promises::watch_write(&world, writer, &writes);
    for (index, write) in writes.into_iter().enumerate() {
        if index > 0 {
            world.pause(6).await;
        }
        let lag = if world.strikes("lagging index", 0.1) { world.pick(20_000) } else { 0 };
        let (key, visible) =
            (target(&write).0.clone(), world.now() + Duration::from_millis(lag as u64));
        let table = &mut world.state().table;
        let item = if let Write::Put(item, _) = write { Some(*item) } else { None };
        let is_indexed = item.as_ref().is_some_and(|it| it.due.is_some() || it.listing.is_some());
        if is_indexed || table.indexed.contains_key(&key) {
            table.indexed.entry(key.clone()).or_default().push((visible, item.clone()));
        }
        match item {
            Some(item) => _ = table.items.insert(key, item),
            None => {
                _ = (table.items.remove(&key), table.windows.remove(&key), table.sets.remove(&key))
            }
        }
    }
    world.state().table.in_transaction.retain(|key| !keys.contains(key));
    Ok(())
}

#[async_trait]
impl Table for Process {
    async fn get(&self, key: &ItemKey) -> Result<Option<Item>, ServiceError> {
        self.travel().await?;
        while self.world.state().table.in_transaction.contains(key) {
            self.world.pause(3).await;
        }
        Ok(self.world.state().table.items.get(key).cloned())
    }

    async fn range(&self, range: &Range) -> Result<Vec<Item>, ServiceError> {
        self.travel().await?;
        if self.world.state().queries_fail {
            return Err(ServiceError::unavailable("the query failed"));
        }
        let key = |sk: &String| ItemKey { pk: range.pk.clone(), sk: sk.clone() };
        let mut items: Vec<_> = self
            .world
            .state()
            .table
            .items
            .range(key(&range.from)..=key(&range.to))
            .map(|it| it.1.clone())
            .collect();
        if range.backward {
            items.reverse();
        }
        items.truncate(range.limit.unwrap_or(usize::MAX));
        self.world.pause(6).await;
        Ok(items)
    }

    async fn write(&self, writes: Vec<Write>) -> Result<(), ServiceError> {
        let timed_out = || Err(ServiceError::unavailable("timed out"));
        self.hazard("crash before a write").await;
        self.travel().await?;
        if writes.len() > 1 && self.strikes("transaction conflict", 0.04) {
            return Err(ServiceError::Conflict);
        }
        let (world, id) = (self.world.clone(), self.id);
        if self.strikes("write lands after its time-out", 0.02) {
            tokio::spawn(async move {
                world.pause(300).await;
                apply(world, id, writes).await
            });
            return timed_out();
        }
        // Spawned, since the death of its caller does not stop a transaction.
        let outcome = tokio::spawn(apply(world, id, writes)).await.unwrap();
        self.hazard("crash after a write").await;
        if self.strikes("write succeeds but times out", 0.04) {
            return timed_out();
        }
        // The SDK's own retry of a write that did succeed fails its condition.
        if self.strikes("write succeeds but reports a conflict", 0.02) {
            Err(ServiceError::Conflict)
        } else {
            outcome
        }
    }

    async fn due(&self, shard: &str, until: Time) -> Result<Vec<(ItemKey, Time)>, ServiceError> {
        self.travel().await?;
        let state = self.world.state();
        let due = state.table.index(self.world.now()).filter_map(|item| {
            item.due
                .as_ref()
                .filter(|due| due.shard == shard && due.at <= until)
                .map(|due| (item.key.clone(), due.at))
        });
        let mut due: Vec<_> = due.collect();
        due.sort_by_key(|(_, at)| *at);
        Ok(due)
    }

    async fn search(&self, search: &Search, limit: usize) -> Result<Vec<String>, ServiceError> {
        self.travel().await?;
        Ok(self
            .world
            .state()
            .table
            .matching(search, self.world.now())
            .into_iter()
            .take(limit)
            .collect())
    }

    async fn count(&self, search: &Search) -> Result<usize, ServiceError> {
        Ok(self.search(search, usize::MAX).await?.len())
    }

    async fn update_window(&self, change: &WindowUpdate) -> Result<(bool, Window), ServiceError> {
        self.travel().await?;
        let mut state = self.world.state();
        let window = state.table.windows.entry(change.key.clone()).or_default();
        let fits = window.total <= change.max_total;
        if fits {
            window.total += change.calls;
            window.marks.insert(change.second, window.total);
            window.marks.retain(|second, _| !change.spent_marks.contains(second));
        }
        Ok((fits, window.clone()))
    }

    async fn add_member(
        &self,
        key: &ItemKey,
        member: &str,
        capacity: usize,
    ) -> Result<Option<Vec<String>>, ServiceError> {
        self.travel().await?;
        let mut state = self.world.state();
        let set = state.table.sets.entry(key.clone()).or_default();
        if set.len() >= capacity && !set.contains(member) {
            return Ok(Some(set.iter().cloned().collect()));
        }
        set.insert(member.to_owned());
        Ok(None)
    }

    async fn remove_members(
        &self,
        key: &ItemKey,
        members: Vec<String>,
    ) -> Result<(), ServiceError> {
        self.travel().await?;
        self.world
            .state()
            .table
            .sets
            .entry(key.clone())
            .or_default()
            .retain(|member| !members.contains(member));
        Ok(())
    }
}
