//! The notices that an approval is owed, and the links that they carry.

use domain::approver::{Link, LinkGrant, Notification};
use domain::limits::WAKE_GRACE;
use domain::{Head, TaskKey, Tenant, Time, WriteId};

use super::{Items, keys};
use crate::ServiceError;
use crate::ports::table::{Condition, Due, Item, Write};

/// A notification is stored with the commit that asks for approval, and is due until all are told.
pub struct Notifications(pub(super) Items);

/// A notification as it was read.
pub(crate) struct StoredNotification {
    pub(crate) notification: Notification,
    write: WriteId,
}

/// A worker is woken for it, so the sweep looks only a little later.
fn item(task: &Head, notification: &Notification, write: WriteId) -> Item {
    let item =
        Item::new(keys::notification(&task.key()), write, notification, Some(task.kept_until()));
    let due = |at| Due { shard: keys::due_shard(task.id), at: at + WAKE_GRACE };
    Item { due: notification.not_before.map(due), ..item }
}

/// For an approval that is asked for now.
pub(super) fn first(task: &Head, approval: &str, write: WriteId) -> Write {
    let notification = Notification { approval: approval.to_owned(), ..Notification::default() }
        .owed_from(task.status_at);
    Write::put(item(task, &notification, write), Condition::None)
}

impl Notifications {
    pub(crate) async fn get(
        &self,
        task: &TaskKey,
    ) -> Result<Option<StoredNotification>, ServiceError> {
        let item = self.0.table.get(&keys::notification(task)).await?;
        item.map(|it| Ok(StoredNotification { notification: it.parse()?, write: it.write }))
            .transpose()
    }

    /// [`ServiceError::Conflict`] if another worker, or the task's next approval, has replaced it.
    pub(crate) async fn save(
        &self,
        task: &Head,
        stored: &mut StoredNotification,
    ) -> Result<(), ServiceError> {
        let id = self.0.write_id();
        let item = item(task, &stored.notification, id);
        self.0.table.write(vec![Write::put(item, Condition::WrittenBy(stored.write))]).await?;
        stored.write = id;
        Ok(())
    }

    /// Makes it owed again, for approvers who are new or have changed.
    pub(crate) async fn renew(
        &self,
        task: &Head,
        approval: &str,
        now: Time,
    ) -> Result<(), ServiceError> {
        let stored = self.get(&task.key()).await?;
        let unchanged = Condition::from(stored.as_ref().map(|it| it.write));
        // An approval from before format 5 has none, and the operator was told at once.
        let first = || Notification {
            approval: approval.to_owned(),
            has_told_operator: true,
            ..Notification::default()
        };
        let notification = stored.map_or_else(first, |it| it.notification).owed_from(now);
        self.0
            .table
            .write(vec![Write::put(item(task, &notification, self.0.write_id()), unchanged)])
            .await
    }

    /// For an approval that is over, with the same conflict as [`Self::save`].
    pub(crate) async fn delete(
        &self,
        task: &TaskKey,
        stored: &StoredNotification,
    ) -> Result<(), ServiceError> {
        let delete = Write::Delete(keys::notification(task), Condition::WrittenBy(stored.write));
        self.0.table.write(vec![delete]).await
    }

    pub(crate) async fn grant(
        &self,
        task: &Head,
        link: &Link,
        grant: &LinkGrant,
    ) -> Result<(), ServiceError> {
        self.0
            .overwrite(keys::link(&task.key(), &link.secret), grant, Some(task.kept_until()))
            .await
    }

    pub(crate) async fn grant_of(
        &self,
        tenant: &Tenant,
        link: &Link,
    ) -> Result<Option<LinkGrant>, ServiceError> {
        let task = TaskKey { tenant: tenant.clone(), id: link.task };
        self.0.read(&keys::link(&task, &link.secret)).await
    }
}
