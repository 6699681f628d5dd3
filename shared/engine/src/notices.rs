//! Who in this process waits for which task, and the notices that wake them.
//!
//! A host carries the notices between its processes, and says whether those of others arrive.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use domain::{Position, TaskId};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::ports::{Changes, Watch};

/// A writer can die between its commit and its notice. This is how late that makes a reader.
const TRUSTED_FOR: Duration = Duration::from_secs(10);

/// The real [`Changes`].
#[derive(Clone)]
pub struct Watchers(Arc<Shared>);

struct Shared {
    tasks: Mutex<HashMap<TaskId, Watched>>,
    /// Rises whenever notices begin or cease to arrive, so it is odd while they do.
    period: AtomicU64,
    send: Box<dyn Fn(TaskId, Position) + Send + Sync>,
}

#[derive(Default)]
struct Watched {
    watchers: usize,
    notices: u64,
    /// The highest position that any of them has given.
    position: Position,
    /// Not a `watch` channel, which wakes in random order: a seed of the simulation must replay.
    arrival: Arc<Notify>,
}

impl Watchers {
    /// `send` passes a notice on to the other processes, and must not block.
    pub fn new(send: impl Fn(TaskId, Position) + Send + Sync + 'static) -> Self {
        let (tasks, period) = Default::default();
        Self(Arc::new(Shared { tasks, period, send: Box::new(send) }))
    }

    /// Takes a notice from any process.
    pub fn receive(&self, task: TaskId, position: Position) {
        if let Some(watched) = self.tasks().get_mut(&task) {
            watched.notices += 1;
            watched.position = position.with(watched.position);
            watched.arrival.notify_waiters();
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

    fn tasks(&self) -> MutexGuard<'_, HashMap<TaskId, Watched>> {
        self.0.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Changes for Watchers {
    fn publish(&self, task: TaskId, position: Position) {
        self.receive(task, position);
        (self.0.send)(task, position);
    }

    fn watch(&self, task: TaskId) -> Box<dyn Watch> {
        let mut tasks = self.tasks();
        let watched = tasks.entry(task).or_default();
        watched.watchers += 1;
        let (all, arrival, taken) = (self.clone(), watched.arrival.clone(), watched.notices);
        Box::new(Watcher { all, task, arrival, taken, read: None, is_current: false })
    }
}

struct Watcher {
    all: Watchers,
    task: TaskId,
    arrival: Arc<Notify>,
    /// How many of the task's notices it has taken.
    taken: u64,
    /// In which period of hearing the last read began, and when.
    read: Option<(u64, Instant)>,
    /// That read succeeded, and there has been no notice since.
    is_current: bool,
}

impl Watcher {
    /// Each notice counts once, since a restored database may never reach its position.
    fn take_news(&mut self, position: Position) -> bool {
        let watched = &self.all.tasks()[&self.task];
        let is_new = std::mem::replace(&mut self.taken, watched.notices) < watched.notices;
        is_new && watched.position.adds_to(position)
    }
}

#[async_trait]
impl Watch for Watcher {
    async fn news(&mut self, position: Position) {
        loop {
            // Made first, so that no notice falls between the look and the wait.
            let arrival = self.arrival.clone().notified_owned();
            if self.take_news(position) {
                break;
            }
            arrival.await;
        }
        self.is_current = false;
    }

    fn needs_read(&mut self, position: Position) -> bool {
        self.is_current &= !self.take_news(position);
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
        if let Entry::Occupied(mut watched) = self.all.tasks().entry(self.task) {
            watched.get_mut().watchers -= 1;
            if watched.get().watchers == 0 {
                watched.remove();
            }
        }
    }
}

#[test]
fn a_task_is_forgotten_with_its_last_watcher() {
    let (watchers, task) = (Watchers::new(|_, _| {}), TaskId::generated(1));
    let mut watches = vec![watchers.watch(task), watchers.watch(task)];
    for left in [1, 0] {
        watches.pop();
        assert_eq!(watchers.tasks().len(), left);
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
