//! JSON logs and CloudWatch metrics, both as lines on standard output.
//!
//! Log ids, never a token or anything that a peer or an agent wrote.

use std::sync::OnceLock;

use serde_json::json;
use store::{Ambient, System};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::{self, MakeWriter};
use tracing_subscriber::prelude::*;

static STACK: OnceLock<String> = OnceLock::new();

pub(crate) fn start_for_lambda(stack: &str) {
    STACK.get_or_init(|| stack.to_owned());
    start_logs(std::io::stdout);
}

pub fn start_logs(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    // Libraries may log payloads at lower levels.
    let filter = Targets::new().with_default(Level::ERROR).with_target("a2a_gateway", Level::INFO);
    let json = fmt::layer().json().flatten_event(true).with_span_list(false).with_target(false);
    tracing_subscriber::registry().with(json.with_writer(writer)).with(filter).init();
}

/// Reports a value in CloudWatch's embedded metric format. Off Lambda it does nothing.
pub fn metric(name: &str, value: u64, unit: &str) {
    let Some(stack) = STACK.get() else { return };
    let metrics = json!([{
        "Namespace": "a2a-gateway", "Dimensions": [["Stack"]], "Metrics": [{ "Name": name, "Unit": unit }],
    }]);
    let header = json!({ "Timestamp": System.now().0, "CloudWatchMetrics": metrics });
    println!("{}", json!({ "_aws": header, "Stack": stack, name: value }));
}

pub fn count(name: &str) {
    metric(name, 1, "Count");
}
