//! A server that answers as a test's function says, for replies that no [`super::Mock`] run gives.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode, Uri};
use serde_json::{Value, json};

use super::{Gateway, SECRET, merged};

#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// With its query.
    pub(crate) path: String,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Value,
    pub(crate) form: Value,
}

/// A status and a body, which is a stream unless it starts with `{`. A body that ends in [`STALL`]
/// stays open, and one that ends in [`CUT`] breaks off.
pub(crate) type Reply = (u16, String);
pub(crate) const STALL: &str = ":stall\n";
pub(crate) const CUT: &str = ":cut\n";

pub(crate) fn sse(frames: impl IntoIterator<Item = Value>) -> String {
    frames.into_iter().map(|frame| format!("data: {frame}\n\n")).collect()
}

pub(crate) struct Playback {
    pub(crate) url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Playback {
    /// `reply` is given the request and those before it.
    pub(crate) async fn start(reply: fn(&Request, &[Request]) -> Reply) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = requests.clone();
        let play = async move |uri: Uri, headers, body: Bytes| {
            let request = Request {
                path: uri.to_string(),
                headers,
                body: serde_json::from_slice(&body).unwrap_or_default(),
                form: url::form_urlencoded::parse(&body).into_owned().collect(),
            };
            let mut seen = seen.lock().unwrap();
            let (status, body) = reply(&request, &seen);
            seen.push(request);
            let media_type =
                if body.starts_with('{') { "application/json" } else { "text/event-stream" };
            (StatusCode::from_u16(status).unwrap(), [("content-type", media_type)], streamed(body))
                .into_response()
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(play)).into_future());
        Self { url, requests }
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub(crate) fn last(&self) -> Request {
        self.requests().pop().unwrap()
    }

    /// A gateway whose one agent is this server. Of its peers, `ann` may approve and `bob` may not.
    pub(crate) async fn behind(&self, agent: Value) -> Gateway {
        let agent = merged(json!({ "url": self.url, "apiKey": SECRET }), agent);
        let peers = json!({ "ann": { "mayApprove": ["it"] }, "bob": {} });
        Gateway::with(json!({ "agents": { "it": agent }, "defaultAgent": "it", "peers": peers }))
            .await
    }
}

fn streamed(body: String) -> Body {
    let first = |body: String| stream::iter([Ok::<_, Infallible>(body)]);
    if body.ends_with(STALL) {
        return Body::from_stream(first(body).chain(stream::pending()));
    }
    if body.ends_with(CUT) {
        // An error at once would keep what came before it from being sent.
        let cut = async {
            tokio::time::sleep(Duration::from_millis(200)).await;
            Err("cut")
        };
        return Body::from_stream(stream::iter([Ok(body)]).chain(stream::once(cut)));
    }
    body.into()
}
