//! The way back to the peer: a reply that waits for its task, and a stream of the task's events.
//!
//! Both only read the log, so a peer is told nothing that is not stored.

use std::sync::Arc;
use std::time::Duration;

use async_stream::stream;
use domain::delivery::{Delivery, Feed};
use domain::{Head, Log, Time, ViewOptions};
use protocol::{Error, ErrorKind, State, StreamEvent};
use tracing::Instrument;

use super::{Handler, Outcome, PeerRequest, Update};
use crate::store::WaitSlot;
use crate::{Follower, Interest, ServiceError};

/// The end of a request's time that is kept for its last bytes.
const CLOSING_MARGIN: Duration = Duration::from_secs(2);
/// A wait this short holds Lambda no longer than any other request, so it takes no slot.
const FREE_WAIT: Duration = Duration::from_millis(200);

/// Where a stream closes.
#[derive(Clone, Copy)]
pub(super) enum ClosesAt {
    End,
    /// Also when the task waits for the peer.
    EndOrQuestion,
}

impl ClosesAt {
    fn is_reached_by(self, state: State) -> bool {
        match self {
            Self::End => state.is_terminal(),
            Self::EndOrQuestion => state.ends_a_send(),
        }
    }
}

impl PeerRequest {
    /// The task when `is_done`, or as last known at `timeout` after the request came, or when the
    /// peer has too many open waits.
    pub(super) async fn wait(
        self: Arc<Self>,
        log: Log,
        timeout: Duration,
        is_done: fn(&Head) -> bool,
    ) -> Log {
        let mut follower = self.follower(log, Interest::Outcome);
        if follower.until(self.within_limit(self.engine.now() + FREE_WAIT), is_done).await.is_err()
        {
            let deadline = (self.received + timeout).min(self.options.deadline);
            if let Ok(Some(slot)) = self.open_wait(deadline).await {
                _ = follower.until(self.within_limit(deadline), is_done).await;
                slot.close().await;
            }
        }
        follower.log
    }

    pub(super) fn follower(&self, log: Log, interest: Interest) -> Follower<'_> {
        Follower::new(&self.engine, log, interest, self.received).for_peer(&self.peer)
    }

    /// `deadline`, or shortly before the host cuts the request off if that is sooner.
    pub(super) fn within_limit(&self, deadline: Time) -> Time {
        deadline.min(self.options.deadline - CLOSING_MARGIN)
    }

    async fn open_wait(self: &Arc<Self>, until: Time) -> Result<Option<OpenWait>, ServiceError> {
        let Self { engine, peer, .. } = &**self;
        let capacity = peer.config.max_open_waits;
        let slot =
            engine.store.quotas.open_wait(&peer.owner, capacity, until, engine.now()).await?;
        Ok(slot.map(|slot| OpenWait { request: self.clone(), slot: Some(slot) }))
    }

    async fn close_wait(self: Arc<Self>, slot: WaitSlot) {
        if let Err(error) = self.engine.store.quotas.close_wait(slot).await {
            tracing::warn!(%error, "could not give back a wait slot");
        }
    }
}

impl Handler {
    /// Takes one of the peer's slots for a stream.
    pub(super) async fn open_stream(&self) -> Result<OpenWait, Error> {
        self.start_rate_count()?;
        self.request.options.resumes_after.clone()?;
        let full = || {
            ErrorKind::Exhausted.because("The peer has too many open streams").retry_after_secs(5)
        };
        self.request.open_wait(self.request.options.deadline).await?.ok_or_else(full)
    }
}

/// A request that holds one of its peer's `maxOpenWaits` slots.
pub(super) struct OpenWait {
    request: Arc<PeerRequest>,
    /// Unset once it has been given back.
    slot: Option<WaitSlot>,
}

impl OpenWait {
    /// The task, then every later event. A peer that resumes has the task, and gets only events.
    pub(super) fn stream(self, log: Log, view: ViewOptions, closes_at: ClosesAt) -> Outcome {
        Outcome::Stream(Box::pin(stream! {
            let request = self.request.clone();
            let resumes_after = request.options.resumes_after.clone().ok().flatten();
            let resumes_after = resumes_after.filter(|seq| *seq <= log.seq());
            if resumes_after.is_none() {
                let (event, last) = (StreamEvent::Task(log.view_for_send(view)), closes_at.is_reached_by(log.head.state));
                yield Ok(Update { seq: log.seq(), event, last });
            }
            let mut feed = Feed::after(&log, resumes_after.unwrap_or(log.seq()), view.delivery);
            let interest = if view.delivery == Delivery::Answer { Interest::Outcome } else { Interest::EachEntry };
            let mut follower = request.follower(log, interest);
            let deadline = request.within_limit(request.options.deadline);
            'open: loop {
                for (seq, event) in feed.updates(&follower.log) {
                    let last = matches!(&event, StreamEvent::StatusUpdate(it) if closes_at.is_reached_by(it.status.state));
                    yield Ok(Update { seq, event, last });
                    if last {
                        break 'open;
                    }
                }
                if closes_at.is_reached_by(follower.log.head.state) {
                    break;
                }
                let advance = async { follower.advance(deadline).await.and(follower.confirm_token().await) };
                if let Err(interruption) = advance.instrument(request.span.clone()).await {
                    yield Err(interruption.into());
                    break;
                }
            }
            self.close().await;
        }))
    }

    pub(super) async fn close(mut self) {
        if let Some(slot) = self.slot.take() {
            self.request.clone().close_wait(slot).await;
        }
    }
}

/// Frees the slot when the peer disconnects. Lambda does not report that, and lets the stream run on.
impl Drop for OpenWait {
    fn drop(&mut self) {
        if let (Some(slot), Ok(runtime)) = (self.slot.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(self.request.clone().close_wait(slot));
        }
    }
}
