//! The shipped binaries under the test host. Run `cargo build --workspace` first, as `make test` does.
//!
//! With `TEST_POSTGRES` set, as by `make test-postgres`, the same tests run on `serve`. Those that
//! are about Lambda itself are listed in `lambda-only.txt`.

mod agents;
mod approvals;
mod approvers;
mod audit;
mod cards;
mod changes;
mod cli;
mod config;
mod conformance;
mod content;
#[path = "../database.rs"]
mod database;
mod delivery;
mod dialects;
mod doctor;
mod downstream;
mod format;
mod hermes;
mod hostile;
mod identity;
mod limits;
mod load;
mod metrics;
mod openai;
mod operating;
mod outbound;
mod push;
mod reads;
mod reports;
mod routing;
mod serve;
mod streams;
mod support;
mod tasks;
mod tokens;
mod traces;
mod upgrade;
mod usage;
mod wire;
