//! Turns a peer's message into what an agent is given.

use protocol::{Content, Error, ErrorKind, Json, Message, Metadata, Part};

use crate::abilities::Files;
use crate::limits::PROMPT_BYTES;
use crate::text::{cut, file_label, media_type};

pub(crate) const SLASH_REFUSAL: &str = "A2A peers cannot execute slash commands. \
    Send a task in plain text; only users can issue commands.";
const UNREADABLE: &str = "application/x-unreadable";
const NAMED_FILES: usize = 20;
const NAME_BYTES: usize = 200;

/// A message as text and files, cut to what its backend takes.
#[derive(Clone, Debug)]
pub struct Prompt {
    /// The text parts, the data parts, then the URLs of files that the backend does not take.
    pub text: String,
    /// The file parts that the backend takes.
    pub files: Vec<Part>,
    truncated: bool,
    undelivered: Vec<String>,
    has_words: bool,
}

impl Prompt {
    pub fn new(message: &Message, takes: Files) -> Self {
        Self::taking(message, |file| takes.takes(file))
    }

    /// For the operator's own text, which reaches a gateway as a peer's would.
    pub fn uncut(text: &str) -> Self {
        let (files, undelivered) = Default::default();
        Self { text: text.to_owned(), files, truncated: false, undelivered, has_words: true }
    }

    /// What later turns keep of a message: its text and URLs, and nothing of inline files.
    pub fn remembered(message: &Message) -> String {
        Self::taking(message, |file| link(file).is_none()).text
    }

    fn taking(message: &Message, takes: impl Fn(&Part) -> bool) -> Self {
        let parts = &message.parts;
        let (files, mut refused): (Vec<_>, Vec<_>) = parts
            .iter()
            .filter(|part| part.is_file())
            .partition(|file| takes(file) && media_type(file) != UNREADABLE);
        let links: Vec<_> = refused.iter().copied().filter_map(link).collect();
        refused.retain(|file| link(file).is_none());

        let data = parts.iter().filter_map(Part::as_data).map(Json::as_str);
        let lines = parts.iter().filter_map(Part::as_text).chain(data);
        let mut text = lines.chain(links.iter().map(String::as_str)).collect::<Vec<_>>().join("\n");
        let has_words = !text.trim_start_matches(is_blank).is_empty();

        let mut undelivered: Vec<_> =
            refused.iter().copied().take(NAMED_FILES).map(label).collect();
        if refused.len() > NAMED_FILES {
            undelivered.push(format!("{} more", refused.len() - NAMED_FILES));
        }
        let notice = match undelivered.as_slice() {
            [] => String::new(),
            names => format!("\n[files that could not be delivered: {}]", names.join(", ")),
        };

        let truncated = text.len() + notice.len() > PROMPT_BYTES;
        if truncated {
            let marker = format!("\n[message truncated at {PROMPT_BYTES} bytes]");
            text.truncate(text.floor_char_boundary(PROMPT_BYTES - marker.len() - notice.len()));
            text += &marker;
        }
        text += &notice;
        Self {
            text,
            files: files.into_iter().cloned().collect(),
            truncated,
            undelivered,
            has_words,
        }
    }

    /// Refuses a message that leaves the agent nothing to work on.
    pub fn check(&self) -> Result<(), Error> {
        if self.has_words || !self.files.is_empty() {
            Ok(())
        } else if self.undelivered.is_empty() {
            Err(Error::invalid("message.parts", "at least one part needs text, data or a file"))
        } else {
            let files = self.undelivered.join(", ");
            Err(ErrorKind::ContentTypeNotSupported
                .because(format!("This agent cannot take {files}")))
        }
    }

    /// Whether Hermes or OpenClaw could take it for one of their owner's commands.
    pub fn is_slash_command(&self) -> bool {
        self.text.trim_start_matches(is_blank).starts_with('/')
    }

    /// Whether the agent gets all of the message.
    pub fn is_whole(&self) -> bool {
        !self.truncated && self.undelivered.is_empty()
    }

    /// What the task's metadata tells the peer about losses.
    pub fn notes(&self) -> Metadata {
        let mut notes = Metadata::new();
        if self.truncated {
            notes.insert("inputTruncated".to_owned(), Json::of(&true));
        }
        if !self.undelivered.is_empty() {
            notes.insert("undeliveredParts".to_owned(), Json::of(&self.undelivered));
        }
        notes
    }
}

/// An empty file that takes the place of a part that could not be read. No backend takes it, so it
/// is named to the agent and the peer like any other part that is not delivered.
pub(crate) fn placeholder(place: usize) -> Part {
    let (filename, media_type) = (Some(format!("parts[{place}]")), Some(UNREADABLE.to_owned()));
    Part { filename, media_type, ..Content::Raw(String::new()).into() }
}

/// A backend may see past these too: JavaScript trims a byte order mark, and Python some controls.
fn is_blank(c: char) -> bool {
    c.is_whitespace() || c.is_control() || c == '\u{feff}'
}

/// The line for a file that was sent by URL. A `data:` URL is an inline file, and no address.
fn link(file: &Part) -> Option<String> {
    let Content::Url(url) = &file.content else { return None };
    let is_address = !url.is_empty() && !cut(url, 5).eq_ignore_ascii_case("data:");
    is_address.then(|| format!("[{} is at {} ]", label(file), url.replace(char::is_control, " ")))
}

fn label(file: &Part) -> String {
    cut(&file_label(file), NAME_BYTES).replace(char::is_control, " ")
}
