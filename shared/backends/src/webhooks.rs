//! Calls webhooks over HTTP, and only at addresses that the peer may use.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use domain::webhook::{Reach, is_public};
use engine::ports::WebhookClient;
use protocol::{Dialect, Json, PushConfig};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE};
use reqwest::{Client, RequestBuilder};

/// The real [`WebhookClient`].
pub struct HttpWebhookClient {
    resolver: Arc<dyn Resolve>,
    /// One for each [`Reach`], built when first needed.
    clients: [OnceLock<Result<Client, String>>; 2],
}

impl Default for HttpWebhookClient {
    fn default() -> Self {
        Self::with_resolver(Arc::new(SystemResolver))
    }
}

impl HttpWebhookClient {
    pub fn with_resolver(resolver: Arc<dyn Resolve>) -> Self {
        Self { resolver, clients: Default::default() }
    }

    fn client(&self, reach: Reach) -> Result<&Client, String> {
        let build = || {
            // A proxy would resolve the name itself, past the guard.
            let client = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
            let resolver = CheckedResolver { resolver: self.resolver.clone(), reach };
            client
                .timeout(Duration::from_secs(10))
                .dns_resolver(resolver)
                .build()
                .map_err(|error| error.to_string())
        };
        self.clients[reach as usize].get_or_init(build).as_ref().map_err(String::clone)
    }
}

#[async_trait]
impl WebhookClient for HttpWebhookClient {
    async fn post(
        &self,
        to: &PushConfig,
        dialect: Dialect,
        reach: Reach,
        body: Json,
    ) -> Result<(), String> {
        let media_type =
            if dialect == Dialect::V1 { "application/a2a+json" } else { "application/json" };
        let mut request = self.client(reach)?.post(&to.url).header(CONTENT_TYPE, media_type);
        if let Some(token) = &to.token {
            request = request.header("x-a2a-notification-token", token);
        }
        if let Some(authentication) = &to.authentication
            && let Some(credentials) = &authentication.credentials
        {
            request =
                request.header(AUTHORIZATION, format!("{} {credentials}", authentication.scheme));
        }
        delivered(request.body(String::from(body))).await
    }
}

/// Sends a request whose reply says only whether it arrived. Its URL may itself be a credential, so
/// the error does not have that.
pub(crate) async fn delivered(request: RequestBuilder) -> Result<(), String> {
    match request.send().await {
        Ok(response) if response.status().is_success() => Ok(()),
        Ok(response) => Err(format!("HTTP {}", response.status().as_u16())),
        Err(error) if error.is_connect() => {
            Err("no connection, or not an allowed address".to_owned())
        }
        Err(_) => Err("no answer".to_owned()),
    }
}

/// Checks the very addresses that are then dialled, so a name cannot change in between.
struct CheckedResolver {
    resolver: Arc<dyn Resolve>,
    reach: Reach,
}

impl Resolve for CheckedResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let (resolving, reach) = (self.resolver.resolve(name), self.reach);
        Box::pin(async move {
            let addresses: Vec<SocketAddr> = resolving.await?.collect();
            if reach == Reach::PublicOnly
                && !addresses.iter().all(|address| is_public(address.ip()))
            {
                return Err("the name has an address that is not public".into());
            }
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

struct SystemResolver;

impl Resolve for SystemResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            Ok(Box::new(tokio::net::lookup_host((name.as_str().to_owned(), 0)).await?) as Addrs)
        })
    }
}
