//! Streamed chat completions.

use std::sync::Arc;

use async_stream::try_stream;
use domain::abilities::media_type;
use domain::output::Chunk;
use domain::prompt::Prompt;
use futures_util::future::BoxFuture;
use protocol::Content;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::http::{self, Frames, Http};
use crate::{Backend, Event, Events, Turn, events, reason};

pub(crate) struct OpenAi {
    pub(crate) http: Http,
    pub(crate) model: String,
    pub(crate) instructions: Option<String>,
}

#[derive(Deserialize)]
struct Frame {
    choices: Option<Vec<Choice>>,
    error: Option<IgnoredAny>,
    object: Option<String>,
}

#[derive(Deserialize)]
struct Choice {
    delta: Option<Delta>,
    /// The outer `None` is a server that does not know the field.
    #[serde(default, deserialize_with = "protocol::present")]
    finish_reason: Option<Option<String>>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Delta {
    content: Option<Said>,
}

/// Reasoning models may send blocks, of which only some are the answer.
#[derive(Deserialize)]
#[serde(untagged)]
enum Said {
    Text(String),
    Blocks(Vec<Value>),
}

impl Said {
    fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Blocks(blocks) => {
                let texts = blocks.iter().filter(|block| block["type"] == "text");
                texts.filter_map(|block| block["text"].as_str()).collect()
            }
        }
    }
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

impl Backend for OpenAi {
    fn start(self: Arc<Self>, turn: Turn) -> Events {
        let system =
            self.instructions.iter().map(|text| json!({ "role": "system", "content": text }));
        let user = json!({ "role": "user", "content": content(&turn.prompt) });
        let messages: Value =
            system.chain(turn.history.iter().map(|line| json!(line))).chain([user]).collect();
        let body = json!({ "model": self.model, "stream": true, "messages": messages });
        let request = self.http.post(&["chat", "completions"], &body);
        events(try_stream! {
            let mut frames = Frames::of(http::call(request).await?);
            let (mut answered, mut owes_reason) = (false, false);
            let finish = loop {
                let event = frames.next().await?.ok_or(Event::lost(reason::CUT))?;
                // Servers send `[DONE]` after errors too, some of which are not even events.
                if event.data.trim() == "[DONE]" {
                    break if owes_reason { "none" } else { "stop" }.to_owned();
                }
                if event.event == "error" {
                    break "error".to_owned();
                }
                let frame: Frame = http::parse(event.data)?;
                if frame.error.is_some() || frame.object.as_deref() == Some("error") {
                    break "error".to_owned();
                }
                let Some(choice) = frame.choices.into_iter().flatten().next() else { continue };
                owes_reason |= choice.finish_reason.is_some();
                let finish = choice.finish_reason.flatten().filter(|reason| !reason.is_empty());
                // A frame that reports an error may carry the error's text as content.
                if choice.error.is_some() || finish.as_deref() == Some("error") {
                    break "error".to_owned();
                }
                if let Some(text) = choice.delta.and_then(|it| it.content).map(Said::into_text) {
                    answered |= !text.trim().is_empty();
                    yield Event::text(text);
                }
                if let Some(finish) = finish {
                    break finish.to_lowercase();
                }
            };
            match finish.as_str() {
                "stop" | "eos" | "eos_token" | "end_turn" | "stop_sequence" if answered => {
                    yield Event::Output(Chunk { last: true, ..Chunk::text("") });
                    yield Event::Done;
                }
                "stop" => yield Event::failed(reason::EMPTY),
                "length" | "content_filter" | "none" => yield Event::failed(reason::INCOMPLETE),
                _ => yield Event::failed(reason::ERROR),
            }
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(http::probe(self.http.get(&["models"])))
    }
}
