//! All that the worker reaches over the network besides AWS: one module per agent framework, each
//! of which translates its API into a stream of [`RunEvent`]s, and the clients for webhooks,
//! approvers and issuers.

mod a2a;
mod approvers;
mod cause;
mod crewai;
mod echo;
mod event;
mod hermes;
mod http;
mod issuers;
mod lambda;
mod langgraph;
mod openai;
mod openclaw;
mod reasoning;
mod silent;
mod tokens;
mod webhooks;

use std::sync::Arc;

use aws_types::SdkConfig;
use domain::config::BackendConfig;
use domain::run::{PauseRequest, PauseRequestKind, RunEvent};
use engine::ports::{Backend, Backends, Caller, Credentials, Decided, Resumption, RunEvents, Turn};
use futures_util::FutureExt;

pub use crate::a2a::task_id as a2a_task_id;
use crate::event::{events, just, reason, started, then};
pub use crate::http::UNTRUSTED_CERTIFICATE;
use crate::http::{Clients, Http};
pub use crate::webhooks::HttpWebhookClient;

/// Where an agent finds who is calling. Only the gateway writes it.
const CALLER_KEY: &str = "a2a_caller";
/// Where an agent finds what the peer wrote as metadata.
const METADATA_KEY: &str = "a2a_metadata";

/// Every backend, with the clients that they share.
pub struct AllBackends {
    clients: Clients,
    lambda: Arc<lambda::LazyClient>,
}

impl AllBackends {
    /// `aws` is awaited only when an agent first needs AWS.
    pub fn new(aws: impl Future<Output = SdkConfig> + Send + 'static) -> reqwest::Result<Self> {
        let aws = aws.boxed().shared();
        Ok(Self {
            clients: Clients::new(aws.clone())?,
            lambda: lambda::LazyClient::new(aws).into(),
        })
    }

    /// For a host that may have a proxy, which cannot reach this machine's servers.
    pub fn with_direct_loopback(mut self) -> reqwest::Result<Self> {
        self.clients.loopback = http::client().no_proxy().build()?;
        Ok(self)
    }
}

impl Backends for AllBackends {
    fn open(
        &self,
        config: &BackendConfig,
        credentials: &Credentials,
        caller: Caller,
    ) -> Arc<dyn Backend> {
        let http = |url| Http::new(&self.clients, url, credentials, &caller);
        match config.clone() {
            BackendConfig::Echo => Arc::new(echo::Echo),
            BackendConfig::Silent => Arc::new(silent::Silent),
            BackendConfig::OpenAi { url, model, instructions, body, forward, .. } => {
                let http =
                    http(url).without_endpoint("/chat/completions").forwarding(forward, &caller);
                Arc::new(openai::OpenAi { http, model, instructions, body, forward, caller })
            }
            BackendConfig::Hermes { url, model, instructions } => {
                let http = http(url).without_endpoint("/v1/runs").under_v1();
                Arc::new(hermes::Hermes::new(http, model, instructions, caller))
            }
            BackendConfig::OpenClaw { url, agent, instructions } => {
                let http = http(url).without_endpoint("/v1/responses").under_v1();
                Arc::new(openclaw::OpenClaw { http, agent, instructions, caller })
            }
            BackendConfig::LangGraph { url, assistant, output_key, .. } => {
                let http = http(url).with_api_key_header();
                Arc::new(langgraph::LangGraph::new(http, assistant, output_key, caller))
            }
            BackendConfig::CrewAi { url, input, inputs } => {
                let http = http(url).without_endpoint("/kickoff");
                Arc::new(crewai::CrewAi { http, input, fixed: inputs })
            }
            BackendConfig::Lambda { function } => {
                Arc::new(lambda::Lambda { client: self.lambda.clone(), function, caller })
            }
            BackendConfig::A2a { url, tenant, forward } => {
                let http = http(url).forwarding(forward, &caller);
                Arc::new(a2a::Downstream::new(http, tenant, forward, caller))
            }
        }
    }
}
