//! Cases in which the gate would deny a release for ever if the reaper did not act.

use anyhow::Result;
use lab::azure::{Calls, Delete, Failure, Op, Provisioning};
use lab::guard::Sweep;
use lab::{Kind, Lab, Mode};
use serde_json::json;

use crate::support::{self, assert_mentions, azure_deletes, sweep_away, sweep_without_effect};

async fn until_karpenter_is_denied(lab: &Lab) -> Result<()> {
    lab.karpenter.start();
    let denied = async || Ok(lab.karpenter.errors().iter().any(|error| error.contains("denied the request")));
    lab.until("the gate denies Karpenter", denied).await
}

#[tokio::test]
async fn two_claims_for_one_node_both_end() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let first = lab.worker("default-first").deleting().create().await?;
    let second = lab.worker("default-twins").provider_id(&first.provider_id).without_vm().without_node();
    let second = second.deleting().create().await?;

    until_karpenter_is_denied(&lab).await?;

    sweep_away(&lab, &lab.reaper(), &[&first, &second]).await.map(drop)
}

#[tokio::test]
async fn a_deleting_node_claim_never_deletes_a_vm_that_a_live_node_claim_also_names() -> Result<()> {
    let lab = support::start().await?;
    let live = lab.worker("default-first").create().await?;
    lab.pod("web", &live.node).create().await?;
    let second = lab.worker("default-twins").unregistered().provider_id(&live.provider_id).without_vm();
    second.deleting().create().await?;

    sweep_without_effect(&lab, &lab.reaper()).await.map(drop)
}

#[tokio::test]
async fn a_deleting_node_without_a_node_claim_ends_with_its_vm() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let worker = lab.worker("default-noclm").without_claim().create().await?;
    lab.kube.delete(Kind::Node, &worker.node).await?;

    until_karpenter_is_denied(&lab).await?;

    sweep_away(&lab, &lab.reaper(), &[&worker]).await.map(drop)
}

#[tokio::test]
async fn a_vm_that_outlives_its_machine_is_deleted_directly() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let _gate = lab.start_gate().await?;
    let worker = lab.worker("default-nomch").without_machine().deleting().create().await?;

    until_karpenter_is_denied(&lab).await?;

    sweep_away(&lab, &lab.reaper(), &[&worker]).await?;
    assert_eq!(azure_deletes(&lab).iter().map(|call| call.op).collect::<Vec<_>>(), [Op::DeleteVm]);
    Ok(())
}

#[tokio::test]
async fn a_dead_node_whose_machine_hangs_in_its_create_is_reported_with_a_fix() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let worker = lab.worker("default-hangs").unregistered().launched_ago(support::minutes(20)).without_vm();
    let worker = worker.machine(|machine| machine.provisioning = Provisioning::Creating).create().await?;
    let node = json!({ "metadata": { "name": worker.node }, "spec": { "providerID": worker.provider_id } });
    lab.kube.create(Kind::Node, node).await?;
    let reaper = lab.reaper().flag("--create-timeout", "1s");

    let is_reported = async |sweep: &Sweep| Ok(sweep.has("uninitialized-node", &worker.claim, "reported"));
    reaper.sweep_until("the NodeClaim is reported", is_reported).await?;
    lab.kube.delete(Kind::Claim, &worker.claim).await?;
    sweep_without_effect(&lab, &reaper).await?.finding("blocked-drain", &worker.claim)?;
    lab.kube.delete(Kind::Node, &worker.node).await?;

    sweep_away(&lab, &reaper, &[&worker]).await.map(drop)
}

#[tokio::test]
async fn a_delete_that_hangs_or_fails_is_repeated() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let failure = Failure::new("InternalOperationError", "An internal error occurred.");
    lab.azure.state().next_deletes.extend([Delete::Hangs, Delete::Hangs, Delete::Fails(failure)]);
    let worker = lab.worker("default-hangs").deleting().create().await?;
    lab.karpenter.start();
    let deleting = async || Ok(lab.azure.state().vms.iter().any(|vm| vm.provisioning == Provisioning::Deleting));
    lab.until("Karpenter's delete hangs", deleting).await?;

    sweep_away(&lab, &lab.reaper().flag("--backoff", "1s"), &[&worker]).await?;
    assert_eq!(lab.azure.calls(&Calls::guard().op(Op::DeleteVm)).len(), 3);
    Ok(())
}

#[tokio::test]
async fn with_karpenter_uninstalled_a_running_node_ends_once_a_person_has_drained_it() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    // Deleting the NodePool deletes its NodeClaims, and nobody is left to drain their Nodes.
    let busy = lab.worker("default-works").deleting().create().await?;
    lab.pod("web", &busy.node).create().await?;
    let untouched = lab.worker("other-stays").create().await?;

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;
    assert_mentions(&sweep.finding("blocked-drain", &busy.claim)?.message, &["web"]);

    // What `kubectl drain` and `kubectl delete node` do.
    lab.kube.patch(Kind::Node, &busy.node, json!({ "spec": { "unschedulable": true } })).await?;
    lab.kube.delete(Kind::Pod, "web").await?;
    lab.kube.delete(Kind::Node, &busy.node).await?;

    sweep_away(&lab, &lab.reaper(), &[&busy]).await?;
    assert_eq!(lab.azure.state().vms.names(), [untouched.vm]);
    Ok(())
}
