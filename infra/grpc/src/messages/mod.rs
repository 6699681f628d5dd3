//! The messages of `lf.a2a.v1`, with the fields that the gateway reads or writes.
//!
//! They are declared here, so the build needs no protoc. An enum is its number, and
//! `tests/interop/test_grpc.py` holds every field against the official SDK's own definitions.

mod card;
mod content;
mod requests;

pub(crate) use self::card::AgentCard;
pub(crate) use self::content::{
    Artifact, ArtifactUpdate, Authentication, Content, Event, Message, Part, PushConfig,
    PushConfigList, Status, StatusUpdate, StreamResponse, Task, TaskList,
};
pub(crate) use self::requests::{
    ListPushConfigs, ListTasks, PushConfigRef, SendMessage, TaskQuery, TaskRef, TenantOnly,
};
