//! Who in this process waits for which task, and the notices that wake them.
//!
//! A host carries the notices between its processes, and says whether those of others arrive.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use domain::TaskId;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::ports::{Changes, Watch};

/// A writer can die between its commit and its notice. This is how late that makes a reader.
const TRUSTED_FOR: Duration = Duration::from_secs(10);

/// The real [`Changes`].
#[derive(Clone)]
pub struct Watchers(Arc<Shared>);

struct Shared {
    /// The highest position that a notice has given for each task that is watched.
    positions: Mutex<HashMap<TaskId, watch::Sender<u64>>>,
    /// Rises whenever notices begin or cease to arrive, so it is odd while they do.
    period: AtomicU64,
    send: Box<dyn Fn(TaskId, u64) + Send + Sync>,
}

impl Watchers {
    /// `send` passes a notice on to the other processes, and must not block.
    pub fn new(send: impl Fn(TaskId, u64) + Send + Sync + 'static) -> Self {
        let (positions, period) = Default::default();
        Self(Arc::new(Shared { positions, period, send: Box::new(send) }))
    }

    /// Takes a notice from any process.
    pub fn receive(&self, task: TaskId, position: u64) {
        if let Some(known) = self.positions().get(&task) {
            known.send_modify(|known| *known = position.max(*known));
        }
    }

    /// Whether every notice of the other processes arrives from now on. Until then, watchers poll.
    pub fn set_hearing(&self, is_hearing: bool) {
        let next = |period: u64| (is_hearing != (period % 2 == 1)).then_some(period + 1);
        _ = self.0.period.fetch_update(SeqCst, SeqCst, next);
    }

    pub fn is_hearing(&self) -> bool {
        self.period_of_hearing().is_some()
    }

    fn period_of_hearing(&self) -> Option<u64> {
        Some(self.0.period.load(SeqCst)).filter(|period| period % 2 == 1)
    }

    fn positions(&self) -> MutexGuard<'_, HashMap<TaskId, watch::Sender<u64>>> {
        self.0.positions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Changes for Watchers {
    fn publish(&self, task: TaskId, position: u64) {
        self.receive(task, position);
        (self.0.send)(task, position);
    }

    fn watch(&self, task: TaskId) -> Box<dyn Watch> {
        let position = Some(self.positions().entry(task).or_default().subscribe());
        Box::new(Watcher { all: self.clone(), task, position, read: None })
    }
}

struct Watcher {
    all: Watchers,
    task: TaskId,
    /// Unset only while this is dropped.
    position: Option<watch::Receiver<u64>>,
    /// In which period of hearing the task was last read, and when. Unset if a read is needed.
    read: Option<(u64, Instant)>,
}

impl Watcher {
    /// Each notice counts once, since a restored database may never reach its position.
    fn take_notice(&mut self, position: u64) {
        let noticed = self.position.as_mut().map(watch::Receiver::borrow_and_update);
        if noticed.is_some_and(|it| it.has_changed() && *it > position) {
            self.read = None;
        }
    }
}

#[async_trait]
impl Watch for Watcher {
    async fn news(&mut self, position: u64) {
        while let Some(noticed) = &mut self.position
            && noticed.changed().await.is_ok()
            && *noticed.borrow_and_update() <= position
        {}
        self.read = None;
    }

    fn needs_read(&mut self, position: u64) -> bool {
        self.take_notice(position);
        let period = self.all.period_of_hearing();
        let is_current =
            |(then, at): (u64, Instant)| Some(then) == period && at.elapsed() < TRUSTED_FOR;
        if self.read.is_some_and(is_current) {
            return false;
        }
        self.read = period.map(|period| (period, Instant::now()));
        true
    }

    fn read_failed(&mut self) {
        self.read = None;
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let mut positions = self.all.positions();
        self.position = None;
        if positions.get(&self.task).is_some_and(watch::Sender::is_closed) {
            positions.remove(&self.task);
        }
    }
}

#[test]
fn a_task_is_forgotten_with_its_last_watcher() {
    let (watchers, task) = (Watchers::new(|_, _| {}), TaskId::generated(1));
    let mut watches = vec![watchers.watch(task), watchers.watch(task)];
    for left in [1, 0] {
        watches.pop();
        assert_eq!(watchers.positions().len(), left);
    }
}
