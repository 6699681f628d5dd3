//! From the engine's replies, events and errors to gRPC's.

use std::collections::HashMap;
use std::time::Duration;

use engine::operations::Reply;
use prost::Message as Protobuf;
use protocol::{
    Artifact, Content, Error, ErrorKind, Message, Part, PushConfig, Role, Status, StreamEvent, Task,
};
use tonic::Code;
use tonic_types::{ErrorDetails, StatusExt};

use crate::{json, messages};

pub(crate) fn reply(reply: Reply) -> Result<Vec<u8>, tonic::Status> {
    Ok(match reply {
        Reply::Sent(sent) => event(StreamEvent::Task(sent)),
        Reply::Task(found) => task(found).encode_to_vec(),
        Reply::Tasks(list) => messages::TaskList {
            tasks: list.tasks.into_iter().map(task).collect(),
            next_page_token: list.next_page_token,
            page_size: list.page_size as i32,
            total_size: list.total_size.try_into().unwrap_or(i32::MAX),
        }
        .encode_to_vec(),
        Reply::Webhook(config) => push_config(config).encode_to_vec(),
        Reply::Webhooks(configs) => {
            messages::PushConfigList { configs: configs.into_iter().map(push_config).collect() }
                .encode_to_vec()
        }
        Reply::Deleted => Vec::new(),
        Reply::Card(card) => serde_json::from_value::<messages::AgentCard>(card)
            .map_err(|error| tonic::Status::internal(error.to_string()))?
            .encode_to_vec(),
    })
}

pub(crate) fn event(event: StreamEvent) -> Vec<u8> {
    let event = match event {
        StreamEvent::Task(it) => messages::Event::Task(task(it)),
        StreamEvent::Message(it) => messages::Event::Message(message(it)),
        StreamEvent::StatusUpdate(it) => messages::Event::StatusUpdate(messages::StatusUpdate {
            task_id: it.task_id,
            context_id: it.context_id,
            status: Some(status(it.status)),
            metadata: json::to_struct(it.metadata),
        }),
        StreamEvent::ArtifactUpdate(it) => {
            messages::Event::ArtifactUpdate(messages::ArtifactUpdate {
                task_id: it.task_id,
                context_id: it.context_id,
                artifact: Some(artifact(it.artifact)),
                append: it.append,
                last_chunk: it.last_chunk,
            })
        }
    };
    messages::StreamResponse { event: Some(event) }.encode_to_vec()
}

/// Spec §5.4 and §10.6.
pub(crate) fn error(error: Error) -> tonic::Status {
    use ErrorKind::*;
    let code = match error.kind {
        Parse | InvalidRequest | InvalidParams | ContentTypeNotSupported => Code::InvalidArgument,
        TaskNotFound | NoSuchPath => Code::NotFound,
        TaskNotCancelable | PushNotSupported | UnsupportedOperation | VersionNotSupported => {
            Code::FailedPrecondition
        }
        MethodNotFound | WrongHttpMethod => Code::Unimplemented,
        Unauthenticated => Code::Unauthenticated,
        TooLarge | Exhausted => Code::ResourceExhausted,
        Unavailable => Code::Unavailable,
    };
    let mut details =
        ErrorDetails::with_error_info(error.kind.reason(), Error::DOMAIN, HashMap::new());
    if let Some(seconds) = error.retry_after {
        details.set_retry_info(Some(Duration::from_secs(seconds)));
    }
    tonic::Status::with_error_details(code, error.message, details)
}

fn task(task: Task) -> messages::Task {
    messages::Task {
        id: task.id,
        context_id: task.context_id,
        status: Some(status(task.status)),
        artifacts: task.artifacts.into_iter().flatten().map(artifact).collect(),
        history: task.history.into_iter().map(message).collect(),
        metadata: json::to_struct(task.metadata),
    }
}

fn status(status: Status) -> messages::Status {
    let timestamp =
        status.timestamp.map(|at| (std::time::UNIX_EPOCH + Duration::from_millis(at.0)).into());
    messages::Status { state: status.state as i32, message: status.message.map(message), timestamp }
}

fn message(message: Message) -> messages::Message {
    messages::Message {
        message_id: message.message_id,
        context_id: message.context_id.unwrap_or_default(),
        task_id: message.task_id.unwrap_or_default(),
        role: if message.role == Role::User { 1 } else { 2 },
        parts: message.parts.into_iter().map(part).collect(),
        metadata: json::to_struct(message.metadata),
        extensions: message.extensions,
        reference_task_ids: message.reference_task_ids,
    }
}

fn artifact(artifact: Artifact) -> messages::Artifact {
    messages::Artifact {
        artifact_id: artifact.artifact_id,
        name: artifact.name.unwrap_or_default(),
        description: artifact.description.unwrap_or_default(),
        parts: artifact.parts.into_iter().map(part).collect(),
        metadata: json::to_struct(artifact.metadata),
    }
}

fn part(part: Part) -> messages::Part {
    let content = match part.content {
        Content::Text(text) => messages::Content::Text(text),
        Content::Raw(_) => messages::Content::Raw(part.bytes().unwrap_or_default()),
        Content::Url(url) => messages::Content::Url(url),
        Content::Data(data) => messages::Content::Data(json::to_value(data.as_str())),
    };
    messages::Part {
        content: Some(content),
        metadata: json::to_struct(part.metadata),
        filename: part.filename.unwrap_or_default(),
        media_type: part.media_type.unwrap_or_default(),
    }
}

fn push_config(config: PushConfig) -> messages::PushConfig {
    let PushConfig { id, task_id, url, token, authentication } = config;
    let authentication = authentication.map(|it| messages::Authentication {
        scheme: it.scheme,
        credentials: it.credentials.unwrap_or_default(),
    });
    messages::PushConfig {
        tenant: String::new(),
        id,
        task_id,
        url,
        token: token.unwrap_or_default(),
        authentication,
    }
}
