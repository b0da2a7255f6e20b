//! Shows what `status` says about a NodePool that is over quota.

use std::path::Path;

use anyhow::{Result, ensure};
use lab::Lab;

pub async fn play(binary: &Path) -> Result<()> {
    let lab = Lab::builder(binary).start().await?;
    lab::scenes::over_quota(&lab).await?;
    let status = lab.guard(&["status", "--fail-on", "QuotaExceeded"]).env("COLUMNS", "100").run().await?;
    println!("$ nodeclaim-guard status\n{}", status.stdout);
    ensure!(status.code == 4, "status did not find the quota: {status}");
    Ok(())
}
