//! What a graph's state says once its run has succeeded.

use domain::Cause;
use domain::output::Chunk;
use protocol::{Json, Part};
use serde_json::Value;

use super::messages::Messages;
use super::snapshot::Snapshot;
use crate::reasoning::without_reasoning;
use crate::{RunEvent, reason};

impl Snapshot {
    /// Parallel interrupts are put one at a time, so that an answer covers one request.
    pub(super) fn ending(mut self, output_key: Option<&str>) -> Vec<RunEvent> {
        if let Some(interrupt) = self.take_interrupts().into_iter().next() {
            return vec![interrupt.into_pause()];
        }
        // `interrupt_before` and `interrupt_after` stop a graph without saying what for.
        if !self.next.is_empty() {
            return vec![RunEvent::failed(
                "The graph stopped at a breakpoint; the gateway resumes only interrupt().",
            )];
        }
        let output = self.output.filter(|output| output.as_str() != "null");
        let (parts, missing): (Vec<_>, _) = match output_key {
            Some(key) => (output.map(spoken).into_iter().collect(), format!("the graph's state has no `{key}`")),
            None => (
                answer(&self.messages, output),
                "the graph's last message is no answer; if that is elsewhere in its state, set outputKey".to_owned(),
            ),
        };
        if parts.iter().all(Part::is_white_space) {
            return vec![RunEvent::failed(reason::EMPTY).because(Cause::saying(missing))];
        }
        let cut = self
            .messages
            .last
            .filter(|_| output_key.is_none())
            .and_then(|said| said.cut_short_by());
        let verdict = cut.map_or(RunEvent::Done, |finish| {
            RunEvent::failed(reason::INCOMPLETE)
                .because(Cause::saying(format!("the finish reason is {finish}")))
        });
        vec![RunEvent::Output(Chunk::answer(parts)), verdict]
    }
}

fn spoken(value: Json) -> Part {
    let part = Part::of_json(value);
    part.as_text().map(without_reasoning).map(Part::text).unwrap_or(part)
}

/// The last message's text, and any `structured_response`.
fn answer(messages: &Messages, structured: Option<Json>) -> Vec<Part> {
    let (text, structured) = match &messages.last {
        // Beside a call that nothing answered, the text only announces what was to come.
        Some(said) if said.is_agents() && said.calls().next().is_none() => {
            (without_reasoning(&said.text()), structured)
        }
        Some(said) if said.is_tools() => match structured.filter(|it| was_called_for(messages, it))
        {
            // The tool's message only says that the response was taken.
            Some(structured) => (String::new(), Some(structured)),
            None if said.is_error() => (String::new(), None),
            // A tool with `return_direct`.
            None => (said.text(), None),
        },
        _ => (String::new(), structured),
    };
    let text = Some(text).filter(|text| !text.trim().is_empty());
    text.map(Part::text).into_iter().chain(structured.map(Part::of_json)).collect()
}

/// Whether the newest tool calls are the ones that gave `structured` its fields.
fn was_called_for(messages: &Messages, structured: &Json) -> bool {
    let structured: Value = structured.parse().unwrap_or_default();
    let gave = |call: &Value| {
        let args = call["args"].as_object().filter(|args| !args.is_empty());
        args.is_some_and(|args| args.iter().all(|(key, value)| structured[key] == *value))
    };
    messages.calling.iter().flat_map(|said| said.calls()).any(gave)
        || messages
            .last
            .as_ref()
            .is_some_and(|said| said.text().starts_with("Returning structured response"))
}
