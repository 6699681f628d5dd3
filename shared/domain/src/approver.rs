//! People who decide approvals by a link, and the notices that are owed when one waits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{TenantConfig, is_loopback};
use crate::limits::CLOCK_SKEW;
use crate::token::Token;
use crate::{AgentId, ApproverName, Head, Scope, TaskId, Tenant, Time};

/// Below `/a2a/`, which every host and proxy already sends to ingress.
const PAGE_PATH: &str = "/a2a/approvals/";
const LONGEST_RETRY: Duration = Duration::from_secs(120);

/// One entry under `approvers`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Approver {
    pub agents: BTreeSet<AgentId>,
    /// Names the secret with the URL that notices go to.
    pub key: String,
    /// The revision from which it has been as it is. Any change ends its links, and it gets new ones.
    pub since: u64,
}

/// The part of a link that follows its tenant. Only the secret's digest is stored.
pub struct Link {
    pub task: TaskId,
    pub secret: Token,
}

impl Link {
    pub fn generated(task: TaskId, random: [u128; 2]) -> Self {
        Self { task, secret: Token::new(&format!("{:032x}{:032x}", random[0], random[1])) }
    }

    /// The outer `None` is a path that is not the page's, and the inner one a damaged link.
    pub fn in_path(path: &str) -> Option<Option<Self>> {
        let link = path.strip_prefix(PAGE_PATH)?.split_once('/');
        Some(link.and_then(|(task, secret)| {
            Some(Self { task: task.parse().ok()?, secret: Token::new(secret) })
        }))
    }

    fn url(&self, task: &Head, config: &TenantConfig, own_url: &str) -> String {
        let base = base_url(&task.owner.tenant, config, own_url);
        format!("{base}{PAGE_PATH}{}/{}", self.task, self.secret.reveal())
    }

    /// What an approver is sent. It has only names that the operator chose: a request may hold
    /// secrets, and nothing that a peer or an agent wrote can then mention or link in a chat.
    pub fn notice(
        &self,
        task: &Head,
        to: &ApproverName,
        config: &TenantConfig,
        own_url: &str,
    ) -> String {
        let (agent, peer, url) = (&task.agent, &task.owner.peer, self.url(task, config, own_url));
        let deadline = task.open_approval().map(|(_, deadline)| deadline).unwrap_or_default();
        format!(
            "The agent {agent} asks for approval on a task of the peer {peer}. \
             Unless it is decided by {}, it is denied.\n\
             Whoever has this link can read the request and decide as {to}: {url}",
            deadline.to_the_minute()
        )
    }
}

/// Where a tenant's links lead: to the gateway's own URL. Nobody else can reach a loopback one, so
/// there `advertisedUrl` goes first.
pub fn base_url(tenant: &Tenant, config: &TenantConfig, own_url: &str) -> String {
    let scope = Scope { tenant: tenant.clone(), agent: None };
    match own_url.parse().is_ok_and(|url| !is_loopback(&url)) {
        true => scope.base_url(&TenantConfig::default(), own_url),
        false => scope.base_url(config, own_url),
    }
}

/// What a link is good for.
#[derive(Debug, Serialize, Deserialize)]
pub struct LinkGrant {
    pub approval: String,
    pub approver: ApproverName,
    /// [`Approver::since`], when the link was sent.
    pub since: u64,
}

impl LinkGrant {
    /// Whether its approver is still as it was.
    pub fn holds(&self, config: &TenantConfig) -> bool {
        config.enabled
            && config.approvers.get(&self.approver).is_some_and(|it| it.since == self.since)
    }
}

/// Who has yet to be told of one approval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Notification {
    pub approval: String,
    pub has_told_operator: bool,
    /// Each with its [`Approver::since`] of then.
    pub told: BTreeMap<ApproverName, u64>,
    pub failures: u32,
    /// The end of a worker's lease on it, or of the wait for a retry. Unset while nothing is owed.
    pub not_before: Option<Time>,
}

impl Notification {
    /// The approvers of the task's agent who have not had their notice.
    pub fn untold<'a>(
        &self,
        config: &'a TenantConfig,
        task: &Head,
    ) -> Vec<(&'a ApproverName, &'a Approver)> {
        let is_owed = |(name, it): &(&ApproverName, &Approver)| {
            it.agents.contains(&task.agent) && self.told.get(name) != Some(&it.since)
        };
        config.approvers.iter().filter(is_owed).collect()
    }

    pub fn owed_from(self, time: Time) -> Self {
        Self { not_before: Some(time), ..self }
    }

    /// Whether a worker may take it up.
    pub fn is_owed(&self, now: Time) -> bool {
        self.not_before.is_some_and(|time| time <= now + CLOCK_SKEW)
    }

    /// Returns how long to wait before the next try.
    pub fn failed(&mut self, now: Time) -> Duration {
        let delay = Duration::from_secs(1 << self.failures.min(10)).min(LONGEST_RETRY);
        (self.failures, self.not_before) = (self.failures + 1, Some(now + delay));
        delay
    }
}

#[test]
fn a_link_leads_to_the_gateways_own_url_unless_only_this_machine_can_reach_that() {
    let (task, link) =
        (crate::fixtures::new_log().head, Link::generated(TaskId::generated(1), [1, 2]));
    let advertised_url = "https://front.example".parse().ok();
    let config = TenantConfig { advertised_url, ..TenantConfig::default() };
    for (own, base) in [
        ("https://own.example/v1/", "https://own.example/v1"),
        ("http://127.0.0.1:8787", "https://front.example"),
    ] {
        let url = link.url(&task, &config, own);
        let read = Link::in_path(url.strip_prefix(base).unwrap()).flatten().unwrap();
        assert_eq!((read.task, read.secret.reveal()), (link.task, link.secret.reveal()));
    }
}
