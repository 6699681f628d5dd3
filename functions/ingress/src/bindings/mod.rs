//! The two HTTP bindings, and what they share: an operation's parameters and reply as JSON.

pub(crate) mod http_json;
pub(crate) mod json_rpc;

use engine::operations::{Operation, Reply, SendMode};
use protocol::v03::{self, V03};
use protocol::{
    Dialect, Error, Method, NestedPushConfig, PushConfigList, PushConfigRef, SendMessage, decode,
};
use runtime::HttpRequest;
use serde::{Serialize, Serializer};

/// The dialect that a request names, by header or query parameter.
pub(crate) fn version(http: &HttpRequest) -> Result<Option<Dialect>, Error> {
    let parameter = http.query.iter().find(|(key, _)| key.eq_ignore_ascii_case("a2a-version"));
    let version = http.header("a2a-version").or(parameter.map(|(_, value)| value.as_str()));
    version.map_or(Ok(None), Dialect::of_version)
}

/// How a request wrote a webhook.
#[derive(Clone, Copy, Default, PartialEq)]
enum WebhookShape {
    #[default]
    Standard,
    /// As the .NET SDK does, which reads the reply only in that shape too.
    Nested,
}

/// An operation, and what its reply must echo of the way in which it was written.
type Decoded = (Operation, WebhookShape);

fn decode_operation(
    http: &HttpRequest,
    method: Method,
    dialect: Dialect,
    params: &str,
) -> Result<Decoded, Error> {
    let which_webhook = || match dialect {
        Dialect::V1 => decode(params),
        Dialect::V03 => decode::<v03::PushConfigQuery>(params).map(PushConfigRef::from),
    };
    let operation = match method {
        Method::Send => {
            let send = Box::new(SendMessage::decode(params)?);
            let waits = send.configuration.waits(dialect);
            Operation::Send(send, if waits { SendMode::Blocking } else { SendMode::Immediate })
        }
        Method::SendStreaming => {
            Operation::Send(Box::new(SendMessage::decode(params)?), SendMode::Streamed)
        }
        Method::Get => Operation::Get(decode(params)?),
        Method::List => Operation::List(decode(params)?),
        Method::Cancel => Operation::Cancel(decode(params)?),
        Method::Subscribe => Operation::Subscribe(decode(params)?),
        Method::CreateWebhook => match (dialect, decode::<NestedPushConfig>(params)) {
            (Dialect::V1, Ok(nested)) => {
                return Ok((Operation::CreateWebhook(nested.into()), WebhookShape::Nested));
            }
            (Dialect::V1, Err(_)) => Operation::CreateWebhook(decode(params)?),
            (Dialect::V03, _) => {
                Operation::CreateWebhook(decode::<v03::SetPushConfig>(params)?.into())
            }
        },
        Method::GetWebhook => Operation::GetWebhook(which_webhook()?),
        Method::ListWebhooks => Operation::ListWebhooks(which_webhook()?),
        Method::DeleteWebhook => Operation::DeleteWebhook(which_webhook()?),
        Method::ExtendedCard => Operation::ExtendedCard { base_url: http.origin() },
    };
    Ok((operation, WebhookShape::Standard))
}

/// A reply, as the peer that asked reads it.
struct WireReply<'a> {
    reply: &'a Reply,
    dialect: Dialect,
    shape: WebhookShape,
}

impl Serialize for WireReply<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use Dialect::{V1, V03 as Old};
        match (self.reply, self.dialect) {
            (Reply::Sent(task), V1) => serializer.collect_map([("task", task)]),
            (Reply::Task(task), V1) => task.serialize(serializer),
            (Reply::Sent(task) | Reply::Task(task), Old) => V03(task).serialize(serializer),
            (Reply::Tasks(list), _) => list.serialize(serializer),
            (Reply::Webhook(config), _) if self.shape == WebhookShape::Nested => {
                let mut both = serde_json::json!(config);
                both["pushNotificationConfig"] = both.clone();
                both.serialize(serializer)
            }
            (Reply::Webhook(config), V1) => config.serialize(serializer),
            (Reply::Webhook(config), Old) => V03(config).serialize(serializer),
            (Reply::Webhooks(configs), V1) => {
                PushConfigList { configs: configs.clone(), next_page_token: String::new() }
                    .serialize(serializer)
            }
            (Reply::Webhooks(configs), Old) => V03(&configs[..]).serialize(serializer),
            (Reply::Deleted, V1) => serde_json::Map::new().serialize(serializer),
            (Reply::Deleted, Old) => serializer.serialize_unit(),
            (Reply::Card(card), V1) => {
                domain::card::without_v03(card.clone()).serialize(serializer)
            }
            (Reply::Card(card), Old) => card.serialize(serializer),
        }
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("maps have string keys")
}
