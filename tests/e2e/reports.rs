//! The rules that only report.

use anyhow::Result;
use lab::azure::{Power, Vm, names};
use lab::cluster::FINALIZER;
use lab::guard::OVERRIDE;
use serde_json::json;

use crate::support::{self, annotated, assert_mentions, minutes, sweep_without_effect};

#[tokio::test]
async fn what_needs_a_person_is_reported_and_never_acted_on() -> Result<()> {
    let lab = support::start().await?;
    let old = |claim| lab.worker(claim).launched_ago(minutes(60));
    let held = json!({ "metadata": { "finalizers": ["example.com/backup"] } });

    let blocked = old("default-drain").draining().create().await?;
    lab.pod("database", &blocked.node).under_budget().create().await?;
    let frozen = lab.worker("default-froze").unlaunched().launched_ago(minutes(2)).create().await?;
    let foreign = old("default-other").without_vm().without_node().claim(held).deleting().create().await?;
    let exempt = old("default-exmpt").claim(annotated(OVERRIDE, "last week's outage")).create().await?;
    let uninitialized = old("default-unini").uninitialized().create().await?;
    let stopped = old("default-stops").vm(|vm| vm.power = Some(Power::Stopped)).create().await?;
    let missing = old("default-nonod").without_node().create().await?;
    let unclaimed = old("default-noclm").without_claim().create().await?;
    lab.azure.state().add_vm(Vm::new("fleet_8c1f2a90", names::karpenter_tags(Some("default"))));

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;

    assert_eq!(sweep.code, 0);
    for (rule, name, evidence) in [
        ("blocked-drain", blocked.claim.as_str(), "database"),
        ("scale-up-frozen", &frozen.claim, "providerID"),
        ("foreign-finalizer", &foreign.claim, "example.com/backup"),
        ("standing-override", &exempt.claim, "last week's outage"),
        ("uninitialized-node", &uninitialized.claim, "Initialized"),
        ("stopped-vm", &stopped.claim, "stopped"),
        ("missing-node", &missing.claim, "Node"),
        ("unclaimed-node", &unclaimed.node, "NodeClaim"),
        ("unrecognised", "fleet_8c1f2a90", "tag"),
    ] {
        let finding = sweep.finding(rule, name)?;
        assert_eq!(finding.state, "reported", "{finding:?}");
        assert_mentions(&finding.message, &[evidence]);
    }
    Ok(())
}

#[tokio::test]
async fn a_healthy_cluster_has_no_findings_and_costs_only_the_lists() -> Result<()> {
    let lab = support::start().await?;
    let shared = json!({ "metadata": { "finalizers": [FINALIZER, "example.com/backup"] } });
    lab.worker("default-older").launched_ago(minutes(600)).claim(shared).create().await?;
    lab.worker("default-newer").uninitialized().create().await?;

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;

    assert!(sweep.code == 0 && sweep.complete && sweep.findings.is_empty() && sweep.warnings.is_empty(), "{sweep:#?}");
    let calls = lab.azure.calls(&lab::azure::Calls::guard());
    assert!(calls.iter().all(|call| call.name.is_empty()), "{calls:#?}");
    Ok(())
}
