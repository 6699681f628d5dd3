//! A LangGraph server: one thread per session, one run per message or resume.
//!
//! Its stream has no end event. Success, pause and cancel all just close it, so the run and then
//! the thread's state are asked what happened. The thread's own record is not: when subgraphs are
//! streamed, it may show a subgraph's state.

mod ending;
mod interrupt;
mod messages;
mod snapshot;
mod stream;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use domain::{Cause, Failure};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use protocol::Json;
use reqwest::header::CONTENT_LOCATION;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::interrupt::InterruptRef;
use self::snapshot::Snapshot;
use self::stream::RunStream;
use crate::http::{self, Backoff, ErrorReply, Frames, Http};
use crate::{
    Backend, CALLER_KEY, Caller, METADATA_KEY, Resumption, RunEvent, RunEvents, Turn, cause,
    events, just, openai, reason, started, then,
};

/// In a run's metadata. It tells the gateway's runs from any that someone else put on the thread.
const TASK_KEY: &str = "a2a_task";
const REPLAY_TIMEOUT: Duration = Duration::from_secs(1);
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
struct ThreadRun {
    run_id: String,
    status: String,
    metadata: Value,
}

#[derive(Serialize)]
struct NewRun<'a> {
    assistant_id: &'a str,
    if_not_exists: &'a str,
    multitask_strategy: &'a str,
    on_disconnect: &'a str,
    stream_mode: &'a [&'a str],
    stream_subgraphs: bool,
    stream_resumable: bool,
    metadata: Value,
    config: BTreeMap<&'a str, BTreeMap<&'a str, Json>>,
    #[serde(flatten)]
    purpose: Purpose,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Purpose {
    Input { messages: Vec<Value> },
    Command { resume: BTreeMap<String, Json> },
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

    fn output_key(&self) -> &str {
        self.output_key.as_deref().unwrap_or("structured_response")
    }

    /// One try at `state` or `history`. `None` if the server has no such thread.
    async fn snapshot(&self, of: &str) -> Result<Option<Snapshot>, RunEvent> {
        let request = self.http.get_with(&["threads", &self.thread, of], &[("limit", "1")]);
        let Some(response) = http::read_once(request.timeout(STATE_TIMEOUT)).await? else {
            return Ok(None);
        };
        let snapshot = snapshot::read(response, self.output_key()).await?;
        snapshot
            .map(Some)
            .ok_or(RunEvent::Busy(None, Cause::saying("the thread's state was cut off")))
    }

    async fn ending(&self, stream: &RunStream) -> Result<Vec<RunEvent>, RunEvent> {
        let mut backoff = Backoff::default();
        let mut state = loop {
            match self.snapshot("state").await {
                Err(RunEvent::Busy(..)) => backoff.wait().await,
                state => break state?.ok_or(RunEvent::failed(reason::FORGOTTEN))?,
            }
        };
        state.output.take_if(|_| stream.has_left_over());
        Ok(state.ending(self.output_key.as_deref()))
    }

    async fn run(
        self: Arc<Self>,
        turn: &Turn,
        purpose: Purpose,
        stream: RunStream,
    ) -> Result<RunEvents, RunEvent> {
        let configurable = [(CALLER_KEY, self.caller.identity()), (METADATA_KEY, turn.metadata())];
        let body = NewRun {
            assistant_id: &self.assistant,
            if_not_exists: "create",
            multitask_strategy: "reject",
            on_disconnect: "continue",
            // Updates can be as large as the state, so they are asked for only when they tell something.
            stream_mode: if stream.has_left_over() {
                &["messages-tuple", "updates"]
            } else {
                &["messages-tuple"]
            },
            stream_subgraphs: true,
            stream_resumable: true,
            metadata: json!({ TASK_KEY: self.caller.task }),
            config: [("configurable", configurable.into())].into(),
            purpose,
        };
        let response = match http::send_once(
            self.http.post(&["threads", &self.thread, "runs", "stream"], &body),
        )
        .await?
        {
            Err(busy_thread @ ErrorReply { status: 409, .. }) => {
                return Err(busy_thread.into_busy());
            }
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
                http::parse::<ThreadRun>(
                    frames.next().await?.ok_or_else(|| frames.ended_early())?.data,
                )?
                .run_id
            }
        };
        if run.is_empty() {
            return Err(http::unreadable("no run id", "the first event"));
        }
        Ok(started(&run.clone(), self.follow(run, Some(frames), stream)))
    }

    /// Without `frames`, the stream is replayed from its start and replaces the text so far.
    fn follow(
        self: Arc<Self>,
        run: String,
        mut frames: Option<Frames>,
        mut stream: RunStream,
    ) -> RunEvents {
        events(try_stream! {
            let (path, mut backoff) = (["threads", &self.thread, "runs", &run], Backoff::default());
            loop {
                let mut is_whole = false;
                if let Some(mut frames) = frames.take() {
                    // A frame that is too large is no reason to give up on the run.
                    while let Ok(frame) = frames.next().await {
                        let Some(frame) = frame else {
                            is_whole = !frames.was_cut();
                            break;
                        };
                        for event in stream.read(frame) {
                            yield event;
                        }
                    }
                }
                if !is_whole {
                    stream.broke();
                }
                let status: Option<ThreadRun> = http::read_json_retrying(|| self.http.get(&path)).await?;
                match status.ok_or(RunEvent::failed(reason::FORGOTTEN))?.status.as_str() {
                    // A paused run is a `success` too; `interrupted` means canceled.
                    "success" if is_whole => break,
                    "success" => {
                        if let Some(used) = self.missed_tokens(&run, &mut stream).await {
                            yield used;
                        }
                        break;
                    }
                    "interrupted" => Err(RunEvent::Stopped)?,
                    status @ ("error" | "timeout") => {
                        let cause = match stream.error.take() {
                            None => self.error_of(&run).await,
                            known => known,
                        };
                        let bare = Cause::saying(format!("the run's status is {status}"));
                        Err(RunEvent::failed(reason::ERROR).because(cause.unwrap_or(bare)))?
                    }
                    _ => backoff.wait().await,
                }
                stream.broke();
                frames = self.stream_again(&run, &stream).await;
            }
            for event in self.ending(&stream).await.map_err(RunEvent::with_run_over)? {
                yield event;
            }
        })
    }

    async fn stream_again(&self, run: &str, stream: &RunStream) -> Option<Frames> {
        let request = self.http.get(&["threads", &self.thread, "runs", run, "stream"]);
        let request = request.header("last-event-id", stream.last_id.as_deref().unwrap_or("-1"));
        Some(Frames::of(http::send_once_for_success(request).await.ok()?).with_keep_alives())
    }

    /// The count of a run that ended while nobody read its stream, if the server still has that.
    async fn missed_tokens(&self, run: &str, stream: &mut RunStream) -> Option<RunEvent> {
        let mut used = None;
        let replay = async {
            let mut frames = self.stream_again(run, stream).await?;
            while let Ok(Some(frame)) = frames.next().await {
                let count =
                    stream.read(frame).into_iter().find(|it| matches!(it, RunEvent::Used(_)));
                used = count.or(used.take());
            }
            Some(())
        };
        _ = tokio::time::timeout(REPLAY_TIMEOUT, replay).await;
        used
    }

    /// The exception of a run whose stream was lost.
    async fn error_of(&self, run: &str) -> Option<Cause> {
        let request = self.http.get(&["threads", &self.thread, "runs", run, "join"]);
        let reply = http::read_once(request.timeout(Duration::from_secs(5))).await.ok()??;
        let reply: Value = http::parse(http::body(reply).await.ok()?).ok()?;
        reply["__error__"].is_object().then(|| cause::in_json(&reply))
    }

    /// The gateway's runs on the thread that have not ended. One task has the thread at a time.
    async fn unfinished_runs(&self) -> Result<Vec<String>, RunEvent> {
        let mut ids = Vec::new();
        for status in ["pending", "running"] {
            // Without `select`, each run comes with all of its input.
            let query = [("status", status), ("select", "run_id"), ("select", "metadata")];
            let runs: Option<Vec<ThreadRun>> = http::read_json_retrying(|| {
                self.http.get_with(&["threads", &self.thread, "runs"], &query)
            })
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
    async fn cancel(&self, run: &str) -> Result<(), RunEvent> {
        let path = ["threads", &self.thread, "runs", run, "cancel"];
        http::read_retrying(|| self.http.post_with(&path, &[("wait", "true")], &json!({})))
            .await
            .map(drop)
    }
}

impl Backend for LangGraph {
    fn start(self: Arc<Self>, turn: Turn) -> RunEvents {
        then(async move {
            // `history` has the last checkpoint. `state` adds unfinished writes, which new input discards.
            let before = match turn.opens_context {
                true => None,
                false => match self.snapshot("history").await {
                    // A server that cannot show its history may still run the graph.
                    Err(RunEvent::Busy(delay, cause)) if cause.status != Some(500) => {
                        return Err(RunEvent::Busy(delay, cause));
                    }
                    before => before.unwrap_or_default(),
                },
            };
            let before = before.unwrap_or_default();
            let has_output = before.output.is_some_and(|output| output.as_str() != "null");
            let stream = RunStream::watching(has_output.then(|| self.output_key()));
            let mut messages = if before.has_overflowed {
                before.messages.removals()
            } else {
                before.messages.repairs()
            };
            messages.push(json!({ "role": "user", "content": openai::content(&turn.prompt) }));
            self.run(&turn, Purpose::Input { messages }, stream).await
        })
    }

    fn rejoin(self: Arc<Self>, run: String, _: Option<String>) -> RunEvents {
        self.follow(run, None, RunStream::default())
    }

    fn resume(self: Arc<Self>, resumption: Resumption) -> RunEvents {
        then(async move {
            let waiting: InterruptRef = http::parse(&resumption.handle)?;
            let pending = self.snapshot("state").await?.unwrap_or_default().take_interrupts();
            // A resume with nothing pending would do nothing and report success.
            let Some(interrupt) = pending.iter().find(|interrupt| interrupt.id == waiting.id)
            else {
                let gone = RunEvent::failed("The agent no longer waits for this answer.");
                return Ok(just(RunEvent::Lapsed).chain(just(gone)).boxed());
            };
            let resume =
                [(waiting.id.clone(), interrupt.resume_value(&waiting, &resumption))].into();
            self.run(&resumption.turn, Purpose::Command { resume }, RunStream::default()).await
        })
    }

    fn stop(self: Arc<Self>, run: Option<String>) -> RunEvents {
        then(async move {
            if let Some(run) = &run {
                self.cancel(run).await?;
            }
            // A start or a resume whose reply was lost has left a run that only the thread knows.
            for unnamed in self.unfinished_runs().await? {
                self.cancel(&unnamed).await?;
            }
            let run = run.ok_or(RunEvent::Stopped)?;
            // The replay would rewrite text that is already stored.
            let is_news = |event: &RunEvent| {
                std::future::ready(!matches!(event, RunEvent::Output(chunk) if chunk.inner))
            };
            Ok(self.follow(run, None, RunStream::default()).filter(is_news).boxed())
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>> {
        let search = self.http.post(&["assistants", "search"], &json!({ "limit": 1 }));
        Box::pin(async { http::probe(search).await.map(drop) })
    }
}
