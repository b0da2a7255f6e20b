//! Normal scaling causes no denial, no action and no alert,
//! with the gate and the reaper in enforce mode and default waits.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use lab::azure::{Create, Failure};
use lab::guard::{Finding, Resident, Sweep, Webhook};
use lab::{Kind, Lab, Metrics, Mode, Worker};

use crate::support::{self, azure_deletes, has_vanished, provision_until};

const VERDICTS: &str = "nodeclaim_guard_gate_verdicts_total";
const LAST_SWEEP: &str = "nodeclaim_guard_reaper_last_sweep_timestamp_seconds";

struct Day<'a> {
    lab: &'a Lab,
    gate: Webhook,
    reaper: Resident,
}

impl Day<'_> {
    /// Both processes' metrics. Whichever holds the Lease serves the reaper's metrics.
    async fn scrape(&self) -> Result<Metrics> {
        Ok(Metrics([self.gate.metrics().await?.0, self.reaper.metrics().await?.0].concat()))
    }

    /// Waits until `holds` returns true. Fails as soon as a scrape shows something that would fire an alert.
    async fn quietly_until(&self, what: &str, mut holds: impl AsyncFnMut(&Metrics) -> Result<bool>) -> Result<()> {
        let probe = async || {
            let metrics = self.scrape().await?;
            ensure_quiet(&metrics)?;
            holds(&metrics).await
        };
        self.lab.until(what, probe).await
    }

    /// The NodeClaims that are not deleting and have `condition`.
    async fn nodeclaims(&self, condition: &str) -> Result<Vec<Worker>> {
        let (claims, mode) = (self.lab.kube.list(Kind::Claim).await?, self.lab.karpenter.settings().mode);
        let live = claims.iter().filter(|claim| claim.is(condition) && !claim.is_deleting());
        Ok(live.map(|claim| Worker::named(claim.name(), mode)).collect())
    }
}

/// Checks the series that `manifests/chart/files/alerts.yaml` reads.
fn ensure_quiet(metrics: &Metrics) -> Result<()> {
    let (all, allowed) = (metrics.sum(VERDICTS, &[]), metrics.sum(VERDICTS, &[("verdict", "allow")]));
    ensure!(all == allowed, "the gate allowed {allowed} of {all} changes");
    for (name, labels) in [
        ("gate_verdicts_total", &[("reason", "unknown")][..]),
        ("gate_rejected_requests_total", &[]),
        ("azure_requests_total", &[("outcome", "denied")]),
        ("azure_requests_total", &[("outcome", "throttled")]),
        ("reaper_azure_requests_total", &[("outcome", "denied")]),
        ("reaper_azure_requests_total", &[("outcome", "throttled")]),
        ("reaper_actions_total", &[]),
        ("reaper_findings", &[("rule", "scale-up-frozen")]),
        ("reaper_findings", &[("state", "due")]),
        ("reaper_findings", &[("state", "held")]),
        ("reaper_creates_timed_out_total", &[]),
        ("reaper_breaker_tripped", &[]),
        ("reaper_diagnoses", &[]),
    ] {
        let value = metrics.sum(&format!("nodeclaim_guard_{name}"), labels);
        ensure!(value == 0.0, "{name} with {labels:?} is {value}");
    }
    let complete = metrics.sum("nodeclaim_guard_reaper_last_complete_sweep_timestamp_seconds", &[]);
    ensure!(complete == metrics.sum(LAST_SWEEP, &[]), "the last sweep was incomplete");
    Ok(())
}

/// A sweep can see a deletion in progress.
/// A finding in its grace period fires no alert, and `blocked-drain` fires one only after a day.
fn is_no_cause_for_alert(finding: &Finding) -> bool {
    finding.state == "waiting" || finding.rule == "blocked-drain"
}

fn has_swept_since(metrics: &Metrics, time: Timestamp) -> bool {
    metrics.sum(LAST_SWEEP, &[]) >= time.as_second() as f64
}

async fn an_ordinary_day(mode: Mode) -> Result<()> {
    let lab = &support::builder().mode(mode).start().await?;
    lab.kube.create_node_pool("default").await?;
    lab.karpenter.settings().scales_down = true;
    let reaper = lab.guard(&["reap"]).flag("--mode", "enforce").flag("-o", "json").watch().await?;
    lab.until("the reaper has swept", async || Ok(reaper.has_swept())).await?;
    let day = Day { lab, reaper, gate: lab.start_gate().await? };
    let status_is_quiet = async || lab.guard(&["status", "--fail-on", "any"]).run().await?.success().map(drop);

    // The NodePool gains a node.
    let first = provision_until(lab, "Initialized").await?;
    lab.pod("web", &first.node).create().await?;

    // The create of a second node fails after the reaper has seen it, and Karpenter replaces it.
    lab.azure.state().next_creates.push_back(Create::Hangs);
    lab.pod("batch", "").pending().create().await?;
    let demanded = Timestamp::now();
    lab.karpenter.demand("default", 2);
    let second = async || Ok(day.nodeclaims("Launched").await?.into_iter().find(|it| it.claim != first.claim));
    let failed = lab.until_some("a second NodeClaim is launched", second).await?;
    let seen = async |metrics: &Metrics| {
        Ok(has_swept_since(metrics, demanded) && metrics.sum("nodeclaim_guard_reaper_creates_in_flight", &[]) > 0.0)
    };
    day.quietly_until("the reaper has seen the create", seen).await?;
    lab.azure.state().end_create(&failed.vm, Some(Failure::allocation()));
    status_is_quiet().await?;
    day.quietly_until("the failed NodeClaim is gone", async |_| has_vanished(lab, &failed).await).await?;
    day.quietly_until("two nodes work", async |_| Ok(day.nodeclaims("Initialized").await?.len() == 2)).await?;
    status_is_quiet().await?;
    lab.kube.delete(Kind::Pod, "batch").await?;

    // The NodePool loses both nodes. The last NodeClaim's release makes the reaper sweep once more.
    let mut last_seen = Timestamp::now();
    lab.karpenter.demand("default", 0);
    status_is_quiet().await?;
    let all_gone = async |_: &Metrics| {
        let asked = Timestamp::now();
        let is_empty = lab.kube.list(Kind::Claim).await?.is_empty();
        last_seen = if is_empty { last_seen } else { asked };
        Ok(is_empty)
    };
    day.quietly_until("no NodeClaim is left", all_gone).await?;
    let swept = async |metrics: &Metrics| Ok(has_swept_since(metrics, last_seen));
    day.quietly_until("the reaper has swept since", swept).await?;

    // Three NodeClaims and two Nodes were released.
    assert!(day.scrape().await?.sum(VERDICTS, &[("reason", "vm_gone")]) >= 5.0);
    assert_eq!(lab.azure.state().inventory(), [""; 0]);
    assert!(azure_deletes(lab).is_empty());
    // A scrape shows the latest sweep only, and the reports show what earlier ones found.
    for report in day.reaper.stop().await?.stdout.lines() {
        let sweep: Sweep = serde_json::from_str(report)?;
        assert!(
            sweep.complete && sweep.diagnoses.is_empty() && sweep.findings.iter().all(is_no_cause_for_alert),
            "{sweep:#?}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn in_scriptless_mode() -> Result<()> {
    an_ordinary_day(Mode::Scriptless).await
}

#[tokio::test]
async fn in_bootstrapping_client_mode() -> Result<()> {
    an_ordinary_day(Mode::BootstrappingClient).await
}

#[tokio::test]
async fn in_machine_api_mode() -> Result<()> {
    an_ordinary_day(Mode::MachineApi).await
}

#[tokio::test]
async fn in_machine_api_header_batch_mode() -> Result<()> {
    an_ordinary_day(Mode::MachineApiHeaderBatch).await
}
