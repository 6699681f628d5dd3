//! The shipped binaries under the test host. Run `cargo build --workspace` first, as `make test` does.

mod agents;
mod approvals;
mod cli;
mod config;
mod conformance;
mod content;
mod delivery;
mod dialects;
mod downstream;
mod format;
mod hermes;
mod hostile;
mod limits;
mod metrics;
mod openai;
mod push;
mod routing;
mod streams;
mod support;
mod tasks;
mod tokens;
mod wire;
