//! A LangGraph server: one thread per session, one run per message or resume.
//!
//! Its stream has no end event. Success, pause and cancel all just close it, so the run and then
//! the thread are asked what happened.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use async_stream::try_stream;
use domain::approval::Decision;
use domain::output::Chunk;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use protocol::{Content, Json, Part};
use reqwest::StatusCode;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::http::{self, Frames, Http, Pace};
use crate::{
    Backend, Caller, Event, Events, Pause, PauseKind, Resumption, Turn, events, just, openai,
    reason, started, then,
};

pub(crate) struct LangGraph {
    http: Http,
    assistant: String,
    thread: String,
}

#[derive(Deserialize)]
struct Run {
    status: String,
}

#[derive(Deserialize)]
struct Thread {
    status: Option<String>,
    values: Option<Values>,
    interrupts: Option<BTreeMap<String, Vec<Interrupt>>>,
}

#[derive(Deserialize)]
struct Values {
    messages: Option<Vec<Said>>,
}

#[derive(Deserialize)]
struct Interrupt {
    id: String,
    value: Json,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Said {
    r#type: String,
    role: String,
    content: Value,
    tool_calls: Vec<Value>,
}

/// The token of a pause.
#[derive(Serialize, Deserialize)]
struct Waiting {
    id: String,
    /// How many decisions LangChain's human-in-the-loop middleware wants, if it is what asked.
    actions: Option<usize>,
}

impl Said {
    fn is_agents(&self) -> bool {
        matches!(self.r#type.as_str(), "ai" | "AIMessageChunk") || self.role == "assistant"
    }

    /// Text blocks only, so that reasoning stays private.
    fn text(&self) -> String {
        let blocks = self.content.as_array().into_iter().flatten();
        let texts = blocks
            .filter(|block| block["type"] == "text")
            .filter_map(|block| block["text"].as_str());
        self.content.as_str().into_iter().chain(texts).collect()
    }
}

impl Interrupt {
    fn into_pause(self) -> Event {
        let value: Value = self.value.parse().unwrap_or_default();
        let waiting =
            Waiting { id: self.id, actions: value["action_requests"].as_array().map(Vec::len) };
        let kind = if waiting.actions.is_some() { PauseKind::Approval } else { PauseKind::Either };
        let part = value.as_str().map_or(Content::Data(self.value).into(), Part::text);
        Event::Paused(Pause {
            kind,
            parts: vec![part],
            token: Json::of(&waiting).as_str().to_owned(),
        })
    }
}

impl Thread {
    fn interrupts(&mut self) -> impl Iterator<Item = Interrupt> + use<> {
        self.interrupts.take().into_iter().flat_map(BTreeMap::into_values).flatten()
    }

    /// Parallel interrupts are put one at a time, so that an answer covers one request.
    fn ending(mut self) -> Vec<Event> {
        if let Some(interrupt) = self.interrupts().next() {
            return vec![interrupt.into_pause()];
        }
        // `interrupt_before` and `interrupt_after` stop a graph without saying what for.
        if self.status.as_deref() == Some("interrupted") {
            return vec![Event::failed(
                "The graph stopped at a breakpoint; the gateway resumes only interrupt().",
            )];
        }
        let last = self.values.and_then(|values| values.messages?.pop()).filter(Said::is_agents);
        let answer = last.map(|said| said.text()).filter(|text| !text.is_empty());
        answer.map(Event::answer).into_iter().chain([Event::Done]).collect()
    }
}

impl LangGraph {
    pub(crate) fn new(http: Http, assistant: String, caller: &Caller) -> Self {
        let thread = uuid::Uuid::try_parse(&caller.session).unwrap_or_default().to_string();
        Self { http, assistant, thread }
    }

    async fn thread(&self) -> Result<Thread, Event> {
        http::poll(|| self.http.get(&["threads", &self.thread]))
            .await?
            .ok_or(Event::failed(reason::FORGOTTEN))
    }

    async fn run(self: Arc<Self>, field: &str, value: impl Serialize) -> Result<Events, Event> {
        let settings = json!({
            "assistant_id": self.assistant, "if_not_exists": "create", "multitask_strategy": "reject",
            "stream_mode": ["messages-tuple"], "stream_resumable": true, "on_disconnect": "continue",
        });
        let mut body: BTreeMap<String, Json> = Json::of(&settings).parse().unwrap_or_default();
        body.insert(field.to_owned(), Json::of(&value));
        let response =
            http::send_once(self.http.post(&["threads", &self.thread, "runs", "stream"], &body))
                .await?;
        if response.status() == StatusCode::CONFLICT {
            return Err(Event::Busy(None));
        }
        let mut frames = Frames::with_keep_alives(http::accepted(response)?);
        let metadata: Value =
            http::parse(frames.next().await?.ok_or(Event::lost(reason::CUT))?.data)?;
        let run = metadata["run_id"].as_str().ok_or(Event::lost(reason::GARBLED))?;
        Ok(started(run, self.clone().follow(run.to_owned(), Some(frames))))
    }

    /// Without `frames`, the stream is replayed from its start and replaces the text so far.
    fn follow(self: Arc<Self>, run: String, mut frames: Option<Frames>) -> Events {
        events(try_stream! {
            let path = ["threads", &self.thread, "runs", &run];
            let (mut is_replay, mut replayed, hasher) = (false, HashSet::new(), RandomState::new());
            let (mut last_id, mut append, mut pace) = ("-1".into(), false, Pace::default());
            loop {
                while let Some(frame) = Frames::next_of(&mut frames).await? {
                    last_id = frame.last_event_id.unwrap_or(last_id);
                    let said = serde_json::from_str::<(Said, IgnoredAny)>(&frame.data).unwrap_or_default().0;
                    if frame.event != "messages" || !said.is_agents() {
                        continue;
                    }
                    for tool in said.tool_calls.iter().filter_map(|call| call["name"].as_str()).filter(|it| !it.is_empty()) {
                        yield Event::using(tool);
                    }
                    let text = said.text();
                    // The server subscribes and then replays, so what came in between comes twice.
                    // Its ids are only milliseconds, and do not tell on their own.
                    if !text.is_empty() && (!is_replay || replayed.insert(hasher.hash_one((&last_id, &text)))) {
                        yield Event::Output(Chunk { append, ..Chunk::text(text) });
                        append = true;
                    }
                }
                let status: Option<Run> = http::poll(|| self.http.get(&path)).await?;
                match status.ok_or(Event::failed(reason::FORGOTTEN))?.status.as_str() {
                    // A paused run is a `success` too; `interrupted` means canceled.
                    "success" => break,
                    "interrupted" => Err(Event::Stopped)?,
                    "error" | "timeout" => Err(Event::failed(reason::ERROR))?,
                    _ => pace.wait().await,
                }
                let rejoin = self.http.get(&[&path[..], &["stream"]].concat()).header("last-event-id", &*last_id);
                frames = http::call(rejoin).await.ok().map(Frames::with_keep_alives);
                is_replay = true;
            }
            for event in self.thread().await?.ending() {
                yield event;
            }
        })
    }
}

/// What `interrupt()` returns in the graph. A denial is `false`, since any text would be truthy.
fn resume_value(waiting: &Waiting, resumption: &Resumption) -> Json {
    let approved = resumption.decision.map(|decision| decision == Decision::Approve);
    match (approved, waiting.actions, resumption.turn.parts().as_slice()) {
        (Some(approved), Some(actions), _) => {
            let decision = json!({ "type": if approved { "approve" } else { "reject" } });
            Json::of(&json!({ "decisions": vec![decision; actions] }))
        }
        (Some(approved), None, _) => Json::of(&approved),
        (None, _, [Part { content: Content::Data(data), .. }]) => data.clone(),
        (None, ..) => Json::of(&resumption.turn.prompt.text),
    }
}

impl Backend for LangGraph {
    fn start(self: Arc<Self>, turn: Turn) -> Events {
        let messages = json!([{ "role": "user", "content": openai::content(&turn.prompt) }]);
        then(self.run("input", json!({ "messages": messages })))
    }

    fn rejoin(self: Arc<Self>, run: String, _: Option<String>) -> Events {
        self.follow(run, None)
    }

    fn resume(self: Arc<Self>, resumption: Resumption) -> Events {
        then(async move {
            let waiting: Waiting = http::parse(&resumption.token)?;
            // A resume with nothing pending would do nothing and report success.
            if !self.thread().await?.interrupts().any(|interrupt| interrupt.id == waiting.id) {
                let gone = Event::failed("The agent no longer waits for this answer.");
                return Ok(just(Event::Lapsed).chain(just(gone)).boxed());
            }
            let answers = BTreeMap::from([(&waiting.id, resume_value(&waiting, &resumption))]);
            self.run("command", BTreeMap::from([("resume", answers)])).await
        })
    }

    fn stop(self: Arc<Self>, run: String) -> Events {
        then(async move {
            let path = ["threads", &self.thread, "runs", &run, "cancel"];
            http::fetch(|| self.http.post(&path, &json!({}))).await?;
            let ending = self.clone().follow(run.clone(), None);
            // The replay would rewrite text that is already stored.
            Ok(ending
                .filter(|event| {
                    std::future::ready(!matches!(event, Event::Output(chunk) if !chunk.last))
                })
                .boxed())
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(http::probe(self.http.post(&["assistants", "search"], &json!({ "limit": 1 }))))
    }
}
