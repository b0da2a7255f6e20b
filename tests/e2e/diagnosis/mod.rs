//! Why pods are pending, and why nodes do not work or go. `src/diagnosis/tests.rs` has the tables of causes. These tests show
//! that real objects get there, and what a person then sees.

mod loops;
mod nodes;
mod pools;
mod rights;

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use lab::guard::{Diagnosis, Guard};
use lab::{Kind, Lab};
use serde_json::{Value, json};

use crate::support::{self, minutes};

/// A cluster with the NodePool `default` and one working node.
async fn start() -> Result<Lab> {
    let lab = support::start().await?;
    lab.kube.create_node_pool("default").await?;
    lab.worker("default-works").launched_ago(minutes(600)).create().await?;
    Ok(lab)
}

fn ago(duration: Duration) -> String {
    format!("{:.0}", Timestamp::now() - duration)
}

fn condition(kind: &str, status: &str, (reason, message): (&str, &str), age: Duration) -> Value {
    json!({ "type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": ago(age) })
}

async fn event(lab: &Lab, (kind, name): (&str, &str), (reason, message): (&str, &str), age: Duration) -> Result<()> {
    let event = json!({
        "metadata": { "generateName": format!("{name}-") },
        "involvedObject": { "kind": kind, "name": name, "namespace": (kind == "Pod").then_some("default") },
        "type": "Warning", "reason": reason, "message": message, "source": { "component": "karpenter" },
        "count": 1, "firstTimestamp": ago(age), "lastTimestamp": ago(age),
    });
    lab.kube.create(Kind::Event, event).await.map(drop)
}

fn status(lab: &Lab) -> Guard<'_> {
    lab.guard(&["status", "-o", "json"])
}

async fn text(lab: &Lab, args: &[&str]) -> Result<String> {
    Ok(lab.guard(args).env("COLUMNS", "400").run().await?.success()?.stdout)
}

/// The one diagnosis of `status`. Its text must have `facts` on the first screen, and an enforcing sweep must agree.
async fn diagnosed(lab: &Lab, code: &str, facts: &[&str]) -> Result<Diagnosis> {
    let report = status(lab).sweep().await?;
    assert!(report.code == 0 && report.complete, "{report:#?}");
    let screen = text(lab, &["status"]).await?;
    support::assert_mentions(&screen.lines().take(22).collect::<String>(), facts);
    lab.reaper().flag("--mode", "observe").sweep().await?.only_diagnosis(code)?;
    report.only_diagnosis(code).cloned()
}

async fn assert_quiet(lab: &Lab) -> Result<()> {
    let report = status(lab).flag("--fail-on", "any").sweep().await?;
    assert!(report.code == 0 && report.diagnoses.is_empty() && report.warnings.is_empty(), "{report:#?}");
    Ok(())
}
