//! Accepts connections, and bounds how many there are and how long an idle or slow one stays.
//!
//! A connection is trusted once it has carried a peer's call. Any other is closed after seconds, and
//! is the first to go when the server is full.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use anyhow::Context;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutStream;
use tokio_util::sync::CancellationToken;

use super::{Host, admin, calls};

const HEADER_BYTES: usize = 32 * 1024;
/// A connection without a peer's call takes no new request after this, and is cut after as long again.
const STRANGER_STAYS: Duration = Duration::from_secs(10);
/// The same for a trusted one. It is longer than the usual proxies' 60 s, so that it is they who close.
const IDLE: Duration = Duration::from_secs(75);
/// How long a client may take none of its reply.
pub(super) const STALLED: Duration = Duration::from_secs(30);
const GRPC_CALLS_PER_CONNECTION: u32 = 1000;
const BACKLOG: u32 = 4096;

/// What a listener serves.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Service {
    /// The cards, JSON-RPC and HTTP+JSON.
    Http,
    Grpc,
    Admin,
}

pub(super) struct Connections {
    most: usize,
    free: Arc<Semaphore>,
    /// Oldest first. Some have since been closed or trusted.
    untrusted: Mutex<VecDeque<Weak<Connection>>>,
}

#[derive(Default)]
pub(super) struct Connection {
    is_trusted: AtomicBool,
    /// How many of its calls are peers'.
    peer_calls: watch::Sender<usize>,
    closed: CancellationToken,
}

/// Keeps its connection open.
pub(super) struct PeerCall(Arc<Connection>);

/// `option` is the one that chose the address.
pub(crate) fn bind(option: &str, address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // So that a restart finds its port free. On Windows it would let two servers share one.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen()
        .with_context(|| format!("cannot listen on {address}; choose another port with {option}"))
}

/// Raises the limit on open files, and returns how many of `wanted` connections fit in it. Each may
/// need another to its agent, and none may leave the database without one.
pub(super) fn within_open_files(wanted: usize) -> usize {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        const SPARE: u64 = 256;
        let (needed, limit) = (2 * wanted as u64 + SPARE, getrlimit(Resource::Nofile));
        let raised = limit.maximum.unwrap_or(needed).max(limit.current.unwrap_or(u64::MAX));
        _ = setrlimit(Resource::Nofile, Rlimit { current: Some(raised), ..limit });
        if let Some(files) = getrlimit(Resource::Nofile).current.filter(|files| *files < needed) {
            let connections = (files.saturating_sub(SPARE) / 2).max(16);
            tracing::info!(files, connections, "the limit on open files allows fewer connections");
            return wanted.min(connections as usize);
        }
    }
    wanted
}

impl Connection {
    pub(super) fn peer_call(self: &Arc<Self>) -> PeerCall {
        self.is_trusted.store(true, Relaxed);
        self.peer_calls.send_modify(|calls| *calls += 1);
        PeerCall(self.clone())
    }

    /// Returns when it has gone without a peer's call for as long as it may.
    async fn unused(&self) {
        let mut calls = self.peer_calls.subscribe();
        loop {
            drop(calls.wait_for(|calls| *calls == 0).await);
            let span = if self.is_trusted.load(Relaxed) { IDLE } else { STRANGER_STAYS };
            if timeout(span, calls.changed()).await.is_err() {
                return;
            }
        }
    }

    fn may_be_evicted(&self) -> bool {
        !(self.is_trusted.load(Relaxed) || self.closed.is_cancelled())
    }
}

impl Drop for PeerCall {
    fn drop(&mut self) {
        self.0.peer_calls.send_modify(|calls| *calls -= 1);
    }
}

impl Connections {
    pub(super) fn new(most: usize) -> Self {
        Self { most, free: Semaphore::new(most).into(), untrusted: Mutex::default() }
    }

    pub(super) fn count(&self) -> usize {
        self.most - self.free.available_permits()
    }

    /// The queue, with one that is still open and untrusted in front.
    fn untrusted(&self) -> MutexGuard<'_, VecDeque<Weak<Connection>>> {
        let mut queue = self.untrusted.lock().unwrap_or_else(PoisonError::into_inner);
        while queue.pop_front_if(|it| it.upgrade().is_none_or(|it| !it.may_be_evicted())).is_some()
        {
        }
        queue
    }

    /// Unset if all connections are trusted ones.
    async fn admit(&self) -> Option<(Arc<Connection>, OwnedSemaphorePermit)> {
        if self.free.available_permits() == 0 {
            self.untrusted().pop_front()?.upgrade()?.closed.cancel();
        }
        let place =
            timeout(Duration::from_secs(1), self.free.clone().acquire_owned()).await.ok()?.ok()?;
        let connection = Arc::<Connection>::default();
        self.untrusted().push_back(Arc::downgrade(&connection));
        Some((connection, place))
    }
}

/// The admin listener outlasts a stop, to say that the server is not ready.
pub(super) async fn accept(host: Arc<Host>, listener: TcpListener, service: Service) {
    let is_admin = service == Service::Admin;
    let connections = if is_admin { &host.admin_connections } else { &host.connections };
    loop {
        let accepted = tokio::select! {
            biased;
            accepted = listener.accept() => accepted,
            () = host.stopping.cancelled(), if !is_admin => return,
        };
        let Ok((stream, _)) =
            accepted.inspect_err(|error| tracing::warn!(%error, "could not accept a connection"))
        else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Some((connection, place)) = connections.admit().await else {
            host.metrics.refused_connections.inc();
            continue;
        };
        let (host, open) = (host.clone(), (!is_admin).then(|| host.open.token()));
        tokio::spawn(async move {
            let _held = (place, open);
            tokio::select! {
                () = secure(&host, stream, service, &connection) => {}
                () = connection.closed.cancelled() => {}
            }
            connection.closed.cancel();
        });
    }
}

async fn secure(
    host: &Arc<Host>,
    stream: TcpStream,
    service: Service,
    connection: &Arc<Connection>,
) {
    // Otherwise each small write of a stream waits 40 ms for an acknowledgement.
    _ = stream.set_nodelay(true);
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(STALLED));
    let stream = Box::pin(stream);
    // Boxed, so that a connection holds the memory of only the kind that it is.
    match host.certificate.as_ref().filter(|_| service != Service::Admin) {
        None => Box::pin(converse(host, stream, service, connection)).await,
        Some(certificate) => {
            let handshake = timeout(STRANGER_STAYS, certificate.acceptor(service).accept(stream));
            if let Ok(Ok(stream)) = Box::pin(handshake).await {
                Box::pin(converse(host, Box::new(stream), service, connection)).await
            }
        }
    }
}

async fn converse(
    host: &Arc<Host>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    service: Service,
    connection: &Arc<Connection>,
) {
    let handler = service_fn(|request| {
        let (host, connection) = (host.clone(), connection.clone());
        async move {
            Ok::<_, Infallible>(match service {
                Service::Admin => admin::answer(&host, &request).await,
                _ => calls::answer(host, connection, service, request).await,
            })
        }
    });
    if service == Service::Grpc {
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new())
            .max_header_list_size(HEADER_BYTES as u32)
            .max_concurrent_streams(GRPC_CALLS_PER_CONNECTION)
            .keep_alive_interval(STALLED)
            .keep_alive_timeout(STALLED);
        let served = Box::pin(http.serve_connection(TokioIo::new(stream), handler));
        drive(host, connection, served, http2::Connection::graceful_shutdown).await
    } else {
        let mut http = http1::Builder::new();
        http.max_header_size(HEADER_BYTES).max_buf_size(2 * HEADER_BYTES).header_read_timeout(None);
        let served = Box::pin(http.serve_connection(TokioIo::new(stream), handler));
        drive(host, connection, served, http1::Connection::graceful_shutdown).await
    }
}

/// Once it is unused or the server stops, the connection finishes its requests and takes no more.
async fn drive<C: Future>(
    host: &Host,
    connection: &Connection,
    mut served: Pin<Box<C>>,
    close: fn(Pin<&mut C>),
) {
    let stopping = async {
        // A connection that was only just accepted gets time for its first request.
        sleep(Duration::from_secs(1)).await;
        host.stopping.cancelled().await
    };
    tokio::select! {
        biased;
        _ = served.as_mut() => return,
        () = connection.unused() => {}
        () = stopping => {}
    }
    close(served.as_mut());
    tokio::select! { _ = served => {}, () = connection.unused() => {} }
}
