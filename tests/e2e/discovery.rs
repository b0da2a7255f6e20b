//! Settings that were not given are discovered from the cluster and remembered. They are never guessed.

use anyhow::Result;
use jiff::Timestamp;
use lab::azure::names::{self, CLUSTER_TAG};
use lab::azure::{CLUSTER, Calls, MACHINES_POOL, NODE_GROUP, Nic, Op, Tags};
use lab::cluster::MACHINE_ANNOTATION;
use lab::guard::Registration;
use lab::{Kind, Lab, Mode, Worker};
use serde_json::json;

use crate::support::{self, annotated, assert_mentions, denial, minutes, orphan, sweep_away, sweep_without_effect};

/// Removes a node at once, as if Karpenter had consolidated it between two sweeps.
async fn scale_away(lab: &Lab, worker: &Worker) -> Result<()> {
    for (kind, name) in [(Kind::Node, &worker.node), (Kind::Claim, &worker.claim)] {
        lab.kube.strip_finalizers(kind, name).await?;
        lab.kube.delete(kind, name).await?;
    }
    let mut azure = lab.azure.state();
    azure.remove_vm(&worker.vm);
    azure.machines.remove(&worker.claim);
    Ok(())
}

async fn unbootstrapped(lab: &Lab) -> Result<Worker> {
    lab.worker("default-aband").unregistered().vm(|vm| vm.extensions.clear()).create().await
}

#[tokio::test]
async fn scope_cluster_and_machines_pool_are_discovered_and_remembered_after_the_last_node_claim_is_gone() -> Result<()>
{
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let reaper = lab.reaper().discovering();
    let only = lab.worker("default-alive").create().await?;
    assert_eq!(reaper.sweep().await?.cluster.as_deref(), Some(CLUSTER));

    scale_away(&lab, &only).await?;

    sweep_away(&lab, &reaper, &[&orphan(&lab, "default-orphn").await?]).await.map(drop)
}

#[tokio::test]
async fn the_provision_mode_is_discovered_and_its_rule_does_not_run_until_then() -> Result<()> {
    let lab = support::builder().mode(Mode::BootstrappingClient).start().await?;
    let reaper = lab.reaper().discovering();
    let abandoned = unbootstrapped(&lab).await?;
    sweep_without_effect(&lab, &reaper).await?;

    lab.worker("default-alive").create().await?;

    sweep_away(&lab, &reaper, &[&abandoned]).await.map(drop)
}

#[tokio::test]
async fn the_vm_that_registered_last_tells_the_provision_mode() -> Result<()> {
    let lab = support::start().await?;
    lab.worker("default-older").mode(Mode::BootstrappingClient).launched_ago(support::minutes(60)).create().await?;
    lab.worker("default-newer").create().await?;
    unbootstrapped(&lab).await?;

    sweep_without_effect(&lab, &lab.reaper().discovering()).await.map(drop)
}

#[tokio::test]
async fn nodes_in_two_resource_groups_give_an_error_that_names_the_flag_to_set() -> Result<()> {
    let lab = support::start().await?;
    let elsewhere = names::provider_id(&names::vm_id("aks-default-other")).replace("mc_lab_prod", "mc_lab_staging");
    lab.kube
        .create(Kind::Node, json!({ "metadata": { "name": "other" }, "spec": { "providerID": elsewhere } }))
        .await?;
    let reaper = lab.reaper().discovering();

    let output = reaper.run().await?;

    assert_eq!(output.code, 2, "{output}");
    assert_mentions(&output.stderr, &["--node-resource-group", NODE_GROUP, "mc_lab_staging"]);
    assert_eq!(reaper.flag("--node-resource-group", NODE_GROUP).sweep().await?.code, 0);
    Ok(())
}

#[tokio::test]
async fn vms_that_disagree_on_the_cluster_name_make_nothing_ours() -> Result<()> {
    let lab = support::start().await?;
    lab.worker("default-alive").create().await?;
    lab.worker("default-other").vm(|vm| drop(vm.tags.insert(CLUSTER_TAG.into(), "staging".into()))).create().await?;
    let orphan = orphan(&lab, "default-orphn").await?;
    let reaper = lab.reaper().discovering();

    for _ in 0..3 {
        assert_mentions(&reaper.run().await?.to_string(), &["--cluster-name"]);
    }
    assert!(support::azure_deletes(&lab).is_empty());

    sweep_away(&lab, &reaper.flag("--cluster-name", CLUSTER), &[&orphan]).await.map(drop)
}

#[tokio::test]
async fn another_clusters_name_in_the_flag_deletes_nothing_even_in_sweeps_without_lists() -> Result<()> {
    let lab = support::start().await?;
    let alive = lab.worker("default-alive").vm(|vm| vm.created = Timestamp::now() + minutes(1)).create().await?;
    let theirs = lab.worker("default-other").without_claim().without_node();
    let theirs = theirs.vm(|vm| drop(vm.tags.insert(CLUSTER_TAG.into(), "staging".into()))).create().await?;
    let tags = Tags::from([(CLUSTER_TAG.into(), "staging".into()), ("karpenter.sh_nodepool".into(), "default".into())]);
    lab.azure.state().nics.insert(Nic::new("aks-default-spare", tags));
    let reaper = lab.reaper().flag("--cluster-name", "staging").flag("--inventory-every", "1h");

    reaper.sweep().await?;
    for _ in 0..2 {
        let sweep = reaper.sweep().await?;
        assert!(sweep.has("orphan-vm", &theirs.vm, "held"), "{sweep:#?}");
        assert!(sweep.has("orphan-nic", "aks-default-spare", "held"), "{sweep:#?}");
    }
    assert_eq!(lab.azure.calls(&Calls::guard().op(Op::ListVms)).len(), 1);

    // Nothing is deleted even after the last NodeClaim that showed the wrong name is gone.
    lab.kube.strip_finalizers(Kind::Claim, &alive.claim).await?;
    lab.kube.delete(Kind::Claim, &alive.claim).await?;
    let sweep = reaper.flag("--inventory-every", "0s").sweep().await?;
    assert!(sweep.has("orphan-vm", &theirs.vm, "held"), "{sweep:#?}");
    assert!(support::azure_deletes(&lab).is_empty());

    let ours = orphan(&lab, "default-orphn").await?;
    sweep_away(&lab, &lab.reaper(), &[&ours]).await?;
    assert_eq!(support::azure_deletes(&lab).len(), 1);
    Ok(())
}

#[tokio::test]
async fn node_claims_in_two_machines_pools_give_an_error_that_names_the_flag_to_set() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let elsewhere = names::machine_id("default-other").replace(MACHINES_POOL, "secondpool");
    lab.worker("default-alive").create().await?;
    lab.worker("default-other").without_machine().claim(annotated(MACHINE_ANNOTATION, &elsewhere)).create().await?;
    let reaper = lab.reaper().discovering();

    let output = reaper.run().await?;

    assert_eq!(output.code, 2, "{output}");
    assert_mentions(&output.stderr, &["--machines-pool", MACHINES_POOL, "secondpool"]);
    assert_eq!(reaper.flag("--machines-pool", MACHINES_POOL).sweep().await?.code, 0);
    Ok(())
}

#[tokio::test]
async fn the_gate_discovers_its_scope() -> Result<()> {
    let lab = support::start().await?;
    let worker = lab.worker("default-alive").create().await?;
    let _gate = lab.gate()?.discovering().install(Registration::Enforcing).await?;

    // The gate denies every release until it has found its resource group,
    // so wait for a denial that names the VM's state.
    let knows = async || Ok(denial(lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await)?.contains("running"));
    lab.until("the gate names the VM's state", knows).await
}
