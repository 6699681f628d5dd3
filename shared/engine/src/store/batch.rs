//! The entries of one commit, as one item.
//!
//! Entries too large for an item are first written as pieces under keys of their own, and count
//! only once the batch that names them is committed. The pieces sort after their batch, so a query
//! that sees the batch sees them too.

use domain::text::cut;
use domain::{Entry, Head, Seq, WriteId};
use protocol::Json;
use serde::{Deserialize, Serialize};

use super::{Items, Stored, keys};
use crate::ServiceError;
use crate::ports::table::{BODY_BYTES, Condition, Item, ItemKey, Write};

const PIECES_AT_ONCE: usize = 4;

/// `E` is an entry, borrowed for writing and owned after reading.
#[derive(Serialize, Deserialize)]
struct BatchRecord<E> {
    /// Of the head that goes with these entries.
    version: u64,
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    entries: Vec<E>,
    /// In place of the entries: the id of their set of pieces, and how many there are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pieces: Option<(WriteId, usize)>,
}

pub(super) struct Batch {
    pub(super) key: ItemKey,
    pub(super) write: WriteId,
    pub(super) version: u64,
    pub(super) entries: Vec<Entry>,
}

fn piece_key(batch: &ItemKey, set: WriteId, index: usize) -> ItemKey {
    ItemKey { pk: batch.pk.clone(), sk: format!("{}/{:x}/{index:04}", batch.sk, set.0) }
}

/// The item that puts `entries` in the log from `seq` on. Any pieces are written here.
pub(super) async fn prepare(
    items: &Items,
    task: &Head,
    seq: Seq,
    entries: &[Entry],
    write: WriteId,
) -> Result<Item, ServiceError> {
    let (key, expires) = (keys::batch(&task.key(), seq), Some(task.kept_until()));
    let entries = entries.iter().map(Stored).collect();
    let mut record = BatchRecord { version: task.version, entries, pieces: None };
    let whole = Json::of(&record);
    let mut rest = whole.as_str();
    if rest.len() <= BODY_BYTES {
        return Ok(Item::of_text(key, write, rest.to_owned(), expires));
    }
    let (set, mut pieces) = (items.write_id(), Vec::new());
    while !rest.is_empty() {
        let piece = cut(rest, BODY_BYTES);
        rest = &rest[piece.len()..];
        pieces.push((piece_key(&key, set, pieces.len()), piece));
    }
    for together in pieces.chunks(PIECES_AT_ONCE) {
        let writes = together.iter().map(|(key, piece)| {
            let item = Item::of_text(key.clone(), write, (*piece).to_owned(), expires);
            items.table.write(vec![Write::put(item, Condition::None)])
        });
        futures_util::future::try_join_all(writes).await?;
    }
    (record.entries, record.pieces) = (Vec::new(), Some((set, pieces.len())));
    Ok(Item::new(key, write, &record, expires))
}

pub(super) fn is_in_pieces(batch: &Item) -> bool {
    let record = || batch.parse::<BatchRecord<Stored<Entry>>>();
    batch.body.len() < 100 && record().is_ok_and(|it| it.pieces.is_some())
}

/// The batches among `items`, which are in key order.
pub(super) fn assemble(items: Vec<Item>) -> Result<Vec<Batch>, ServiceError> {
    let is_piece = |item: &Item| item.key.sk.matches('/').count() > 1;
    let mut items = items.into_iter().peekable();
    let mut batches = Vec::new();
    while let Some(item) = items.find(|item| !is_piece(item)) {
        let mut record: BatchRecord<Stored<Entry>> = item.parse()?;
        if let Some((set, count)) = record.pieces {
            let (mut whole, mut joined) = (String::new(), 0);
            while let Some(piece) = items.next_if(is_piece) {
                if joined < count && piece.key == piece_key(&item.key, set, joined) {
                    whole += &piece.body;
                    joined += 1;
                }
            }
            record = serde_json::from_str(&whole)?;
        }
        let entries = record.entries.into_iter().map(|Stored(entry)| entry).collect();
        batches.push(Batch { key: item.key, write: item.write, version: record.version, entries });
    }
    Ok(batches)
}
