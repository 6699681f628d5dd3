//! TLS in front of the AWS endpoint, since plain HTTP would hide the largest cost of a cold start.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;

/// Connections whose handshake is done, so that a slow one holds up no other.
struct Secured(mpsc::UnboundedReceiver<TlsStream<TcpStream>>, SocketAddr);

impl axum::serve::Listener for Secured {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        (self.0.recv().await.expect("the acceptor never ends"), self.1)
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        Ok(self.1)
    }
}

pub(crate) fn serve(
    listener: TcpListener,
    certificate: &Path,
    key: &Path,
    router: Router,
) -> Result<()> {
    let chain = CertificateDer::pem_file_iter(certificate)?.collect::<Result<_, _>>()?;
    let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let (sender, receiver) = mpsc::unbounded_channel();
    let secured = Secured(receiver, listener.local_addr()?);
    tokio::spawn(axum::serve(secured, router.layer(DefaultBodyLimit::disable())).into_future());
    tokio::spawn(async move {
        loop {
            let Ok((connection, _)) = listener.accept().await else { continue };
            _ = connection.set_nodelay(true);
            let (handshake, sender) = (acceptor.accept(connection), sender.clone());
            tokio::spawn(async move { handshake.await.map(|stream| _ = sender.send(stream)) });
        }
    });
    Ok(())
}
