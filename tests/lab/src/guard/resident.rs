//! `reap --watch` as a running process.

use anyhow::Result;

use super::Guard;
use super::webhook::get;
use crate::metrics::Metrics;
use crate::process::{Output, Process, Signal, free_port};

/// Dropping it kills the process.
pub struct Resident {
    pub process: Process,
    admin_url: String,
}

impl Guard<'_> {
    /// Starts this `reap` with `--watch`, and waits until it is ready. The reaper is ready before it becomes the
    /// leader.
    pub async fn watch(&self) -> Result<Resident> {
        let address = format!("127.0.0.1:{}", free_port()?);
        let mut process = self.clone().args(["--watch"]).flag("--admin-listen", &address).spawn()?;
        let ready = format!("http://{address}/readyz");
        process.wait_until("the reaper is ready", async |_| get(&ready).await.is_ok()).await?;
        Ok(Resident { process, admin_url: format!("http://{address}") })
    }
}

impl Resident {
    /// Fetches a page from the admin port. Any status other than success is an error.
    pub async fn admin(&self, path: &str) -> Result<String> {
        get(&format!("{}{path}", self.admin_url)).await
    }

    pub async fn metrics(&self) -> Result<Metrics> {
        self.admin("/metrics").await.map(Metrics)
    }

    /// Whether it has printed the report of a sweep.
    pub fn has_swept(&self) -> bool {
        !self.process.log().stdout().is_empty()
    }

    /// Sends SIGTERM and waits for the end.
    pub async fn stop(mut self) -> Result<Output> {
        self.process.signal(Signal::TERM)?;
        self.process.wait().await
    }
}
