//! Decides whether a task needs a worker now, and takes its lease if so.

use std::time::Duration;

use backends::Caller;
use domain::abilities::Stop;
use domain::config::Agent;
use domain::history::Session;
use domain::limits::CLAIMS;
use domain::{Draft, Ending, Log, Phase, Refusal, Task, TaskId, TaskKey, Time};
use store::{Error, Place, UpdateError};

use crate::Worker;
use crate::attend::{Attendant, Link};

/// A worker that was woken on time by another machine's clock is not early.
const CLOCK_SKEW: Duration = Duration::from_millis(250);

impl Worker {
    pub(crate) async fn run(
        &self,
        key: &TaskKey,
        fresh: Option<Box<Log>>,
        deadline: Time,
    ) -> Result<(), UpdateError> {
        let mut log = match fresh {
            Some(log) => *log,
            None => match self.store.load(key).await? {
                Some(log) => log,
                None => return Ok(()),
            },
        };
        tracing::Span::current().record("peer", log.task.owner.peer.as_str());
        loop {
            let version = log.task.version;
            match self.take_up(&mut log, deadline).await {
                // The task changed between the look and the claim, so look again.
                Err(UpdateError::Refused(_)) if log.task.version > version => {}
                outcome => return outcome,
            }
        }
    }

    async fn take_up(&self, log: &mut Log, deadline: Time) -> Result<(), UpdateError> {
        if log.task.phase == Phase::Settled || log.task.is_held(self.store.now()) {
            return Ok(());
        }
        let config = self.store.tenant(&log.task.owner.tenant, log.task.origin.revision).await?;
        let Some((revision, agent)) =
            config.as_ref().and_then(|it| Some((it.revision, it.agents.get(&log.task.agent)?)))
        else {
            return self.abandon(log, "The agent is no longer configured.").await;
        };
        if log.task.claims >= CLAIMS {
            return self.abandon(log, "The task was picked up too many times.").await;
        }
        if !self.is_actionable(log, agent).await? {
            return Ok(());
        }

        let (task, worker) = (log.task.clone(), self.store.stamp());
        let claim = self.store.update(log, |draft| {
            if draft.task.version != task.version {
                return Err(Refusal::Overtaken);
            }
            draft.claim(worker)?;
            // One write serves as both the lease and the record of intent.
            Ok(draft.now < draft.task.deadline() && draft.begin_call().is_ok())
        });
        let needs = async {
            tokio::try_join!(
                self.credentials(&task.owner.tenant, agent, revision),
                self.session(&task, agent)
            )
        };
        let (call_is_ours, needs) = tokio::join!(claim, needs);
        let call_is_ours = call_is_ours?;
        match needs {
            Ok((credentials, session)) => {
                let link = Link {
                    backend: self.outside.backend(agent, &credentials, caller(&task)),
                    secrets: credentials.secrets(&agent.backend),
                    session,
                };
                let attendant = Attendant::new(self, log, worker, agent, link, deadline);
                match attendant.attend(call_is_ours).await {
                    // An overtaken worker leaves for good: its invocation may be nearly spent.
                    Err(UpdateError::Refused(_)) => Ok(()),
                    outcome => outcome,
                }
            }
            // This includes a key that an apply is just replacing, so the task is tried again.
            Err(error) => {
                let let_go = |draft: &mut Draft| match call_is_ours {
                    true => _ = draft.call_refused(None, None),
                    false
                        if draft.now >= draft.task.deadline() || draft.task.state.is_terminal() =>
                    {
                        give_up(draft, "The gateway could not read the agent's key.");
                    }
                    false => draft.hand_over(),
                };
                self.store.update(log, |draft| draft.hold(worker).map(|()| let_go(draft))).await?;
                Err(error.into())
            }
        }
    }

    /// Read only before a call, and only if earlier tasks can have left anything.
    async fn session(&self, task: &Task, agent: &Agent) -> Result<Session, Error> {
        let turns = if task.origin.keeps_history { agent.history_turns } else { 0 };
        let wanted = (turns > 0 || agent.backend.abilities().stop == Stop::ByRequest)
            && !task.origin.opens_context
            && matches!(task.phase, Phase::Ready(_));
        if wanted { self.store.session(task, turns).await } else { Ok(Session::default()) }
    }

    async fn abandon(&self, log: &mut Log, reason: &str) -> Result<(), UpdateError> {
        let worker = self.store.stamp();
        self.store.update(log, |draft| draft.claim(worker).map(|()| give_up(draft, reason))).await
    }

    async fn is_actionable(&self, log: &mut Log, agent: &Agent) -> Result<bool, UpdateError> {
        let (task, now) = (&log.task, self.store.now());
        let is_due = now + CLOCK_SKEW >= task.wake_at;
        match task.phase {
            Phase::Stopping => Ok(is_due || task.attempts == 0 || task.lease.is_some()),
            // A lease that is set here has expired.
            _ if task.lease.is_some() || task.cancel_requested || now >= task.deadline() => {
                Ok(true)
            }
            Phase::Ready(_) if task.attempts > 0 && !is_due => Ok(false),
            Phase::Ready(_) => {
                let is_next = self.has_turn(&log.task).await? && self.has_agent(log, agent).await?;
                if !is_next {
                    self.store.update(log, Draft::wait_in_line).await?;
                }
                Ok(is_next)
            }
            Phase::Paused(ref pause) => Ok(is_due || pause.needs_watching()),
            _ => Ok(true),
        }
    }

    async fn has_turn(&self, task: &Task) -> Result<bool, UpdateError> {
        if task.has_turn {
            return Ok(true);
        }
        match self.store.place_in_context(task).await? {
            Place::Front => Ok(true),
            Place::Behind(ahead) => self.clear_the_way(task, &ahead, true).await.map(|()| false),
            Place::Outside { .. } => Ok(false),
        }
    }

    async fn has_agent(&self, log: &mut Log, agent: &Agent) -> Result<bool, UpdateError> {
        let Some(capacity) = agent.max_concurrent_runs else { return Ok(true) };
        loop {
            match self.store.place_at_agent(&log.task, capacity).await? {
                Place::Front => return Ok(true),
                Place::Behind(ahead) => {
                    return self.clear_the_way(&log.task, &ahead[..1], false).await.map(|()| false);
                }
                Place::Outside { has_room: true } => {
                    self.store.join_agent_line(log, capacity).await?
                }
                Place::Outside { has_room: false } => return Ok(false),
            }
        }
    }

    /// Sees to the tasks that `task` waits for. Each wakes the next in line as it leaves.
    async fn clear_the_way(
        &self,
        task: &Task,
        ahead: &[TaskId],
        same_context: bool,
    ) -> Result<(), UpdateError> {
        for &id in ahead {
            let key = TaskKey { id, ..task.key() };
            match self.store.head(&key).await? {
                None => self.store.evict(id, task).await?,
                Some(head) if same_context && head.has_open_question() => {
                    let Some(mut log) = self.store.load(&key).await? else { continue };
                    if let Err(UpdateError::Store(error)) =
                        self.store.update(&mut log, Draft::supersede).await
                    {
                        return Err(error.into());
                    }
                }
                Some(head) => self.store.nudge(&head).await,
            }
        }
        Ok(())
    }
}

/// Ends a task whose backend cannot be called at all, not even to stop it.
fn give_up(draft: &mut Draft, reason: &str) {
    draft.end(Ending::Failed(reason.into()), false);
    draft.settle();
}

fn caller(task: &Task) -> Caller {
    Caller {
        owner: task.owner.clone(),
        task: task.id,
        context: task.context.clone(),
        session: task.session(),
        hops: task.origin.hops,
        traceparent: task.origin.traceparent.clone(),
    }
}
