//! What an agent says outside its artifacts, which for some agents is all the answer there is.

use domain::limits::OUTPUT_BYTES;
use domain::output::Chunk;
use protocol::{Message, Part, Role};

use super::adk;

/// No note is this short, but the tokens of a language without spaces are.
const TOKEN_CHARS: usize = 4;

/// What a message has for the caller. Some servers echo the caller's own as a status.
pub(super) fn public(message: &Message) -> Vec<Part> {
    let parts =
        message.parts.iter().filter(|it| !adk::is_private(it) && message.role == Role::Agent);
    parts.cloned().collect()
}

#[derive(Default)]
pub(super) struct StatusMessages {
    /// Each message's id and parts.
    received: Vec<(String, Vec<Part>)>,
    bytes: usize,
}

impl StatusMessages {
    pub(super) fn add(&mut self, message: &Message) {
        let results = || message.parts.iter().filter_map(adk::tool_result).collect();
        let parts = Some(public(message)).filter(|it| !it.is_empty()).unwrap_or_else(results);
        self.bytes += Part::memory(&parts);
        if self.is_too_large() {
            self.received.clear();
        } else if !parts.is_empty() {
            self.received.push((message.message_id.clone(), parts));
        }
    }

    pub(super) fn is_too_large(&self) -> bool {
        self.bytes > 3 * OUTPUT_BYTES
    }

    pub(super) fn count(&self) -> usize {
        self.received.len()
    }

    /// All of them, as one text.
    pub(super) fn joined(&self) -> Vec<Part> {
        join(&self.received)
    }

    /// The last message, which may have come in pieces under one id, or all of them if they are
    /// tokens. Notes on the way to an answer are whole sentences, and tokens are not.
    pub(super) fn answer(&self) -> Vec<Part> {
        let Some(((id, last), earlier)) = self.received.split_last() else { return Vec::new() };
        let texts: Vec<&str> =
            self.received.iter().filter_map(|(_, parts)| parts.first()?.as_text()).collect();
        let has_cut_edge =
            texts.windows(2).any(|pair| pair[0].ends_with(' ') || pair[1].starts_with(' '));
        let are_tokens =
            texts.len() > 2 && texts.iter().all(|text| text.chars().count() <= TOKEN_CHARS);
        if earlier.len() > 1 && join(earlier) == *last {
            return last.clone();
        }
        let other = earlier.iter().rposition(|it| it.0 != *id || id.is_empty());
        join(
            &self.received[other.filter(|_| !has_cut_edge && !are_tokens).map_or(0, |at| at + 1)..],
        )
    }
}

fn join(messages: &[(String, Vec<Part>)]) -> Vec<Part> {
    let mut whole = Chunk::answer(Vec::new());
    for (_, parts) in messages {
        whole.absorb(&Chunk { append: true, ..Chunk::answer(parts.clone()) });
    }
    whole.artifact.parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_joined_and_notes_are_not() {
        // A letter before the colon is the message's id.
        for (said, answer) in [
            (&["a:Searching...", "b:Ten miles."][..], "Ten miles."),
            (&["a:Searching...", "b:10", "b:0", "b:0"], "1000"),
            (&["a:Ten ", "b:mi", "c:les."], "Ten miles."),
            (&["a:十", "b:英里", "c:。"], "十英里。"),
            (&["a:Ten", "b: miles.", "c:Ten miles."], "Ten miles."),
        ] {
            let mut messages = StatusMessages::default();
            for (id, text) in said.iter().filter_map(|it| it.split_once(':')) {
                messages.add(&Message::new(Role::Agent, id.to_owned(), vec![Part::text(text)]));
            }
            assert_eq!(messages.answer(), [Part::text(answer)], "{said:?}");
        }
    }
}
