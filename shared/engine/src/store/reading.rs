//! Reads a task: its head, its newest entries, and then those that a reader lacks.
//!
//! A query can see part of a transaction, which is [`ServiceError::Conflict`].

use domain::limits::COMMITS_READ_WITH_HEAD;
use domain::outline::Gap;
use domain::{Entry, Head, Log, LogEvent, Seq, TaskKey, Time, WriteId};

use super::batch::{self, Batch};
use super::{Stored, Tasks, keys};
use crate::ServiceError;
use crate::ports::table::{Item, Range};

/// What a task has gained after some entry.
pub(crate) struct Tail {
    pub(crate) head: Head,
    /// The write that left the head as it is.
    pub(crate) write: WriteId,
    pub(crate) entries: Vec<Entry>,
    /// The writes that added those entries.
    pub(crate) entry_writes: Vec<WriteId>,
}

impl Tail {
    /// `batches` must be all that come after number `seq`.
    fn of(
        (head, write): (Head, WriteId),
        seq: Seq,
        batches: Vec<Batch>,
    ) -> Result<Self, ServiceError> {
        let mut tail = Self { head, write, entries: Vec::new(), entry_writes: Vec::new() };
        for mut batch in batches {
            if batch.first != seq + tail.entries.len() as Seq + 1
                || batch.version > tail.head.version
            {
                return Err(ServiceError::Conflict);
            }
            tail.entries.append(&mut batch.entries);
            tail.entry_writes.push(batch.write);
        }
        if tail.head.seq > seq + tail.entries.len() as Seq {
            return Err(ServiceError::Conflict);
        }
        Ok(tail)
    }
}

/// Takes the head off the end of `items`. Unset if there is none, or if it had expired by `now`.
fn pop_head(items: &mut Vec<Item>, now: Time) -> Result<Option<(Head, WriteId)>, ServiceError> {
    let Some(item) = items.pop_if(|item| item.key.sk == keys::HEAD) else { return Ok(None) };
    let Stored::<Head>(head) = item.parse()?;
    Ok((now < head.kept_until()).then_some((head, item.write)))
}

impl Tasks {
    /// Unset if there is none, or if it had expired by `now`.
    pub async fn head(&self, key: &TaskKey, now: Time) -> Result<Option<Head>, ServiceError> {
        let mut item = Vec::from_iter(self.0.table.get(&keys::head(key)).await?);
        Ok(pop_head(&mut item, now)?.map(|(head, _)| head))
    }

    /// The head and the newest entries.
    pub(crate) async fn open(&self, key: &TaskKey, now: Time) -> Result<Option<Log>, ServiceError> {
        let all = Range::between(keys::task(key), keys::BATCH, keys::HEAD);
        let newest = Range { backward: true, limit: Some(1 + COMMITS_READ_WITH_HEAD), ..all };
        let mut items = self.0.table.range(&newest).await?;
        items.reverse();
        let Some(head) = pop_head(&mut items, now)? else { return Ok(None) };
        let batches = batch::parse(items)?;
        // A log of format 1 has no outline, so it is read whole.
        let Some(outline) = batches.last().and_then(|batch| batch.outline) else {
            let whole = self.read_after(key, 0, now).await?;
            return Ok(whole.map(|tail| Log::new(tail.head, tail.write, tail.entries)));
        };
        let unread = batches[0].first - 1;
        let Tail { head, write, entries: newest, .. } = Tail::of(head, unread, batches)?;
        let mut entries = vec![Entry::new(Time(0), LogEvent::Unread(None)); unread as usize];
        entries.extend(newest);
        Ok(Some(Log { head, write, entries, outline }))
    }

    /// The head and the entries after number `seq`.
    pub(crate) async fn read_after(
        &self,
        key: &TaskKey,
        seq: Seq,
        now: Time,
    ) -> Result<Option<Tail>, ServiceError> {
        let range = Range::between(keys::task(key), keys::batch(key, seq + 1).sk, keys::HEAD);
        let mut items = self.0.table.range(&range).await?;
        let Some(head) = pop_head(&mut items, now)? else { return Ok(None) };
        let mut batches = batch::parse(items)?;
        batch::fetch(&self.0, key, &mut batches, |_, _| true).await?;
        Tail::of(head, seq, batches).map(Some)
    }

    /// Reads entries that `log` lacks.
    pub(crate) async fn fill(&self, log: &mut Log, gap: &Gap) -> Result<(), ServiceError> {
        let key = log.head.key();
        let items = self.batches_with(&key, *gap.numbers.start(), *gap.numbers.end()).await?;
        let mut batches = batch::parse(items)?;
        let is_wanted = |seq, kind| gap.numbers.contains(&seq) && gap.kinds.contains(&kind);
        batch::fetch(&self.0, &key, &mut batches, is_wanted).await?;
        for Batch { first, entries, .. } in batches {
            for (place, entry) in log.entries.iter_mut().skip(first as usize - 1).zip(entries) {
                if matches!(place.event, LogEvent::Unread(_)) {
                    *place = entry;
                }
            }
        }
        Ok(())
    }

    /// The items that hold the entries `from..=to`.
    async fn batches_with(
        &self,
        key: &TaskKey,
        from: Seq,
        to: Seq,
    ) -> Result<Vec<Item>, ServiceError> {
        let (table, sk) = (&self.0.table, |seq| keys::batch(key, seq).sk);
        let between = |from, to| Range::between(keys::task(key), sk(from), sk(to) + "~");
        let items = table.range(&between(from, to)).await?;
        if items.first().is_some_and(|item| item.key.sk == sk(from)) {
            return Ok(items);
        }
        // A batch is keyed by its first entry, so the one with `from` is the last before it.
        let mut earlier =
            table.range(&Range { backward: true, limit: Some(1), ..between(0, from) }).await?;
        if let Some(first) =
            earlier.iter().find(|it| batch::is_piece(it)).and_then(|it| keys::seq_of(&it.key))
        {
            earlier = table.range(&between(first, first)).await?;
        }
        earlier.extend(items);
        Ok(earlier)
    }
}
