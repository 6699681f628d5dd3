//! An OIDC issuer for the tokens and outages that a real one will not give. It signs with aws-lc
//! itself, so that the gateway's JWT library is not its own judge.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair, RsaKeyPair, UnparsedPublicKey};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use engine::ports::{Clock, System};
use http::{StatusCode, Uri};
use serde_json::{Value, json};

use super::merged;

pub(crate) const AUDIENCE: &str = "api://agents";

pub(crate) fn encoded(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

/// In seconds.
pub(crate) fn now() -> u64 {
    System.now().seconds()
}

/// Whether `signature` is that of `message` by the P-256 key `jwk`.
pub(crate) fn is_signed_by(jwk: &Value, message: &str, signature: &Value) -> bool {
    let bytes = |value: &Value| URL_SAFE_NO_PAD.decode(value.as_str().unwrap()).unwrap();
    let point = [vec![4], bytes(&jwk["x"]), bytes(&jwk["y"])].concat();
    let key = UnparsedPublicKey::new(&signature::ECDSA_P256_SHA256_FIXED, point);
    key.verify(message.as_bytes(), &bytes(signature)).is_ok()
}

/// It takes long to make, so there is one.
static RSA: LazyLock<RsaKeyPair> =
    LazyLock::new(|| RsaKeyPair::generate(KeySize::Rsa2048).unwrap());

#[derive(Clone)]
pub(crate) struct Key {
    pub(crate) id: String,
    algorithm: &'static str,
    curve: Option<Arc<EcdsaKeyPair>>,
}

impl Key {
    pub(crate) fn new(algorithm: &'static str, id: &str) -> Self {
        let curve = match algorithm {
            "ES256" => Some(&signature::ECDSA_P256_SHA256_FIXED_SIGNING),
            "ES384" => Some(&signature::ECDSA_P384_SHA384_FIXED_SIGNING),
            _ => None,
        };
        let curve = curve.map(|curve| EcdsaKeyPair::generate(curve).unwrap().into());
        Self { id: id.to_owned(), algorithm, curve }
    }

    pub(crate) fn jwk(&self) -> Value {
        let Some(pair) = &self.curve else {
            let modulus = RSA.public_key().modulus();
            let n = encoded(modulus.big_endian_without_leading_zero());
            return json!({ "kty": "RSA", "kid": self.id, "use": "sig", "n": n, "e": "AQAB" });
        };
        let point = &pair.public_key().as_ref()[1..];
        let (x, y) = point.split_at(point.len() / 2);
        let curve = format!("P-{}", 8 * x.len());
        json!({ "kty": "EC", "kid": self.id, "crv": curve, "x": encoded(x), "y": encoded(y) })
    }

    /// A claim or a header field that is null is left out.
    pub(crate) fn sign(&self, header: Value, claims: &Value) -> String {
        let header = merged(json!({ "alg": self.algorithm, "kid": self.id }), header);
        let parts = [header, claims.clone()].map(|mut part| {
            part.as_object_mut().unwrap().retain(|_, value| !value.is_null());
            encoded(part.to_string())
        });
        let (message, random) = (parts.join("."), SystemRandom::new());
        let mut signed = vec![0; 256];
        match (&self.curve, self.algorithm) {
            (Some(pair), _) => {
                signed = pair.sign(&random, message.as_bytes()).unwrap().as_ref().into()
            }
            (None, "PS256") => RSA
                .sign(&signature::RSA_PSS_SHA256, &random, message.as_bytes(), &mut signed)
                .unwrap(),
            (None, _) => RSA
                .sign(&signature::RSA_PKCS1_SHA256, &random, message.as_bytes(), &mut signed)
                .unwrap(),
        }
        format!("{message}.{}", encoded(signed))
    }
}

#[derive(Default)]
pub(crate) struct IssuerState {
    pub(crate) keys: Vec<Value>,
    pub(crate) is_down: bool,
    /// It takes requests and answers none.
    pub(crate) hangs: bool,
    pub(crate) paths: Vec<String>,
}

/// It is an issuer at any path. At one that starts with `/slash`, its name ends in a slash.
pub(crate) struct Issuer {
    pub(crate) url: String,
    pub(crate) key: Key,
    state: Arc<Mutex<IssuerState>>,
}

impl Issuer {
    pub(crate) async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, key) =
            (format!("http://{}", listener.local_addr().unwrap()), Key::new("ES256", "k1"));
        let state =
            Arc::new(Mutex::new(IssuerState { keys: vec![key.jwk()], ..Default::default() }));
        let (origin, shared) = (url.clone(), state.clone());
        let serve = async move |uri: Uri| match reply(&origin, uri.path(), &shared) {
            Some(response) => response,
            None => std::future::pending().await,
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(serve)).into_future());
        Self { url, key, state }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, IssuerState> {
        self.state.lock().unwrap()
    }

    pub(crate) fn fetches(&self) -> usize {
        self.state().paths.iter().filter(|path| *path == "/keys").count()
    }

    /// Its entry under `issuers`.
    pub(crate) fn entry(&self) -> Value {
        json!({ "url": self.url, "audience": AUDIENCE })
    }

    /// Those of the user `ada` of the client `shop`, with `changes` over them.
    pub(crate) fn claims(&self, changes: Value) -> Value {
        let usual = json!({
            "iss": self.url, "aud": AUDIENCE, "sub": "ada", "azp": "shop", "exp": now() + 3600,
        });
        merged(usual, changes)
    }

    pub(crate) fn token(&self, changes: Value) -> String {
        self.key.sign(json!({}), &self.claims(changes))
    }
}

fn reply(origin: &str, path: &str, state: &Mutex<IssuerState>) -> Option<Response> {
    let mut state = state.lock().unwrap();
    state.paths.push(path.to_owned());
    let document = match path.strip_suffix("/.well-known/openid-configuration") {
        _ if state.hangs => return None,
        _ if state.is_down => return Some(StatusCode::BAD_GATEWAY.into_response()),
        Some(base) => json!({
            "issuer": format!("{origin}{base}{}", if base.starts_with("/slash") { "/" } else { "" }),
            "jwks_uri": format!("{origin}/keys"),
            "token_endpoint": format!("{origin}/token"),
        }),
        None => json!({ "keys": state.keys }),
    };
    Some(Json(document).into_response())
}
