//! Checks a JWT, with each of the library's lax defaults turned off.

use domain::Time;
use domain::identity::{Claims, Issuer, TokenRefusal, VerifiedJwt, spellings};
use domain::issuer_keys::{KeyMaterial, PublicKey, Published};
use domain::token::Token;
use engine::ports::JwtVerifier;
use jsonwebtoken::errors::{Error, ErrorKind};
use jsonwebtoken::{Algorithm, DecodingKey, Validation, dangerous};
use serde::Deserialize;

/// Each with the curve of its key. RSA has none.
const ALGORITHMS: [(&str, Algorithm, Option<&str>); 4] = [
    ("RS256", Algorithm::RS256, None),
    ("PS256", Algorithm::PS256, None),
    ("ES256", Algorithm::ES256, Some("P-256")),
    ("ES384", Algorithm::ES384, Some("P-384")),
];
/// In seconds, for `nbf` alone: an issuer whose clock is ahead would have its new tokens refused.
const CLOCK_SKEW: u64 = 5;
/// The longest ARN of an AWS principal.
const SUBJECT_BYTES: usize = 2048;
/// A token that names no key is tried with this many.
const KEYS_TRIED: usize = 8;

/// The real [`JwtVerifier`].
pub struct StrictVerifier;

/// All that is read of a header. Its `jku`, `jwk` and `x5u` choose nothing.
#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
}

impl JwtVerifier for StrictVerifier {
    fn unverified_claims(&self, token: &Token) -> Option<Claims> {
        dangerous::insecure_decode_claims(token.reveal()).ok()
    }

    fn verify(
        &self,
        token: &Token,
        issuer: &Issuer,
        published: &Published,
    ) -> Result<VerifiedJwt, TokenRefusal> {
        let Header { alg, kid } = header(token).ok_or(TokenRefusal::Malformed)?;
        let allowed = ALGORITHMS.into_iter().find(|(name, ..)| *name == alg);
        let (_, algorithm, curve) = allowed.ok_or(TokenRefusal::Algorithm)?;
        let validation = validation(algorithm, issuer, published);

        let mut named =
            published.keys.iter().filter(|key| kid.is_none() || key.kid == kid).peekable();
        named.peek().ok_or(TokenRefusal::UnknownKey)?;
        let fitting = named.filter(|key| key.alg.as_ref().is_none_or(|only| *only == alg));
        for key in fitting.filter_map(|key| decoding_key(key, curve)).take(KEYS_TRIED) {
            match jsonwebtoken::decode(token.reveal(), &key, &validation).map_err(refusal) {
                Err(TokenRefusal::Signature) => {}
                outcome => return verified(outcome?.claims),
            }
        }
        Err(TokenRefusal::Signature)
    }
}

/// The library's own reading fails for `alg: none` without saying why.
fn header(token: &Token) -> Option<Header> {
    use base64::Engine;
    let encoded = token.reveal().split('.').next()?;
    let json = base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(encoded).ok()?;
    serde_json::from_slice(&json).ok()
}

fn validation(algorithm: Algorithm, issuer: &Issuer, published: &Published) -> Validation {
    let mut validation = Validation::new(algorithm);
    validation.set_issuer(&spellings(&published.issuer));
    // By default a token passes that has no `iss` or no `aud`. With no audience set, the library
    // refuses any token that has one.
    validation.set_required_spec_claims(&["exp", "iss"]);
    if !issuer.audiences.is_empty() {
        validation.set_audience(&Vec::from_iter(&issuer.audiences));
        validation.required_spec_claims.insert("aud".to_owned());
    }
    validation.validate_nbf = true;
    // The library has one leeway for both ends, and a token is to end at the very second of `exp`.
    validation.leeway = CLOCK_SKEW;
    validation.reject_tokens_expiring_in_less_than = CLOCK_SKEW + 1;
    validation
}

fn decoding_key(key: &PublicKey, curve: Option<&str>) -> Option<DecodingKey> {
    match &key.material {
        KeyMaterial::Rsa { n, e } if curve.is_none() => DecodingKey::from_rsa_components(n, e).ok(),
        KeyMaterial::EllipticCurve { crv, x, y } if curve == Some(crv) => {
            DecodingKey::from_ec_components(x, y).ok()
        }
        _ => None,
    }
}

fn verified(claims: Claims) -> Result<VerifiedJwt, TokenRefusal> {
    // RFC 9449 §7.2: such a token must not be taken as a bearer token.
    if claims.contains_key("cnf") {
        return Err(TokenRefusal::BoundToKey);
    }
    let subject = claims.get("sub").and_then(|sub| sub.as_str());
    let subject = subject.filter(|sub| (1..=SUBJECT_BYTES).contains(&sub.len()));
    let seconds = claims.get("exp").and_then(|exp| exp.as_f64()).unwrap_or_default();
    Ok(VerifiedJwt {
        subject: subject.ok_or(TokenRefusal::Subject)?.to_owned(),
        expires: Time((seconds * 1000.0) as u64),
        claims,
    })
}

fn refusal(error: Error) -> TokenRefusal {
    use ErrorKind::{InvalidClaimFormat, MissingRequiredClaim};
    match error.kind() {
        ErrorKind::InvalidSignature => TokenRefusal::Signature,
        ErrorKind::ExpiredSignature => TokenRefusal::Expired,
        ErrorKind::ImmatureSignature => TokenRefusal::NotYetValid,
        ErrorKind::InvalidIssuer => TokenRefusal::Issuer,
        ErrorKind::InvalidAudience => TokenRefusal::Audience,
        MissingRequiredClaim(claim) | InvalidClaimFormat(claim) => match claim.as_str() {
            "exp" => TokenRefusal::Expired,
            "aud" => TokenRefusal::Audience,
            _ => TokenRefusal::Malformed,
        },
        _ => TokenRefusal::Malformed,
    }
}
