//! The storage port: the few things that the gateway asks of a database.
//!
//! It is kept this low so that every store shares the commit logic and the simulation.
//! `tests/simulation/contract.rs` has the tests that an implementation must pass.

use async_trait::async_trait;
use domain::rate::Window;
use domain::{Time, WriteId};
use protocol::Json;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ServiceError;

/// On every item. A release opens all earlier formats and refuses later ones.
pub const FORMAT: u64 = 5;
/// Leaves room for keys under DynamoDB's 400 KB.
pub const BODY_BYTES: usize = 350_000;
/// What a [`Search`] can filter on, in the order of [`Listing::labels`].
pub const LABELS: [&str; 3] = ["listState", "listContext", "listAgent"];

/// Where an item is. docs/architecture.md lists the keys in use.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ItemKey {
    /// The partition key.
    pub pk: String,
    /// The sort key, which orders the items of a partition by its bytes.
    pub sk: String,
}

/// One row of the table.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub key: ItemKey,
    /// [`FORMAT`], unless it was written in an earlier one.
    pub format: u64,
    /// New with every write, and what the next write is conditioned on.
    pub write: WriteId,
    pub body: String,
    /// An expired item stays readable for days, so readers check for themselves.
    pub expires: Option<Time>,
    /// This and `listing` feed the indexes. A read need not return them.
    pub due: Option<Due>,
    pub listing: Option<Listing>,
}

impl Item {
    /// An item whose body is `value` as JSON.
    pub fn new(
        key: ItemKey,
        write: WriteId,
        value: &impl Serialize,
        expires: Option<Time>,
    ) -> Self {
        Self::of_text(key, write, Json::of(value).as_str().to_owned(), expires)
    }

    /// An item whose body is `body` as it is.
    pub fn of_text(key: ItemKey, write: WriteId, body: String, expires: Option<Time>) -> Self {
        Self { key, format: FORMAT, write, body, expires, due: None, listing: None }
    }

    /// The body, read as JSON.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, ServiceError> {
        Ok(serde_json::from_str(&self.body)?)
    }
}

/// An item's place in the index of unfinished work.
#[derive(Clone, Debug, PartialEq)]
pub struct Due {
    pub shard: String,
    pub at: Time,
}

/// A task's place in the index of its owner's tasks, and what that index can filter on.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    pub owner: String,
    pub order: String,
    pub labels: [(&'static str, String); 3],
    pub until: Time,
}

/// What must be true of an item for a write to it to happen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    None,
    Absent,
    /// It is as this write left it.
    WrittenBy(WriteId),
}

/// That an item is still as it was read.
impl From<Option<WriteId>> for Condition {
    fn from(read: Option<WriteId>) -> Self {
        read.map_or(Self::Absent, Self::WrittenBy)
    }
}

#[derive(Clone, Debug)]
pub enum Write {
    Put(Box<Item>, Condition),
    Delete(ItemKey, Condition),
}

impl Write {
    pub fn put(item: Item, condition: Condition) -> Self {
        Self::Put(Box::new(item), condition)
    }
}

/// The items of one partition whose sort keys are in `from..=to`.
#[derive(Clone, Debug)]
pub struct Range {
    pub pk: String,
    pub from: String,
    pub to: String,
    pub backward: bool,
    /// With a limit, the result also ends at DynamoDB's page of 1 MB.
    pub limit: Option<usize>,
}

impl Range {
    pub fn between(pk: String, from: impl Into<String>, to: impl Into<String>) -> Self {
        Self { pk, from: from.into(), to: to.into(), backward: false, limit: None }
    }

    /// Every item whose sort key is made of printable ASCII and starts below `~`.
    pub fn whole(pk: String) -> Self {
        Self::between(pk, "!", "~")
    }
}

/// An owner's listings with an order in `from..=to`, these labels and an `until` after `now`.
#[derive(Clone, Debug)]
pub struct Search {
    pub owner: String,
    pub from: String,
    pub to: String,
    pub labels: Vec<(&'static str, String)>,
    pub now: Time,
}

/// Adds `calls` to a rate window, if its total is at most `max_total` beforehand.
#[derive(Clone, Debug)]
pub struct WindowUpdate {
    pub key: ItemKey,
    /// Negative to take back calls that were counted.
    pub calls: i64,
    pub max_total: u64,
    /// The second, or the day, whose mark is set to the new total.
    pub second: u64,
    /// The seconds whose marks are removed.
    pub spent_marks: Vec<u64>,
}

/// Reads of the table are strongly consistent. Reads of an index may lag.
#[async_trait]
pub trait Table: Send + Sync {
    async fn get(&self, key: &ItemKey) -> Result<Option<Item>, ServiceError>;

    /// May see part of a transaction.
    async fn range(&self, range: &Range) -> Result<Vec<Item>, ServiceError>;

    /// All or nothing. [`ServiceError::Conflict`] if a condition does not hold.
    async fn write(&self, writes: Vec<Write>) -> Result<(), ServiceError>;

    /// What is due in a shard by `until`, earliest first.
    async fn due(&self, shard: &str, until: Time) -> Result<Vec<(ItemKey, Time)>, ServiceError>;

    /// The highest `limit` orders that match, highest first.
    async fn search(&self, search: &Search, limit: usize) -> Result<Vec<String>, ServiceError>;

    /// How many match.
    async fn count(&self, search: &Search) -> Result<usize, ServiceError>;

    /// Whether the calls were added, and the window as it now is.
    async fn update_window(&self, change: &WindowUpdate) -> Result<(bool, Window), ServiceError>;

    /// Adds a member to a set with fewer than `capacity`. If the set is full, returns its members.
    /// Adding one that is already there succeeds, so that a retry does.
    async fn add_member(
        &self,
        key: &ItemKey,
        member: &str,
        capacity: usize,
    ) -> Result<Option<Vec<String>>, ServiceError>;

    async fn remove_members(&self, key: &ItemKey, members: Vec<String>)
    -> Result<(), ServiceError>;
}
