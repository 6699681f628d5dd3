//! Changing a task: draft, commit on condition that nothing has changed, else read and draft again.

use domain::history::SessionChange;
use domain::webhook::Webhook;
use domain::{Draft, Log, Phase, Refusal, Stamp, Task, TaskId, TaskKey};
use protocol::State;

use crate::line::Line;
use crate::table::{Due, Expect, Item, Write};
use crate::{Error, Job, Store, keys, listing, session, webhooks};

#[derive(Debug, thiserror::Error)]
pub enum UpdateError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Store(#[from] Error),
}

/// A write that stands or falls with a change to the task.
pub(crate) enum Rider<'a> {
    None,
    Webhook(&'a (dyn Fn(&Log) -> Webhook + Sync)),
    WebhookRemoval(&'a str),
    /// Joining the line of an agent that takes this many runs at once.
    AgentLine(usize),
    Session(&'a [SessionChange]),
}

/// One try at a commit.
struct Attempt<'a> {
    stamp: Stamp,
    first: bool,
    rider: &'a Rider<'a>,
}

pub(crate) fn head_item(task: &Task, stamp: Stamp) -> Item {
    let owes_nothing = task.phase == Phase::Settled && task.webhooks == 0;
    let expires = if owes_nothing { task.visible_until() } else { task.kept_until() };
    let shard = match task.pending_approval() {
        Some(_) => keys::APPROVAL_SHARD.to_owned(),
        None => keys::due_shard(task.id),
    };
    Item {
        due: task.due().map(|at| Due { shard, at }),
        listing: Some(listing::of(task)),
        ..Item::new(keys::head(&task.key()), stamp, task, Some(expires))
    }
}

impl Store {
    /// Applies `change` exactly once, to the task as it then is, and wakes whoever that concerns.
    pub async fn update<T>(
        &self,
        log: &mut Log,
        change: impl FnMut(&mut Draft) -> Result<T, Refusal>,
    ) -> Result<T, UpdateError> {
        self.update_with(log, &Rider::None, change).await
    }

    /// [`Self::update`], with changes to the task's session in the same transaction.
    pub async fn update_with_session<T>(
        &self,
        log: &mut Log,
        changes: &[SessionChange],
        change: impl FnMut(&mut Draft) -> Result<T, Refusal>,
    ) -> Result<T, UpdateError> {
        let rider = if changes.is_empty() { Rider::None } else { Rider::Session(changes) };
        self.update_with(log, &rider, change).await
    }

    pub async fn join_agent_line(&self, log: &mut Log, capacity: usize) -> Result<(), UpdateError> {
        self.update_with(log, &Rider::AgentLine(capacity), Draft::join_agent_line).await
    }

    pub(crate) async fn update_with<T>(
        &self,
        log: &mut Log,
        rider: &Rider<'_>,
        mut change: impl FnMut(&mut Draft) -> Result<T, Refusal>,
    ) -> Result<T, UpdateError> {
        let since = self.now();
        let mut attempt = Attempt { stamp: self.stamp(), first: true, rider };
        loop {
            let mut draft = Draft::of(log, self.now());
            let result = change(&mut draft)?;
            let mut jobs = jobs_after(&log.task, &draft);
            let mut outcome = self.commit(log, draft, &attempt, &mut jobs).await;
            // A write that reports failure may have happened. Its stamp tells.
            while let Err(error) = outcome {
                self.back_off(since, error).await?;
                match self.catch_up(log).await {
                    Ok(missed) if missed.contains(&attempt.stamp) => outcome = Ok(()),
                    Ok(_) => {
                        outcome = Err(Error::Conflict);
                        break;
                    }
                    Err(error) => outcome = Err(error),
                }
            }
            if outcome.is_ok() {
                self.wake_all(jobs).await;
                return Ok(result);
            }
            attempt.first = false;
        }
    }

    async fn commit(
        &self,
        log: &mut Log,
        mut draft: Draft,
        attempt: &Attempt<'_>,
        jobs: &mut Vec<Job>,
    ) -> Result<(), Error> {
        let stamp = attempt.stamp;
        let mut writes = Vec::new();
        let writes_head = draft.task != log.task || !matches!(attempt.rider, Rider::None);
        if writes_head {
            (draft.task.version, draft.task.seq) = (log.task.version + 1, draft.seq());
            writes.push(Write::put(head_item(&draft.task, stamp), Expect::Stamp(log.stamp)));
        }
        let (before, task) = (&log.task, &draft.task);
        if !draft.entries.is_empty() {
            let batch = self.prepare_batch(task, log.seq() + 1, &draft.entries, stamp).await?;
            writes.push(Write::put(batch, Expect::Absent));
        }
        if task.state == State::Completed
            && before.state != State::Completed
            && task.origin.keeps_history
        {
            writes.push(session::turn(log, &draft, stamp));
        }
        for line in self.lines_left(before, task, attempt.first).await? {
            if let Some((write, next)) = line.left_by(task.id, stamp) {
                writes.push(write);
                jobs.extend(next.map(|id| run_beside(task, id)));
            }
        }
        match attempt.rider {
            Rider::None => {}
            Rider::Webhook(make) => {
                writes.push(Write::put(webhooks::item(task, &make(log), stamp), Expect::Anything));
            }
            Rider::WebhookRemoval(id) => {
                writes.push(Write::Delete(keys::webhook(&task.key(), id), Expect::Anything));
            }
            Rider::Session(changes) => {
                writes.extend(changes.iter().map(|change| session::change(task, change, stamp)));
            }
            Rider::AgentLine(capacity) => {
                let line = self.line(keys::agent_line(&task.owner.tenant, &task.agent)).await?;
                writes.push(line.joined_by(task, *capacity, stamp));
            }
        }
        if !writes.is_empty() {
            self.table.write(writes).await?;
        }
        let asks = task.has_open_question() && !before.has_open_question();
        log.stamp = if writes_head { stamp } else { log.stamp };
        log.task = draft.task;
        log.entries.append(&mut draft.entries);
        // A task that is already waiting behind a question cancels it.
        if asks
            && let Ok(line) =
                self.line(keys::context_line(&log.task.owner, &log.task.context)).await
        {
            jobs.extend(line.tasks().get(1).map(|id| run_beside(&log.task, *id)));
        }
        Ok(())
    }

    async fn lines_left(
        &self,
        before: &Task,
        after: &Task,
        may_guess: bool,
    ) -> Result<Vec<Line>, Error> {
        let mut lines = Vec::new();
        if after.phase == Phase::Settled && before.phase != Phase::Settled {
            let key = keys::context_line(&after.owner, &after.context);
            lines.push(match after.origin.alone.filter(|_| may_guess) {
                Some(stamp) => Line::holding_only(key, after.id, stamp),
                None => self.line(key).await?,
            });
        }
        if before.in_agent_line && !after.in_agent_line {
            lines.push(self.line(keys::agent_line(&after.owner.tenant, &after.agent)).await?);
        }
        Ok(lines)
    }
}

fn run_beside(task: &Task, id: TaskId) -> Job {
    Job::run(TaskKey { tenant: task.owner.tenant.clone(), id })
}

/// The work that a change makes for this task's worker and webhooks.
fn jobs_after(before: &Task, draft: &Draft) -> Vec<Job> {
    let after = &draft.task;
    let answered = before.pause().is_some() && matches!(after.phase, Phase::Ready(_));
    let must_stop = after.cancel_requested && !before.cancel_requested;
    let has_news = draft.entries.iter().any(|entry| entry.event.is_urgent());
    let run = ((answered || must_stop) && !after.is_held(draft.now)).then(|| Job::run(after.key()));
    let deliver = (has_news && after.webhooks > 0).then(|| Job::Deliver(after.key()));
    run.into_iter().chain(deliver).collect()
}
