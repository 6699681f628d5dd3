//! From a call's message to the engine's operation.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use domain::Scope;
use engine::operations::{Operation, SendMode};
use prost::Message as Protobuf;
use protocol::{
    Authentication, Content, Error, ErrorKind, ListTasks, Message, Method, Part, PushConfig,
    PushConfigRef, Role, SendConfiguration, SendMessage, TaskQuery, Time,
};

use crate::{json, messages};

fn parse<T: Protobuf + Default>(bytes: &[u8]) -> Result<T, Error> {
    T::decode(bytes).map_err(|error| ErrorKind::InvalidParams.because(error.to_string()))
}

/// Reads nothing else, since the caller is not yet known.
pub(crate) fn scope(method: Method, bytes: &[u8]) -> Result<Scope, Error> {
    let tenant = match method {
        Method::ListWebhooks => parse::<messages::ListPushConfigs>(bytes)?.tenant,
        _ => parse::<messages::TenantOnly>(bytes)?.tenant,
    };
    let rule = "use the one on the card: TENANT, or TENANT/agents/ID";
    Scope::of_grpc_tenant(&tenant).ok_or_else(|| Error::invalid("tenant", rule))
}

pub(crate) fn operation(
    method: Method,
    bytes: &[u8],
    base_url: String,
) -> Result<Operation, Error> {
    let task =
        || parse(bytes).map(|messages::TaskRef { id }| TaskQuery { id, history_length: None });
    let webhook = || {
        parse(bytes)
            .map(|messages::PushConfigRef { task_id, id }| PushConfigRef { task_id, id: given(id) })
    };
    Ok(match method {
        Method::Send | Method::SendStreaming => {
            let send = send(parse(bytes)?)?;
            let mode = match method {
                Method::SendStreaming => SendMode::Streamed,
                _ if send.configuration.return_immediately => SendMode::Immediate,
                _ => SendMode::Blocking,
            };
            Operation::Send(send.into(), mode)
        }
        Method::Get => {
            let messages::TaskQuery { id, history_length } = parse(bytes)?;
            Operation::Get(TaskQuery {
                id,
                history_length: count("historyLength", history_length)?,
            })
        }
        Method::List => Operation::List(list(parse(bytes)?)?),
        Method::Cancel => Operation::Cancel(task()?),
        Method::Subscribe => Operation::Subscribe(task()?),
        Method::CreateWebhook => Operation::CreateWebhook(push_config(parse(bytes)?)?),
        Method::GetWebhook => Operation::GetWebhook(webhook()?),
        Method::DeleteWebhook => Operation::DeleteWebhook(webhook()?),
        Method::ListWebhooks => {
            let task_id = parse::<messages::ListPushConfigs>(bytes)?.task_id;
            Operation::ListWebhooks(PushConfigRef { task_id, id: None })
        }
        Method::ExtendedCard => Operation::ExtendedCard { base_url },
    })
}

/// Protobuf cannot tell an empty string from none.
fn given(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn count(field: &str, count: Option<i32>) -> Result<Option<usize>, Error> {
    count.map(usize::try_from).transpose().map_err(|_| Error::invalid(field, "it is negative"))
}

fn send(request: messages::SendMessage) -> Result<SendMessage, Error> {
    let (message, unreadable_parts) =
        message(request.message.ok_or_else(|| Error::invalid("message", "it is missing"))?)?;
    let (asked, mut configuration) =
        (request.configuration.unwrap_or_default(), SendConfiguration::default());
    configuration.return_immediately = asked.return_immediately;
    configuration.history_length = count("configuration.historyLength", asked.history_length)?;
    configuration.task_push_notification_config = asked.push_config.map(push_config).transpose()?;
    let metadata = json::of_struct(request.metadata)?;
    Ok(SendMessage { message, configuration, metadata, unreadable_parts })
}

/// Also the places of malformed parts, which as over HTTP are left out if there is text beside them.
fn message(message: messages::Message) -> Result<(Message, Vec<usize>), Error> {
    let role = match message.role {
        1 => Role::User,
        2 => Role::Agent,
        _ => return Err(Error::invalid("message.role", "expected ROLE_USER or ROLE_AGENT")),
    };
    let parts: Vec<_> = message.parts.into_iter().map(part).collect();
    let has_text =
        parts.iter().flatten().filter_map(Part::as_text).any(|text| !text.trim().is_empty());
    let unreadable = (0..parts.len()).filter(|place| parts[*place].is_err()).collect();
    let message = Message {
        message_id: message.message_id,
        context_id: given(message.context_id),
        task_id: given(message.task_id),
        role,
        parts: parts
            .into_iter()
            .filter(|part| part.is_ok() || !has_text)
            .collect::<Result<_, _>>()?,
        metadata: json::of_struct(message.metadata)?,
        extensions: message.extensions,
        reference_task_ids: message.reference_task_ids,
    };
    Ok((message, unreadable))
}

fn part(part: messages::Part) -> Result<Part, Error> {
    let empty = || Error::invalid("message.parts", "a part needs text, data, raw or url");
    let content = match part.content.ok_or_else(empty)? {
        messages::Content::Text(text) => Content::Text(text),
        messages::Content::Raw(bytes) => Content::Raw(STANDARD.encode(bytes)),
        messages::Content::Url(url) => Content::Url(url),
        messages::Content::Data(value) => {
            Content::Data(json::of_value("message.parts.data", &value)?)
        }
    };
    let (filename, media_type) = (given(part.filename), given(part.media_type));
    Ok(Part { content, filename, media_type, metadata: json::of_struct(part.metadata)? })
}

fn list(request: messages::ListTasks) -> Result<ListTasks, Error> {
    let millis = |at: prost_types::Timestamp| {
        at.seconds.saturating_mul(1000).saturating_add((at.nanos / 1_000_000).into())
    };
    Ok(ListTasks {
        context_id: given(request.context_id),
        status: request
            .status
            .to_string()
            .parse()
            .map_err(|rule| Error::invalid("status", rule))?,
        page_size: count("pageSize", request.page_size)?,
        page_token: given(request.page_token),
        history_length: count("historyLength", request.history_length)?,
        status_timestamp_after: request
            .status_timestamp_after
            .map(|at| Time(millis(at).try_into().unwrap_or(0))),
        include_artifacts: request.include_artifacts,
    })
}

fn push_config(config: messages::PushConfig) -> Result<PushConfig, Error> {
    let authentication = |messages::Authentication { scheme, credentials }| {
        let scheme =
            given(scheme).ok_or_else(|| Error::invalid("authentication", "scheme is missing"))?;
        Ok::<_, Error>(Authentication { scheme, credentials: given(credentials) })
    };
    let messages::PushConfig { id, task_id, url, token, .. } = config;
    let authentication = config.authentication.map(authentication).transpose()?;
    Ok(PushConfig { id, task_id, url, token: given(token), authentication })
}
