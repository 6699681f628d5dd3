//! Requests to a backend.

mod frames;
mod reply;
mod send;

use std::time::Duration;

use domain::config::Forward;
use domain::limits::CONNECT_TIMEOUT;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, ClientBuilder, Method, RequestBuilder};
use serde::Serialize;
use url::Url;

pub(crate) use self::frames::Frames;
pub(crate) use self::reply::{REPLY_BYTES, body, parse, unreadable};
pub use self::send::UNTRUSTED_CERTIFICATE;
pub(crate) use self::send::{
    Backoff, ErrorReply, probe, read_json_retrying, read_once, read_retrying, retry_until_answered,
    send_once, send_once_for_success, unanswered,
};
use crate::{Caller, Credentials};

/// Its connections have TCP keep-alive, so that a NAT does not drop a long, silent call.
pub(crate) fn client() -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("a2a-gateway/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .tcp_keepalive(Duration::from_secs(15))
        // A connection that died while Lambda was frozen fails in a way that does not prove that
        // the run never began. A new one that fails does.
        .pool_max_idle_per_host(0)
}

pub(crate) struct Http {
    client: Client,
    base: Url,
    headers: HeaderMap,
}

impl Http {
    pub(crate) fn new(
        client: &Client,
        base: Url,
        credentials: &Credentials,
        caller: &Caller,
    ) -> Self {
        let bearer = credentials.key.as_ref().map(|key| format!("Bearer {}", key.reveal()));
        let own =
            [("authorization", bearer.as_deref()), ("traceparent", caller.traceparent.as_deref())];
        let extra =
            credentials.headers.iter().map(|(name, value)| (name.as_str(), Some(value.reveal())));
        let headers = own.into_iter().chain(extra).filter_map(|(name, value)| {
            let mut value = HeaderValue::from_str(value?).ok()?;
            value.set_sensitive(true);
            Some((HeaderName::try_from(name).ok()?, value))
        });
        Self { client: client.clone(), base, headers: headers.collect() }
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
        let headers =
            identity.into_iter().filter(|_| forward.caller).filter_map(|(name, value)| {
                Some((HeaderName::from_static(name), HeaderValue::try_from(value).ok()?))
            });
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
    fn request(&self, method: Method, path: &[&str], query: &[(&str, &str)]) -> RequestBuilder {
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
        self.client.request(method, url).headers(self.headers.clone())
    }

    pub(crate) fn get(&self, path: &[&str]) -> RequestBuilder {
        self.get_with(path, &[])
    }

    pub(crate) fn get_with(&self, path: &[&str], query: &[(&str, &str)]) -> RequestBuilder {
        self.request(Method::GET, path, query)
    }

    pub(crate) fn post(&self, path: &[&str], body: &impl Serialize) -> RequestBuilder {
        self.post_with(path, &[], body)
    }

    pub(crate) fn post_with(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
        body: &impl Serialize,
    ) -> RequestBuilder {
        self.request(Method::POST, path, query).json(body)
    }
}
