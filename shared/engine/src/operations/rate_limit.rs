//! Counts a request's operations against its peer's limits per minute.
//!
//! Counting is one write, which runs beside the operation's own reads. So a handler starts at once,
//! and waits for [`Handler::admitted`] before it stores or shows anything. Polls are many and
//! cheap, so while a peer is far from their limit, one write counts several afterwards.

use std::sync::Arc;

use domain::active::PeerLimits;
use domain::limits::POLLS_PER_REQUEST;
use domain::rate::Period;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, try_join_all};
use protocol::{Dialect, Error, ErrorKind, Method};

use super::{Handler, PeerRequest};
use crate::ServiceError;
use crate::store::Allowance;

/// The `rateLimitPerMinute` that means no limit.
const UNLIMITED: u64 = 0;

/// The verdict on those operations of a request that count against one allowance.
#[derive(Clone, Copy)]
struct Admission {
    /// How many of them may go ahead.
    operations: u64,
    /// Seconds until the others would be admitted.
    retry_after: u64,
}

/// The write happens when this is first awaited.
type PendingAdmission = Shared<BoxFuture<'static, Result<Admission, Error>>>;

/// One operation's share of an [`Admission`].
pub(super) struct Permit {
    allowance: Allowance,
    admission: PendingAdmission,
    /// How many operations come before this one.
    index: u64,
}

/// A method that could not be read is `None`, and counts like any other request.
fn allowance_of(method: Option<Method>) -> Allowance {
    if method == Some(Method::Get) { Allowance::Polls } else { Allowance::Requests }
}

impl PeerRequest {
    /// The handler of a request with one operation.
    pub fn handler(self: &Arc<Self>, method: Option<Method>) -> Handler {
        self.name_span(method.map_or("call", |it| it.name(Dialect::V1)));
        Handler::new(self, self.sole_permit(allowance_of(method)))
    }

    /// The handlers of a batch, which costs one write for each allowance that it draws on.
    pub async fn handlers(
        self: &Arc<Self>,
        methods: &[Option<Method>],
    ) -> Result<Vec<Handler>, Error> {
        self.name_span("batch");
        let allowances: Vec<_> = methods.iter().copied().map(allowance_of).collect();
        let count = |of, among: &[Allowance]| among.iter().filter(|it| **it == of).count() as u64;
        let [requests, polls] = [Allowance::Requests, Allowance::Polls]
            .map(|allowance| self.admission(allowance, count(allowance, &allowances)));
        let handler = |(place, &allowance)| {
            let admission = if allowance == Allowance::Polls { &polls } else { &requests }.clone();
            let index = count(allowance, &allowances[..place]);
            Handler::new(self, Permit { allowance, admission, index })
        };
        let handlers: Vec<_> = allowances.iter().enumerate().map(handler).collect();
        try_join_all(handlers.iter().map(|it| it.permit.admission.clone())).await?;
        Ok(handlers)
    }

    fn sole_permit(self: &Arc<Self>, allowance: Allowance) -> Permit {
        Permit { allowance, admission: self.admission(allowance, 1), index: 0 }
    }

    fn admission(self: &Arc<Self>, allowance: Allowance, operations: u64) -> PendingAdmission {
        let request = self.clone();
        async move { Ok(request.count(allowance, operations).await?) }.boxed().shared()
    }

    async fn count(&self, allowance: Allowance, wanted: u64) -> Result<Admission, ServiceError> {
        let Self { engine, peer, .. } = self;
        let all = Admission { operations: wanted, retry_after: 0 };
        let limit =
            match (PeerLimits::of(&peer.record, &peer.config).requests_per_minute, allowance) {
                (UNLIMITED, _) => return Ok(all),
                (limit, Allowance::Requests) => limit,
                (limit, Allowance::Polls) => limit * POLLS_PER_REQUEST,
            };
        let (key, since) = (allowance.key(&peer.owner), engine.now());
        let windows = &engine.rate_windows;
        if allowance == Allowance::Polls
            && windows.change(key.clone(), |copy| copy.admit_uncounted(wanted, limit, since))
        {
            return Ok(all);
        }
        let (mut window, owed) =
            windows.change(key.clone(), |copy| (copy.window.clone(), copy.take_uncounted(since)));
        loop {
            let now = engine.now();
            // An old copy overstates the room, so a peer that is over its limit costs no write.
            let calls = (owed + wanted).min(window.room(limit, Period::Minute, now));
            let (operations, mut is_counted) = (calls.saturating_sub(owed), calls == 0);
            if !is_counted {
                (is_counted, window) = engine
                    .store
                    .quotas
                    .count(&key, &window, calls, (limit, Period::Minute), now)
                    .await?;
                let read = (window.clone(), now);
                windows.change(key.clone(), |copy| (copy.window, copy.read_at) = read);
            }
            if is_counted {
                return Ok(Admission { operations, retry_after: window.retry_after(limit, now) });
            }
            if now - since > engine.retry_for {
                return Err(ServiceError::Conflict);
            }
        }
    }
}

impl Handler {
    /// Waits for the rate limit's verdict.
    pub async fn admitted(&self) -> Result<(), Error> {
        let Admission { operations, retry_after } = self.permit.admission.clone().await?;
        if self.permit.index >= operations {
            return Err(ErrorKind::Exhausted
                .because("Peer is rate limited")
                .retry_after_secs(retry_after));
        }
        Ok(())
    }

    /// Starts the count, and fails if its verdict is already known to be a refusal.
    pub(super) fn start_rate_count(&self) -> Result<(), Error> {
        self.admitted().now_or_never().unwrap_or(Ok(()))
    }

    /// For a poll that turned out not to be of a task of the peer's.
    pub(super) fn count_as_request(&mut self) {
        if self.permit.allowance == Allowance::Polls {
            self.permit = self.request.sole_permit(Allowance::Requests);
        }
    }
}
