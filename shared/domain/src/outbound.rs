//! How the gateway proves itself to an agent that takes no fixed key.

use serde::{Deserialize, Serialize};
use url::Url;

/// The reason for a call that failed at the token endpoint, and not at the agent.
pub const NO_TOKEN: &str = "The agent's token endpoint gave no token.";

/// An agent's `auth`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OutboundAuth {
    /// SigV4, with the worker's role. Without a region, the worker's own is meant.
    Aws { service: String, region: Option<String> },
    /// Client credentials. The agent's key is the client's secret.
    OAuth(Box<OAuthClient>),
}

impl OutboundAuth {
    pub fn client_id(&self) -> Option<&str> {
        match self {
            Self::OAuth(client) => Some(&client.client_id),
            Self::Aws { .. } => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OAuthClient {
    pub token_url: Url,
    pub client_id: String,
    /// `scope`, `audience` and `resource`, where they are set.
    pub parameters: Vec<(String, String)>,
}

/// The runtime that an AgentCore URL invokes, as its path spells it.
pub fn agentcore_runtime(url: &Url) -> Option<&str> {
    url.path()
        .trim_end_matches('/')
        .strip_suffix("/invocations")?
        .split_once("/runtimes/")
        .map(|it| it.1)
}

/// Whether a URL's query parameter is known to be no key.
pub fn is_public_parameter(name: &str) -> bool {
    matches!(name, "api-version" | "qualifier")
}
