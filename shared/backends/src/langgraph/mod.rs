//! A LangGraph server: one thread per session, one run per message or resume.
//!
//! Its stream has no end event. Success, pause and cancel all just close it, so the run and then
//! the thread's state are asked what happened. The thread's own record is not: when subgraphs are
//! streamed, it may show a subgraph's state.

mod ending;
mod interrupt;
mod messages;
mod snapshot;

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use domain::output::Chunk;
use domain::{Cause, Failure};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use protocol::Json;
use reqwest::header::CONTENT_LOCATION;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::interrupt::Waiting;
use self::messages::Said;
use self::snapshot::Snapshot;
use crate::http::{self, Frames, Http, Pace, Refusal};
use crate::reasoning::Filter;
use crate::{
    Backend, CALLER_KEY, Caller, Event, Events, METADATA_KEY, Resumption, Turn, cause, events,
    just, openai, reason, started, then,
};

/// In a run's metadata. It tells the gateway's runs from any that someone else put on the thread.
const TASK_KEY: &str = "a2a_task";
const STATE_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct LangGraph {
    http: Http,
    assistant: String,
    output_key: Option<String>,
    thread: String,
    caller: Caller,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Run {
    run_id: String,
    status: String,
    metadata: Value,
}

/// The text of a run's stream. Any node may have written it, so all of it is inner.
#[derive(Default)]
struct Tokens {
    has_begun: bool,
    message: Value,
    filter: Filter,
}

impl Tokens {
    fn chunk(&mut self, said: &Said, text: &str) -> Option<Event> {
        if self.message != said.id {
            (self.message, self.filter) = (said.id.clone(), Filter::default());
        }
        let visible = self.filter.push(text);
        let append = self.has_begun && !visible.replaces;
        let has_news = !visible.text.is_empty() || visible.replaces;
        self.has_begun |= has_news;
        has_news.then(|| Event::Output(Chunk { append, inner: true, ..Chunk::text(visible.text) }))
    }
}

impl LangGraph {
    pub(crate) fn new(
        http: Http,
        assistant: String,
        output_key: Option<String>,
        caller: Caller,
    ) -> Self {
        let thread = uuid::Uuid::try_parse(&caller.session).unwrap_or_default().to_string();
        Self { http, assistant, output_key, thread, caller }
    }

    /// One try at `state` or `history`. `None` if the server has no such thread.
    async fn snapshot(&self, of: &str) -> Result<Option<Snapshot>, Event> {
        let request = self.http.get_with(&["threads", &self.thread, of], &[("limit", "1")]);
        let Some(response) = http::read_before_start(request.timeout(STATE_TIMEOUT)).await? else {
            return Ok(None);
        };
        let snapshot =
            snapshot::read(response, self.output_key.as_deref().unwrap_or("structured_response"))
                .await?;
        snapshot.map(Some).ok_or(Event::Busy(None, Cause::saying("the thread's state was cut off")))
    }

    async fn ending(&self) -> Result<Vec<Event>, Event> {
        let mut pace = Pace::default();
        loop {
            match self.snapshot("state").await {
                Err(Event::Busy(..)) => pace.wait().await,
                state => {
                    let unread =
                        Event::failed("The graph's state could not be read after its run.");
                    return Ok(state
                        .map_err(Event::with_run_over)?
                        .ok_or(unread)?
                        .ending(self.output_key.as_deref()));
                }
            }
        }
    }

    async fn run(
        self: Arc<Self>,
        turn: &Turn,
        field: &str,
        value: impl Serialize,
    ) -> Result<Events, Event> {
        let settings = json!({
            "assistant_id": self.assistant, "if_not_exists": "create", "multitask_strategy": "reject",
            "stream_mode": ["messages-tuple"], "stream_subgraphs": true, "stream_resumable": true,
            "on_disconnect": "continue", "metadata": { TASK_KEY: self.caller.task },
        });
        let mut body: BTreeMap<&str, Json> = BTreeMap::new();
        body.extend(
            settings
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, it)| (key.as_str(), Json::of(it))),
        );
        let configurable =
            BTreeMap::from([(CALLER_KEY, self.caller.identity()), (METADATA_KEY, turn.metadata())]);
        body.insert("config", Json::of(&BTreeMap::from([("configurable", configurable)])));
        body.insert(field, Json::of(&value));
        let response = match http::send_once(
            self.http.post(&["threads", &self.thread, "runs", "stream"], &body),
        )
        .await?
        {
            Err(busy_thread @ Refusal { status: 409, .. }) => return Err(busy_thread.into_busy()),
            outcome => outcome?,
        };
        // The first event has the id too, but comes only when the server has a job slot free.
        let location = response.headers().get(CONTENT_LOCATION).and_then(|it| it.to_str().ok());
        let named = location
            .and_then(|it| Some(it.rsplit_once("/runs/")?.1.split(['/', '?']).next()?.to_owned()));
        let mut frames = Frames::of(response).with_keep_alives();
        let run = match named {
            Some(run) => run,
            None => {
                http::parse::<Run>(frames.next().await?.ok_or_else(|| frames.ended_early())?.data)?
                    .run_id
            }
        };
        if run.is_empty() {
            return Err(http::garbled("no run id", "the first event"));
        }
        Ok(started(&run.clone(), self.follow(run, Some(frames))))
    }

    /// Without `frames`, the stream is replayed from its start and replaces the text so far.
    fn follow(self: Arc<Self>, run: String, mut frames: Option<Frames>) -> Events {
        events(try_stream! {
            let path = ["threads", &self.thread, "runs", &run];
            let (mut is_replay, mut replayed, hasher) = (false, HashSet::new(), RandomState::new());
            let (mut last_id, mut tokens, mut error, mut pace) = ("-1".into(), Tokens::default(), None, Pace::default());
            loop {
                loop {
                    // A frame that is too large is no reason to give up on the run.
                    let Some(frame) = Frames::next_of(&mut frames).await.unwrap_or_default() else { break };
                    last_id = frame.last_event_id.unwrap_or(last_id);
                    if frame.event == "error" {
                        error = Some(cause::in_body(frame.data.as_bytes()));
                    }
                    let said = serde_json::from_str::<(Said, IgnoredAny)>(&frame.data).unwrap_or_default().0;
                    // A subgraph's events have its namespace after a bar.
                    if frame.event.split('|').next() != Some("messages") || !said.is_agents() {
                        continue;
                    }
                    let calls = said.tool_calls.as_array().into_iter().flatten();
                    for tool in calls.filter_map(|call| call["name"].as_str()).filter(|it| !it.is_empty()) {
                        yield Event::using(tool);
                    }
                    let text = said.text();
                    // The server subscribes and then replays, so what came in between comes twice.
                    // Its ids are only milliseconds, and do not tell on their own.
                    if is_replay && !replayed.insert(hasher.hash_one((&last_id, &text))) {
                        continue;
                    }
                    if let Some(chunk) = tokens.chunk(&said, &text) {
                        yield chunk;
                    }
                }
                let status: Option<Run> = http::poll(|| self.http.get(&path)).await?;
                match status.ok_or(Event::failed(reason::FORGOTTEN))?.status.as_str() {
                    // A paused run is a `success` too; `interrupted` means canceled.
                    "success" => break,
                    "interrupted" => Err(Event::Stopped)?,
                    status @ ("error" | "timeout") => {
                        let cause = match error.take() {
                            Some(cause) => cause,
                            None => self.error_of(&run).await.unwrap_or(Cause::saying(format!("the run's status is {status}"))),
                        };
                        Err(Event::failed(reason::ERROR).because(cause))?
                    }
                    _ => pace.wait().await,
                }
                let rejoin = self.http.get(&[&path[..], &["stream"]].concat()).header("last-event-id", &*last_id);
                frames = http::call(rejoin).await.ok().map(|response| Frames::of(response).with_keep_alives());
                is_replay = true;
            }
            for event in self.ending().await? {
                yield event;
            }
        })
    }

    /// The exception of a run whose stream was lost.
    async fn error_of(&self, run: &str) -> Option<Cause> {
        let reply = http::probe(self.http.get(&["threads", &self.thread, "runs", run, "join"]))
            .await
            .ok()?;
        http::parse::<Value>(reply)
            .ok()
            .filter(|it| it["__error__"].is_object())
            .map(|it| cause::in_json(&it))
    }

    /// The gateway's runs on the thread that have not ended. One task has the thread at a time.
    async fn unfinished_runs(&self) -> Result<Vec<String>, Event> {
        let mut ids = Vec::new();
        for status in ["pending", "running"] {
            // Without `select`, each run comes with all of its input.
            let query = [("status", status), ("select", "run_id"), ("select", "metadata")];
            let runs: Option<Vec<Run>> =
                http::poll(|| self.http.get_with(&["threads", &self.thread, "runs"], &query))
                    .await?;
            ids.extend(
                runs.into_iter()
                    .flatten()
                    .filter(|run| run.metadata[TASK_KEY].is_string())
                    .map(|run| run.run_id),
            );
        }
        Ok(ids)
    }

    /// Returns once the server has let go of the thread.
    async fn cancel(&self, run: &str) -> Result<(), Event> {
        let path = ["threads", &self.thread, "runs", run, "cancel"];
        http::fetch(|| self.http.post_with(&path, &[("wait", "true")], &json!({}))).await.map(drop)
    }
}

impl Backend for LangGraph {
    fn start(self: Arc<Self>, turn: Turn) -> Events {
        then(async move {
            // `history` has the last checkpoint. `state` adds unfinished writes, which new input discards.
            let before = match turn.opens_context {
                true => None,
                false => match self.snapshot("history").await {
                    Err(busy @ Event::Busy(..)) => return Err(busy),
                    before => before.unwrap_or_default(),
                },
            };
            let mut messages = before.map(|before| before.messages.repairs()).unwrap_or_default();
            messages.push(json!({ "role": "user", "content": openai::content(&turn.prompt) }));
            self.run(&turn, "input", json!({ "messages": messages })).await
        })
    }

    fn rejoin(self: Arc<Self>, run: String, _: Option<String>) -> Events {
        self.follow(run, None)
    }

    fn resume(self: Arc<Self>, resumption: Resumption) -> Events {
        then(async move {
            let waiting: Waiting = http::parse(&resumption.token)?;
            let pending = self.snapshot("state").await?.unwrap_or_default().interrupts;
            // A resume with nothing pending would do nothing and report success.
            let Some(interrupt) = pending.iter().find(|interrupt| interrupt.id == waiting.id)
            else {
                let gone = Event::failed("The agent no longer waits for this answer.");
                return Ok(just(Event::Lapsed).chain(just(gone)).boxed());
            };
            let answers =
                BTreeMap::from([(&waiting.id, interrupt.resume_value(&waiting, &resumption))]);
            self.run(&resumption.turn, "command", BTreeMap::from([("resume", answers)])).await
        })
    }

    fn stop(self: Arc<Self>, run: String) -> Events {
        then(async move {
            if !run.is_empty() {
                self.cancel(&run).await?;
            }
            // A start or a resume whose reply was lost has left a run that only the thread knows.
            for unnamed in self.unfinished_runs().await? {
                self.cancel(&unnamed).await?;
            }
            if run.is_empty() {
                return Err(Event::Stopped);
            }
            // The replay would rewrite text that is already stored.
            let is_news = |event: &Event| {
                std::future::ready(!matches!(event, Event::Output(chunk) if chunk.inner))
            };
            Ok(self.follow(run, None).filter(is_news).boxed())
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>> {
        let search = self.http.post(&["assistants", "search"], &json!({ "limit": 1 }));
        Box::pin(async { http::probe(search).await.map(drop) })
    }
}
