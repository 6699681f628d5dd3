//! The few things that the gateway asks of DynamoDB.

use async_trait::async_trait;
use domain::rate::Window;
use domain::{Stamp, Time};
use protocol::Json;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// On every item. A release opens all earlier formats and refuses later ones.
pub const FORMAT: u64 = 1;
/// Leaves room for keys under DynamoDB's 400 KB.
pub const BODY_BYTES: usize = 350_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub pk: String,
    pub sk: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub key: Key,
    /// New with every write, and what the next write is conditioned on.
    pub stamp: Stamp,
    pub body: String,
    /// An expired item stays readable for days, so readers check for themselves.
    pub expires: Option<Time>,
    pub due: Option<Due>,
    pub listing: Option<Listing>,
}

impl Item {
    pub fn new(key: Key, stamp: Stamp, value: &impl Serialize, expires: Option<Time>) -> Self {
        Self::of_text(key, stamp, Json::of(value).as_str().to_owned(), expires)
    }

    pub fn of_text(key: Key, stamp: Stamp, body: String, expires: Option<Time>) -> Self {
        Self { key, stamp, body, expires, due: None, listing: None }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expect {
    Anything,
    Absent,
    Stamp(Stamp),
}

impl From<Option<Stamp>> for Expect {
    fn from(read: Option<Stamp>) -> Self {
        read.map_or(Self::Absent, Self::Stamp)
    }
}

#[derive(Clone, Debug)]
pub enum Write {
    Put(Box<Item>, Expect),
    Delete(Key, Expect),
}

impl Write {
    pub fn put(item: Item, expect: Expect) -> Self {
        Self::Put(Box::new(item), expect)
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
pub struct Tally {
    pub key: Key,
    pub calls: u64,
    pub max_total: u64,
    pub second: u64,
    pub spent_marks: Vec<u64>,
}

/// Reads of the table are strongly consistent. Reads of an index may lag.
#[async_trait]
pub trait Table: Send + Sync {
    async fn get(&self, key: &Key) -> Result<Option<Item>, Error>;

    /// May see part of a transaction.
    async fn range(&self, range: &Range) -> Result<Vec<Item>, Error>;

    /// All or nothing.
    async fn write(&self, writes: Vec<Write>) -> Result<(), Error>;

    /// What is due in a shard by `until`, earliest first.
    async fn due(&self, shard: &str, until: Time) -> Result<Vec<(Key, Time)>, Error>;

    /// The highest `limit` orders that match, highest first.
    async fn search(&self, search: &Search, limit: usize) -> Result<Vec<String>, Error>;

    async fn count(&self, search: &Search) -> Result<usize, Error>;

    /// Whether the calls were added, and the window as it now is.
    async fn tally(&self, tally: &Tally) -> Result<(bool, Window), Error>;

    /// Adds a member to a set with fewer than `capacity`. If the set is full, returns its members.
    async fn join(
        &self,
        key: &Key,
        member: &str,
        capacity: usize,
    ) -> Result<Option<Vec<String>>, Error>;

    async fn leave(&self, key: &Key, members: Vec<String>) -> Result<(), Error>;
}
