//! What tasks have used, by day, peer and agent.
//!
//! It is counted in the transaction that ends the task, so exactly once. A counter that all shared
//! would make those transactions collide. So each process adds to tallies of its own, one commit
//! at a time, and a reader adds the tallies up.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use domain::limits::DAY_MS;
use domain::usage::{Day, Usage};
use domain::{AgentId, Head, Owner, PeerName, Tenant, Time, WriteId};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Items, keys};
use crate::ServiceError;
use crate::cache::Cache;
use crate::ports::table::{Condition, Item, ItemKey, Range, Write};

const READS_AT_ONCE: usize = 16;
/// Fewer than fill DynamoDB's page.
const TALLIES_PER_READ: usize = 2000;

/// Every tenant's usage.
pub struct Tallies(pub(super) Items);

/// Whose usage it is, and of which day.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct UsageKey {
    pub day: Day,
    pub peer: PeerName,
    pub agent: AgentId,
}

/// This process's tallies that no commit is writing: each one's id, and what it has stored.
#[derive(Default)]
pub(super) struct IdleTallies(Cache<(Tenant, UsageKey), Vec<(u128, Usage)>>);

/// A tally that one commit is to raise. If that commit fails, it may yet have happened, so the tally
/// is dropped and never written again.
pub(super) struct Tally {
    key: (Tenant, UsageKey),
    id: u128,
    sum: Usage,
}

impl Tally {
    /// What a change from `before` adds, on top of an idle tally or in a new one.
    pub(super) fn of_change(
        items: &Items,
        before: Option<&Head>,
        after: &Head,
        now: Time,
    ) -> Option<Self> {
        let used = Usage::of_change(before, after, now)?;
        let (peer, agent) = (after.owner.peer.clone(), after.agent.clone());
        let key = (after.owner.tenant.clone(), UsageKey { day: Day::of(now), peer, agent });
        let idle = items.idle_tallies.0.change(key.clone(), Vec::pop);
        let (id, mut sum) = idle.unwrap_or_else(|| (items.random.bits(), Usage::default()));
        sum += used;
        Some(Self { key, id, sum })
    }

    pub(super) fn write(&self, task: &Head, write: WriteId) -> Write {
        let (tenant, UsageKey { day, peer, agent }) = &self.key;
        let sk = format!("{day}/{peer}/{agent}/{:x}", self.id);
        let expires = day.end() + Duration::from_millis(task.audit_days * DAY_MS);
        let item = Item::new(
            ItemKey { pk: keys::usage(tenant, peer), sk },
            write,
            &self.sum,
            Some(expires),
        );
        Write::put(item, Condition::None)
    }

    /// Its commit has happened, so the next can add to it.
    pub(super) fn was_stored(self, items: &Items) {
        items.idle_tallies.0.change(self.key, |idle| idle.push((self.id, self.sum)));
    }
}

fn key_of(item: &Item) -> Option<UsageKey> {
    let mut fields = item.key.sk.split('/').map(str::to_owned);
    Some(UsageKey {
        day: fields.next()?.parse().ok()?,
        peer: PeerName::trusted(fields.next()?),
        agent: AgentId::trusted(fields.next()?),
    })
}

impl Tallies {
    /// The usage from `since` to `until`, both included, of one peer or of all.
    pub async fn between(
        &self,
        tenant: &Tenant,
        peer: Option<&PeerName>,
        (since, until): (Day, Day),
        now: Time,
    ) -> Result<BTreeMap<UsageKey, Usage>, ServiceError> {
        let shards =
            peer.map_or_else(|| keys::usage_shards(tenant), |it| vec![keys::usage(tenant, it)]);
        let ranges =
            shards.into_iter().map(|pk| Range::between(pk, since.to_string(), format!("{until}~")));
        let sums = stream::iter(ranges).map(|range| self.sums(range, now)).buffered(READS_AT_ONCE);
        let sums: Vec<_> = sums.try_collect().await?;
        let sums = sums.into_iter().flat_map(|(sums, _)| sums);
        Ok(sums.filter(|(key, _)| peer.is_none_or(|it| *it == key.peer)).collect())
    }

    /// What a peer has used today, and how many tallies say so.
    pub(crate) async fn today(
        &self,
        owner: &Owner,
        now: Time,
    ) -> Result<(Usage, usize), ServiceError> {
        let prefix = format!("{}/{}/", Day::of(now), owner.peer);
        let range =
            Range::between(keys::usage(&owner.tenant, &owner.peer), prefix.clone(), prefix + "~");
        let ((sums, tallies), mut total) = (self.sums(range, now).await?, Usage::default());
        sums.into_values().for_each(|it| total += it);
        Ok((total, tallies))
    }

    async fn sums(
        &self,
        range: Range,
        now: Time,
    ) -> Result<(BTreeMap<UsageKey, Usage>, usize), ServiceError> {
        let (mut sums, mut count) = (BTreeMap::<_, Usage>::new(), 0);
        let mut tallies = pin!(self.0.unexpired(range, TALLIES_PER_READ, now));
        while let Some(tally) = tallies.try_next().await? {
            let key = key_of(&tally)
                .ok_or_else(|| ServiceError::unreadable("a tally's key is malformed"))?;
            *sums.entry(key).or_default() += tally.parse()?;
            count += 1;
        }
        Ok((sums, count))
    }
}
