//! The span of one call. It ends when the last of its reply has been made.

use std::sync::{Mutex, PoisonError};

use domain::TaskId;
use domain::trace::{Span, SpanContext, SpanKind};
use protocol::{Error, ErrorKind};

use super::{PeerRequest, RequestOptions};
use crate::{AuthenticatedPeer, Engine};

pub(super) struct CallSpan(Mutex<Span>);

impl CallSpan {
    /// Unset with traces off. Only a peer's call has one, so a stranger can cause no export.
    pub(super) fn begin(
        engine: &Engine,
        peer: &AuthenticatedPeer,
        options: &RequestOptions,
    ) -> Option<Box<Self>> {
        let (traces, caller) = (engine.ports.traces.as_ref()?, options.traceparent);
        // A sampler reads the id's low half, whose first bits are not random in `Random::bits`.
        let trace =
            caller.map_or_else(|| engine.random() ^ engine.random().rotate_left(32), |it| it.trace);
        let (span, is_sampled) = (engine.random() as u64 | 1, traces.samples(trace, caller));
        let owner = &peer.owner;
        Some(Box::new(Self(Mutex::new(Span {
            name: "call",
            kind: SpanKind::Server,
            context: SpanContext { trace, span, is_sampled },
            parent: caller.map(|it| it.span),
            start: options.arrived.min(engine.now()),
            end: engine.now(),
            attributes: vec![
                ("a2a.tenant", owner.tenant.to_string()),
                ("a2a.peer", owner.peer.to_string()),
            ],
            has_failed: false,
        }))))
    }
}

impl PeerRequest {
    fn with_span<T>(&self, change: impl FnOnce(&mut Span) -> T) -> Option<T> {
        let span = self.call_span.as_ref()?;
        Some(change(&mut span.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// What a task that it starts is a part of.
    pub(super) fn traceparent(&self) -> Option<String> {
        self.with_span(|span| span.context).or(self.options.traceparent).map(|it| it.to_string())
    }

    pub(super) fn name_span(&self, name: &'static str) {
        self.with_span(|span| span.name = name);
    }

    pub(super) fn trace_task(&self, task: TaskId) {
        self.with_span(|span| span.set("a2a.task.id", task));
    }

    /// A refusal is the caller's error, and only an outage is the gateway's.
    pub(super) fn trace_error(&self, error: &Error) {
        self.with_span(|span| {
            span.has_failed |= error.kind == ErrorKind::Unavailable;
            span.set("error.type", format_args!("{:?}", error.kind));
        });
    }
}

impl Drop for PeerRequest {
    fn drop(&mut self) {
        let ended = self.with_span(|span| Span { end: self.engine.now(), ..span.clone() });
        self.engine.record_spans(ended.filter(|it| it.context.is_sampled));
    }
}
