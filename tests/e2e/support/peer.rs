use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};

use super::{call, eventually, id_of, merged, message, state};

#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) http: reqwest::Client,
    pub(crate) base: String,
    pub(crate) token: String,
    pub(crate) headers: Vec<(&'static str, String)>,
}

impl Peer {
    pub(crate) fn to(&self, agent: &str) -> Self {
        Self { base: format!("{}agents/{agent}/", self.base), ..self.clone() }
    }

    pub(crate) fn with_header(&self, name: &'static str, value: impl ToString) -> Self {
        Self { headers: vec![(name, value.to_string())], ..self.clone() }
    }

    /// Asks for output in pieces, by the card's extension.
    pub(crate) fn asking_for_tokens(&self) -> Self {
        self.with_header("a2a-extensions", domain::delivery::TOKENS_EXTENSION)
    }

    pub(crate) fn with_token(&self, token: &str) -> Self {
        Self { token: token.to_owned(), ..self.clone() }
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self
            .http
            .request(method, format!("{}a2a/v1{path}", self.base))
            .bearer_auth(&self.token);
        self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value))
    }

    pub(crate) async fn post(&self, body: impl Into<reqwest::Body>) -> Response {
        self.request(Method::POST, "").body(body).send().await.unwrap()
    }

    pub(crate) async fn exchange(&self, body: impl ToString) -> (u16, Value) {
        let response = self.post(body.to_string()).await;
        (response.status().as_u16(), response.json().await.unwrap())
    }

    pub(crate) async fn rest(&self, method: Method, path: &str, body: Value) -> (u16, Value) {
        let response = self.request(method, path).json(&body).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    /// The HTTP status of a harmless call.
    pub(crate) async fn knock(&self) -> u16 {
        self.exchange(call("GetExtendedAgentCard", json!({}))).await.0
    }

    pub(crate) async fn result(&self, method: &str, params: Value) -> Value {
        let (_, mut response) = self.exchange(call(method, params)).await;
        assert!(response.get("result").is_some(), "{method}: {response}");
        response["result"].take()
    }

    pub(crate) async fn refusal(&self, method: &str, params: Value) -> i64 {
        let (_, response) = self.exchange(call(method, params)).await;
        response["error"]["code"]
            .as_i64()
            .unwrap_or_else(|| panic!("{method} was not refused: {response}"))
    }

    pub(crate) async fn send(&self, text: &str, fields: Value) -> Value {
        self.result("SendMessage", message(text, fields)).await["task"].take()
    }

    /// Sends without waiting.
    pub(crate) async fn submit(&self, text: &str, fields: Value) -> Value {
        let params = merged(
            message(text, fields),
            json!({ "configuration": { "returnImmediately": true } }),
        );
        self.result("SendMessage", params).await["task"].take()
    }

    pub(crate) async fn get(&self, task: &Value) -> Value {
        self.result("GetTask", id_of(task)).await
    }

    /// The task once it has ended or waits for the peer.
    pub(crate) async fn settled(&self, task: &Value) -> Value {
        eventually("the task", async || {
            Some(self.get(task).await)
                .filter(|task| !matches!(state(task), "SUBMITTED" | "WORKING"))
        })
        .await
    }

    pub(crate) async fn stream(&self, method: &str, params: Value) -> Events {
        Events::of(self.post(call(method, params).to_string()).await)
    }
}

pub(crate) struct Events {
    response: Response,
    buffer: Vec<u8>,
}

impl Events {
    pub(crate) fn of(response: Response) -> Self {
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Self { response, buffer: Vec::new() }
    }

    /// An event's id, 0 if it has none, and its data; for JSON-RPC that is its `result` if any.
    pub(crate) async fn next(&mut self) -> Option<(u64, Value)> {
        loop {
            let Some(end) = self.buffer.windows(2).position(|pair| pair == b"\n\n") else {
                self.buffer.extend(self.response.chunk().await.unwrap()?);
                continue;
            };
            let frame = String::from_utf8(self.buffer.drain(..end + 2).collect()).unwrap();
            let field = |name| frame.lines().find_map(|line| line.strip_prefix(name));
            if let Some(data) = field("data: ") {
                let data: Value = serde_json::from_str(data).unwrap();
                return Some((
                    field("id: ").map_or(0, |id| id.parse().unwrap()),
                    data.get("result").cloned().unwrap_or(data),
                ));
            }
        }
    }

    pub(crate) async fn task(&mut self) -> Value {
        self.next().await.unwrap().1["task"].take()
    }

    pub(crate) async fn rest(mut self) -> Vec<(u64, Value)> {
        let mut events = Vec::new();
        while let Some(event) = self.next().await {
            events.push(event);
        }
        events
    }
}
