//! The errors that a peer can get, and their codes in each binding.

use std::fmt;

use serde_json::{Value, json};

use crate::Dialect;

/// Messages may quote the request, so they are cut.
const MAX_MESSAGE_BYTES: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Parse,
    InvalidRequest,
    MethodNotFound,
    InvalidParams,
    TaskNotFound,
    TaskNotCancelable,
    PushNotSupported,
    UnsupportedOperation,
    ContentTypeNotSupported,
    VersionNotSupported,
    // The protocol has no codes for the rest.
    Unauthenticated,
    NoSuchPath,
    WrongHttpMethod,
    TooLarge,
    Exhausted,
    Unavailable,
}

impl ErrorKind {
    /// JSON-RPC code, HTTP status, gRPC status and ErrorInfo reason (spec §5.4).
    const fn row(self) -> (i32, u16, &'static str, &'static str) {
        const ARGUMENT: &str = "INVALID_ARGUMENT";
        const PRECONDITION: &str = "FAILED_PRECONDITION";
        match self {
            Self::Parse => (-32700, 400, ARGUMENT, "JSON_PARSE"),
            Self::InvalidRequest => (-32600, 400, ARGUMENT, "INVALID_REQUEST"),
            Self::MethodNotFound => (-32601, 404, "NOT_FOUND", "METHOD_NOT_FOUND"),
            Self::InvalidParams => (-32602, 400, ARGUMENT, "INVALID_PARAMS"),
            Self::TaskNotFound => (-32001, 404, "NOT_FOUND", "TASK_NOT_FOUND"),
            Self::TaskNotCancelable => (-32002, 400, PRECONDITION, "TASK_NOT_CANCELABLE"),
            Self::PushNotSupported => {
                (-32003, 400, PRECONDITION, "PUSH_NOTIFICATION_NOT_SUPPORTED")
            }
            Self::UnsupportedOperation => (-32004, 400, PRECONDITION, "UNSUPPORTED_OPERATION"),
            Self::ContentTypeNotSupported => (-32005, 400, ARGUMENT, "CONTENT_TYPE_NOT_SUPPORTED"),
            Self::VersionNotSupported => (-32009, 400, PRECONDITION, "VERSION_NOT_SUPPORTED"),
            Self::Unauthenticated => (-32000, 401, "UNAUTHENTICATED", "UNAUTHENTICATED"),
            Self::NoSuchPath => (-32000, 404, "NOT_FOUND", "NO_SUCH_PATH"),
            Self::WrongHttpMethod => (-32000, 405, "UNIMPLEMENTED", "WRONG_HTTP_METHOD"),
            Self::TooLarge => (-32000, 413, "RESOURCE_EXHAUSTED", "TOO_LARGE"),
            Self::Exhausted => (-32000, 429, "RESOURCE_EXHAUSTED", "LIMIT_REACHED"),
            Self::Unavailable => (-32603, 503, "UNAVAILABLE", "UNAVAILABLE"),
        }
    }

    /// The JSON-RPC code.
    pub const fn code(self) -> i32 {
        self.row().0
    }

    pub const fn http_status(self) -> u16 {
        self.row().1
    }

    /// With [`Error::DOMAIN`], this is the error's `google.rpc.ErrorInfo`.
    pub const fn reason(self) -> &'static str {
        self.row().3
    }

    /// JSON-RPC answers 200, except where clients and proxies act on the status.
    pub const fn json_rpc_status(self) -> u16 {
        if matches!(self.code(), -32000 | -32603) { self.http_status() } else { 200 }
    }

    /// An error of this kind, with a message for the peer.
    pub fn because(self, message: impl Into<String>) -> Error {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Error { kind: self, message, retry_after: None }
    }
}

/// A refusal, as a peer sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// Seconds.
    pub retry_after: Option<u64>,
}

impl Error {
    pub const DOMAIN: &str = "a2a-protocol.org";

    /// A parameter that is wrong.
    pub fn invalid(field: &str, problem: impl fmt::Display) -> Self {
        let field = &field[..field.floor_char_boundary(MAX_MESSAGE_BYTES / 2)];
        ErrorKind::InvalidParams.because(format!("Invalid {field}: {problem}"))
    }

    pub fn task_not_found() -> Self {
        ErrorKind::TaskNotFound.because("Task not found")
    }

    pub fn retry_after_secs(self, seconds: u64) -> Self {
        Self { retry_after: Some(seconds), ..self }
    }

    /// The `error` member of a JSON-RPC response.
    pub fn to_json_rpc(&self, dialect: Dialect) -> Value {
        let mut error = json!({ "code": self.kind.code(), "message": self.message });
        if dialect == Dialect::V1 {
            error["data"] = self.details();
        }
        error
    }

    /// The body of an HTTP+JSON error (spec §11.6).
    pub fn to_http_json(&self) -> Value {
        let (_, code, status, _) = self.kind.row();
        json!({ "error": {
            "code": code, "status": status, "message": self.message, "details": self.details(),
        }})
    }

    fn details(&self) -> Value {
        json!([{
            "@type": "type.googleapis.com/google.rpc.ErrorInfo",
            "reason": self.kind.reason(),
            "domain": Self::DOMAIN,
        }])
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
