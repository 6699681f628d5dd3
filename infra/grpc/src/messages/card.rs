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
    #[prost(string, tag = "5")]
    pub(crate) version: String,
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
    #[prost(string, repeated, tag = "6")]
    pub(crate) input_modes: Vec<String>,
    #[prost(string, repeated, tag = "7")]
    pub(crate) output_modes: Vec<String>,
}

#[derive(Clone, PartialEq, prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SecurityScheme {
    #[prost(message, optional, tag = "2")]
    pub(crate) http_auth_security_scheme: Option<HttpAuth>,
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
