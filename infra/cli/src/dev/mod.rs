//! `a2a-gateway dev`: the [`Host`] on an embedded DynamoDB.

mod services;

use std::fs::{DirBuilder, File};
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use aws::Dynamo;
use engine::ports::table::FORMAT;
use engine::ports::{Random, System, Unused};
use local_dynamo::Database;
use runtime::SecretsFile;
use tokio::net::TcpListener;

use self::services::{Functions, Services};
use crate::args::{DATABASE_VARIABLE, Dev, TargetArgs};
use crate::commands::apply;
use crate::config;
use crate::host::{self, Host, HostOptions, MAX_CONNECTIONS, PublicUrl, Service, StopSignals};
use crate::target::{self, DEV_STACK, Deployment, DevAccess, Target};
use crate::terminal;

pub(crate) async fn run(args: &TargetArgs, options: &Dev) -> Result<()> {
    ensure!(args.stack.is_none(), "`dev` runs locally; leave out --stack");
    ensure!(args.database.is_none(), "`dev` has a store of its own; for --database, use `serve`");
    let folder = args.data_dir();
    let _lock = lock_folder(&folder)?;
    runtime::start_logs(std::io::stderr);

    let private = listen("--port", 0)?;
    let access = DevAccess {
        endpoint: format!("http://{}", private.local_addr()?),
        key: format!("{:032X}", System.bits()),
    };
    let mut listeners = Vec::new();
    let (functions, deployment) = match &options.functions_at {
        Some(url) => {
            (Functions::Watched(url.clone()), Deployment::local().at(url.to_string(), FORMAT))
        }
        None => {
            listeners.push((listen("--port", options.port)?, Service::Http));
            if let Some(port) = options.grpc_port {
                let grpc = listen("--grpc-port", port)?;
                terminal::note(format!("gRPC is at {}.", grpc.local_addr()?));
                listeners.push((grpc, Service::Grpc));
            }
            let own = format!("http://{}", listeners[0].0.local_addr()?);
            let deployment = Deployment::self_hosted().at(format!("{own}/"), FORMAT);
            (Functions::Here(local_host(own, &access, &folder)?), deployment)
        }
    };
    let database = open_database(&folder.join("tasks.db"))?;
    let services = Services {
        database: database.clone(),
        key: access.key.clone(),
        functions: functions.clone(),
        deployment,
    };
    tokio::spawn(serve(private, services.router()));
    Dynamo::new(&access.aws(), DEV_STACK).create_table().await?;
    SecretsFile::write_private(&DevAccess::file(&folder), &serde_json::to_vec(&access)?)?;

    let mut target =
        Target::open(&TargetArgs { data_dir: Some(folder.clone()), ..args.clone() }).await?;
    configure(&mut target, options.config.as_deref()).await?;
    let mut signals = StopSignals::new()?;
    match &functions {
        Functions::Here(host) => {
            listeners.into_iter().for_each(|(it, service)| host.listen(it, service))
        }
        Functions::Watched(url) => write_functions_env(&folder, &access, url)?,
    }
    if args.database().is_some() {
        terminal::note(format!(
            "{DATABASE_VARIABLE} is set, so other commands come here only with --data-dir {}.",
            folder.display()
        ));
    }
    warn_of_moved_cards(&target).await?;
    greet(&target).await?;

    let delete_expired = async {
        loop {
            tokio::time::sleep(host::DELETE_EXPIRED_EVERY).await;
            tokio::task::block_in_place(|| database.sweep_ttl())?;
        }
    };
    let until_stopped = async {
        match &functions {
            Functions::Here(host) => return host.run(signals).await,
            Functions::Watched(_) => tokio::select! {
                () = host::sweep_forever(&target.operator.engine) => {}
                () = signals.next() => {}
            },
        }
        Ok(())
    };
    tokio::select! {
        stopped = until_stopped => stopped,
        failed = delete_expired => failed,
    }
}

fn local_host(own: String, access: &DevAccess, folder: &Path) -> Result<Arc<Host>> {
    let options = HostOptions {
        url: PublicUrl { own, is_given: false, allows_http: false },
        certificate: None,
        max_connections: MAX_CONNECTIONS,
        notifier: Arc::new(Unused),
        successor: None,
    };
    Host::new(
        target::ports(&access.aws(), DEV_STACK, Arc::new(DevAccess::secrets(folder))),
        options,
    )
}

pub(crate) fn listen(option: &str, port: u16) -> Result<TcpListener> {
    host::bind(option, (Ipv4Addr::LOCALHOST, port).into())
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
        Some(file) => target.load_config(file).await?,
        None if target.choose_existing_tenant().await? => return Ok(()),
        None => config::parse(config::STARTER, Path::new("."), &target.deployment)?,
    };
    let operator = &target.operator;
    operator.apply(&operator.plan(desired).await?).await?;
    Ok(())
}

fn write_functions_env(folder: &Path, access: &DevAccess, url: &url::Url) -> Result<()> {
    let secrets = std::path::absolute(DevAccess::secrets(folder).0)?;
    let DevAccess { endpoint, key } = access;
    let variables = format!(
        "A2A_GATEWAY_STACK={DEV_STACK}\nA2A_GATEWAY_URL={url}\nA2A_GATEWAY_SECRETS_FILE={}\n\
         AWS_ENDPOINT_URL={endpoint}\nAWS_REGION=us-east-1\n\
         AWS_ACCESS_KEY_ID={key}\nAWS_SECRET_ACCESS_KEY=unused\nAWS_EC2_METADATA_DISABLED=true\n",
        secrets.display()
    );
    Ok(SecretsFile::write_private(&folder.join("functions.env"), variables.as_bytes())?)
}

/// A signed card keeps the URL of the start at which it was applied.
async fn warn_of_moved_cards(target: &Target) -> Result<()> {
    let (operator, config) = (&target.operator, target.operator.config().await?);
    let scope = domain::Scope { tenant: operator.tenant.clone(), agent: None };
    if config.sign_cards
        && let Some(card) = operator.engine.public_card(&scope, "").await?
        && !card.contains(&format!("\"{}a2a/v1\"", target.base_url(&config)))
    {
        terminal::note("warning: the signed cards name another address; apply the config again.");
    }
    Ok(())
}

async fn greet(target: &Target) -> Result<()> {
    let url = target.own_url();
    let mut lines = vec![format!("a2a-gateway is serving at {url}")];
    let tenant = &target.operator.tenant;
    lines.extend(
        (*tenant != Default::default()).then(|| format!("Give other commands --tenant {tenant}.")),
    );
    if let Ok(peer) = target.operator.peer_with_token(None).await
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
