//! The reaper deletes only our resources, although the node resource group also has other people's.

use anyhow::Result;
use lab::azure::names::{self, CLUSTER_TAG};
use lab::azure::{Disk, Machine, Nic, ScaleSet, State, Tags, Vm};
use lab::{Kind, Mode};
use serde_json::json;

use crate::support::{self, azure_deletes, leak_nic, orphan, sweep_without_effect};

fn ours() -> Tags {
    names::karpenter_tags(Some("default"))
}

fn ours_with(key: &str, value: &str) -> Tags {
    ours().into_iter().chain([(key.into(), value.into())]).collect()
}

/// Each of these differs from an orphan of ours in one respect.
fn seed_neighbours(azure: &mut State) {
    let theirs = || ours_with(CLUSTER_TAG, "prod-2");
    azure.add_vm(Vm::new("aks-default-their", theirs()));
    azure.add_vm(Vm::new("aks-default-notag", Tags::new()));
    azure.add_vm(Vm::new("jumpbox", ours()));
    azure.machines.insert(Machine::new("default-their", theirs()));
    azure.machines.insert(Machine::new("default-notag", Tags::new()));
    azure.scale_sets.insert(ScaleSet { name: "aks-user-16180339-vmss".into(), tags: ours() });

    azure.nics.insert(Nic::new("aks-default-thnic", theirs()));
    azure.nics.insert(Nic::new("aks-default-barnc", Tags::new()));
    for (name, in_use) in [
        ("aks-default-endpt", json!({ "privateEndpoint": { "id": "/subscriptions/x/privateEndpoints/vault" } })),
        ("aks-default-links", json!({ "privateLinkService": { "id": "/subscriptions/x/privateLinkServices/api" } })),
        ("aks-default-hosts", json!({ "hostedWorkloads": ["/subscriptions/x/netAppAccounts/files"] })),
    ] {
        azure.nics.insert(Nic { patch: json!({ "properties": in_use }), ..Nic::new(name, ours()) });
    }

    azure.disks.insert(Disk::os("aks-default-thdsk", theirs()));
    azure.disks.insert(Disk::data("aks-default-datas", ours()));
    azure.disks.insert(Disk::os("pvc-6f1c2d9e-3b7a-4c55-9a10-0d2e8b7c4f31", ours()));
    azure.disks.insert(Disk::os("aks-default-bycsi", ours_with("k8s-azure-created-by", "kubernetes-azure-dd")));
    azure.disks.insert(Disk::os("aks-default-forpv", ours_with("kubernetes.io-created-for-pvc-name", "data")));
    azure.disks.insert(Disk::os("aks-default-hasPV", ours()));
}

#[tokio::test]
async fn a_shared_group_comes_through_a_hundred_sweeps_with_only_our_orphans_gone() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    lab.azure.state().behaviour.throttles = false;
    seed_neighbours(&mut lab.azure.state());
    lab.kube.create_volume("rescue", &names::disk_id("aks-default-haspv")).await?;
    lab.worker("default-alive").create().await?;
    let others = lab.azure.state().inventory();

    orphan(&lab, "default-orph1").await?;
    lab.worker("default-orph2").mode(Mode::Scriptless).without_claim().without_node().create().await?;
    leak_nic(&lab, "default-orph3");
    lab.azure.state().disks.insert(Disk::os("aks-default-orph4", ours()));

    let reaper = lab.reaper().args(["--mode", "orphan-disk=enforce"]);
    for _ in 0..100 {
        reaper.sweep().await?;
    }

    assert_eq!(lab.azure.state().inventory(), others);
    let deletes = azure_deletes(&lab);
    assert!(deletes.iter().all(|call| call.name.contains("-orph")), "{deletes:#?}");
    Ok(())
}

#[tokio::test]
async fn a_claim_that_points_at_someone_elses_vm_does_not_make_it_ours() -> Result<()> {
    let lab = support::start().await?;
    let theirs =
        lab.worker("default-their").without_node().deleting().vm(|vm| vm.tags = ours_with(CLUSTER_TAG, "prod-2"));
    let theirs = theirs.create().await?;
    lab.worker("default-notag").without_node().deleting().vm(|vm| vm.tags.clear()).create().await?;

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;

    assert!(
        sweep.findings.iter().any(|finding| finding.name == theirs.claim),
        "the NodeClaim is stuck but was not reported: {sweep:#?}"
    );
    assert!(lab.kube.exists(Kind::Claim, &theirs.claim).await?);
    Ok(())
}
