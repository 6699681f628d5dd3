//! OpenClaw's `/v1/responses`. It has no cancel route: hanging up aborts the run.

use std::sync::Arc;

use async_stream::try_stream;
use domain::Failure;
use domain::text::media_type;
use futures_util::future::BoxFuture;
use protocol::{Content, Part};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::http::{self, Frames, Http};
use crate::{Backend, Caller, RunEvent, RunEvents, Turn, cause, events, reason, tokens};

/// What OpenClaw reports as a success when the agent said nothing.
const FILLER: &str = "No response from OpenClaw.";

pub(crate) struct OpenClaw {
    pub(crate) http: Http,
    pub(crate) agent: Option<String>,
    pub(crate) instructions: Option<String>,
    pub(crate) caller: Caller,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseEvent {
    r#type: String,
    delta: String,
    response: ResponseObject,
    error: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseObject {
    output: Vec<OutputItem>,
    error: Value,
    incomplete_details: Value,
    usage: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OutputItem {
    r#type: String,
    text: String,
    content: Vec<OutputItem>,
}

impl ResponseObject {
    fn text(self) -> String {
        let messages = self.output.into_iter().filter(|item| item.r#type == "message");
        messages.flat_map(|item| item.content).map(|block| block.text).collect()
    }
}

fn attachment(file: &Part) -> Option<Value> {
    let Content::Raw(bytes) = &file.content else { return None };
    let media_type = media_type(file);
    let mut source = json!({ "type": "base64", "media_type": media_type, "data": bytes });
    if media_type.starts_with("image/") {
        return Some(json!({ "type": "input_image", "source": source }));
    }
    if let Some(name) = &file.filename {
        source["filename"] = json!(name);
    }
    Some(json!({ "type": "input_file", "source": source }))
}

impl Backend for OpenClaw {
    fn start(self: Arc<Self>, Turn { prompt, .. }: Turn) -> RunEvents {
        let text =
            (!prompt.text.is_empty()).then(|| json!({ "type": "input_text", "text": prompt.text }));
        let content: Value =
            text.into_iter().chain(prompt.files.iter().filter_map(attachment)).collect();
        let mut body = json!({
            "model": self.agent.as_ref().map_or("openclaw".to_owned(), |id| format!("openclaw/{id}")),
            "input": [{ "type": "message", "role": "user", "content": content }],
            "user": self.caller.session,
            "stream": true,
        });
        if let Some(instructions) = &self.instructions {
            body["instructions"] = json!(instructions);
        }
        // The least scope that may run an agent. Only token mode ignores it.
        let request =
            self.http.post(&["responses"], &body).header("x-openclaw-scopes", "operator.write");
        events(try_stream! {
            let mut frames = Frames::of(http::send_once_for_success(request).await?);
            let answer = loop {
                let frame = frames.next().await?.filter(|frame| frame.data != "[DONE]");
                let frame: ResponseEvent = http::parse(frame.ok_or_else(|| frames.ended_early())?.data)?;
                if let Some(tokens) = tokens::counted_in(&frame.response.usage) {
                    yield RunEvent::Used(tokens);
                }
                match frame.r#type.as_str() {
                    "response.output_text.delta" if frame.delta != FILLER => yield RunEvent::text(frame.delta),
                    "response.completed" => break frame.response.text(),
                    "response.incomplete" => {
                        let why = cause::in_json(&frame.response.incomplete_details["reason"]);
                        Err(RunEvent::failed(reason::INCOMPLETE).because(why))?
                    }
                    "response.failed" => Err(RunEvent::failed(reason::ERROR).because(cause::in_json(&frame.response.error)))?,
                    "error" => Err(RunEvent::failed(reason::ERROR).because(cause::in_json(&frame.error)))?,
                    _ => {}
                }
            };
            if answer == FILLER {
                Err(RunEvent::failed(reason::EMPTY))?;
            }
            // Without a final text, the deltas are all there is.
            if !answer.is_empty() {
                yield RunEvent::answer(answer);
            }
            yield RunEvent::Done;
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async { http::probe(self.http.get(&["models"])).await.map(drop) })
    }
}
