//! What each backend can do, known without connecting to it.

use protocol::{Content, Part};

use crate::config::BackendConfig;
use crate::text::media_type;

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

/// How a run is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopMethod {
    Never,
    ByHangingUp,
    ByRequest,
}

/// The file parts that a backend takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    /// Inline bytes of these media types. A URL is passed on only as text, or the backend would fetch it.
    Inline(&'static [&'static str]),
    Any,
}

/// What a backend can do. The worker asks it for nothing else.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub stop: StopMethod,
    /// Another worker can pick a run up by its id.
    pub rejoins: bool,
    /// A run can be stopped although its id never arrived.
    pub stops_without_id: bool,
    /// A paused run stays alive on the backend.
    pub run_survives_pause: bool,
    /// It keeps no conversation, so the gateway sends one.
    pub needs_history: bool,
    /// Its success counts without an answer, as for an agent that only acts.
    pub may_say_nothing: bool,
    /// It gets the message's and the request's metadata.
    pub takes_metadata: bool,
    /// It can say how many model tokens a run has used.
    pub reports_tokens: bool,
    pub files: Files,
}

impl BackendConfig {
    pub fn abilities(&self) -> Abilities {
        let plain = Abilities {
            stop: StopMethod::ByHangingUp,
            rejoins: false,
            stops_without_id: false,
            run_survives_pause: false,
            needs_history: false,
            may_say_nothing: false,
            takes_metadata: false,
            reports_tokens: true,
            files: Files::Inline(&[]),
        };
        let with_runs = Abilities { stop: StopMethod::ByRequest, rejoins: true, ..plain };
        let images = |taken: &bool| Files::Inline(if *taken { IMAGES } else { &[] });
        match self {
            Self::Echo | Self::Silent => {
                Abilities { reports_tokens: false, files: Files::Any, ..plain }
            }
            Self::OpenAi { images: taken, forward, body, .. } => Abilities {
                reports_tokens: body
                    .get("stream_options")
                    .is_none_or(|it| it["include_usage"] == true),
                needs_history: true,
                takes_metadata: forward.metadata,
                files: images(taken),
                ..plain
            },
            Self::Hermes { .. } => {
                Abilities { run_survives_pause: true, needs_history: true, ..with_runs }
            }
            Self::OpenClaw { .. } => Abilities { files: Files::Inline(OPENCLAW_FILES), ..plain },
            Self::LangGraph { images: taken, .. } => Abilities {
                stops_without_id: true,
                takes_metadata: true,
                files: images(taken),
                ..with_runs
            },
            Self::CrewAi { .. } => {
                Abilities { stop: StopMethod::Never, reports_tokens: false, ..with_runs }
            }
            Self::Lambda { .. } => Abilities {
                stop: StopMethod::Never,
                needs_history: true,
                may_say_nothing: true,
                takes_metadata: true,
                files: Files::Any,
                ..plain
            },
            Self::A2a { forward, .. } => Abilities {
                run_survives_pause: true,
                may_say_nothing: true,
                takes_metadata: forward.metadata,
                reports_tokens: false,
                files: Files::Any,
                ..with_runs
            },
        }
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
