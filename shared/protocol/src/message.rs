//! A2A's `Message`.

use serde::{Deserialize, Serialize};

use crate::lenient::{self, Scalar};
use crate::{Metadata, Part};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a message object")]
pub struct Message {
    /// Empty when the sender gave none.
    #[serde(default, alias = "message_id", deserialize_with = "lenient::or_default")]
    pub message_id: String,
    #[serde(default, alias = "context_id", deserialize_with = "lenient::non_empty")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_id: Option<String>,
    #[serde(default, alias = "task_id", deserialize_with = "lenient::non_empty")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_id: Option<String>,
    pub role: Role,
    #[serde(default, deserialize_with = "lenient::or_default")]
    pub parts: Vec<Part>,
    #[serde(default, deserialize_with = "lenient::or_default")]
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
    #[serde(default, deserialize_with = "lenient::or_default")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<String>,
    #[serde(default, alias = "reference_task_ids", deserialize_with = "lenient::or_default")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reference_task_ids: Vec<String>,
}

impl Message {
    pub fn new(role: Role, message_id: String, parts: Vec<Part>) -> Self {
        Self {
            message_id,
            context_id: None,
            task_id: None,
            role,
            parts,
            metadata: Metadata::new(),
            extensions: Vec::new(),
            reference_task_ids: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Scalar")]
pub enum Role {
    #[serde(rename = "ROLE_USER")]
    User,
    #[serde(rename = "ROLE_AGENT")]
    Agent,
}

impl TryFrom<Scalar> for Role {
    type Error = &'static str;

    fn try_from(name: Scalar) -> Result<Self, Self::Error> {
        match name.0.as_str() {
            "ROLE_USER" | "user" | "1" => Ok(Self::User),
            "ROLE_AGENT" | "agent" | "2" => Ok(Self::Agent),
            _ => Err("expected ROLE_USER or ROLE_AGENT"),
        }
    }
}
