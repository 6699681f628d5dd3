//! Takes a model's reasoning out of its text, where the server has left it in.

/// What opens and closes reasoning at the start of an answer.
const TAGS: [(&str, &str); 11] = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
];
/// Some chat templates put `<think>` in the prompt, so that the reply has only this.
const LONE_CLOSE: &str = "</think>";
/// More white space than this is passed on, and not kept in case a tag follows.
const LEADING_BYTES: usize = 1024;

/// Text for the reader.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Visible {
    pub(crate) text: String,
    /// All that came before turned out to be reasoning.
    pub(crate) replaces: bool,
}

#[derive(Default)]
pub(crate) struct ReasoningFilter {
    stage: Stage,
    /// The text of this stage that is still needed.
    seen: String,
    /// Reasoning has been found, here or in a field of its own, so the rest is the answer.
    has_reasoned: bool,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Opening,
    Reasoning(&'static str),
    /// The answer, unless a lone closing tag follows.
    Unsure,
    Answer,
}

/// A whole text without its reasoning.
pub(crate) fn without_reasoning(text: &str) -> String {
    let mut filter = ReasoningFilter::default();
    filter.push(text).text + &filter.finish()
}

impl ReasoningFilter {
    /// For a server that sends reasoning apart from the text.
    pub(crate) fn reasoning_came_apart(&mut self) {
        self.has_reasoned = true;
    }

    pub(crate) fn push(&mut self, text: &str) -> Visible {
        let all = std::mem::take(&mut self.seen) + text;
        // The start of what is not dealt with, and of what the reader has not had.
        let (mut rest, mut unsent) = (all.as_str(), text);
        let mut replaces = false;
        loop {
            match self.stage {
                Stage::Answer => break,
                Stage::Opening => {
                    let start = rest.trim_start();
                    rest = if self.has_reasoned { start } else { rest };
                    if let Some((open, close)) =
                        TAGS.iter().find(|(open, _)| start.starts_with(open))
                    {
                        (self.stage, rest) = (Stage::Reasoning(close), &start[open.len()..]);
                    } else if rest.len() < LEADING_BYTES
                        && TAGS.iter().any(|it| it.0.starts_with(start))
                    {
                        (self.seen, unsent) = (rest.to_owned(), "");
                        break;
                    } else {
                        self.stage = if self.has_reasoned { Stage::Answer } else { Stage::Unsure };
                        unsent = rest;
                    }
                }
                Stage::Reasoning(close) => match rest.split_once(close) {
                    // Bedrock wraps each piece of its reasoning, so another block may follow.
                    Some((_, after)) => {
                        (self.stage, self.has_reasoned, rest) = (Stage::Opening, true, after)
                    }
                    None => {
                        let spent =
                            rest.floor_char_boundary(rest.len().saturating_sub(close.len()));
                        (self.seen, unsent) = (rest[spent..].to_owned(), "");
                        break;
                    }
                },
                Stage::Unsure => {
                    let known = rest.len() - unsent.len();
                    let from = rest.floor_char_boundary(known.saturating_sub(LONE_CLOSE.len()));
                    match rest[from..].find(LONE_CLOSE).map(|at| rest.split_at(from + at)) {
                        Some((said, _)) if speaks_of_the_tag(said) => self.stage = Stage::Answer,
                        Some((_, after)) => {
                            (self.stage, self.has_reasoned, replaces) =
                                (Stage::Opening, true, true);
                            rest = &after[LONE_CLOSE.len()..];
                        }
                        None => {
                            let text = unsent.to_owned();
                            self.seen = all;
                            return Visible { text, replaces };
                        }
                    }
                }
            }
        }
        Visible { text: unsent.to_owned(), replaces }
    }

    /// What was kept back because it could have been the start of a tag.
    pub(crate) fn finish(self) -> String {
        if matches!(self.stage, Stage::Opening) { self.seen } else { String::new() }
    }

    pub(crate) fn has_reasoned(&self) -> bool {
        self.has_reasoned || matches!(self.stage, Stage::Reasoning(_))
    }
}

/// Whether a closing tag after `said` is quoted, in code or in a sentence, and so closes nothing.
fn speaks_of_the_tag(said: &str) -> bool {
    let is_in_code = said.matches("```").count() % 2 == 1 || said.ends_with(['`', '*', '(']);
    let after_word = said.strip_suffix(' ').is_some_and(|it| it.ends_with(char::is_alphanumeric));
    let opens_quote = said
        .strip_suffix(['"', '\''])
        .is_some_and(|it| it.is_empty() || it.ends_with([' ', '(', '=']));
    is_in_code || after_word || opens_quote || said.contains("<think>")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reasoning_is_removed_however_the_text_is_split() {
        for (text, answer) in [
            ("<think>é hm</think>\n\nTen miles.", "Ten miles."),
            (
                "\n <reasoning>a</reasoning><reasoning> b</reasoning><reasoning></reasoning>Ten",
                "Ten",
            ),
            ("[THINK]hm[/THINK]Ten", "Ten"),
            ("hm, so\n</think>\n\nTen", "Ten"),
            ("<|channel|>analysis<|message|>hm<|end|><|channel|>final<|message|>Ten", "Ten"),
            ("a stray ` and \"Hello\"</think>Hello", "Hello"),
            ("Split on **</think>** or \"</think>\"", "Split on **</think>** or \"</think>\""),
            ("<think>never closed", ""),
            ("<think>hm</think>Close it with </think>", "Close it with </think>"),
            (" <thin ice>", " <thin ice>"),
            ("<", "<"),
            ("Use <think>a</think> tags", "Use <think>a</think> tags"),
            ("The tag </think> ends it", "The tag </think> ends it"),
            ("```\n</think>\n```", "```\n</think>\n```"),
        ] {
            for size in 1..=text.len() {
                let (mut filter, mut shown) = (ReasoningFilter::default(), String::new());
                for piece in text.chars().collect::<Vec<_>>().chunks(size) {
                    let Visible { text, replaces } = filter.push(&String::from_iter(piece));
                    shown = if replaces { text } else { shown + &text };
                }
                assert_eq!(shown + &filter.finish(), answer, "{text:?} in pieces of {size}");
            }
        }
    }
}
