//! Runs the shipped binaries as API Gateway and Lambda do, with the AWS services that they call.
//!
//! It prints one line of JSON with its addresses, and then the functions' logs.

mod api_gateway;
mod aws;
mod control;
mod function;
mod instance;
mod lambda;
mod partitions;
mod secrets;
mod tls;
mod units;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use axum::Router;
use axum::serve::ListenerExt;
use clap::Parser;
use serde_json::json;
// Only the tests use it. As a dev-dependency, its features would have the AWS SDK built twice.
use tempfile as _;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

use crate::function::Function;

const STACK: &str = "test";
const STAGE: &str = "v1";

#[derive(Parser)]
struct Options {
    /// Where the functions' binaries are [default: beside this one]
    #[arg(long)]
    bin_dir: Option<PathBuf>,
    /// In seconds
    #[arg(long, default_value_t = 900)]
    worker_timeout: u64,
    /// In seconds
    #[arg(long, default_value_t = 900)]
    ingress_timeout: u64,
    /// Seconds between invocations of the sweeper
    #[arg(long, default_value_t = 60)]
    sweep_every: u64,
    /// Added to each of the functions' AWS calls
    #[arg(long, default_value_t = 0)]
    aws_delay_ms: u64,
    /// Throttle the functions past DynamoDB's limit for one partition key
    #[arg(long)]
    partition_limit: bool,
    /// Hold back a streamed response until its end, as a route that does not stream would
    #[arg(long)]
    buffer_streams: bool,
    /// How many invocations the account runs at once
    #[arg(long, default_value_t = 1000)]
    concurrency: usize,
    /// A certificate for `localhost`, with which the functions reach AWS over TLS
    #[arg(long, requires_all = ["tls_key", "tls_ca"])]
    tls_cert: Option<PathBuf>,
    #[arg(long)]
    tls_key: Option<PathBuf>,
    #[arg(long)]
    tls_ca: Option<PathBuf>,
    /// The template's `CaBundle`
    #[arg(long, conflicts_with = "tls_ca")]
    ca_bundle: Option<String>,
    /// The template's `OtlpEndpoint`
    #[arg(long)]
    otlp_endpoint: Option<String>,
    /// Another Secrets Manager, in place of the built-in one
    #[arg(long)]
    secrets_endpoint: Option<String>,
    /// Adds or replaces a function
    #[arg(long, value_name = "NAME=COMMAND")]
    function: Vec<String>,
}

struct Host {
    options: Options,
    functions: BTreeMap<String, Arc<Function>>,
    aws: aws::Services,
}

impl Host {
    fn function(&self, role: &str) -> &Arc<Function> {
        &self.functions[&format!("{STACK}-{role}")]
    }
}

fn micros() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

async fn listen() -> Result<(TcpListener, u16)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

fn serve(listener: TcpListener, router: Router) -> tokio::task::JoinHandle<std::io::Result<()>> {
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    tokio::spawn(
        axum::serve(listener, router.layer(axum::extract::DefaultBodyLimit::disable()))
            .into_future(),
    )
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let ((public, public_port), (plain, plain_port), (secure, secure_port)) =
        tokio::try_join!(listen(), listen(), listen())?;
    let (url, aws_url) = (
        format!("http://127.0.0.1:{public_port}/{STAGE}/"),
        format!("http://127.0.0.1:{plain_port}"),
    );
    let mut environment = vec![
        ("A2A_GATEWAY_STACK", STACK.to_owned()),
        ("A2A_GATEWAY_URL", url.clone()),
        ("A2A_GATEWAY_TOPIC_ARN", format!("arn:aws:sns:us-east-1:000000000000:{STACK}")),
    ];
    match &options.tls_ca {
        Some(ca) => environment.extend([
            ("AWS_ENDPOINT_URL", format!("https://localhost:{secure_port}")),
            ("AWS_CA_BUNDLE", ca.display().to_string()),
        ]),
        None => environment.push(("AWS_ENDPOINT_URL", aws_url.clone())),
    }
    if let Some(path) = &options.ca_bundle {
        environment.extend([("AWS_CA_BUNDLE", path.clone()), ("SSL_CERT_FILE", path.clone())]);
    }
    environment.extend(options.otlp_endpoint.clone().map(|it| ("OTEL_EXPORTER_OTLP_ENDPOINT", it)));
    let host = Arc::new(Host {
        functions: functions(&options, &environment)?,
        aws: aws::Services::new()?,
        options,
    });

    let services =
        aws::router().merge(lambda::router()).merge(control::router()).with_state(host.clone());
    if let (Some(certificate), Some(key)) = (&host.options.tls_cert, &host.options.tls_key) {
        tls::serve(secure, certificate, key, services.clone())?;
    }
    serve(plain, services);
    serve(public, api_gateway::router().with_state(host.clone()));
    create_table(&aws_url).await?;
    println!("{}", json!({ "url": url, "aws": aws_url, "stack": STACK }));

    let schedule = async {
        loop {
            tokio::time::sleep(Duration::from_secs(host.options.sweep_every)).await;
            host.function("sweeper").invoke_async("{}".into());
        }
    };
    let mut terminated = signal(SignalKind::terminate())?;
    tokio::select! {
        () = schedule => {}
        _ = terminated.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    // A frozen process would outlive the host.
    host.functions.values().for_each(|function| function.recycle());
    Ok(())
}

fn functions(
    options: &Options,
    environment: &[(&'static str, String)],
) -> Result<BTreeMap<String, Arc<Function>>> {
    let folder = options.bin_dir.clone().unwrap_or(std::env::current_exe()?.with_file_name(""));
    let mut commands = BTreeMap::new();
    for binary in ["agent-card", "ingress", "worker", "sweeper", "rotate-token"] {
        commands
            .insert(format!("{STACK}-{binary}"), vec![folder.join(binary).display().to_string()]);
    }
    for function in &options.function {
        let (name, command) = function.split_once('=').context("--function takes NAME=COMMAND")?;
        commands.insert(name.to_owned(), command.split_whitespace().map(str::to_owned).collect());
    }
    let slots = Arc::new(Semaphore::new(options.concurrency));
    let build = |(name, command): (String, Vec<String>)| {
        let seconds = match name.strip_prefix(STACK) {
            Some("-worker") => options.worker_timeout,
            Some("-ingress") => options.ingress_timeout,
            _ => 60,
        };
        (
            name.clone(),
            Arc::new(Function::new(
                name,
                command,
                environment.to_vec(),
                Duration::from_secs(seconds),
                slots.clone(),
            )),
        )
    };
    Ok(commands.into_iter().map(build).collect())
}

async fn create_table(endpoint: &str) -> Result<()> {
    Ok(::aws::Dynamo::new(&::aws::emulator_config(endpoint, "host"), STACK).create_table().await?)
}
