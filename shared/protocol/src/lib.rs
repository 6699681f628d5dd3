//! A2A on the wire.
//!
//! One set of types reads both dialects and writes 1.0; [`v03`] holds the views that write 0.3.

mod error;
mod json;
mod lenient;
mod message;
mod part;
mod push;
mod request;
mod task;
mod time;
pub mod v03;

#[cfg(test)]
mod tests;

pub use error::{Error, ErrorKind};
pub use json::{Json, Metadata, decode};
pub use lenient::present;
pub use message::{Message, Role};
pub use part::{Content, Part};
pub use push::{Authentication, NestedPushConfig, PushConfig, PushConfigList, PushConfigRef};
pub use request::{ListTasks, Method, SendConfiguration, SendMessage, TaskList, TaskQuery};
pub use task::{Artifact, ArtifactUpdate, State, Status, StatusUpdate, StreamEvent, Task};
pub use time::Time;

/// The version of the protocol that a reply is written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Dialect {
    #[serde(rename = "1.0")]
    V1,
    #[serde(rename = "0.3")]
    V03,
}

impl Dialect {
    /// Reads an `A2A-Version` value, of which only major.minor counts (spec §3.6).
    pub fn of_version(version: &str) -> Result<Option<Self>, Error> {
        let mut numbers = version.trim().split('.');
        match (numbers.next(), numbers.next()) {
            (Some(""), None) => Ok(None),
            (Some("1"), Some("0") | None) => Ok(Some(Self::V1)),
            (Some("0"), Some("3")) => Ok(Some(Self::V03)),
            _ => Err(ErrorKind::VersionNotSupported.because("A2A-Version must be 1.0 or 0.3")),
        }
    }
}
