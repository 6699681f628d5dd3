//! Notices that a task has changed, for a host whose store can carry them.
//!
//! They only save time and reads. Any of them may be lost, and the log is still the one authority.

use async_trait::async_trait;
use domain::{Position, TaskId};

/// [`crate::notices::Watchers`] is the implementation. Behind this trait, no function links it.
pub trait Changes: Send + Sync {
    /// The stored task has reached this position.
    fn publish(&self, task: TaskId, position: Position);

    fn watch(&self, task: TaskId) -> Box<dyn Watch>;
}

/// Tells someone who has a copy of a task, up to `position`, when to read it again.
#[async_trait]
pub trait Watch: Send + Sync {
    /// Returns at the next notice of a later position. It may be dropped before then.
    async fn news(&mut self, position: Position);

    /// Whether the copy may be out of date. If so, the caller reads the task.
    fn needs_read(&mut self, position: Position) -> bool;

    /// That read has succeeded.
    fn was_read(&mut self);
}
