//! Writes A2A 0.3, and reads the few requests whose shape the common types cannot.

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;

use crate::{
    Artifact, Content, Json, Message, Metadata, Part, PushConfig, PushConfigRef, Role, Status,
    StreamEvent, Task, lenient,
};

/// 0.3 data must be an object. The official SDKs wrap other values and set this metadata flag.
const WRAPPED: &str = "data_part_compat";

#[derive(Serialize, Deserialize)]
struct Wrapped<T> {
    value: T,
}

pub(crate) fn unwrap_data(data: Json, metadata: &mut Metadata) -> Json {
    let flagged = metadata.get(WRAPPED).is_some_and(|flag| flag.as_str() == "true");
    let Some(Wrapped { value }) = flagged.then(|| data.parse()).flatten() else { return data };
    metadata.remove(WRAPPED);
    value
}

/// Serializes the value in its 0.3 shape.
pub struct V03<'a, T: ?Sized>(pub &'a T);

/// Writes an object. An entry with an `if` is left out when that is false.
macro_rules! object {
    ($serializer:ident { $($key:literal : $value:expr $(, if $keep:expr)?;)* }) => {{
        let mut map = $serializer.serialize_map(None)?;
        $(if true $(&& $keep)? { map.serialize_entry($key, &$value)?; })*
        map.end()
    }};
}

impl<T> Serialize for V03<'_, [T]>
where
    for<'item> V03<'item, T>: Serialize,
{
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(V03))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FileV03<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uri: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: &'a Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mime_type: &'a Option<String>,
}

impl Serialize for V03<'_, Part> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Part { content, filename: name, media_type: mime_type, metadata } = self.0;
        let file = FileV03 { bytes: None, uri: None, name, mime_type };
        let file = match content {
            Content::Raw(raw) => FileV03 { bytes: Some(raw), ..file },
            Content::Url(url) => FileV03 { uri: Some(url), ..file },
            Content::Text(text) => {
                return object!(serializer {
                    "kind": "text"; "text": text; "metadata": metadata, if !metadata.is_empty();
                });
            }
            Content::Data(data) if data.is_object() => {
                return object!(serializer {
                    "kind": "data"; "data": data; "metadata": metadata, if !metadata.is_empty();
                });
            }
            Content::Data(value) => {
                let mut metadata = metadata.clone();
                metadata.insert(WRAPPED.to_owned(), Json::of(&true));
                return object!(serializer {
                    "kind": "data"; "data": Wrapped { value }; "metadata": metadata;
                });
            }
        };
        object!(serializer {
            "kind": "file"; "file": file; "metadata": metadata, if !metadata.is_empty();
        })
    }
}

impl Serialize for V03<'_, Message> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let message = self.0;
        object!(serializer {
            "kind": "message";
            "messageId": message.message_id;
            "contextId": message.context_id, if message.context_id.is_some();
            "taskId": message.task_id, if message.task_id.is_some();
            "role": if message.role == Role::User { "user" } else { "agent" };
            "parts": V03(&message.parts[..]);
            "metadata": message.metadata, if !message.metadata.is_empty();
            "extensions": message.extensions, if !message.extensions.is_empty();
            "referenceTaskIds": message.reference_task_ids, if !message.reference_task_ids.is_empty();
        })
    }
}

impl Serialize for V03<'_, Status> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Status { state, message, timestamp } = self.0;
        object!(serializer {
            "state": state.name();
            "message": message.as_ref().map(V03), if message.is_some();
            "timestamp": timestamp, if timestamp.is_some();
        })
    }
}

impl Serialize for V03<'_, Artifact> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let artifact = self.0;
        object!(serializer {
            "artifactId": artifact.artifact_id;
            "name": artifact.name, if artifact.name.is_some();
            "description": artifact.description, if artifact.description.is_some();
            "parts": V03(&artifact.parts[..]);
            "metadata": artifact.metadata, if !artifact.metadata.is_empty();
        })
    }
}

impl Serialize for V03<'_, Task> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let task = self.0;
        object!(serializer {
            "kind": "task";
            "id": task.id;
            "contextId": task.context_id;
            "status": V03(&task.status);
            "artifacts": task.artifacts.as_deref().map(V03), if task.artifacts.is_some();
            "history": V03(&task.history[..]), if !task.history.is_empty();
            "metadata": task.metadata, if !task.metadata.is_empty();
        })
    }
}

/// A stream event, and whether the stream ends with it.
pub struct StreamItem<'a> {
    pub event: &'a StreamEvent,
    pub last: bool,
}

impl Serialize for StreamItem<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.event {
            StreamEvent::Task(task) => V03(task).serialize(serializer),
            StreamEvent::Message(message) => V03(message).serialize(serializer),
            StreamEvent::StatusUpdate(update) => object!(serializer {
                "kind": "status-update";
                "taskId": update.task_id;
                "contextId": update.context_id;
                "status": V03(&update.status);
                "final": self.last;
                "metadata": update.metadata, if !update.metadata.is_empty();
            }),
            StreamEvent::ArtifactUpdate(update) => object!(serializer {
                "kind": "artifact-update";
                "taskId": update.task_id;
                "contextId": update.context_id;
                "artifact": V03(&update.artifact);
                "append": update.append;
                "lastChunk": update.last_chunk;
            }),
        }
    }
}

impl Serialize for V03<'_, PushConfig> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let config = self.0;
        let mut nested = json!({ "id": config.id, "url": config.url });
        if let Some(token) = &config.token {
            nested["token"] = json!(token);
        }
        if let Some(authentication) = &config.authentication {
            nested["authentication"] = json!({ "schemes": [authentication.scheme] });
            if let Some(credentials) = &authentication.credentials {
                nested["authentication"]["credentials"] = json!(credentials);
            }
        }
        object!(serializer { "taskId": config.task_id; "pushNotificationConfig": nested; })
    }
}

/// The parameters of `tasks/pushNotificationConfig/set`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SetPushConfig {
    #[serde(alias = "task_id")]
    task_id: String,
    #[serde(alias = "push_notification_config")]
    push_notification_config: PushConfig,
}

impl From<SetPushConfig> for PushConfig {
    fn from(set: SetPushConfig) -> Self {
        Self { task_id: set.task_id, ..set.push_notification_config }
    }
}

/// The parameters of the other three push methods, in which `id` is the task's.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PushConfigQuery {
    id: String,
    #[serde(default, alias = "push_notification_config_id")]
    #[serde(deserialize_with = "lenient::non_empty")]
    push_notification_config_id: Option<String>,
}

impl From<PushConfigQuery> for PushConfigRef {
    fn from(query: PushConfigQuery) -> Self {
        Self { task_id: query.id, id: query.push_notification_config_id }
    }
}
