//! What the gateway keeps, as items of one [`Table`].
//!
//! The store reads no clock, wakes nobody and tries nothing twice. The [`crate::Engine`] does that.

mod batch;
mod cards;
mod configs;
mod issuers;
mod keys;
mod listing;
mod locks;
mod peers;
mod queues;
mod quotas;
mod reading;
pub(crate) mod record;
mod sessions;
mod tasks;
mod webhooks;

use std::sync::Arc;

use domain::{Time, WriteId};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::cards::{Cards, Document};
pub use self::configs::Configs;
pub use self::issuers::Issuers;
pub(crate) use self::keys::due_shards;
pub(crate) use self::listing::Overdue;
pub use self::listing::{Filter, Listed, Listings};
pub(crate) use self::locks::{Lock, Locks};
pub use self::peers::Peers;
pub use self::queues::Queues;
pub(crate) use self::quotas::{Allowance, Quotas, WaitSlot};
pub(crate) use self::reading::Tail;
pub use self::record::{HasRecord, Stored};
pub use self::sessions::Sessions;
pub(crate) use self::sessions::TurnItem;
pub use self::tasks::Tasks;
pub(crate) use self::tasks::{Attempts, Duplicate, ExtraWrite};
pub use self::webhooks::{StoredWebhook, Webhooks};
use crate::ServiceError;
use crate::ports::table::{Condition, Item, ItemKey, Write};
use crate::ports::{Random, Table};

/// The table, split by what it keeps.
pub struct Store {
    pub tasks: Tasks,
    pub listings: Listings,
    pub queues: Queues,
    pub sessions: Sessions,
    pub webhooks: Webhooks,
    pub peers: Peers,
    pub(crate) quotas: Quotas,
    pub configs: Configs,
    pub issuers: Issuers,
    pub(crate) cards: Cards,
    pub(crate) locks: Locks,
}

impl Store {
    pub(crate) fn new(table: Arc<dyn Table>, random: Arc<dyn Random>) -> Self {
        let items = Items { table, random };
        Self {
            tasks: Tasks(items.clone()),
            listings: Listings(items.clone()),
            queues: Queues(items.clone()),
            sessions: Sessions(items.clone()),
            webhooks: Webhooks(items.clone()),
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
}

impl Items {
    fn write_id(&self) -> WriteId {
        WriteId(self.random.id())
    }

    async fn read<T: DeserializeOwned>(&self, key: &ItemKey) -> Result<Option<T>, ServiceError> {
        self.table.get(key).await?.map(|item| item.parse()).transpose()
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
