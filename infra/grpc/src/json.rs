//! Data and metadata, which gRPC carries as protobuf's `Value`. Its only numbers are doubles.

use prost_types::value::Kind;
use prost_types::{ListValue, Struct, Value};
use protocol::{Error, Json, Metadata};
use serde::ser::{Error as _, Serialize, Serializer};
use serde_json::value::RawValue;

/// Above this, not every whole number is a double.
const EXACT: f64 = (1_u64 << 53) as f64;

/// Protobuf's parsers stop at 100 levels, and an object takes three.
const DEEPEST: usize = 30;

struct AsJson<'a>(&'a Value);

impl Serialize for AsJson<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match &self.0.kind {
            None | Some(Kind::NullValue(_)) => to.serialize_unit(),
            Some(Kind::BoolValue(flag)) => to.serialize_bool(*flag),
            Some(Kind::StringValue(text)) => to.serialize_str(text),
            // The sender wrote 40, and an agent should not read 40.0.
            Some(Kind::NumberValue(it)) if it.fract() == 0.0 && it.abs() <= EXACT => {
                to.serialize_i64(*it as i64)
            }
            Some(Kind::NumberValue(it)) if it.is_finite() => to.serialize_f64(*it),
            Some(Kind::NumberValue(_)) => Err(S::Error::custom("JSON has no NaN or infinity")),
            Some(Kind::ListValue(list)) => to.collect_seq(list.values.iter().map(AsJson)),
            Some(Kind::StructValue(it)) => {
                to.collect_map(it.fields.iter().map(|(key, value)| (key, AsJson(value))))
            }
        }
    }
}

/// With the checks that any sender's JSON gets.
pub(crate) fn of_value(field: &str, value: &Value) -> Result<Json, Error> {
    let json = serde_json::to_string(&AsJson(value)).and_then(|text| serde_json::from_str(&text));
    json.map_err(|error| Error::invalid(field, error))
}

pub(crate) fn of_struct(metadata: Option<Struct>) -> Result<Metadata, Error> {
    let fields = metadata.into_iter().flat_map(|it| it.fields);
    fields.map(|(key, value)| Ok((key, of_value("metadata", &value)?))).collect()
}

/// What protobuf cannot hold exactly comes as its JSON text: a whole number past 2^53, which a double
/// would make another id, a number past a double's range, half of a surrogate pair, or what
/// is nested too deep.
pub(crate) fn to_value(json: &str) -> Value {
    to_value_within(json, DEEPEST)
}

fn to_value_within(json: &str, levels: usize) -> Value {
    fn parse<'a, T: serde::Deserialize<'a>>(json: &'a str) -> Option<T> {
        serde_json::from_str(json).ok()
    }
    let nested = |it: &RawValue| to_value_within(it.get(), levels - 1);
    let kind = match json.as_bytes().first() {
        Some(b'{' | b'[') if levels == 0 => None,
        Some(b'{') => parse(json).map(|fields: std::collections::BTreeMap<String, &RawValue>| {
            Kind::StructValue(Struct {
                fields: fields.into_iter().map(|(key, it)| (key, nested(it))).collect(),
            })
        }),
        Some(b'[') => parse(json).map(|values: Vec<&RawValue>| {
            Kind::ListValue(ListValue { values: values.into_iter().map(nested).collect() })
        }),
        Some(b'"') => parse(json).map(Kind::StringValue),
        Some(b't' | b'f') => parse(json).map(Kind::BoolValue),
        Some(b'n') => Some(Kind::NullValue(0)),
        _ => {
            let is_whole = !json.contains(['.', 'e', 'E']);
            let is_exact = |it: &f64| it.is_finite() && (!is_whole || format!("{it:.0}") == json);
            json.parse().ok().filter(is_exact).map(Kind::NumberValue)
        }
    };
    Value { kind: kind.or_else(|| Some(Kind::StringValue(json.to_owned()))) }
}

pub(crate) fn to_struct(metadata: Metadata) -> Option<Struct> {
    let fields = metadata.into_iter().map(|(key, json)| (key, to_value(json.as_str())));
    Some(Struct { fields: fields.collect() }).filter(|it| !it.fields.is_empty())
}

#[test]
fn a_number_keeps_its_value_both_ways() {
    for (stored, read_back) in [
        (
            r#"{"a":[40,-1.5,1e21,null,true,"é"],"b":{}}"#,
            r#"{"a":[40,-1.5,1e+21,null,true,"é"],"b":{}}"#,
        ),
        ("9007199254740992", "9007199254740992"),
        ("[9007199254740993,1e999]", r#"["9007199254740993","1e999"]"#),
    ] {
        assert_eq!(of_value("data", &to_value(stored)).unwrap().as_str(), read_back);
    }
    let nan = Value { kind: Some(Kind::NumberValue(f64::NAN)) };
    assert_eq!(
        of_value("data", &nan).unwrap_err().message,
        "Invalid data: JSON has no NaN or infinity"
    );
}

#[test]
fn what_is_nested_too_deep_for_a_client_comes_as_text() {
    use prost::Message;
    let deep = format!("{}1{}", r#"{"a":"#.repeat(64), "}".repeat(64));
    let read = Value::decode(&*to_value(&deep).encode_to_vec()).unwrap();
    assert_eq!(of_value("data", &read).unwrap().as_str().matches('{').count(), 64);
}
