//! OpenClaw's `$include`, which can stand in any object of its config.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::config::text;

const KEY: &str = "$include";
/// OpenClaw's own limit.
const DEPTH: usize = 10;

/// The file's content, with every include replaced by what it names.
pub(super) fn load(path: &Path) -> Result<Value> {
    read(path, &[])
}

/// `chain` has the files that include this one.
fn read(path: &Path, chain: &[PathBuf]) -> Result<Value> {
    let (source, real) = (text::read(path)?, path.canonicalize()?);
    ensure!(!chain.contains(&real), "{} includes itself", path.display());
    ensure!(chain.len() <= DEPTH, "{KEY} is nested more than {DEPTH} files deep");
    let (folder, chain) = (path.parent().unwrap_or(path), [chain, &[real]].concat());
    let value = text::parse_any(&source).and_then(|value| expand(value, folder, &chain));
    value.with_context(|| path.display().to_string())
}

fn expand(value: Value, folder: &Path, chain: &[PathBuf]) -> Result<Value> {
    let mut fields = match value {
        Value::Object(fields) => fields,
        Value::Array(items) => {
            return items.into_iter().map(|it| expand(it, folder, chain)).collect();
        }
        plain => return Ok(plain),
    };
    let names = fields.remove(KEY);
    for field in fields.values_mut() {
        *field = expand(field.take(), folder, chain)?;
    }
    let Some(names) = names else { return Ok(fields.into()) };
    let mut included = Value::Object(Default::default());
    for name in names.as_array().map_or(std::slice::from_ref(&names), Vec::as_slice) {
        let Some(name) = name.as_str() else { bail!("{KEY}: expected a path, or a list of paths") };
        merge(&mut included, read(&folder.join(name), chain)?);
    }
    if !fields.is_empty() {
        ensure!(included.is_object(), "{KEY}: with keys beside it, it must name an object");
        merge(&mut included, fields.into());
    }
    Ok(included)
}

/// Lists are joined, objects are merged key by key, and otherwise the later value wins.
fn merge(earlier: &mut Value, later: Value) {
    match (earlier, later) {
        (Value::Array(earlier), Value::Array(later)) => earlier.extend(later),
        (Value::Object(earlier), Value::Object(later)) => {
            for (key, value) in later {
                merge(earlier.entry(key).or_insert(Value::Null), value);
            }
        }
        (earlier, later) => *earlier = later,
    }
}
