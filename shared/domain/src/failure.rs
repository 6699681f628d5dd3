//! Why a task failed: a reason for its peer, and the backend's own words for the operator.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::limits::CAUSE_BYTES;
use crate::text::cut;

const CODE_BYTES: usize = 64;

/// Why a task failed.
#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// Shown to the peer, so it holds no URL, key or words of the backend's.
    pub reason: String,
    pub cause: Option<Box<Cause>>,
}

/// What the backend said.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cause {
    /// The HTTP status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    pub message: String,
}

impl Failure {
    /// See [`Cause::redacted`].
    pub fn redacted(self, secrets: &[String]) -> Self {
        Self { cause: self.cause.map(|cause| Box::new(cause.redacted(secrets))), ..self }
    }

    /// The backend's HTTP status.
    pub fn status(&self) -> Option<u16> {
        self.cause.as_ref()?.status
    }

    /// Whether a proxy or the server itself said that the agent is down.
    pub fn is_outage(&self) -> bool {
        matches!(self.status(), Some(502..=504))
    }

    /// Adds the backend's own words, if there are any.
    pub fn because(self, cause: Cause) -> Self {
        Self { cause: (cause != Cause::default()).then(|| Box::new(cause)), ..self }
    }
}

impl<T: Into<String>> From<T> for Failure {
    fn from(reason: T) -> Self {
        Self { reason: reason.into(), cause: None }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)?;
        self.cause.iter().try_for_each(|cause| write!(f, " ({cause})"))
    }
}

impl Cause {
    /// A cause with no status or code.
    pub fn saying(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    /// Fit to store: without any of `secrets`, and within the limit. The code is fit to log too.
    pub fn redacted(mut self, secrets: &[String]) -> Self {
        let hide =
            |text: String| secrets.iter().fold(text, |text, it| text.replace(it, "[hidden]"));
        let is_code = |code: &String| {
            code.len() <= CODE_BYTES
                && code.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:".contains(&byte))
        };
        self.code = self.code.map(hide);
        if let Some(sentence) = self.code.take_if(|code| !is_code(code)) {
            self.message = format!("{sentence}: {}", self.message);
        }
        let room = CAUSE_BYTES - self.code.as_ref().map_or(0, String::len);
        Self { message: cut(hide(self.message).trim(), room).to_owned(), ..self }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.status.map(|status| format!("HTTP {status}"));
        let message = Some(&self.message).filter(|message| !message.is_empty());
        let words = [status.as_ref(), self.code.as_ref(), message].into_iter().flatten();
        f.write_str(&words.cloned().collect::<Vec<_>>().join(": "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_hidden_even_where_the_limit_would_cut_it() {
        let message = format!("{}sk-secret-key", "x".repeat(CAUSE_BYTES - 8));
        let cause = Cause::saying(message).redacted(&["sk-secret-key".to_owned()]);
        assert!(cause.message.ends_with("x[hidden]") && cause.message.len() == CAUSE_BYTES);
    }

    #[test]
    fn a_code_that_is_a_sentence_is_kept_out_of_the_logs() {
        let code = Some("no such SKU".to_owned());
        let cause = Cause { status: Some(400), code, message: "sorry".to_owned() }.redacted(&[]);
        assert_eq!((&cause.code, &*cause.to_string()), (&None, "HTTP 400: no such SKU: sorry"));
    }
}
