//! Where each thing lives in the table. The template's IAM policies rely on these prefixes.

use domain::queue::QueueId;
use domain::token::Token;
use domain::{AgentId, Epoch, Owner, PeerName, Seq, SubjectId, TaskId, TaskKey, Tenant};

use crate::ports::table::ItemKey;

/// Enough for the due index to take 10,000 tasks a second at 1,000 writes a second per key.
const DUE_SHARDS: u8 = 64;
/// Tasks that wait for a decision have a shard to themselves, which is also how they are listed.
pub(crate) const APPROVAL_SHARD: &str = "approval";
/// Sorts after a task's entries, so that one query reads the new ones and then the head.
pub(crate) const HEAD: &str = "head";
pub(crate) const BATCH: &str = "e/";
pub(crate) const WEBHOOK: &str = "push/";
pub(crate) const NOTIFICATION: &str = "notice";
pub(crate) const REMOVED_PEER: &str = "peer/";
/// Enough for a tenant's usage to take 10,000 tasks a second, at two write units each.
const USAGE_SHARDS: u8 = 32;
pub(crate) const CONFIGS: &str = "config";

fn key(pk: String, sk: impl ToString) -> ItemKey {
    ItemKey { pk, sk: sk.to_string() }
}

pub(crate) fn due_shard(task: TaskId) -> String {
    task.shard(DUE_SHARDS).to_string()
}

pub(crate) fn due_shards() -> impl Iterator<Item = String> {
    (0..DUE_SHARDS).map(|shard| shard.to_string()).chain([APPROVAL_SHARD.to_owned()])
}

pub(crate) fn task(task: &TaskKey) -> String {
    format!("task/{}/{}", task.tenant, task.id)
}

pub(crate) fn task_of(key: &ItemKey) -> Option<TaskKey> {
    let (tenant, id) = key.pk.strip_prefix("task/")?.split_once('/')?;
    Some(TaskKey { tenant: tenant.parse().ok()?, id: id.parse().ok()? })
}

pub(crate) fn head(of: &TaskKey) -> ItemKey {
    key(task(of), HEAD)
}

/// The batch of entries that starts at `seq`.
pub(crate) fn batch(of: &TaskKey, seq: Seq) -> ItemKey {
    key(task(of), format_args!("{BATCH}{seq:010}"))
}

/// The reverse of [`batch`].
pub(crate) fn seq_of(key: &ItemKey) -> Option<Seq> {
    key.sk.split('/').nth(1)?.parse().ok()
}

/// Each piece has a partition to itself, since one takes only 1,000 KB of writes a second.
pub(crate) fn piece(of: &TaskKey, digest: &str, index: usize) -> ItemKey {
    key(format!("{}/{digest}/{index}", task(of)), "piece")
}

/// A message that continued the task.
pub(crate) fn follow_up(of: &TaskKey, fingerprint: &str) -> ItemKey {
    key(task(of), format_args!("said/{fingerprint}"))
}

pub(crate) fn webhook(of: &TaskKey, id: &str) -> ItemKey {
    key(task(of), format_args!("{WEBHOOK}{}", &domain::digest(id)[..32]))
}

/// Makes the task's webhooks due, once it has left a queue. It is read with them.
pub(crate) fn webhook_reminder(of: &TaskKey) -> ItemKey {
    key(task(of), format_args!("{WEBHOOK}-"))
}

/// A task has one, since one approval is open at a time.
pub(crate) fn notification(of: &TaskKey) -> ItemKey {
    key(task(of), NOTIFICATION)
}

pub(crate) fn link(of: &TaskKey, secret: &Token) -> ItemKey {
    key(task(of), format_args!("link/{}", secret.digest()))
}

pub(crate) fn queue(id: &QueueId) -> String {
    match id {
        QueueId::Context(owner, context) => format!("context/{owner}/{context}"),
        QueueId::Agent(tenant, agent) => format!("agent/{tenant}/{agent}"),
    }
}

/// The reverse of [`queue`].
pub(crate) fn queue_of(key: &ItemKey) -> Option<QueueId> {
    match key.pk.split('/').collect::<Vec<_>>()[..] {
        ["context", tenant, peer, epoch, context] => {
            let mut parts = epoch.split('@');
            let owner = Owner {
                tenant: tenant.parse().ok()?,
                peer: peer.parse().ok()?,
                epoch: Epoch(u64::from_str_radix(parts.next()?, 16).ok()?),
                subject: parts.next().map(SubjectId::trusted),
            };
            Some(QueueId::Context(owner, context.parse().ok()?))
        }
        ["agent", tenant, agent] => Some(QueueId::Agent(tenant.parse().ok()?, agent.parse().ok()?)),
        _ => None,
    }
}

pub(crate) fn fingerprint(owner: &Owner, fingerprint: &str) -> ItemKey {
    key(format!("sent/{owner}/{fingerprint}"), "task")
}

pub(crate) fn history(tenant: &Tenant, session: &str) -> String {
    format!("history/{tenant}/{session}")
}

pub(crate) fn request_window(owner: &Owner) -> ItemKey {
    key(format!("rate/{}", owner.whole_peer()), "window")
}

pub(crate) fn poll_window(owner: &Owner) -> ItemKey {
    key(format!("rate/{}", owner.whole_peer()), "polls")
}

pub(crate) fn tickets(owner: &Owner) -> ItemKey {
    key(format!("rate/{}", owner.whole_peer()), "tickets")
}

pub(crate) fn task_budget(owner: &Owner) -> ItemKey {
    key(format!("rate/{}", owner.whole_peer()), "tasks")
}

pub(crate) fn waits(owner: &Owner) -> ItemKey {
    key(format!("waits/{}", owner.whole_peer()), "open")
}

/// All tenants share a partition, so that they can be listed.
pub(crate) fn config(tenant: &Tenant) -> ItemKey {
    key(CONFIGS.to_owned(), tenant)
}

pub(crate) fn retired(tenant: &Tenant) -> String {
    format!("retired/{tenant}")
}

pub(crate) fn retired_keys(tenant: &Tenant) -> ItemKey {
    key(retired(tenant), "keys")
}

pub(crate) fn removed_peer(Owner { tenant, peer, epoch, .. }: &Owner) -> ItemKey {
    key(retired(tenant), format_args!("{REMOVED_PEER}{peer}/{:x}", epoch.0))
}

/// An agent as it was before the apply with the revision `until`.
pub(crate) fn retired_agent(tenant: &Tenant, agent: &AgentId, until: u64) -> ItemKey {
    key(retired(tenant), format_args!("agent/{agent}/{until:020}"))
}

pub(crate) fn lock(tenant: &Tenant) -> ItemKey {
    key(format!("lock/{tenant}"), "apply")
}

pub(crate) fn peers(tenant: &Tenant) -> String {
    format!("peers/{tenant}")
}

pub(crate) fn peer(tenant: &Tenant, peer: &PeerName) -> ItemKey {
    key(peers(tenant), peer)
}

pub(crate) fn tokens(tenant: &Tenant) -> String {
    format!("tokens/{tenant}")
}

pub(crate) fn token(tenant: &Tenant, digest: &str) -> ItemKey {
    key(tokens(tenant), digest)
}

pub(crate) fn rescan_cursor(tenant: &Tenant) -> ItemKey {
    key(tokens(tenant), "rescan")
}

/// By its URL, so that another issuer under the same name never gets these keys.
pub(crate) fn issuer_keys(tenant: &Tenant, url: &url::Url) -> ItemKey {
    key(format!("issuers/{tenant}"), &domain::digest(domain::config::address(url))[..32])
}

pub(crate) fn cards(tenant: &Tenant) -> String {
    format!("cards/{tenant}")
}

pub(crate) fn audit(tenant: &Tenant) -> String {
    format!("audit/{tenant}")
}

/// The partition with all of a peer's usage.
pub(crate) fn usage(tenant: &Tenant, peer: &PeerName) -> String {
    let hash = u8::from_str_radix(&domain::digest(peer.as_str())[..2], 16).unwrap_or(0);
    format!("usage/{tenant}/{}", hash % USAGE_SHARDS)
}

pub(crate) fn usage_shards(tenant: &Tenant) -> Vec<String> {
    (0..USAGE_SHARDS).map(|shard| format!("usage/{tenant}/{shard}")).collect()
}
