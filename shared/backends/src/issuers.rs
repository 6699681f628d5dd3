//! Reads an issuer's OIDC discovery and its keys. Only the configured URL leads here, never a token.

use async_trait::async_trait;
use domain::Failure;
use domain::identity::Issuer;
use domain::issuer_keys::{PublicKey, Published};
use domain::text::cut;
use engine::ports::IssuerClient;
use protocol::Json;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use crate::{AllBackends, http};

/// Together they fit in one stored item. An RSA key of 8,192 bits takes 1,400 bytes.
const MOST_KEYS: usize = 100;
const KEY_BYTES: usize = 2000;

#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    jwks_uri: Url,
    token_endpoint: Option<Value>,
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

impl AllBackends {
    async fn document<T: DeserializeOwned>(&self, issuer: &Issuer, url: Url) -> Result<T, String> {
        let request = self.clients.get(&url, issuer.ca.as_deref()).get(url.clone());
        let problem = |failure: Failure| {
            let Failure { reason, cause } = failure.redacted(&[]);
            let reason = match reason.as_str() {
                http::UNTRUSTED_CERTIFICATE => "its certificate is not accepted; see `caFile`",
                other => &other.replace("The agent's", "its"),
            };
            let cause = cause.map(|cause| format!(" ({})", cut(&cause.to_string(), 200)));
            format!("{}: {reason}{}", cut(url.as_str(), 300), cause.unwrap_or_default())
        };
        let json = http::probe(request.into()).await.map_err(problem)?;
        serde_json::from_slice(&json).map_err(|error| {
            problem(format!("not what OIDC asks for: {}", cut(&error.to_string(), 200)).into())
        })
    }

    async fn discover(&self, issuer: &Issuer) -> Result<Discovery, String> {
        let url = issuer.discovery_url().parse::<Url>().map_err(|error| error.to_string())?;
        let discovery: Discovery = self.document(issuer, url).await?;
        if !issuer.is_named_by(&discovery.issuer) {
            let named = cut(&discovery.issuer, 300);
            return Err(format!("it calls itself {named}; `url` must be the `iss` of its tokens"));
        }
        Ok(discovery)
    }
}

/// Only an issuer that is itself on plain HTTP may point there.
fn is_safe(url: &Url, issuer: &Issuer) -> bool {
    url.scheme() == "https" || url.scheme() == issuer.url.scheme()
}

#[async_trait]
impl IssuerClient for AllBackends {
    async fn keys(&self, issuer: &Issuer) -> Result<Published, String> {
        let Discovery { issuer: name, jwks_uri, .. } = self.discover(issuer).await?;
        if !is_safe(&jwks_uri, issuer) {
            return Err("its jwks_uri is not HTTPS".to_owned());
        }
        let KeySet { keys } = self.document(issuer, jwks_uri).await?;
        // One key of another kind or use must not hide the rest.
        let for_signatures =
            keys.into_iter().filter(|key| key["use"].is_null() || key["use"] == "sig");
        let keys = for_signatures.filter_map(|key| serde_json::from_value::<PublicKey>(key).ok());
        let keys = keys.filter(|key| Json::of(key).as_str().len() <= KEY_BYTES);
        Ok(Published { issuer: name, keys: keys.take(MOST_KEYS).collect() })
    }

    async fn token_url(&self, issuer: &Issuer) -> Result<Option<Url>, String> {
        let endpoint = self.discover(issuer).await?.token_endpoint;
        Ok(endpoint.and_then(|it| it.as_str()?.parse().ok()).filter(|url| is_safe(url, issuer)))
    }
}
