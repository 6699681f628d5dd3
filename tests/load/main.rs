//! The parts of the benchmark of `serve` that must be faster than it: the callers and the agent.
//!
//! Each command prints lines of JSON.

mod agent;
mod calls;
mod seed;
mod streams;

use std::time::Duration;

use clap::Parser;
use serde_json::{Value, json};

#[derive(Parser)]
enum Command {
    /// Serve a model and an A2A agent that answer at once
    Agent,
    /// Make one call after another on each connection
    Calls(calls::Options),
    /// Hold many streams open, and time the first token of others meanwhile
    Streams(streams::Options),
    /// Store copies of a finished task
    Seed(seed::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: files.maximum, ..files };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised)?;
    match Command::parse() {
        Command::Agent => agent::serve().await,
        Command::Calls(options) => calls::run(options).await,
        Command::Streams(options) => streams::run(options).await,
        Command::Seed(options) => seed::run(options).await,
    }
}

fn client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(600)).build()
}

/// In milliseconds, by nearest rank.
fn percentiles(mut times: Vec<Duration>) -> Value {
    times.sort();
    let at = |share: usize| {
        times
            .get((times.len() * share).div_ceil(100).max(1) - 1)
            .map(|it| it.as_secs_f64() * 1000.0)
    };
    json!({ "count": times.len(), "p50": at(50), "p99": at(99) })
}
