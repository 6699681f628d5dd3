//! Peer tokens, and the value of the secret that holds one.

use std::fmt;

use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::{PeerName, Time, digest};

const PREFIX: &str = "a2a_";
const MIN_CHARS: usize = 20;

/// A secret string. It never prints.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Token(String);

impl Token {
    /// White space around it is dropped, as a file or a shell may add some.
    pub fn new(text: &str) -> Self {
        Self(text.trim().to_owned())
    }

    /// A new token. It carries its peer's name, so checking it reads one secret.
    pub fn issue(peer: &PeerName, random: [u128; 2]) -> Self {
        Self(format!("{PREFIX}{peer}_{:032x}{:032x}", random[0], random[1]))
    }

    /// The peer that an issued token names. Only that peer's secret can confirm it.
    pub fn named_peer(&self) -> Option<PeerName> {
        self.0.strip_prefix(PREFIX)?.rsplit_once('_')?.0.parse().ok()
    }

    /// Why this may not be a peer's token.
    pub fn weakness(&self) -> Option<&'static str> {
        if self.0.len() < MIN_CHARS {
            Some("a token needs at least 20 characters")
        } else if self.0.starts_with("${") {
            Some("this is a placeholder, not a token")
        } else if self.0.starts_with('{') && self.0.ends_with('}') && self.0.contains('"') {
            Some("this is a JSON object, not a token")
        } else if !self.0.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ') {
            Some("a token must be printable ASCII, to fit in a header")
        } else {
            None
        }
    }

    /// Whether it has the three parts of a signed JWT. That proves nothing.
    pub fn looks_like_jwt(&self) -> bool {
        self.0.starts_with("ey") && self.0.split('.').count() == 3
    }

    pub fn digest(&self) -> String {
        digest(&self.0)
    }

    /// The text itself, which must not reach a log.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

/// What a peer's secret says. Without a token it is revoked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PeerSecret {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<Token>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<Previous>,
}

/// The token that a rotation replaced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Previous {
    pub sha256: String,
    pub until: Time,
}

impl PeerSecret {
    /// With no overlap for an older token.
    pub fn only(token: Token) -> Self {
        Self { token: Some(token), previous: None }
    }

    /// Reads a JSON object as the gateway writes it, and anything else as a bare token.
    pub fn parse(value: &str) -> Self {
        let mut secret = match serde_json::from_str::<serde_json::Map<_, _>>(value) {
            Ok(object) => serde_json::from_value(object.into()).unwrap_or_default(),
            Err(_) => Self::only(Token::new(value)),
        };
        secret.token.take_if(|token| token.weakness().is_some());
        secret
    }

    /// The text to store, which [`Self::parse`] reads back.
    pub fn to_value(&self) -> String {
        match (&self.token, &self.previous) {
            (None, _) => r#"{"revoked":true}"#.to_owned(),
            (Some(token), None) => token.0.clone(),
            (Some(_), Some(_)) => protocol::Json::of(self).as_str().to_owned(),
        }
    }

    /// The secret after a rotation to `next`, which keeps the present token good `until` then.
    pub fn rotated(&self, next: Token, until: Time) -> Self {
        let previous = self.token.as_ref().map(|token| Previous { sha256: token.digest(), until });
        Self { token: Some(next), previous }
    }

    /// Whether `presented` is the token, or the previous one within its overlap.
    pub fn accepts(&self, presented: &Token, now: Time) -> bool {
        let Some(token) = &self.token else { return false };
        let presented = presented.digest();
        let matches = |digest: &str| bool::from(digest.as_bytes().ct_eq(presented.as_bytes()));
        matches(&token.digest())
            || self.previous.as_ref().is_some_and(|old| now < old.until && matches(&old.sha256))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_token_lasts_for_the_overlap() {
        let peer = "team_a".parse().unwrap();
        let (old, new) = (Token::issue(&peer, [1, 2]), Token::issue(&peer, [3, 4]));
        let rotated = PeerSecret::only(old.clone()).rotated(new.clone(), Time(100));
        let secret = PeerSecret::parse(&rotated.to_value());
        assert_eq!(new.named_peer(), Some(peer));
        assert!(secret.accepts(&old, Time(99)));
        assert!(!secret.accepts(&old, Time(100)));
        assert!(secret.accepts(&new, Time(100)));
    }

    #[test]
    fn no_marker_placeholder_or_short_string_is_a_token() {
        let revoked = PeerSecret::default().to_value();
        for value in
            [&revoked, "${A_VERY_LONG_UNSET_VARIABLE}", "short", r#"{"token":1234567890123}"#]
        {
            assert!(!PeerSecret::parse(value).accepts(&Token::new(value), Time(0)), "{value}");
        }
    }

    #[test]
    fn a_token_saved_with_a_newline_works() {
        let secret = PeerSecret::parse("0123456789abcdefghij\r\n");
        assert!(secret.accepts(&Token::new("0123456789abcdefghij"), Time(0)));
    }
}
