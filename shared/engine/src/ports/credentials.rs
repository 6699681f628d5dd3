//! What a backend is called with, and which of that must never be shown.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use domain::config::BackendConfig;
use domain::outbound::{OutboundAuth, is_public_parameter};
use domain::token::Token;
use protocol::Json;

/// An agent's key and extra headers, as read from their secrets, and how they are used.
#[derive(Clone, Default, PartialEq)]
pub struct Credentials {
    /// A bearer token, or with OAuth the client's secret.
    pub key: Option<Token>,
    pub headers: BTreeMap<String, Token>,
    pub auth: Option<OutboundAuth>,
    /// More certificates to trust, in PEM.
    pub ca: Option<String>,
    pub obtained: ObtainedTokens,
}

/// The short-lived tokens that a backend has sent on behalf of some [`Credentials`].
#[derive(Clone, Default)]
pub struct ObtainedTokens(Arc<Mutex<Vec<Token>>>);

impl ObtainedTokens {
    pub fn add(&self, token: &Token) {
        let mut tokens = self.all();
        if !tokens.contains(token) {
            tokens.push(token.clone());
        }
    }

    fn all(&self) -> MutexGuard<'_, Vec<Token>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// They are a record of use, and make no credentials differ.
impl PartialEq for ObtainedTokens {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Credentials {
    /// Whatever a backend could echo that must not be stored or shown, longest first.
    pub fn secrets(&self, backend: &BackendConfig) -> Vec<String> {
        // A shorter one would match ordinary words, and is no secret.
        const SHORTEST: usize = 6;
        let obtained = self.obtained.all();
        let own = self.key.iter().chain(self.headers.values()).chain(&*obtained).map(Token::reveal);
        // The token alone, from `Bearer TOKEN`.
        let own = own.flat_map(|it| [it, it.rsplit(' ').next().unwrap_or(it)]).map(str::to_owned);
        let query = backend.url().into_iter().flat_map(url::Url::query_pairs);
        let query = query.filter(|it| !is_public_parameter(&it.0)).map(|it| it.1.into_owned());
        let spellings = own.chain(query).filter(|it| it.len() >= SHORTEST).flat_map(|secret| {
            let in_json = Json::of(&secret).as_str().trim_matches('"').to_owned();
            let in_url = url::form_urlencoded::byte_serialize(secret.as_bytes()).collect();
            [in_url, in_json.replace('/', "\\/"), in_json, secret]
        });
        let mut secrets: Vec<String> = spellings.collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        secrets.dedup();
        secrets
    }
}
