//! Parts as plain text, for a model's history, an approver and the operator.

use protocol::{Content, Part};

/// How much of the parts goes into the text. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Detail {
    Text,
    /// Data parts, as JSON.
    Data,
    FileNames,
    /// Each file's type and size, and its content if that is text.
    FileContents,
}

/// The parts, each on lines of its own.
pub fn parts_as_text(parts: &[Part], detail: Detail) -> String {
    let lines = parts.iter().filter_map(|part| match (&part.content, detail) {
        (Content::Text(text), _) => Some(text.into()),
        (Content::Data(data), _) if detail >= Detail::Data => Some(data.as_str().into()),
        (Content::Url(url), Detail::FileNames) => Some(format!("[file at {url}]").into()),
        (Content::Raw(_), Detail::FileNames) => {
            Some(format!("[file {}]", part.filename.as_deref().unwrap_or("without a name")).into())
        }
        (Content::Url(url), Detail::FileContents) => {
            Some(format!("[{} at {url} ]", file_label(part)).into())
        }
        (Content::Raw(_), Detail::FileContents) => Some(file_with_content(part).into()),
        _ => None,
    });
    lines.collect::<Vec<std::borrow::Cow<'_, str>>>().join("\n")
}

fn file_with_content(file: &Part) -> String {
    let bytes = file.bytes().unwrap_or_default();
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let content = text.map(|text| format!("\n{text}")).unwrap_or_default();
    format!("[{}, {} bytes]{content}", file_label(file), bytes.len())
}

/// As in `report.pdf (application/pdf)`.
pub(crate) fn file_label(file: &Part) -> String {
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
