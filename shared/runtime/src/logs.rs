//! Logs, as lines of JSON. Log ids, never a token or anything that a peer or an agent wrote.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::{self, MakeWriter};
use tracing_subscriber::prelude::*;

/// Logs the gateway's own events from INFO up, and its libraries' errors.
pub fn start_logs(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    // Libraries may log payloads at lower levels.
    let filter = Targets::new().with_default(Level::ERROR).with_target("a2a_gateway", Level::INFO);
    let json = fmt::layer().json().flatten_event(true).with_span_list(false).with_target(false);
    tracing_subscriber::registry().with(json.with_writer(writer)).with(filter).init();
}
