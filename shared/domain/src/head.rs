//! A task's head, and what can be read off it.

use std::time::Duration;

use protocol::State;

use crate::approval::Decision;
use crate::limits::{LEASE, RENEW_AFTER, WAKE_GRACE};
use crate::queue::Place;
use crate::usage::ModelTokens;
use crate::{AgentId, ContextId, Owner, Seq, TaskId, TaskKey, Time, WorkerId};

/// A task's head: where it stands and what it is owed. What was said is in its [`crate::Log`].
///
/// It stays under 1 KB, which is one write unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Head {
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
    pub status_seq: Option<Seq>,

    pub created: Time,
    /// When it fails for its age, whatever it waits for.
    pub ends_by: Time,
    pub retention_ms: u64,
    /// How long its usage and its records in the audit are kept.
    pub audit_days: u64,
    pub timeout_ms: u64,

    pub phase: Phase,
    /// When to look at the task next if no worker holds it.
    pub wake_at: Time,
    pub lease: Option<Lease>,
    /// The backend's id for the run.
    pub run: Option<String>,
    /// Unset before the first attempt and while the task is paused.
    pub run_deadline: Option<Time>,
    /// Failed attempts at the call or stop that is owed now.
    pub attempts: u32,
    /// How many leases have been taken on it.
    pub claims: u32,
    pub cancel_requested: bool,
    /// Orders it among its peer's waiting tasks. It is 0 if the task did not expect to wait.
    pub ticket: u64,
    pub in_context: Place,
    pub at_agent: Place,
    /// How many tasks in a row before it in a queue, or up to it once it has ended, failed because
    /// the agent was down.
    pub outages: u32,
    /// A completed task of its context, perhaps this one, whose turn is not yet in the history.
    /// Most contexts never get another task, so it is the next one that copies a turn there.
    pub unrecorded_turn: Option<TaskId>,
    /// How many are registered.
    pub webhooks: usize,
    /// What its backend has reported, up to its newest pause or its end.
    pub tokens: Option<ModelTokens>,
    /// By its output, for a run that was cut off before its backend could report. Otherwise a peer
    /// could read an answer and cancel it, and never reach its budget.
    pub estimated_tokens: u64,
    /// When its backend was first called. Only a task in a trace stores that.
    pub started_at: Option<Time>,
}

/// What the task remembers of the request that made it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    /// The configuration whose agent it is for: that of its acceptance, and then of its start.
    pub revision: u64,
    /// What its sender needs, or a later reader that needs more.
    pub pace: Pace,
    /// Its backend keeps no conversation, so the gateway stores this turn.
    pub keeps_history: bool,
    /// The gateway made up its context's id, so nothing came before it.
    pub opens_context: bool,
    /// It came in 1.0 but by a method name of 0.3, such as `message/send`, as from OpenClaw.
    pub has_v03_name_in_v1: bool,
    /// It came in 0.3 with `acceptedOutputModes: ["application/json"]`, as from CrewAI.
    pub accepts_only_json: bool,
    /// The gateways that it passed before this one.
    pub hops: u8,
    /// With traces on, that of the call's own span. Otherwise the caller's.
    pub traceparent: Option<String>,
    /// The `sub` of the JWT that it came with.
    pub subject: Option<String>,
}

/// How often unfinished output is stored, which depends on who reads it.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Pace {
    /// Nobody reads it before it is complete.
    #[default]
    Unread,
    /// A peer polls for it.
    Polled,
    /// A stream or the operator follows it as it is made.
    Followed,
}

/// What the gateway owes the backend. A peer sees only [`Head::state`].
#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// The backend is owed a call: the start, or the continuation of a pause.
    Ready(Option<Continuation>),
    /// That call may have been made, so it is never made again.
    Calling(Option<Continuation>),
    /// The run's id is stored, so any worker can follow it.
    Running,
    Paused(Pause),
    /// The task has ended, but keeps its place in its queues until its run is known to be stopped.
    Stopping,
    /// Nothing more is owed.
    Settled,
}

/// One worker's sole right to work on a task or a webhook.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lease {
    pub worker: WorkerId,
    pub until: Time,
}

/// What a run waits for.
#[derive(Clone, Debug, PartialEq)]
pub struct Pause {
    pub kind: PauseKind,
    /// The backend's own name for this pause.
    pub handle: String,
    /// The run stays alive meanwhile, so ending the task takes a stop.
    pub live: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PauseKind {
    Question,
    Approval { id: String, deadline: Time },
}

/// The answer or decision with which a paused run is to go on. It is stored, and not yet delivered.
#[derive(Clone, Debug, PartialEq)]
pub struct Continuation {
    pub pause: Pause,
    pub kind: ContinuationKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ContinuationKind {
    /// The peer's newest message.
    Message,
    Decision(Decision),
}

/// Where a cancel that was requested stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CancelOutcome {
    /// The run has not stopped yet.
    Pending,
    Canceled,
    /// The task completed or failed first.
    EndedOtherwise,
    /// The backend will not stop the run.
    Declined,
}

impl Pause {
    /// Whether a worker stays with the run, to see the backend let the request lapse.
    pub fn needs_watching(&self) -> bool {
        self.live && self.kind != PauseKind::Question
    }
}

impl Head {
    pub fn key(&self) -> TaskKey {
        TaskKey { tenant: self.owner.tenant.clone(), id: self.id }
    }

    /// See [`Owner::session`].
    pub fn session(&self) -> String {
        self.owner.session(&self.agent, &self.context)
    }

    /// When the task is overdue unless something has happened to it. A settled one never is.
    pub fn due(&self) -> Option<Time> {
        (self.phase != Phase::Settled).then(|| self.lease.map_or(self.wake_at, |lease| lease.until))
    }

    /// [`Self::due`], for the sweep. Moving a task in its index takes two writes, so a new task
    /// keeps one time there until its first lease is renewed. If that is early, a worker only looks.
    pub fn swept_at(&self) -> Option<Time> {
        let first_wake = self.created + WAKE_GRACE;
        let is_new = |due| self.wake_at == first_wake && due <= first_wake + LEASE;
        self.due().map(|due| if is_new(due) { first_wake + RENEW_AFTER } else { due })
    }

    pub fn is_overdue(&self, now: Time) -> bool {
        self.due().is_some_and(|due| due <= now)
    }

    /// Whether a worker could take the lease: something is owed, and no lease is in force.
    pub fn may_be_claimed(&self, now: Time) -> bool {
        self.phase != Phase::Settled && !self.is_held(now)
    }

    /// Whether a lease is in force.
    pub fn is_held(&self, now: Time) -> bool {
        self.lease.is_some_and(|lease| now < lease.until)
    }

    /// Whether the lease is `worker`'s. Even an expired one is, until another worker takes it.
    pub fn is_held_by(&self, worker: WorkerId) -> bool {
        self.lease.is_some_and(|lease| lease.worker == worker)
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

    /// The id and deadline of the approval that the run is paused for.
    pub fn open_approval(&self) -> Option<(&str, Time)> {
        match &self.pause()?.kind {
            PauseKind::Approval { id, deadline } => Some((id, *deadline)),
            PauseKind::Question => None,
        }
    }

    /// The same, if it can be decided: no cancel has been requested.
    pub fn pending_approval(&self) -> Option<(&str, Time)> {
        self.open_approval().filter(|_| !self.cancel_requested)
    }

    /// What has become of a cancel that was requested.
    pub fn cancel_outcome(&self) -> CancelOutcome {
        match self.state {
            State::Canceled => CancelOutcome::Canceled,
            state if state.is_terminal() => CancelOutcome::EndedOtherwise,
            _ if self.cancel_requested => CancelOutcome::Pending,
            _ => CancelOutcome::Declined,
        }
    }

    /// Whether it waits for an answer, and no cancel has been requested.
    pub fn has_open_question(&self) -> bool {
        self.pause().is_some_and(|pause| pause.kind == PauseKind::Question)
            && !self.cancel_requested
    }

    /// Whether the task settles if this attempt to stop its run is not confirmed either.
    pub fn is_on_last_stop(&self) -> bool {
        const ATTEMPTS: u32 = 5;
        self.phase == Phase::Stopping && self.attempts + 1 >= ATTEMPTS
    }

    /// Whether output may yet come, and be stored less often than a reader at `pace` needs.
    pub fn is_slower_than(&self, pace: Pace) -> bool {
        self.origin.pace < pace && !self.state.is_terminal()
    }

    /// Whether its agent may have heard of it.
    pub fn has_begun(&self) -> bool {
        self.phase != Phase::Ready(None)
    }

    /// Whether the call that is owed carries a message of the peer's. Such a call waits for its
    /// turn, and needs the peer's grant. A decision needs neither.
    pub fn owes_message(&self) -> bool {
        matches!(
            self.phase,
            Phase::Ready(None | Some(Continuation { kind: ContinuationKind::Message, .. }))
        )
    }

    /// Whether the backend may be holding a run for the task.
    pub fn may_be_alive(&self) -> bool {
        match &self.phase {
            Phase::Ready(None) | Phase::Settled => false,
            Phase::Ready(Some(Continuation { pause, .. })) | Phase::Paused(pause) => pause.live,
            Phase::Calling(_) | Phase::Running | Phase::Stopping => true,
        }
    }
}
