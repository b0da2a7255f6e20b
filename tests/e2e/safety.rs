//! The safety checks of every sweep: complete evidence, the right cluster, the Lease, the confirmation and Events.

use std::collections::BTreeSet;

use anyhow::Result;
use jiff::Timestamp;
use lab::azure::{Calls, Fault, Op, Vm, names};
use lab::guard::USER;
use lab::{Kind, Lab, NAMESPACE, SYSTEM_NODE, Worker};
use serde_json::json;

use crate::support::{self, assert_mentions, azure_deletes, failed_create, leak_nic, orphan, stuck, sweep_away};

const LEASE: &str = "nodeclaim-guard-reaper";

#[tokio::test]
async fn nothing_is_acted_on_at_first_sight_or_within_its_grace_period() -> Result<()> {
    let lab = support::start().await?;
    let stuck = stuck(&lab, "default-stuck").await?;

    assert!(lab.reaper().sweep().await?.has("stuck-finalizer", &stuck.claim, "waiting"));
    let sweep = lab.reaper().flag("--grace", "1h").sweep_thoroughly().await?;

    let finding = sweep.finding("stuck-finalizer", &stuck.claim)?;
    assert_eq!((finding.state.as_str(), finding.kind.as_str()), ("waiting", "NodeClaim"));
    assert_eq!(finding.node_pool.as_deref(), Some("default"));
    assert_eq!(finding.due_at.unwrap().duration_since(finding.first_seen.unwrap()).as_mins(), 60);
    assert!(lab.kube.exists(Kind::Claim, &stuck.claim).await?);
    Ok(())
}

#[tokio::test]
async fn a_rule_whose_list_is_cut_off_does_not_act_while_the_others_go_on() -> Result<()> {
    let lab = support::start().await?;
    let stuck = stuck(&lab, "default-stuck").await?;
    leak_nic(&lab, "default-leakd");
    lab.reaper().sweep().await?;
    lab.azure.inject(Calls::guard().op(Op::ListVms), Fault::CutOff);

    let sweep = lab.reaper().sweep_thoroughly().await?;

    assert!(sweep.code == 1 && !sweep.complete, "{sweep:#?}");
    assert!(lab.kube.is_gone(Kind::Claim, &stuck.claim).await? && azure_deletes(&lab).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_vm_list_that_is_silently_empty_proves_nothing() -> Result<()> {
    let lab = support::start().await?;
    lab.worker("default-alive").heartbeat(lab::Heartbeat::Dead).create().await?;
    let leaving = lab.worker("default-leave").heartbeat(lab::Heartbeat::Dead).draining().create().await?;
    lab.pod("database", &leaving.node).create().await?;
    lab.azure.inject(Calls::guard().op(Op::ListVms), Fault::json(200, &json!({ "value": [] })));

    lab.reaper().sweep_thoroughly().await?;

    assert!(
        lab.kube.is_live(Kind::Claim, "default-alive").await? && lab.kube.exists(Kind::Claim, &leaving.claim).await?
    );
    assert!(azure_deletes(&lab).is_empty());
    Ok(())
}

#[tokio::test]
async fn the_wrong_cluster_is_refused() -> Result<()> {
    let lab = support::start().await?;
    // Seen from another cluster, every VM of ours lacks a NodeClaim.
    orphan(&lab, "default-alive").await?;
    lab.kube.delete(Kind::Node, SYSTEM_NODE).await?;
    let elsewhere = names::provider_id(&names::vm_id("aks-staging-abcde")).replace("mc_lab_prod", "mc_lab_staging");
    lab.kube
        .create(Kind::Node, json!({ "metadata": { "name": "other" }, "spec": { "providerID": elsewhere } }))
        .await?;

    for _ in 0..3 {
        let output = lab.reaper().run().await?;
        assert_eq!(output.code, 2, "{output}");
        assert_mentions(&output.to_string(), &["[WrongCluster]", names::NODE_GROUP]);
    }
    assert!(azure_deletes(&lab).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_missing_crd_is_an_error_and_not_an_empty_list() -> Result<()> {
    let lab = support::builder().fresh().start().await?;
    orphan(&lab, "default-orphn").await?;
    lab.reaper().sweep().await?;

    lab.kube.delete(Kind::Crd, "nodeclaims.karpenter.sh").await?;
    lab.until("NodeClaims are not served", async || Ok(lab.kube.list(Kind::Claim).await.is_err())).await?;

    for _ in 0..2 {
        let output = lab.reaper().run().await?;
        assert_ne!(output.code, 0, "{output}");
        assert_mentions(&output.to_string(), &["[CrdMissing]"]);
    }
    assert!(azure_deletes(&lab).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_reaper_does_nothing_while_another_holds_the_lease_and_gives_its_own_back() -> Result<()> {
    let lab = support::start().await?;
    let leases = lab.kube.within(NAMESPACE);
    let stuck = stuck(&lab, "default-stuck").await?;
    lab.reaper().sweep().await?;
    assert_eq!(leases.get(Kind::Lease, LEASE).await?.text("/spec/holderIdentity"), "");

    let now = format!("{:.6}", Timestamp::now());
    let held =
        json!({ "spec": { "holderIdentity": "another-reaper", "leaseDurationSeconds": 3600, "renewTime": now } });
    leases.patch(Kind::Lease, LEASE, held).await?;
    let output = lab.reaper().run().await?;
    assert_eq!(output.code, 1, "{output}");
    assert_mentions(&output.to_string(), &["another-reaper"]);
    assert!(lab.kube.exists(Kind::Claim, &stuck.claim).await?);

    // Its holder has died.
    leases.patch(Kind::Lease, LEASE, json!({ "spec": { "leaseDurationSeconds": 1 } })).await?;
    sweep_away(&lab, &lab.reaper(), &[&stuck]).await.map(drop)
}

#[tokio::test]
async fn two_reapers_at_once_delete_once() -> Result<()> {
    let lab = support::start().await?;
    let nic = leak_nic(&lab, "default-leakd");
    let reaper = lab.reaper();

    let collect = || reaper.sweep_until("the NIC is gone", async |_| Ok(!lab.azure.state().nics.contains(&nic)));
    tokio::try_join!(collect(), collect())?;

    assert_eq!(azure_deletes(&lab).len(), 1);
    Ok(())
}

#[tokio::test]
async fn every_action_leaves_an_event_and_a_log_line() -> Result<()> {
    let lab = support::start().await?;
    let failed = failed_create(&lab, "default-faild").await?;
    let nic = leak_nic(&lab, "default-leakd");

    sweep_away(&lab, &lab.reaper().flag("--log-format", "json"), &[&failed]).await?;

    let events = lab.kube.list(Kind::Event).await?;
    let log: String = lab.logs().iter().map(|log| log.stderr()).collect();
    for (reason, rule, namespace, evidence) in [
        ("FailedCreate", "failed-create", "default", "AllocationFailed"),
        ("StalledTermination", "stalled-termination", "default", failed.vm.as_str()),
        ("StuckFinalizer", "stuck-finalizer", "default", "404"),
        ("OrphanNic", "orphan-nic", NAMESPACE, nic.as_str()),
    ] {
        let event = events.iter().find(|event| event.text("/reason") == reason).expect(reason);
        assert_eq!(event.text("/metadata/namespace"), namespace);
        assert_mentions(event.text("/message"), &[evidence]);
        let line = log
            .lines()
            .find(|line| line.contains(rule) && line.to_lowercase().contains(&evidence.to_lowercase()))
            .expect(rule);
        assert!(serde_json::from_str::<serde_json::Value>(line)?.is_object());
    }
    Ok(())
}

#[tokio::test]
async fn observe_mode_is_the_default_and_writes_only_its_own_objects() -> Result<()> {
    let lab = support::start().await?;
    let stuck = stuck(&lab, "default-stuck").await?;
    let nic = leak_nic(&lab, "default-leakd");
    let observer = lab.reaper().without_flag("--mode");

    let sweep = observer.sweep_thoroughly().await?;
    let table = observer.without_flag("-o").run().await?.success()?;

    assert!(sweep.has("stuck-finalizer", &stuck.claim, "due") && sweep.has("orphan-nic", &nic, "due"), "{sweep:#?}");
    assert_mentions(&table.stdout, &["stuck-finalizer", &stuck.claim, "orphan-nic", &nic]);
    assert!(azure_deletes(&lab).is_empty());
    let writes = lab.control_plane().audit_log()?.into_iter().filter(|event| event.user == USER && event.is_write());
    assert_eq!(
        BTreeSet::from_iter(writes.map(|event| event.resource)),
        ["configmaps", "leases"].map(Into::into).into()
    );
    Ok(())
}

/// Sweeps twice. In the second sweep, which would act, `change` happens after the cluster was listed, while Azure's
/// answer about the worker's VM is on its way.
async fn change_at_the_last_moment(lab: &Lab, worker: &Worker, change: impl AsyncFnOnce() -> Result<()>) -> Result<()> {
    let observer = lab.reaper().flag("--mode", "observe");
    observer
        .sweep_until("an action is due", async |sweep| Ok(sweep.findings.iter().any(|it| it.state == "due")))
        .await?;

    let answer = lab.azure.inject(Calls::guard().op(Op::GetVm).named(&worker.vm).times(1), Fault::HoldAnswer);
    let mut sweep = lab.reaper().flag("--azure-timeout", "1m").spawn()?;
    answer.reached().await?;
    change().await?;
    answer.lift();
    sweep.wait().await.map(drop)
}

async fn join(lab: &Lab, worker: &Worker) -> Result<()> {
    let node = json!({ "metadata": { "name": worker.node }, "spec": { "providerID": worker.provider_id } });
    lab.kube.create(Kind::Node, node).await.map(drop)
}

#[tokio::test]
async fn the_confirmation_spares_a_node_claim_whose_node_joins_at_the_last_moment() -> Result<()> {
    let lab = support::start().await?;
    let worker = failed_create(&lab, "default-late1").await?;

    change_at_the_last_moment(&lab, &worker, async || join(&lab, &worker).await).await?;

    assert!(lab.kube.is_live(Kind::Claim, &worker.claim).await?);
    Ok(())
}

#[tokio::test]
async fn the_confirmation_spares_a_vm_that_gets_a_pod_at_the_last_moment() -> Result<()> {
    let lab = support::start().await?;
    let worker = lab.worker("default-late2").draining().create().await?;

    change_at_the_last_moment(&lab, &worker, async || lab.pod("tolerant", &worker.node).create().await).await?;

    assert!(azure_deletes(&lab).is_empty());
    Ok(())
}

#[tokio::test]
async fn the_confirmation_spares_a_new_node_claim_of_the_same_name() -> Result<()> {
    let lab = support::start().await?;
    let worker = lab.worker("default-again").without_vm().without_node().deleting().create().await?;

    change_at_the_last_moment(&lab, &worker, async || {
        lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await?;
        lab.worker(&worker.claim).create().await.map(drop)
    })
    .await?;

    let claim = lab.kube.get(Kind::Claim, &worker.claim).await?;
    assert!(claim.has_karpenter_finalizer() && !claim.is_deleting());
    Ok(())
}

#[tokio::test]
async fn the_confirmation_spares_a_new_vm_of_the_same_name() -> Result<()> {
    let lab = support::start().await?;
    let worker = orphan(&lab, "default-again").await?;
    lab.reaper().flag("--mode", "observe").sweep_thoroughly().await?;

    let list = lab.azure.inject(Calls::guard().op(Op::ListVms).times(1), Fault::HoldAnswer);
    let mut sweep = lab.reaper().flag("--azure-timeout", "1m").spawn()?;
    list.reached().await?;
    lab.azure.state().add_vm(Vm::new(&worker.vm, names::karpenter_tags(Some("default"))));
    list.lift();
    sweep.wait().await?;

    assert!(azure_deletes(&lab).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_node_claim_that_freezes_scale_up_is_released_before_older_ones() -> Result<()> {
    let lab = support::start().await?;
    for index in 0..16 {
        lab.worker(&format!("default-old{index:02}")).without_vm().without_node().deleting().create().await?;
    }
    let reaper = lab.reaper().flag("--azure-timeout", "60s");
    reaper.clone().flag("--mode", "observe").sweep().await?;
    let frozen = lab.worker("default-zzzzz").unlaunched().deleting().create().await?;
    reaper.clone().flag("--mode", "observe").sweep().await?;

    // The confirmation of each older NodeClaim now hangs. If they ran first, they would use every concurrent slot.
    let hang = |index| Calls::guard().op(Op::GetVm).named(&format!("aks-default-old{index:02}")).after(1);
    let _slow: Vec<_> = (0..16).map(|index| lab.azure.inject(hang(index), Fault::Hang)).collect();
    let _sweep = reaper.spawn()?;

    lab.until_gone(Kind::Claim, &frozen.claim).await?;
    assert_eq!(lab.kube.list(Kind::Claim).await?.len(), 16);
    Ok(())
}
