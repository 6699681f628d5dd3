//! `a2a-gateway serve`: the [`Host`] on PostgreSQL. Any number of them share one database.

mod left_jobs;
mod servers;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use aws::SnsNotifier;
use domain::config::is_loopback;
use engine::ports::{Notifier, Unused};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

pub(crate) use self::left_jobs::ask;
pub(crate) use self::servers::{Server, own_url};
use crate::args::{Serve, TargetArgs, misuse};
use crate::host::{
    Certificate, DELETE_EXPIRED_EVERY, Host, HostOptions, PublicUrl, Service, StopSignals, bind,
};
use crate::target::{Database, standard_aws_settings};

/// For telling the database that this server has gone, which it would soon see for itself.
const FAREWELL: Duration = Duration::from_secs(2);

pub(crate) async fn run(args: &TargetArgs, options: Serve) -> Result<()> {
    let Some(url) = args.database() else {
        misuse(
            "`serve` needs --database URL, or A2A_GATEWAY_DATABASE; to try it without one, use `dev`",
        )
    };
    check_encryption(&options)?;
    runtime::start_logs(std::io::stderr);
    let certificate = options.tls_cert.clone().zip(options.tls_key.clone());
    let certificate = certificate.map(|(chain, key)| Certificate::open(chain, key)).transpose()?;
    let database = Database::open(&url).await?;
    database.ensure_tables()?;

    let signals = StopSignals::new()?;
    let http = bind("--listen", options.listen)?;
    let grpc = options.grpc.map(|address| bind("--grpc", address)).transpose()?;
    let admin = options.admin.map(|address| bind("--admin", address)).transpose()?;
    let url = public_url(&options, http.local_addr()?);
    let server = Server::starting(&database, &url.own);
    let host_options = HostOptions {
        url,
        certificate,
        max_connections: options.max_connections as usize,
        notifier: notifier().await,
        successor: Some(database.store.clone()),
    };
    let host = Host::new(database.ports(), host_options)?;
    server.register(&database).await?;

    let address = |listener: &TcpListener| listener.local_addr().ok().map(tracing::field::display);
    tracing::info!(
        url = server.url,
        listen = address(&http),
        grpc = grpc.as_ref().and_then(address),
        admin = admin.as_ref().and_then(address),
        database = database.store.name(),
        version = server.version,
        "serving"
    );
    for (listener, service) in
        [(Some(http), Service::Http), (grpc, Service::Grpc), (admin, Service::Admin)]
    {
        listener.into_iter().for_each(|listener| host.listen(listener, service));
    }
    let upkeep = async {
        tokio::join!(
            database.notices.listen(),
            left_jobs::take_until_stop(&database, &host),
            server.beat_forever(&database, &host),
            delete_expired_forever(&database, &host),
        )
    };
    tokio::select! {
        stopped = host.run(signals) => stopped?,
        _ = upkeep => {}
    }
    _ = timeout(FAREWELL, async {
        tokio::join!(database.notices.flush(), server.leave(&database))
    })
    .await;
    tracing::info!("stopped");
    Ok(())
}

/// Tokens must not cross a network in plain unless the operator says so.
fn check_encryption(options: &Serve) -> Result<()> {
    let plain = |address: Option<SocketAddr>| {
        address.filter(|it| !options.allow_http && !it.ip().to_canonical().is_loopback())
    };
    let for_peers = [("--listen", Some(options.listen)), ("--grpc", options.grpc)];
    for (option, address) in for_peers.into_iter().filter(|_| options.tls_cert.is_none()) {
        ensure!(
            plain(address).is_none(),
            "{option}: beyond loopback, plain HTTP shows tokens and messages to the network; give --tls-cert and --tls-key, or --allow-http behind a proxy that has TLS"
        );
    }
    ensure!(
        plain(options.admin).is_none(),
        "--admin: it is plain HTTP and asks for no token; use a loopback address, or add --allow-http"
    );
    ensure!(
        options
            .url
            .as_ref()
            .is_none_or(|url| options.allow_http || url.scheme() == "https" || is_loopback(url)),
        "--url: commands and peers would send tokens there over plain HTTP; use https, or add --allow-http"
    );
    Ok(())
}

fn public_url(options: &Serve, mut listening: SocketAddr) -> PublicUrl {
    if listening.ip().is_unspecified() {
        listening.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let own = match &options.url {
        Some(url) => url.as_str().trim_end_matches('/').to_owned(),
        None if options.tls_cert.is_some() => format!("https://{listening}"),
        None => format!("http://{listening}"),
    };
    PublicUrl { own, is_given: options.url.is_some(), allows_http: options.allow_http }
}

/// An approval is always logged. With a topic, it is announced as on Lambda too.
async fn notifier() -> Arc<dyn Notifier> {
    match std::env::var("A2A_GATEWAY_TOPIC_ARN").ok().filter(|arn| !arn.is_empty()) {
        Some(topic_arn) => {
            let (config, command) = (standard_aws_settings().await, "a2a-gateway".to_owned());
            Arc::new(SnsNotifier { config, topic_arn, command })
        }
        None => Arc::new(Unused),
    }
}

async fn delete_expired_forever(database: &Database, host: &Host) {
    loop {
        let has_more = database.store.delete_expired(host.engine.now()).await;
        if !has_more
            .inspect_err(|error| tracing::warn!(%error, "could not delete what has expired"))
            .unwrap_or(false)
        {
            sleep(DELETE_EXPIRED_EVERY).await;
        }
    }
}
