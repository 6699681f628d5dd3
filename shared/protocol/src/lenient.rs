//! What ProtoJSON lets a sender do: null or `""` for absent, numbers as strings, enums as numbers.

use serde::{Deserialize, Deserializer, de};

pub(crate) fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

pub(crate) fn non_empty<'de, D: Deserializer<'de>>(d: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(d)?.filter(|text| !text.is_empty()))
}

/// Unlike `Option`'s own reading, this keeps a `null` as a value.
pub fn present<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    T::deserialize(deserializer).map(Some)
}

/// A string, number or boolean as text. Query strings and JSON both come through here.
pub(crate) struct Scalar(pub(crate) String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => Ok(Self(text)),
            other => Ok(Self(other.to_string())),
        }
    }
}

pub(crate) fn count<'de, D: Deserializer<'de>>(d: D) -> Result<Option<usize>, D::Error> {
    let Some(Scalar(text)) = Option::deserialize(d)? else { return Ok(None) };
    let count = text.parse::<i32>().ok().and_then(|count| count.try_into().ok());
    count.map(Some).ok_or_else(|| de::Error::custom("expected a whole number, 0 to 2147483647"))
}

pub(crate) fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    let Some(Scalar(text)) = Option::deserialize(deserializer)? else { return Ok(false) };
    text.to_ascii_lowercase().parse().map_err(|_| de::Error::custom("expected true or false"))
}
