//! Bounds what calls can cost before the engine has counted them against a peer.
//!
//! A token or a card that this process has served lately is known, and any other is a stranger's.
//! Strangers have bounds of their own, so a flood of them slows no working peer.

use std::hash::{BuildHasher, Hash, RandomState};
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use domain::Tenant;
use domain::auth::Presented;
use engine::AuthenticatedPeer;
use http::HeaderMap;
use ingress::Authenticator;
use lru::LruCache;
use protocol::{Error, ErrorKind};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::Host;
use super::connections::{Connection, PeerCall};

const KNOWN: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// A token that is revoked, and never checked again, is a stranger's after this.
const TOKEN_KNOWN_FOR: Duration = Duration::from_secs(600);
/// Each may read the database. A refusal keeps its turn a little longer, so there are 200 a second.
const CHECKS_AT_ONCE: usize = 4;
const REFUSAL_TAKES: Duration = Duration::from_millis(20);
/// A JWT's check that takes longer waits for its issuer, and must not hold up those of other issuers.
const JWT_TURN: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// For the requests that are being read and checked.
const STRANGERS_BYTES: usize = 64 << 20;
const PEERS_BYTES: usize = 256 << 20;

pub(super) struct Callers {
    /// When each was last served, by its hash. A collision only skips a wait, since the engine checks.
    known: Mutex<LruCache<u64, Instant>>,
    hasher: RandomState,
    turns: Arc<Semaphore>,
    /// Apart, since a JWT's check may wait for its issuer.
    jwt_turns: Arc<Semaphore>,
    last_refusal: Mutex<Option<Instant>>,
    strangers_memory: Arc<Semaphore>,
    peers_memory: Arc<Semaphore>,
}

impl Default for Callers {
    fn default() -> Self {
        Self {
            known: LruCache::sparse(KNOWN).into(),
            hasher: RandomState::new(),
            turns: Semaphore::new(CHECKS_AT_ONCE).into(),
            jwt_turns: Semaphore::new(CHECKS_AT_ONCE).into(),
            last_refusal: Mutex::default(),
            strangers_memory: Semaphore::new(STRANGERS_BYTES).into(),
            peers_memory: Semaphore::new(PEERS_BYTES).into(),
        }
    }
}

/// Whose check it is.
#[derive(Clone, Copy)]
pub(super) enum Standing {
    Known,
    Stranger,
    StrangerWithJwt,
}

/// How a check came out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Served,
    Refused,
    Unknown,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn too_many_strangers() -> Error {
    ErrorKind::Exhausted
        .because("Too many calls come without a valid token; try again")
        .retry_after_secs(1)
}

impl Callers {
    pub(super) fn key(&self, token_or_card: impl Hash) -> u64 {
        self.hasher.hash_one(token_or_card)
    }

    pub(super) fn last_served(&self, key: u64) -> Option<Instant> {
        lock(&self.known).get(&key).copied()
    }

    /// Does `check`, for a stranger only in its turn, and remembers how it came out.
    pub(super) async fn check<T>(
        &self,
        key: u64,
        standing: Standing,
        check: impl Future<Output = T>,
        verdict: fn(&T) -> Verdict,
    ) -> Result<T, Error> {
        let mut turn = match standing {
            Standing::Known => None,
            Standing::Stranger => Some(self.turn(&self.turns).await?),
            Standing::StrangerWithJwt => Some(self.turn(&self.jwt_turns).await?),
        };
        let give_turn_back = async {
            if let Standing::StrangerWithJwt = standing {
                sleep(JWT_TURN).await;
                turn = None;
            }
            std::future::pending().await
        };
        let outcome = tokio::select! { biased; it = check => it, never = give_turn_back => never };
        match verdict(&outcome) {
            Verdict::Served => _ = lock(&self.known).put(key, Instant::now()),
            Verdict::Refused => {
                lock(&self.known).pop(&key);
                if let Some(turn) = turn {
                    *lock(&self.last_refusal) = Some(Instant::now());
                    tokio::spawn(async move {
                        sleep(REFUSAL_TAKES).await;
                        drop(turn)
                    });
                }
            }
            Verdict::Unknown => {}
        }
        Ok(outcome)
    }

    async fn turn(&self, turns: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit, Error> {
        let since = Instant::now();
        match timeout(LONGEST_WAIT, turns.clone().acquire_owned()).await {
            Ok(Ok(turn)) => Ok(turn),
            _ if *lock(&self.last_refusal) >= Some(since) => Err(too_many_strangers()),
            // Nothing was refused meanwhile, so it is the database that holds the turns.
            _ => Err(ErrorKind::Unavailable
                .because("The gateway is unavailable; try again")
                .retry_after_secs(1)),
        }
    }
}

/// Who one call is from, as far as is known.
pub(super) struct Caller {
    host: Arc<Host>,
    connection: Arc<Connection>,
    key: u64,
    is_known: bool,
    /// Set once it is taken for a peer's.
    call: OnceLock<PeerCall>,
    memory: Result<Option<OwnedSemaphorePermit>, Error>,
}

impl Caller {
    pub(super) fn new(host: Arc<Host>, connection: Arc<Connection>, headers: &HeaderMap) -> Self {
        let key = host.callers.key(ingress::token_in(headers));
        let is_known =
            host.callers.last_served(key).is_some_and(|at| at.elapsed() < TOKEN_KNOWN_FOR);
        let call = if is_known { connection.peer_call().into() } else { OnceLock::new() };
        Self { host, connection, key, is_known, call, memory: Ok(None) }
    }

    /// Takes room for this many more bytes. Without it, the call is refused.
    pub(super) fn hold(&mut self, bytes: usize) -> Result<(), Error> {
        let Callers { peers_memory, strangers_memory, .. } = &self.host.callers;
        let memory = if self.is_known { peers_memory } else { strangers_memory };
        match (memory.clone().try_acquire_many_owned(bytes as u32), &mut self.memory) {
            (Ok(more), Ok(Some(held))) => held.merge(more),
            (Ok(first), Ok(none)) => *none = Some(first),
            _ if self.is_known => {
                let why = "The server is taking too many large requests at once; try again";
                self.memory = Err(ErrorKind::Exhausted.because(why).retry_after_secs(1));
            }
            _ => self.memory = Err(too_many_strangers()),
        }
        self.has_room()
    }

    pub(super) fn has_room(&self) -> Result<(), Error> {
        self.memory.as_ref().map(drop).map_err(Error::clone)
    }

    /// What the reply keeps until its end.
    pub(super) fn into_peer_call(self) -> Option<PeerCall> {
        self.call.into_inner()
    }
}

impl Authenticator for Caller {
    async fn authenticate(
        &self,
        tenant: &Tenant,
        token: Option<Presented>,
    ) -> Result<AuthenticatedPeer, Error> {
        self.has_room()?;
        let verdict = |outcome: &Result<_, Error>| match outcome {
            Ok(_) => Verdict::Served,
            Err(error) if error.kind == ErrorKind::Unauthenticated => Verdict::Refused,
            Err(_) => Verdict::Unknown,
        };
        let standing = match token.as_ref().filter(|_| !self.is_known) {
            // A missing token is refused without a read.
            None => Standing::Known,
            Some(token) if token.token().looks_like_jwt() => Standing::StrangerWithJwt,
            Some(_) => Standing::Stranger,
        };
        let check = self.host.engine.authenticate(tenant, token);
        let peer = self.host.callers.check(self.key, standing, check, verdict).await??;
        self.call.get_or_init(|| self.connection.peer_call());
        Ok(peer)
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_gets_429_a_stalled_database_503_and_a_known_token_its_answer() {
    use futures_util::future::join_all;
    let callers = &Callers::default();
    for (takes, checked, status) in [(0, 600..610, 429), (5, 4..5, 503)] {
        let stranger = async |key| {
            let check = sleep(Duration::from_secs(takes));
            callers.check(key, Standing::Stranger, check, |()| Verdict::Refused).await
        };
        let known =
            callers.check(0, Standing::Known, async { Instant::now() }, |_| Verdict::Served);
        let began = Instant::now();
        let (outcomes, served_at) = tokio::join!(biased; join_all((1..2000).map(stranger)), known);
        assert!(checked.contains(&outcomes.iter().flatten().count()));
        assert!(
            outcomes
                .iter()
                .filter_map(|it| it.as_ref().err())
                .all(|it| it.kind.http_status() == status)
        );
        assert_eq!((served_at, callers.last_served(1)), (Ok(began), None));
        sleep(LONGEST_WAIT).await;
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_an_issuer_hold_up_no_static_token_and_hardly_another_jwt() {
    let (callers, began) = (&Callers::default(), Instant::now());
    let check = async |standing, takes| {
        let check = async {
            sleep(Duration::from_secs(takes)).await;
            began.elapsed()
        };
        callers.check(1, standing, check, |_| Verdict::Unknown).await.unwrap()
    };
    let waiting =
        futures_util::future::join_all((0..8).map(|_| check(Standing::StrangerWithJwt, 4)));
    let (_, jwt, token) = tokio::join!(biased; waiting, check(Standing::StrangerWithJwt, 0), check(Standing::Stranger, 0));
    assert_eq!((jwt, token), (2 * JWT_TURN, Duration::ZERO));
}
