//! The tasks of all peers: list, read, cancel, and decide their approvals.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use domain::approval::{self, Approval, ApprovalState, Verdict};
use domain::config::Peer;
use domain::outline::Need;
use domain::queue::QueueId;
use domain::trace::SpanContext;
use domain::{CancelOutcome, ContextId, Head, Log, Owner, Pace, PeerName, TaskId, TaskKey, Tenant};

use super::{ControlError, Operator, refuse, several_at_once};
use crate::follow::{CANCEL_WAIT, Interruption};
use crate::ports::Job;
use crate::store::{Filter, Listed, due_shards};
use crate::{Follower, Interest, ServiceError, UpdateError};

/// An index usually shows a write within a fraction of a second.
const INDEX_LAG: Duration = Duration::from_secs(1);

/// Which tasks to list.
pub struct TaskSelection {
    pub peer: Option<PeerName>,
    pub filter: Filter,
    /// Where the page before this one ended.
    pub before: Option<Listed>,
    pub limit: usize,
}

/// The approvals that wait for a decision.
pub struct WaitingApprovals {
    /// The tenant's own, each with its task, oldest first.
    pub here: Vec<(Head, Approval)>,
    /// How many each other tenant has.
    pub elsewhere: BTreeMap<Tenant, usize>,
}

impl Operator {
    /// A page of tasks, newest first, and where the next begins if there is one. It takes a few
    /// queries per peer, removed ones too, and then one read per task.
    pub async fn tasks(
        &self,
        wanted: &TaskSelection,
    ) -> Result<(Vec<Head>, Option<Listed>), ControlError> {
        let TaskSelection { peer, filter, before, limit } = wanted;
        let (store, now) = (&self.engine.store, self.engine.now());
        let owners = self.owners(peer.as_ref()).await?;
        let lists = owners
            .iter()
            .map(|it| store.listings.list_whole_peer(it, filter, *before, limit + 1, now));
        let mut listed = several_at_once(lists.collect::<Vec<_>>()).await?.concat();
        listed.sort_by(|a, b| b.cmp(a));
        let next = listed
            .get(..*limit)
            .filter(|page| page.len() < listed.len())
            .and_then(<[_]>::last)
            .copied();
        let keys: Vec<_> = listed.iter().take(*limit).map(|it| self.key(it.id)).collect();
        let heads = keys.iter().map(|key| store.tasks.head(key, now)).collect::<Vec<_>>();
        let heads = several_at_once(heads).await?.into_iter().flatten();
        Ok((heads.filter(|head| filter.still_matches(head, now)).collect(), next))
    }

    /// All who may have tasks, or those of them that have had this name.
    async fn owners(&self, name: Option<&PeerName>) -> Result<Vec<Owner>, ControlError> {
        let mut owners = self.engine.store.peers.removed(&self.tenant, self.engine.now()).await?;
        owners.retain(|it| name.is_none_or(|name| it.peer == *name));
        let peers = match name {
            None => self.peers().await?,
            Some(name) if owners.is_empty() => vec![self.peer(name).await?],
            Some(name) => Vec::from_iter(self.engine.store.peers.get(&self.tenant, name).await?),
        };
        owners.extend(peers.iter().map(|peer| peer.owner(&self.tenant)));
        Ok(owners)
    }

    /// The task that waits for an answer in one of a peer's contexts.
    pub async fn open_question(
        &self,
        peer: &Peer,
        context: &ContextId,
    ) -> Result<Option<Head>, ServiceError> {
        let queue = QueueId::Context(peer.owner(&self.tenant), context.clone());
        let state = self.engine.read_queue(&queue, 1).await?;
        let Some(id) = state.asking().or(state.holders().next()) else { return Ok(None) };
        let head = self.engine.store.tasks.head(&self.key(id), self.engine.now()).await?;
        Ok(head.filter(Head::has_open_question))
    }

    /// A task with all of its entries.
    pub async fn task(&self, id: TaskId) -> Result<Log, ControlError> {
        let mut log = self.open(id).await?;
        self.engine.fill(&mut log, Need::Everything).await?;
        Ok(log)
    }

    /// The same, for an operator who will follow its output as it is made.
    pub async fn task_to_follow(&self, id: TaskId) -> Result<Log, ControlError> {
        let mut log = self.task(id).await?;
        self.engine.raise_pace(&mut log, Pace::Followed).await;
        Ok(log)
    }

    /// Like any reader, this wakes the worker if the task is overdue.
    async fn open(&self, id: TaskId) -> Result<Log, ControlError> {
        let log = self.engine.open(&self.key(id)).await?;
        let Some(log) = log.filter(|log| self.engine.now() < log.head.visible_until()) else {
            return refuse(format!("tenant {} has no task {id}; it may have expired", self.tenant));
        };
        self.engine.wake_if_overdue(&log.head).await;
        Ok(log)
    }

    /// Succeeds once the task is canceled, which needs its run to have stopped.
    pub async fn cancel(&self, id: TaskId) -> Result<Head, ControlError> {
        let (log, config) = (self.open(id).await?, self.config().await?);
        let (by, now) = (self.decider().await?.to_string(), self.engine.now());
        let ends_here = !log.head.may_be_alive() && !log.head.state.is_terminal();
        let mut follower = Follower::new(&self.engine, log, Interest::Outcome, now);
        if let Some(Interruption::Store(error)) =
            follower.cancel(&config, Some(&by), now + CANCEL_WAIT).await?
        {
            return Err(error.into());
        }
        let head = follower.log.head;
        if ends_here && SpanContext::of_call(&head).is_some() {
            self.engine.wake(Job::Trace(head.key())).await;
        }
        match head.cancel_outcome() {
            CancelOutcome::Canceled => Ok(head),
            CancelOutcome::Pending => refuse(format!(
                "the agent has not stopped yet; the cancel stands, see `a2a-gateway tasks watch {id}`"
            )),
            CancelOutcome::EndedOtherwise | CancelOutcome::Declined => {
                refuse(format!("the run could not be stopped; the task is {}", head.state.name()))
            }
        }
    }

    pub async fn waiting_approvals(&self) -> Result<WaitingApprovals, ServiceError> {
        let mut keys = self.engine.store.listings.awaiting_approval().await?;
        let mut elsewhere = BTreeMap::new();
        for other in keys.extract_if(.., |it| it.tenant != self.tenant) {
            *elsewhere.entry(other.tenant).or_default() += 1;
        }
        let logs = keys.iter().map(|key| self.engine.with_approvals(key)).collect::<Vec<_>>();
        let logs = several_at_once(logs).await?.into_iter().flatten();
        let mut here: Vec<_> = logs
            .filter(|log| log.head.pending_approval().is_some())
            .filter_map(|log| log.approvals().pop().map(|approval| (log.head, approval)))
            .collect();
        here.sort_by_key(|(_, approval)| approval.asked_at);
        Ok(WaitingApprovals { here, elsewhere })
    }

    /// One approval, whether or not it still waits, with its task.
    pub async fn approval(&self, id: &str) -> Result<(Log, Approval), ControlError> {
        let unknown =
            || refuse(format!("there is no approval {id}; see `a2a-gateway approvals list`"));
        let Some(task) = approval::task_of(id) else { return unknown() };
        let mut log = self.open(task).await?;
        self.engine.fill(&mut log, Need::Approvals).await?;
        log.approval(id).map_or_else(unknown, |approval| Ok((log, approval)))
    }

    /// Decides an approval in the operator's name. The first decision wins.
    pub async fn decide(&self, verdict: &Verdict) -> Result<(Head, Approval), ControlError> {
        let id = &verdict.approval_id;
        let ((mut log, asked), by) = (self.approval(id).await?, self.decider().await?);
        let outcome = self.engine.update(&mut log, |draft| draft.decide(verdict, by.clone())).await;
        let approval = log.approval(id).unwrap_or(asked);
        match outcome {
            Ok(()) => Ok((log.head, approval)),
            Err(UpdateError::Service(error)) => Err(error.into()),
            Err(_) if approval.outcome == ApprovalState::Waiting => {
                refuse(format!("approval {id} is past its deadline, or its task is being canceled"))
            }
            Err(_) => refuse(format!(
                "approval {id} no longer waits: it is {}",
                approval.outcome_in_words()
            )),
        }
    }

    /// The tasks that are owed anything, those of removed peers too, as far as the index knows.
    pub(super) async fn unsettled(&self) -> Result<Vec<Head>, ServiceError> {
        let (store, shards) = (&self.engine.store, Vec::from_iter(due_shards()));
        let keys = shards.iter().map(|shard| store.listings.unsettled(shard));
        let mut keys = several_at_once(keys).await?.concat();
        keys.retain(|it| it.tenant == self.tenant);
        let heads =
            several_at_once(keys.iter().map(|key| store.tasks.head(key, self.engine.now())));
        Ok(heads.await?.into_iter().flatten().filter(|head| head.due().is_some()).collect())
    }

    pub(super) async fn let_index_catch_up(&self) {
        tokio::time::sleep(INDEX_LAG).await;
    }

    /// Cancels every task that has not ended, and warns of each that it cannot. It looks again
    /// until it finds no more, since sends may have been on their way.
    pub(super) async fn cancel_unfinished(&self) -> Result<(), ControlError> {
        let cancel = async |id| {
            // One that has ended meanwhile needs no warning.
            if let Err(error) = self.cancel(id).await
                && !self.open(id).await.is_ok_and(|log| log.head.state.is_terminal())
            {
                self.progress.warn(&format!("task {id} was not canceled: {error}"));
            }
            Ok::<_, ControlError>(())
        };
        let (mut tried, patience) = (BTreeSet::new(), self.engine.now() + CANCEL_WAIT);
        loop {
            self.let_index_catch_up().await;
            let mut tasks = self.unsettled().await?;
            let is_stopping = tasks.iter().any(|task| task.state.is_terminal());
            tasks.retain(|task| !task.state.is_terminal() && tried.insert(task.id));
            if tasks.is_empty() && !(is_stopping && self.engine.now() < patience) {
                return Ok(());
            }
            // Those that wait go first, or each would be woken, only to fail.
            tasks.sort_by_key(Head::has_begun);
            self.with_progress("Canceling tasks", tasks.iter().map(|task| cancel(task.id))).await?;
        }
    }

    fn key(&self, id: TaskId) -> TaskKey {
        TaskKey { tenant: self.tenant.clone(), id }
    }
}
