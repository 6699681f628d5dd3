//! A peer's limits, across all instances: calls per minute and open waits.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use domain::rate::Window;
use domain::{Owner, Time};

use crate::table::{Expect, Key, Tally, Write};
use crate::{Error, Store, keys};

#[derive(Default)]
pub(crate) struct WindowCache(Mutex<BTreeMap<Key, Window>>);

impl WindowCache {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<Key, Window>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a call counts against. Each has a window of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allowance {
    Requests,
    Polls,
}

#[derive(Clone, Copy, Debug)]
pub struct Admission {
    /// How many of the calls may go ahead.
    pub calls: u64,
    /// Seconds until the others would be admitted.
    pub retry_after: u64,
}

/// One of a peer's open waits. If it is never given back, it ends by itself.
pub struct WaitSlot {
    key: Key,
    member: String,
}

impl Store {
    /// Counts up to `calls` against a limit per minute, of which 0 is none.
    pub async fn admit(
        &self,
        owner: &Owner,
        allowance: Allowance,
        calls: u64,
        limit: u64,
    ) -> Result<Admission, Error> {
        if limit == 0 {
            return Ok(Admission { calls, retry_after: 0 });
        }
        let (key, since) = (keys::rate(owner, allowance), self.now());
        let mut window = self.windows.lock().get(&key).cloned().unwrap_or_default();
        loop {
            let now = self.now();
            // An old copy overstates the room, so a peer that is over its limit costs no write.
            let calls = calls.min(window.room(limit, now));
            if calls == 0 {
                return Ok(Admission { calls, retry_after: window.retry_after(limit, now) });
            }
            let tally = Tally {
                key: key.clone(),
                calls,
                max_total: window.ceiling(limit, now) - calls,
                second: now.seconds(),
                spent_marks: window.spent_marks(now),
            };
            let (added, current) = self.table.tally(&tally).await?;
            self.windows.lock().insert(key.clone(), current.clone());
            window = current;
            if added {
                return Ok(Admission { calls, retry_after: window.retry_after(limit, now) });
            }
            if now - since > self.patience {
                return Err(Error::Conflict);
            }
        }
    }

    /// A slot that lasts `until` then, unless the peer has `capacity` of them.
    pub async fn open_wait(
        &self,
        owner: &Owner,
        capacity: usize,
        until: Time,
    ) -> Result<Option<WaitSlot>, Error> {
        let member = format!("{:x}.{:x}", until.seconds() + 1, self.random() as u32);
        let slot = WaitSlot { key: keys::waits(owner), member };
        let Some(mut ended) = self.table.join(&slot.key, &slot.member, capacity).await? else {
            return Ok(Some(slot));
        };
        let end = |member: &str| u64::from_str_radix(member.split('.').next()?, 16).ok();
        ended.retain(|member| end(member) <= Some(self.now().seconds()));
        if ended.is_empty() {
            return Ok(None);
        }
        self.table.leave(&slot.key, ended).await?;
        Ok(self.table.join(&slot.key, &slot.member, capacity).await?.is_none().then_some(slot))
    }

    pub async fn close_wait(&self, slot: WaitSlot) {
        if let Err(error) = self.table.leave(&slot.key, vec![slot.member]).await {
            tracing::warn!(%error, "could not give back a wait slot");
        }
    }

    /// The counters have no TTL, since a cached copy of a deleted one would admit too many.
    pub(crate) fn quota_removal(owner: &Owner) -> [Write; 3] {
        [
            keys::rate(owner, Allowance::Requests),
            keys::rate(owner, Allowance::Polls),
            keys::waits(owner),
        ]
        .map(|key| Write::Delete(key, Expect::Anything))
    }
}
