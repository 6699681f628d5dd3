//! Keeps a copy of a task current: by notices where the host has them, and otherwise by reading.

use domain::{Log, TaskId};

use crate::ports::Watch;
use crate::{Engine, ServiceError};

pub(crate) struct TaskWatch(Option<Box<dyn Watch>>);

impl TaskWatch {
    pub(crate) fn new(engine: &Engine, task: TaskId) -> Self {
        Self(engine.ports.changes.as_ref().map(|changes| changes.watch(task)))
    }

    /// Returns when there is notice of a change that `log` lacks.
    pub(crate) async fn news(&mut self, log: &Log) {
        match &mut self.0 {
            Some(watch) => watch.news(log.position()).await,
            None => std::future::pending().await,
        }
    }

    /// Brings `log` up to date. It reads nothing if a change would have been noticed.
    pub(crate) async fn refresh(
        &mut self,
        engine: &Engine,
        log: &mut Log,
    ) -> Result<(), ServiceError> {
        if self.0.as_mut().is_none_or(|watch| watch.needs_read(log.position())) {
            Box::pin(engine.refresh(log)).await?;
            self.0.iter_mut().for_each(|watch| watch.was_read());
        }
        Ok(())
    }
}
