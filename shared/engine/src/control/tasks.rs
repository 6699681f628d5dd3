//! The tasks of all peers: list, read, cancel, and decide their approvals.

use domain::approval::{self, Approval, ApprovalState, Decider, Decision, Verdict};
use domain::{CancelOutcome, Head, Log, PeerName, TaskId, TaskKey};
use protocol::State;

use super::{ControlError, Operator, refuse, several_at_once};
use crate::follow::{CANCEL_WAIT, Interruption};
use crate::store::Filter;
use crate::{Follower, Interest, ServiceError, UpdateError};

/// Which tasks to list.
pub struct TaskSelection {
    pub peer: Option<PeerName>,
    pub state: Option<State>,
    pub limit: usize,
}

impl Operator {
    /// The newest first. It takes one query per peer, then one read per task.
    pub async fn tasks(&self, wanted: &TaskSelection) -> Result<Vec<Head>, ControlError> {
        let peers = match &wanted.peer {
            Some(name) => vec![self.peer(name).await?],
            None => self.peers().await?,
        };
        let (store, now) = (&self.engine.store, self.engine.now());
        let filter = Filter { state: wanted.state, ..Filter::default() };
        let owners: Vec<_> = peers.iter().map(|peer| peer.owner(&self.tenant)).collect();
        let lists =
            owners.iter().map(|it| store.listings.list(it, &filter, None, wanted.limit, now));
        let mut listed = several_at_once(lists.collect::<Vec<_>>()).await?.concat();
        listed.sort_by(|a, b| b.cmp(a));
        let keys: Vec<_> = listed.iter().take(wanted.limit).map(|it| self.key(it.id)).collect();
        let heads = keys.iter().map(|key| store.tasks.head(key, now)).collect::<Vec<_>>();
        let heads = several_at_once(heads).await?.into_iter().flatten();
        Ok(heads.filter(|head| filter.still_matches(head, now)).collect())
    }

    /// Like any reader, this wakes the worker if the task is overdue.
    pub async fn task(&self, id: TaskId) -> Result<Log, ControlError> {
        let log = self.engine.load(&self.key(id)).await?;
        let Some(log) = log.filter(|log| self.engine.now() < log.head.visible_until()) else {
            return refuse(format!("tenant {} has no task {id}; it may have expired", self.tenant));
        };
        self.engine.wake_if_overdue(&log.head).await;
        Ok(log)
    }

    /// Succeeds once the task is canceled, which needs its run to have stopped.
    pub async fn cancel(&self, id: TaskId) -> Result<Head, ControlError> {
        let (log, config) = (self.task(id).await?, self.config().await?);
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

    /// Cancels every task that has not ended, and warns of each that it cannot.
    pub(super) async fn cancel_unfinished(&self) -> Result<(), ControlError> {
        // Queued tasks go first, or each would start as the one ahead of it stops.
        for state in [State::Submitted, State::Working, State::InputRequired] {
            let all = TaskSelection { peer: None, state: Some(state), limit: u16::MAX.into() };
            let cancel = async |id| {
                if let Err(error) = self.cancel(id).await {
                    self.progress.warn(&format!("task {id} was not canceled: {error}"));
                }
                Ok::<_, ControlError>(())
            };
            let tasks = self.tasks(&all).await?;
            self.with_progress("Canceling tasks", tasks.iter().map(|task| cancel(task.id))).await?;
        }
        Ok(())
    }

    fn key(&self, id: TaskId) -> TaskKey {
        TaskKey { tenant: self.tenant.clone(), id }
    }
}
