//! Requests to a backend.

mod agentcore;
mod clients;
mod frames;
mod oauth;
mod private_ca;
mod reply;
mod request;
mod send;
mod sigv4;

use domain::config::Forward;
use domain::outbound::agentcore_runtime;
use percent_encoding::{CONTROLS, utf8_percent_encode};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Method};
use serde::Serialize;
use url::Url;

pub(crate) use self::clients::{Clients, LazyAws, client};
pub(crate) use self::frames::Frames;
pub(crate) use self::reply::{REPLY_BYTES, body, parse, unreadable};
use self::request::Authorizer;
pub(crate) use self::request::Request;
pub use self::send::UNTRUSTED_CERTIFICATE;
pub(crate) use self::send::{
    Backoff, ErrorReply, probe, read_json_retrying, read_once, read_retrying, retry_until_answered,
    send_once, send_once_for_success, unanswered,
};
use crate::{Caller, Credentials};

pub(crate) struct Http {
    client: Client,
    base: Url,
    headers: HeaderMap,
    authorizer: Option<Authorizer>,
}

impl Http {
    pub(crate) fn new(
        clients: &Clients,
        base: Url,
        credentials: &Credentials,
        caller: &Caller,
    ) -> Self {
        let authorizer = Authorizer::new(clients, credentials);
        let key = credentials.key.as_ref().filter(|_| authorizer.is_none());
        let bearer = key.map(|key| format!("Bearer {}", key.reveal()));
        let session = agentcore_runtime(&base).map(|_| agentcore::session_id(caller));
        let own = [
            ("authorization", bearer.as_deref()),
            ("traceparent", caller.traceparent.as_deref()),
            (agentcore::SESSION_HEADER, session.as_deref()),
        ];
        let extra =
            credentials.headers.iter().map(|(name, value)| (name.as_str(), Some(value.reveal())));
        let headers = own.into_iter().chain(extra).filter_map(|(name, value)| {
            let mut value = HeaderValue::from_str(value?).ok()?;
            value.set_sensitive(true);
            Some((HeaderName::try_from(name).ok()?, value))
        });
        let client = clients.get(&base, credentials.ca.as_deref());
        Self { client, base, headers: headers.collect(), authorizer }
    }

    pub(crate) fn is_agentcore(&self) -> bool {
        agentcore_runtime(&self.base).is_some()
    }

    pub(crate) fn signs_for_aws(&self) -> bool {
        matches!(self.authorizer, Some(Authorizer::Aws(_)))
    }

    /// People paste the URL of the endpoint where the base is meant.
    pub(crate) fn without_endpoint(mut self, endpoint: &str) -> Self {
        let path = self.base.path().trim_end_matches('/').strip_suffix(endpoint).map(str::to_owned);
        path.inspect(|path| self.base.set_path(path));
        self
    }

    /// Says who is calling in headers, where no peer can write.
    pub(crate) fn forwarding(mut self, forward: Forward, caller: &Caller) -> Self {
        let identity = [
            ("a2a-gateway-tenant", caller.owner.tenant.to_string()),
            ("a2a-gateway-peer", caller.owner.peer.to_string()),
            ("a2a-gateway-task", caller.task.to_string()),
            ("a2a-gateway-context", caller.context.to_string()),
        ];
        let subject = caller.subject.as_ref().map(|subject| {
            const ESCAPED: &percent_encoding::AsciiSet = &CONTROLS.add(b'%').add(b' ');
            ("a2a-gateway-subject", utf8_percent_encode(subject, ESCAPED).to_string())
        });
        let headers = identity.into_iter().chain(subject).filter(|_| forward.caller).filter_map(
            |(name, value)| {
                Some((HeaderName::from_static(name), HeaderValue::try_from(value).ok()?))
            },
        );
        self.headers.extend(headers);
        self
    }

    /// For servers whose paths start with `/v1`: the URL works with or without it.
    pub(crate) fn under_v1(mut self) -> Self {
        let path = self.base.path().trim_end_matches('/');
        self.base.set_path(&format!("{}/v1", path.strip_suffix("/v1").unwrap_or(path)));
        self
    }

    /// Sends the key as `x-api-key` too.
    pub(crate) fn with_api_key_header(mut self) -> Self {
        let key =
            self.headers.get(AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
        if let Some(Ok(mut key)) = key.map(HeaderValue::from_bytes) {
            key.set_sensitive(true);
            self.headers.entry("x-api-key").or_insert(key);
        }
        self
    }

    /// A leading `..` leaves the base's last segment. Others are escaped, being a backend's ids.
    fn request(&self, method: Method, path: &[&str], query: &[(&str, &str)]) -> Request {
        let mut url = self.base.clone();
        if let (Some(first), Ok(mut segments)) = (path.first(), url.path_segments_mut()) {
            segments.pop_if_empty();
            if *first == ".." {
                segments.pop();
            }
            segments.extend(path);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        let builder = self.client.request(method, url).headers(self.headers.clone());
        Request { builder, authorizer: self.authorizer.clone(), is_agentcore: self.is_agentcore() }
    }

    pub(crate) fn get(&self, path: &[&str]) -> Request {
        self.get_with(path, &[])
    }

    pub(crate) fn get_with(&self, path: &[&str], query: &[(&str, &str)]) -> Request {
        self.request(Method::GET, path, query)
    }

    pub(crate) fn post(&self, path: &[&str], body: &impl Serialize) -> Request {
        self.post_with(path, &[], body)
    }

    pub(crate) fn post_with(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
        body: &impl Serialize,
    ) -> Request {
        let request = self.request(Method::POST, path, query);
        Request { builder: request.builder.json(body), ..request }
    }
}
