use std::time::Duration;

use protocol::State;
use serde::{Deserialize, Serialize};

use crate::approval::Decision;
use crate::{AgentId, ContextId, Owner, Seq, Stamp, TaskId, TaskKey, Time};

/// A task's head: where it stands and what it is owed. What was said is in its [`crate::Log`].
///
/// It stays under 1 KB, which is one write unit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    pub id: TaskId,
    pub owner: Owner,
    pub context: ContextId,
    pub agent: AgentId,
    pub origin: Origin,
    /// Counts writes of the head.
    pub version: u64,
    /// The newest entry when the head was written. Output may have followed.
    pub seq: Seq,

    pub state: State,
    pub status_at: Time,
    /// The entry with the status's message, if it has one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub status_seq: Option<Seq>,

    pub created: Time,
    pub ends_by: Time,
    pub retention_ms: u64,
    pub timeout_ms: u64,

    pub phase: Phase,
    /// When to look at the task next if no worker holds it.
    pub wake_at: Time,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lease: Option<Lease>,
    /// The backend's id for the run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub run: Option<String>,
    /// Unset before the first attempt and while the task is paused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub run_deadline: Option<Time>,
    /// Failed attempts at the call or stop that is owed now.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempts: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub claims: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cancel_requested: bool,
    /// It is known to be first in its context.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_turn: bool,
    /// It has a place in the line of an agent with `maxConcurrentRuns`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_agent_line: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub webhooks: usize,
}

/// What the task remembers of the request that made it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Origin {
    /// The configuration that ingress used.
    pub revision: u64,
    /// Its sender reads the output in pieces, as they are made.
    #[serde(skip_serializing_if = "is_default")]
    pub streamed: bool,
    /// Its backend keeps no conversation, so the gateway stores this turn.
    #[serde(skip_serializing_if = "is_default")]
    pub keeps_history: bool,
    /// The gateway made up its context's id, so nothing came before it.
    #[serde(skip_serializing_if = "is_default")]
    pub opens_context: bool,
    /// It came by a slash name but in 1.0, as from OpenClaw.
    #[serde(skip_serializing_if = "is_default")]
    pub slash_in_v1: bool,
    /// It came in 0.3 with `acceptedOutputModes: ["application/json"]`, as from CrewAI.
    #[serde(skip_serializing_if = "is_default")]
    pub accepts_only_json: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub hops: u8,
    #[serde(skip_serializing_if = "is_default")]
    pub traceparent: Option<String>,
    /// The stamp of the context's line, if the task joined it alone. Leaving then needs no read.
    #[serde(skip_serializing_if = "is_default")]
    pub alone: Option<Stamp>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    /// The backend is owed a call: the start, or the reply to a pause.
    Ready(Option<Reply>),
    /// That call may have been made, so it is never made again.
    Calling(Option<Reply>),
    Running,
    Paused(Pause),
    /// The task has ended, but keeps its turn until its run is known to be stopped.
    Stopping,
    Settled,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub worker: Stamp,
    pub until: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub kind: PauseKind,
    /// The backend's own name for this pause.
    pub token: String,
    /// The run stays alive meanwhile, so ending the task takes a stop.
    pub live: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PauseKind {
    Question,
    Approval { id: String, deadline: Time },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub pause: Pause,
    pub answer: Answer,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Answer {
    /// The peer's newest message.
    Message,
    Decision(Decision),
}

impl Pause {
    /// Whether a worker stays with the run, to see the backend let the request lapse.
    pub fn needs_watching(&self) -> bool {
        self.live && self.kind != PauseKind::Question
    }
}

impl Task {
    pub fn key(&self) -> TaskKey {
        TaskKey { tenant: self.owner.tenant.clone(), id: self.id }
    }

    pub fn session(&self) -> String {
        self.owner.session(&self.agent, &self.context)
    }

    /// When the task is overdue unless something has happened to it. A settled one never is.
    pub fn due(&self) -> Option<Time> {
        (self.phase != Phase::Settled).then(|| self.lease.map_or(self.wake_at, |lease| lease.until))
    }

    pub fn is_overdue(&self, now: Time) -> bool {
        self.due().is_some_and(|due| due <= now)
    }

    pub fn is_held(&self, now: Time) -> bool {
        self.lease.is_some_and(|lease| now < lease.until)
    }

    /// When the task fails for lack of time.
    pub fn deadline(&self) -> Time {
        self.run_deadline.map_or(self.ends_by, |deadline| deadline.min(self.ends_by))
    }

    /// When every item of the task may be deleted, whatever happens to it.
    pub fn kept_until(&self) -> Time {
        self.ends_by + Duration::from_millis(self.retention_ms)
    }

    /// When the task starts to look missing.
    pub fn visible_until(&self) -> Time {
        let ended = if self.state.is_terminal() { self.status_at } else { self.ends_by };
        ended.min(self.ends_by) + Duration::from_millis(self.retention_ms)
    }

    pub fn pause(&self) -> Option<&Pause> {
        match &self.phase {
            Phase::Paused(pause) => Some(pause),
            _ => None,
        }
    }

    /// The id and deadline of the approval that waits for a decision.
    pub fn pending_approval(&self) -> Option<(&str, Time)> {
        match &self.pause()?.kind {
            PauseKind::Approval { id, deadline } if !self.cancel_requested => Some((id, *deadline)),
            _ => None,
        }
    }

    pub fn is_being_canceled(&self) -> bool {
        self.cancel_requested && !self.state.is_terminal()
    }

    pub fn has_open_question(&self) -> bool {
        self.pause().is_some_and(|pause| pause.kind == PauseKind::Question)
            && !self.cancel_requested
    }

    /// Whether the task settles if this attempt to stop its run is not confirmed either.
    pub fn is_on_last_stop(&self) -> bool {
        const ATTEMPTS: u32 = 5;
        self.phase == Phase::Stopping && self.attempts + 1 >= ATTEMPTS
    }

    /// Whether the backend may be holding a run for the task.
    pub fn may_be_alive(&self) -> bool {
        match &self.phase {
            Phase::Ready(None) | Phase::Settled => false,
            Phase::Ready(Some(Reply { pause, .. })) | Phase::Paused(pause) => pause.live,
            Phase::Calling(_) | Phase::Running | Phase::Stopping => true,
        }
    }
}
