//! Things in real clusters that look like an incident but are not one, and incidents that need extra care.

mod advice;
mod gate;
mod look_alikes;
mod machines;
mod reporting;
mod restored;

use anyhow::{Context, Result};
use lab::guard::Guard;
use serde_json::Value;

const KEEP_TAG: &str = "nodeclaim-guard_keep";

/// One finding of the JSON that `guard` prints, with all its fields.
async fn finding(guard: &Guard<'_>, rule: &str, name: &str) -> Result<Value> {
    let json = guard.clone().flag("-o", "json").run().await?.json()?;
    let found = json["findings"].as_array().into_iter().flatten().find(|it| it["rule"] == rule && it["name"] == name);
    found.cloned().with_context(|| format!("{rule} found nothing about {name}: {json:#}"))
}

fn commands(finding: &Value) -> Vec<&str> {
    finding["commands"].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}
