//! What all requests share: HTTP clients, and the tokens and AWS credentials that they have obtained.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use aws_types::SdkConfig;
use domain::config::is_loopback;
use domain::limits::CONNECT_TIMEOUT;
use futures_util::future::{BoxFuture, Shared};
use lru::LruCache;
use reqwest::{Client, ClientBuilder};
use url::Url;

use super::oauth::{ClientKey, SharedToken};
use super::private_ca;
use super::sigv4::Role;

const KEPT: NonZeroUsize = NonZeroUsize::new(1000).unwrap();

/// Loaded only when an agent needs AWS.
pub(crate) type LazyAws = Shared<BoxFuture<'static, SdkConfig>>;

/// Its connections have TCP keep-alive, so that a NAT does not drop a long, silent call.
pub(crate) fn client() -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("a2a-gateway/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .tcp_keepalive(Duration::from_secs(15))
        // A connection that died while Lambda was frozen fails in a way that does not prove that
        // the run never began. A new one that fails does.
        .pool_max_idle_per_host(0)
}

pub(crate) struct Clients {
    usual: Client,
    /// For servers on this machine.
    pub(crate) loopback: Client,
    /// By the certificates that each trusts beside the usual ones, and whether it is for loopback.
    with_ca: Mutex<LruCache<(String, bool), Client>>,
    tokens: Mutex<LruCache<ClientKey, SharedToken>>,
    pub(super) role: Arc<Role>,
}

fn kept<K: Hash + Eq, V: Clone>(
    cache: &Mutex<LruCache<K, V>>,
    key: K,
    new: impl FnOnce() -> V,
) -> V {
    cache.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(key, new).clone()
}

impl Clients {
    pub(crate) fn new(aws: LazyAws) -> reqwest::Result<Self> {
        let usual = client().build()?;
        Ok(Self {
            loopback: usual.clone(),
            usual,
            with_ca: LruCache::sparse(KEPT).into(),
            tokens: LruCache::sparse(KEPT).into(),
            role: Role::new(aws).into(),
        })
    }

    /// The client for `url`, which also trusts `ca`.
    pub(crate) fn get(&self, url: &Url, ca: Option<&str>) -> Client {
        let is_local = is_loopback(url);
        let usual = if is_local { &self.loopback } else { &self.usual };
        let Some(ca) = ca else { return usual.clone() };
        kept(&self.with_ca, (ca.to_owned(), is_local), || {
            let builder = if is_local { client().no_proxy() } else { client() };
            let trusting =
                private_ca::trusting(ca).map(|tls| builder.tls_backend_preconfigured(tls));
            // `apply` has read the certificates. Without them, the handshake fails and says why.
            trusting.and_then(|it| it.build().ok()).unwrap_or_else(|| usual.clone())
        })
    }

    pub(super) fn token_of(&self, client: ClientKey) -> SharedToken {
        kept(&self.tokens, client, SharedToken::default)
    }
}
