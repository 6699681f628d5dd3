//! A crew deployed on CrewAI AMP: kick off, then poll.
//!
//! Its documentation and its own clients disagree on the status path and body, so both are read.

use std::sync::Arc;

use async_stream::try_stream;
use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::http::{self, Http, Pace};
use crate::{Backend, Event, Events, Turn, events, reason, started, then};

pub(crate) struct CrewAi {
    pub(crate) http: Http,
    /// The crew's input that takes the peer's text.
    pub(crate) input: String,
}

#[derive(Deserialize)]
struct Kickoff {
    kickoff_id: String,
}

#[derive(Deserialize)]
struct Status {
    /// Where both are given, this is the state and `status` is a sentence.
    state: Option<String>,
    status: Option<String>,
    result: Option<Value>,
}

impl CrewAi {
    async fn status(&self, run: &str) -> Result<Status, Event> {
        for path in [["status", run], [run, "status"]] {
            if let Some(status) = http::poll(|| self.http.get(&path)).await? {
                return Ok(status);
            }
        }
        Err(Event::failed(reason::FORGOTTEN))
    }
}

fn output(result: Option<Value>) -> Option<String> {
    match result? {
        Value::String(text) => Some(text),
        Value::Object(mut fields) if fields.contains_key("output") => {
            output(fields.remove("output"))
        }
        Value::Null => None,
        other => Some(other.to_string()),
    }
}

impl Backend for CrewAi {
    fn start(self: Arc<Self>, turn: Turn) -> Events {
        let request =
            self.http.post(&["kickoff"], &json!({ "inputs": { &self.input: turn.prompt.text } }));
        then(async move {
            let kickoff: Kickoff = http::parse(http::body(http::call(request).await?).await?)?;
            Ok(started(&kickoff.kickoff_id, self.rejoin(kickoff.kickoff_id.clone(), None)))
        })
    }

    fn rejoin(self: Arc<Self>, run: String, _: Option<String>) -> Events {
        events(try_stream! {
            let mut pace = Pace::default();
            let result = loop {
                pace.wait().await;
                let Status { state, status, result } = self.status(&run).await?;
                match state.or(status).ok_or(Event::lost(reason::GARBLED))?.to_lowercase().as_str() {
                    "completed" | "success" => break result,
                    "error" | "failed" | "failure" => Err(Event::failed(reason::ERROR))?,
                    "not found" => Err(Event::failed(reason::FORGOTTEN))?,
                    "revoked" => Err(Event::Stopped)?,
                    _ => {}
                }
            };
            yield Event::answer(output(result).ok_or(Event::failed(reason::EMPTY))?);
            yield Event::Done;
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(http::probe(self.http.get(&["inputs"])))
    }
}
