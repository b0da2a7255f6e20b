//! The commands that we print do no more harm than they must, and reach the cluster that was asked about.

use anyhow::Result;
use lab::azure::{CLUSTER, Vm, names};
use lab::{Lab, Worker, terminal};
use serde_json::json;

use super::{commands, finding};
use crate::support::{self, assert_mentions, minutes, sweep_away};

async fn blocked_for(lab: &Lab, claim: &str, age: u64) -> Result<Worker> {
    let worker = lab.worker(claim).launched_ago(minutes(age)).draining().create().await?;
    lab.pod(claim, &worker.node).under_budget().create().await?;
    Ok(worker)
}

#[tokio::test]
async fn a_forced_drain_is_offered_last_with_a_warning_and_never_for_a_recent_drain() -> Result<()> {
    let lab = support::start().await?;
    let (recent, old) = (blocked_for(&lab, "default-young", 5).await?, blocked_for(&lab, "default-older", 120).await?);
    let status = lab.guard(&["status"]);

    let recent = finding(&status, "blocked-drain", &recent.claim).await?;
    assert_eq!(commands(&recent), ["kubectl describe poddisruptionbudget -n default default-young"]);
    let forced =
        "kubectl drain aks-default-older --ignore-daemonsets --delete-emptydir-data --force --disable-eviction";
    assert_eq!(commands(&finding(&status, "blocked-drain", &old.claim).await?)[1..], [forced]);
    let text = lab.guard(&["explain", &old.claim]).run().await?.stdout;
    let before = text.lines().take_while(|line| line.trim() != forced).last().unwrap_or_default();
    assert!(before.trim().starts_with('#'), "{text}");
    Ok(())
}

#[tokio::test]
async fn no_command_deletes_a_vm_that_is_not_ours() -> Result<()> {
    let lab = support::start().await?;
    let untagged = |claim| lab.worker(claim).launched_ago(minutes(120)).vm(|vm| vm.tags.clear());
    untagged("default-empty").draining().create().await?;
    untagged("default-noclm").without_claim().draining().create().await?;
    let attached = untagged("default-volum").draining().create().await?;
    lab.kube.attach_volume("data", &attached.node).await?;

    let json = lab.guard(&["status", "-o", "json"]).run().await?.json()?;

    let all: Vec<_> = json["findings"].as_array().into_iter().flatten().flat_map(commands).collect();
    assert!(all.len() == 3 && all.iter().all(|command| command.starts_with("kubectl patch")), "{all:#?}");
    Ok(())
}

#[tokio::test]
async fn printed_commands_keep_the_scope_flags_and_the_prompt_names_the_cluster() -> Result<()> {
    let lab = support::start().await?;
    let worker = support::stuck(&lab, "default-stuck").await?;

    let status =
        lab.guard(&["status"]).flag("--cluster-name", CLUSTER).flag("--node-resource-group", names::NODE_GROUP);
    assert_eq!(
        commands(&finding(&status, "stuck-finalizer", &worker.claim).await?),
        ["nodeclaim-guard release default-stuck --node-resource-group MC_Lab_prod_eastus --cluster-name prod"]
    );
    let asked = terminal::run(lab.guard(&["release", "--all"]).command()?, "\n").await?.stdout;
    assert_mentions(asked.lines().find(|line| line.contains("[y/N]")).unwrap_or_default(), &[CLUSTER]);
    Ok(())
}

#[tokio::test]
async fn a_data_disk_that_would_go_with_the_vm_holds_it_until_the_printed_change_is_made() -> Result<()> {
    let lab = support::start().await?;
    let disks = |option| json!({ "properties": { "storageProfile": { "dataDisks": [{ "lun": 0 }, { "lun": 3, "deleteOption": option }] } } });
    let deleted_with_vm = disks("Delete");
    let worker =
        lab.worker("default-disks").draining().vm(move |vm: &mut Vm| vm.patch = deleted_with_vm).create().await?;

    let held = finding(&lab.guard(&["status"]), "stalled-termination", &worker.claim).await?;
    let id = names::vm_id(&worker.vm).to_lowercase();
    let expected = format!("az vm update --ids {id} --set 'storageprofile.datadisks[1].deleteoption=detach'");
    assert_eq!((&held["state"], commands(&held).concat().to_lowercase()), (&json!("held"), expected));
    assert_mentions(&lab.guard(&["status"]).run().await?.stdout, &["data disk"]);

    lab.azure.state().vms.get_mut(&worker.vm).unwrap().patch = disks("Detach");
    sweep_away(&lab, &lab.reaper(), &[&worker]).await.map(drop)
}

#[tokio::test]
async fn an_old_node_that_nobody_drains_gets_no_forced_drain_and_no_delete_under_its_pods() -> Result<()> {
    let lab = support::start().await?;
    let worker = lab.worker("default-noclm").launched_ago(minutes(600)).without_claim().create().await?;
    lab.pod("web", &worker.node).under_budget().create().await?;

    let found = finding(&lab.guard(&["status"]), "unclaimed-node", &worker.vm).await?;

    assert_eq!(
        commands(&found),
        ["kubectl describe poddisruptionbudget -n default web", "kubectl cordon aks-default-noclm"]
    );
    Ok(())
}
