//! Streamed chat completions, from any server that speaks them.

mod completion;

use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use domain::config::Forward;
use domain::history::{ChatMessage, Speaker};
use domain::outbound::NO_TOKEN;
use domain::prompt::Prompt;
use domain::text::media_type;
use domain::{Failure, Owner};
use futures_util::future::BoxFuture;
use protocol::Content;
use serde_json::{Map, Value, json};

use self::completion::Completion;
pub(crate) use self::completion::text_of;
use crate::http::{self, ErrorReply, Frames, Http};
use crate::reasoning::without_reasoning;
use crate::{Backend, CALLER_KEY, Caller, METADATA_KEY, RunEvent, RunEvents, Turn, cause, events};

const ENDPOINT: &[&str] = &["chat", "completions"];
const STREAM_OPTIONS: &str = "stream_options";
/// A model call changes nothing, so these are retried as OpenAI's own clients do, although they
/// do not prove that none began. 498 is Groq's, and 529 Anthropic's.
const OVERLOADED: [u16; 3] = [498, 503, 529];
/// How long a server may keep the connection open after its last chunk.
const CLOSING_GAP: Duration = Duration::from_secs(2);
/// In bytes. No model is crowded by a shorter history.
const SMALLEST_WINDOW: usize = 1000;
/// Below what text averages, so that an answer that reached the cap is seen to have.
const BYTES_PER_TOKEN: u64 = 3;

pub(crate) struct OpenAi {
    pub(crate) http: Http,
    pub(crate) model: String,
    pub(crate) instructions: Option<String>,
    /// The operator's additions to each request.
    pub(crate) body: Map<String, Value>,
    pub(crate) forward: Forward,
    pub(crate) caller: Caller,
}

/// A user message's content: a string, or blocks if there are images.
pub(crate) fn content(prompt: &Prompt) -> Value {
    if prompt.files.is_empty() {
        return json!(prompt.text);
    }
    let images = prompt.files.iter().filter_map(|file| {
        let Content::Raw(bytes) = &file.content else { return None };
        let url = format!("data:{};base64,{bytes}", media_type(file));
        Some(json!({ "type": "image_url", "image_url": { "url": url } }))
    });
    let text = (!prompt.text.is_empty()).then(|| json!({ "type": "text", "text": prompt.text }));
    text.into_iter().chain(images).collect()
}

impl OpenAi {
    /// OpenAI counts a stream's tokens only if the request `asks_for_usage`.
    fn request(&self, turn: &Turn, history: &[ChatMessage], asks_for_usage: bool) -> http::Request {
        let system =
            self.instructions.iter().map(|text| json!({ "role": "system", "content": text }));
        let earlier = history.iter().map(|line| match line.role {
            Speaker::User => json!(line),
            Speaker::Assistant => {
                json!({ "role": line.role, "content": without_reasoning(&line.content) })
            }
        });
        let user = json!({ "role": "user", "content": content(&turn.prompt) });
        let mut body = json!({ "model": self.model });
        self.body.iter().for_each(|(key, value)| body[key] = value.clone());
        body["messages"] = system.chain(earlier).chain([user]).collect();
        body["stream"] = json!(true);
        if asks_for_usage {
            body[STREAM_OPTIONS] = json!({ "include_usage": true });
        } else if body[STREAM_OPTIONS].is_null() {
            body.as_object_mut().map(|fields| fields.remove(STREAM_OPTIONS));
        }
        if self.forward.caller {
            // Some servers keep a memory for each user.
            let Owner { tenant, peer, subject, .. } = &self.caller.owner;
            let subject = subject.as_ref().map(|subject| format!("/{subject}"));
            body["user"] = json!(format!("{tenant}/{peer}{}", subject.unwrap_or_default()));
        }
        // OpenAI takes only strings here. Proxies act on some keys, so the peer chooses none.
        if self.forward.metadata {
            let mut metadata = body["metadata"].as_object().cloned().unwrap_or_default();
            metadata.insert(METADATA_KEY.to_owned(), json!(turn.metadata().as_str()));
            if self.forward.caller {
                metadata.insert(CALLER_KEY.to_owned(), json!(self.caller.identity().as_str()));
            }
            body["metadata"] = json!(metadata);
        }
        self.http.post(ENDPOINT, &body)
    }

    /// Whether the history left the answer no room. A server whose window holds the prompt and no
    /// more does not refuse: it stops for length, or, like LM Studio, says nothing.
    fn was_crowded_out(&self, completion: &Completion, history: &[ChatMessage]) -> bool {
        let cap = ["max_tokens", "max_completion_tokens"]
            .iter()
            .find_map(|key| self.body.get(*key)?.as_u64());
        let written = completion.bytes();
        let is_under_cap =
            cap.is_none_or(|tokens| (written as u64) < tokens.saturating_mul(BYTES_PER_TOKEN));
        let history_bytes: usize = history.iter().map(|line| line.content.len()).sum();
        (completion.is_empty() || (completion.hit_length_limit() && is_under_cap))
            && written.max(SMALLEST_WINDOW) < history_bytes
    }
}

/// Without the oldest quarter of its turns, and at least one.
fn shortened(history: &[ChatMessage]) -> &[ChatMessage] {
    let starts: Vec<_> =
        (0..history.len()).filter(|at| history[*at].role == Speaker::User).collect();
    &history[starts.get((starts.len() / 4).max(1)).copied().unwrap_or(history.len())..]
}

/// A limit on tokens per minute can speak of length too, and passes.
fn is_too_long(refusal: &ErrorReply) -> bool {
    refusal.status != 429 && cause::is_context_overflow(&refusal.cause)
}

/// A strict server refuses a field that it does not know, and names it.
fn blames_stream_options(refusal: &ErrorReply) -> bool {
    let said = String::from_utf8_lossy(&refusal.body);
    matches!(refusal.status, 400 | 422)
        && [STREAM_OPTIONS, "include_usage"].iter().any(|it| said.contains(it))
}

/// For a request that was refused before any output.
fn refused(refusal: ErrorReply) -> RunEvent {
    if is_too_long(&refusal) {
        RunEvent::failed("The message is too long for the agent's model.").because(refusal.cause)
    } else if OVERLOADED.contains(&refusal.status) {
        refusal.into_busy()
    } else {
        refusal.into()
    }
}

impl Backend for OpenAi {
    fn start(self: Arc<Self>, turn: Turn) -> RunEvents {
        events(try_stream! {
            let mut history = &turn.history[..];
            let mut asks_for_usage = !self.body.contains_key(STREAM_OPTIONS);
            let completion = loop {
                let refusal = match http::send_once(self.request(&turn, history, asks_for_usage)).await? {
                    Err(refusal) => refusal,
                    Ok(response) => {
                        let (mut frames, mut completion) = (Frames::of(response), Completion::default());
                        while !completion.has_ended() {
                            let Some(frame) = frames.next().await? else { break };
                            if let Some(chunk) = completion.read(&frame)? {
                                yield RunEvent::Output(chunk);
                            }
                            if let Some(tokens) = completion.tokens.take() {
                                yield RunEvent::Used(tokens);
                            }
                            frames.end_after_silence(if completion.is_surely_finished() { CLOSING_GAP } else { Duration::MAX });
                        }
                        completion.unreadable().map_or(Ok(()), Err)?;
                        match completion.refusal() {
                            Some(refusal) => refusal,
                            None if completion.is_whole(frames.was_cut()) => break completion,
                            None => Err(frames.ended_early())?,
                        }
                    }
                };
                if asks_for_usage && blames_stream_options(&refusal) {
                    asks_for_usage = false;
                    continue;
                }
                if history.is_empty() || !is_too_long(&refusal) {
                    Err(refused(refusal))?;
                }
                history = shortened(history);
            };
            if self.was_crowded_out(&completion, history) {
                yield RunEvent::HistoryTooLong;
            }
            for event in completion.ending() {
                yield event;
            }
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async {
            // Neither Azure's deployments nor Bedrock's runtime list models.
            if !self.http.signs_for_aws() {
                match http::probe(self.http.get(&["models"])).await {
                    Err(failure) if matches!(failure.status(), Some(404 | 405)) => {}
                    outcome => return outcome.map(drop),
                }
            }
            // A request without messages starts nothing.
            let empty = self.http.post(ENDPOINT, &json!({ "model": self.model }));
            let is_about_request =
                |it: &Failure| matches!(it.status(), Some(400 | 422)) && it.reason != NO_TOKEN;
            http::probe(empty).await.err().filter(|it| !is_about_request(it)).map_or(Ok(()), Err)
        })
    }
}
