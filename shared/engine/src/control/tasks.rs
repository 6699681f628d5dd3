//! The tasks of all peers: list, read, cancel, and decide their approvals.

use std::collections::BTreeSet;
use std::time::Duration;

use domain::approval::{self, Approval, ApprovalState, Decider, Decision, Verdict};
use domain::outline::Need;
use domain::{CancelOutcome, Head, Log, Pace, PeerName, TaskId, TaskKey};
use protocol::State;

use super::{ControlError, Operator, refuse, several_at_once};
use crate::follow::{CANCEL_WAIT, Interruption};
use crate::store::{Filter, due_shards};
use crate::{Follower, Interest, ServiceError, UpdateError};

/// An index usually shows a write within a fraction of a second.
const INDEX_LAG: Duration = Duration::from_secs(1);

/// Which tasks to list.
pub struct TaskSelection {
    pub peer: Option<PeerName>,
    pub state: Option<State>,
    pub limit: usize,
}

impl Operator {
    /// The newest first. It takes a few queries per peer, then one read per task.
    pub async fn tasks(&self, wanted: &TaskSelection) -> Result<Vec<Head>, ControlError> {
        let peers = match &wanted.peer {
            Some(name) => vec![self.peer(name).await?],
            None => self.peers().await?,
        };
        let (store, now) = (&self.engine.store, self.engine.now());
        let filter = Filter { state: wanted.state, ..Filter::default() };
        let owners: Vec<_> = peers.iter().map(|peer| peer.owner(&self.tenant)).collect();
        let lists =
            owners.iter().map(|it| store.listings.list_whole_peer(it, &filter, wanted.limit, now));
        let mut listed = several_at_once(lists.collect::<Vec<_>>()).await?.concat();
        listed.sort_by(|a, b| b.cmp(a));
        let keys: Vec<_> = listed.iter().take(wanted.limit).map(|it| self.key(it.id)).collect();
        let heads = keys.iter().map(|key| store.tasks.head(key, now)).collect::<Vec<_>>();
        let heads = several_at_once(heads).await?.into_iter().flatten();
        Ok(heads.filter(|head| filter.still_matches(head, now)).collect())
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
        let now = self.engine.now();
        let mut follower = Follower::new(&self.engine, log, Interest::Outcome, now);
        if let Some(Interruption::Store(error)) =
            follower.cancel(&config, now + CANCEL_WAIT).await?
        {
            return Err(error.into());
        }
        let head = follower.log.head;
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

    /// The approvals that wait for a decision, each with its task, oldest first.
    pub async fn waiting_approvals(&self) -> Result<Vec<(Head, Approval)>, ServiceError> {
        let keys = self.engine.store.listings.awaiting_approval(&self.tenant).await?;
        let logs = keys.iter().map(|key| self.engine.load(key)).collect::<Vec<_>>();
        let logs = several_at_once(logs).await?.into_iter().flatten();
        let mut waiting: Vec<_> = logs
            .filter(|log| log.head.pending_approval().is_some())
            .filter_map(|log| log.approvals().pop().map(|approval| (log.head, approval)))
            .collect();
        waiting.sort_by_key(|(_, approval)| approval.asked_at);
        Ok(waiting)
    }

    /// Decides an approval in the name of the operator `by`. The first decision wins.
    pub async fn decide(
        &self,
        id: &str,
        decision: Decision,
        by: &str,
    ) -> Result<(Head, Approval), ControlError> {
        let unknown =
            || refuse(format!("there is no approval {id}; see `a2a-gateway approvals list`"));
        let Some(task) = approval::task_of(id) else { return unknown() };
        let (mut log, verdict) = (self.task(task).await?, Verdict::new(id, decision));
        let outcome = self
            .engine
            .update(&mut log, |draft| draft.decide(&verdict, Decider::Operator(by.to_owned())))
            .await;
        let Some(approval) = log.approvals().into_iter().find(|it| it.approval_id == id) else {
            return unknown();
        };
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
        let keys = shards.iter().map(|shard| store.listings.unsettled(&self.tenant, shard));
        let keys = several_at_once(keys).await?.concat();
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
