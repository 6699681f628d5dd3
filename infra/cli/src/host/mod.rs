//! The whole gateway in one long-running process. `serve` and `dev` give it a store.
//!
//! It stands in for Lambda with [`workers`], and for API Gateway with [`connections`], [`calls`]
//! and [`callers`].

mod admin;
mod callers;
mod calls;
mod connections;
mod metrics;
mod tls;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use engine::ports::{Invoker, Notifier, Ports};
use engine::{Engine, SweepLimits};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::callers::Callers;
pub(crate) use self::calls::PublicUrl;
use self::connections::Connections;
pub(crate) use self::connections::{Service, bind};
use self::metrics::HostMetrics;
pub(crate) use self::tls::Certificate;
pub(crate) use self::workers::Workers;

pub(crate) const DELETE_EXPIRED_EVERY: Duration = Duration::from_secs(10);
const SWEEP_EVERY: Duration = Duration::from_secs(5);
const SWEEP_LIMITS: SweepLimits = SweepLimits { wakes_per_second: 200, runs: 5000 };
/// After the last run, for the replies that are still on their way.
const LAST_REPLIES: Duration = Duration::from_secs(15);
const ADMIN_CONNECTIONS: usize = 100;
pub(crate) const MAX_CONNECTIONS: usize = 10_000;

pub(crate) struct HostOptions {
    pub(crate) url: PublicUrl,
    pub(crate) certificate: Option<Arc<Certificate>>,
    pub(crate) max_connections: usize,
    pub(crate) notifier: Arc<dyn Notifier>,
    /// Takes the jobs that come up while this process is stopping. Without it, a sweep finds them.
    pub(crate) successor: Option<Arc<dyn Invoker>>,
}

pub(crate) struct Host {
    pub(crate) engine: Arc<Engine>,
    pub(crate) workers: Arc<Workers>,
    pub(crate) metrics: Arc<HostMetrics>,
    url: PublicUrl,
    certificate: Option<Arc<Certificate>>,
    callers: Callers,
    connections: Connections,
    /// Apart, so that a full server can still be asked how it is.
    admin_connections: Connections,
    /// Peers' connections and calls.
    open: TaskTracker,
    stopping: CancellationToken,
}

impl Host {
    /// It supplies the invoker and the metrics of `ports` itself.
    pub(crate) fn new(ports: Ports, options: HostOptions) -> Result<Arc<Self>> {
        let HostOptions { url, certificate, max_connections, notifier, successor } = options;
        let metrics = Arc::new(HostMetrics::new());
        let ports = Ports {
            metrics: metrics.clone(),
            traces: otlp::from_environment(),
            ..crate::target::with_signatures(ports)
        };
        let workers = Workers::new(ports, notifier, url.own.clone(), successor)?;
        Ok(Arc::new(Self {
            engine: Engine::new(workers.ports()).into(),
            workers,
            metrics,
            url,
            certificate,
            callers: Callers::default(),
            connections: Connections::new(connections::within_open_files(max_connections)),
            admin_connections: Connections::new(ADMIN_CONNECTIONS),
            open: TaskTracker::new(),
            stopping: CancellationToken::new(),
        }))
    }

    pub(crate) fn listen(self: &Arc<Self>, listener: TcpListener, service: Service) {
        tokio::spawn(connections::accept(self.clone(), listener, service));
    }

    /// Sweeps until `signals` says to stop, and then stops. A second signal cuts that short.
    pub(crate) async fn run(&self, mut signals: StopSignals) -> Result<()> {
        tokio::select! {
            () = sweep_forever(&self.engine) => {}
            () = signals.next() => {}
        }
        tokio::select! {
            () = self.stop() => Ok(()),
            () = signals.next() => anyhow::bail!("stopped before all runs had ended"),
        }
    }

    async fn stop(&self) {
        self.engine.stop();
        self.stopping.cancel();
        self.workers.stop().await;
        self.open.close();
        _ = tokio::time::timeout(LAST_REPLIES, self.open.wait()).await;
        self.engine.flush_traces().await;
    }
}

/// Every process sweeps. Two that wake the same task race for its lease, and one leaves.
pub(crate) async fn sweep_forever(engine: &Engine) {
    loop {
        if let Err(error) = engine.sweep(SWEEP_LIMITS).await {
            tracing::error!(%error, "the sweep failed");
        }
        tokio::time::sleep(SWEEP_EVERY).await;
    }
}

/// SIGTERM and Ctrl-C, which no longer end the process once this is made.
pub(crate) struct StopSignals {
    #[cfg(unix)]
    signals: [tokio::signal::unix::Signal; 2],
}

impl StopSignals {
    #[cfg(unix)]
    pub(crate) fn new() -> Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { signals: [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?] })
    }

    #[cfg(not(unix))]
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {})
    }

    pub(crate) async fn next(&mut self) {
        #[cfg(unix)]
        futures_util::future::select_all(self.signals.iter_mut().map(|it| Box::pin(it.recv())))
            .await;
        #[cfg(not(unix))]
        let _ = tokio::signal::ctrl_c().await;
    }
}
