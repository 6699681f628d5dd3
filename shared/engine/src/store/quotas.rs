//! The counters behind a peer's limits, which all instances share: requests a minute, open waits.

use domain::rate::Window;
use domain::{Owner, Time};

use super::{Items, keys};
use crate::ServiceError;
use crate::ports::table::{ItemKey, WindowUpdate};

pub(crate) struct Quotas(pub(super) Items);

/// What an operation counts against. Each has a window of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Allowance {
    Requests,
    Polls,
}

/// One of a peer's open waits. If it is never given back, it ends by itself.
pub(crate) struct WaitSlot {
    key: ItemKey,
    member: String,
}

impl Allowance {
    pub(crate) fn key(self, owner: &Owner) -> ItemKey {
        match self {
            Self::Requests => keys::request_window(owner),
            Self::Polls => keys::poll_window(owner),
        }
    }
}

impl Quotas {
    /// Counts `calls`, unless the window has no room for them although the copy `known` has.
    /// Returns whether it did, and the window as it now is.
    pub(crate) async fn count(
        &self,
        key: &ItemKey,
        known: &Window,
        calls: u64,
        limit: u64,
        now: Time,
    ) -> Result<(bool, Window), ServiceError> {
        let update = WindowUpdate {
            key: key.clone(),
            calls,
            max_total: known.ceiling(limit, now) - calls,
            second: now.seconds(),
            spent_marks: known.spent_marks(now),
        };
        self.0.table.update_window(&update).await
    }

    /// A slot that lasts `until` then, unless the peer has `capacity` of them.
    pub(crate) async fn open_wait(
        &self,
        owner: &Owner,
        capacity: usize,
        until: Time,
        now: Time,
    ) -> Result<Option<WaitSlot>, ServiceError> {
        let table = &self.0.table;
        let member = format!("{:x}.{:x}", until.seconds() + 1, self.0.random.bits() as u32);
        let slot = WaitSlot { key: keys::waits(owner), member };
        let Some(mut ended) = table.add_member(&slot.key, &slot.member, capacity).await? else {
            return Ok(Some(slot));
        };
        let end = |member: &str| u64::from_str_radix(member.split('.').next()?, 16).ok();
        ended.retain(|member| end(member) <= Some(now.seconds()));
        if ended.is_empty() {
            return Ok(None);
        }
        table.remove_members(&slot.key, ended).await?;
        Ok(table.add_member(&slot.key, &slot.member, capacity).await?.is_none().then_some(slot))
    }

    pub(crate) async fn close_wait(&self, slot: WaitSlot) -> Result<(), ServiceError> {
        self.0.table.remove_members(&slot.key, vec![slot.member]).await
    }

    /// The counters have no TTL, since a cached copy of a deleted one would admit too many.
    pub(crate) async fn delete(&self, owner: &Owner) -> Result<(), ServiceError> {
        for key in [keys::request_window(owner), keys::poll_window(owner), keys::waits(owner)] {
            self.0.delete(key).await?;
        }
        Ok(())
    }
}
