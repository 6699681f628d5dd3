//! What Prometheus reads. No label comes from a request, so callers cannot add series.

use std::time::Duration;

use engine::ports::{Metric, Metrics};
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Call {
    endpoint: &'static str,
    status: u16,
}

pub(crate) struct HostMetrics {
    pub(crate) database_up: Gauge,
    pub(crate) notifications_up: Gauge,
    pub(super) connections: Gauge,
    pub(super) refused_connections: Counter,
    pub(super) jobs: Gauge,
    calls: Family<Call, Counter>,
    first_byte: Histogram,
    tasks_failed: Counter,
    tasks_finished: Counter,
    webhooks_given_up: Counter,
    overdue: Histogram,
    registry: Registry,
}

impl HostMetrics {
    pub(super) fn new() -> Self {
        fn add<M: prometheus_client::registry::Metric + Clone>(
            to: &mut Registry,
            name: &str,
            help: &str,
            metric: M,
        ) -> M {
            to.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("a2a_gateway");
        let to = &mut registry;
        Self {
            database_up: add(
                to,
                "database_up",
                "Whether the last heartbeat was stored",
                Gauge::default(),
            ),
            notifications_up: add(
                to,
                "notifications_up",
                "Whether notifications arrive",
                Gauge::default(),
            ),
            connections: add(to, "connections", "Open connections", Gauge::default()),
            refused_connections: add(
                to,
                "refused_connections",
                "Connections that found the server full",
                Counter::default(),
            ),
            jobs: add(to, "jobs", "Runs and webhook deliveries under way", Gauge::default()),
            calls: add(
                to,
                "calls",
                "Calls, by their HTTP status or its gRPC equal",
                Family::default(),
            ),
            first_byte: add(
                to,
                "first_byte_seconds",
                "From a request to its reply's headers",
                Histogram::new(exponential_buckets(0.001, 2.0, 13)),
            ),
            tasks_failed: add(to, "tasks_failed", "Tasks that ended as FAILED", Counter::default()),
            tasks_finished: add(
                to,
                "tasks_finished",
                "Tasks that ended in any other state",
                Counter::default(),
            ),
            webhooks_given_up: add(
                to,
                "webhooks_given_up",
                "Webhooks that are no longer called",
                Counter::default(),
            ),
            overdue: add(
                to,
                "overdue_seconds",
                "How late the oldest work was, in each sweep that found any",
                Histogram::new([10.0, 60.0, 300.0]),
            ),
            registry,
        }
    }

    pub(super) fn count_call(&self, endpoint: &'static str, status: u16, took: Duration) {
        self.calls.get_or_create(&Call { endpoint, status }).inc();
        self.first_byte.observe(took.as_secs_f64());
    }

    pub(super) fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes it all");
        text
    }
}

impl Metrics for HostMetrics {
    fn report(&self, metric: Metric) {
        match metric {
            Metric::TaskFailed => _ = self.tasks_failed.inc(),
            Metric::TaskFinished => _ = self.tasks_finished.inc(),
            Metric::WebhookGivenUp => _ = self.webhooks_given_up.inc(),
            Metric::Overdue { seconds } => self.overdue.observe(seconds as f64),
        }
    }
}
