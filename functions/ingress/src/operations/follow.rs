//! Following a task's log, for a reply that waits and for a stream.

use std::sync::Arc;
use std::time::Duration;

use async_stream::stream;
use domain::delivery::{Delivery, Feed};
use domain::{Log, Seq, Shown, Task, Time};
use futures_util::FutureExt;
use protocol::{Error, ErrorKind, State, StreamEvent};
use store::{Follower, WaitSlot};
use tracing::Instrument;

use super::Outcome;
use crate::call::{Call, Exchange};

/// The end of an invocation that is kept for saying goodbye.
const MARGIN: Duration = Duration::from_secs(2);
/// A wait this short holds Lambda no longer than any other call, so it takes no slot.
const FREE_WAIT: Duration = Duration::from_millis(200);
/// How long a reader bears with a store that fails.
const OUTAGE: Duration = Duration::from_secs(3);

pub(crate) struct Update {
    pub(crate) seq: Seq,
    pub(crate) event: StreamEvent,
    /// The stream closes after this.
    pub(crate) last: bool,
}

/// Where a stream closes.
#[derive(Clone, Copy)]
pub(super) enum Until {
    /// Also when the task waits for the peer.
    Answered,
    Ended,
}

impl Until {
    fn closes_at(self, state: State) -> bool {
        if matches!(self, Self::Answered) { state.ends_a_send() } else { state.is_terminal() }
    }
}

/// One of the peer's open waits.
pub(super) struct Slot {
    call: Arc<Call>,
    held: Option<WaitSlot>,
}

impl Slot {
    async fn open(call: &Arc<Call>, until: Time) -> Result<Option<Self>, store::Error> {
        let held =
            call.store().open_wait(&call.peer.owner, call.config.max_open_waits, until).await?;
        Ok(held.map(|held| Self { call: call.clone(), held: Some(held) }))
    }

    pub(super) async fn close(mut self) {
        if let Some(held) = self.held.take() {
            self.call.store().close_wait(held).await;
        }
    }
}

/// For a client that hangs up where the host passes that on. Lambda lets the stream run out.
impl Drop for Slot {
    fn drop(&mut self) {
        if let (Some(held), Ok(runtime)) = (self.held.take(), tokio::runtime::Handle::try_current())
        {
            let call = self.call.clone();
            runtime.spawn(async move { call.store().close_wait(held).await });
        }
    }
}

impl Exchange {
    /// This need not wait for the rate limit's verdict, unless that is already a refusal.
    pub(super) fn stream_slot(&self) -> impl Future<Output = Result<Slot, Error>> + use<> {
        let (call, verdict) = (self.call.clone(), self.admitted().now_or_never());
        async move {
            verdict.transpose()?;
            last_event_id(&call)?;
            let full = || {
                ErrorKind::Exhausted.because("The peer has too many open streams").retry_after(5)
            };
            Slot::open(&call, call.request.deadline).await?.ok_or_else(full)
        }
    }
}

pub(super) fn last_event_id(call: &Call) -> Result<Option<Seq>, Error> {
    let id = call.request.header("last-event-id").filter(|id| !id.is_empty());
    id.map(str::parse)
        .transpose()
        .map_err(|_| Error::invalid("Last-Event-ID", "expected the id of an event"))
}

/// A [`Follower`] that stops when the time, the token or the store runs out.
struct Reader<'a> {
    call: &'a Call,
    follower: Follower,
    deadline: Time,
}

impl<'a> Reader<'a> {
    fn new(call: &'a Call, log: Log, streaming: bool, deadline: Time) -> Self {
        let last_moment = Time(call.request.deadline.0.saturating_sub(MARGIN.as_millis() as u64));
        Self {
            call,
            follower: Follower::new(log, streaming, call.received),
            deadline: deadline.min(last_moment),
        }
    }

    async fn advance(&mut self) -> Result<(), Error> {
        let (store, since) = (self.call.store(), self.call.store().now());
        let resubscribe = |why| {
            ErrorKind::Unavailable
                .because(format!("{why}. The task goes on; resubscribe to follow it"))
        };
        if since >= self.deadline {
            return Err(resubscribe("The stream reached its time limit"));
        }
        while let Err(error) = self.follower.poll(store).await {
            if store.now() - since > OUTAGE || store.now() >= self.deadline {
                tracing::error!(%error, "the store failed");
                return Err(resubscribe("The store cannot be read"));
            }
        }
        Ok(())
    }

    async fn confirm_token(&self) -> Result<(), Error> {
        let confirmed = self.call.ingress.tokens.confirm(self.call.store(), &self.call.peer).await;
        confirmed.map_err(|error| {
            error.kind.because("The token is no longer accepted; resubscribe with a current one")
        })
    }
}

/// The task when `is_done`, or as last known at `deadline` or when it can be followed no further.
pub(super) async fn until(
    call: &Call,
    log: Log,
    deadline: Time,
    is_done: fn(&Task) -> bool,
) -> Log {
    let mut reader = Reader::new(call, log, false, deadline);
    while !is_done(&reader.follower.log.task)
        && reader.confirm_token().await.is_ok()
        && reader.advance().await.is_ok()
    {}
    reader.follower.log
}

/// [`until`], within the peer's limit on open waits.
pub(super) async fn wait(
    call: Arc<Call>,
    log: Log,
    patience: Duration,
    is_done: fn(&Task) -> bool,
) -> Log {
    let log = until(&call, log, call.store().now() + FREE_WAIT, is_done).await;
    if is_done(&log.task) {
        return log;
    }
    let deadline = (call.received + patience).min(call.request.deadline);
    let Ok(Some(slot)) = Slot::open(&call, deadline).await else { return log };
    let log = until(&call, log, deadline, is_done).await;
    slot.close().await;
    log
}

/// The task, then every later event. A client that resumes has the task, and gets only events.
pub(super) fn stream(slot: Slot, log: Log, shown: Shown, until: Until) -> Outcome {
    Outcome::Stream(Box::pin(stream! {
        let call = slot.call.clone();
        let resumes_at = last_event_id(&call).ok().flatten().filter(|seq| *seq <= log.seq());
        let sent = resumes_at.unwrap_or(log.seq());
        if resumes_at.is_none() {
            let last = until.closes_at(log.task.state);
            yield Ok(Update { seq: sent, event: StreamEvent::Task(log.reply(shown)), last });
        }
        let mut feed = Feed::after(&log, sent, shown.delivery);
        let mut reader = Reader::new(&call, log, shown.delivery != Delivery::Answer, call.request.deadline);
        'open: loop {
            let log = &reader.follower.log;
            for (seq, event) in feed.updates(log) {
                let last = matches!(&event, StreamEvent::StatusUpdate(update) if until.closes_at(update.status.state));
                yield Ok(Update { seq, event, last });
                if last {
                    break 'open;
                }
            }
            if until.closes_at(log.task.state) {
                break;
            }
            let advance = async { reader.advance().await.and(reader.confirm_token().await) };
            if let Err(error) = advance.instrument(call.span.clone()).await {
                yield Err(error);
                break;
            }
        }
        slot.close().await;
    }))
}
