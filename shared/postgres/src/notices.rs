//! Carries notices of changed tasks between processes, by NOTIFY and LISTEN.
//!
//! A pooler in transaction mode takes a LISTEN and then delivers nothing. So a listener relies on
//! notices only while they do arrive, and sends one itself whenever there is no other to send.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use domain::{Position, TaskId};
use engine::ServiceError;
use engine::notices::Watchers;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_postgres::AsyncMessage;
use tokio_postgres::types::Type;

use crate::Postgres;
use crate::pool::{Priority, failed};

/// A payload is this, or else lines of a task's id and its position.
pub(crate) const JOBS_WAIT: &str = "jobs";
/// A payload must be under 8,000 bytes.
const TASKS_PER_PAYLOAD: usize = 100;
/// Under load, what changes within this time goes out together.
const LEAST_GAP: Duration = Duration::from_millis(10);
const HEARTBEAT: Duration = Duration::from_secs(3);
const SILENCE: Duration = Duration::from_secs(10);
const RECONNECT_AFTER: Duration = Duration::from_secs(1);
/// Where no notice has ever arrived, none is likely to.
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(600);

/// One process's side of the notices.
pub struct Notices {
    pub watchers: Watchers,
    /// Is told when [`Postgres::take_jobs`] may have something.
    pub jobs_wait: Notify,
    database: Arc<Postgres>,
    unsent: Arc<Unsent>,
    /// Held while notices are on their way.
    sending: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Unsent {
    positions: Mutex<HashMap<TaskId, Position>>,
    has_grown: Notify,
}

impl Unsent {
    fn positions(&self) -> MutexGuard<'_, HashMap<TaskId, Position>> {
        self.positions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Notices {
    /// Sends this process's notices from now on. It hears none until [`Self::listen`].
    pub fn start(database: Arc<Postgres>) -> Arc<Self> {
        let unsent = Arc::new(Unsent::default());
        let queue = unsent.clone();
        let watchers = Watchers::new(move |task, position| {
            queue
                .positions()
                .entry(task)
                .and_modify(|it| *it = position.with(*it))
                .or_insert(position);
            queue.has_grown.notify_one();
        });
        let (jobs_wait, sending) = Default::default();
        let notices = Arc::new(Self { watchers, jobs_wait, database, unsent, sending });
        let sender = notices.clone();
        tokio::spawn(async move {
            loop {
                sender.unsent.has_grown.notified().await;
                sender.flush().await;
                sleep(LEAST_GAP).await;
            }
        });
        notices
    }

    /// Returns when all notices so far are sent. One that fails only makes a reader late.
    pub async fn flush(&self) {
        let _sending = self.sending.lock().await;
        let positions = std::mem::take(&mut *self.unsent.positions());
        let lines: Vec<_> = positions
            .iter()
            .map(|(task, at)| format!("{task} {} {}\n", at.version, at.seq))
            .collect();
        if !lines.is_empty() {
            self.send(lines.chunks(TASKS_PER_PAYLOAD).map(<[_]>::concat).collect()).await;
        }
    }

    async fn send(&self, payloads: Vec<String>) {
        _ = self
            .database
            .pool
            .query_with(
                Priority::High,
                "SELECT a2a_gateway.notify($1)",
                &[(&payloads, Type::TEXT_ARRAY)],
            )
            .await;
    }

    /// Never returns.
    pub async fn listen(&self) {
        let mut has_ever_heard = false;
        loop {
            let outcome = self.listen_until_silent().await;
            let has_heard = self.watchers.is_hearing();
            self.watchers.set_hearing(false);
            has_ever_heard |= has_heard;
            if has_heard || (outcome.is_ok() && !has_ever_heard) {
                tracing::warn!("no notifications arrive from PostgreSQL, so tasks are polled");
            }
            sleep(if outcome.is_ok() && !has_ever_heard {
                TRY_AGAIN_AFTER
            } else {
                RECONNECT_AFTER
            })
            .await;
        }
    }

    async fn listen_until_silent(&self) -> Result<(), ServiceError> {
        let pool = &self.database.pool;
        let connecting = timeout(SILENCE, pool.settings.config.connect(pool.tls.clone())).await;
        let (client, mut connection) =
            connecting.map_err(|it| ServiceError::transient("LISTEN", it))?.map_err(failed)?;
        let talk = async {
            client.batch_execute("LISTEN a2a_gateway").await.map_err(failed)?;
            loop {
                self.send(vec![String::new()]).await;
                sleep(HEARTBEAT).await;
            }
        };
        let hear = async {
            while let Ok(message) =
                timeout(SILENCE, poll_fn(|it| connection.poll_message(it))).await
            {
                let message =
                    message.ok_or_else(|| ServiceError::unavailable("the connection ended"))?;
                if let AsyncMessage::Notification(notice) = message.map_err(failed)? {
                    self.receive(notice.payload());
                }
            }
            Ok::<_, ServiceError>(())
        };
        tokio::select! {
            ended = talk => return ended,
            ended = hear => ended?,
        }
        // A pooler would be sent every notice on the connection that took the LISTEN.
        let unlisten =
            futures_util::future::select(Box::pin(client.batch_execute("UNLISTEN *")), connection);
        _ = timeout(RECONNECT_AFTER, unlisten).await;
        Ok(())
    }

    fn receive(&self, payload: &str) {
        if !self.watchers.is_hearing() {
            tracing::info!("notifications arrive from PostgreSQL");
            self.watchers.set_hearing(true);
            self.jobs_wait.notify_one();
        }
        if payload == JOBS_WAIT {
            return self.jobs_wait.notify_one();
        }
        let notice = |line: &str| {
            let mut words = line.split(' ');
            let task = words.next()?.parse().ok()?;
            Some((
                task,
                Position { version: words.next()?.parse().ok()?, seq: words.next()?.parse().ok()? },
            ))
        };
        for (task, position) in payload.lines().filter_map(notice) {
            self.watchers.receive(task, position);
        }
    }
}
