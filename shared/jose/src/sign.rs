//! Signs cards. A private key is a P-256 key in PKCS #8, as base64.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use domain::token::Token;
use engine::ServiceError;
use engine::ports::CardSigner;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse, ThumbprintHash};
use jsonwebtoken::{Algorithm, EncodingKey};
use serde_json::{Value, json};

/// The real [`CardSigner`].
pub struct Es256Signer;

fn failed(cause: impl std::error::Error + Send + Sync + 'static) -> ServiceError {
    ServiceError::permanent("the key that signs cards cannot be used", cause)
}

fn encoding_key(private: &Token) -> Result<EncodingKey, ServiceError> {
    Ok(EncodingKey::from_ec_der(&STANDARD.decode(private.reveal()).map_err(failed)?))
}

impl CardSigner for Es256Signer {
    fn new_key(&self) -> Result<Token, ServiceError> {
        let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).map_err(failed)?;
        Ok(Token::new(&STANDARD.encode(pair.to_pkcs8v1().map_err(failed)?)))
    }

    fn public_key(&self, private: &Token) -> Result<Value, ServiceError> {
        let key = encoding_key(private)?;
        let mut jwk = Jwk::from_encoding_key(&key, Algorithm::ES256).map_err(failed)?;
        jwk.common.key_id = Some(jwk.thumbprint(ThumbprintHash::SHA256).map_err(failed)?);
        jwk.common.public_key_use = Some(PublicKeyUse::Signature);
        Ok(json!(jwk))
    }

    fn sign(&self, private: &Token, message: &str) -> Result<String, ServiceError> {
        jsonwebtoken::crypto::sign(message.as_bytes(), &encoding_key(private)?, Algorithm::ES256)
            .map_err(failed)
    }
}
