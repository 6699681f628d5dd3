//! The way back to the peer: a reply that waits for its task, and a stream of the task's events.
//!
//! Both show only what a [`Reader`] finds in the log, so a peer is told nothing that is not stored.

use std::sync::Arc;
use std::time::Duration;

use async_stream::stream;
use domain::delivery::{Delivery, Feed};
use domain::outline::Need;
use domain::{Head, Log, Time, ViewOptions};
use futures_util::future::OptionFuture;
use protocol::{State, StreamEvent};
use tracing::Instrument;

use super::reader::Reader;
use super::slot::OpenWait;
use super::worker_call::WorkerCall;
use super::{Outcome, PeerRequest, Update};
use crate::follow::Interruption;
use crate::{Follower, Interest};

/// The end of a request's time that is kept for its last bytes.
const CLOSING_MARGIN: Duration = Duration::from_secs(2);
/// A wait this short holds Lambda no longer than any other request, so it takes no slot.
const FREE_WAIT: Duration = Duration::from_millis(200);
/// Nor does the wait for a task's last write, so that giving the slot back does not delay the reply.
const FREE_WAIT_FOR_END: Duration = Duration::from_secs(2);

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
    /// peer has too many open waits. `log` has what `view` shows, and so has the result.
    pub(super) async fn wait(
        self: Arc<Self>,
        (log, worker): (Log, Option<WorkerCall>),
        view: ViewOptions,
        timeout: Duration,
        is_done: fn(&Head) -> bool,
    ) -> Log {
        // An ending can show output from before the wait. If that cannot be read, the task is
        // returned as it was.
        let as_it_was = log.gap(Need::Everything).map(|_| log.clone());
        let mut reader = Reader::new(&self, log, Interest::Outcome, worker);
        self.follow(&mut reader, self.within_limit(self.received + timeout), is_done).await;
        let mut log = reader.close().await;
        match (self.engine.fill(&mut log, Need::View(view)).await, as_it_was) {
            (Err(_), Some(as_it_was)) => as_it_was,
            _ => log,
        }
    }

    /// Holds one of the peer's slots for all but the start and the end of the wait.
    async fn follow(
        self: &Arc<Self>,
        reader: &mut Reader<'_>,
        deadline: Time,
        is_done: fn(&Head) -> bool,
    ) {
        let mut free_until = self.within_limit(self.engine.now() + FREE_WAIT);
        let mut slot: Option<OpenWait> = None;
        while !is_done(&reader.log().head) {
            if reader.take_notice_of_end() {
                free_until = deadline.min(self.engine.now() + FREE_WAIT_FOR_END);
                OptionFuture::from(slot.take().map(OpenWait::close)).await;
            }
            let goes_on = match &mut slot {
                Some(slot) => slot.advance(reader, deadline).await.is_ok(),
                None if self.engine.now() < free_until => {
                    reader.advance(free_until).await.err().is_none_or(|it| it.may_pass())
                }
                None if self.engine.now() < deadline => {
                    slot = self.open_wait(reader.log().head.id).await.unwrap_or_default();
                    slot.is_some()
                }
                None => false,
            };
            if !goes_on {
                break;
            }
        }
        OptionFuture::from(slot.map(OpenWait::close)).await;
    }

    pub(super) fn follower(&self, log: Log, interest: Interest) -> Follower<'_> {
        Follower::new(&self.engine, log, interest, self.received).for_peer(&self.peer)
    }

    /// `deadline`, or shortly before the host cuts the request off if that is sooner.
    pub(super) fn within_limit(&self, deadline: Time) -> Time {
        deadline.min(self.options.deadline - CLOSING_MARGIN)
    }
}

impl OpenWait {
    /// The task, then every later event. A peer that resumes has the task, and gets only events.
    /// Otherwise `log` has what `view` shows.
    pub(super) fn stream(
        mut self,
        (log, worker): (Log, Option<WorkerCall>),
        view: ViewOptions,
        closes_at: ClosesAt,
    ) -> Outcome {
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
            let mut reader = Reader::new(&request, log, interest, worker);
            let deadline = request.within_limit(request.options.deadline);
            let interruption = 'open: loop {
                match request.engine.fill(reader.log(), feed.need()).await {
                    Ok(true) => feed.look_again(reader.log()),
                    Ok(false) => {}
                    Err(error) => break Some(Interruption::Store(error)),
                }
                for (seq, event) in feed.updates(reader.log()) {
                    let last = matches!(&event, StreamEvent::StatusUpdate(it) if closes_at.is_reached_by(it.status.state));
                    yield Ok(Update { seq, event, last });
                    if last {
                        break 'open None;
                    }
                }
                if closes_at.is_reached_by(reader.log().head.state) {
                    break None;
                }
                let advance = self.advance(&mut reader, deadline);
                if let Err(interruption) = advance.instrument(request.span.clone()).await {
                    break Some(interruption);
                }
            };
            reader.close().instrument(request.span.clone()).await;
            if let Some(interruption) = interruption {
                yield Err(interruption.into());
            }
            self.close().await;
        }))
    }

    /// Waits for news, for as long as the peer has its slot.
    async fn advance(
        &mut self,
        reader: &mut Reader<'_>,
        deadline: Time,
    ) -> Result<(), Interruption> {
        self.keep(reader.log().head.id).await?;
        reader.advance(deadline).await
    }
}
