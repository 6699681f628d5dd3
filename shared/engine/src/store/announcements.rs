//! The notices that an approval is owed, and the links that they carry.

use domain::approver::{Announcement, Link, LinkGrant};
use domain::limits::WAKE_GRACE;
use domain::{Head, TaskKey, Tenant, Time, WriteId};

use super::{Items, keys};
use crate::ServiceError;
use crate::ports::table::{Condition, Due, Item, Write};

/// An announcement is stored with the commit that asks for approval, and is due until it is deleted.
pub struct Announcements(pub(super) Items);

/// An announcement as it was read.
pub(crate) struct StoredAnnouncement {
    pub(crate) announcement: Announcement,
    write: WriteId,
}

fn item(task: &Head, announcement: &Announcement, due: Time, write: WriteId) -> Item {
    let item =
        Item::new(keys::announcement(&task.key()), write, announcement, Some(task.kept_until()));
    Item { due: Some(Due { shard: keys::due_shard(task.id), at: due }), ..item }
}

/// For an approval that is asked for `now`.
pub(super) fn first(task: &Head, approval: &str, now: Time, write: WriteId) -> Write {
    let announcement = Announcement { approval: approval.to_owned(), ..Announcement::default() };
    Write::put(item(task, &announcement, now + WAKE_GRACE, write), Condition::None)
}

impl Announcements {
    pub(crate) async fn get(
        &self,
        task: &TaskKey,
    ) -> Result<Option<StoredAnnouncement>, ServiceError> {
        let item = self.0.table.get(&keys::announcement(task)).await?;
        item.map(|it| Ok(StoredAnnouncement { announcement: it.parse()?, write: it.write }))
            .transpose()
    }

    /// [`ServiceError::Conflict`] if another worker, or the task's next approval, has replaced it.
    pub(crate) async fn save(
        &self,
        task: &Head,
        stored: &mut StoredAnnouncement,
    ) -> Result<(), ServiceError> {
        let (announcement, id) = (&stored.announcement, self.0.write_id());
        let item = item(task, announcement, announcement.not_before, id);
        self.0.table.write(vec![Write::put(item, Condition::WrittenBy(stored.write))]).await?;
        stored.write = id;
        Ok(())
    }

    /// With the same conflict as [`Self::save`].
    pub(crate) async fn delete(
        &self,
        task: &TaskKey,
        stored: &StoredAnnouncement,
    ) -> Result<(), ServiceError> {
        let delete = Write::Delete(keys::announcement(task), Condition::WrittenBy(stored.write));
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
