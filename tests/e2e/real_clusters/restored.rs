//! NodeClaims that have a VM and no providerID: restored from a backup, or in a slow create.

use anyhow::Result;
use lab::azure::{Calls, Fault, Op};
use lab::{Kind, Lab, Mode, Worker, WorkerBuilder};
use serde_json::{Value, json};

use super::{KEEP_TAG, commands, finding};
use crate::support::{self, assert_mentions, minutes, sweep_without_effect};

async fn restored(lab: &Lab, worker: WorkerBuilder<'_>) -> Result<Worker> {
    let worker = worker.launched_ago(minutes(20)).create().await?;
    let no_status = json!({ "status": { "providerID": null, "nodeName": null, "conditions": null } });
    lab.kube.patch_status(Kind::Claim, &worker.claim, no_status).await?;
    Ok(worker)
}

async fn is_only_reported_while_it_has_work_or_is_kept(mode: Mode) -> Result<()> {
    let lab = support::builder().mode(mode).start().await?;
    lab.azure.state().behaviour.throttles = false;
    let keep = |vm: &mut lab::azure::Vm| drop(vm.tags.insert(KEEP_TAG.into(), "evidence".into()));
    let no_annotations = json!({ "metadata": { "annotations": null } });
    let hashed =
        |suffix| lab.worker(&format!("general-purpose-memory-optimised-spot-{suffix}")).claim(no_annotations.clone());
    let busy = restored(&lab, lab.worker("default-works")).await?;
    lab.pod("web", &busy.node).create().await?;
    restored(&lab, lab.worker("default-leave").deleting()).await?;
    restored(&lab, lab.worker("default-keptk").without_node().vm(keep)).await?;
    restored(&lab, hashed("works")).await?;
    restored(&lab, hashed("keptk").without_node().vm(keep)).await?;

    sweep_without_effect(&lab, &lab.reaper()).await?;

    let frozen = finding(&lab.guard(&["status"]), "scale-up-frozen", &busy.claim).await?;
    let patch = json!({ "status": { "providerID": busy.provider_id } });
    let restore = format!("kubectl patch nodeclaim default-works --subresource=status --type=merge -p '{patch}'");
    assert_eq!(commands(&frozen), [restore]);
    let release = lab.guard(&["release", "--all", "--yes", "--grace=0s", "-o", "json"]).run().await?.json()?;
    assert_eq!(release["released"], Value::Array(vec![]));

    let idle = restored(&lab, lab.worker("default-idles").without_node()).await?;
    let dead = restored(&lab, lab.worker("default-deadn").without_vm()).await?;
    let are_gone = async |_: &_| {
        Ok(lab.kube.is_gone(Kind::Claim, &idle.claim).await? && lab.kube.is_gone(Kind::Claim, &dead.claim).await?)
    };
    lab.reaper().sweep_until("those with no work are gone", are_gone).await.map(drop)
}

#[tokio::test]
async fn a_restored_node_claim_is_only_reported_while_its_vm_has_work_or_is_kept() -> Result<()> {
    is_only_reported_while_it_has_work_or_is_kept(Mode::Scriptless).await
}

#[tokio::test]
async fn a_restored_node_claim_is_only_reported_while_its_machine_has_work_or_is_kept() -> Result<()> {
    is_only_reported_while_it_has_work_or_is_kept(Mode::MachineApi).await
}

#[tokio::test]
async fn a_restored_node_claim_waits_while_azure_cannot_say_whether_its_vm_is_kept() -> Result<()> {
    let lab = support::start().await?;
    let worker = restored(&lab, lab.worker("default-unsur").without_node()).await?;
    lab.azure.inject(Calls::guard(), Fault::error(500, "InternalServerError"));

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;

    sweep.finding("scale-up-frozen", &worker.claim).map(drop)
}

#[tokio::test]
async fn a_node_claim_whose_vm_is_still_being_created_gets_the_create_timeout() -> Result<()> {
    let lab = support::start().await?;
    let slow =
        |claim, age| lab.worker(claim).unlaunched().launched_ago(minutes(age)).vm(|vm| vm.set_creating()).create();
    let (patient, overdue) = (slow("default-eight", 8).await?, slow("default-hangs", 17).await?);

    lab.reaper()
        .sweep_until("the overdue one is gone", async |_| lab.kube.is_gone(Kind::Claim, &overdue.claim).await)
        .await?;

    assert!(lab.kube.is_live(Kind::Claim, &patient.claim).await?);
    Ok(())
}

#[tokio::test]
async fn a_keep_tag_that_karpenter_could_erase_comes_with_the_annotation_to_use() -> Result<()> {
    let lab = support::start().await?;
    let keep = |vm: &mut lab::azure::Vm| drop(vm.tags.insert(KEEP_TAG.into(), "evidence".into()));
    let worker = lab.worker("default-keptk").unregistered().launched_ago(minutes(20)).vm(keep).create().await?;

    let sweep = lab.reaper().sweep().await?;

    assert_mentions(&sweep.finding("stalled-create", &worker.claim)?.message, &["nodeclaim-guard/keep"]);
    Ok(())
}

#[tokio::test]
async fn an_unlaunched_node_claim_waits_for_a_failing_read_of_a_vm_that_the_list_shows() -> Result<()> {
    let lab = support::start().await?;
    lab.worker("default-unsur").unlaunched().launched_ago(minutes(20)).vm(|_| ()).create().await?;
    lab.azure.inject(Calls::guard().op(Op::GetVm), Fault::error(500, "InternalServerError"));

    sweep_without_effect(&lab, &lab.reaper()).await.map(drop)
}

#[tokio::test]
async fn a_kept_node_claim_that_freezes_scale_up_gets_no_command_that_deletes_it() -> Result<()> {
    let lab = support::start().await?;
    let keep = support::annotated("nodeclaim-guard/keep", "evidence");
    let kept = lab.worker("default-keptk").unlaunched().launched_ago(minutes(20)).claim(keep).create().await?;

    assert!(commands(&finding(&lab.guard(&["status"]), "scale-up-frozen", &kept.claim).await?).is_empty());
    Ok(())
}
