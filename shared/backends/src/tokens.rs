//! The model tokens in a backend's `usage` object.

use domain::usage::ModelTokens;
use serde_json::Value;

/// By the names of OpenAI's two APIs, which the others have taken up. No model call uses none, so
/// zeros are a server's way of saying that it does not know.
pub(crate) fn counted_in(usage: &Value) -> Option<ModelTokens> {
    let count = |names: &[&str]| names.iter().find_map(|name| usage[name].as_u64()).unwrap_or(0);
    let input = count(&["input_tokens", "prompt_tokens"]);
    let output = count(&["output_tokens", "completion_tokens"]);
    let total = count(&["total_tokens"]).max(input.saturating_add(output));
    (total > 0).then_some(ModelTokens { input, output, total })
}
