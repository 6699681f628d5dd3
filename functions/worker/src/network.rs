//! The real [`Outside`]: backends, webhooks and the operator's SNS topic.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;
use backends::{Backend, Caller, Connector, Credentials};
use domain::Task;
use domain::config::Agent;
use domain::webhook::{Reach, is_public};
use protocol::{Dialect, Json, PushConfig};
use reqwest::Client;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE};

use crate::Outside;

pub struct Network {
    connector: Connector,
    resolver: Arc<dyn Resolve>,
    /// One for each [`Reach`], built when first needed.
    webhook_clients: [OnceLock<Result<Client, String>>; 2],
    aws: Option<SdkConfig>,
    topic: Option<Topic>,
}

struct Topic {
    arn: String,
    stack: String,
}

impl Network {
    pub fn new(aws: Option<SdkConfig>) -> reqwest::Result<Self> {
        let (connector, resolver) = (Connector::new(aws.clone())?, Arc::new(SystemResolver));
        Ok(Self { connector, resolver, webhook_clients: Default::default(), aws, topic: None })
    }

    pub fn announcing_to(self, topic_arn: Option<String>, stack: &str) -> Self {
        Self { topic: topic_arn.map(|arn| Topic { arn, stack: stack.to_owned() }), ..self }
    }

    /// Resolves the names of webhooks with `resolver`.
    pub fn resolving_with(self, resolver: Arc<dyn Resolve>) -> Self {
        Self { resolver, ..self }
    }

    fn webhook_client(&self, reach: Reach) -> Result<&Client, String> {
        let build = || {
            // A proxy would resolve the name itself, past the guard.
            let client = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
            let guard = Guard { resolver: self.resolver.clone(), reach };
            client
                .timeout(Duration::from_secs(10))
                .dns_resolver(guard)
                .build()
                .map_err(|error| error.to_string())
        };
        self.webhook_clients[reach as usize].get_or_init(build).as_ref().map_err(String::clone)
    }
}

#[async_trait]
impl Outside for Network {
    fn backend(
        &self,
        agent: &Agent,
        credentials: &Credentials,
        caller: Caller,
    ) -> Arc<dyn Backend> {
        self.connector.connect(&agent.backend, credentials, caller)
    }

    async fn post(
        &self,
        to: &PushConfig,
        dialect: Dialect,
        reach: Reach,
        body: Json,
    ) -> Result<(), String> {
        let media_type =
            if dialect == Dialect::V1 { "application/a2a+json" } else { "application/json" };
        let mut request =
            self.webhook_client(reach)?.post(&to.url).header(CONTENT_TYPE, media_type);
        if let Some(token) = &to.token {
            request = request.header("x-a2a-notification-token", token);
        }
        if let Some(authentication) = &to.authentication
            && let Some(credentials) = &authentication.credentials
        {
            request =
                request.header(AUTHORIZATION, format!("{} {credentials}", authentication.scheme));
        }
        match request.body(body.as_str().to_owned()).send().await {
            Ok(response) if response.status().is_success() => Ok(()),
            Ok(response) => Err(format!("HTTP {}", response.status().as_u16())),
            // A webhook's URL may itself be a credential.
            Err(error) if error.is_connect() => {
                Err("no connection, or not an allowed address".to_owned())
            }
            Err(_) => Err("no answer".to_owned()),
        }
    }

    async fn announce(&self, task: &Task, approval: &str) {
        let (Some(aws), Some(Topic { arn, stack })) = (&self.aws, &self.topic) else { return };
        // The request itself stays out of mailboxes.
        let message = format!(
            "Agent {} waits for approval {approval} on a task of peer {}.\n\n\
             a2a-gateway --stack {stack} --tenant {} approvals list",
            task.agent, task.owner.peer, task.owner.tenant,
        );
        let publish = aws_sdk_sns::Client::new(aws).publish().topic_arn(arn).message(message);
        if let Err(error) = publish.subject("a2a-gateway: an approval waits").send().await {
            tracing::error!(error = %store::Error::of_call("Publish", &error), "could not announce an approval");
        }
    }
}

/// Checks the very addresses that are then dialled, so a name cannot change in between.
struct Guard {
    resolver: Arc<dyn Resolve>,
    reach: Reach,
}

impl Resolve for Guard {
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
