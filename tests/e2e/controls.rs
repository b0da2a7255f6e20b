//! What limits the reaper's actions: the circuit breaker, the NodePool back-off, the pause, `keep`, each rule's mode,
//! and a NodePool's annotations.

use anyhow::{Context, Result};
use lab::guard::{LEDGER, Sweep};
use lab::programs::Program;
use lab::{Kind, NAMESPACE};
use serde_json::json;

use crate::support::{
    self, annotated, assert_mentions, azure_deletes, failed_create, leak_nic, minutes, orphan, stuck, sweep_away,
    sweep_without_effect,
};

const KEEP: &str = "nodeclaim-guard/keep";
const CREATE_TIMEOUT: &str = "nodeclaim-guard/create-timeout";

#[tokio::test]
async fn the_circuit_breaker_holds_too_many_orphans_until_its_own_command_approves_them_once() -> Result<()> {
    let lab = support::start().await?;
    let orphans = async |batch: char| {
        let names: Vec<_> = (0..6).map(|index| format!("default-orp{batch}{index}")).collect();
        futures::future::try_join_all(names.iter().map(|name| orphan(&lab, name))).await
    };
    let first = orphans('a').await?;
    let stuck = stuck(&lab, "default-stuck").await?;

    sweep_away(&lab, &lab.reaper(), &[&stuck]).await?;
    let breaker_open = sweep_without_effect(&lab, &lab.reaper()).await?;
    assert_eq!(breaker_open.code, 3);
    assert!(azure_deletes(&lab).is_empty() && first.iter().all(|it| breaker_open.has("orphan-vm", &it.vm, "held")));

    let held = breaker_open.finding("orphan-vm", &first[0].vm)?;
    assert_eq!(held.reason_code, "BreakerOpen");
    let command = held.commands[0].strip_prefix("kubectl ").context("no kubectl command")?;
    lab.run(Program::Kubectl, &command.split_whitespace().collect::<Vec<_>>()).await?.success()?;
    sweep_away(&lab, &lab.reaper(), &first.iter().collect::<Vec<_>>()).await?;

    orphans('b').await?;
    assert_eq!(sweep_without_effect(&lab, &lab.reaper()).await?.code, 3);
    Ok(())
}

#[tokio::test]
async fn an_approval_does_not_cover_what_was_only_observed_when_it_was_given() -> Result<()> {
    let lab = support::start().await?;
    let vm = orphan(&lab, "default-orphn").await?;
    let disk = "aks-default-disk1";
    lab.azure.state().disks.insert(lab::azure::Disk::os(disk, lab::azure::names::karpenter_tags(Some("default"))));
    let reaper = lab.reaper().flag("--max-deletions", "0");
    let breaker_open = sweep_without_effect(&lab, &reaper).await?;
    assert!(breaker_open.has("orphan-disk", disk, "due"));
    let (_, command) =
        breaker_open.finding("orphan-vm", &vm.vm)?.message.split_once("kubectl ").context("no command")?;
    lab.run(Program::Kubectl, &command.split_whitespace().collect::<Vec<_>>()).await?.success()?;
    sweep_away(&lab, &reaper, &[&vm]).await?;

    let enforced = sweep_without_effect(&lab, &reaper.args(["--mode", "orphan-disk=enforce"])).await?;

    assert!(enforced.code == 3 && enforced.has("orphan-disk", disk, "held"), "{enforced:#?}");
    Ok(())
}

#[tokio::test]
async fn the_back_off_pauses_a_node_pool_whose_replacements_fail_until_a_node_registers() -> Result<()> {
    let lab = support::start().await?;
    let reaper = lab.reaper();
    // The first failure, and then two replacements that fail too.
    for claim in ["gpu-fail1", "gpu-fail2"] {
        sweep_away(&lab, &reaper, &[&failed_create(&lab, claim).await?]).await?;
    }
    let third = failed_create(&lab, "gpu-fail3").await?;
    let elsewhere = failed_create(&lab, "default-fail1").await?;

    sweep_away(&lab, &reaper, &[&elsewhere]).await?;
    let sweep = sweep_without_effect(&lab, &reaper).await?;
    assert!(sweep.has("failed-create", &third.claim, "held"), "{sweep:#?}");

    lab.worker("gpu-works").create().await?;
    sweep_away(&lab, &reaper, &[&third]).await.map(drop)
}

#[tokio::test]
async fn a_pause_on_the_ledger_stops_all_actions_until_it_is_lifted() -> Result<()> {
    let lab = support::start().await?;
    let (stuck, orphan) = (stuck(&lab, "default-stuck").await?, orphan(&lab, "default-orphn").await?);
    let ours = lab.kube.within(NAMESPACE);
    lab.reaper().sweep().await?;

    ours.annotate(Kind::ConfigMap, LEDGER, "nodeclaim-guard/paused", "incident 7").await?;
    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;
    assert!(
        sweep.code == 0 && sweep.findings.len() == 2 && sweep.findings.iter().all(|it| it.state == "held"),
        "{sweep:#?}"
    );

    ours.patch(Kind::ConfigMap, LEDGER, json!({ "metadata": { "annotations": { "nodeclaim-guard/paused": null } } }))
        .await?;
    sweep_away(&lab, &lab.reaper(), &[&stuck, &orphan]).await.map(drop)
}

#[tokio::test]
async fn keep_on_a_node_claim_node_pool_or_resource_turns_actions_into_reports() -> Result<()> {
    let lab = support::start().await?;
    let keep = || annotated(KEEP, "forensics");
    let by_claim = lab.worker("default-claim").claim(keep()).without_node().deleting().create().await?;
    let by_node = lab.worker("default-nodes").node(keep()).without_vm().draining().create().await?;
    lab.kube.create_node_pool("debug").await?;
    lab.kube.patch(Kind::NodePool, "debug", keep()).await?;
    let by_pool = failed_create(&lab, "debug-faild").await?;
    let by_tag = lab.worker("default-taged").without_claim().without_node();
    let by_tag =
        by_tag.vm(|vm| drop(vm.tags.insert("nodeclaim-guard_keep".into(), "forensics".into()))).create().await?;

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;

    for (rule, name) in [
        ("stalled-termination", &by_claim.claim),
        ("stuck-finalizer", &by_node.claim),
        ("failed-create", &by_pool.claim),
        ("orphan-vm", &by_tag.vm),
    ] {
        let finding = sweep.finding(rule, name)?;
        assert_eq!(finding.state, "reported");
        assert_mentions(&finding.message, &["forensics"]);
    }
    Ok(())
}

#[tokio::test]
async fn each_rule_can_have_its_own_mode_and_grace_period() -> Result<()> {
    let lab = support::start().await?;
    let stuck = stuck(&lab, "default-stuck").await?;
    let (nic, orphan) = (leak_nic(&lab, "default-leakd"), orphan(&lab, "default-orphn").await?);
    let only_releases = lab.reaper().flag("--mode", "observe").args(["--mode", "stuck-finalizer=enforce"]);

    sweep_away(&lab, &only_releases, &[&stuck]).await?;
    sweep_without_effect(&lab, &only_releases).await?;

    let others_held = lab.reaper().args(["--mode", "orphan-nic=observe", "--grace", "orphan-vm=1h"]);
    let sweep = sweep_without_effect(&lab, &others_held).await?;
    assert!(sweep.has("orphan-nic", &nic, "due") && sweep.has("orphan-vm", &orphan.vm, "waiting"), "{sweep:#?}");
    Ok(())
}

#[tokio::test]
async fn a_node_pools_create_timeout_applies_to_its_node_claims_and_an_unusable_one_is_reported() -> Result<()> {
    let lab = support::start().await?;
    let mut workers = Vec::new();
    for (pool, timeout) in [("quick", "3m"), ("typo", "soon")] {
        lab.kube.create_node_pool(pool).await?;
        lab.kube.patch(Kind::NodePool, pool, annotated(CREATE_TIMEOUT, timeout)).await?;
        workers.push(lab.worker(&format!("{pool}-waits")).unregistered().launched_ago(minutes(4)).create().await?);
    }

    sweep_away(&lab, &lab.reaper(), &[&workers[0]]).await?;

    let Sweep { warnings, .. } = sweep_without_effect(&lab, &lab.reaper()).await?;
    assert_mentions(&warnings.concat(), &[CREATE_TIMEOUT, "typo", "soon"]);
    assert!(lab.kube.is_live(Kind::Claim, &workers[1].claim).await?);
    Ok(())
}
