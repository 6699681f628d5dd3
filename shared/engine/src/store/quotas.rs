//! A peer's counters, which all instances share: requests a minute, tasks a day, open waits
//! and tickets.

use std::cmp::Reverse;
use std::collections::HashSet;

use domain::rate::{Period, Window};
use domain::{Owner, TaskId, Time};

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

/// Ends the member of a wait on this task.
fn tag(task: TaskId) -> String {
    format!(".{}", &task.to_string()[..8])
}

fn is_live(member: &str, now: Time) -> bool {
    let end = member.split('.').next().and_then(|hex| u64::from_str_radix(hex, 16).ok());
    end >= Some(now.seconds())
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
        (limit, period): (u64, Period),
        now: Time,
    ) -> Result<(bool, Window), ServiceError> {
        let update = WindowUpdate {
            key: key.clone(),
            calls: calls as i64,
            max_total: known.ceiling(limit, period, now) - calls,
            second: period.mark(now),
            spent_marks: known.spent_marks(period, now),
        };
        self.0.table.update_window(&update).await
    }

    /// Changes today's count of a peer's tasks whatever its budget, and returns the window.
    pub(crate) async fn correct_tasks(
        &self,
        owner: &Owner,
        calls: i64,
        now: Time,
    ) -> Result<Window, ServiceError> {
        let (key, second) = (keys::task_budget(owner), Period::Day.mark(now));
        let update =
            WindowUpdate { key, calls, max_total: u64::MAX, second, spent_marks: Vec::new() };
        Ok(self.0.table.update_window(&update).await?.1)
    }

    /// A number above every one that the peer has drawn before.
    pub(crate) async fn draw_ticket(&self, owner: &Owner) -> Result<u64, ServiceError> {
        let key = keys::tickets(owner);
        let draw =
            WindowUpdate { key, calls: 1, max_total: u64::MAX, second: 0, spent_marks: Vec::new() };
        Ok(self.0.table.update_window(&draw).await?.1.total)
    }

    fn wait_slot(&self, owner: &Owner, task: TaskId, until: Time) -> WaitSlot {
        let member =
            format!("{:x}.{:x}{}", until.seconds(), self.0.random.bits() as u32, tag(task));
        WaitSlot { key: keys::waits(owner), member }
    }

    /// A slot for a wait on `task` that lasts `until` then, unless the peer has `capacity` of them.
    /// If it has, the earlier of two waits on one task gives way, since its client may have hung up.
    pub(crate) async fn open_wait(
        &self,
        (owner, task): (&Owner, TaskId),
        capacity: usize,
        until: Time,
        now: Time,
    ) -> Result<Option<WaitSlot>, ServiceError> {
        let (table, slot) = (&self.0.table, self.wait_slot(owner, task, until));
        let Some(members) = table.add_member(&slot.key, &slot.member, capacity).await? else {
            return Ok(Some(slot));
        };
        let (mut live, mut gone): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|it| is_live(it, now));
        if live.len() < capacity {
            table.remove_members(&slot.key, gone).await?;
            return Ok(table
                .add_member(&slot.key, &slot.member, capacity)
                .await?
                .is_none()
                .then_some(slot));
        }
        let mut tasks = HashSet::from([tag(task)]);
        live.sort();
        let task_of = |member: &String| member[member.rfind('.').unwrap_or(0)..].to_owned();
        let superseded = live.into_iter().rev().filter(|it| !tasks.insert(task_of(it)));
        let Some(earlier) =
            superseded.max_by_key(|it| (it.ends_with(&tag(task)), Reverse(it.clone())))
        else {
            return Ok(None);
        };
        gone.push(earlier);
        // In this order, no other wait finds the slot free in between.
        table.add_member(&slot.key, &slot.member, usize::MAX).await?;
        table.remove_members(&slot.key, gone).await.map(|()| Some(slot))
    }

    /// Makes `slot` last `until` then. Returns false if it has given way to another wait on `task`.
    pub(crate) async fn renew_wait(
        &self,
        (owner, task): (&Owner, TaskId),
        slot: &mut WaitSlot,
        capacity: usize,
        until: Time,
        now: Time,
    ) -> Result<bool, ServiceError> {
        let (table, renewed) = (&self.0.table, self.wait_slot(owner, task, until));
        // With no room, this only tells whether the slot is still there.
        if table.add_member(&slot.key, &slot.member, 0).await?.is_some() {
            return Ok(false);
        }
        // Several that reconnected at once may have taken the same slot.
        if let Some(mut others) = table.add_member(&slot.key, &renewed.member, capacity + 1).await?
        {
            others.retain(|member| is_live(member, now) && *member != slot.member);
            if others.len() >= capacity && others.iter().any(|it| it.ends_with(&tag(task))) {
                return Ok(false);
            }
            table.add_member(&slot.key, &renewed.member, usize::MAX).await?;
        }
        self.close_wait(std::mem::replace(slot, renewed)).await.map(|()| true)
    }

    pub(crate) async fn close_wait(&self, slot: WaitSlot) -> Result<(), ServiceError> {
        self.0.table.remove_members(&slot.key, vec![slot.member]).await
    }

    /// The counters have no TTL, since a cached copy of a deleted one would admit too many.
    pub(crate) async fn delete(&self, owner: &Owner) -> Result<(), ServiceError> {
        for key in
            [keys::request_window, keys::poll_window, keys::task_budget, keys::tickets, keys::waits]
        {
            self.0.delete(key(owner)).await?;
        }
        Ok(())
    }
}
