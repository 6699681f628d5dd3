//! Webhooks, which A2A calls push notification configs.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::lenient;

/// A webhook. Its `Debug` shows neither URL nor credentials.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a push notification config object")]
pub struct PushConfig {
    #[serde(deserialize_with = "lenient::or_default")]
    pub id: String,
    #[serde(alias = "task_id", deserialize_with = "lenient::or_default")]
    pub task_id: String,
    pub url: String,
    #[serde(deserialize_with = "lenient::non_empty", skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authentication: Option<Authentication>,
}

impl fmt::Debug for PushConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PushConfig").field("id", &self.id).finish_non_exhaustive()
    }
}

/// What the gateway sends to a webhook as `Authorization`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "AnyAuthentication")]
pub struct Authentication {
    pub scheme: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an authentication object")]
struct AnyAuthentication {
    #[serde(deserialize_with = "lenient::non_empty")]
    scheme: Option<String>,
    schemes: Vec<String>,
    #[serde(deserialize_with = "lenient::non_empty")]
    credentials: Option<String>,
}

impl TryFrom<AnyAuthentication> for Authentication {
    type Error = &'static str;

    fn try_from(any: AnyAuthentication) -> Result<Self, Self::Error> {
        let scheme = any.scheme.or(any.schemes.into_iter().next()).ok_or("scheme is missing")?;
        Ok(Self { scheme, credentials: any.credentials })
    }
}

/// The parameters with which the .NET SDK creates a webhook.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NestedPushConfig {
    task_id: String,
    #[serde(default, deserialize_with = "lenient::non_empty")]
    config_id: Option<String>,
    config: PushConfig,
}

impl From<NestedPushConfig> for PushConfig {
    fn from(NestedPushConfig { task_id, config_id, config }: NestedPushConfig) -> Self {
        Self { task_id, id: config_id.unwrap_or(config.id), ..config }
    }
}

/// Names a task's push configs, or one of them.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PushConfigRef {
    #[serde(alias = "task_id")]
    pub task_id: String,
    #[serde(default, deserialize_with = "lenient::non_empty")]
    pub id: Option<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PushConfigList {
    pub configs: Vec<PushConfig>,
    pub next_page_token: String,
}
