//! The ways to spell an operation. Each decodes a request and encodes the outcome, and no more.

pub(crate) mod http_json;
pub(crate) mod json_rpc;

use protocol::v03::V03;
use protocol::{Dialect, PushConfigList};
use serde::{Serialize, Serializer};

use crate::operations::Answer;

/// An answer as one dialect writes it.
struct Spelled<'a>(&'a Answer, Dialect);

impl Serialize for Spelled<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use Dialect::{V1, V03 as Old};
        match (self.0, self.1) {
            (Answer::Sent(task), V1) => serializer.collect_map([("task", task)]),
            (Answer::Task(task), V1) => task.serialize(serializer),
            (Answer::Sent(task) | Answer::Task(task), Old) => V03(task).serialize(serializer),
            (Answer::Tasks(list), _) => list.serialize(serializer),
            (Answer::Webhook(config), V1) => config.serialize(serializer),
            (Answer::NestedWebhook(config), _) => {
                let mut both = serde_json::json!(config);
                both["pushNotificationConfig"] = both.clone();
                both.serialize(serializer)
            }
            (Answer::Webhook(config), Old) => V03(config).serialize(serializer),
            (Answer::Webhooks(configs), V1) => {
                PushConfigList { configs: configs.clone(), next_page_token: String::new() }
                    .serialize(serializer)
            }
            (Answer::Webhooks(configs), Old) => V03(&configs[..]).serialize(serializer),
            (Answer::Deleted, V1) => serde_json::Map::new().serialize(serializer),
            (Answer::Deleted, Old) => serializer.serialize_unit(),
            (Answer::Card(card), V1) => {
                domain::card::without_v03(card.clone()).serialize(serializer)
            }
            (Answer::Card(card), Old) => card.serialize(serializer),
        }
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("maps have string keys")
}
