//! What the gateway keeps, as items of one [`Table`].
//!
//! The store reads no clock, wakes nobody and tries nothing twice. The [`crate::Engine`] does that.

mod audit;
mod batch;
mod cards;
mod configs;
mod issuers;
mod keys;
mod listing;
mod locks;
mod notifications;
mod peers;
mod queues;
mod quotas;
mod reading;
pub(crate) mod record;
mod sessions;
mod tasks;
mod usage;
mod webhooks;

use std::sync::Arc;

use async_stream::try_stream;
use domain::text::cut;
use domain::{Time, WriteId};
use futures_util::Stream;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::audit::{Audit, AuditPlace};
pub(crate) use self::cards::{Cards, Document};
pub use self::configs::Configs;
pub use self::issuers::Issuers;
pub(crate) use self::keys::{due_shards, task_budget};
pub(crate) use self::listing::Overdue;
pub use self::listing::{Filter, Listed, Listings};
pub(crate) use self::locks::{Lock, Locks};
pub use self::notifications::Notifications;
pub(crate) use self::notifications::StoredNotification;
pub use self::peers::Peers;
pub use self::queues::Queues;
pub(crate) use self::quotas::{Allowance, Quotas, WaitSlot};
pub(crate) use self::reading::Tail;
pub use self::record::{HasRecord, Stored};
pub use self::sessions::Sessions;
pub(crate) use self::sessions::TurnItem;
pub use self::tasks::Tasks;
pub(crate) use self::tasks::{Attempts, Duplicate, ExtraWrite};
pub use self::usage::{Tallies, UsageKey};
pub use self::webhooks::{StoredWebhook, Webhooks};
use crate::ServiceError;
use crate::ports::table::{BODY_BYTES, Condition, Item, ItemKey, Range, Write};
use crate::ports::{Random, Table};

/// The table, split by what it keeps.
pub struct Store {
    pub tasks: Tasks,
    pub listings: Listings,
    pub queues: Queues,
    pub sessions: Sessions,
    pub webhooks: Webhooks,
    pub notifications: Notifications,
    pub audit: Audit,
    pub usage: Tallies,
    pub peers: Peers,
    pub(crate) quotas: Quotas,
    pub configs: Configs,
    pub issuers: Issuers,
    pub(crate) cards: Cards,
    pub(crate) locks: Locks,
}

impl Store {
    pub(crate) fn new(table: Arc<dyn Table>, random: Arc<dyn Random>) -> Self {
        let items = Items { table, random, idle_tallies: Arc::default() };
        Self {
            tasks: Tasks(items.clone()),
            listings: Listings(items.clone()),
            queues: Queues(items.clone()),
            sessions: Sessions(items.clone()),
            webhooks: Webhooks(items.clone()),
            notifications: Notifications(items.clone()),
            audit: Audit(items.clone()),
            usage: Tallies(items.clone()),
            peers: Peers(items.clone()),
            quotas: Quotas(items.clone()),
            configs: Configs(items.clone()),
            issuers: Issuers(items.clone()),
            cards: Cards(items.clone()),
            locks: Locks(items),
        }
    }
}

/// What every part of the store works with: the table, and ids for its writes.
#[derive(Clone)]
struct Items {
    table: Arc<dyn Table>,
    random: Arc<dyn Random>,
    idle_tallies: Arc<usage::IdleTallies>,
}

impl Items {
    fn write_id(&self) -> WriteId {
        WriteId(self.random.id())
    }

    async fn read<T: DeserializeOwned>(&self, key: &ItemKey) -> Result<Option<T>, ServiceError> {
        self.table.get(key).await?.map(|item| item.parse()).transpose()
    }

    /// The items of `range` that have not expired, read as they are asked for. DynamoDB's page must
    /// have room for `per_read` of them.
    fn unexpired(
        &self,
        range: Range,
        per_read: usize,
        now: Time,
    ) -> impl Stream<Item = Result<Item, ServiceError>> {
        try_stream! {
            let (mut range, mut last) = (Range { limit: Some(per_read), ..range }, None);
            loop {
                let items = self.table.range(&range).await?;
                let next = items.get(per_read - 1).map(|item| item.key.sk.clone());
                for item in items {
                    if Some(&item.key.sk) != last.as_ref() && item.expires.is_none_or(|at| now < at) {
                        yield item;
                    }
                }
                let Some(next) = next else { break };
                *if range.backward { &mut range.to } else { &mut range.from } = next.clone();
                last = Some(next);
            }
        }
    }

    async fn overwrite(
        &self,
        key: ItemKey,
        value: &impl Serialize,
        expires: Option<Time>,
    ) -> Result<(), ServiceError> {
        let item = Item::new(key, self.write_id(), value, expires);
        self.table.write(vec![Write::put(item, Condition::None)]).await
    }

    async fn delete(&self, key: ItemKey) -> Result<(), ServiceError> {
        self.table.write(vec![Write::Delete(key, Condition::None)]).await
    }
}

/// `text`, cut into pieces that each fit in an item.
fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let piece = cut(text, BODY_BYTES);
        text = &text[piece.len()..];
        Some(piece).filter(|it| !it.is_empty())
    })
}
