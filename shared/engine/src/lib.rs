//! Everything that the gateway does, whatever hosts it.
//!
//! | Module | Acts for |
//! |---|---|
//! | [`operations`] | a peer: the eleven operations of A2A |
//! | [`worker`] | a task: runs it on its backend and calls its webhooks |
//! | [`approvals`] | an approver: reads and decides one request, by a link |
//! | [`control`] | the operator: apply, cancel, decide |
//!
//! They share an [`Engine`]. The rules that they follow are in `domain`, and all that they reach
//! outside the process is behind [`ports`].

pub mod approvals;
mod audit;
mod auth;
mod budgets;
mod cache;
mod cards;
mod config;
pub mod control;
mod create;
mod error;
mod follow;
pub mod notices;
pub mod operations;
pub mod ports;
mod queues;
mod retry;
pub mod store;
mod sweep;
mod tasks;
mod update;
mod watch;
pub mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use domain::active::{PeerLimits, Room};
use domain::config::TenantConfig;
use domain::rate::WindowCopy;
use domain::trace::Span;
use domain::{Owner, TaskId, Tenant, Time};
use futures_util::future::join_all;

pub use crate::auth::AuthenticatedPeer;
use crate::cache::Cache;
use crate::config::Reading;
pub use crate::config::{Freshness, TaskAgent};
pub use crate::error::{ServiceError, UpdateError};
pub use crate::follow::{Follower, Interest};
use crate::ports::table::ItemKey;
use crate::ports::{Job, Ports};
use crate::store::{Document, Store};
pub use crate::sweep::SweepLimits;

/// A peer is waiting, and the Python clients give up after 5 s.
const RETRY_FOR: Duration = Duration::from_secs(3);

/// One process's store, ports and caches. It holds no task, so any number can run side by side.
pub struct Engine {
    pub store: Store,
    pub ports: Ports,
    /// How long a write is tried again.
    retry_for: Duration,
    configs: Cache<Tenant, Reading<Arc<TenantConfig>>>,
    rate_windows: Cache<ItemKey, WindowCopy>,
    rooms: Cache<(Owner, PeerLimits), Room>,
    tokens_used: Cache<Owner, budgets::TokenCount>,
    /// When this process woke a task, in which turn of its agent's queue.
    woken: Cache<(TaskId, u64), Time>,
    known_peers: auth::KnownPeers,
    known_issuers: auth::KnownIssuers,
    signed_documents: Cache<(Tenant, Document), Reading<Arc<str>>>,
    /// The [`Time`] of [`Self::stop`].
    stopped_at: AtomicU64,
}

impl Engine {
    pub fn new(ports: Ports) -> Self {
        Self {
            store: Store::new(ports.table.clone(), ports.random.clone()),
            ports,
            retry_for: RETRY_FOR,
            configs: Cache::default(),
            rate_windows: Cache::default(),
            rooms: Cache::default(),
            tokens_used: Cache::default(),
            woken: Cache::default(),
            known_peers: Default::default(),
            known_issuers: Default::default(),
            signed_documents: Cache::default(),
            stopped_at: u64::MAX.into(),
        }
    }

    /// The process is to end. Within a second, workers hand over what another can take on. Readers
    /// whose worker is elsewhere leave soon after.
    pub fn stop(&self) {
        self.stopped_at.fetch_min(self.now().0, Relaxed);
    }

    fn has_been_stopping_for(&self, span: Duration) -> bool {
        self.now() >= Time(self.stopped_at.load(Relaxed)) + span
    }

    pub fn is_stopping(&self) -> bool {
        self.stopped_at.load(Relaxed) != u64::MAX
    }

    pub fn now(&self) -> Time {
        self.ports.clock.now()
    }

    /// See [`ports::Random`].
    pub fn random(&self) -> u128 {
        self.ports.random.bits()
    }

    /// For a process that is about to freeze or end.
    pub async fn flush_traces(&self) {
        if let Some(traces) = &self.ports.traces {
            traces.flush().await;
        }
    }

    fn record_spans(&self, spans: impl IntoIterator<Item = Span>) {
        if let Some(traces) = &self.ports.traces {
            spans.into_iter().for_each(|span| traces.record(span));
        }
    }

    /// Hurries work along. A wake-up may be lost, since whatever is owed is also in the due index.
    pub(crate) async fn wake(&self, job: Job) {
        if let Err(error) = self.ports.invoker.invoke(&job).await {
            tracing::warn!(%error, "could not wake the worker");
        }
    }

    async fn wake_all(&self, jobs: Vec<Job>) {
        join_all(jobs.into_iter().map(|job| self.wake(job))).await;
    }
}
