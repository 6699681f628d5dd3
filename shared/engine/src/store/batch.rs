//! The entries of one commit, as one small item.
//!
//! If they are too large for that, each large kind of them is first written as pieces. Those are
//! named by their content, so another try at the commit does not write them again, and they count
//! only once a batch that names them is committed.

use std::collections::HashSet;

use domain::outline::{EntryKind, Outline};
use domain::{Entry, Head, LogEvent, Seq, TaskKey, Time, WriteId};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use protocol::{Json, Metadata};
use serde::{Deserialize, Serialize};

use super::{Items, Stored, keys, record};
use crate::ServiceError;
use crate::ports::table::{Condition, Item, Write};

/// A reader of any entry pays for its whole batch, and a poll for the newest few.
const INLINE_BYTES: usize = 8 * 1024;
const WRITES_AT_ONCE: usize = 4;
const READS_AT_ONCE: usize = 16;
/// In [`BatchRecord::order`].
const LETTERS: [(char, EntryKind); 3] =
    [('m', EntryKind::Message), ('o', EntryKind::Output), ('x', EntryKind::Other)];
const INLINE: char = '.';

/// `E` is an entry, borrowed for writing and owned after reading.
#[derive(Serialize, Deserialize)]
struct BatchRecord<E> {
    /// Of the head that goes with these entries.
    version: u64,
    /// Of the log up to the last of them. Format 1 has none.
    #[serde(default, with = "record")]
    outline: Option<Outline>,
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    entries: Vec<E>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    apart: Vec<PieceSet>,
    /// If any are apart, a letter for each entry that says where it is.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    order: String,
    /// In format 1, the whole record could be in pieces that sort after it: their id and number.
    #[serde(default, skip_serializing)]
    pieces: Option<(WriteId, usize)>,
}

/// A batch's entries of one kind. The pieces hold them without their time, which each try changes.
#[derive(Serialize, Deserialize)]
struct PieceSet {
    letter: char,
    #[serde(with = "record")]
    at: Time,
    digest: String,
    pieces: usize,
}

pub(super) struct Batch {
    /// The number of its first entry.
    pub(super) first: Seq,
    pub(super) write: WriteId,
    pub(super) version: u64,
    pub(super) outline: Option<Outline>,
    /// Those that are apart are unread until [`fetch`].
    pub(super) entries: Vec<Entry>,
    apart: Vec<PieceSet>,
}

/// The partition keys of the pieces that earlier tries have written.
#[derive(Default)]
pub(crate) struct WrittenPieces(HashSet<String>);

fn kind_of(letter: char) -> Option<EntryKind> {
    LETTERS.iter().find(|it| it.0 == letter).map(|it| it.1)
}

/// The item that adds `entries` to a log that has `seq` entries and this `outline`.
pub(super) async fn prepare(
    items: &Items,
    task: &Head,
    (seq, outline): (Seq, Outline),
    entries: &[Entry],
    write: WriteId,
    written: &mut WrittenPieces,
) -> Result<Item, ServiceError> {
    let mut record = BatchRecord {
        version: task.version,
        outline: Some(outline.with(seq, entries)),
        entries: Vec::new(),
        apart: Vec::new(),
        order: String::new(),
        pieces: None,
    };
    let is_large = record.outline.is_some_and(|after| after.size - outline.size > INLINE_BYTES);
    for (letter, kind) in LETTERS.into_iter().filter(|_| is_large) {
        let of_kind = entries.iter().filter(|entry| entry.event.kind() == kind);
        let timeless = of_kind.map(|it| (Stored(&it.event), Stored(&it.request_metadata)));
        let json = Json::of(&timeless.collect::<Vec<_>>());
        if json.as_str().len() > INLINE_BYTES / 2 {
            let digest = domain::digest(json.as_str())[..32].to_owned();
            let pieces = write_pieces(items, task, &digest, json.as_str(), written).await?;
            record.apart.push(PieceSet { letter, at: entries[0].at, digest, pieces });
        }
    }
    for entry in entries {
        let apart = record.apart.iter().find(|it| kind_of(it.letter) == Some(entry.event.kind()));
        record.entries.extend(apart.is_none().then_some(Stored(entry)));
        record.order.push(apart.map_or(INLINE, |apart| apart.letter));
    }
    if record.apart.is_empty() {
        record.order.clear();
    }
    Ok(Item::new(keys::batch(&task.key(), seq + 1), write, &record, Some(task.kept_until())))
}

/// Returns how many pieces `text` takes.
async fn write_pieces(
    items: &Items,
    task: &Head,
    digest: &str,
    text: &str,
    WrittenPieces(written): &mut WrittenPieces,
) -> Result<usize, ServiceError> {
    let keys = (0..).map(|index| keys::piece(&task.key(), digest, index));
    let pieces: Vec<_> = keys.zip(super::pieces(text)).collect();
    let count = pieces.len();
    let writes = pieces.into_iter().filter(|(key, _)| !written.contains(&key.pk)).map(
        |(key, piece)| async move {
            let (pk, expires) = (key.pk.clone(), Some(task.kept_until()));
            let item = Item::of_text(key, items.write_id(), piece.to_owned(), expires);
            items.table.write(vec![Write::put(item, Condition::None)]).await.map(|()| pk)
        },
    );
    let outcomes: Vec<_> =
        stream::iter(writes.collect::<Vec<_>>()).buffered(WRITES_AT_ONCE).collect().await;
    written.extend(outcomes.iter().flatten().cloned());
    outcomes.into_iter().try_for_each(|outcome| outcome.map(drop)).map(|()| count)
}

/// Whether the item is a piece of format 1.
pub(super) fn is_piece(item: &Item) -> bool {
    item.key.sk.matches('/').count() > 1
}

/// The batches among `items`, which are in key order.
pub(super) fn parse(items: Vec<Item>) -> Result<Vec<Batch>, ServiceError> {
    let malformed = || ServiceError::unreadable("a batch of entries is malformed");
    let mut items = items.into_iter().peekable();
    let mut batches = Vec::new();
    while let Some(item) = items.find(|item| !is_piece(item)) {
        let mut record: BatchRecord<Stored<Entry>> = item.parse()?;
        if let Some((set, _)) = record.pieces {
            let prefix = format!("{}/{:x}/", item.key.sk, set.0);
            let pieces = std::iter::from_fn(|| items.next_if(is_piece));
            let whole: String =
                pieces.filter(|it| it.key.sk.starts_with(&prefix)).map(|it| it.body).collect();
            record = serde_json::from_str(&whole)?;
        }
        let BatchRecord { version, outline, entries, apart, order, .. } = record;
        let mut inline = entries.into_iter().map(|Stored(entry)| entry);
        let placed = order.chars().map(|letter| match kind_of(letter) {
            None => inline.next(),
            kind => Some(Entry::new(Time(0), LogEvent::Unread(kind))),
        });
        let mut entries: Vec<_> = placed.collect::<Option<_>>().ok_or_else(malformed)?;
        entries.extend(inline);
        let first = keys::seq_of(&item.key).ok_or_else(malformed)?;
        batches.push(Batch { first, write: item.write, version, outline, entries, apart });
    }
    Ok(batches)
}

/// Reads the entries that are apart, of each kind that `is_wanted` somewhere in a batch.
pub(super) async fn fetch(
    items: &Items,
    task: &TaskKey,
    batches: &mut [Batch],
    is_wanted: impl Fn(Seq, EntryKind) -> bool,
) -> Result<(), ServiceError> {
    let mut reads = Vec::new();
    for batch in batches.iter_mut() {
        let unread =
            (batch.first..).zip(&batch.entries).filter_map(|(seq, entry)| match entry.event {
                LogEvent::Unread(kind) => kind.filter(|kind| is_wanted(seq, *kind)),
                _ => None,
            });
        let wanted: Vec<_> = unread.collect();
        batch.apart.retain(|apart| kind_of(apart.letter).is_some_and(|it| wanted.contains(&it)));
        reads.extend((!batch.apart.is_empty()).then(|| batch.read_apart(items, task)));
    }
    stream::iter(reads).buffer_unordered(READS_AT_ONCE).try_collect().await
}

impl Batch {
    async fn read_apart(&mut self, items: &Items, task: &TaskKey) -> Result<(), ServiceError> {
        for PieceSet { letter, at, digest, pieces } in std::mem::take(&mut self.apart) {
            let keys: Vec<_> = (0..pieces).map(|index| keys::piece(task, &digest, index)).collect();
            let pieces = try_join_all(keys.iter().map(|key| items.table.get(key))).await?;
            let json: Option<String> = pieces.into_iter().map(|piece| Some(piece?.body)).collect();
            let json = json.ok_or_else(|| ServiceError::unreadable("a piece of it is gone"))?;
            let read: Vec<(Stored<LogEvent>, Stored<Metadata>)> = serde_json::from_str(&json)?;
            let places =
                self.entries.iter_mut().filter(|it| it.event == LogEvent::Unread(kind_of(letter)));
            for (place, (Stored(event), Stored(request_metadata))) in places.zip(read) {
                *place = Entry { at, event, request_metadata };
            }
        }
        Ok(())
    }
}
