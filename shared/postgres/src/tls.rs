//! TLS to the database, with the checks that each `sslmode` means.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use engine::ServiceError;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use tokio_postgres_rustls::MakeRustlsConnect;
use x509_cert::der::{Decode, Encode};

use crate::settings::{CertificateCheck, TlsSettings};

type AnyError = Box<dyn Error + Send + Sync>;

pub(crate) fn connector(settings: &TlsSettings) -> Result<MakeRustlsConnect, ServiceError> {
    let provider = crypto::aws_lc_rs::default_provider();
    let algorithms = provider.signature_verification_algorithms;
    let trusted = match (&settings.roots, settings.check) {
        (_, CertificateCheck::None) => Vec::new(),
        (Some(file), _) => read("sslrootcert", file, certificates)?,
        (None, _) => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let verifier = Verifier { check: settings.check, trusted, roots, algorithms };

    let failed = |error| ServiceError::permanent("TLS cannot be set up", error);
    let builder = ClientConfig::builder_with_provider(provider.into());
    let builder = builder.with_safe_default_protocol_versions().map_err(failed)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match &settings.client_certificate {
        None => builder.with_no_client_auth(),
        Some(file) => {
            let key = settings.client_key.as_ref().unwrap_or(file);
            let key = read("sslkey", key, |key| Ok(PrivateKeyDer::from_pem_file(key)?))?;
            builder
                .with_client_auth_cert(read("sslcert", file, certificates)?, key)
                .map_err(failed)?
        }
    };
    // `sslnegotiation=direct` needs it.
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(MakeRustlsConnect::new(config))
}

fn read<T>(
    option: &str,
    file: &Path,
    parse: fn(&Path) -> Result<T, AnyError>,
) -> Result<T, ServiceError> {
    parse(file)
        .map_err(|error| ServiceError::permanent(format!("{option}={}", file.display()), error))
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, AnyError> {
    let all: Vec<_> = CertificateDer::pem_file_iter(file)?.collect::<Result<_, _>>()?;
    if all.is_empty() { Err("it holds no certificate in PEM form".into()) } else { Ok(all) }
}

#[derive(Debug)]
struct Verifier {
    check: CertificateCheck,
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        // A self-signed server is trusted by its very certificate, which is more than a name says.
        if self.check != CertificateCheck::None && !self.trusted.contains(own) {
            let own = ParsedCertificate::try_from(own)?;
            verify_server_cert_signed_by_trust_anchor(
                &own,
                &self.roots,
                chain,
                now,
                self.algorithms.all,
            )?;
            if self.check == CertificateCheck::IssuerAndName {
                verify_server_name(&own, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, own, signature, &self.algorithms)
    }

    /// By the bare key, since rustls reads no X.509 version 1, which PostgreSQL's manual makes.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = x509_cert::Certificate::from_der(own)
            .and_then(|it| it.tbs_certificate().subject_public_key_info().to_der())
            .map_err(|_| CertificateError::BadEncoding)?;
        crypto::verify_tls13_signature_with_raw_key(
            message,
            &key.into(),
            signature,
            &self.algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
