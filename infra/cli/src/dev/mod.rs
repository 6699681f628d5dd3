//! `a2a-gateway dev`: every function's code in one process, on an embedded DynamoDB.

mod functions;
mod local_worker;
mod services;

use std::fs::{DirBuilder, File};
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aws::Dynamo;
use backends::HttpWebhookClient;
use engine::Engine;
use engine::ports::table::FORMAT;
use engine::ports::{Random, System, Unused, WorkerPorts};
use engine::worker::Worker;
use local_dynamo::Database;
use runtime::SecretsFile;
use tokio::net::TcpListener;

use self::local_worker::LocalWorker;
use self::services::{Services, Workers};
use crate::args::{Dev, TargetArgs};
use crate::commands::apply;
use crate::config;
use crate::target::{self, DEV_STACK, Deployment, DevAccess, Target};
use crate::terminal;

/// Locally a sweep is free, and a restart should pick its tasks up soon.
const SWEEP_EVERY: Duration = Duration::from_secs(10);

pub(crate) async fn run(args: &TargetArgs, options: &Dev) -> Result<()> {
    ensure!(args.stack.is_none(), "`dev` runs locally; leave out --stack");
    let folder = args.data_dir();
    let _lock = lock_folder(&folder)?;
    runtime::start_logs(std::io::stderr);

    let public = match options.functions_at {
        Some(_) => None,
        None => Some(listen(options.port).await?),
    };
    let url = match &public {
        Some(listener) => format!("http://{}/", listener.local_addr()?),
        None => options.functions_at.iter().map(ToString::to_string).collect(),
    };
    let private = listen(0).await?;
    let access = DevAccess {
        endpoint: format!("http://{}", private.local_addr()?),
        key: format!("{:032X}", System.bits()),
    };
    let mut ports = target::ports(&access.aws(), DEV_STACK, Arc::new(DevAccess::secrets(&folder)));

    let database = open_database(&folder.join("tasks.db"))?;
    let workers = match &options.functions_at {
        Some(url) => Workers::Watched(url.clone()),
        None => {
            let worker_ports = WorkerPorts {
                backends: Arc::new(target::local_backends()?),
                webhooks: Arc::new(HttpWebhookClient::default()),
                notifier: Arc::new(Unused),
            };
            let worker = LocalWorker(Worker::new(ports.clone(), worker_ports).into());
            ports.invoker = Arc::new(worker.clone());
            Workers::Here(worker)
        }
    };
    let mut deployment = Deployment::local();
    deployment.environment.insert("A2A_GATEWAY_URL".to_owned(), url);
    deployment.environment.insert("A2A_GATEWAY_FORMAT".to_owned(), FORMAT.to_string());
    let services =
        Services { database: database.clone(), key: access.key.clone(), workers, deployment };
    tokio::spawn(serve(private, services.router()));
    Dynamo::new(&access.aws(), DEV_STACK).create_table().await?;
    SecretsFile::write_private(&DevAccess::file(&folder), &serde_json::to_vec(&access)?)?;

    let mut target = Target::open(args).await?;
    configure(&mut target, options.config.as_deref()).await?;
    match public {
        Some(listener) => {
            drop(tokio::spawn(serve(listener, functions::router(Engine::new(ports).into()))))
        }
        None => write_functions_env(&folder, &access)?,
    }
    greet(&target).await?;

    let housekeeping = async {
        loop {
            if let Err(error) = target.operator.engine.sweep().await {
                tracing::error!(%error, "the sweep failed");
            }
            tokio::time::sleep(SWEEP_EVERY).await;
            tokio::task::block_in_place(|| database.sweep_ttl())?;
        }
    };
    tokio::select! {
        stopped = tokio::signal::ctrl_c() => Ok(stopped?),
        failed = housekeeping => failed,
    }
}

pub(crate) async fn listen(port: u16) -> Result<TcpListener> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    listener.with_context(|| format!("cannot listen on port {port}; choose another with --port"))
}

pub(crate) async fn serve(listener: TcpListener, router: axum::Router) -> std::io::Result<()> {
    use axum::serve::ListenerExt;
    // Otherwise each small write of a stream waits 40 ms for an acknowledgement.
    axum::serve(listener.tap_io(|connection| _ = connection.set_nodelay(true)), router).await
}

/// Makes the folder, private to its owner, and keeps a second `dev` out of it.
fn lock_folder(folder: &Path) -> Result<File> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
        .recursive(true)
        .create(folder)
        .with_context(|| format!("cannot create {}", folder.display()))?;
    let lock = File::create(folder.join("dev.lock"))?;
    ensure!(
        lock.try_lock().is_ok(),
        "another `dev` is running in {}; choose another with --data-dir",
        folder.display()
    );
    Ok(lock)
}

/// The folder may be one that others can read. SQLite gives its journals the file's own mode.
fn open_database(file: &Path) -> Result<Database> {
    if !file.exists() {
        SecretsFile::write_private(file, &[])?;
    }
    Ok(Database::new(file.to_str().context("the folder's name is not UTF-8")?)?)
}

async fn configure(target: &mut Target, file: Option<&Path>) -> Result<()> {
    let desired = match file {
        Some(file) => target.load_config(file)?,
        None if target.choose_existing_tenant().await? => return Ok(()),
        None => config::parse(config::STARTER, &target.deployment)?,
    };
    let operator = &target.operator;
    operator.apply(&operator.plan(desired).await?).await?;
    Ok(())
}

fn write_functions_env(folder: &Path, access: &DevAccess) -> Result<()> {
    let secrets = std::path::absolute(DevAccess::secrets(folder).0)?;
    let DevAccess { endpoint, key } = access;
    let variables = format!(
        "A2A_GATEWAY_STACK={DEV_STACK}\nA2A_GATEWAY_SECRETS_FILE={}\nAWS_ENDPOINT_URL={endpoint}\nAWS_REGION=us-east-1\n\
         AWS_ACCESS_KEY_ID={key}\nAWS_SECRET_ACCESS_KEY=unused\nAWS_EC2_METADATA_DISABLED=true\n",
        secrets.display()
    );
    Ok(SecretsFile::write_private(&folder.join("functions.env"), variables.as_bytes())?)
}

async fn greet(target: &Target) -> Result<()> {
    let url = target.own_url();
    let mut lines = vec![format!("a2a-gateway is serving at {url}")];
    let tenant = &target.operator.tenant;
    lines.extend(
        (*tenant != Default::default()).then(|| format!("Give other commands --tenant {tenant}.")),
    );
    if let Ok(peer) = target.operator.inbound_peer(None).await
        && let Some(token) = target.operator.secret(&peer.name).await?.token
    {
        lines.push(format!(
            "Token of {}: {}\n\n{}\n",
            peer.name,
            token.reveal(),
            apply::curl_line(&url, Some(&token))
        ));
    }
    terminal::line(lines.join("\n"));
    Ok(())
}
