//! Bounds what callers can cost before they have shown a peer's token.
//!
//! A token that this process has accepted before passes all of it, so a flood slows no working peer.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use domain::Tenant;
use domain::token::Token;
use engine::AuthenticatedPeer;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use ingress::Authenticator;
use lru::LruCache;
use protocol::{Error, ErrorKind};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Host;
use super::connections::Connection;

const ACCEPTED_TOKENS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// Each may read the database. A refusal keeps its turn a little longer, so there are 200 a second.
const CHECKS_AT_ONCE: usize = 4;
const REFUSAL_TAKES: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// For the headers and bodies of all strangers' calls together.
const MEMORY_BYTES: usize = 64 << 20;

pub(super) struct Strangers {
    /// By a hash of the header. A collision only skips a wait, since the engine still checks.
    accepted: Mutex<LruCache<u64, ()>>,
    hasher: RandomState,
    turns: Arc<Semaphore>,
    memory: Arc<Semaphore>,
}

impl Default for Strangers {
    fn default() -> Self {
        Self {
            accepted: LruCache::sparse(ACCEPTED_TOKENS).into(),
            hasher: RandomState::new(),
            turns: Semaphore::new(CHECKS_AT_ONCE).into(),
            memory: Semaphore::new(MEMORY_BYTES).into(),
        }
    }
}

fn too_many() -> Error {
    ErrorKind::Exhausted
        .because("Too many calls come without a valid token; try again")
        .retry_after_secs(1)
}

impl Strangers {
    fn accepted(&self) -> MutexGuard<'_, LruCache<u64, ()>> {
        self.accepted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does `check` in its turn.
    pub(super) async fn in_turn<T>(
        &self,
        check: impl Future<Output = T>,
        is_refusal: fn(&T) -> bool,
    ) -> Result<T, Error> {
        let turn = tokio::time::timeout(LONGEST_WAIT, self.turns.clone().acquire_owned()).await;
        let (turn, outcome) = (turn.map_err(|_| too_many())?, check.await);
        if is_refusal(&outcome) {
            tokio::spawn(async move {
                tokio::time::sleep(REFUSAL_TAKES).await;
                drop(turn);
            });
        }
        Ok(outcome)
    }
}

/// Who one call is from, as far as is known before its token is checked.
pub(super) struct Caller {
    host: Arc<Host>,
    connection: Arc<Connection>,
    credential: u64,
    is_known: bool,
    memory: Option<OwnedSemaphorePermit>,
    has_found_no_memory: bool,
}

impl Caller {
    pub(super) fn new(host: Arc<Host>, connection: Arc<Connection>, headers: &HeaderMap) -> Self {
        let credential = host.strangers.hasher.hash_one(headers.get(AUTHORIZATION));
        let is_known = host.strangers.accepted().get(&credential).is_some();
        if is_known {
            connection.trust();
        }
        Self { host, connection, credential, is_known, memory: None, has_found_no_memory: false }
    }

    /// Whether the call may hold this many more bytes. If not, it is refused with 429.
    pub(super) fn may_hold(&mut self, bytes: usize) -> bool {
        if !self.is_known {
            let taken = self.host.strangers.memory.clone().try_acquire_many_owned(bytes as u32);
            match (taken, &mut self.memory) {
                (Ok(more), Some(held)) => held.merge(more),
                (Ok(first), None) => self.memory = Some(first),
                (Err(_), _) => self.has_found_no_memory = true,
            }
        }
        !self.has_found_no_memory
    }

    pub(super) fn refusal(&self) -> Option<Error> {
        self.has_found_no_memory.then(too_many)
    }
}

impl Authenticator for Caller {
    async fn authenticate(
        &self,
        tenant: &Tenant,
        token: Option<Token>,
    ) -> Result<AuthenticatedPeer, Error> {
        self.refusal().map_or(Ok(()), Err)?;
        let is_refusal = |outcome: &Result<_, Error>| {
            outcome.as_ref().is_err_and(|it| it.kind == ErrorKind::Unauthenticated)
        };
        let (Host { engine, strangers, .. }, is_free) =
            (&*self.host, self.is_known || token.is_none());
        let check = engine.authenticate(tenant, token);
        let outcome = if is_free {
            check.await
        } else {
            strangers.in_turn(Box::pin(check), is_refusal).await?
        };
        if outcome.is_ok() && !self.is_known {
            strangers.accepted().put(self.credential, ());
            self.connection.trust();
        } else if is_refusal(&outcome) {
            strangers.accepted().pop(&self.credential);
        }
        outcome
    }
}
