//! Why a token is accepted or refused, for the operator.

use domain::auth::Presented;
use domain::identity::{Claims, TokenRefusal, has};
use domain::token::Token;
use domain::{IssuerName, PeerName};

use super::{ControlError, Operator, several_at_once};

/// How the gateway judges one token.
pub struct TokenReport {
    pub verdict: Result<PeerName, TokenRefusal>,
    /// Unset if it is no JWT.
    pub claims: Option<Claims>,
    pub issuer: Option<IssuerName>,
    /// Why the issuer's keys could not last be fetched.
    pub issuer_problem: Option<String>,
    /// Each peer of that issuer, with those of its claims that the token lacks. The nearest is first.
    pub peers: Vec<(PeerName, Claims)>,
}

impl Operator {
    /// A JWT is judged by the very code that ingress runs.
    pub async fn explain_token(&self, token: Token) -> Result<TokenReport, ControlError> {
        let (engine, config) = (&self.engine, self.config().await?);
        let claims = engine.ports.jwts.unverified_claims(&token);
        let Some((name, issuer)) = engine.issuer_of(&config, &token) else {
            let otherwise = match claims {
                Some(_) => TokenRefusal::Issuer,
                None if token.looks_like_jwt() => TokenRefusal::Malformed,
                None => TokenRefusal::Unknown,
            };
            let verdict = self.holder_of(&token).await?.ok_or(otherwise);
            return Ok(TokenReport {
                verdict,
                claims,
                issuer: None,
                issuer_problem: None,
                peers: vec![],
            });
        };
        let judged =
            engine.identify(&self.tenant, config.clone(), Presented::Bearer(token)).await?;
        let lacking = |wanted: &Claims| {
            let mut lacking = wanted.clone();
            lacking.retain(|name, value| !claims.as_ref().is_some_and(|it| has(it, name, value)));
            lacking
        };
        let mut peers: Vec<_> =
            issuer.peers.iter().map(|(peer, wanted)| (peer.clone(), lacking(wanted))).collect();
        peers.sort_by_key(|(_, lacking)| lacking.len());
        Ok(TokenReport {
            verdict: judged.map(|peer| peer.owner.peer),
            issuer: Some(name.clone()),
            issuer_problem: engine.store.issuers.read(&self.tenant, &issuer.url).await?.0.problem,
            claims,
            peers,
        })
    }

    /// The peer whose secret accepts a static token.
    async fn holder_of(&self, token: &Token) -> Result<Option<PeerName>, ControlError> {
        let mut peers = self.peers().await?;
        peers.retain(|peer| peer.settings.has_token());
        let (named, others): (Vec<_>, Vec<_>) = peers
            .into_iter()
            .map(|it| it.name)
            .partition(|it| token.named_peer().as_ref() == Some(it));
        for names in [named, others] {
            let secrets = several_at_once(names.iter().map(|name| self.secret(name))).await?;
            if let Some(at) = secrets.iter().position(|it| it.accepts(token, self.engine.now())) {
                return Ok(Some(names[at].clone()));
            }
        }
        Ok(None)
    }
}
