//! Reading a reply's body.

use std::borrow::Cow;

use domain::Cause;
use domain::limits::{CAUSE_BYTES, OUTPUT_BYTES};
use domain::text::cut;
use reqwest::Response;
use serde::de::DeserializeOwned;

use crate::{RunEvent, reason};

/// One reply or event. The largest output fits even with every character escaped as `\uXXXX`.
pub(crate) const REPLY_BYTES: usize = 3 * OUTPUT_BYTES + (1 << 20);

/// Why a body could not be read to its end.
pub(crate) enum BodyError {
    Connection,
    TooLarge,
}

impl From<BodyError> for RunEvent {
    fn from(cut: BodyError) -> Self {
        Self::lost(if matches!(cut, BodyError::TooLarge) { reason::TOO_LARGE } else { reason::CUT })
    }
}

pub(crate) async fn body(mut response: Response) -> Result<Vec<u8>, BodyError> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|_| BodyError::Connection)? {
        if body.len() + chunk.len() > REPLY_BYTES {
            return Err(BodyError::TooLarge);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

pub(crate) fn parse<T: DeserializeOwned>(json: impl AsRef<[u8]>) -> Result<T, RunEvent> {
    // Mending is a pass over the text, so only a reply that needs it pays for it.
    serde_json::from_slice(json.as_ref()).or_else(|_| {
        let json = String::from_utf8_lossy(json.as_ref());
        serde_json::from_str(&Surrogates::default().repair(&json))
            .map_err(|error| unreadable(error, &json))
    })
}

/// Tells the operator what was wrong with a reply, and how it began.
pub(crate) fn unreadable(problem: impl ToString, reply: &str) -> RunEvent {
    // Far more than is kept, so that no key is cut in two before it is hidden.
    let start = cut(reply, 8 * CAUSE_BYTES);
    RunEvent::lost(reason::UNREADABLE)
        .because(Cause::saying(format!("{}, in: {start}", problem.to_string())))
}

/// JSON spells an emoji as two `\uXXXX` escapes. Servers in Python and JavaScript may split the
/// two between frames or send only one, and no Rust string can hold that.
#[derive(Default)]
pub(super) struct Surrogates {
    /// The first half, with which a string of the last frame ended.
    open: Option<u16>,
}

impl Surrogates {
    /// `json` with split pairs joined, and U+FFFD for any other lone half.
    pub(super) fn repair<'a>(&mut self, json: &'a str) -> Cow<'a, str> {
        if !json.contains('\\') || !(json.contains("\\ud") || json.contains("\\uD")) {
            return json.into();
        }
        let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
        let (mut repaired, mut rest, earlier) = (String::new(), json, self.open.take());
        while let Some(at) = rest.find('\\') {
            repaired += &rest[..at];
            rest = &rest[at..];
            let after = rest.get(6..).unwrap_or_default();
            let (taken, spelled) = match (unit(rest), unit(after), earlier) {
                (Some(0xd800..0xdc00), Some(0xdc00..0xe000), _) => (12, rest[..12].to_owned()),
                (Some(high @ 0xd800..0xdc00), ..) if after.starts_with('"') => {
                    self.open = Some(high);
                    (6, String::new())
                }
                (Some(low @ 0xdc00..0xe000), _, Some(high)) if repaired.ends_with('"') => {
                    (6, String::from_utf16_lossy(&[high, low]))
                }
                (Some(0xd800..0xe000), ..) => (6, '\u{fffd}'.into()),
                // Any other escape, of which `\\` must not be read as the start of the next.
                _ => (rest.ceil_char_boundary(2), rest[..rest.ceil_char_boundary(2)].to_owned()),
            };
            repaired += &spelled;
            rest = &rest[taken..];
        }
        (repaired + rest).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halves_of_an_emoji_are_joined_across_frames() {
        let mut surrogates = Surrogates::default();
        let frames =
            [r#""a\ud83d""#, r#""""#, r#""\uDE00\ud83d\ude00""#, r#""\ude00\ud83d.\\ud83d""#];
        let texts =
            frames.map(|it| serde_json::from_str::<String>(&surrogates.repair(it)).unwrap());
        assert_eq!(texts, ["a", "", "😀😀", "\u{fffd}\u{fffd}.\\ud83d"]);
    }
}
