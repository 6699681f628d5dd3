//! The operations, and their parameters.

use serde::{Deserialize, Serialize};

use serde_json::value::RawValue;

use crate::{
    Dialect, Error, Json, Message, Metadata, Part, PushConfig, State, Task, Time, decode, lenient,
};

/// The eleven operations of A2A.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Send,
    SendStreaming,
    Get,
    List,
    Cancel,
    Subscribe,
    CreateWebhook,
    GetWebhook,
    ListWebhooks,
    DeleteWebhook,
    ExtendedCard,
}

impl Method {
    /// In declaration order. 0.3 has no list in JSON-RPC.
    const NAMES: [(Self, &'static str, Option<&'static str>); 11] = [
        (Self::Send, "SendMessage", Some("message/send")),
        (Self::SendStreaming, "SendStreamingMessage", Some("message/stream")),
        (Self::Get, "GetTask", Some("tasks/get")),
        (Self::List, "ListTasks", None),
        (Self::Cancel, "CancelTask", Some("tasks/cancel")),
        (Self::Subscribe, "SubscribeToTask", Some("tasks/resubscribe")),
        (
            Self::CreateWebhook,
            "CreateTaskPushNotificationConfig",
            Some("tasks/pushNotificationConfig/set"),
        ),
        (
            Self::GetWebhook,
            "GetTaskPushNotificationConfig",
            Some("tasks/pushNotificationConfig/get"),
        ),
        (
            Self::ListWebhooks,
            "ListTaskPushNotificationConfigs",
            Some("tasks/pushNotificationConfig/list"),
        ),
        (
            Self::DeleteWebhook,
            "DeleteTaskPushNotificationConfig",
            Some("tasks/pushNotificationConfig/delete"),
        ),
        (Self::ExtendedCard, "GetExtendedAgentCard", Some("agent/getAuthenticatedExtendedCard")),
    ];

    /// The operation that a JSON-RPC method name means, and the dialect that the name is from.
    pub fn named(name: &str) -> Option<(Self, Dialect)> {
        let (method, v1, _) =
            Self::NAMES.iter().find(|row| row.1 == name || row.2 == Some(name))?;
        Some((*method, if *v1 == name { Dialect::V1 } else { Dialect::V03 }))
    }

    pub fn name(self, dialect: Dialect) -> &'static str {
        let (_, v1, v03) = Self::NAMES[self as usize];
        v03.filter(|_| dialect == Dialect::V03).unwrap_or(v1)
    }

    pub fn streams(self) -> bool {
        matches!(self, Self::SendStreaming | Self::Subscribe)
    }
}

#[derive(Debug, Deserialize)]
pub struct SendMessage {
    pub message: Message,
    #[serde(default, deserialize_with = "lenient::or_default")]
    pub configuration: SendConfiguration,
    #[serde(default, deserialize_with = "lenient::or_default")]
    pub metadata: Metadata,
    /// The places of the parts that were left out of `message`.
    #[serde(skip)]
    pub unreadable_parts: Vec<usize>,
}

impl SendMessage {
    /// Like OpenClaw's channel, this takes a message with malformed parts beside readable text.
    pub fn decode(params: &str) -> Result<Self, Error> {
        decode(params).or_else(|error| Self::without_unreadable_parts(params).ok_or(error))
    }

    fn without_unreadable_parts(params: &str) -> Option<Self> {
        let mut params: Metadata = serde_json::from_str(params).ok()?;
        let mut message: Metadata = params.get("message")?.parse()?;
        let (mut parts, mut unreadable_parts) = (Vec::new(), Vec::new());
        for (place, part) in message.get("parts")?.parse::<Vec<&RawValue>>()?.iter().enumerate() {
            match serde_json::from_str::<Part>(part.get()) {
                Ok(part) => parts.push(part),
                Err(_) => unreadable_parts.push(place),
            }
        }
        parts.iter().filter_map(Part::as_text).find(|text| !text.trim().is_empty())?;
        message.insert("parts".to_owned(), Json::of(&parts));
        params.insert("message".to_owned(), Json::of(&message));
        Some(Self { unreadable_parts, ..Json::of(&params).parse()? })
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a configuration object")]
pub struct SendConfiguration {
    #[serde(alias = "return_immediately", deserialize_with = "lenient::or_default")]
    pub return_immediately: bool,
    blocking: Option<bool>,
    #[serde(alias = "accepted_output_modes")]
    accepted_output_modes: serde_json::Value,
    #[serde(alias = "history_length", deserialize_with = "lenient::count")]
    pub history_length: Option<usize>,
    #[serde(alias = "task_push_notification_config")]
    #[serde(alias = "pushNotificationConfig", alias = "push_notification_config")]
    pub task_push_notification_config: Option<PushConfig>,
}

impl SendConfiguration {
    /// Whether `acceptedOutputModes` is exactly what CrewAI sends.
    pub fn accepts_only_json(&self) -> bool {
        self.accepted_output_modes == serde_json::json!(["application/json"])
    }

    /// `blocking` belongs to 0.3. In a 1.0 request it is an unknown field and has no effect.
    pub fn waits(&self, dialect: Dialect) -> bool {
        !self.return_immediately && (dialect == Dialect::V1 || self.blocking != Some(false))
    }
}

/// The parameters of get, cancel and subscribe.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskQuery {
    pub id: String,
    #[serde(default, alias = "history_length", deserialize_with = "lenient::count")]
    pub history_length: Option<usize>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListTasks {
    #[serde(alias = "context_id", deserialize_with = "lenient::non_empty")]
    pub context_id: Option<String>,
    #[serde(deserialize_with = "lenient::or_default")]
    pub status: State,
    #[serde(alias = "page_size", deserialize_with = "lenient::count")]
    pub page_size: Option<usize>,
    #[serde(alias = "page_token", deserialize_with = "lenient::non_empty")]
    pub page_token: Option<String>,
    #[serde(alias = "history_length", deserialize_with = "lenient::count")]
    pub history_length: Option<usize>,
    #[serde(alias = "status_timestamp_after")]
    pub status_timestamp_after: Option<Time>,
    #[serde(alias = "include_artifacts", deserialize_with = "lenient::flag")]
    pub include_artifacts: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskList {
    pub tasks: Vec<Task>,
    pub next_page_token: String,
    pub page_size: usize,
    pub total_size: usize,
}
