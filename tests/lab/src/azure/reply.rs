//! A response of ARM or Entra ID, before it is sent.

use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

/// Both `Ok` and `Err` are sent as the response. `Err` only exists so that `?` can end a call early.
pub type Outcome<T = Reply> = Result<T, Reply>;

impl Reply {
    pub fn empty(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: String::new() }
    }

    pub fn json(status: u16, body: &Value) -> Self {
        Self { body: body.to_string(), ..Self::empty(status) }.header("content-type", "application/json; charset=utf-8")
    }

    pub fn error(status: u16, code: &str, message: impl AsRef<str>) -> Self {
        Self::json(status, &json!({ "error": { "code": code, "message": message.as_ref() } }))
    }

    /// An error in the Compute API's format, which lacks the `error` wrapper.
    pub fn throttled(retry_after_seconds: u64) -> Self {
        let body = json!({ "code": "OperationNotAllowed", "message": "Too many requests have been received." });
        Self::json(429, &body).header("retry-after", retry_after_seconds)
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.into(), value.to_string()));
        self
    }
}
