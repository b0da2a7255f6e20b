//! The five main incidents, with the gate in enforce mode. Karpenter runs only in the tests that start it.

use std::time::Duration;

use anyhow::Result;
use lab::azure::{Calls, Create, Failure, Op};
use lab::cluster::FINALIZER;
use lab::guard::Guard;
use lab::{Kind, Lab, Mode, Worker};
use serde_json::json;

use crate::support::{self, assert_mentions, azure_deletes, claim_that_is, has_vanished, provision_until, sweep_away};

/// Sweeps until nothing is left of `worker`, and waits until Karpenter has replaced it.
async fn sweep_until_replaced(lab: &Lab, reaper: &Guard<'_>, worker: &Worker) -> Result<()> {
    sweep_away(lab, reaper, &[worker]).await?;
    let replaced = async || Ok(claim_that_is(lab, "Registered").await?.is_some() && lab.karpenter.pollers() == 0);
    lab.until("another node has registered, and no poller is left", replaced).await
}

async fn hanging_create(lab: &Lab) -> Result<Worker> {
    lab.azure.state().next_creates.push_back(Create::Hangs);
    let worker = provision_until(lab, "Launched").await?;
    lab.until("Karpenter polls", async || Ok(lab.karpenter.pollers() == 1)).await?;
    Ok(worker)
}

#[tokio::test]
async fn a_karpenter_that_releases_early_is_held_until_the_vm_is_really_gone() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let worker = lab.worker("default-early").deleting().create().await?;
    lab.karpenter.settings().releases_early = true;

    lab.karpenter.start();
    let denied = async || Ok(lab.karpenter.errors().iter().any(|error| error.contains("denied the request")));
    lab.until("the gate denies Karpenter", denied).await?;

    assert!(lab.kube.exists(Kind::Node, &worker.node).await? && lab.azure.state().vms.contains(&worker.vm));
    sweep_away(&lab, &lab.reaper(), &[&worker]).await.map(drop)
}

#[tokio::test]
async fn a_node_claim_that_karpenter_leaves_terminating_is_released_once_its_vm_is_gone() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    lab.azure.state().behaviour.not_found_code = "NotFound";
    lab.karpenter.settings().knows_one_not_found_code = true;
    let worker = lab.worker("default-stuck").deleting().create().await?;

    lab.karpenter.start();
    let stuck = async || Ok(lab.karpenter.errors().iter().any(|error| error.contains("404 NotFound")));
    lab.until("Karpenter is stuck on the 404", stuck).await?;

    sweep_away(&lab, &lab.reaper(), &[&worker]).await?;
    assert!(azure_deletes(&lab).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_release_leaves_other_finalizers_and_needs_no_webhook() -> Result<()> {
    let lab = support::start().await?;
    drop(lab.start_gate().await?);
    let finalizers = json!({ "metadata": { "finalizers": ["example.com/before", FINALIZER, "example.com/after"] } });
    let worker = lab.worker("default-share").without_vm().claim(finalizers).deleting().create().await?;

    let released = async |_: &_| Ok(!lab.kube.get(Kind::Claim, &worker.claim).await?.has_karpenter_finalizer());
    lab.reaper().sweep_until("the NodeClaim is released", released).await?;

    assert_eq!(
        lab.kube.get(Kind::Claim, &worker.claim).await?.finalizers(),
        ["example.com/before", "example.com/after"]
    );
    assert!(lab.kube.is_gone(Kind::Node, &worker.node).await?);
    Ok(())
}

#[tokio::test]
async fn a_blocked_drain_is_left_alone_however_old() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let month = Duration::from_secs(30 * 24 * 3600);
    let old = |claim| lab.worker(claim).launched_ago(month).draining().create();
    let (under_pdb, pinned, volume) =
        (old("default-budgt").await?, old("default-pinnd").await?, old("default-volum").await?);
    lab.pod("database", &under_pdb.node).under_budget().create().await?;
    lab.pod("training", &pinned.node).do_not_disrupt().create().await?;
    lab.kube.attach_volume("pvc-data", &volume.node).await?;
    lab.karpenter.start();

    let sweep = lab.reaper().sweep_thoroughly().await?;

    for (worker, obstacle) in [(&under_pdb, "database"), (&pinned, "training"), (&volume, "pvc-data")] {
        assert_mentions(&sweep.finding("blocked-drain", &worker.claim)?.message, &[obstacle]);
        assert!(lab.kube.get(Kind::Claim, &worker.claim).await?.has_karpenter_finalizer());
        assert!(lab.kube.get(Kind::Node, &worker.node).await?.has_karpenter_finalizer());
    }
    assert_eq!(lab.kube.list(Kind::Pod).await?.len(), 2);
    assert!(azure_deletes(&lab).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_create_abandoned_by_a_restart_is_replaced_and_the_node_arrives() -> Result<()> {
    let lab = support::builder().mode(Mode::BootstrappingClient).start().await?;
    let _gate = lab.start_gate().await?;
    let worker = hanging_create(&lab).await?;

    lab.karpenter.restart();
    lab.azure.state().end_create(&worker.vm, None);

    let reaper = lab.reaper();
    reaper.sweep().await?.finding("abandoned-create", &worker.claim)?;
    sweep_until_replaced(&lab, &reaper, &worker).await
}

#[tokio::test]
async fn a_create_that_fails_unseen_after_a_restart_is_replaced() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let _gate = lab.start_gate().await?;
    let worker = hanging_create(&lab).await?;

    lab.karpenter.restart();
    lab.azure.state().end_create(&worker.vm, Some(Failure::allocation()));

    let reaper = lab.reaper();
    assert_mentions(&reaper.sweep().await?.finding("failed-create", &worker.claim)?.message, &["AllocationFailed"]);
    sweep_until_replaced(&lab, &reaper, &worker).await
}

#[tokio::test]
async fn a_slow_but_healthy_create_is_left_alone() -> Result<()> {
    let lab = support::builder().mode(Mode::BootstrappingClient).start().await?;
    let _gate = lab.start_gate().await?;
    let worker = hanging_create(&lab).await?;

    let sweep = lab.reaper().sweep_thoroughly().await?;
    assert!(sweep.complete && sweep.findings.is_empty(), "{sweep:#?}");

    lab.azure.state().end_create(&worker.vm, None);
    assert_eq!(provision_until(&lab, "Registered").await?.claim, worker.claim);
    Ok(())
}

#[tokio::test]
async fn a_create_that_never_ends_is_gone_after_its_timeout_and_so_is_its_poller() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let worker = hanging_create(&lab).await?;

    // Only this NodeClaim gets the short timeout, so that its replacement cannot time out too on a slow machine.
    lab.kube.annotate(Kind::Claim, &worker.claim, "nodeclaim-guard/create-timeout", "2s").await?;

    sweep_until_replaced(&lab, &lab.reaper(), &worker).await
}

#[tokio::test]
async fn a_create_that_never_ends_is_gone_with_karpenter_stopped_for_good() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let worker = hanging_create(&lab).await?;

    lab.karpenter.stop();

    sweep_away(&lab, &lab.reaper().flag("--create-timeout", "2s"), &[&worker]).await?;
    assert_eq!(lab.azure.state().inventory(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_launch_that_hangs_on_its_nic_stops_freezing_scale_up() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    lab.azure.state().next_creates.push_back(Create::NicHangs);
    lab.karpenter.demand("default", 1);
    lab.until("Karpenter polls the NIC", async || Ok(lab.karpenter.pollers() == 1)).await?;
    let worker = Worker::named(lab.kube.list(Kind::Claim).await?[0].name(), Mode::Scriptless);

    let impatient = lab.reaper().flag("--launch-timeout", "2s");
    impatient
        .sweep_until("the NodeClaim is gone", async |_| lab.kube.is_gone(Kind::Claim, &worker.claim).await)
        .await?;

    sweep_until_replaced(&lab, &lab.reaper(), &worker).await
}

#[tokio::test]
async fn a_nic_reserved_for_a_failed_vm_is_collected_when_the_reservation_ends() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    lab.azure.state().behaviour.nic_reservation = Duration::from_secs(8);
    lab.azure.state().next_creates.push_back(Create::Refused);

    // The refused NodeClaim was deleted and replaced while its NIC still existed.
    let replacement = provision_until(&lab, "Registered").await?;
    let nic = lab.azure.state().nics.names().into_iter().find(|nic| *nic != replacement.vm).unwrap();
    let refused = Worker::named(nic.trim_start_matches("aks-"), Mode::Scriptless);
    assert!(lab.kube.is_gone(Kind::Claim, &refused.claim).await?);

    sweep_away(&lab, &lab.reaper(), &[&refused]).await?;

    let deletes = lab.azure.calls(&Calls::guard().op(Op::DeleteNic));
    assert!(deletes.iter().filter(|call| call.status == Some(400)).count() <= 1, "{deletes:#?}");
    assert!(!has_vanished(&lab, &replacement).await?);
    Ok(())
}
