//! When Azure refuses our deletes, every action through Kubernetes still works, and the reaper does not keep retrying.

use anyhow::Result;
use lab::azure::{Failure, REAPER, Role, names};
use lab::{Kind, Lab};

use crate::support::{
    self, assert_mentions, azure_deletes, leak_nic, minutes, orphan, stuck, sweep_away, sweep_without_effect,
};

async fn only_kubernetes_is_acted_on(lab: &Lab, refusal: &str) -> Result<()> {
    let _gate = lab.start_gate().await?;
    let stuck = stuck(lab, "default-stuck").await?;
    let ghost = lab.worker("default-ghost").without_vm().create().await?;
    let failed = lab.worker("default-faild").unregistered().launched_ago(minutes(5));
    let failed = failed.vm(|vm| vm.set_failed(Failure::allocation())).create().await?;
    let orphan = orphan(lab, "default-orphn").await?;
    let nics: Vec<_> = (0..20).map(|index| leak_nic(lab, &format!("default-nic{index:02}"))).collect();
    // With no back-off, only the hour's wait after a refusal keeps each sweep from repeating every delete.
    let reaper = lab.reaper().flag("--backoff", "0s");

    sweep_away(lab, &reaper, &[&stuck, &ghost]).await?;
    reaper.sweep_thoroughly().await?;
    assert!(lab.kube.get(Kind::Claim, &failed.claim).await?.is_deleting());

    let sweep = sweep_without_effect(lab, &reaper).await?;
    assert!(azure_deletes(lab).len() < nics.len(), "each NIC was tried, although one refusal applies to all of them");
    for (rule, name) in [("orphan-nic", &nics[19]), ("orphan-vm", &orphan.vm), ("stalled-termination", &failed.claim)] {
        assert_mentions(&sweep.finding(rule, name)?.message, &[refusal]);
    }

    // We have deleted the NodeClaim, so a working Karpenter can do the rest.
    lab.karpenter.start();
    lab.until_gone(Kind::Claim, &failed.claim).await
}

#[tokio::test]
async fn with_read_only_rights_only_kubernetes_is_acted_on() -> Result<()> {
    let lab = support::start().await?;
    lab.azure.state().identity(REAPER).role = Role::reader();
    only_kubernetes_is_acted_on(&lab, "AuthorizationFailed").await
}

#[tokio::test]
async fn under_a_deny_assignment_only_kubernetes_is_acted_on() -> Result<()> {
    let lab = support::start().await?;
    lab.azure.state().deny_assignment = true;
    only_kubernetes_is_acted_on(&lab, "DenyAssignment").await
}

#[tokio::test]
async fn a_lock_is_named_tried_once_and_holds_up_nothing_else() -> Result<()> {
    let lab = support::start().await?;
    let (locked, free) = (leak_nic(&lab, "default-a0ckd"), leak_nic(&lab, "default-freed"));
    lab.azure.state().locks.push(names::nic_id(&locked));
    let reaper = lab.reaper().flag("--backoff", "0s");

    reaper.sweep_until("the free NIC is gone", async |_| Ok(!lab.azure.state().nics.contains(&free))).await?;

    let sweep = sweep_without_effect(&lab, &reaper).await?;
    assert_mentions(&sweep.finding("orphan-nic", &locked)?.message, &["ScopeLocked"]);
    assert_eq!(azure_deletes(&lab).len(), 2);
    Ok(())
}
