//! [`Metrics`] as log lines in CloudWatch's embedded metric format.

use engine::ports::{Clock, Metric, Metrics, System};
use serde_json::json;

/// Prints each metric, under the name of this stack.
pub struct EmbeddedMetrics {
    pub stack: String,
}

impl Metrics for EmbeddedMetrics {
    fn report(&self, metric: Metric) {
        let (name, value, unit) = match metric {
            Metric::TaskFailed => ("TasksFailed", 1, "Count"),
            Metric::TaskFinished => ("TasksFinished", 1, "Count"),
            Metric::WebhookGivenUp => ("WebhooksGivenUp", 1, "Count"),
            Metric::Overdue { seconds } => ("OverdueSeconds", seconds, "Seconds"),
        };
        let metrics = json!([{
            "Namespace": "a2a-gateway", "Dimensions": [["Stack"]], "Metrics": [{ "Name": name, "Unit": unit }],
        }]);
        let header = json!({ "Timestamp": System.now().0, "CloudWatchMetrics": metrics });
        println!("{}", json!({ "_aws": header, "Stack": self.stack, name: value }));
    }
}
