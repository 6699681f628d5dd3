//! Whether a token is a peer's, judged by a copy of the peer's secret that grows old.
//!
//! The periods here keep two promises: a token that has ended stops within 30 s, and no number of
//! wrong tokens makes an instance read one secret more often than [`READ_GAP`].

use std::sync::Arc;
use std::time::Duration;

use crate::config::Peer;
use crate::identity::{VerifiedJwt, has_all};
use crate::token::{PeerSecret, Token};
use crate::{IssuerName, Time};

/// The least time between two reads of one secret, and between two rescans.
pub const READ_GAP: Duration = Duration::from_secs(5);
/// How long a read may take.
pub const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// How long after it was recorded a token is worth waiting for the next read.
pub const NEW_FOR: Duration = Duration::from_secs(30);
/// A copy this old is read again.
const REFRESH_AFTER: Duration = Duration::from_secs(18);
/// A copy this old counts for nothing. That leaves time for a stream's poll and a read.
const TRUSTED_FOR: Duration = Duration::from_secs(25);

/// A token, by the header that it came in.
#[derive(Debug, Hash)]
pub enum Presented {
    Bearer(Token),
    /// `X-API-Key`, which takes only static tokens.
    ApiKey(Token),
}

/// What shows that a call is a peer's.
#[derive(Debug)]
pub enum Proof {
    Static(Token),
    Jwt(IssuerName, VerifiedJwt),
}

impl Presented {
    pub fn token(&self) -> &Token {
        let (Self::Bearer(token) | Self::ApiKey(token)) = self;
        token
    }
}

impl Proof {
    /// Whether it is a JWT with the peer's identity.
    pub fn fits(&self, peer: &Peer) -> bool {
        let (Self::Jwt(issuer, jwt), Some(identity)) = (self, &peer.settings.identity) else {
            return false;
        };
        identity.issuer == *issuer && has_all(&jwt.claims, &identity.claims)
    }
}

/// What to do about a token.
#[derive(Debug, PartialEq)]
pub enum TokenCheck {
    Accept(Arc<Peer>),
    Refuse,
    /// Read the peer and its secret, and check again.
    Read,
    /// The secret cannot be read just now, so a refusal could be wrong.
    CannotTell,
}

/// One instance's copy of a peer and its secret.
#[derive(Default)]
pub struct KnownPeer {
    /// Unset if it has been removed, or may not send tasks.
    peer: Option<Arc<Peer>>,
    secret: PeerSecret,
    is_revoked: bool,
    read: Time,
    /// Later than `read` if the last read failed.
    tried: Time,
    recorded: Option<Token>,
}

impl KnownPeer {
    /// Judges a token by this copy, or asks for a newer one.
    pub fn check(&self, proof: &Proof, now: Time) -> TokenCheck {
        let (accepts, age) = (self.accepts(proof, now), now - self.read);
        let last_read_failed = self.tried > self.read;
        match &self.peer {
            _ if (!accepts || age >= REFRESH_AFTER) && now >= self.next_read() => TokenCheck::Read,
            _ if age >= TRUSTED_FOR || (!accepts && last_read_failed) => TokenCheck::CannotTell,
            Some(peer) if accepts => TokenCheck::Accept(peer.clone()),
            _ => TokenCheck::Refuse,
        }
    }

    fn accepts(&self, proof: &Proof, now: Time) -> bool {
        match proof {
            Proof::Static(token) => self.secret.accepts(token, now),
            Proof::Jwt(_, jwt) => {
                let is_theirs = self.peer.as_ref().is_some_and(|peer| proof.fits(peer));
                is_theirs && !self.is_revoked && now < jwt.expires
            }
        }
    }

    /// The earliest time at which the secret may be read again.
    pub fn next_read(&self) -> Time {
        self.tried + READ_GAP
    }

    /// A read begins. It counts as failed until [`Self::learn`] is called.
    pub fn begin_read(&mut self, now: Time) {
        self.tried = now;
    }

    /// Takes what a read that `began` then has found.
    pub fn learn(&mut self, peer: Option<Peer>, secret: Option<&str>, began: Time) {
        self.peer = peer.filter(|peer| peer.settings.inbound).map(Arc::new);
        let has_token = self.peer.as_ref().is_none_or(|peer| peer.settings.has_token());
        let secret = secret.map(PeerSecret::parse);
        // A peer with only an identity has no secret until it is revoked.
        self.is_revoked = secret.as_ref().map_or(has_token, |secret| secret.token.is_none());
        self.secret = secret.filter(|_| has_token).unwrap_or_default();
        (self.read, self.tried) = (began, began);
    }

    /// The digests of the tokens that may be this peer's.
    pub fn digests(&self) -> impl Iterator<Item = String> {
        let previous = self.secret.previous.as_ref().map(|previous| previous.sha256.clone());
        self.secret.token.iter().map(Token::digest).chain(previous).filter(|_| self.peer.is_some())
    }

    /// The peer's token, if that does not name the peer and this instance has not yet recorded
    /// whose it is. With the record, other instances find it without a rescan.
    pub fn unrecorded_token(&self, peer: &crate::PeerName) -> Option<Token> {
        let token = self.secret.token.clone().filter(|it| it.named_peer().as_ref() != Some(peer));
        token.filter(|token| self.recorded.as_ref() != Some(token))
    }

    /// See [`Self::unrecorded_token`].
    pub fn mark_recorded(&mut self, token: Token) {
        self.recorded = Some(token);
    }
}

#[cfg(test)]
mod tests {
    use super::TokenCheck::{Accept, CannotTell, Read, Refuse};
    use super::*;
    use crate::fixtures::{at, peer};

    #[test]
    fn a_copy_is_used_then_read_again_then_no_longer_trusted() {
        let [right, wrong] = [1, 2].map(|n| Token::issue(&peer().name, [n, n]));
        let accept = || Accept(Arc::new(peer()));
        // Seconds after the read: when a later read failed, and now.
        for (token, failed, now, expected) in [
            (&right, None, 17, accept()),
            (&right, None, 18, Read),
            (&right, Some(18), 22, accept()),
            (&right, Some(18), 23, Read),
            (&right, Some(23), 24, accept()),
            (&right, Some(23), 25, CannotTell),
            (&right, Some(5), 6, accept()),
            (&wrong, None, 4, Refuse),
            (&wrong, None, 5, Read),
            (&wrong, Some(5), 6, CannotTell),
        ] {
            let mut known = KnownPeer::default();
            known.learn(Some(peer()), Some(right.reveal()), at(0));
            failed.inspect(|failed| known.begin_read(at(*failed)));
            assert_eq!(
                known.check(&Proof::Static(token.clone()), at(now)),
                expected,
                "{failed:?}, {now}"
            );
        }
    }

    #[test]
    fn a_removed_outbound_or_secretless_peer_is_refused() {
        let token = Token::issue(&peer().name, [1, 1]);
        let mut outbound = peer();
        outbound.settings.inbound = false;
        let (secret, token) = (Some(token.reveal()), Proof::Static(token.clone()));
        for (peer, secret) in [(None, secret), (Some(outbound), secret), (Some(peer()), None)] {
            let mut known = KnownPeer::default();
            assert_eq!(known.check(&token, at(0)), Read);
            known.learn(peer, secret, at(0));
            assert_eq!((known.check(&token, at(1)), known.digests().count()), (Refuse, 0));
        }
    }
}
