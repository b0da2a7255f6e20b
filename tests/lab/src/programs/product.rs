//! Finds the product's binary for the demo and the benchmark, because Cargo does not give its path to examples.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    Dev,
    Dist,
}

/// Builds the product, unless `LAB_BINARY` names a binary.
pub fn product(profile: Profile) -> Result<PathBuf> {
    if let Some(binary) = env::var_os("LAB_BINARY").filter(|path| !path.is_empty()) {
        return Ok(std::path::absolute(binary)?);
    }
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--bin", "nodeclaim-guard", "--message-format=json-render-diagnostics"]);
    cargo.args((profile == Profile::Dist).then_some("--profile=dist"));
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")).stderr(Stdio::inherit());
    // `cargo run` sets these variables. If the build inherited them, build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    let output = cargo.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "the product does not build");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let binary = messages.flatten().find_map(|message| Some(message["executable"].as_str()?.into()));
    binary.context("cargo did not say where the binary is")
}
