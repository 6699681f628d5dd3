//! DynamoDB at its worst: transactions that a query sees half of, writes that land after they
//! time out, hot partitions, indexes that lag, and a TTL that never deletes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use domain::Time;
use domain::rate::Window;
use engine::ServiceError;
use engine::ports::table::{Condition, Item, ItemKey, Range, Search, Table, WindowUpdate, Write};

use crate::process::{Process, Role};
use crate::promises;
use crate::world::World;

#[derive(Default)]
pub(crate) struct Items {
    pub(crate) items: BTreeMap<ItemKey, Item>,
    in_transaction: BTreeSet<ItemKey>,
    /// Each item's versions, with the time from which the indexes show them.
    indexed: BTreeMap<ItemKey, Vec<(Time, Option<Item>)>>,
    /// The keys that each shard of the due index has ever had.
    shards: BTreeMap<String, BTreeSet<ItemKey>>,
    /// The write units that each partition had left, and when.
    units_left: BTreeMap<String, (f64, Time)>,
    windows: BTreeMap<ItemKey, Window>,
    pub(crate) sets: BTreeMap<ItemKey, BTreeSet<String>>,
}

impl Items {
    pub(crate) fn has_due_work(&self) -> bool {
        self.items.values().any(|item| item.due.is_some())
    }

    /// The item as the indexes show it.
    fn in_index(&self, key: &ItemKey, now: Time) -> Option<&Item> {
        self.indexed[key].iter().rfind(|(from, _)| *from <= now)?.1.as_ref()
    }

    /// Charges the partitions, unless one has no units left. A write may overdraw them.
    fn charge(&mut self, writes: &[Write], per_second: f64, now: Time) -> bool {
        for write in writes {
            let (left, since) =
                self.units_left.entry(target(write).0.pk.clone()).or_insert((per_second, now));
            *left = (*left + (now - std::mem::replace(since, now)).as_secs_f64() * per_second)
                .min(per_second);
            if *left <= 0.0 {
                return false;
            }
        }
        for write in writes {
            let bytes = if let Write::Put(item, _) = write { item.body.len() } else { 0 };
            let units = (bytes / 1024 + 1) * writes.len().min(2);
            self.units_left.entry(target(write).0.pk.clone()).and_modify(|it| it.0 -= units as f64);
        }
        true
    }

    fn matching(&self, search: &Search, now: Time) -> Vec<String> {
        let items = self.indexed.keys().filter_map(|key| self.in_index(key, now));
        let listings = items.filter_map(|item| item.listing.as_ref()).filter(|it| {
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
        if key.sk == "piece" {
            world.state().count("piece of large content written");
        }
        let table = &mut world.state().table;
        let item = if let Write::Put(item, _) = write { Some(*item) } else { None };
        let is_indexed = item.as_ref().is_some_and(|it| it.due.is_some() || it.listing.is_some());
        if let Some(due) = item.as_ref().and_then(|it| it.due.as_ref()) {
            table.shards.entry(due.shard.clone()).or_default().insert(key.clone());
        }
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

impl Process {
    async fn reach_table(&self) -> Result<(), ServiceError> {
        self.travel().await?;
        let state = &mut *self.world.state();
        if self.role != Role::Operator && state.conditions.store_outage.contains(&self.world.now())
        {
            state.count("store out");
            return Err(ServiceError::unavailable("the store is out"));
        }
        Ok(())
    }

    fn is_within_throughput(&self, writes: &[Write]) -> bool {
        let state = &mut *self.world.state();
        let fits = self.role == Role::Operator
            || state.table.charge(writes, state.conditions.partition_write_units, self.world.now());
        state.count(if fits { "write" } else { "partition throttled" });
        fits
    }
}

#[async_trait]
impl Table for Process {
    async fn get(&self, key: &ItemKey) -> Result<Option<Item>, ServiceError> {
        self.reach_table().await?;
        while self.world.state().table.in_transaction.contains(key) {
            self.world.pause(3).await;
        }
        Ok(self.world.state().table.items.get(key).cloned())
    }

    async fn range(&self, range: &Range) -> Result<Vec<Item>, ServiceError> {
        self.reach_table().await?;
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
        if let Some(limit) = range.limit {
            let mut bytes = 0;
            items.truncate(limit);
            items.retain(|item| {
                bytes += item.body.len();
                bytes - item.body.len() < 1 << 20
            });
        }
        self.world.pause(6).await;
        Ok(items)
    }

    async fn write(&self, writes: Vec<Write>) -> Result<(), ServiceError> {
        let timed_out = || Err(ServiceError::unavailable("timed out"));
        self.hazard("crash before a write").await;
        self.reach_table().await?;
        if !self.is_within_throughput(&writes) {
            return Err(ServiceError::unavailable("the partition is throttled"));
        }
        if writes.len() > 1 && self.strikes("transaction conflict", 0.04) {
            return Err(ServiceError::Conflict);
        }
        let (world, id) = (self.world.clone(), self.id());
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
        if self.role == Role::Worker && std::mem::take(&mut self.world.state().next_write_hangs) {
            tokio::time::sleep(Duration::from_secs(3)).await;
            return timed_out();
        }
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
        self.reach_table().await?;
        let state = self.world.state();
        let keys = state.table.shards.get(shard).into_iter().flatten();
        let due =
            keys.filter_map(|key| state.table.in_index(key, self.world.now())).filter_map(|item| {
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
        self.reach_table().await?;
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
        self.reach_table().await?;
        let mut state = self.world.state();
        let window = state.table.windows.entry(change.key.clone()).or_default();
        let fits = window.total <= change.max_total;
        if fits {
            window.total = window.total.strict_add_signed(change.calls);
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
        self.reach_table().await?;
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
        self.reach_table().await?;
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
