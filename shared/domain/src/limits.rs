//! Fixed limits and periods. The ones that an operator can set are in [`crate::config`].

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;
pub const HOUR_MS: u64 = 3_600_000;
pub const DAY_MS: u64 = 24 * HOUR_MS;
/// The default of `auditDays`.
pub const AUDIT_DAYS: u64 = 400;

pub const REQUEST_BYTES: usize = MIB;
/// Requests in one JSON-RPC batch.
pub const BATCH_ENTRIES: usize = 30;
/// For a batch or a page of tasks. A single task is always returned whole.
pub const RESPONSE_BYTES: usize = MIB;
pub const MESSAGE_PARTS: usize = 1000;
/// A message's, a webhook's or a JSON-RPC request's id.
pub const ID_BYTES: usize = 256;
/// The text of one message, as an agent gets it.
pub const PROMPT_BYTES: usize = 64 * KIB;
/// All of a task's artifacts together.
pub const OUTPUT_BYTES: usize = 4 * MIB;
pub const OUTPUT_PARTS: usize = 10_000;
/// All that a task's log may hold: messages, progress, and output that was later replaced.
pub const LOG_BYTES: usize = 3 * OUTPUT_BYTES;
/// A backend's own words about a failure.
pub const CAUSE_BYTES: usize = 2 * KIB;
/// The reason that goes with a decision.
pub const REASON_CHARS: usize = 1000;
/// Polls of its own tasks that a peer may make for each other request. Frameworks poll twice a second.
pub const POLLS_PER_REQUEST: u64 = 20;
/// The earlier turns that go with a message, and their size.
pub const HISTORY_TURNS: usize = 50;
pub const HISTORY_BYTES: usize = 256 * KIB;
/// Most tasks have no more, and so are read in one query.
pub const COMMITS_READ_WITH_HEAD: usize = 16;
pub const QUEUED_PER_CONTEXT: usize = 100;
pub const WEBHOOKS_PER_TASK: usize = 10;
/// Gateways that one message may pass through.
pub const MAX_HOPS: u8 = 8;
/// The header in which they count.
pub const HOPS_HEADER: &str = "a2a-gateway-hops";
/// Leases on one task. Lambda's own loop detection is off for the worker.
pub const MAX_CLAIMS: u32 = 10_000;

/// The longest silence in a reply. The Python clients give up after 5 s.
pub const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// How long a connection to a backend may take. A call that lasts longer was not turned away.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a worker's lease lasts unless it is renewed.
pub const LEASE: Duration = Duration::from_secs(30);
pub const RENEW_AFTER: Duration = Duration::from_secs(15);
/// How long a woken worker gets to show up before the work counts as overdue.
pub const WAKE_GRACE: Duration = Duration::from_secs(5);
/// How often waiting work looks for itself, in case its wake-up was lost.
pub const RECHECK: Duration = Duration::from_secs(30);
/// The end of an invocation that a worker keeps for handing over.
pub const HANDOVER_MARGIN: Duration = Duration::from_secs(5);
/// A worker that was woken on time by another machine's clock is not early.
pub const CLOCK_SKEW: Duration = Duration::from_millis(250);
