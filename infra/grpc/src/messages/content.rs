//! Tasks, their events and their webhooks.

use prost_types::{Struct, Timestamp, Value};

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Task {
    #[prost(string, tag = "1")]
    pub(crate) id: String,
    #[prost(string, tag = "2")]
    pub(crate) context_id: String,
    #[prost(message, optional, tag = "3")]
    pub(crate) status: Option<Status>,
    #[prost(message, repeated, tag = "4")]
    pub(crate) artifacts: Vec<Artifact>,
    #[prost(message, repeated, tag = "5")]
    pub(crate) history: Vec<Message>,
    #[prost(message, optional, tag = "6")]
    pub(crate) metadata: Option<Struct>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Status {
    #[prost(int32, tag = "1")]
    pub(crate) state: i32,
    #[prost(message, optional, tag = "2")]
    pub(crate) message: Option<Message>,
    #[prost(message, optional, tag = "3")]
    pub(crate) timestamp: Option<Timestamp>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Message {
    #[prost(string, tag = "1")]
    pub(crate) message_id: String,
    #[prost(string, tag = "2")]
    pub(crate) context_id: String,
    #[prost(string, tag = "3")]
    pub(crate) task_id: String,
    #[prost(int32, tag = "4")]
    pub(crate) role: i32,
    #[prost(message, repeated, tag = "5")]
    pub(crate) parts: Vec<Part>,
    #[prost(message, optional, tag = "6")]
    pub(crate) metadata: Option<Struct>,
    #[prost(string, repeated, tag = "7")]
    pub(crate) extensions: Vec<String>,
    #[prost(string, repeated, tag = "8")]
    pub(crate) reference_task_ids: Vec<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Part {
    #[prost(oneof = "Content", tags = "1, 2, 3, 4")]
    pub(crate) content: Option<Content>,
    #[prost(message, optional, tag = "5")]
    pub(crate) metadata: Option<Struct>,
    #[prost(string, tag = "6")]
    pub(crate) filename: String,
    #[prost(string, tag = "7")]
    pub(crate) media_type: String,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub(crate) enum Content {
    #[prost(string, tag = "1")]
    Text(String),
    #[prost(bytes, tag = "2")]
    Raw(Vec<u8>),
    #[prost(string, tag = "3")]
    Url(String),
    #[prost(message, tag = "4")]
    Data(Value),
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Artifact {
    #[prost(string, tag = "1")]
    pub(crate) artifact_id: String,
    #[prost(string, tag = "2")]
    pub(crate) name: String,
    #[prost(string, tag = "3")]
    pub(crate) description: String,
    #[prost(message, repeated, tag = "4")]
    pub(crate) parts: Vec<Part>,
    #[prost(message, optional, tag = "5")]
    pub(crate) metadata: Option<Struct>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct StatusUpdate {
    #[prost(string, tag = "1")]
    pub(crate) task_id: String,
    #[prost(string, tag = "2")]
    pub(crate) context_id: String,
    #[prost(message, optional, tag = "3")]
    pub(crate) status: Option<Status>,
    #[prost(message, optional, tag = "4")]
    pub(crate) metadata: Option<Struct>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct ArtifactUpdate {
    #[prost(string, tag = "1")]
    pub(crate) task_id: String,
    #[prost(string, tag = "2")]
    pub(crate) context_id: String,
    #[prost(message, optional, tag = "3")]
    pub(crate) artifact: Option<Artifact>,
    #[prost(bool, tag = "4")]
    pub(crate) append: bool,
    #[prost(bool, tag = "5")]
    pub(crate) last_chunk: bool,
}

/// With a task or a message, this is also `SendMessageResponse`.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct StreamResponse {
    #[prost(oneof = "Event", tags = "1, 2, 3, 4")]
    pub(crate) event: Option<Event>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub(crate) enum Event {
    #[prost(message, tag = "1")]
    Task(Task),
    #[prost(message, tag = "2")]
    Message(Message),
    #[prost(message, tag = "3")]
    StatusUpdate(StatusUpdate),
    #[prost(message, tag = "4")]
    ArtifactUpdate(ArtifactUpdate),
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct TaskList {
    #[prost(message, repeated, tag = "1")]
    pub(crate) tasks: Vec<Task>,
    #[prost(string, tag = "2")]
    pub(crate) next_page_token: String,
    #[prost(int32, tag = "3")]
    pub(crate) page_size: i32,
    #[prost(int32, tag = "4")]
    pub(crate) total_size: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct PushConfig {
    #[prost(string, tag = "1")]
    pub(crate) tenant: String,
    #[prost(string, tag = "2")]
    pub(crate) id: String,
    #[prost(string, tag = "3")]
    pub(crate) task_id: String,
    #[prost(string, tag = "4")]
    pub(crate) url: String,
    #[prost(string, tag = "5")]
    pub(crate) token: String,
    #[prost(message, optional, tag = "6")]
    pub(crate) authentication: Option<Authentication>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Authentication {
    #[prost(string, tag = "1")]
    pub(crate) scheme: String,
    #[prost(string, tag = "2")]
    pub(crate) credentials: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct PushConfigList {
    #[prost(message, repeated, tag = "1")]
    pub(crate) configs: Vec<PushConfig>,
}
