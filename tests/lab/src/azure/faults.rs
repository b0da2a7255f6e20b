//! Ways in which a call can go wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::calls::{Call, Calls};
use super::reply::Reply;
use crate::wait;

#[derive(Clone, Debug)]
pub enum Fault {
    /// The call gets this response and has no effect.
    Answer {
        status: u16,
        headers: Vec<(String, String)>,
        body: String,
    },
    /// Nothing happens until the injection is lifted. Then the call goes on.
    Hang,
    /// The call takes effect at once, but its response is sent, stale, only when the injection is lifted.
    HoldAnswer,
    Delay(Duration),
    /// The connection ends halfway through the body.
    CutOff,
    /// The call takes effect, and the connection ends without an answer.
    LoseAnswer,
}

impl Fault {
    /// An error in ARM's usual form.
    pub fn error(status: u16, code: &str) -> Self {
        Reply::error(status, code, "The lab injected this error.").into()
    }

    pub fn json(status: u16, body: &Value) -> Self {
        Reply::json(status, body).into()
    }

    pub fn throttled(retry_after_seconds: u64) -> Self {
        Reply::throttled(retry_after_seconds).into()
    }

    /// An error page from a proxy or gateway.
    pub fn html(status: u16) -> Self {
        let body = "<!DOCTYPE html><html><body><h1>Our services aren't available right now</h1></body></html>".into();
        Reply { body, ..Reply::empty(status) }.header("content-type", "text/html").into()
    }
}

impl From<Reply> for Fault {
    fn from(Reply { status, headers, body }: Reply) -> Self {
        Self::Answer { status, headers, body }
    }
}

/// An active fault. Dropping this handle does not end the fault.
#[derive(Clone, Default)]
pub struct Injection {
    hits: Arc<AtomicUsize>,
    pub(super) lifted: CancellationToken,
}

impl Injection {
    pub fn hits(&self) -> usize {
        self.hits.load(Ordering::SeqCst)
    }

    /// Waits until a call has run into the fault.
    pub async fn reached(&self) -> anyhow::Result<()> {
        wait::until("a call meets the injected fault", async || Ok(self.hits() > 0)).await
    }

    /// Ends the fault, and lets the calls that it blocked continue.
    pub fn lift(&self) {
        self.lifted.cancel();
    }
}

#[derive(Default)]
pub(super) struct Faults(Vec<(Calls, Fault, Injection)>);

impl Faults {
    pub fn add(&mut self, calls: Calls, fault: Fault) -> Injection {
        let injection = Injection::default();
        self.0.push((calls, fault, injection.clone()));
        injection
    }

    pub fn take(&mut self, call: &Call) -> Option<(Fault, Injection)> {
        self.0
            .retain(|(calls, _, injection)| !injection.lifted.is_cancelled() && calls.times != Some(injection.hits()));
        for (calls, fault, injection) in self.0.iter_mut().filter(|(calls, ..)| calls.matches(call)) {
            if calls.skip == 0 {
                injection.hits.fetch_add(1, Ordering::SeqCst);
                return Some((fault.clone(), injection.clone()));
            }
            calls.skip -= 1;
        }
        None
    }
}
