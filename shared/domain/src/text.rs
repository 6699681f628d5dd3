//! Parts as plain text, for a model's history, an approver and the operator.

use protocol::{Content, Part};

/// How much of the parts goes into the text. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Detail {
    Text,
    /// Data parts, as JSON.
    Data,
    /// Each file's name, type and size.
    FileNames,
    /// Its content too, if that is text.
    FileContents,
}

/// The parts, each on lines of its own.
pub fn parts_as_text(parts: &[Part], detail: Detail) -> String {
    let lines = parts.iter().filter_map(|part| match (&part.content, detail) {
        (Content::Text(text), _) => Some(text.into()),
        (Content::Data(data), _) if detail >= Detail::Data => Some(data.as_str().into()),
        (Content::Url(url), _) if detail >= Detail::FileNames => {
            Some(format!("[{} at {url} ]", file_label(part)).into())
        }
        (Content::Raw(_), _) if detail >= Detail::FileNames => {
            Some(inline_file(part, detail).into())
        }
        _ => None,
    });
    lines.collect::<Vec<std::borrow::Cow<'_, str>>>().join("\n")
}

fn inline_file(file: &Part, detail: Detail) -> String {
    let bytes = file.bytes().unwrap_or_default();
    let content = readable(&bytes).filter(|_| detail == Detail::FileContents);
    let content = content.map(|text| format!("\n{text}")).unwrap_or_default();
    format!("[{}, {} bytes]{content}", file_label(file), bytes.len())
}

/// A file's content, if that is text.
pub fn readable(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// As in `report.pdf (application/pdf)`.
pub fn file_label(file: &Part) -> String {
    format!("{} ({})", file.filename.as_deref().unwrap_or("a file"), media_type(file))
}

/// The file's media type, in lower case and without parameters.
pub fn media_type(file: &Part) -> String {
    let declared = file.media_type.as_deref().and_then(|full| full.split(';').next());
    declared.unwrap_or("application/octet-stream").trim().to_ascii_lowercase()
}

/// At most `bytes` of `text`, ending on a character boundary.
pub fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// The items, with commas between them.
pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The text with its control, direction and invisible characters spelled out, so that none acts.
pub fn spelled_out(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if acts(c) { plain.extend(c.escape_unicode()) } else { plain.push(c) }
    }
    plain
}

/// Whether the character changes how others are shown, or hides.
pub fn acts(c: char) -> bool {
    let reorders = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let hides = matches!(c, '\u{200b}' | '\u{2060}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}');
    hides || reorders || (c.is_control() && !matches!(c, '\n' | '\t'))
}
