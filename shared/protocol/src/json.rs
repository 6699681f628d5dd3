//! JSON that passes through unchanged, and reading a request's parameters.

use std::collections::BTreeMap;

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::Error;

/// Deeper values overflow the recursive parsers of the agents and peers that get them.
const MAX_DEPTH: usize = 64;
const INDENTED_BYTES: usize = 32 * 1024;

/// A JSON value kept as compact text, so that its numbers and key order pass through unchanged.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Json(Box<RawValue>);

pub type Metadata = BTreeMap<String, Json>;

impl Json {
    /// # Panics
    /// If `value` has a map whose keys are not strings.
    pub fn of(value: &impl Serialize) -> Self {
        Self(serde_json::value::to_raw_value(value).expect("maps have string keys"))
    }

    /// Takes JSON that is known to be compact, without the checks that a sender's gets.
    pub fn trusted(raw: Box<RawValue>) -> Self {
        Self(raw)
    }

    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    pub fn is_object(&self) -> bool {
        self.as_str().starts_with('{')
    }

    /// For people: a line for each member, with its numbers and its order as they are. Indentation
    /// multiplies the size of a deep value, so a large one stays compact.
    pub fn indented(&self) -> String {
        if self.as_str().len() > INDENTED_BYTES {
            return self.as_str().to_owned();
        }
        let (mut text, mut depth) = (String::new(), 0);
        let (mut quoted, mut escaped, mut last) = (false, false, ' ');
        for c in self.as_str().chars() {
            let (opened, closes) = (matches!(last, '[' | '{'), matches!(c, ']' | '}'));
            if !quoted {
                depth = depth + usize::from(opened) - usize::from(closes);
                if opened != closes || last == ',' {
                    text += &format!("\n{}", "  ".repeat(depth));
                }
                text.extend((last == ':').then_some(' '));
            }
            text.push(c);
            (quoted, escaped, last) = (quoted != (c == '"' && !escaped), c == '\\' && !escaped, c);
        }
        text
    }

    /// Unset if it is not a `T`.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        serde_json::from_str(self.as_str()).ok()
    }
}

impl From<Json> for String {
    fn from(json: Json) -> Self {
        Box::<str>::from(json.0).into()
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut text = String::from(Box::<str>::from(Box::<RawValue>::deserialize(deserializer)?));
        let (mut quoted, mut escaped, mut depth, mut deepest) = (false, false, 0, 0);
        text.retain(|c| {
            match c {
                _ if escaped => escaped = false,
                '\\' => escaped = true,
                '"' => quoted = !quoted,
                _ if quoted => {}
                '[' | '{' => (depth, deepest) = (depth + 1, deepest.max(depth + 1)),
                ']' | '}' => depth -= 1,
                _ => return !c.is_ascii_whitespace(),
            }
            true
        });
        if deepest > MAX_DEPTH {
            return Err(de::Error::custom(format_args!("nested deeper than {MAX_DEPTH} levels")));
        }
        if text.contains("\\u") {
            text = without_needless_escapes(&text).map_err(de::Error::custom)?;
        }
        RawValue::from_string(text).map(Self).map_err(de::Error::custom)
    }
}

/// Python writes every character beyond ASCII as `\uXXXX`, which is longer, and hard for a model.
fn without_needless_escapes(mut rest: &str) -> serde_json::Result<String> {
    let mut plain = String::with_capacity(rest.len());
    while let Some(start) = rest.find('"') {
        let reader = &mut serde_json::Deserializer::from_str(&rest[start..]);
        let literal = <&RawValue>::deserialize(reader)?.get();
        plain += &rest[..start];
        match serde_json::from_str::<String>(literal) {
            Ok(text) => plain += &serde_json::to_string(&text)?,
            // Half of a surrogate pair has no other spelling.
            Err(_) => plain += literal,
        }
        rest = &rest[start + literal.len()..];
    }
    Ok(plain + rest)
}

/// Reads the parameters of an operation. An error names the field.
pub fn decode<T: DeserializeOwned>(params: &str) -> Result<T, Error> {
    if !params.trim_start().starts_with('{') {
        return Err(Error::invalid("params", "expected an object"));
    }
    // Tracking the path costs an allocation per key, so only a failure pays for it.
    serde_json::from_str(params).map_err(|untracked| {
        let reader = &mut serde_json::Deserializer::from_str(params);
        let field = match serde_path_to_error::deserialize::<_, T>(reader) {
            Err(error) if error.path().iter().len() > 0 => error.path().to_string(),
            _ => "params".to_owned(),
        };
        let problem = untracked.to_string();
        Error::invalid(&field, problem.rsplit_once(" at line ").map_or(&*problem, |split| split.0))
    })
}
