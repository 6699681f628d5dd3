//! Following a task by polling its log. Every reader does while no worker reports to it.

use std::time::Duration;

use domain::abilities::StopMethod;
use domain::config::TenantConfig;
use domain::limits::WAKE_GRACE;
use domain::{CancelOutcome, Entry, Head, Log, Seq, Time, WriteId};
use protocol::{Error, ErrorKind};

use crate::watch::TaskWatch;
use crate::{AuthenticatedPeer, Engine, ServiceError, UpdateError};

/// The shortest interval before the first output, when every millisecond is the reader's.
const BEFORE_OUTPUT: Duration = Duration::from_millis(6);
/// The shortest while a worker writes output or is to notice a cancel, which take 100 ms or more.
const BEHIND_WORKER: Duration = Duration::from_millis(25);
const LONGEST: Duration = Duration::from_secs(1);
/// A wait shorter than this would feel a slow poll, and costs few reads.
const SHORT_WAIT: Duration = Duration::from_secs(2);
/// How long a reader bears with a store that fails.
const OUTAGE: Duration = Duration::from_secs(3);
/// How long a cancel waits for the backend to stop before it returns the working task.
pub(crate) const CANCEL_WAIT: Duration = Duration::from_secs(30);

/// What a reader waits for.
#[derive(Clone, Copy, PartialEq)]
pub enum Interest {
    /// Each entry, so polls speed up again whenever one comes.
    EachEntry,
    /// Only how the task turns out.
    Outcome,
}

/// Polls a task's log, less often the longer it has been quiet. Notices take the place of polls.
pub struct Follower<'a> {
    pub log: Log,
    engine: &'a Engine,
    /// A peer may follow only while its token is accepted. Unset for the operator.
    peer: Option<&'a AuthenticatedPeer>,
    interest: Interest,
    quiet_since: Time,
    shortest: Duration,
    woke_worker_at: Time,
    watch: TaskWatch,
}

impl<'a> Follower<'a> {
    /// For a reader that has been waiting `since` then.
    pub fn new(engine: &'a Engine, log: Log, interest: Interest, since: Time) -> Self {
        let (shortest, woke_worker_at) = (BEFORE_OUTPUT, Time(0));
        let (quiet_since, watch) = (since, TaskWatch::new(engine, log.head.id));
        Self { log, engine, peer: None, interest, quiet_since, shortest, woke_worker_at, watch }
    }

    pub(crate) fn for_peer(self, peer: &'a AuthenticatedPeer) -> Self {
        Self { peer: Some(peer), ..self }
    }

    /// Waits one interval, then reads what is new. Wakes the worker if the task is overdue.
    pub async fn poll(&mut self) -> Result<(), ServiceError> {
        self.read_soon().await?;
        self.wake_if_overdue().await;
        Ok(())
    }

    async fn read_soon(&mut self) -> Result<(), ServiceError> {
        let quiet = self.engine.now() - self.quiet_since;
        _ = tokio::time::timeout(interval(quiet).max(self.shortest), self.watch.news(&self.log))
            .await;

        let seen = self.log.entries.len();
        self.watch.refresh(self.engine, &mut self.log).await?;
        let (now, news) = (self.engine.now(), &self.log.entries[seen..]);
        if self.interest == Interest::EachEntry && !news.is_empty() {
            self.quiet_since = now;
            if news.iter().any(|entry| entry.chunk().is_some()) {
                self.shortest = BEHIND_WORKER;
            }
        }
        Ok(())
    }

    async fn wake_if_overdue(&mut self) {
        let now = self.engine.now();
        if self.log.head.is_overdue(now) && now >= self.woke_worker_at + WAKE_GRACE {
            self.woke_worker_at = now;
            self.engine.wake_if_overdue(&self.log.head).await;
        }
    }

    /// Waits one interval, then reads what is new, through a short outage.
    pub(crate) async fn advance(&mut self, deadline: Time) -> Result<(), Interruption> {
        let since = self.engine.now();
        if since >= deadline {
            return Err(Interruption::Deadline);
        }
        while let Err(error) = self.read_soon().await {
            let now = self.engine.now();
            if now - since > OUTAGE || now >= deadline || !error.may_be_retried() {
                tracing::error!(%error, "the store failed");
                return Err(Interruption::Store(error));
            }
        }
        Ok(())
    }

    /// Reads entries that are known to be there.
    pub(crate) async fn catch_up(&mut self, deadline: Time) -> Result<(), Interruption> {
        match self.engine.refresh(&mut self.log).await {
            Ok(_) => Ok(()),
            Err(_) => self.advance(deadline).await,
        }
    }

    /// Takes a worker's word for what is stored. Returns false if entries before those are missing.
    pub(crate) fn learn(
        &mut self,
        (after, mut entries): (Seq, Vec<Entry>),
        head: Option<(Head, WriteId)>,
    ) -> bool {
        // A poll may have seen some of them, or more.
        let Some(known) = self.log.seq().checked_sub(after) else { return false };
        entries.drain(..entries.len().min(known as usize));
        self.log.append(entries);
        if let Some(newer) = head.filter(|(head, _)| head.version > self.log.head.version) {
            (self.log.head, self.log.write) = newer;
        }
        true
    }

    pub(crate) async fn confirm_token(&self) -> Result<(), Interruption> {
        let Some(peer) = self.peer else { return Ok(()) };
        self.engine.confirm(peer).await.map_err(|error| Interruption::Token(error.kind))
    }

    /// Follows the task until `is_done`. Either way, [`Self::log`] is the task as last known.
    async fn until(
        &mut self,
        deadline: Time,
        is_done: fn(&Head) -> bool,
    ) -> Result<(), Interruption> {
        while !is_done(&self.log.head) {
            self.confirm_token().await?;
            self.advance(deadline).await?;
            self.wake_if_overdue().await;
        }
        Ok(())
    }

    /// Requests a cancel, and follows the task until that has an outcome or it is interrupted.
    pub(crate) async fn cancel(
        &mut self,
        config: &TenantConfig,
        operator: Option<&str>,
        deadline: Time,
    ) -> Result<Option<Interruption>, UpdateError> {
        let agent = match config.agent_of(&self.log.head) {
            Some(agent) => Some(agent.clone()),
            None => self.engine.agent_of(&self.log.head).await?.map(|it| it.newest),
        };
        // One that is forgotten is left to the worker.
        let method = agent.map_or(StopMethod::ByRequest, |agent| agent.backend.abilities().stop);
        self.engine.update(&mut self.log, |draft| draft.cancel_by(method, operator)).await?;
        tracing::info!(task = %self.log.head.id, "a cancel was requested");
        if self.log.head.lease.is_some() {
            self.shortest = BEHIND_WORKER;
        }
        Ok(self.until(deadline, cancel_has_outcome).await.err())
    }
}

/// Why a reader can follow its task no further.
pub(crate) enum Interruption {
    Deadline,
    Store(ServiceError),
    Token(ErrorKind),
    /// A newer wait on the same task has taken its slot.
    Replaced,
    /// There is no room for the task's worker, and the reader may be what takes it up.
    NoWorker,
    /// This process is to end, and the task goes on in another.
    Stopping,
}

impl Interruption {
    /// Whether a reader that is given more time may get further.
    pub(crate) fn may_pass(&self) -> bool {
        matches!(self, Self::Deadline) || matches!(self, Self::Store(it) if it.may_be_retried())
    }
}

/// The last item of a stream.
impl From<Interruption> for Error {
    fn from(interruption: Interruption) -> Self {
        let goes_on = |why| {
            ErrorKind::Unavailable
                .because(format!("{why}. The task goes on; resubscribe to follow it"))
        };
        match interruption {
            Interruption::Deadline => goes_on("The stream reached its time limit"),
            Interruption::Store(_) => goes_on("The store cannot be read"),
            Interruption::Replaced => goes_on("A newer stream of this task took this one's place"),
            Interruption::NoWorker => goes_on("The gateway is too busy to keep this stream open"),
            Interruption::Stopping => goes_on("This server is stopping"),
            Interruption::Token(ErrorKind::Unavailable) => {
                goes_on("The gateway cannot read the secret that it checks the token against")
            }
            Interruption::Token(kind) => {
                kind.because("The token is no longer accepted; resubscribe with a current one")
            }
        }
    }
}

pub(crate) fn cancel_has_outcome(task: &Head) -> bool {
    task.cancel_outcome() != CancelOutcome::Pending
}

/// A reader is on average half an interval late, which is about 1% of the time that it has waited.
fn interval(quiet: Duration) -> Duration {
    (quiet / 60).min(BEHIND_WORKER).max(quiet.saturating_sub(SHORT_WAIT) / 40).min(LONGEST)
}
