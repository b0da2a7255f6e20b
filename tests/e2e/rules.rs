//! For each rule that acts: a case that it must act on, and the most similar case that it must leave alone.

use anyhow::Result;
use lab::azure::{Calls, Disk, Op, Provisioning, Tags, names};
use lab::{ClaimVersion, Heartbeat, Kind, Lab, Mode};
use serde_json::json;

use crate::support::{self, azure_deletes, failed_create, minutes, orphan, stuck, sweep_away, sweep_without_effect};

const LONG_NAME: &str = "general-purpose-memory-optimised-spot";

/// With Karpenter stopped, one case of each rule is found by that rule and ends, and healthy nodes stay.
async fn every_incident_ends(mode: Mode, version: ClaimVersion) -> Result<()> {
    let lab = support::builder().mode(mode).claim_version(version).start().await?;
    let _gate = lab.start_gate().await?;
    // The rate limit that all Machines share would otherwise make this test slow.
    lab.azure.state().behaviour.throttles = false;
    let name = |suffix| format!("{LONG_NAME}-{suffix}");
    lab.worker(&name("alive")).create().await?;
    lab.worker("by-hand").standalone().create().await?;
    let healthy = lab.azure.state().inventory();

    let hanging = lab.worker(&name("hangs")).unregistered().launched_ago(minutes(17)).vm(|vm| vm.set_creating());
    let cases = [
        ("stuck-finalizer", stuck(&lab, &name("stuck")).await?),
        ("stalled-termination", lab.worker(&name("stall")).draining().create().await?),
        ("failed-create", failed_create(&lab, &name("faild")).await?),
        ("stalled-create", hanging.machine(|machine| machine.provisioning = Provisioning::Creating).create().await?),
        ("ghost-node", lab.worker(&name("ghost")).without_vm().create().await?),
    ];
    let orphan = orphan(&lab, &name("orphn")).await?;

    let sweep = lab.reaper().sweep().await?;
    for (rule, worker) in &cases {
        sweep.finding(rule, &worker.claim)?;
    }
    sweep.finding("orphan-vm", orphan.machine.as_ref().unwrap_or(&orphan.vm))?;

    let workers: Vec<_> = cases.iter().map(|(_, worker)| worker).chain([&orphan]).collect();
    sweep_away(&lab, &lab.reaper(), &workers).await?;
    assert_eq!(lab.azure.state().inventory(), healthy);
    assert!(lab.kube.is_live(Kind::Claim, &name("alive")).await? && lab.kube.is_live(Kind::Claim, "by-hand").await?);
    let wrong_way = if mode.uses_machines() { Op::DeleteVm } else { Op::DeleteMachines };
    assert!(lab.azure.calls(&Calls::guard().op(wrong_way)).is_empty());
    Ok(())
}

#[tokio::test]
async fn every_incident_ends_in_scriptless_mode() -> Result<()> {
    every_incident_ends(Mode::Scriptless, ClaimVersion::V1).await
}

#[tokio::test]
async fn every_incident_ends_in_bootstrapping_client_mode() -> Result<()> {
    every_incident_ends(Mode::BootstrappingClient, ClaimVersion::V1).await
}

#[tokio::test]
async fn every_incident_ends_in_machine_mode_with_hashed_names() -> Result<()> {
    every_incident_ends(Mode::MachineApi, ClaimVersion::V1).await
}

#[tokio::test]
async fn every_incident_ends_in_header_batch_mode() -> Result<()> {
    every_incident_ends(Mode::MachineApiHeaderBatch, ClaimVersion::V1).await
}

#[tokio::test]
async fn every_incident_ends_under_v1beta1() -> Result<()> {
    every_incident_ends(Mode::Scriptless, ClaimVersion::V1Beta1).await
}

#[tokio::test]
async fn a_cluster_with_both_kinds_has_each_deleted_in_its_own_way() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let direct = lab.worker("default-older").mode(Mode::Scriptless).draining().create().await?;
    let machine = lab.worker("default-newer").draining().create().await?;

    sweep_away(&lab, &lab.reaper(), &[&direct, &machine]).await?;

    let mut deletes: Vec<_> = azure_deletes(&lab).into_iter().map(|call| (call.op, call.name)).collect();
    deletes.sort();
    assert_eq!(deletes, [(Op::DeleteVm, direct.vm), (Op::DeleteMachines, machine.claim)]);
    Ok(())
}

#[tokio::test]
async fn a_live_heartbeat_outweighs_azures_404() -> Result<()> {
    let lab = support::start().await?;
    let gone = |claim, heartbeat| lab.worker(claim).without_vm().heartbeat(heartbeat);
    let beating = gone("default-beats", Heartbeat::Live).create().await?;
    let deleting = gone("default-leave", Heartbeat::Live).draining().create().await?;
    gone("default-ready", Heartbeat::NoLease).create().await?;

    sweep_without_effect(&lab, &lab.reaper()).await?;

    lab.silence(&beating.node).await?;
    lab.silence(&deleting.node).await?;
    sweep_away(&lab, &lab.reaper(), &[&beating, &deleting]).await.map(drop)
}

#[tokio::test]
async fn a_dead_node_without_a_node_claim_is_removed() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let ghost = lab.worker("default-ghost").without_claim().without_vm().create().await?;

    assert_eq!(lab.reaper().sweep().await?.finding("ghost-node", &ghost.node)?.kind, "Node");
    sweep_away(&lab, &lab.reaper(), &[&ghost]).await.map(drop)
}

#[tokio::test]
async fn a_termination_is_finished_only_when_the_vm_holds_no_work() -> Result<()> {
    let lab = support::start().await?;
    let idle = lab.worker("default-idles").draining().create().await?;
    lab.pod("agent", &idle.node).of_daemon_set().create().await?;
    lab.pod("job", &idle.node).finished().create().await?;
    let drained =
        lab.worker("default-drand").draining().condition("Drained").condition("VolumesDetached").create().await?;
    lab.pod("tolerant", &drained.node).tolerant().create().await?;

    let busy = lab.worker("default-works").draining().create().await?;
    lab.pod("web", &busy.node).create().await?;
    let pinned = lab.worker("default-pinnd").draining().create().await?;
    lab.pod("pinned-agent", &pinned.node).of_daemon_set().do_not_disrupt().create().await?;
    // This Node is empty, but it is still schedulable.
    lab.worker("default-opens").deleting().create().await?;

    sweep_away(&lab, &lab.reaper(), &[&idle, &drained]).await?;

    sweep_without_effect(&lab, &lab.reaper()).await?;
    assert_eq!(lab.azure.state().vms.names(), ["aks-default-opens", &pinned.vm, &busy.vm]);
    Ok(())
}

#[tokio::test]
async fn the_drained_condition_counts_only_for_what_karpenters_drain_leaves() -> Result<()> {
    let lab = support::start().await?;
    let marked = |name| lab.worker(name).draining().condition("Drained").condition("VolumesDetached").create();
    let mounts =
        json!({ "spec": { "volumes": [{ "name": "data", "persistentVolumeClaim": { "claimName": "data" } }] } });
    let tolerating = |toleration| json!({ "spec": { "tolerations": [toleration] } });

    let left = marked("default-lefts").await?;
    lab.pod("anything", &left.node)
        .with(tolerating(json!({ "operator": "Exists" })))
        .with(mounts.clone())
        .create()
        .await?;
    lab.kube.attach_volume("mounted", &left.node).await?;
    let as_disk = json!({ "status": { "volumesAttached": [{ "name": "disks/its-disk", "devicePath": "" }] } });
    lab.kube.patch_status(Kind::Node, &left.node, as_disk).await?;
    lab.pod("overdue", &left.node).create().await?;
    lab.kube.stop_pod("overdue", 1).await?;

    let given_up = lab.worker("default-given").draining().condition("Drained").create().await?;
    let claim = lab.kube.get(Kind::Claim, &given_up.claim).await?;
    let mut conditions = claim.items("/status/conditions").to_vec();
    conditions.push(json!({
        "type": "VolumesDetached", "status": "False", "reason": "TerminationGracePeriodElapsed",
        "message": "", "lastTransitionTime": "2026-01-05T10:00:00Z",
    }));
    lab.kube.patch_status(Kind::Claim, &given_up.claim, json!({ "status": { "conditions": conditions } })).await?;
    lab.kube.attach_volume("abandoned", &given_up.node).await?;

    let open =
        lab.worker("default-opens").deleting().condition("Drained").condition("VolumesDetached").create().await?;
    lab.pod("newcomer", &open.node).tolerant().create().await?;
    // Each of these Nodes was uncordoned after the drain, got pods or a volume, and is cordoned again.
    let (running, stopping) = (marked("default-runs1").await?, marked("default-stops").await?);
    let (other_effect, attached) = (marked("default-runs2").await?, marked("default-disks").await?);
    lab.pod("web", &running.node).create().await?;
    let no_execute = tolerating(json!({ "operator": "Exists", "effect": "NoExecute" }));
    lab.pod("patient", &other_effect.node).with(no_execute).create().await?;
    lab.pod("slow", &stopping.node).create().await?;
    lab.kube.stop_pod("slow", 3600).await?;
    lab.kube.attach_volume("flushing", &attached.node).await?;
    lab.pod("done", &attached.node).finished().with(mounts).create().await?;

    sweep_away(&lab, &lab.reaper(), &[&left, &given_up]).await?;

    sweep_without_effect(&lab, &lab.reaper()).await?;
    let report = lab.reaper().sweep().await?;
    for worker in [&open, &running, &stopping, &other_effect, &attached] {
        report.finding("blocked-drain", &worker.claim)?;
    }
    assert_eq!(lab.azure.state().vms.names(), [attached, open, running, other_effect, stopping].map(|it| it.vm));
    Ok(())
}

#[tokio::test]
async fn a_vm_with_data_disks_is_never_deleted_by_force() -> Result<()> {
    let lab = support::start().await?;
    let worker = lab.worker("default-disks").draining().vm(|vm| vm.data_disks.push("pvc-data".into())).create().await?;
    lab.azure.state().disks.insert(Disk { vm: Some(worker.vm.clone()), ..Disk::data("pvc-data", Tags::new()) });

    sweep_away(&lab, &lab.reaper(), &[&worker]).await?;

    assert!(azure_deletes(&lab).iter().all(|call| !call.path.to_lowercase().contains("forcedeletion=true")));
    assert_eq!(lab.azure.state().inventory(), ["disk/pvc-data"]);
    Ok(())
}

#[tokio::test]
async fn a_standalone_node_claims_orphans_are_collected_though_karpenter_misses_them() -> Result<()> {
    let lab = support::start().await?;
    lab.azure.state().behaviour.deletes_leak = true;
    let orphan = lab.worker("by-hand").standalone().without_claim().without_node().create().await?;

    sweep_away(&lab, &lab.reaper().args(["--mode", "orphan-disk=enforce"]), &[&orphan]).await?;

    assert_eq!(azure_deletes(&lab).len(), 3);
    Ok(())
}

fn leak_disk(lab: &Lab, name: &str) {
    lab.azure.state().disks.insert(Disk::os(name, names::karpenter_tags(Some("default"))));
}

#[tokio::test]
async fn an_orphaned_disk_is_deleted_only_when_its_rule_is_named() -> Result<()> {
    let lab = support::start().await?;
    leak_disk(&lab, "aks-default-leakd");
    leak_disk(&lab, "aks-default-saved");
    lab.kube.create_volume("rescue", &names::disk_id("aks-default-saved").to_uppercase()).await?;

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;
    assert_eq!(sweep.found_by("orphan-disk"), ["aks-default-leakd"]);

    let reaper = lab.reaper().args(["--mode", "orphan-disk=enforce"]);
    reaper.sweep_until("one disk is left", async |_| Ok(lab.azure.state().disks.len() < 2)).await?;
    assert_eq!(lab.azure.state().disks.names(), ["aks-default-saved"]);
    Ok(())
}
