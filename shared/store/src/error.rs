use std::error::Error as _;
use std::fmt::Write;

/// Split by what the caller does next.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Someone else wrote first, and this write did not happen. Read again.
    #[error("too many writers at once")]
    Conflict,
    /// A write may or may not have happened. Try again.
    #[error("{0}")]
    Unavailable(String),
    /// Trying again will not help.
    #[error("a stored item cannot be read: {0}")]
    Unreadable(String),
}

impl Error {
    /// An SDK error with its causes. Its `Debug` form is avoided, as that holds response bodies.
    pub fn of_call<E, R>(call: &str, error: &aws_sdk_dynamodb::error::SdkError<E, R>) -> Self
    where
        E: std::error::Error + 'static,
        R: std::fmt::Debug,
    {
        let mut text = format!("{call}: {error}");
        for cause in std::iter::successors(error.source(), |cause| (*cause).source()).take(4) {
            let _ = write!(text, ": {cause}");
        }
        Self::Unavailable(text)
    }
}

impl From<serde_json::Error> for Error {
    /// Only the place is kept: serde quotes the value, which may be a peer's text.
    fn from(error: serde_json::Error) -> Self {
        Self::Unreadable(format!("{:?} error at column {}", error.classify(), error.column()))
    }
}

impl From<Error> for protocol::Error {
    fn from(error: Error) -> Self {
        tracing::error!(%error, "the store failed");
        protocol::ErrorKind::Unavailable
            .because("The gateway is unavailable; try again")
            .retry_after(1)
    }
}
