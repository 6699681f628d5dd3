//! JSON5 with `${VAR}`, as OpenClaw also reads it.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::file::ConfigFile;

pub(super) fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "{} is not UTF-8; save it as that", path.display());
    Ok(text.into_owned())
}

pub(super) fn parse(source: &str) -> Result<Value> {
    let value = parse_any(source)?;
    ensure!(value.is_object(), "expected an object, in {{ }}");
    Ok(value)
}

pub(super) fn parse_any(source: &str) -> Result<Value> {
    json5::from_str(source).map(|Unambiguous(value)| value).context("not valid JSON5")
}

pub(super) fn typed(value: Value) -> Result<ConfigFile> {
    // serde would read an array as an object's values in order, and take a name for a token.
    for section in ["agents", "defaults", "issuers", "peers", "bindings"] {
        let named = value[section]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, it)| (format!(".{name}"), it));
        let numbered = value[section].as_array().into_iter().flatten().enumerate();
        for (place, entry) in named.chain(numbered.map(|(at, it)| (format!("[{at}]"), it))) {
            ensure!(entry.is_object(), "{section}{place}: expected an object, in {{ }}");
        }
    }
    serde_path_to_error::deserialize(value).map_err(|error| match error.path().iter().len() {
        0 => anyhow!(explain(error.inner())),
        _ => anyhow!("{}: {}", error.path(), explain(error.inner())),
    })
}

/// serde's complaint in plain words, and without the value, which may be a secret.
pub(super) fn explain(error: &serde_json::Error) -> String {
    let message = error.to_string();
    if !message.starts_with("invalid type") && !message.starts_with("invalid value") {
        let quotes_a_url = message.ends_with('"');
        return if quotes_a_url {
            "expected a URL that starts with https://".to_owned()
        } else {
            message
        };
    }
    let expected = match message.rsplit(", expected ").next().unwrap_or_default() {
        "u64" => "a whole number, 0 or more, without quotes",
        "a boolean" => "true or false, without quotes",
        "a sequence" => "a list, in [ ]",
        "string or map" => "a name, in quotes",
        other if other == "a map" || other.starts_with("struct ") => "an object, in { }",
        other => other,
    };
    format!("expected {expected}")
}

/// Replaces each `${NAME}` in a string by that variable. `$${` stands for `${` itself.
pub(super) fn substitute(value: &mut Value, place: &str) -> Result<()> {
    match value {
        Value::String(text) => {
            *text = expand(text).with_context(|| place.trim_start_matches('.').to_owned())?
        }
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                substitute(item, &format!("{place}[{index}]"))?;
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                substitute(field, &format!("{place}.{key}"))?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn expand(mut rest: &str) -> Result<String> {
    let mut expanded = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (name, after) = after
            .split_once('}')
            .context("a `${` is not closed; write `$${` for the characters themselves")?;
        match std::env::var(name) {
            Ok(value) if !value.trim().is_empty() => expanded.extend([before, value.trim()]),
            _ => bail!(
                "the environment variable {name} is unset or empty (for the characters themselves, write `$${{`)"
            ),
        }
        rest = after;
    }
    Ok(expanded + rest)
}

/// A value in which no key stands twice, since the second would silently win.
struct Unambiguous(Value);

impl<'de> Deserialize<'de> for Unambiguous {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue).map(Self)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    /// `1.2e5` and `30.0` are whole numbers, as in JavaScript.
    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        match value {
            _ if !value.is_finite() => Err(E::custom("a number must be finite")),
            _ if value.fract() == 0.0 && value.abs() < 1e15 => Ok((value as i64).into()),
            _ => Ok(value.into()),
        }
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element::<Unambiguous>().transpose())
            .map(|item| Ok(item?.0))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some((key, Unambiguous(value))) = entries.next_entry::<String, _>()? {
            if fields.insert(key.clone(), value).is_some() {
                return Err(de::Error::custom(format_args!(
                    "the key `{key}` stands twice in the object"
                )));
            }
        }
        Ok(fields.into())
    }
}
