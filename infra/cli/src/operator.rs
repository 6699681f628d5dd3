//! What an operator does to tasks, from the command line or the console.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use domain::approval::{self, Decider, Decision, Verdict};
use domain::{Log, TaskId, TaskKey};
use store::{Filter, Follower, UpdateError};

use crate::args::TaskFilter;
use crate::target::{Target, each};
use crate::views::{ApprovalRow, PeerRow, TaskRow};

const CANCEL_PATIENCE: Duration = Duration::from_secs(30);

impl Target {
    pub(crate) async fn peer_rows(&self) -> Result<Vec<PeerRow>> {
        let config = self.config().await?;
        Ok(self
            .store
            .peers(&self.tenant)
            .await?
            .into_iter()
            .map(|peer| PeerRow::of(peer, &config))
            .collect())
    }

    /// The newest tasks of all peers: one query per peer, then one read per task shown.
    pub(crate) async fn tasks(&self, wanted: &TaskFilter) -> Result<Vec<TaskRow>> {
        let peers = match &wanted.peer {
            Some(name) => vec![self.peer(name).await?],
            None => self.store.peers(&self.tenant).await?,
        };
        let filter = &Filter { state: wanted.state, ..Filter::default() };
        let limit = wanted.limit.unwrap_or(50).into();
        let list = |peer: domain::config::Peer| async move {
            Ok(self.store.list(&peer.owner(&self.tenant), filter, None, limit).await?)
        };
        let mut listed = each("", peers, list).await?.concat();
        listed.sort_by(|a, b| b.cmp(a));
        listed.truncate(limit);
        let heads =
            each(
                "",
                listed,
                |listed| async move { Ok(self.store.head(&self.key(listed.id)).await?) },
            )
            .await?;
        Ok(heads
            .iter()
            .flatten()
            .filter(|task| filter.still_matches(task, self.store.now()))
            .map(TaskRow::from)
            .collect())
    }

    fn key(&self, id: TaskId) -> TaskKey {
        TaskKey { tenant: self.tenant.clone(), id }
    }

    pub(crate) async fn task(&self, id: TaskId) -> Result<Log> {
        let log = self
            .store
            .load(&self.key(id))
            .await?
            .filter(|log| self.store.now() < log.task.visible_until());
        let log = log.with_context(|| {
            format!("tenant {} has no task {id}; it may have expired", self.tenant)
        })?;
        self.store.nudge(&log.task).await;
        Ok(log)
    }

    pub(crate) async fn cancel(&self, id: TaskId) -> Result<TaskRow> {
        let mut log = self.task(id).await?;
        let stop = self.config().await?.stop_of(&log.task.agent);
        self.store.update(&mut log, |draft| draft.cancel(stop)).await?;
        let began = self.store.now();
        let mut follower = Follower::new(log, false, began);
        while follower.log.task.is_being_canceled() {
            if self.store.now() - began > CANCEL_PATIENCE {
                bail!(
                    "the agent has not stopped yet; the cancel stands, see `a2a-gateway tasks watch {id}`"
                );
            }
            follower.poll(&self.store).await?;
        }
        match follower.log.task.state {
            protocol::State::Canceled => Ok((&follower.log.task).into()),
            state => bail!("the run could not be stopped; the task is {}", state.name()),
        }
    }

    pub(crate) async fn waiting_approvals(&self) -> Result<Vec<ApprovalRow>> {
        let keys = self.store.awaiting_approval(&self.tenant).await?;
        let logs = each("", keys, |key| async move { Ok(self.store.load(&key).await?) }).await?;
        let waiting = logs.iter().flatten().filter(|log| log.task.pending_approval().is_some());
        let mut rows: Vec<_> = waiting.filter_map(|log| ApprovalRow::all(log).pop()).collect();
        rows.sort_by_key(|row| row.approval.asked_at);
        Ok(rows)
    }

    pub(crate) async fn decide(&self, id: &str, decision: Decision) -> Result<ApprovalRow> {
        let unknown = || format!("there is no approval {id}; see `a2a-gateway approvals list`");
        let mut log = self.task(approval::task_of(id).with_context(unknown)?).await?;
        let name = std::env::var("USER")
            .or_else(|_| std::env::var("USERNAME"))
            .unwrap_or("unknown".to_owned());
        let verdict = Verdict::new(id, decision);
        let outcome = self
            .store
            .update(&mut log, |draft| draft.decide(&verdict, Decider::Operator(name.clone()), None))
            .await;
        let row = ApprovalRow::all(&log)
            .into_iter()
            .find(|row| row.approval.approval_id == id)
            .with_context(unknown)?;
        match outcome {
            Ok(()) => Ok(row),
            Err(UpdateError::Store(error)) => Err(error.into()),
            Err(_) if row.approval.outcome == approval::Outcome::Waiting => {
                bail!("approval {id} is past its deadline, or its task is being canceled")
            }
            Err(_) => bail!("approval {id} no longer waits: it is {}", row.outcome()),
        }
    }
}
