//! Whether a task is at the front of its context's queue and of its agent's.

use domain::config::Agent;
use domain::{Draft, Head, Log, TaskId, TaskKey};

use crate::ports::Job;
use crate::store::{ExtraWrite, Position};
use crate::{Engine, UpdateError};

impl Engine {
    /// Joins the agent's queue if need be. A task that must wait looks at the one ahead of it,
    /// which wakes the next as it leaves.
    pub(super) async fn is_first(&self, log: &mut Log, agent: &Agent) -> Result<bool, UpdateError> {
        if !self.is_first_in_context(&log.head).await? {
            return Ok(false);
        }
        let Some(capacity) = agent.max_concurrent_runs else { return Ok(true) };
        loop {
            match self.store.queues.position_at_agent(&log.head, capacity).await? {
                Position::Front => return Ok(true),
                Position::Behind(ahead) => {
                    if let Some(ahead) = self.head_or_remove(ahead[0], &log.head).await? {
                        self.wake_if_overdue(&ahead).await;
                    }
                    return Ok(false);
                }
                Position::NotQueued { has_room: true } => {
                    let join = ExtraWrite::AgentQueue(capacity);
                    self.update_with(log, Some(join), Draft::join_agent_queue).await?;
                }
                Position::NotQueued { has_room: false } => return Ok(false),
            }
        }
    }

    async fn is_first_in_context(&self, task: &Head) -> Result<bool, UpdateError> {
        if task.is_first_in_context {
            return Ok(true);
        }
        let ahead = match self.store.queues.position_in_context(task).await? {
            Position::Front => return Ok(true),
            Position::Behind(ahead) => self.head_or_remove(ahead[0], task).await?,
            Position::NotQueued { .. } => None,
        };
        match ahead {
            Some(ahead) if ahead.has_open_question() => self.supersede(&ahead.key()).await?,
            Some(ahead) => self.wake_if_overdue(&ahead).await,
            None => {}
        }
        Ok(false)
    }

    /// The head of a task that `behind` waits for. One that has expired is taken out of its queues.
    async fn head_or_remove(&self, id: TaskId, behind: &Head) -> Result<Option<Head>, UpdateError> {
        let head = self.store.tasks.head(&TaskKey { id, ..behind.key() }, self.now()).await?;
        if head.is_none() {
            for id in self.store.queues.remove_expired(id, behind).await? {
                self.wake(Job::run(TaskKey { id, ..behind.key() })).await;
            }
        }
        Ok(head)
    }

    /// A newer task in a context cancels a question that is still unanswered.
    async fn supersede(&self, asking: &TaskKey) -> Result<(), UpdateError> {
        let Some(mut log) = self.load(asking).await? else { return Ok(()) };
        match self.update(&mut log, Draft::supersede).await {
            Err(UpdateError::Refused(_)) => Ok(()),
            outcome => outcome,
        }
    }
}
