//! A2A's `Task` and the events of its stream.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize, Serializer};

use crate::lenient::{self, Scalar};
use crate::{Message, Metadata, Part, Time};

/// A task as a peer sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    pub id: String,
    #[serde(default, deserialize_with = "lenient::or_default")]
    pub context_id: String,
    pub status: Status,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifacts: Option<Vec<Artifact>>,
    #[serde(default, deserialize_with = "lenient::or_default")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Message>,
    #[serde(default, deserialize_with = "lenient::or_default")]
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<Message>,
    #[serde(default, deserialize_with = "readable_time", skip_serializing_if = "Option::is_none")]
    pub timestamp: Option<Time>,
}

/// 0.3 servers write times without a zone, which is no reason to refuse their task.
fn readable_time<'de, D: serde::Deserializer<'de>>(d: D) -> Result<Option<Time>, D::Error> {
    Ok(Time::deserialize(serde_json::Value::deserialize(d)?).ok())
}

/// Declared in the order of the protobuf enum, whose numbers a peer may send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Scalar")]
pub enum State {
    #[default]
    Unspecified,
    Submitted,
    Working,
    Completed,
    Failed,
    Canceled,
    InputRequired,
    Rejected,
    AuthRequired,
}

impl State {
    pub(crate) const NAMES: [(Self, &'static str, &'static str); 9] = [
        (Self::Unspecified, "TASK_STATE_UNSPECIFIED", "unknown"),
        (Self::Submitted, "TASK_STATE_SUBMITTED", "submitted"),
        (Self::Working, "TASK_STATE_WORKING", "working"),
        (Self::Completed, "TASK_STATE_COMPLETED", "completed"),
        (Self::Failed, "TASK_STATE_FAILED", "failed"),
        (Self::Canceled, "TASK_STATE_CANCELED", "canceled"),
        (Self::InputRequired, "TASK_STATE_INPUT_REQUIRED", "input-required"),
        (Self::Rejected, "TASK_STATE_REJECTED", "rejected"),
        (Self::AuthRequired, "TASK_STATE_AUTH_REQUIRED", "auth-required"),
    ];

    /// The 0.3 name, which is also the one for people to read.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].2
    }

    /// Whether the task has ended.
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Canceled | Self::Rejected)
    }

    /// Whether a send has its answer: the task has ended or waits for the sender.
    pub fn ends_a_send(self) -> bool {
        self.is_terminal() || matches!(self, Self::InputRequired | Self::AuthRequired)
    }
}

impl std::str::FromStr for State {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let named = Self::NAMES.iter().find(|(_, v1, v03)| name == *v1 || name == *v03);
        let row = named.or_else(|| Self::NAMES.get(name.parse::<usize>().ok()?));
        row.map(|row| row.0).ok_or("expected a task state such as TASK_STATE_WORKING")
    }
}

impl TryFrom<Scalar> for State {
    type Error = &'static str;

    fn try_from(name: Scalar) -> Result<Self, Self::Error> {
        name.0.parse()
    }
}

impl Serialize for State {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(Self::NAMES[*self as usize].1)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Artifact {
    pub artifact_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub parts: Vec<Part>,
    #[serde(deserialize_with = "lenient::or_default", skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
}

impl Artifact {
    /// Whether its parts say nothing.
    pub fn is_blank(&self) -> bool {
        self.parts.iter().all(|part| part.as_bare_text() == Some(""))
    }

    /// The bytes of its name, description and metadata.
    pub fn label_size(&self) -> usize {
        crate::part::label_size([&self.name, &self.description], &self.metadata)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusUpdate {
    pub task_id: String,
    #[serde(default)]
    pub context_id: String,
    pub status: Status,
    #[serde(default, deserialize_with = "lenient::or_default")]
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    pub metadata: Metadata,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ArtifactUpdate {
    pub task_id: String,
    #[serde(default)]
    pub context_id: String,
    pub artifact: Artifact,
    #[serde(default, deserialize_with = "lenient::or_default")]
    pub append: bool,
    #[serde(default, deserialize_with = "lenient::or_default")]
    pub last_chunk: bool,
}

/// One event of a stream or webhook. `Task` and `Message` are also the results of a send.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamEvent {
    Task(Task),
    Message(Message),
    StatusUpdate(StatusUpdate),
    ArtifactUpdate(ArtifactUpdate),
}

impl StreamEvent {
    /// Reads an event in either dialect, or the bare task that get and cancel return.
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Tag {
            kind: Option<String>,
            id: Option<String>,
            status: Option<IgnoredAny>,
            artifact: Option<IgnoredAny>,
            role: Option<IgnoredAny>,
        }
        let tag: Tag = serde_json::from_str(text)?;
        // Hand-written servers leave `kind` out.
        let by_shape = match &tag {
            Tag { role: Some(_), .. } => Some("message"),
            Tag { artifact: Some(_), .. } => Some("artifact-update"),
            Tag { status: Some(_), id: None, .. } => Some("status-update"),
            _ => None,
        };
        match tag.kind.as_deref().or(by_shape) {
            Some("message") => serde_json::from_str(text).map(Self::Message),
            Some("status-update") => serde_json::from_str(text).map(Self::StatusUpdate),
            Some("artifact-update") => serde_json::from_str(text).map(Self::ArtifactUpdate),
            _ if tag.id.is_some() => serde_json::from_str(text).map(Self::Task),
            _ => serde_json::from_str(text),
        }
    }
}
