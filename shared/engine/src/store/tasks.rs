//! Tasks: a head and its entries. Each write is one transaction with all else that it changes.

use std::time::Duration;

use domain::config::{Agent, TenantConfig};
use domain::history::SessionChange;
use domain::webhook::Webhook;
use domain::{Draft, Entry, Head, Log, NewTask, Phase, Seq, TaskId, TaskKey, Time, WriteId};
use futures_util::future::try_join;
use protocol::{State, Status};
use serde::{Deserialize, Serialize};

use super::queues::Queue;
use super::{Items, Stored, batch, keys, listing, record, sessions, webhooks};
use crate::ServiceError;
use crate::ports::Job;
use crate::ports::table::{Condition, Due, Item, Range, Write};

/// Larger tasks are read by the worker and not sent to it.
const INLINE_BYTES: usize = 100_000;

/// Every task's head and log. The [`crate::Engine`] has the same operations with retries.
pub struct Tasks(pub(super) Items);

/// What a task has gained after some entry.
pub(crate) struct Tail {
    pub(crate) head: Head,
    /// The write that left the head as it is.
    pub(crate) write: WriteId,
    pub(crate) entries: Vec<Entry>,
    /// The writes that added those entries.
    pub(crate) entry_writes: Vec<WriteId>,
}

/// What came before a new task: its context's queue, and any earlier copy of its message.
pub(crate) struct QueueAndDuplicate {
    queue: Queue,
    duplicate: Option<(FingerprintRecord, WriteId)>,
}

#[derive(Serialize, Deserialize)]
struct FingerprintRecord {
    task: TaskId,
    #[serde(with = "record")]
    until: Time,
}

/// A write that stands or falls with a change to the task.
pub(crate) enum ExtraWrite<'a> {
    Webhook(&'a (dyn Fn(&Log) -> Webhook + Sync)),
    WebhookRemoval(&'a str),
    /// Joins the queue of an agent that takes this many runs at once.
    AgentQueue(usize),
    Session(&'a [SessionChange]),
}

/// One try at a commit.
pub(crate) struct Attempt<'a> {
    /// The same for every try, so that one which reported failure can be found to have happened.
    pub(crate) write: WriteId,
    pub(crate) is_first: bool,
    pub(crate) extra: Option<ExtraWrite<'a>>,
}

impl QueueAndDuplicate {
    /// How many unfinished tasks the context has.
    pub(crate) fn queued(&self) -> usize {
        self.queue.tasks().len()
    }

    /// The task that the same message started, within the window for resends.
    pub(crate) fn first_task(&self, now: Time) -> Option<TaskId> {
        self.duplicate
            .as_ref()
            .filter(|(duplicate, _)| now < duplicate.until)
            .map(|(duplicate, _)| duplicate.task)
    }
}

impl Tasks {
    /// Unset if there is none, or if it had expired by `now`.
    pub async fn head(&self, key: &TaskKey, now: Time) -> Result<Option<Head>, ServiceError> {
        let head = self.0.read(&keys::head(key)).await?.map(|Stored::<Head>(head)| head);
        Ok(head.filter(|head| now < head.kept_until()))
    }

    /// The head and the entries after number `seq`, in one query. That query can see part of a
    /// transaction, which is [`ServiceError::Conflict`].
    pub(crate) async fn read_after(
        &self,
        key: &TaskKey,
        seq: Seq,
        now: Time,
    ) -> Result<Option<Tail>, ServiceError> {
        let range = Range::between(keys::task(key), keys::batch(key, seq + 1).sk, keys::HEAD);
        let mut items = self.0.table.range(&range).await?;
        let Some(item) = items.pop_if(|item| item.key.sk == keys::HEAD) else { return Ok(None) };
        let Stored::<Head>(head) = item.parse()?;
        if now >= head.kept_until() {
            return Ok(None);
        }
        let mut tail = Tail { head, write: item.write, entries: vec![], entry_writes: vec![] };
        for mut batch in batch::assemble(items)? {
            let next = seq + tail.entries.len() as Seq + 1;
            if batch.key != keys::batch(key, next) || batch.version > tail.head.version {
                return Err(ServiceError::Conflict);
            }
            tail.entries.append(&mut batch.entries);
            tail.entry_writes.push(batch.write);
        }
        if tail.head.seq > seq + tail.entries.len() as Seq {
            return Err(ServiceError::Conflict);
        }
        Ok(Some(tail))
    }

    /// The head's status with its message, read without the rest of the log.
    pub(crate) async fn status(&self, task: &Head) -> Result<Option<Status>, ServiceError> {
        let Some(seq) = task.status_seq else { return Ok(None) };
        let (key, table) = (task.key(), &self.0.table);
        let up_to = |to: String| Range::between(keys::task(&key), "e/", to);
        // A batch is keyed by its first entry, so look back for the one that holds `seq`.
        let newest = Range { backward: true, limit: Some(1), ..up_to(keys::batch(&key, seq).sk) };
        let Some(found) = table.range(&newest).await?.pop() else { return Ok(None) };
        let first: u64 = found.key.sk.split('/').nth(1).and_then(|n| n.parse().ok()).unwrap_or(seq);
        let start = keys::batch(&key, first).sk;
        let items = if found.key.sk == start && !batch::is_in_pieces(&found) {
            vec![found]
        } else {
            table.range(&Range { from: start.clone(), ..up_to(format!("{start}~")) }).await?
        };
        let entries = batch::assemble(items)?.pop().map(|batch| batch.entries).unwrap_or_default();
        Ok(entries.get((seq - first) as usize).and_then(|entry| task.status(seq, entry)))
    }

    /// The reads that [`Self::insert`] needs.
    pub(crate) async fn read_queue_and_duplicate(
        &self,
        new: &NewTask,
    ) -> Result<QueueAndDuplicate, ServiceError> {
        let key = keys::context_queue(&new.owner, &new.context);
        let queue = async {
            if new.origin.opens_context {
                Ok(Queue::empty(key))
            } else {
                Queue::read(&self.0, key).await
            }
        };
        let duplicate = async {
            let Some(fingerprint) = &new.fingerprint else { return Ok(None) };
            let item = self.0.table.get(&keys::fingerprint(&new.owner, fingerprint)).await?;
            item.map(|item| Ok((item.parse()?, item.write))).transpose()
        };
        let (queue, duplicate) = try_join(queue, duplicate).await?;
        Ok(QueueAndDuplicate { queue, duplicate })
    }

    /// Stores a new task with its place in the queue, its fingerprint and its webhook, unless
    /// what it `found` has changed. Returns it with the jobs that it needs.
    pub(crate) async fn insert(
        &self,
        new: &NewTask,
        (config, agent): (&TenantConfig, &Agent),
        found: QueueAndDuplicate,
        write: WriteId,
        now: Time,
    ) -> Result<(Log, Vec<Job>), ServiceError> {
        let draft = Draft::create(new, config, agent, found.queued(), now);
        let mut log = Log { head: draft.head, write, entries: draft.entries };
        log.head.seq = log.seq();
        log.head.origin.joined_alone = (found.queued() == 0).then_some(write);
        let head = &log.head;

        let batch = batch::prepare(&self.0, head, 1, &log.entries, write).await?;
        let is_small = batch.body.len() < INLINE_BYTES && !batch::is_in_pieces(&batch);
        let mut writes = vec![
            Write::put(head_item(head, write), Condition::Absent),
            Write::put(batch, Condition::Absent),
        ];
        let mut jobs = Vec::new();
        if head.phase != Phase::Settled {
            writes.push(found.queue.joined_by(head, 1, write));
            jobs.push(Job::Run {
                task: head.key(),
                stored_log: is_small.then(|| log.clone().into()),
            });
        }
        if let Some(fingerprint) = &new.fingerprint {
            let until = now + Duration::from_millis(config.dedupe_window_ms);
            let (key, expires) =
                (keys::fingerprint(&head.owner, fingerprint), until.min(head.kept_until()));
            let record = FingerprintRecord { task: head.id, until };
            let unchanged = found.duplicate.map(|(_, write)| write).into();
            writes.push(Write::put(Item::new(key, write, &record, Some(expires)), unchanged));
        }
        if let Some(registration) = &new.webhook {
            let webhook = Webhook::new(registration, &log, 0, now);
            writes.push(Write::put(webhooks::item(head, &webhook, write), Condition::Absent));
            jobs.push(Job::Deliver(head.key()));
        }
        self.0.table.write(writes).await?;
        Ok((log, jobs))
    }

    /// Stores `draft` if the task is still as in `log`, and then brings `log` up to it. The tasks
    /// that this lets go on are added to `jobs` even on failure, since the write may have happened.
    pub(crate) async fn commit(
        &self,
        log: &mut Log,
        mut draft: Draft,
        attempt: &Attempt<'_>,
        jobs: &mut Vec<Job>,
    ) -> Result<(), ServiceError> {
        let (id, mut writes) = (attempt.write, Vec::new());
        let writes_head = draft.head != log.head || attempt.extra.is_some();
        if writes_head {
            (draft.head.version, draft.head.seq) = (log.head.version + 1, draft.seq());
            writes.push(Write::put(head_item(&draft.head, id), Condition::WrittenBy(log.write)));
        }
        let (before, after) = (&log.head, &draft.head);
        let run = |id| Job::run(TaskKey { id, ..after.key() });
        if !draft.entries.is_empty() {
            let batch = batch::prepare(&self.0, after, log.seq() + 1, &draft.entries, id).await?;
            writes.push(Write::put(batch, Condition::Absent));
        }
        let completes = after.state == State::Completed && before.state != State::Completed;
        if completes && after.origin.keeps_history {
            writes.push(sessions::turn(log, &draft, id));
        }
        for queue in self.queues_left(before, after, attempt).await? {
            if let Some((write, next)) = queue.left_by(after.id, id) {
                writes.push(write);
                jobs.extend(next.map(run));
            }
        }
        if let Some(extra) = &attempt.extra {
            writes.extend(self.extra_writes(extra, log, after, id).await?);
        }
        if !writes.is_empty() {
            self.0.table.write(writes).await?;
        }
        // A task that is already waiting behind a question cancels it.
        if after.has_open_question() && !before.has_open_question() {
            let queue = Queue::read(&self.0, keys::context_queue(&after.owner, &after.context));
            jobs.extend(queue.await.ok().and_then(|it| it.tasks().get(1).copied()).map(run));
        }
        log.write = if writes_head { id } else { log.write };
        log.head = draft.head;
        log.entries.append(&mut draft.entries);
        Ok(())
    }

    async fn queues_left(
        &self,
        before: &Head,
        after: &Head,
        attempt: &Attempt<'_>,
    ) -> Result<Vec<Queue>, ServiceError> {
        let mut queues = Vec::new();
        if after.phase == Phase::Settled && before.phase != Phase::Settled {
            let key = keys::context_queue(&after.owner, &after.context);
            // The first try saves a read by guessing that no other task has joined.
            queues.push(match after.origin.joined_alone.filter(|_| attempt.is_first) {
                Some(write) => Queue::holding_only(key, after.id, write),
                None => Queue::read(&self.0, key).await?,
            });
        }
        if before.in_agent_queue && !after.in_agent_queue {
            let key = keys::agent_queue(&after.owner.tenant, &after.agent);
            queues.push(Queue::read(&self.0, key).await?);
        }
        Ok(queues)
    }

    async fn extra_writes(
        &self,
        extra: &ExtraWrite<'_>,
        log: &Log,
        head: &Head,
        id: WriteId,
    ) -> Result<Vec<Write>, ServiceError> {
        Ok(match extra {
            ExtraWrite::Webhook(make) => {
                vec![Write::put(webhooks::item(head, &make(log), id), Condition::None)]
            }
            ExtraWrite::WebhookRemoval(webhook) => {
                vec![Write::Delete(keys::webhook(&head.key(), webhook), Condition::None)]
            }
            ExtraWrite::Session(changes) => {
                changes.iter().map(|change| sessions::change(head, change, id)).collect()
            }
            ExtraWrite::AgentQueue(capacity) => {
                let key = keys::agent_queue(&head.owner.tenant, &head.agent);
                vec![Queue::read(&self.0, key).await?.joined_by(head, *capacity, id)]
            }
        })
    }
}

fn head_item(head: &Head, write: WriteId) -> Item {
    let owes_nothing = head.phase == Phase::Settled && head.webhooks == 0;
    let expires = if owes_nothing { head.visible_until() } else { head.kept_until() };
    let shard = match head.pending_approval() {
        Some(_) => keys::APPROVAL_SHARD.to_owned(),
        None => keys::due_shard(head.id),
    };
    Item {
        due: head.due().map(|at| Due { shard, at }),
        listing: Some(listing::of(head)),
        ..Item::new(keys::head(&head.key()), write, &Stored(head), Some(expires))
    }
}
