//! Which peer a token belongs to.
//!
//! A JWT of a configured issuer goes to [`jwt`], and any other token to [`secrets`]. For both, the
//! peer's own record and secret have the last word, so a revocation ends either kind.

mod jwt;
mod secrets;

use std::sync::Arc;

use domain::auth::{Presented, Proof};
use domain::config::{Peer, TenantConfig};
use domain::identity::{Issuer, TokenRefusal};
use domain::{Owner, Tenant};
use protocol::{Error, ErrorKind};

pub(crate) use self::jwt::KnownIssuers;
pub(crate) use self::secrets::KnownPeers;
use crate::{Engine, Freshness, ServiceError};

/// A peer whose token has been checked. Only [`Engine::authenticate`] makes one.
pub struct AuthenticatedPeer {
    pub(crate) record: Arc<Peer>,
    pub(crate) owner: Owner,
    /// No older than the peer's own record.
    pub(crate) config: Arc<TenantConfig>,
    proof: Proof,
}

/// The inner error is a verdict, and the outer one the lack of any.
pub(crate) type Judged<T> = Result<Result<T, TokenRefusal>, ServiceError>;

pub(crate) fn refusal() -> Error {
    ErrorKind::Unauthenticated
        .because("The token is missing or not accepted; send one as `Authorization: Bearer …`")
}

impl AuthenticatedPeer {
    /// The `sub` of its JWT.
    pub(crate) fn subject(&self) -> Option<&str> {
        match &self.proof {
            Proof::Static(_) => None,
            Proof::Jwt(_, jwt) => Some(&jwt.subject),
        }
    }

    /// Whether its token still serves, as far as this record and configuration say.
    pub(crate) fn is_still(&self, record: &Peer, config: &TenantConfig) -> bool {
        let is_unchanged = config.revision == self.config.revision;
        let has_way_in = match &self.proof {
            Proof::Static(_) => record.settings.has_token(),
            Proof::Jwt(name, jwt) => {
                let is_theirs = |issuer: &Issuer| {
                    self.owner.subject == Some(issuer.subject_id(jwt))
                        && issuer.is_audience_of(jwt)
                        && issuer.peer_of(jwt) == Ok(&record.name)
                };
                self.proof.fits(record)
                    && (is_unchanged || config.issuers.get(name).is_some_and(is_theirs))
            }
        };
        has_way_in && record.settings.inbound && record.is(&self.owner)
    }
}

impl Engine {
    /// A missing token, a wrong one and an unknown tenant get the same refusal.
    pub async fn authenticate(
        &self,
        tenant: &Tenant,
        token: Option<Presented>,
    ) -> Result<AuthenticatedPeer, Error> {
        let span = tracing::Span::current();
        span.record("tenant", tenant.as_str());
        let token = token.filter(|it| it.token().weakness().is_none()).ok_or_else(refusal)?;
        let config = self.enabled_config(tenant).await?.ok_or_else(refusal)?;
        match self.identify(tenant, config, token).await? {
            Ok(peer) => {
                span.record("peer", peer.record.name.as_str());
                Ok(peer)
            }
            Err(TokenRefusal::IssuerUnreachable) => Err(ErrorKind::Unavailable
                .because("The keys of the token's issuer cannot be fetched; try again")
                .retry_after_secs(5)),
            Err(TokenRefusal::Unknown) => Err(refusal()),
            Err(why) => {
                tracing::info!(%why, "refused a JWT");
                Err(refusal())
            }
        }
    }

    /// [`Self::authenticate`], with the reason for a refusal.
    pub(crate) async fn identify(
        &self,
        tenant: &Tenant,
        config: Arc<TenantConfig>,
        token: Presented,
    ) -> Judged<AuthenticatedPeer> {
        let issuer = match &token {
            Presented::Bearer(token) => self.issuer_of(&config, token),
            Presented::ApiKey(_) => None,
        };
        let found = match issuer {
            Some(issuer) => {
                Box::pin(self.find_by_jwt((tenant, config.revision), issuer, token.token())).await?
            }
            None => self.find_by_secret(tenant, token.token()).await?,
        };
        let Found { record, owner, proof } = match found {
            Ok(found) => found,
            Err(TokenRefusal::Unknown) if token.token().looks_like_jwt() => {
                return Ok(Err(match token {
                    Presented::Bearer(_) => TokenRefusal::Issuer,
                    Presented::ApiKey(_) => TokenRefusal::SentAsApiKey,
                }));
            }
            Err(why) => return Ok(Err(why)),
        };
        let mut peer = AuthenticatedPeer { record, owner, config, proof };
        // The peer may have been read after an apply that the cached config is from before.
        let revision = peer.record.settings.revision;
        if peer.config.revision < revision
            && let Some(newer) = self.config(tenant, Freshness::AtLeast(revision)).await?
        {
            if !peer.is_still(&peer.record, &newer) {
                return Ok(Err(TokenRefusal::Revoked));
            }
            peer.config = newer;
        }
        Ok(Ok(peer))
    }

    /// Checks again, for a request that stays open.
    pub(crate) async fn confirm(&self, peer: &AuthenticatedPeer) -> Result<(), Error> {
        let AuthenticatedPeer { owner, proof, .. } = peer;
        let record = self.check_proof(&owner.tenant, &owner.peer, proof).await?;
        let current = record.zip(self.enabled_config(&owner.tenant).await?);
        current
            .filter(|(record, config)| peer.is_still(record, config))
            .map(drop)
            .ok_or_else(refusal)
    }
}

/// Whose a token is.
struct Found {
    record: Arc<Peer>,
    owner: Owner,
    proof: Proof,
}
