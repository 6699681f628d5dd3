//! What is signed of a public card.
//!
//! Each official verifier rebuilds the signed text from what it has parsed, and no two agree on a
//! card for both versions. They all accept any one good signature, so a card has one for each.

use serde_json::Value;

use super::{distinct, remove, security, without_v03};

/// The texts to sign, without repeats.
pub fn payloads(card: &Value) -> Vec<String> {
    let v1 = without_v03(card.clone());
    let mut with_requirements = v1.clone();
    with_requirements["securityRequirements"] = security::as_v1_requirements(&card["security"]);

    let javascript = canonical(pruned(v1.clone()));
    let python = canonical(pruned(with_requirements));
    let specification = canonical(v1);
    let python_v03 = ascii(&canonical(pruned(as_v03(card.clone()))));
    distinct([javascript, python, specification, python_v03])
}

/// This is RFC 8785's form too, since a card has no numbers and only ASCII keys.
fn canonical(mut value: Value) -> String {
    value.sort_all_objects();
    value.to_string()
}

/// Only the fields of 0.3, and none that has its default value.
fn as_v03(mut card: Value) -> Value {
    remove(&mut card, &["supportedInterfaces", "preferredTransport", "protocolVersion"]);
    remove(&mut card["capabilities"], &["extendedAgentCard"]);
    security::keep_fields(&mut card, |field| field != "type" && !security::is_v1_wrapper(field));
    card
}

/// Without empty strings, lists and objects, which become null.
fn pruned(value: Value) -> Value {
    let value = match value {
        Value::Array(items) => items.into_iter().map(pruned).filter(|it| !it.is_null()).collect(),
        Value::Object(fields) => {
            let fields = fields.into_iter().map(|(key, value)| (key, pruned(value)));
            fields.filter(|(_, value)| !value.is_null()).collect()
        }
        other => other,
    };
    let is_empty = value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(|it| it.is_empty())
        || value == "";
    if is_empty { Value::Null } else { value }
}

/// As Python's `json.dumps` escapes.
fn ascii(json: &str) -> String {
    let spell = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(spell).collect()
}
