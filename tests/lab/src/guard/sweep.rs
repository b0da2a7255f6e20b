//! Sweeps, and what they report.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::Guard;
use crate::process::Output;
use crate::{Lab, NAMESPACE, PATIENCE};

/// The name of the ledger's ConfigMap.
pub const LEDGER: &str = "nodeclaim-guard-ledger";
/// The pause between sweeps doubles from the first of these to the second, because each sweep costs CPU time.
const BETWEEN_SWEEPS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(2));

/// The JSON output of `reap` or `status`, and how the command ended.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sweep {
    pub cluster: Option<String>,
    pub complete: bool,
    pub errors: Vec<String>,
    #[serde(default)]
    pub warnings: Vec<String>,
    #[serde(default)]
    pub error_details: Vec<Notice>,
    #[serde(default)]
    pub warning_details: Vec<Notice>,
    pub findings: Vec<Finding>,
    #[serde(default)]
    pub diagnoses: Vec<Diagnosis>,
    #[serde(skip)]
    pub code: i32,
    #[serde(skip)]
    pub stderr: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub rule: String,
    pub kind: String,
    pub name: String,
    pub node_pool: Option<String>,
    pub id: Option<String>,
    pub state: String,
    pub first_seen: Option<jiff::Timestamp>,
    pub due_at: Option<jiff::Timestamp>,
    pub message: String,
    #[serde(default)]
    pub reason_code: String,
    pub azure_code: Option<String>,
    #[serde(default)]
    pub commands: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Diagnosis {
    pub reason_code: String,
    pub kind: String,
    pub name: String,
    pub node_pool: Option<String>,
    pub azure_code: Option<String>,
    pub since: jiff::Timestamp,
    pub pending_pods: usize,
    pub message: String,
    pub commands: Vec<String>,
}

/// The codes of an error or a warning.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Notice {
    pub reason_code: String,
    pub azure_code: Option<String>,
}

impl Sweep {
    pub fn parse(output: Output) -> Result<Self> {
        let sweep =
            serde_json::from_value(output.json()?).with_context(|| format!("not a sweep's report: {output}"))?;
        Ok(Self { code: output.code, stderr: output.stderr, ..sweep })
    }

    /// The finding of `rule` for the object called `name`. If there is no such finding, the error lists all findings.
    pub fn finding(&self, rule: &str, name: &str) -> Result<&Finding> {
        let found = self.findings.iter().find(|it| it.rule == rule && it.name.eq_ignore_ascii_case(name));
        found.with_context(|| format!("{rule} found nothing about {name}: {self:#?}"))
    }

    /// Fails unless there is exactly one diagnosis, and it has this reason code.
    pub fn only_diagnosis(&self, code: &str) -> Result<&Diagnosis> {
        let only = self.diagnoses.first().filter(|it| self.diagnoses.len() == 1 && it.reason_code == code);
        only.with_context(|| format!("{code} is not the only diagnosis: {self:#?}"))
    }

    /// Whether `rule` has a finding for `name` that is in `state`.
    pub fn has(&self, rule: &str, name: &str, state: &str) -> bool {
        self.finding(rule, name).is_ok_and(|finding| finding.state == state)
    }

    /// Fails unless an error or a warning has `code` as its reason code or as Azure's code.
    pub fn ensure_code(&self, code: &str) -> Result<()> {
        let has_it = |notice: &Notice| notice.reason_code == code || notice.azure_code.as_deref() == Some(code);
        ensure!(self.error_details.iter().chain(&self.warning_details).any(has_it), "no {code} in {self:#?}");
        Ok(())
    }

    /// The names of the objects that `rule` has findings for, in lower case.
    pub fn found_by(&self, rule: &str) -> Vec<String> {
        self.findings.iter().filter(|it| it.rule == rule).map(|it| it.name.to_lowercase()).collect()
    }
}

impl Lab {
    /// `reap`, enforcing, with JSON output and without waits: a finding is due in the second sweep that sees it.
    /// The create and launch timeouts keep their defaults.
    pub fn reaper(&self) -> Guard<'_> {
        self.guard(&["reap"])
            .flag("--namespace", NAMESPACE)
            .flag("--mode", "enforce")
            .flag("--grace", "0s")
            .flag("--settle", "0s")
            .flag("--inventory-every", "0s")
            .flag("--azure-share", "100")
            .flag("-o", "json")
    }
}

impl Guard<'_> {
    /// Runs the command once and reads its JSON report, whatever its exit code.
    pub async fn sweep(&self) -> Result<Sweep> {
        Sweep::parse(self.run().await?)
    }

    /// Runs enough sweeps for the reaper to act on every finding that has no grace period. Returns the last sweep.
    pub async fn sweep_thoroughly(&self) -> Result<Sweep> {
        // The product reads the time from `Date` headers, in whole seconds, so the sweeps must span more than one
        // second.
        for _ in 0..2 {
            self.sweep().await?;
            tokio::time::sleep(Duration::from_millis(750)).await;
        }
        self.sweep().await
    }

    /// Sweeps until `holds` returns true, and returns that sweep. On a timeout, the error includes the product's logs.
    pub async fn sweep_until(&self, what: &str, mut holds: impl AsyncFnMut(&Sweep) -> Result<bool>) -> Result<Sweep> {
        let (deadline, mut pause) = (Instant::now() + PATIENCE, BETWEEN_SWEEPS.0);
        loop {
            let sweep = self.sweep().await?;
            if holds(&sweep).await? {
                return Ok(sweep);
            }
            ensure!(Instant::now() < deadline, "swept for {PATIENCE:?} in vain until {what}\n{}", self.lab.report());
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(BETWEEN_SWEEPS.1);
        }
    }
}
