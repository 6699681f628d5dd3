//! Peers that come with a JWT: the issuers that a tenant trusts, and whose token is whose.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::Url;

use crate::config::{TenantConfig, address};
use crate::{IssuerName, PeerName, SubjectId, Time};

/// The only issuer that may leave `https://` out of its `iss`.
const GOOGLE: &str = "accounts.google.com";
/// The claims that hold several values with spaces between them. In any other, a space is part of
/// the value, so that "Not Admins" does not contain "Admins".
pub const SPACE_SEPARATED: [&str; 3] = ["scope", "scopes", "scp"];

/// A token's claims, or those that a peer's tokens must have.
pub type Claims = Map<String, Value>;

/// One entry under `issuers`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issuer {
    pub url: Url,
    /// A token must name one of them. With none, it must have no `aud`.
    pub audiences: BTreeSet<String>,
    /// For the card: where callers get a token, and the scopes that they ask for.
    pub token_url: Option<Url>,
    pub scopes: BTreeSet<String>,
    /// More certificates to trust, in PEM.
    pub ca: Option<String>,
    /// A copy of each peer's [`Identity`], so that a token finds its peer without a read.
    pub peers: BTreeMap<PeerName, Claims>,
}

/// Which JWTs are a peer's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub issuer: IssuerName,
    pub claims: Claims,
}

/// A JWT whose signature, issuer, audience and times have been checked.
#[derive(Debug)]
pub struct VerifiedJwt {
    pub subject: String,
    pub expires: Time,
    pub claims: Claims,
}

/// Why a token is refused. These words hold nothing of the token, so they can be logged.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum TokenRefusal {
    #[error("it is not a current token of any peer")]
    Unknown,
    #[error("it is not a well-formed JWT")]
    Malformed,
    #[error("it came as `X-API-Key`, which takes only static tokens")]
    SentAsApiKey,
    #[error("it is not signed with RS256, PS256, ES256 or ES384")]
    Algorithm,
    #[error("its issuer does not publish the key that it names")]
    UnknownKey,
    #[error("its signature is wrong")]
    Signature,
    #[error("its `iss` is not exactly that of an issuer in the config")]
    Issuer,
    #[error("its `aud` is missing, or is not the issuer's `audience`")]
    Audience,
    #[error("it has expired, or has no `exp`")]
    Expired,
    #[error("it is not yet valid")]
    NotYetValid,
    #[error("it has no `sub` of 1 to 2,048 bytes, so its tasks could not be kept apart")]
    Subject,
    #[error("it is bound to a client's key (`cnf`), which the gateway cannot check")]
    BoundToKey,
    #[error("it lacks a claim of each peer")]
    NoPeer,
    #[error("it has the claims of more than one peer")]
    SeveralPeers,
    #[error("its peer is revoked, or has just been changed")]
    Revoked,
    /// Not a verdict: the caller gets 503.
    #[error("its issuer's keys cannot be fetched")]
    IssuerUnreachable,
}

impl TenantConfig {
    /// The issuer that a token's `iss` means. The exact spelling is checked with the signature.
    pub fn issuer_named(&self, iss: &str) -> Option<(&IssuerName, &Issuer)> {
        self.issuers.iter().find(|(_, issuer)| issuer.is_named_by(iss))
    }
}

impl Issuer {
    /// A slash at the end may differ, since people leave out Auth0's.
    pub fn is_named_by(&self, iss: &str) -> bool {
        let iss = if iss == GOOGLE { format!("https://{GOOGLE}") } else { iss.to_owned() };
        iss.parse().is_ok_and(|iss| address(&iss) == address(&self.url))
    }

    pub fn discovery_url(&self) -> String {
        format!("{}/.well-known/openid-configuration", address(&self.url))
    }

    /// The one peer that has all of its claims in the token.
    pub fn peer_of(&self, jwt: &VerifiedJwt) -> Result<&PeerName, TokenRefusal> {
        let mut fitting = self.peers.iter().filter(|(_, wanted)| has_all(&jwt.claims, wanted));
        match (fitting.next(), fitting.next()) {
            (Some((peer, _)), None) => Ok(peer),
            (None, _) => Err(TokenRefusal::NoPeer),
            _ => Err(TokenRefusal::SeveralPeers),
        }
    }

    /// For a token that was verified before `audiences` changed.
    pub fn is_audience_of(&self, jwt: &VerifiedJwt) -> bool {
        match self.audiences.is_empty() {
            true => !jwt.claims.contains_key("aud"),
            false => self.audiences.iter().any(|it| has(&jwt.claims, "aud", &it.as_str().into())),
        }
    }

    pub fn subject_id(&self, jwt: &VerifiedJwt) -> SubjectId {
        SubjectId::of(address(&self.url), &jwt.subject)
    }
}

/// Each `iss` that tokens may have, if the discovery document gives this one.
pub fn spellings(issuer: &str) -> Vec<&str> {
    let bare = issuer.strip_prefix("https://").filter(|host| *host == GOOGLE);
    [issuer].into_iter().chain(bare).collect()
}

impl Identity {
    /// Whether all of its tokens are one subject's.
    pub fn has_one_subject(&self) -> bool {
        self.claims.contains_key("sub")
    }
}

/// Whether `claims` has each of `wanted`.
pub fn has_all(claims: &Claims, wanted: &Claims) -> bool {
    wanted.iter().all(|(name, value)| has(claims, name, value))
}

/// Whether the claim is `wanted`, or is a list that contains it. An object wants nested claims.
pub fn has(claims: &Claims, name: &str, wanted: &Value) -> bool {
    let Some(claim) = claims.get(name) else {
        // Keycloak's own pages write a nested claim as `realm_access.roles`.
        let path = name.split_once('.').and_then(|(outer, rest)| Some((claims.get(outer)?, rest)));
        return path.is_some_and(|(outer, rest)| {
            outer.as_object().is_some_and(|it| has(it, rest, wanted))
        });
    };
    if let Some(nested) = wanted.as_object() {
        return claim.as_object().is_some_and(|claim| has_all(claim, nested));
    }
    let values = claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice);
    match wanted.as_str().filter(|_| SPACE_SEPARATED.contains(&name)) {
        Some(words) => {
            let given = || values.iter().filter_map(Value::as_str).flat_map(|it| it.split(' '));
            words.split_whitespace().all(|word| given().any(|it| it == word))
        }
        None => values.iter().any(|value| is_same(value, wanted)),
    }
}

/// Issuers differ in whether they quote `true` and numbers.
fn is_same(claim: &Value, wanted: &Value) -> bool {
    match (claim, wanted) {
        (Value::String(text), bare @ (Value::Bool(_) | Value::Number(_)))
        | (bare @ (Value::Bool(_) | Value::Number(_)), Value::String(text)) => {
            text.as_bytes() == bare.to_string().as_bytes()
        }
        _ => claim == wanted,
    }
}

#[test]
fn a_claim_is_met_by_its_value_and_by_no_near_miss() {
    use serde_json::json;
    for (wanted, token, is_met) in [
        (json!({ "azp": "app" }), json!({ "azp": "app" }), true),
        (json!({ "azp": "app" }), json!({ "azp": "App" }), false),
        (json!({ "azp": "app" }), json!({ "azp": "app2" }), false),
        (json!({ "azp": "app" }), json!({ "azp": "app other" }), false),
        (json!({ "azp": "app" }), json!({ "azp": { "app": true } }), false),
        (json!({ "azp": "app" }), json!({ "appid": "app" }), false),
        (json!({ "azp": "app", "tid": "t" }), json!({ "azp": "app" }), false),
        (json!({ "groups": "Admins" }), json!({ "groups": "Not Admins" }), false),
        (json!({ "groups": "Site Admins" }), json!({ "groups": ["a", "Site Admins"] }), true),
        (json!({ "roles": "send" }), json!({ "roles": ["sender", ["send"]] }), false),
        (json!({ "scope": "send" }), json!({ "scope": "read send" }), true),
        (json!({ "scope": "send" }), json!({ "scope": "read send:all" }), false),
        (json!({ "scp": "send read" }), json!({ "scp": ["read", "send"] }), true),
        (json!({ "scp": "send read" }), json!({ "scp": "send" }), false),
        (json!({ "realm": { "roles": "a" } }), json!({ "realm": { "roles": ["a"] } }), true),
        (json!({ "realm": { "roles": "a" } }), json!({ "realm": "a", "roles": "a" }), false),
        (json!({ "realm.roles": "a" }), json!({ "realm": { "roles": ["a"] } }), true),
        (json!({ "https://a.example/r": "a" }), json!({ "https://a.example/r": ["a"] }), true),
        (json!({ "verified": true }), json!({ "verified": "true" }), true),
        (json!({ "verified": true }), json!({ "verified": false }), false),
        (json!({ "id": "7" }), json!({ "id": 7 }), true),
    ] {
        let met = has_all(token.as_object().unwrap(), wanted.as_object().unwrap());
        assert_eq!(met, is_met, "{wanted} in {token}");
    }
}
