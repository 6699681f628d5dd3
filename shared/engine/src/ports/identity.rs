//! Signatures, and the issuers of peers' JWTs.

use async_trait::async_trait;
use domain::identity::{Claims, Issuer, TokenRefusal, VerifiedJwt};
use domain::issuer_keys::Published;
use domain::token::Token;
use serde_json::Value;
use url::Url;

use super::Unused;
use crate::ServiceError;

/// Checks JWTs. It calls nothing.
pub trait JwtVerifier: Send + Sync {
    /// What a JWT says, which anyone could have written.
    fn unverified_claims(&self, token: &Token) -> Option<Claims>;

    /// Checks the signature by the `published` keys, and the issuer, audience and times.
    fn verify(
        &self,
        token: &Token,
        issuer: &Issuer,
        published: &Published,
    ) -> Result<VerifiedJwt, TokenRefusal>;
}

/// Reads an issuer's OIDC discovery. Its errors are for the operator.
#[async_trait]
pub trait IssuerClient: Send + Sync {
    async fn keys(&self, issuer: &Issuer) -> Result<Published, String>;

    /// Where callers get their tokens, if the issuer says.
    async fn token_url(&self, issuer: &Issuer) -> Result<Option<Url>, String>;
}

/// Signs cards with ES256.
pub trait CardSigner: Send + Sync {
    /// A new private key.
    fn new_key(&self) -> Result<Token, ServiceError>;

    /// As a JWK, with a `kid`.
    fn public_key(&self, private: &Token) -> Result<Value, ServiceError>;

    /// The signature of `message`, in base64url.
    fn sign(&self, private: &Token, message: &str) -> Result<String, ServiceError>;
}

impl JwtVerifier for Unused {
    fn unverified_claims(&self, _: &Token) -> Option<Claims> {
        None
    }

    fn verify(&self, _: &Token, _: &Issuer, _: &Published) -> Result<VerifiedJwt, TokenRefusal> {
        Err(TokenRefusal::Unknown)
    }
}

#[async_trait]
impl IssuerClient for Unused {
    async fn keys(&self, _: &Issuer) -> Result<Published, String> {
        Self::refuse("issuers").map_err(|error| error.to_string())
    }

    async fn token_url(&self, _: &Issuer) -> Result<Option<Url>, String> {
        Self::refuse("issuers").map_err(|error| error.to_string())
    }
}

impl CardSigner for Unused {
    fn new_key(&self) -> Result<Token, ServiceError> {
        Self::refuse("signing")
    }

    fn public_key(&self, _: &Token) -> Result<Value, ServiceError> {
        Self::refuse("signing")
    }

    fn sign(&self, _: &Token, _: &str) -> Result<String, ServiceError> {
        Self::refuse("signing")
    }
}
