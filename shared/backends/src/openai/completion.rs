//! One reply to a chat completion request, chunk by chunk.

use domain::Cause;
use domain::limits::CAUSE_BYTES;
use domain::output::Chunk;
use domain::usage::ModelTokens;
use serde::Deserialize;
use serde_json::Value;
use sse_core::MessageEvent;

use crate::http::{self, ErrorReply};
use crate::reasoning::{ReasoningFilter, Visible};
use crate::{RunEvent, cause, reason, tokens};

/// The finish reasons that mean a whole answer. An unknown one could mean anything, so it fails.
const WHOLE: &[&str] = &[
    "stop",
    "end",
    "eos",
    "eos_token",
    "end_turn",
    "end_of_turn",
    "stop_sequence",
    "complete",
    "completed",
    "finished",
    "normal",
    "done",
];
const OUT_OF_ROOM: &[&str] =
    &["length", "max_tokens", "model_length", "model_context_window_exceeded"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct CompletionChunk {
    choices: Option<Vec<Choice>>,
    error: Value,
    object: Value,
    x_groq: Value,
    usage: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice {
    index: Option<u32>,
    delta: Option<Delta>,
    /// In place of `delta`, from a server that does not stream.
    message: Option<Delta>,
    /// The outer `None` is a server that does not know the field.
    #[serde(deserialize_with = "protocol::present")]
    finish_reason: Option<Option<String>>,
    error: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Delta {
    content: Value,
    refusal: Option<String>,
    reasoning: Value,
    reasoning_content: Value,
    tool_calls: Value,
}

/// The text of a message's `content`: a string, or blocks, of which reasoning stays private.
pub(crate) fn text_of(content: &Value) -> String {
    let blocks = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice);
    let texts = blocks.iter().filter_map(|block| match block["type"].as_str() {
        Some("text" | "output_text") | None if block["thought"] != true => {
            block.as_str().or(block["text"].as_str())
        }
        _ => None,
    });
    texts.collect()
}

#[derive(Default)]
pub(super) struct Completion {
    filter: ReasoningFilter,
    /// Of text, with any reasoning in it, and of reasoning that came apart.
    bytes: usize,
    reasoning_bytes: usize,
    has_answer: bool,
    chunks: usize,
    /// The first bad finish reason, or else the newest, and how many chunks had one.
    finish: Option<String>,
    finishes: usize,
    had_text_without_finish: bool,
    knows_finish_reasons: bool,
    has_sentinel: bool,
    calls_tool: bool,
    declined: String,
    error: Option<(Cause, Option<u16>)>,
    /// The failure for the first event that was no chunk, in case none is.
    stray: Option<RunEvent>,
    /// Of the newest chunk that counts any, until it is taken. Some servers count in every chunk.
    pub(super) tokens: Option<ModelTokens>,
}

impl Completion {
    pub(super) fn read(&mut self, event: &MessageEvent) -> Result<Option<Chunk>, RunEvent> {
        if event.data.trim() == "[DONE]" {
            self.has_sentinel = true;
            return Ok(None);
        }
        if event.event == "error" {
            return Ok(
                self.fail(&serde_json::from_str(&event.data).unwrap_or(event.data.as_str().into()))
            );
        }
        let frame: CompletionChunk = http::parse(&event.data)?;
        if !frame.error.is_null() || frame.object == "error" {
            return Ok(self.fail(&http::parse(&event.data)?));
        }
        if !frame.x_groq["error"].is_null() {
            return Ok(self.fail(&frame.x_groq));
        }
        self.tokens =
            tokens::counted_in(&frame.usage).or_else(|| tokens::counted_in(&frame.x_groq["usage"]));
        if frame.choices.is_none() && frame.usage.is_null() {
            self.stray.get_or_insert_with(|| http::unreadable("no choices", &event.data));
        }
        let mut choices = frame.choices.into_iter().flatten();
        let Some(choice) = choices.find(|it| it.index.unwrap_or(0) == 0) else {
            return Ok(None);
        };
        self.chunks += 1;
        // Some proxies repeat the whole message in their last chunk.
        let streams =
            choice.delta.as_ref().is_some_and(|delta| !text_of(&delta.content).is_empty());
        let whole = choice.message.filter(|_| self.bytes == 0 && !streams);
        self.knows_finish_reasons |= choice.finish_reason.is_some() && whole.is_none();
        self.has_sentinel |= whole.is_some() && self.chunks == 1 && choice.delta.is_none();
        let said = whole.or(choice.delta).unwrap_or_default();
        let (text, finish) = (text_of(&said.content), choice.finish_reason.flatten());
        let finish = finish.filter(|it| !it.is_empty() && it != "null").map(|it| it.to_lowercase());
        // A chunk that reports an error may carry the error's text as content.
        if !choice.error.is_null() || finish.as_deref() == Some("error") {
            return Ok(self.fail(&if choice.error.is_null() { text.into() } else { choice.error }));
        }
        self.had_text_without_finish |= finish.is_none() && !text.is_empty();
        if finish.is_some() {
            self.finishes += 1;
            self.finish = self.finish.take().filter(|it| !WHOLE.contains(&it.as_str())).or(finish);
        }
        self.calls_tool |= said.tool_calls[0].is_object();
        if self.declined.len() < CAUSE_BYTES {
            self.declined += &said.refusal.unwrap_or_default();
        }
        let reasoning =
            [&said.reasoning, &said.reasoning_content].into_iter().filter_map(Value::as_str);
        self.reasoning_bytes += reasoning.map(str::len).sum::<usize>();
        if self.reasoning_bytes > 0 {
            self.filter.reasoning_came_apart();
        }
        self.bytes += text.len();
        let Visible { text, replaces } = self.filter.push(&text);
        self.has_answer = !text.trim().is_empty() || (self.has_answer && !replaces);
        Ok(Some(Chunk { append: !replaces, ..Chunk::text(text) }))
    }

    fn fail(&mut self, error: &Value) -> Option<Chunk> {
        let inner = if error["error"].is_object() { &error["error"] } else { error };
        let code = inner["code"].as_u64().or_else(|| inner["code"].as_str()?.parse().ok());
        let status = match inner["type"].as_str() {
            Some("overloaded_error") => Some(529),
            _ => code.filter(|code| (400..600).contains(code)).map(|code| code as u16),
        };
        self.error = Some((cause::in_json(error), status));
        None
    }

    /// Whether nothing more counts. A finish reason is not enough: some servers put one on every chunk.
    pub(super) fn has_ended(&self) -> bool {
        self.has_sentinel || self.error.is_some()
    }

    /// Whether the one finish reason came after text that had none.
    pub(super) fn is_surely_finished(&self) -> bool {
        self.finishes == 1 && self.had_text_without_finish
    }

    /// Whether the server has said all that it meant to, given how its reply ended.
    pub(super) fn is_whole(&self, was_cut: bool) -> bool {
        self.has_ended() || self.is_surely_finished() || (self.finishes > 0 && !was_cut)
    }

    /// An error before any output, which proxies send with HTTP 200 in place of its own status.
    pub(super) fn refusal(&self) -> Option<ErrorReply> {
        let (cause, status) = self.error.clone().filter(|_| self.bytes == 0)?;
        let is_known = cause::is_context_overflow(&cause) || cause::is_out_of_credit(&cause);
        let status = status.or(is_known.then_some(400))?;
        Some(ErrorReply { status, cause, retry_after: None, body: Vec::new() })
    }

    /// The failure for a reply that had events, but no chunk.
    pub(super) fn unreadable(&mut self) -> Option<RunEvent> {
        self.stray.take().filter(|_| self.chunks == 0 && self.error.is_none())
    }

    pub(super) fn hit_length_limit(&self) -> bool {
        self.finish.as_deref().is_some_and(|finish| OUT_OF_ROOM.contains(&finish))
    }

    /// Whether the model ended normally with nothing at all.
    pub(super) fn is_empty(&self) -> bool {
        let ended_normally = self.finish.as_deref().is_none_or(|finish| WHOLE.contains(&finish));
        ended_normally
            && self.bytes() == 0
            && self.error.is_none()
            && self.declined.is_empty()
            && !self.calls_tool
    }

    /// All that the model wrote.
    pub(super) fn bytes(&self) -> usize {
        self.bytes + self.reasoning_bytes
    }

    pub(super) fn ending(self) -> [RunEvent; 2] {
        let named = |finish: &str| Cause::saying(format!("the finish reason is {finish}"));
        let out_of_room = self.hit_length_limit();
        let verdict = match (self.error, self.finish.as_deref()) {
            (Some((cause, _)), _) => RunEvent::failed(reason::ERROR).because(cause),
            _ if !self.declined.trim().is_empty() => {
                RunEvent::failed("The model refused to answer.")
                    .because(Cause::saying(self.declined))
            }
            _ if self.calls_tool => RunEvent::failed(reason::INCOMPLETE)
                .because(Cause::saying("the model called a tool, and the gateway runs none")),
            _ if self.filter.has_reasoned() && !self.has_answer && !out_of_room => {
                RunEvent::failed(reason::EMPTY)
                    .because(Cause::saying("the model sent only reasoning"))
            }
            (_, Some(finish)) if WHOLE.contains(&finish) => RunEvent::Done,
            (_, Some(finish)) => RunEvent::failed(reason::INCOMPLETE).because(named(finish)),
            // Servers send `[DONE]` after errors too.
            (_, None) if self.knows_finish_reasons => {
                RunEvent::failed(reason::INCOMPLETE).because(named("missing"))
            }
            (_, None) => RunEvent::Done,
        };
        [RunEvent::text(self.filter.finish()), verdict]
    }
}
