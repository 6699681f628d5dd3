//! The names and ids of things, each with a type of its own.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

/// A checked string. None of them can hold `/`, so they join into keys without escaping.
macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $valid:expr, $rule:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            /// Takes a stored name as it is, so that a stricter rule strands no record.
            pub fn trusted(text: String) -> Self {
                Self(text)
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = &'static str;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                if $valid(text.as_bytes()) { Ok(Self(text)) } else { Err($rule) }
            }
        }

        impl FromStr for $name {
            type Err = &'static str;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

const NAME_RULE: &str =
    "use 1 to 64 lower-case letters, digits and ._-, starting with a letter or digit";

fn is_name(text: &[u8]) -> bool {
    let plain = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    text.len() <= 64
        && text.first().is_some_and(plain)
        && text.iter().all(|byte| plain(byte) || b"._-".contains(byte))
}

fn is_context(text: &[u8]) -> bool {
    (1..=128).contains(&text.len())
        && text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._:-".contains(byte))
}

name!(
    /// One set of agents and peers, kept apart from all others.
    Tenant,
    is_name,
    NAME_RULE
);
name!(PeerName, is_name, NAME_RULE);
name!(AgentId, is_name, NAME_RULE);
name!(IssuerName, is_name, NAME_RULE);
name!(ApproverName, is_name, NAME_RULE);
name!(
    /// A conversation. Case matters.
    ContextId,
    is_context,
    "use 1 to 128 letters, digits and ._:-"
);

impl Default for Tenant {
    fn default() -> Self {
        Self("default".to_owned())
    }
}

impl ContextId {
    /// For a message that names no context.
    pub fn opened_by(task: TaskId) -> Self {
        Self(format!("ctx-{task}"))
    }

    /// The reverse of [`Self::opened_by`]. A peer can make up such an id, so the task may not exist.
    pub fn opener(&self) -> Option<TaskId> {
        self.0.strip_prefix("ctx-")?.parse().ok()
    }

    /// For a caller that starts a conversation.
    pub fn generated(random: u128) -> Self {
        Self(TaskId::generated(random).to_string())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskId(Uuid);

impl TaskId {
    pub fn generated(random: u128) -> Self {
        Self(uuid::Builder::from_random_bytes(random.to_be_bytes()).into_uuid())
    }

    /// For a write that must be known again from the task alone.
    pub fn as_write(self) -> WriteId {
        WriteId(self.0.as_u128() as u64 & ((1 << 53) - 1))
    }

    /// Spreads tasks evenly over `0..shards`.
    pub fn shard(self, shards: u8) -> u8 {
        self.0.as_bytes()[0] % shards
    }
}

impl FromStr for TaskId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self).map_err(|_| "a task id is a UUID")
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// All that is needed to find a task.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskKey {
    pub tenant: Tenant,
    pub id: TaskId,
}

/// A random number that tells one write from any other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteId(pub u64);

/// A random number that a worker draws each time that it takes a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerId(pub u64);

/// A random number that is drawn when a peer is added, so that a namesake inherits nothing.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct Epoch(pub u64);

/// One `sub` of one issuer, as a digest that fits in a key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SubjectId(String);

impl SubjectId {
    /// Another issuer's subject of the same name is someone else.
    pub fn of(issuer: &str, subject: &str) -> Self {
        Self(digest(format!("{issuer} {subject}"))[..32].to_owned())
    }

    /// The reverse of its `Display`.
    pub fn trusted(digest: &str) -> Self {
        Self(digest.to_owned())
    }
}

impl fmt::Display for SubjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whom a task belongs to: a peer, or one subject of a peer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub tenant: Tenant,
    pub peer: PeerName,
    pub epoch: Epoch,
    /// Unset for the holder of the peer's static token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<SubjectId>,
}

impl Owner {
    /// The key of a backend session: a lower-case hash, since some backends fold case.
    pub fn session(&self, agent: &AgentId, context: &ContextId) -> String {
        digest(format!("{self}/{agent}/{context}"))[..32].to_owned()
    }

    /// For what all subjects of a peer share, which is its limits.
    pub fn whole_peer(&self) -> Self {
        Self { subject: None, ..self.clone() }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{:x}", self.tenant, self.peer, self.epoch.0)?;
        self.subject.iter().try_for_each(|subject| write!(f, "@{subject}"))
    }
}

/// SHA-256 in lower-case hex.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}
