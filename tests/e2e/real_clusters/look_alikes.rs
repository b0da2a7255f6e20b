//! NodeClaims, Nodes and VMs that only look like Karpenter's, and real ones of Karpenter's that have unusual names.

use anyhow::Result;
use lab::azure::{Calls, Nic, Vm, names};
use lab::guard::Registration;
use lab::{ClaimVersion, Heartbeat, Kind, Lab, Mode};
use serde_json::{Value, json};

use crate::support::{self, assert_mentions, denial, minutes, sweep_away, sweep_without_effect};

fn kaito() -> Value {
    json!({
        "metadata": { "labels": { "karpenter.sh/nodepool": "kaito", "kaito.sh/workspace": "llm" } },
        "spec": { "nodeClassRef": { "group": "kaito.sh", "kind": "KaitoNodeClass", "name": "default" } },
    })
}

#[tokio::test]
async fn no_rule_command_count_or_verdict_takes_another_provisioners_node_claim_for_karpenters() -> Result<()> {
    let lab = support::start().await?;
    lab.worker("default-works").create().await?;
    let theirs = |name| lab.worker(name).launched_ago(minutes(33)).claim(kaito());
    theirs("ws4f1c9a27e").unlaunched().create().await?;
    theirs("ws-deleting").unlaunched().deleting().create().await?;
    theirs("ws-vm-gone").without_vm().draining().create().await?;
    let running = theirs("kaito-x7k2p").draining().create().await?;
    lab.pod("model", &running.node).create().await?;

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;
    assert!(sweep.findings.is_empty(), "{sweep:#?}");
    assert_mentions(&lab.guard(&["status"]).run().await?.success()?.stdout, &["(1 NodeClaim"]);
    let release = |args: &[&str]| lab.guard(&["release", "--yes", "--grace=0s", "-o", "json"]).args(args.to_vec());
    let all = release(&["--all"]).run().await?.success()?.json()?;
    assert_eq!((&all["released"], &all["staying"]), (&json!([]), &json!([])));
    let named = release(&["ws-deleting"]).run().await?;
    assert_eq!(named.code, 2);
    assert_mentions(&named.stderr, &["KaitoNodeClass"]);

    let _gate = lab.gate()?.install(Registration::Unconditional).await?;
    lab.kube.strip_finalizers(Kind::Claim, &running.claim).await.map(drop)
}

#[tokio::test]
async fn a_v1beta1_reference_with_a_name_only_is_karpenters() -> Result<()> {
    let lab = support::builder().claim_version(ClaimVersion::V1Beta1).start().await?;
    let class = |api_version: Value, kind: Value| json!({ "spec": { "nodeClassRef": { "apiVersion": api_version, "kind": kind } } });
    let stuck = |name, class| lab.worker(name).claim(class).without_vm().without_node().deleting().create();
    let ours = stuck("default-stuck", class(Value::Null, Value::Null)).await?;
    stuck("ws4f1c9a27e", class(json!("kaito.sh/v1alpha1"), Value::Null)).await?;

    sweep_away(&lab, &lab.reaper(), &[&ours]).await?;

    assert!(lab.kube.exists(Kind::Claim, "ws4f1c9a27e").await?);
    Ok(())
}

#[tokio::test]
async fn without_a_node_pool_tag_a_vm_is_ours_only_if_its_nic_and_os_disk_have_its_name() -> Result<()> {
    let lab = support::start().await?;
    let nic = json!({ "networkProfile": { "networkInterfaces": [{ "id": names::nic_id("jumpbox372") }] } });
    let disk = json!({ "storageProfile": { "osDisk": { "name": "aks-bastion_disk1_9c2e" } } });
    for (name, properties) in [("aks-jumpbox", nic), ("aks-bastion", disk), ("aks-nodepool1-12345678-vms1", json!({}))]
    {
        let patch = json!({ "properties": properties });
        lab.azure.state().add_vm(Vm { patch, ..Vm::new(name, names::karpenter_tags(None)) });
    }
    lab.azure.state().nics.insert(Nic::new("aks-old-jumpbox-nic", names::karpenter_tags(None)));

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;

    let mut reported = sweep.found_by("unrecognised");
    reported.sort();
    assert_eq!(reported, ["aks-bastion", "aks-jumpbox", "aks-nodepool1-12345678-vms1", "aks-old-jumpbox-nic"]);
    Ok(())
}

#[tokio::test]
async fn a_vm_with_the_billing_extension_was_not_abandoned() -> Result<()> {
    let lab = support::builder().mode(Mode::BootstrappingClient).start().await?;
    lab.worker("default-newer").mode(Mode::Scriptless).unregistered().create().await?;

    assert!(sweep_without_effect(&lab, &lab.reaper()).await?.findings.is_empty());
    Ok(())
}

#[tokio::test]
async fn the_leftovers_of_long_node_pool_names_and_of_windows_machines_are_recognised() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let pool = "p".repeat(60);
    let mut windows = names::karpenter_tags(Some("win"));
    windows.insert(names::CLAIM_TAG.into(), "win-x7k2p".into());
    {
        let mut azure = lab.azure.state();
        azure.nics.insert(Nic::new(&format!("aks-{}x7k2p", &pool[..58]), names::karpenter_tags(Some(&pool))));
        azure.add_vm(Vm::new("aksw1a2b3cx7k2p", windows.clone()));
        let machine = lab::azure::Machine::new("w1a2b3cx7k2p", windows.clone());
        azure.machines.insert(lab::azure::Machine { vm: "aksw1a2b3cx7k2p".into(), ..machine });
        azure.nics.insert(Nic::new("aksw1a2b3cm4q9z-nic", windows));
    }

    assert!(lab.reaper().sweep().await?.found_by("unrecognised").is_empty());
    lab.reaper().sweep_until("Azure is empty", async |_| Ok(lab.azure.state().inventory().is_empty())).await?;
    assert!(lab.azure.calls(&Calls::guard().op(lab::azure::Op::DeleteVm)).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_dead_node_without_a_provider_id_is_removed_only_if_its_name_shows_its_vm() -> Result<()> {
    let lab = support::start().await?;
    let unset = json!({ "spec": { "providerID": null } });
    let dead = |claim| lab.worker(claim).without_claim().without_vm().heartbeat(Heartbeat::Dead).node(unset.clone());
    let ghost = dead("default-ghost").create().await?;
    let instance = "aks-gpu-25481572-vmss000003";
    dead("gpu-other").node(json!({ "metadata": { "name": instance } })).create().await?;

    sweep_away(&lab, &lab.reaper(), &[&ghost]).await?;

    assert!(lab.kube.is_live(Kind::Node, instance).await?);
    Ok(())
}

/// The system Nodes of AKS Automatic, in place of the lab's scale set instance.
async fn host_the_system_nodes(lab: &Lab) -> Result<()> {
    lab.kube.delete(Kind::Node, lab::SYSTEM_NODE).await?;
    for name in (1..=3).map(|number| format!("aks-hostedpool-12345678-vms{number}")) {
        let group =
            "/subscriptions/0b0b0b0b-0000-4000-8000-000000000000/resourceGroups/hobo-0123456789abcdef01234567-rg";
        let spec = json!({
            "providerID": format!("azure://{group}/providers/Microsoft.Compute/virtualMachines/{name}"),
            "taints": [{ "key": "kubernetes.azure.com/hostedvm", "value": "true", "effect": "NoSchedule" }],
        });
        let metadata = json!({ "name": name, "labels": { "kubernetes.azure.com/hostedvm": "true" } });
        lab.kube.create(Kind::Node, json!({ "metadata": metadata, "spec": spec })).await?;
    }
    Ok(())
}

#[tokio::test]
async fn on_aks_automatic_nothing_needs_a_flag_or_asks_about_the_subscription_of_the_system_nodes() -> Result<()> {
    let lab = support::start().await?;
    host_the_system_nodes(&lab).await?;
    let working = lab.worker("default-works").create().await?;
    let gone = |claim| lab.worker(claim).without_vm().without_node().deleting().create();
    let (by_gate, by_hand) = (gone("default-gone1").await?, gone("default-gone2").await?);
    let _gate = lab.gate()?.discovering().install(Registration::Enforcing).await?;

    lab.kube.strip_finalizers(Kind::Claim, &by_gate.claim).await?;
    assert_mentions(&denial(lab.kube.strip_finalizers(Kind::Claim, &working.claim).await)?, &["running"]);
    lab.guard(&["status"]).discovering().run().await?.success()?;
    lab.guard(&["release", "--all", "--yes", "--grace=0s"]).discovering().run().await?.success()?;

    assert!(lab.kube.is_gone(Kind::Claim, &by_hand.claim).await?);
    assert!(lab.azure.calls(&Calls::guard()).iter().all(|call| !call.path.contains("0b0b0b0b")));
    Ok(())
}

#[tokio::test]
async fn where_aks_hosts_all_nodes_a_stuck_node_claim_is_released_and_nothing_is_deleted_in_azure() -> Result<()> {
    let lab = support::start().await?;
    host_the_system_nodes(&lab).await?;
    let stuck = lab.worker("default-gone1").without_vm().without_node().deleting().create().await?;
    // This is like a NodeClaim that was restored with its status,
    // and so names a VM of the cluster that the backup came from.
    lab.worker("default-other").without_node().deleting().create().await?;
    let reaper = lab.reaper().discovering();

    support::sweep_away(&lab, &reaper, &[&stuck]).await?;

    assert!(!support::sweep_without_effect(&lab, &reaper).await?.complete);
    assert!(support::azure_deletes(&lab).is_empty());
    Ok(())
}
