//! A task's webhooks. Each is an item with a due time of its own, so a dead one delays nothing else.

use domain::webhook::{Registration, Webhook};
use domain::{Draft, Log, Refusal, Stamp, Task, TaskKey};

use crate::commit::Rider;
use crate::table::{Due, Expect, Item, Range, Write};
use crate::{Error, Job, Store, UpdateError, keys};

pub struct StoredWebhook {
    pub webhook: Webhook,
    stamp: Stamp,
}

pub(crate) fn item(task: &Task, webhook: &Webhook, stamp: Stamp) -> Item {
    let key = keys::webhook(&task.key(), &webhook.config.id);
    let due = webhook.due().map(|at| Due { shard: keys::due_shard(task.id), at });
    Item { due, ..Item::new(key, stamp, webhook, Some(task.kept_until())) }
}

impl Store {
    pub async fn webhooks(&self, task: &TaskKey) -> Result<Vec<StoredWebhook>, Error> {
        let range = Range::between(keys::task(task), keys::WEBHOOK, format!("{}~", keys::WEBHOOK));
        let read = |item: &Item| Ok(StoredWebhook { webhook: item.parse()?, stamp: item.stamp });
        self.table.range(&range).await?.iter().map(read).collect()
    }

    /// Adds a webhook, or replaces the one with its id, along with another `change` to the task.
    pub async fn put_webhook(
        &self,
        log: &mut Log,
        registration: &Registration,
        mut change: impl FnMut(&mut Draft) -> Result<(), Refusal>,
    ) -> Result<(), UpdateError> {
        let replaced =
            self.table.get(&keys::webhook(&log.task.key(), &registration.config.id)).await?;
        let replaced: Option<Webhook> = replaced.map(|item| item.parse()).transpose()?;
        let make = |log: &Log| {
            // New credentials for the same webhook lose none of what it is still owed.
            let delivered = replaced.as_ref().map_or(log.seq(), |old| old.delivered);
            Webhook::new(registration, log, delivered, self.now())
        };
        self.update_with(log, &Rider::Webhook(&make), |draft| {
            if replaced.is_none() {
                draft.add_webhook()?;
            }
            change(draft)
        })
        .await?;
        if replaced.is_some() {
            self.wake(Job::Deliver(log.task.key())).await;
        }
        Ok(())
    }

    pub async fn delete_webhook(&self, log: &mut Log, id: &str) -> Result<(), UpdateError> {
        if self.table.get(&keys::webhook(&log.task.key(), id)).await?.is_none() {
            return Ok(());
        }
        self.update_with(log, &Rider::WebhookRemoval(id), |draft| {
            draft.remove_webhook();
            Ok(())
        })
        .await
    }

    /// Takes the webhooks of a task that has expired out of the due index.
    pub async fn drop_webhooks(&self, task: &TaskKey) -> Result<(), Error> {
        for stored in self.webhooks(task).await? {
            let key = keys::webhook(task, &stored.webhook.config.id);
            self.table.write(vec![Write::Delete(key, Expect::Anything)]).await?;
        }
        Ok(())
    }

    /// Saves a delivery's progress. [`Error::Conflict`] if the webhook was changed meanwhile.
    pub async fn save_webhook(&self, task: &Task, stored: &mut StoredWebhook) -> Result<(), Error> {
        let stamp = self.stamp();
        let write = Write::put(item(task, &stored.webhook, stamp), Expect::Stamp(stored.stamp));
        self.table.write(vec![write]).await?;
        stored.stamp = stamp;
        Ok(())
    }
}
