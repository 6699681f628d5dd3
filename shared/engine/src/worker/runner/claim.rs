//! Takes a task's lease, and reads what calling its backend needs.

use domain::abilities::StopMethod;
use domain::config::Agent;
use domain::history::Session;
use domain::outline::Need;
use domain::queue::Admissions;
use domain::step::{Connection, WorkerState};
use domain::{Cause, Draft, Head, Phase, Refusal, Time, WorkerId};
use futures_util::future::OptionFuture;

use super::Runner;
use crate::config::TaskAgent;
use crate::ports::Credentials;
use crate::update::Update;
use crate::worker::Worker;
use crate::worker::session::TurnRecording;
use crate::{Engine, Freshness, ServiceError, UpdateError};

pub(super) const AGENT_IS_GONE: &str =
    "The agent was replaced or removed, or is no longer open to this peer.";

/// What is read while the lease is being taken.
struct Prepared {
    credentials: Credentials,
    session: (Session, Option<TurnRecording>),
    /// Whether the peer may still send the message that is owed, if one is.
    is_granted: bool,
}

impl Runner<'_> {
    /// With `in_turn`, it takes the lease only if its queues let the task in, and the same write
    /// records the intent to call.
    pub(super) async fn claim(&mut self, in_turn: bool) -> Result<(), UpdateError> {
        let (engine, seen) = (self.engine, self.log.head.clone());
        let (id, mut update) = (WorkerId(engine.ports.random.id()), Update::new(engine));
        // A claim that failed may have happened, and its task would fail uncalled. So where no
        // invocation is billed for the wait, this lasts through an outage.
        if self.deadline == Time::NEVER {
            update = update.until(self.deadline);
        }
        let prepared = loop {
            let admissions = if in_turn { Some(engine.admissions(&seen).await?) } else { None };
            let is_let_in = admissions.is_none_or(|it| it.let_in());
            if is_let_in {
                let need = Need::Run { history: self.state.abilities.needs_history };
                engine.fill(&mut self.log, need).await?;
            }
            if self.log.head.version != seen.version {
                return Err(Refusal::Overtaken.into());
            }
            let draft = self.draft_claim(id, admissions)?;
            // It learns of this turn as it takes its context.
            let task = Head { unrecorded_turn: draft.head.unrecorded_turn, ..seen.clone() };
            let reads = is_let_in.then(|| self.worker.prepare(&task, self.agent));
            let commit = update.try_commit(&mut self.log, draft, None);
            let (change, prepared) = tokio::join!(biased; commit, OptionFuture::from(reads));
            self.claim_to_announce = change?.map(Box::new);
            if self.claim_to_announce.is_some() {
                break prepared;
            }
        };
        let Some(prepared) = prepared.filter(|_| self.log.head.is_held_by(id)) else {
            self.state.waits_behind_another = true;
            return Ok(());
        };
        self.state.claimed(id, &self.log, self.deadline, engine.now());
        let has_recorded_intent = in_turn && matches!(self.log.head.phase, Phase::Calling(_));
        self.use_prepared(prepared, has_recorded_intent).await
    }

    fn draft_claim(&self, id: WorkerId, admissions: Option<Admissions>) -> Result<Draft, Refusal> {
        let mut draft = Draft::of(&self.log, self.engine.now());
        match admissions {
            None => draft.claim(id)?,
            Some(admissions) if draft.enter(admissions) => {
                draft.claim(id)?;
                if draft.now < draft.head.deadline() {
                    draft.begin_call_under(self.agent.revision)?;
                }
            }
            Some(_) => {}
        }
        Ok(draft)
    }

    /// A call that cannot be made after all takes back its intent.
    async fn use_prepared(
        &mut self,
        prepared: Result<Prepared, ServiceError>,
        has_recorded_intent: bool,
    ) -> Result<(), UpdateError> {
        let abilities = self.state.abilities;
        match prepared {
            Ok(Prepared { credentials, session, is_granted }) => {
                (self.credentials, (self.state.session, self.turn_recording)) =
                    (credentials, session);
                if has_recorded_intent && is_granted {
                    self.state.connection = Connection::AboutToCall;
                } else if has_recorded_intent {
                    self.end(|draft| draft.refuse_call(AGENT_IS_GONE, abilities)).await?;
                }
                Ok(())
            }
            Err(error) => {
                let (cause, may_heal) =
                    (Cause::saying(error.to_string()).redacted(&[]), error.may_be_retried());
                self.commit(|draft| {
                    draft.could_not_prepare(has_recorded_intent, cause.clone(), may_heal, abilities)
                })
                .await?;
                Err(error.into())
            }
        }
    }

    /// See [`domain::step::Step::WaitForHolder`]. The write also shows that the store works again.
    pub(super) async fn wait_for_holder(&mut self) -> Result<(), UpdateError> {
        let engine = self.engine;
        let grace = WorkerState::holder_grace(self.deadline, engine.now());
        let until = engine.update(&mut self.log, |draft| draft.extend_lease(grace)).await?;
        self.state.extended_lease = Some(until);
        while engine.now() < until {
            tokio::time::sleep(until - engine.now()).await;
        }
        Ok(engine.refresh(&mut self.log).await.map(drop)?)
    }

    /// Before a stop or a decision, since an apply may have replaced the key during the run.
    pub(super) async fn read_key_again(&mut self) {
        let (task, agent) = (&self.log.head, self.state.agent);
        if self.backend.is_none() || (agent.key.is_none() && agent.headers.is_none()) {
            return;
        }
        let read = async {
            let agent = self.engine.agent_of(task).await.ok()??;
            self.worker.credentials_for_run(task, &agent).await.ok()
        };
        if let Some(credentials) = read.await.filter(|it| *it != self.credentials) {
            (self.credentials, self.backend) = (credentials, None);
        }
    }
}

impl Worker {
    async fn prepare(&self, task: &Head, agent: &TaskAgent) -> Result<Prepared, ServiceError> {
        let (credentials, session, is_granted) = tokio::join!(
            biased;
            self.credentials_for_run(task, agent),
            session(&self.engine, task, &agent.newest),
            is_granted(&self.engine, task),
        );
        // An agent that is gone may have taken its key with it.
        let is_granted = is_granted?;
        let credentials = credentials
            .or_else(|error| if is_granted { Err(error) } else { Ok(Credentials::default()) })?;
        Ok(Prepared { credentials, session: session?, is_granted })
    }
}

/// Asks the peer's record as it is now, since the task may have waited through an apply.
async fn is_granted(engine: &Engine, task: &Head) -> Result<bool, ServiceError> {
    if !task.owes_message() {
        return Ok(true);
    }
    let Some(peer) = engine.store.peers.of_owner(&task.owner).await? else { return Ok(false) };
    let config =
        engine.config(&task.owner.tenant, Freshness::AtLeast(peer.settings.revision)).await?;
    Ok(config.is_some_and(|config| config.granted_agent(&peer, task).is_some()))
}

/// Read only before a call, and only if earlier tasks can have left anything.
async fn session(
    engine: &Engine,
    task: &Head,
    agent: &Agent,
) -> Result<(Session, Option<TurnRecording>), ServiceError> {
    let turns = if task.origin.keeps_history { agent.history_turns } else { 0 };
    let is_wanted = (turns > 0 || agent.backend.abilities().stop == StopMethod::ByRequest)
        && !task.origin.opens_context
        && matches!(task.phase, Phase::Ready(_));
    if is_wanted { engine.session(task, turns).await } else { Ok(Default::default()) }
}
