//! Writes a task. Each write is one transaction with all else that it changes.

use std::time::Duration;

use domain::audit::AuditRecord;
use domain::history::{self, SessionChange};
use domain::outline::Outline;
use domain::send::follow_up_fingerprint;
use domain::webhook::Webhook;
use domain::{Draft, Head, Log, LogEvent, NewTask, Phase, TaskId, TaskKey, Time, WriteId};
use protocol::State;
use serde::{Deserialize, Serialize};

use super::batch::{self, WrittenPieces};
use super::usage::Tally;
use super::{
    Audit, Items, Stored, keys, listing, notifications, queues, record, sessions, webhooks,
};
use crate::ServiceError;
use crate::ports::table::{Condition, Due, Item, Write};

/// Every task's head and log. The [`crate::Engine`] has the same operations with retries.
pub struct Tasks(pub(super) Items);

/// The task that an earlier copy of a message started, as it was read.
#[derive(Default)]
pub(crate) struct Duplicate(Option<(FingerprintRecord, WriteId)>);

#[derive(Serialize, Deserialize)]
struct FingerprintRecord {
    task: TaskId,
    #[serde(with = "record")]
    until: Time,
}

/// A write that stands or falls with a change to the task.
#[derive(Clone, Copy)]
pub(crate) enum ExtraWrite<'a> {
    Webhook(&'a Webhook),
    WebhookRemoval(&'a str),
    Session(&'a [SessionChange]),
}

/// What the tries at one commit share.
pub(crate) struct Attempts {
    /// The same for each, so that one which reported failure can be found to have happened.
    pub(crate) write: WriteId,
    pieces: WrittenPieces,
}

impl Duplicate {
    /// Unset after the window for resends.
    pub(crate) fn task(&self, now: Time) -> Option<TaskId> {
        self.0.as_ref().filter(|(first, _)| now < first.until).map(|(first, _)| first.task)
    }
}

impl Tasks {
    pub(crate) fn attempts(&self) -> Attempts {
        Attempts { write: self.0.write_id(), pieces: WrittenPieces::default() }
    }

    pub(crate) async fn duplicate(&self, new: &NewTask) -> Result<Duplicate, ServiceError> {
        let Some(fingerprint) = &new.fingerprint else { return Ok(Duplicate(None)) };
        let item = self.0.table.get(&keys::fingerprint(&new.owner, fingerprint)).await?;
        item.map(|item| Ok((item.parse()?, item.write))).transpose().map(Duplicate)
    }

    /// When the task was last continued by a message with this fingerprint.
    pub(crate) async fn followed_up(
        &self,
        task: &TaskKey,
        fingerprint: &str,
    ) -> Result<Option<Time>, ServiceError> {
        Ok(self.0.read(&keys::follow_up(task, fingerprint)).await?.map(|Stored(at)| at))
    }

    /// Stores the `draft` of a new task with its places in queues, its fingerprint and its webhook,
    /// unless `duplicate` or a slot that it takes has changed.
    pub(crate) async fn insert(
        &self,
        new: &NewTask,
        mut draft: Draft,
        (duplicate, dedupe_window): (&Duplicate, Duration),
        Attempts { write, pieces }: &mut Attempts,
    ) -> Result<Log, ServiceError> {
        draft.head.seq = draft.seq();
        let (write, start) = (*write, (0, Outline::default()));
        let batch =
            batch::prepare(&self.0, &draft.head, start, &draft.entries, write, pieces).await?;
        let mut writes = vec![
            Write::put(head_item(&draft.head, write), Condition::Absent),
            Write::put(batch, Condition::Absent),
        ];
        writes.extend(queues::moves(&self.0, None, &draft, write).await?);
        let (now, log) = (draft.now, Log::new(draft.head, write, draft.entries));
        let head = &log.head;
        if let Some(fingerprint) = &new.fingerprint {
            let (key, until) = (keys::fingerprint(&head.owner, fingerprint), now + dedupe_window);
            let record = FingerprintRecord { task: head.id, until };
            let item = Item::new(key, write, &record, Some(until.min(head.kept_until())));
            writes.push(Write::put(item, duplicate.0.as_ref().map(|(_, write)| *write).into()));
        }
        if let Some(registration) = &new.webhook {
            let webhook = Webhook::new(registration, &log, 0, now);
            writes.push(Write::put(webhooks::item(head, &webhook, write), Condition::Absent));
        }
        self.write_with_usage(writes, None, head, now, write).await?;
        Ok(log)
    }

    /// Stores `draft` if the task is still as in `log`, and then brings `log` up to it.
    pub(crate) async fn commit(
        &self,
        log: &mut Log,
        mut draft: Draft,
        extra: Option<ExtraWrite<'_>>,
        Attempts { write, pieces }: &mut Attempts,
    ) -> Result<(), ServiceError> {
        let (id, mut writes) = (*write, Vec::new());
        let writes_head = draft.head != log.head || extra.is_some();
        if writes_head {
            (draft.head.version, draft.head.seq) = (log.head.version + 1, draft.seq());
            writes.push(Write::put(head_item(&draft.head, id), Condition::WrittenBy(log.write)));
        }
        let (before, after) = (&log.head, &draft.head);
        if !draft.entries.is_empty() {
            let end = (log.seq(), log.outline);
            let batch = batch::prepare(&self.0, after, end, &draft.entries, id, pieces).await?;
            writes.push(Write::put(batch, Condition::Absent));
        }
        for entry in &draft.entries {
            if let LogEvent::Message(message) = &entry.event {
                let key = keys::follow_up(&after.key(), &follow_up_fingerprint(message));
                let item = Item::new(key, id, &Stored(&entry.at), Some(after.kept_until()));
                writes.push(Write::put(item, Condition::None));
            }
        }
        let completes = after.state == State::Completed && before.state != State::Completed;
        if completes && after.origin.keeps_history && after.unrecorded_turn != Some(after.id) {
            let turn = sessions::turn(after, history::of_completed(log, &draft.entries), id);
            writes.push(Write::put(turn, Condition::None));
        }
        writes.extend(queues::moves(&self.0, Some(before), &draft, id).await?);
        if after.webhooks > 0 && before.waits() && !after.waits() {
            writes.push(webhooks::reminder(after, id, draft.now));
        }
        writes.extend(extra.into_iter().flat_map(|extra| extra.writes(after, id)));
        writes.extend(draft.new_approval().map(|it| notifications::first(after, it, id)));
        for record in AuditRecord::of_change(log, &draft) {
            let audit = Audit(self.0.clone());
            let place = audit.place(&after.owner.tenant, record.at, after.audit_days);
            writes.push(audit.prepare(&place, &record).await?);
        }
        if !writes.is_empty() {
            self.write_with_usage(writes, Some(before), after, draft.now, id).await?;
        }
        log.write = if writes_head { id } else { log.write };
        log.head = draft.head;
        log.append(draft.entries);
        Ok(())
    }

    /// One transaction, which also counts what the change from `before` has used.
    async fn write_with_usage(
        &self,
        mut writes: Vec<Write>,
        before: Option<&Head>,
        after: &Head,
        now: Time,
        id: WriteId,
    ) -> Result<(), ServiceError> {
        let tally = Tally::of_change(&self.0, before, after, now);
        writes.extend(tally.as_ref().map(|it| it.write(after, id)));
        self.0.table.write(writes).await?;
        tally.into_iter().for_each(|it| it.was_stored(&self.0));
        Ok(())
    }
}

impl ExtraWrite<'_> {
    fn writes(self, head: &Head, id: WriteId) -> Vec<Write> {
        match self {
            Self::Webhook(webhook) => {
                vec![Write::put(webhooks::item(head, webhook, id), Condition::None)]
            }
            Self::WebhookRemoval(webhook) => {
                vec![Write::Delete(keys::webhook(&head.key(), webhook), Condition::None)]
            }
            Self::Session(changes) => {
                changes.iter().map(|change| sessions::change(head, change, id)).collect()
            }
        }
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
        due: head.swept_at().map(|at| Due { shard, at }),
        listing: Some(listing::of(head)),
        ..Item::new(keys::head(&head.key()), write, &Stored(head), Some(expires))
    }
}
