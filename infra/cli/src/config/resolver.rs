//! The checks that a file's settings, agents and peers share.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use domain::config::{address, is_loopback};
use domain::token::Token;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use url::Url;

use crate::target::Deployment;

/// What agents and peers are checked against, and the secrets that they turn out to need.
pub(super) struct Resolver<'a> {
    pub(super) deployment: &'a Deployment,
    /// The config file's, which other files are relative to.
    pub(super) folder: &'a Path,
    pub(super) keys: BTreeMap<String, Token>,
}

impl Resolver<'_> {
    pub(super) fn check_url(&self, url: &Url, allow_http: bool) -> Result<()> {
        check_plain_url(url)?;
        let is_local = is_loopback(url);
        ensure!(
            !(is_local && self.deployment.on_aws),
            "on AWS this is the Lambda function itself; use an address that the worker can reach"
        );
        ensure!(
            url.scheme() == "https" || is_local || allow_http,
            "plain HTTP would show keys and messages to the network; use https, or set allowHttp: true"
        );
        Ok(())
    }

    /// The certificates of a `caFile` and nothing else of it, since it may hold a private key too.
    pub(super) fn certificates(&self, file: Option<&str>) -> Result<Option<String>> {
        let read = |path: &Path| {
            let bytes =
                std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            let text = encoding_rs::UTF_8.decode(&bytes).0;
            let all =
                CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
            let all = all.ok().filter(|all| !all.is_empty());
            let mut pem = String::new();
            for certificate in all.with_context(|| {
                format!(
                    "{} has none; `openssl x509 -inform der` converts a binary one",
                    path.display()
                )
            })? {
                let encoded = STANDARD.encode(&certificate);
                pem +=
                    &format!("-----BEGIN CERTIFICATE-----\n{encoded}\n-----END CERTIFICATE-----\n");
                RootCertStore::empty()
                    .add(certificate)
                    .context("a certificate in it is damaged")?;
            }
            anyhow::Ok(pem)
        };
        let pem = file.map(|file| read(&self.folder.join(file))).transpose();
        pem.context("caFile: expected certificates in PEM form")
    }

    /// Files a secret under a name that includes its address. A worker with an older config then
    /// cannot send a new key to the old address.
    pub(super) fn keep(&mut self, label: String, url: &Url, secret: &Token) -> Result<String> {
        let secret = Token::new(secret.reveal());
        let fits_a_header =
            |text: &str| !text.is_empty() && reqwest::header::HeaderValue::from_str(text).is_ok();
        ensure!(fits_a_header(secret.reveal()), "it is empty or has a line break");
        let name = format!("{label}.{}", &domain::digest(address(url))[..8]);
        self.keys.insert(name.clone(), secret);
        Ok(name)
    }
}

/// For the gateway's own URL.
pub(crate) fn check_base_url(url: &Url) -> Result<()> {
    check_plain_url(url)?;
    ensure!(url.query().is_none() && url.fragment().is_none(), "a base URL has no ? or #");
    ensure!(
        !url.path().trim_end_matches('/').ends_with("/a2a/v1"),
        "leave out /a2a/v1, which is added"
    );
    Ok(())
}

pub(super) fn check_plain_url(url: &Url) -> Result<()> {
    ensure!(matches!(url.scheme(), "http" | "https"), "expected a URL that starts with https://");
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        "a URL is not kept secret; put credentials in their own setting"
    );
    Ok(())
}

pub(super) fn within(
    key: &str,
    value: Option<u64>,
    range: RangeInclusive<u64>,
) -> Result<Option<u64>> {
    ensure!(
        value.is_none_or(|value| range.contains(&value)),
        "{key}: use {} to {}",
        range.start(),
        range.end()
    );
    Ok(value)
}
