//! A crew deployed on CrewAI AMP: kick off, then poll.
//!
//! Its documentation and its own clients disagree on the status path and body, so both are read.

use std::sync::Arc;

use async_stream::try_stream;
use domain::text::{Detail, parts_as_text};
use domain::{Cause, Failure};
use futures_util::future::BoxFuture;
use protocol::Part;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::http::{self, Backoff, Http};
use crate::{Backend, RunEvent, RunEvents, Turn, cause, events, reason, started, then};

pub(crate) struct CrewAi {
    pub(crate) http: Http,
    /// The crew's input that takes the peer's text.
    pub(crate) input: String,
    /// The inputs that the operator has set.
    pub(crate) fixed: Map<String, Value>,
}

#[derive(Deserialize)]
struct Kickoff {
    kickoff_id: String,
}

#[derive(Deserialize)]
struct KickoffStatus {
    /// Where both are given, this is the state and `status` is a sentence.
    state: Option<String>,
    status: Option<String>,
    #[serde(default)]
    result: Value,
    #[serde(default)]
    result_json: Value,
    error: Option<Value>,
}

/// The names in a reply to `GET /inputs`, which has them as a list or as a map's keys.
fn declared(reply: &[u8]) -> Vec<String> {
    match &http::parse::<Value>(reply).unwrap_or_default()["inputs"] {
        Value::Object(inputs) => inputs.keys().cloned().collect(),
        list => serde_json::from_value(list.clone()).unwrap_or_default(),
    }
}

fn output(result: &Value) -> Option<String> {
    match result {
        Value::String(text) => Some(text.clone()).filter(|text| !text.trim().is_empty()),
        Value::Object(fields) if fields.contains_key("output") => output(&fields["output"]),
        Value::Object(fields) if fields.is_empty() => None,
        Value::Null => None,
        other => Some(other.to_string()),
    }
}

impl CrewAi {
    async fn status(&self, run: &str) -> Result<KickoffStatus, RunEvent> {
        for path in [["status", run], [run, "status"]] {
            if let Some(status) = http::read_json_retrying(|| self.http.get(&path)).await? {
                return Ok(status);
            }
        }
        Err(RunEvent::failed(reason::FORGOTTEN))
    }

    /// A data part fills the inputs that the crew declares and the operator has not set.
    async fn inputs(&self, turn: &Turn) -> Result<Map<String, Value>, RunEvent> {
        let mut inputs = Map::from_iter([(self.input.clone(), json!(turn.prompt.text))]);
        let objects = turn.message.parts.iter().filter_map(Part::as_data);
        let offered: Map<_, _> =
            objects.filter_map(|it| it.parse::<Map<_, _>>()).flatten().collect();
        if !offered.is_empty() {
            let reply = http::read_once(self.http.get(&["inputs"])).await?;
            let reply = match reply {
                Some(response) => http::body(response).await.unwrap_or_default(),
                None => Vec::new(),
            };
            let has_text = !parts_as_text(&turn.message.parts, Detail::Text).trim().is_empty();
            for name in declared(&reply).into_iter().filter(|name| *name != self.input || !has_text)
            {
                // AMP takes only strings.
                let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
                inputs.extend(offered.get(&name).map(|value| (name, json!(text(value)))));
            }
        }
        inputs.extend(self.fixed.clone());
        Ok(inputs)
    }
}

impl Backend for CrewAi {
    fn start(self: Arc<Self>, turn: Turn) -> RunEvents {
        then(async move {
            let request =
                self.http.post(&["kickoff"], &json!({ "inputs": self.inputs(&turn).await? }));
            let kickoff: Kickoff =
                http::parse(http::body(http::send_once_for_success(request).await?).await?)?;
            Ok(started(&kickoff.kickoff_id, self.rejoin(kickoff.kickoff_id.clone(), None)))
        })
    }

    fn rejoin(self: Arc<Self>, run: String, _: Option<String>) -> RunEvents {
        events(try_stream! {
            let mut backoff = Backoff::default();
            let answer = loop {
                backoff.wait().await;
                let KickoffStatus { state, status, result, result_json, error } = self.status(&run).await?;
                let name = state.as_ref().or(status.as_ref());
                let name = name.ok_or_else(|| http::unreadable("no state or status", &result.to_string()))?;
                match name.to_lowercase().as_str() {
                    "completed" | "success" => break output(&result).or_else(|| output(&result_json)),
                    "error" | "failed" | "failure" => {
                        let sentence = status.filter(|_| state.is_some()).or_else(|| output(&result));
                        let words = error.as_ref().map(cause::in_json).or(sentence.map(Cause::saying));
                        Err(RunEvent::failed(reason::ERROR).because(words.unwrap_or_default()))?
                    }
                    "not found" => Err(RunEvent::failed(reason::FORGOTTEN))?,
                    "revoked" => Err(RunEvent::Stopped)?,
                    _ => {}
                }
            };
            yield RunEvent::answer(answer.unwrap_or_default());
            yield RunEvent::Done;
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async {
            let mut unset = declared(&http::probe(self.http.get(&["inputs"])).await?);
            unset.retain(|name| *name != self.input && !self.fixed.contains_key(name));
            if unset.is_empty() {
                return Ok(());
            }
            Err(Failure::from(format!(
                "the crew needs inputs that a text message does not give: {}. The text goes to `{}`; \
                 choose its input with `input`, and set the others in `inputs` unless every peer sends them as data",
                unset.join(", "),
                self.input,
            )))
        })
    }
}
