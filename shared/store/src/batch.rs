//! The entries of one commit, as one item.
//!
//! Entries too large for an item are first written as pieces under keys of their own, and count
//! only once the batch that names them is committed. The pieces sort after their batch, so a query
//! that sees the batch sees them too.

use std::borrow::Cow;

use domain::prompt::cut;
use domain::{Entry, Seq, Stamp, Task};
use protocol::Json;
use serde::{Deserialize, Serialize};

use crate::table::{BODY_BYTES, Expect, Item, Key, Write};
use crate::{Error, Store, keys};

#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    /// Of the head that goes with these entries.
    version: u64,
    #[serde(default, skip_serializing_if = "<[Entry]>::is_empty")]
    entries: Cow<'a, [Entry]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pieces: Option<(Stamp, usize)>,
}

pub(crate) struct Batch {
    pub(crate) key: Key,
    pub(crate) stamp: Stamp,
    pub(crate) version: u64,
    pub(crate) entries: Vec<Entry>,
}

fn piece_key(batch: &Key, set: Stamp, index: usize) -> Key {
    Key { pk: batch.pk.clone(), sk: format!("{}/{:x}/{index:04}", batch.sk, set.0) }
}

impl Store {
    /// The item that puts `entries` in the log from `seq` on. Any pieces are written here.
    pub(crate) async fn prepare_batch(
        &self,
        task: &Task,
        seq: Seq,
        entries: &[Entry],
        stamp: Stamp,
    ) -> Result<Item, Error> {
        let (key, expires) = (keys::batch(&task.key(), seq), Some(task.kept_until()));
        let whole =
            Json::of(&Stored { version: task.version, entries: entries.into(), pieces: None });
        let mut rest = whole.as_str();
        if rest.len() <= BODY_BYTES {
            return Ok(Item::of_text(key, stamp, rest.to_owned(), expires));
        }
        let (set, mut pieces) = (self.stamp(), Vec::new());
        while !rest.is_empty() {
            let piece = cut(rest, BODY_BYTES);
            rest = &rest[piece.len()..];
            pieces.push(piece);
        }
        for (group, together) in pieces.chunks(4).enumerate() {
            let writes = together.iter().enumerate().map(|(index, piece)| {
                let key = piece_key(&key, set, group * 4 + index);
                let item = Item::of_text(key, stamp, (*piece).to_owned(), expires);
                self.table.write(vec![Write::put(item, Expect::Anything)])
            });
            futures_util::future::try_join_all(writes).await?;
        }
        let pieces = Some((set, pieces.len()));
        Ok(Item::new(
            key,
            stamp,
            &Stored { version: task.version, entries: Cow::default(), pieces },
            expires,
        ))
    }
}

pub(crate) fn is_in_pieces(batch: &Item) -> bool {
    batch.body.len() < 100 && batch.parse::<Stored<'static>>().is_ok_and(|it| it.pieces.is_some())
}

/// The batches among `items`, which are in key order.
pub(crate) fn assemble(items: Vec<Item>) -> Result<Vec<Batch>, Error> {
    let is_piece = |item: &Item| item.key.sk.matches('/').count() > 1;
    let mut items = items.into_iter().peekable();
    let mut batches = Vec::new();
    while let Some(item) = items.find(|item| !is_piece(item)) {
        let mut stored: Stored<'static> = item.parse()?;
        if let Some((set, count)) = stored.pieces {
            let (mut whole, mut joined) = (String::new(), 0);
            while let Some(piece) = items.next_if(is_piece) {
                if joined < count && piece.key == piece_key(&item.key, set, joined) {
                    whole += &piece.body;
                    joined += 1;
                }
            }
            stored = serde_json::from_str(&whole)?;
        }
        let (version, entries) = (stored.version, stored.entries.into_owned());
        batches.push(Batch { key: item.key, stamp: item.stamp, version, entries });
    }
    Ok(batches)
}
