//! The records of a task's head, its entries and its webhooks.

use domain::approval::{ApprovalEvent, Decider, Decision};
use domain::outline::{EntryKind, Outline};
use domain::output::Chunk;
use domain::queue::{Place, Slot};
use domain::usage::ModelTokens;
use domain::webhook::Webhook;
use domain::{
    AgentId, ApproverName, Cause, ContextId, Continuation, ContinuationKind, Entry, Epoch, Head,
    Lease, Log, LogEvent, Origin, Owner, Pace, Pause, PauseKind, PeerName, Phase, Seq, SubjectId,
    TaskId, Tenant, Time, WorkerId, WriteId,
};
use protocol::{Artifact, Dialect, Message, Metadata, Part, PushConfig, State};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{HasRecord, Stored, is_default, records};
use crate::store::record;

records! {
    Outline => OutlineRecord,
    Head => HeadRecord,
    Owner => OwnerRecord,
    Origin => OriginRecord,
    Pace => PaceRecord,
    Phase => PhaseRecord,
    Lease => LeaseRecord,
    Pause => PauseRecord,
    PauseKind => PauseKindRecord,
    Continuation => ContinuationRecord,
    ContinuationKind => ContinuationKindRecord,
    Entry => EntryRecord,
    LogEvent => EventRecord,
    Chunk => ChunkRecord,
    Cause => CauseRecord,
    ApprovalEvent => ApprovalRecord,
    Decision => DecisionRecord,
    Decider => DeciderRecord,
    Webhook => WebhookRecord,
}

/// Not in the table, but in a job.
#[derive(Serialize, Deserialize)]
struct LogRecord<H, E> {
    head: H,
    write: WriteId,
    entries: E,
}

impl HasRecord for Log {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (head, entries) = (Stored(&self.head), Stored(&self.entries));
        LogRecord { head, write: self.write, entries }.serialize(serializer)
    }

    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let LogRecord { head: Stored(head), write, entries: Stored(entries) } =
            LogRecord::deserialize(deserializer)?;
        Ok(Self::new(head, write, entries))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Head", rename_all = "camelCase")]
struct HeadRecord {
    id: TaskId,
    #[serde(with = "record")]
    owner: Owner,
    #[serde(with = "record")]
    context: ContextId,
    #[serde(with = "record")]
    agent: AgentId,
    #[serde(with = "record")]
    origin: Origin,
    version: u64,
    seq: Seq,
    #[serde(with = "record")]
    state: State,
    #[serde(with = "record")]
    status_at: Time,
    #[serde(default, skip_serializing_if = "is_default")]
    status_seq: Option<Seq>,
    #[serde(with = "record")]
    created: Time,
    #[serde(with = "record")]
    ends_by: Time,
    retention_ms: u64,
    #[serde(default = "usual_audit_days", skip_serializing_if = "is_usual_audit_days")]
    audit_days: u64,
    timeout_ms: u64,
    #[serde(with = "record")]
    phase: Phase,
    #[serde(with = "record")]
    wake_at: Time,
    #[serde(with = "record", default, skip_serializing_if = "is_default")]
    lease: Option<Lease>,
    #[serde(default, skip_serializing_if = "is_default")]
    run: Option<String>,
    #[serde(with = "record", default, skip_serializing_if = "is_default")]
    run_deadline: Option<Time>,
    #[serde(default, skip_serializing_if = "is_default")]
    attempts: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    claims: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    cancel_requested: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    ticket: u64,
    #[serde(with = "record", default = "in_line")]
    in_context: Place,
    #[serde(with = "record", alias = "inAgentLine", default, skip_serializing_if = "is_default")]
    at_agent: Place,
    #[serde(default, skip_serializing_if = "is_default")]
    outages: u32,
    #[serde(default, rename = "turn", skip_serializing_if = "is_default")]
    unrecorded_turn: Option<TaskId>,
    #[serde(default, skip_serializing_if = "is_default")]
    webhooks: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    tokens: Option<ModelTokens>,
    #[serde(default, skip_serializing_if = "is_default")]
    estimated_tokens: u64,
    #[serde(with = "record", default, skip_serializing_if = "is_default")]
    started_at: Option<Time>,
}

fn usual_audit_days() -> u64 {
    400
}

fn is_usual_audit_days(days: &u64) -> bool {
    *days == usual_audit_days()
}

/// Format 1 did not say so, since every unfinished task was in its context's line.
fn in_line() -> Place {
    Place::InLine
}

/// `null`, `"waiting"`, `"alone"`, a slot's index and turn, or `true` for a line.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum PlaceRecord {
    Outside,
    Named(String),
    Holding(usize, u64),
    InLine(bool),
}

impl HasRecord for Place {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let record = match *self {
            Self::Outside => PlaceRecord::Outside,
            Self::Waiting => PlaceRecord::Named("waiting".to_owned()),
            Self::Alone => PlaceRecord::Named("alone".to_owned()),
            Self::Holding(Slot { index, turn }) => PlaceRecord::Holding(index, turn),
            Self::InLine => PlaceRecord::InLine(true),
        };
        record.serialize(serializer)
    }

    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match PlaceRecord::deserialize(deserializer)? {
            PlaceRecord::Outside | PlaceRecord::InLine(false) => Self::Outside,
            PlaceRecord::Named(name) if name == "alone" => Self::Alone,
            PlaceRecord::Named(_) => Self::Waiting,
            PlaceRecord::Holding(index, turn) => Self::Holding(Slot { index, turn }),
            PlaceRecord::InLine(true) => Self::InLine,
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Pace", rename_all = "camelCase")]
enum PaceRecord {
    Unread,
    Polled,
    Followed,
}

/// The pace of a task of an earlier format. No reader raises it, which would store the head in a
/// format that the task's worker may not read.
fn followed() -> Pace {
    Pace::Followed
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Outline")]
struct OutlineRecord {
    size: usize,
    status: Seq,
    said: Seq,
    #[serde(default, skip_serializing_if = "is_default")]
    notes: Seq,
    #[serde(rename = "output", default, skip_serializing_if = "is_default")]
    first_output: Seq,
    #[serde(default, skip_serializing_if = "is_default")]
    complete: Seq,
    #[serde(rename = "mixed", default, skip_serializing_if = "is_default")]
    has_mixed_output: bool,
    #[serde(rename = "inner", default, skip_serializing_if = "is_default")]
    has_inner_output: bool,
    #[serde(rename = "approvals", default, skip_serializing_if = "is_default")]
    has_approvals: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Owner")]
struct OwnerRecord {
    #[serde(with = "record")]
    tenant: Tenant,
    #[serde(with = "record")]
    peer: PeerName,
    epoch: Epoch,
    #[serde(default, skip_serializing_if = "is_default")]
    subject: Option<SubjectId>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Origin", rename_all = "camelCase")]
struct OriginRecord {
    #[serde(default)]
    revision: u64,
    #[serde(with = "record", default = "followed")]
    pace: Pace,
    #[serde(default, skip_serializing_if = "is_default")]
    keeps_history: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    opens_context: bool,
    #[serde(default, rename = "slashInV1", skip_serializing_if = "is_default")]
    has_v03_name_in_v1: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    accepts_only_json: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    hops: u8,
    #[serde(default, skip_serializing_if = "is_default")]
    traceparent: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    subject: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Phase", rename_all = "camelCase")]
enum PhaseRecord {
    Ready(#[serde(with = "record")] Option<Continuation>),
    Calling(#[serde(with = "record")] Option<Continuation>),
    Running,
    Paused(#[serde(with = "record")] Pause),
    Stopping,
    Settled,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Lease")]
struct LeaseRecord {
    worker: WorkerId,
    #[serde(with = "record")]
    until: Time,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Pause")]
struct PauseRecord {
    #[serde(with = "record")]
    kind: PauseKind,
    #[serde(rename = "token")]
    handle: String,
    live: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "PauseKind", rename_all = "camelCase")]
enum PauseKindRecord {
    Question,
    Approval {
        id: String,
        #[serde(with = "record")]
        deadline: Time,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Continuation")]
struct ContinuationRecord {
    #[serde(with = "record")]
    pause: Pause,
    #[serde(rename = "answer", with = "record")]
    kind: ContinuationKind,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ContinuationKind", rename_all = "camelCase")]
enum ContinuationKindRecord {
    Message,
    Decision(#[serde(with = "record")] Decision),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Entry", rename_all = "camelCase")]
struct EntryRecord {
    #[serde(with = "record")]
    at: Time,
    #[serde(with = "record")]
    event: LogEvent,
    #[serde(with = "record", default, skip_serializing_if = "is_default")]
    request_metadata: Metadata,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "LogEvent", rename_all = "camelCase")]
enum EventRecord {
    Message(#[serde(with = "record")] Message),
    Notes(#[serde(with = "record")] Metadata),
    Status {
        #[serde(with = "record")]
        state: State,
        #[serde(with = "record", default, skip_serializing_if = "is_default")]
        parts: Vec<Part>,
        #[serde(with = "record", default, skip_serializing_if = "is_default")]
        cause: Option<Box<Cause>>,
    },
    Output(#[serde(with = "record")] Chunk),
    Approval(#[serde(with = "record")] ApprovalEvent),
    Fence(String),
    #[serde(skip)]
    Unread(Option<EntryKind>),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Chunk")]
struct ChunkRecord {
    #[serde(with = "record")]
    artifact: Artifact,
    append: bool,
    last: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    inner: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Cause")]
struct CauseRecord {
    #[serde(default, skip_serializing_if = "is_default")]
    status: Option<u16>,
    #[serde(default, skip_serializing_if = "is_default")]
    code: Option<String>,
    message: String,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ApprovalEvent", rename_all = "camelCase")]
enum ApprovalRecord {
    Asked {
        id: String,
        #[serde(with = "record")]
        parts: Vec<Part>,
        #[serde(with = "record")]
        deadline: Time,
    },
    Decided {
        id: String,
        #[serde(with = "record")]
        decision: Decision,
        #[serde(with = "record")]
        by: Decider,
        #[serde(default, skip_serializing_if = "is_default")]
        expired: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        reason: Option<String>,
    },
    Lapsed {
        id: String,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Decision", rename_all = "camelCase")]
enum DecisionRecord {
    Approve,
    Deny,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Decider", rename_all = "camelCase")]
enum DeciderRecord {
    Operator(String),
    Approver(ApproverName),
    Peer(#[serde(with = "record")] PeerName),
    Deadline,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Webhook", rename_all = "camelCase")]
struct WebhookRecord {
    #[serde(with = "record")]
    config: PushConfig,
    #[serde(with = "record")]
    dialect: Dialect,
    #[serde(default, rename = "asksForTokens", skip_serializing_if = "is_default")]
    wants_chunks: bool,
    delivered: Seq,
    failures: u32,
    #[serde(with = "record")]
    lease: Option<Lease>,
    #[serde(with = "record")]
    wake_at: Option<Time>,
    given_up: bool,
}
