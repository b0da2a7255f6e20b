//! Waiting for a condition.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// How long any wait lasts before it fails. The limit is generous, because only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Calls `probe` at growing intervals until it returns a value.
pub(crate) async fn until_some<T>(what: &str, mut probe: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = Duration::from_millis(20);
    loop {
        if let Some(value) = probe().await.with_context(|| format!("while waiting until {what}"))? {
            return Ok(value);
        }
        ensure!(Instant::now() < deadline, "waited {PATIENCE:?} in vain until {what}");
        tokio::time::sleep(pause).await;
        pause = (pause * 3 / 2).min(Duration::from_millis(300));
    }
}

pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    until_some(what, async || Ok(holds().await?.then_some(()))).await
}
