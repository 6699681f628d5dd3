//! The shipped binaries under the test host. Run `cargo build --workspace` first, as `make test` does.

mod approvals;
mod cli;
mod config;
mod conformance;
mod content;
mod dialects;
mod format;
mod hostile;
mod limits;
mod push;
mod replies;
mod routing;
mod streams;
mod support;
mod tasks;
mod tokens;
