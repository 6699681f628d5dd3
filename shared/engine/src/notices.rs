//! Who in this process waits for which task, and the notices that wake them.
//!
//! A host carries the notices between its processes, and says whether those of others arrive.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use domain::{Position, TaskId};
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
    positions: Mutex<HashMap<TaskId, watch::Sender<Position>>>,
    /// Rises whenever notices begin or cease to arrive, so it is odd while they do.
    period: AtomicU64,
    send: Box<dyn Fn(TaskId, Position) + Send + Sync>,
}

impl Watchers {
    /// `send` passes a notice on to the other processes, and must not block.
    pub fn new(send: impl Fn(TaskId, Position) + Send + Sync + 'static) -> Self {
        let (positions, period) = Default::default();
        Self(Arc::new(Shared { positions, period, send: Box::new(send) }))
    }

    /// Takes a notice from any process.
    pub fn receive(&self, task: TaskId, position: Position) {
        if let Some(known) = self.positions().get(&task) {
            known.send_modify(|known| *known = position.with(*known));
        }
    }

    /// Whether every notice of the other processes arrives from now on. Until then, watchers poll.
    pub fn set_hearing(&self, is_hearing: bool) {
        let next = |period: u64| (is_hearing != (period % 2 == 1)).then_some(period + 1);
        _ = self.0.period.try_update(SeqCst, SeqCst, next);
    }

    pub fn is_hearing(&self) -> bool {
        self.period_of_hearing().is_some()
    }

    fn period_of_hearing(&self) -> Option<u64> {
        Some(self.0.period.load(SeqCst)).filter(|period| period % 2 == 1)
    }

    fn positions(&self) -> MutexGuard<'_, HashMap<TaskId, watch::Sender<Position>>> {
        self.0.positions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Changes for Watchers {
    fn publish(&self, task: TaskId, position: Position) {
        self.receive(task, position);
        (self.0.send)(task, position);
    }

    fn watch(&self, task: TaskId) -> Box<dyn Watch> {
        let position = Some(self.positions().entry(task).or_default().subscribe());
        Box::new(Watcher { all: self.clone(), task, position, read: None, is_current: false })
    }
}

struct Watcher {
    all: Watchers,
    task: TaskId,
    /// Unset only while this is dropped.
    position: Option<watch::Receiver<Position>>,
    /// In which period of hearing the last read began, and when.
    read: Option<(u64, Instant)>,
    /// That read succeeded, and there has been no notice since.
    is_current: bool,
}

impl Watcher {
    /// Each notice counts once, since a restored database may never reach its position.
    fn take_notice(&mut self, position: Position) {
        let noticed = self.position.as_mut().map(watch::Receiver::borrow_and_update);
        if noticed.is_some_and(|it| it.has_changed() && it.adds_to(position)) {
            self.is_current = false;
        }
    }
}

#[async_trait]
impl Watch for Watcher {
    async fn news(&mut self, position: Position) {
        while let Some(noticed) = &mut self.position
            && noticed.changed().await.is_ok()
            && !noticed.borrow_and_update().adds_to(position)
        {}
        self.is_current = false;
    }

    fn needs_read(&mut self, position: Position) -> bool {
        self.take_notice(position);
        let period = self.all.period_of_hearing();
        self.is_current &=
            self.read.is_some_and(|(then, at)| Some(then) == period && at.elapsed() < TRUSTED_FOR);
        if !self.is_current {
            self.read = period.map(|period| (period, Instant::now()));
        }
        !self.is_current
    }

    fn was_read(&mut self) {
        self.is_current = true;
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

#[test]
fn a_change_to_the_head_is_news_to_a_writer_that_has_just_added_an_entry() {
    let (watchers, task) = (Watchers::new(|_, _| {}), TaskId::generated(1));
    let (mut watch, own) = (watchers.watch(task), Position { version: 1, seq: 2 });
    watchers.set_hearing(true);
    assert!(watch.needs_read(own) && watch.needs_read(own));
    watch.was_read();
    watchers.receive(task, own);
    assert!(!watch.needs_read(own));
    watchers.receive(task, Position { version: 2, seq: 1 });
    assert!(watch.needs_read(own));
}
