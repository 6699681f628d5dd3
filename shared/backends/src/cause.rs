//! Reads a backend's own words about a failure, wherever that server puts them.

use domain::Cause;
use serde_json::Value;

/// From a body, which may be any of the usual JSON errors, or anything else.
pub(crate) fn in_body(body: &[u8]) -> Cause {
    match serde_json::from_slice(body) {
        Ok(error) => in_json(&error),
        Err(_) => Cause::saying(String::from_utf8_lossy(body)),
    }
}

pub(crate) fn in_json(reply: &Value) -> Cause {
    // Gemini wraps its error in a list.
    let reply = if reply[0].is_object() { &reply[0] } else { reply };
    let inner = ["error", "__error__", "detail"].iter().map(|key| &reply[key]);
    let error = inner.into_iter().find(|it| it.is_object()).unwrap_or(reply);
    let texts = |keys: &[&str]| -> Vec<String> {
        let found = keys.iter().filter_map(|key| error[key].as_str());
        found.filter(|text| !text.is_empty()).map(str::to_owned).collect()
    };
    let mut messages =
        texts(&["message", "Message", "errorMessage", "detail", "error"]).into_iter();
    let whole = || error.as_str().map_or_else(|| error.to_string(), str::to_owned);
    let mut message = messages.next().or((!error.is_null()).then(whole)).unwrap_or_default();
    // OpenRouter's own message only says that a provider failed.
    if let Some(providers) = error["metadata"]["raw"].as_str() {
        message = format!("{message}: {providers}");
    }
    let named = texts(&["code", "type", "errorType", "status"]).into_iter().chain(messages).next();
    Cause { status: None, code: named.or(error["code"].as_i64().map(|it| it.to_string())), message }
}

fn mentions(cause: &Cause, signs: &[&str]) -> bool {
    let words = cause.to_string().to_lowercase();
    signs.iter().any(|sign| words.contains(sign))
}

/// Whether a model refuses because the conversation does not fit in its context window.
pub(crate) fn is_context_overflow(cause: &Cause) -> bool {
    const SIGNS: &[&str] = &[
        "context_length",
        "context length",
        "context size",
        "context window",
        "context limit",
        "contextwindow",
        "maximum allowed input length",
        "input tokens exceed",
        "max_tokens must be at least 1",
        "maximum model length",
        "max_model_len",
        "max_prompt_tokens",
        "maximum prompt length",
        "prompt is too long",
        "prompt too long",
        "input is too long",
        "input token count",
        "reduce the length",
        "reduce your message size",
        "`inputs` tokens",
        "`inputs` must have less than",
    ];
    cause.status == Some(413) || mentions(cause, SIGNS)
}

/// Whether the account behind the agent cannot pay. Some services say so with a 429.
pub(crate) fn is_out_of_credit(cause: &Cause) -> bool {
    const SIGNS: &[&str] = &[
        "insufficient_quota",
        "insufficient balance",
        "insufficient credits",
        "credit balance",
        "billing_hard_limit",
        "billing_not_active",
        "budget_exceeded",
        "budget has been exceeded",
        "exceeded_current_quota",
        "budget limit exceeded",
        "insufficient_credits",
    ];
    cause.status == Some(402) || mentions(cause, SIGNS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_servers_error_gives_its_code_and_message() {
        for (body, words) in [
            (r#"{"error":{"message":"m","type":"t","code":"c"}}"#, "c: m"),
            (r#"{"error":{"message":"m","type":"t","code":400}}"#, "t: m"),
            (r#"{"error":{"code":-32603,"message":"m"}}"#, "-32603: m"),
            (r#"[{"error":{"code":429,"message":"m","status":"BUSY"}}]"#, "BUSY: m"),
            (r#"{"error":{"message":"m","metadata":{"raw":"r"}}}"#, "m: r"),
            (r#"{"error":"m"}"#, "m"),
            (r#"{"detail":"m"}"#, "m"),
            (r#"{"detail":[{"loc":1}]}"#, r#"{"detail":[{"loc":1}]}"#),
            (r#"{"__error__":{"error":"ValueError","message":"m"}}"#, "ValueError: m"),
            (r#"{"errorType":"KeyError","errorMessage":"m"}"#, "KeyError: m"),
            (r#""m""#, "m"),
            ("<h1>Bad Gateway</h1>", "<h1>Bad Gateway</h1>"),
        ] {
            assert_eq!(in_body(body.as_bytes()).to_string(), words, "{body}");
        }
    }
}
