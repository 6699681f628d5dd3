//! The parameters of the calls.

use prost_types::{Struct, Timestamp};

use super::{Message, PushConfig};

/// The request for the extended card, and how all others but one begin.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct TenantOnly {
    #[prost(string, tag = "1")]
    pub(crate) tenant: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct SendMessage {
    #[prost(message, optional, tag = "2")]
    pub(crate) message: Option<Message>,
    #[prost(message, optional, tag = "3")]
    pub(crate) configuration: Option<SendConfiguration>,
    #[prost(message, optional, tag = "4")]
    pub(crate) metadata: Option<Struct>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct SendConfiguration {
    #[prost(message, optional, tag = "2")]
    pub(crate) push_config: Option<PushConfig>,
    #[prost(int32, optional, tag = "3")]
    pub(crate) history_length: Option<i32>,
    #[prost(bool, tag = "4")]
    pub(crate) return_immediately: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct TaskQuery {
    #[prost(string, tag = "2")]
    pub(crate) id: String,
    #[prost(int32, optional, tag = "3")]
    pub(crate) history_length: Option<i32>,
}

/// For a cancel or a subscription.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct TaskRef {
    #[prost(string, tag = "2")]
    pub(crate) id: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct ListTasks {
    #[prost(string, tag = "2")]
    pub(crate) context_id: String,
    #[prost(int32, tag = "3")]
    pub(crate) status: i32,
    #[prost(int32, optional, tag = "4")]
    pub(crate) page_size: Option<i32>,
    #[prost(string, tag = "5")]
    pub(crate) page_token: String,
    #[prost(int32, optional, tag = "6")]
    pub(crate) history_length: Option<i32>,
    #[prost(message, optional, tag = "7")]
    pub(crate) status_timestamp_after: Option<Timestamp>,
    #[prost(bool, tag = "8")]
    pub(crate) include_artifacts: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct PushConfigRef {
    #[prost(string, tag = "2")]
    pub(crate) task_id: String,
    #[prost(string, tag = "3")]
    pub(crate) id: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct ListPushConfigs {
    #[prost(string, tag = "1")]
    pub(crate) task_id: String,
    #[prost(string, tag = "4")]
    pub(crate) tenant: String,
}
