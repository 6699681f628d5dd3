//! The Agent Card, which is read from the JSON that the other bindings send.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AgentCard {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) description: String,
    #[prost(message, repeated, tag = "3")]
    pub(crate) supported_interfaces: Vec<Interface>,
    #[prost(message, optional, tag = "4")]
    pub(crate) provider: Option<Provider>,
    #[prost(string, tag = "5")]
    pub(crate) version: String,
    #[prost(string, optional, tag = "6")]
    pub(crate) documentation_url: Option<String>,
    #[prost(message, optional, tag = "7")]
    pub(crate) capabilities: Option<Capabilities>,
    #[prost(btree_map = "string, message", tag = "8")]
    pub(crate) security_schemes: BTreeMap<String, SecurityScheme>,
    #[prost(message, repeated, tag = "9")]
    pub(crate) security_requirements: Vec<SecurityRequirement>,
    #[prost(string, repeated, tag = "10")]
    pub(crate) default_input_modes: Vec<String>,
    #[prost(string, repeated, tag = "11")]
    pub(crate) default_output_modes: Vec<String>,
    #[prost(message, repeated, tag = "12")]
    pub(crate) skills: Vec<Skill>,
    #[prost(string, optional, tag = "14")]
    pub(crate) icon_url: Option<String>,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Provider {
    #[prost(string, tag = "1")]
    pub(crate) url: String,
    #[prost(string, tag = "2")]
    pub(crate) organization: String,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Interface {
    #[prost(string, tag = "1")]
    pub(crate) url: String,
    #[prost(string, tag = "2")]
    pub(crate) protocol_binding: String,
    #[prost(string, tag = "3")]
    pub(crate) tenant: String,
    #[prost(string, tag = "4")]
    pub(crate) protocol_version: String,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Capabilities {
    #[prost(bool, optional, tag = "1")]
    pub(crate) streaming: Option<bool>,
    #[prost(bool, optional, tag = "2")]
    pub(crate) push_notifications: Option<bool>,
    #[prost(message, repeated, tag = "3")]
    pub(crate) extensions: Vec<Extension>,
    #[prost(bool, optional, tag = "4")]
    pub(crate) extended_agent_card: Option<bool>,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Extension {
    #[prost(string, tag = "1")]
    pub(crate) uri: String,
    #[prost(string, tag = "2")]
    pub(crate) description: String,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Skill {
    #[prost(string, tag = "1")]
    pub(crate) id: String,
    #[prost(string, tag = "2")]
    pub(crate) name: String,
    #[prost(string, tag = "3")]
    pub(crate) description: String,
    #[prost(string, repeated, tag = "4")]
    pub(crate) tags: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub(crate) examples: Vec<String>,
    #[prost(string, repeated, tag = "6")]
    pub(crate) input_modes: Vec<String>,
    #[prost(string, repeated, tag = "7")]
    pub(crate) output_modes: Vec<String>,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SecurityScheme {
    #[prost(message, optional, tag = "1")]
    pub(crate) api_key_security_scheme: Option<ApiKey>,
    #[prost(message, optional, tag = "2")]
    pub(crate) http_auth_security_scheme: Option<HttpAuth>,
    #[prost(message, optional, tag = "3")]
    pub(crate) oauth2_security_scheme: Option<OAuth>,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ApiKey {
    #[prost(string, tag = "2")]
    pub(crate) location: String,
    #[prost(string, tag = "3")]
    pub(crate) name: String,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct OAuth {
    #[prost(message, optional, tag = "2")]
    pub(crate) flows: Option<OAuthFlows>,
    #[prost(string, tag = "3")]
    pub(crate) oauth2_metadata_url: String,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct OAuthFlows {
    #[prost(message, optional, tag = "2")]
    pub(crate) client_credentials: Option<ClientCredentials>,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClientCredentials {
    #[prost(string, tag = "1")]
    pub(crate) token_url: String,
    #[prost(btree_map = "string, string", tag = "3")]
    pub(crate) scopes: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct HttpAuth {
    #[prost(string, tag = "2")]
    pub(crate) scheme: String,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SecurityRequirement {
    #[prost(btree_map = "string, message", tag = "1")]
    pub(crate) schemes: BTreeMap<String, Scopes>,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Scopes {
    #[prost(string, repeated, tag = "1")]
    pub(crate) list: Vec<String>,
}
