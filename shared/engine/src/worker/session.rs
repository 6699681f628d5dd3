//! Reads what earlier tasks left of a session, and records the newest of their turns.

use domain::history::Session;
use domain::outline::Need;
use domain::{Head, TaskKey};
use futures_util::future::OptionFuture;
use tokio::task::JoinHandle;

use crate::store::TurnItem;
use crate::{Engine, ServiceError};

/// The copy of a task's [`Head::unrecorded_turn`] to the history, which runs beside the task.
pub struct TurnRecording(JoinHandle<Result<(), ServiceError>>);

impl TurnRecording {
    /// If it did not, the turn stays unrecorded for the next task.
    pub async fn succeeded(self) -> bool {
        self.0.await.is_ok_and(|outcome| outcome.is_ok())
    }
}

impl Engine {
    /// The task's session, with at most `turns` of history.
    pub async fn session(
        &self,
        task: &Head,
        turns: usize,
    ) -> Result<(Session, Option<TurnRecording>), ServiceError> {
        let earlier = task.unrecorded_turn.filter(|_| turns > 0);
        let earlier = earlier.map(|id| self.turn_of(task.context_queue().task(id)));
        let (items, earlier) =
            tokio::join!(biased; self.store.sessions.of(task, turns), OptionFuture::from(earlier));
        let earlier = match earlier.transpose() {
            // Otherwise every later task of the context would fail.
            Err(error) if !error.may_be_retried() => {
                tracing::warn!(%error, "the context's last turn is left out of its history");
                Some(None)
            }
            earlier => earlier?,
        };
        let mut items = items?;
        let recording = earlier.map(|turn| {
            turn.iter().for_each(|turn| items.add(turn));
            let sessions = self.store.sessions.clone();
            TurnRecording(tokio::spawn(async move {
                if let Some(turn) = turn { sessions.record(turn).await } else { Ok(()) }
            }))
        });
        Ok((items.parse(self.now())?, recording))
    }

    /// Unset once the task is past its retention, when its log may be partly deleted.
    async fn turn_of(&self, task: TaskKey) -> Result<Option<TurnItem>, ServiceError> {
        let log = self.open(&task).await?.filter(|log| self.now() < log.head.visible_until());
        let Some(mut log) = log else { return Ok(None) };
        self.fill(&mut log, Need::Everything).await?;
        Ok(Some(self.store.sessions.turn_of(&log)))
    }
}
