//! [`Traces`] over OTLP/HTTP, set up by OpenTelemetry's standard environment variables.
//!
//! The SDK exports in batches on a thread of its own, so recording a span never waits.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;
use domain::Time;
use domain::trace::{Span, SpanContext, SpanKind};
use engine::ports::Traces;
use opentelemetry::trace::{self as otel, Status, TraceContextExt, TraceFlags};
use opentelemetry::{Context, InstrumentationScope, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    BatchSpanProcessor, Config, SamplingDecision, ShouldSample, SpanData, SpanExporter,
    SpanProcessor,
};

const NAME: &str = "a2a-gateway";
const ENDPOINTS: [&str; 2] = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"];
/// Lambda bills the wait for a flush.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// After a flush that was late, the next do not wait for this long.
const NO_WAIT_FOR: Duration = Duration::from_secs(30);

struct Otlp {
    processor: Arc<BatchSpanProcessor>,
    sampler: Box<dyn ShouldSample>,
    late_at: Mutex<Option<Instant>>,
}

/// Unset without an endpoint. Settings that cannot work are logged, and stop nothing but traces.
pub fn from_environment() -> Option<Arc<dyn Traces>> {
    if !ENDPOINTS.into_iter().any(is_set) {
        return None;
    }
    if std::env::var("OTEL_EXPORTER_OTLP_PROTOCOL").is_ok_and(|it| it != "http/protobuf") {
        tracing::warn!("OTEL_EXPORTER_OTLP_PROTOCOL is ignored; traces go out as http/protobuf");
    }
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build();
    let exporter = exporter.inspect_err(|error| tracing::error!(%error, "traces are off")).ok()?;
    let mut resource = Resource::builder();
    if !is_set("OTEL_SERVICE_NAME") {
        resource = resource.with_service_name(NAME);
    }
    let mut processor = BatchSpanProcessor::builder(Logged(exporter)).build();
    processor.set_resource(&resource.build());
    let sampler = Config::default().sampler;
    Some(Arc::new(Otlp { processor: processor.into(), sampler, late_at: Mutex::default() }))
}

fn is_set(name: &str) -> bool {
    std::env::var(name).is_ok_and(|value| !value.trim().is_empty())
}

fn otel_context(context: SpanContext, is_remote: bool) -> otel::SpanContext {
    let flags = TraceFlags::default().with_sampled(context.is_sampled);
    let (trace, span) = (context.trace.into(), context.span.into());
    otel::SpanContext::new(trace, span, flags, is_remote, Default::default())
}

fn system_time(time: Time) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(time.0)
}

#[async_trait]
impl Traces for Otlp {
    fn samples(&self, trace: u128, caller: Option<SpanContext>) -> bool {
        let caller =
            caller.map(|it| Context::new().with_remote_span_context(otel_context(it, true)));
        let kind = otel::SpanKind::Server;
        let result = self.sampler.should_sample(caller.as_ref(), trace.into(), "", &kind, &[], &[]);
        result.decision == SamplingDecision::RecordAndSample
    }

    fn record(&self, span: Span) {
        self.processor.on_end(SpanData {
            span_context: otel_context(span.context, false),
            parent_span_id: span.parent.unwrap_or(0).into(),
            parent_span_is_remote: span.kind == SpanKind::Server && span.parent.is_some(),
            span_kind: match span.kind {
                SpanKind::Server => otel::SpanKind::Server,
                SpanKind::Internal => otel::SpanKind::Internal,
                SpanKind::Client => otel::SpanKind::Client,
            },
            name: span.name.into(),
            start_time: system_time(span.start),
            // Two machines' clocks may have given its ends.
            end_time: system_time(span.end.max(span.start)),
            attributes: span
                .attributes
                .into_iter()
                .map(|(key, it)| KeyValue::new(key, it))
                .collect(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: if span.has_failed { Status::error("") } else { Status::Unset },
            instrumentation_scope: InstrumentationScope::builder(NAME)
                .with_version(env!("CARGO_PKG_VERSION"))
                .build(),
        });
    }

    async fn flush(&self) {
        let late_at = || self.late_at.lock().unwrap_or_else(PoisonError::into_inner);
        if late_at().is_some_and(|at| at.elapsed() < NO_WAIT_FOR) {
            return;
        }
        let processor = self.processor.clone();
        let flush = tokio::task::spawn_blocking(move || processor.force_flush());
        if !matches!(tokio::time::timeout(FLUSH_TIMEOUT, flush).await, Ok(Ok(Ok(())))) {
            *late_at() = Some(Instant::now());
        }
    }
}

/// Says when spans are lost. The SDK's own logs are off, since they would quote a receiver's reply.
#[derive(Debug)]
struct Logged(opentelemetry_otlp::SpanExporter);

impl SpanExporter for Logged {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let spans = batch.len();
        let outcome = self.0.export(batch).await;
        outcome.inspect_err(|error| tracing::warn!(spans, %error, "could not export traces"))
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}
