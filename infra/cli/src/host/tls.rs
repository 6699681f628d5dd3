//! The server's certificate, which follows its files as they are renewed.

use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use super::Service;

const READ_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct Certificate {
    /// The chain's and the key's.
    files: [PathBuf; 2],
    loaded: RwLock<Loaded>,
}

struct Loaded {
    contents: [Vec<u8>; 2],
    http: TlsAcceptor,
    grpc: TlsAcceptor,
}

fn read([chain, key]: &[PathBuf; 2]) -> Result<[Vec<u8>; 2]> {
    let read = |option, file: &PathBuf| {
        std::fs::read(file).with_context(|| format!("{option} {}", file.display()))
    };
    Ok([read("--tls-cert", chain)?, read("--tls-key", key)?])
}

fn load(contents: [Vec<u8>; 2]) -> Result<Loaded> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&contents[0])
        .collect::<Result<_, _>>()
        .context("--tls-cert")?;
    ensure!(!chain.is_empty(), "--tls-cert: it holds no certificate in PEM form");
    let key = PrivateKeyDer::from_pem_slice(&contents[1])
        .ok()
        .context("--tls-key: it holds no unencrypted private key in PEM form")?;
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .context("--tls-key is not the key of the first certificate in --tls-cert")?;
    let [http, grpc] = ["http/1.1", "h2"].map(|protocol| {
        let mut config = config.clone();
        config.alpn_protocols = vec![protocol.into()];
        Arc::new(config).into()
    });
    Ok(Loaded { contents, http, grpc })
}

impl Certificate {
    pub(crate) fn open(chain: PathBuf, key: PathBuf) -> Result<Arc<Self>> {
        let files = [chain, key];
        let certificate = Arc::new(Self { loaded: load(read(&files)?)?.into(), files });
        let followed = certificate.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(READ_EVERY).await;
                if let Err(error) = followed.renew() {
                    tracing::warn!(
                        error = format!("{error:#}"),
                        "the old certificate stays in use"
                    );
                }
            }
        });
        Ok(certificate)
    }

    fn renew(&self) -> Result<()> {
        let contents = read(&self.files)?;
        let mut loaded = self.loaded.write().unwrap_or_else(PoisonError::into_inner);
        if contents != loaded.contents {
            *loaded = load(contents)?;
            tracing::info!("a new certificate is in use");
        }
        Ok(())
    }

    pub(super) fn acceptor(&self, service: Service) -> TlsAcceptor {
        let loaded = self.loaded.read().unwrap_or_else(PoisonError::into_inner);
        if service == Service::Grpc { &loaded.grpc } else { &loaded.http }.clone()
    }
}
