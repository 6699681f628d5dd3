//! What a run's stream says: tokens, tool calls, its error, and whether it wrote the output.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use domain::Cause;
use domain::output::Chunk;
use domain::usage::ModelTokens;
use protocol::Json;
use serde::de::IgnoredAny;
use serde_json::Value;
use sse_core::MessageEvent;

use super::messages::ThreadMessage;
use crate::reasoning::ReasoningFilter;
use crate::{RunEvent, cause, tokens};

#[derive(Default)]
pub(super) struct RunStream {
    pub(super) last_id: Option<Arc<str>>,
    pub(super) error: Option<Cause>,
    /// A state key that has a value from an earlier turn, until a node of this run writes it.
    left_over: Option<String>,
    /// The frames that came since the stream was opened again.
    replayed: Option<(HashSet<u64>, RandomState)>,
    has_text: bool,
    message: Value,
    filter: ReasoningFilter,
    /// Of every model call of the run, inner ones too.
    used: Option<ModelTokens>,
}

impl RunStream {
    pub(super) fn watching(left_over: Option<&str>) -> Self {
        Self {
            left_over: left_over.map(|key| format!("{}:", Json::of(&key).as_str())),
            ..Self::default()
        }
    }

    /// Whether the watched key is known to hold an earlier turn's value still.
    pub(super) fn has_left_over(&self) -> bool {
        self.left_over.is_some()
    }

    /// The stream ended before the run did, so frames may be missed or come twice.
    pub(super) fn broke(&mut self) {
        self.left_over = None;
        self.replayed.get_or_insert_default();
    }

    pub(super) fn read(&mut self, frame: MessageEvent) -> Vec<RunEvent> {
        self.last_id = frame.last_event_id.or(self.last_id.take());
        match &*frame.event {
            "error" => self.error = Some(cause::in_body(frame.data.as_bytes())),
            "updates" => _ = self.left_over.take_if(|key| frame.data.contains(key.as_str())),
            // A subgraph's events have its namespace after a bar.
            name if name.split('|').next() == Some("messages") => {
                let (said, _): (ThreadMessage, IgnoredAny) =
                    serde_json::from_str(&frame.data).unwrap_or_default();
                if said.is_agents() {
                    let names = said.calls().filter_map(|call| call["name"].as_str());
                    let using = names.filter(|name| !name.is_empty()).map(RunEvent::using);
                    return using.chain(self.news_in(&said)).collect();
                }
            }
            _ => {}
        }
        Vec::new()
    }

    fn news_in(&mut self, said: &ThreadMessage) -> Vec<RunEvent> {
        let (text, counted) = (said.text(), tokens::counted_in(&said.usage_metadata));
        // The server subscribes and then replays, so what came in between comes twice. Its ids are
        // only milliseconds, and do not tell on their own.
        if let Some((seen, hasher)) = &mut self.replayed
            && !seen.insert(hasher.hash_one((&self.last_id, &text, counted.map(|it| it.total))))
        {
            return Vec::new();
        }
        // LangChain's chunks add up, and so do their counts.
        self.used = ModelTokens::sum(self.used, counted);
        let used = counted.and(self.used).map(RunEvent::Used);
        self.output(said, &text).into_iter().chain(used).collect()
    }

    /// Any node may have written the text, so all of it is inner.
    fn output(&mut self, said: &ThreadMessage, text: &str) -> Option<RunEvent> {
        if self.message != said.id {
            (self.message, self.filter) = (said.id.clone(), ReasoningFilter::default());
        }
        let visible = self.filter.push(text);
        let append = self.has_text && !visible.replaces;
        let has_news = !visible.text.is_empty() || visible.replaces;
        self.has_text |= has_news;
        has_news
            .then(|| RunEvent::Output(Chunk { append, inner: true, ..Chunk::text(visible.text) }))
    }
}
