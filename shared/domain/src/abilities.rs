//! What each backend can do, known without connecting to it.

use protocol::{Content, Part};

use crate::AgentId;
use crate::config::{Backend, TenantConfig};

const IMAGES: &[&str] = &["image/png", "image/jpeg", "image/gif", "image/webp"];
const OPENCLAW_FILES: &[&str] = &[
    "image/png",
    "image/jpeg",
    "image/gif",
    "image/webp",
    "image/heic",
    "image/heif",
    "text/plain",
    "text/markdown",
    "text/html",
    "text/csv",
    "application/json",
    "application/pdf",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Never,
    ByHangingUp,
    ByRequest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    /// Inline bytes of these media types. A URL is passed on only as text, or the backend would fetch it.
    Inline(&'static [&'static str]),
    Any,
}

#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub stop: Stop,
    /// Another worker can pick a run up by its id.
    pub rejoins: bool,
    /// A run can be stopped although its id never arrived.
    pub stops_without_id: bool,
    /// A paused run stays alive on the backend.
    pub pauses_live: bool,
    /// It keeps no conversation, so the gateway sends one.
    pub needs_history: bool,
    /// Its success counts without an answer, as for an agent that only acts.
    pub may_say_nothing: bool,
    /// It gets the message's and the request's metadata.
    pub takes_metadata: bool,
    pub files: Files,
}

impl Backend {
    pub fn abilities(&self) -> Abilities {
        let plain = Abilities {
            stop: Stop::ByHangingUp,
            rejoins: false,
            stops_without_id: false,
            pauses_live: false,
            needs_history: false,
            may_say_nothing: false,
            takes_metadata: false,
            files: Files::Inline(&[]),
        };
        let with_runs = Abilities { stop: Stop::ByRequest, rejoins: true, ..plain };
        let images = |taken: &bool| Files::Inline(if *taken { IMAGES } else { &[] });
        match self {
            Self::Echo => Abilities { files: Files::Any, ..plain },
            Self::OpenAi { images: taken, forward, .. } => Abilities {
                needs_history: true,
                takes_metadata: forward.metadata,
                files: images(taken),
                ..plain
            },
            Self::Hermes { .. } => {
                Abilities { pauses_live: true, needs_history: true, ..with_runs }
            }
            Self::OpenClaw { .. } => Abilities { files: Files::Inline(OPENCLAW_FILES), ..plain },
            Self::LangGraph { images: taken, .. } => Abilities {
                stops_without_id: true,
                takes_metadata: true,
                files: images(taken),
                ..with_runs
            },
            Self::CrewAi { .. } => Abilities { stop: Stop::Never, ..with_runs },
            Self::Lambda { .. } => Abilities {
                stop: Stop::Never,
                needs_history: true,
                may_say_nothing: true,
                takes_metadata: true,
                files: Files::Any,
                ..plain
            },
            Self::A2a { forward, .. } => Abilities {
                pauses_live: true,
                may_say_nothing: true,
                takes_metadata: forward.metadata,
                files: Files::Any,
                ..with_runs
            },
        }
    }
}

impl TenantConfig {
    /// How an agent's runs are stopped. One that is no longer configured is left to the worker.
    pub fn stop_of(&self, agent: &AgentId) -> Stop {
        self.agents.get(agent).map_or(Stop::ByRequest, |agent| agent.backend.abilities().stop)
    }
}

impl Files {
    pub fn takes(self, file: &Part) -> bool {
        let Self::Inline(types) = self else { return true };
        matches!(file.content, Content::Raw(_)) && types.contains(&media_type(file).as_str())
    }

    pub fn media_types(self) -> &'static [&'static str] {
        match self {
            Self::Inline(types) => types,
            Self::Any => &["*/*"],
        }
    }
}

/// The file's media type, in lower case and without parameters.
pub fn media_type(file: &Part) -> String {
    let declared = file.media_type.as_deref().and_then(|full| full.split(';').next());
    declared.unwrap_or("application/octet-stream").trim().to_ascii_lowercase()
}
