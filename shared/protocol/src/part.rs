//! A2A's `Part`, read from either dialect.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::{Json, Metadata, lenient, v03};

/// One piece of a message or an artifact: text, data or a file.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "AnyPart")]
pub struct Part {
    pub content: Content,
    pub filename: Option<String>,
    pub media_type: Option<String>,
    pub metadata: Metadata,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Text(String),
    /// Padded standard base64, whichever alphabet it came in.
    Raw(String),
    Url(String),
    Data(Json),
}

impl Content {
    fn is_unset(&self) -> bool {
        match self {
            Self::Text(text) | Self::Raw(text) | Self::Url(text) => text.is_empty(),
            Self::Data(data) => data.as_str() == "null",
        }
    }
}

impl Part {
    pub fn text(text: impl Into<String>) -> Self {
        Content::Text(text.into()).into()
    }

    pub fn data(value: &impl Serialize) -> Self {
        Content::Data(Json::of(value)).into()
    }

    /// Text for a string, and data for any other value.
    pub fn of_json(value: Json) -> Self {
        value.parse().map_or(Content::Data(value.clone()), Content::Text).into()
    }

    pub fn as_text(&self) -> Option<&str> {
        match &self.content {
            Content::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn as_data(&self) -> Option<&Json> {
        match &self.content {
            Content::Data(data) => Some(data),
            _ => None,
        }
    }

    /// An inline file's content.
    pub fn bytes(&self) -> Option<Vec<u8>> {
        let Content::Raw(raw) = &self.content else { return None };
        STANDARD.decode(raw).ok()
    }

    /// Whether it is text with nothing to read.
    pub fn is_white_space(&self) -> bool {
        self.as_text().is_some_and(|text| text.trim().is_empty())
    }

    pub fn is_file(&self) -> bool {
        matches!(self.content, Content::Raw(_) | Content::Url(_))
    }

    /// The text, if the part has nothing else to it and so may be joined to a neighbour.
    pub fn as_bare_text(&self) -> Option<&str> {
        let bare = self.filename.is_none() && self.media_type.is_none() && self.metadata.is_empty();
        self.as_text().filter(|_| bare)
    }

    /// Bytes that count toward a task's output limit.
    pub fn size(&self) -> usize {
        let content = match &self.content {
            Content::Text(text) | Content::Raw(text) | Content::Url(text) => text.len(),
            Content::Data(data) => data.as_str().len(),
        };
        content + label_size([&self.filename, &self.media_type], &self.metadata)
    }

    /// Roughly the memory that `parts` take, which is never nothing, even for empty ones.
    pub fn memory(parts: &[Self]) -> usize {
        parts.iter().map(|part| part.size() + size_of::<Self>()).sum()
    }
}

pub(crate) fn label_size(labels: [&Option<String>; 2], metadata: &Metadata) -> usize {
    let metadata = metadata.iter().map(|(key, value)| key.len() + value.as_str().len());
    labels.into_iter().flatten().map(String::len).chain(metadata).sum()
}

impl From<Content> for Part {
    fn from(content: Content) -> Self {
        Self { content, filename: None, media_type: None, metadata: Metadata::new() }
    }
}

impl Serialize for Part {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        match &self.content {
            Content::Text(text) => map.serialize_entry("text", text)?,
            Content::Raw(raw) => map.serialize_entry("raw", raw)?,
            Content::Url(url) => map.serialize_entry("url", url)?,
            Content::Data(data) => map.serialize_entry("data", data)?,
        }
        for (key, label) in [("filename", &self.filename), ("mediaType", &self.media_type)] {
            if let Some(label) = label {
                map.serialize_entry(key, label)?;
            }
        }
        if !self.metadata.is_empty() {
            map.serialize_entry("metadata", &self.metadata)?;
        }
        map.end()
    }
}

/// A part in either dialect.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a part object")]
struct AnyPart {
    text: Option<String>,
    raw: Option<String>,
    url: Option<String>,
    #[serde(deserialize_with = "lenient::present")]
    data: Option<Json>,
    file: Option<AnyFile>,
    #[serde(deserialize_with = "lenient::non_empty")]
    filename: Option<String>,
    #[serde(alias = "media_type", deserialize_with = "lenient::non_empty")]
    media_type: Option<String>,
    #[serde(deserialize_with = "lenient::or_default")]
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a file object")]
struct AnyFile {
    bytes: Option<String>,
    uri: Option<String>,
    name: Option<String>,
    #[serde(alias = "mime_type")]
    mime_type: Option<String>,
}

impl TryFrom<AnyPart> for Part {
    type Error = &'static str;

    fn try_from(mut part: AnyPart) -> Result<Self, Self::Error> {
        let file = part.file.unwrap_or_default();
        let offered = [
            part.text.map(Content::Text),
            part.raw.or(file.bytes).map(Content::Raw),
            part.url.or(file.uri).map(Content::Url),
            part.data.map(Content::Data),
        ];
        // Some serializers write out the fields that are not set.
        let first_set = offered.into_iter().flatten().min_by_key(Content::is_unset);
        let content = match first_set.ok_or("a part needs text, data, raw or url")? {
            Content::Raw(raw) => {
                Content::Raw(standard_base64(&raw).ok_or("the file's bytes are not base64")?)
            }
            Content::Data(data) => Content::Data(v03::unwrap_data(data, &mut part.metadata)),
            content => content,
        };
        Ok(Self {
            content,
            filename: part.filename.or(file.name),
            media_type: part.media_type.or(file.mime_type),
            metadata: part.metadata,
        })
    }
}

/// ProtoJSON allows either alphabet, with or without padding; `base64` on a command line wraps.
fn standard_base64(text: &str) -> Option<String> {
    let digits = text.bytes().filter_map(|byte| match byte {
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        b'=' | b'\r' | b'\n' => None,
        other => Some(other),
    });
    Some(STANDARD.encode(STANDARD_NO_PAD.decode(digits.collect::<Vec<_>>()).ok()?))
}
