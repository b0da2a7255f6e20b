//! How the gate treats a script that removes many finalizers in parallel, and Karpenter's routine clean-up.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use lab::guard::Registration;
use lab::{Heartbeat, Kind, Mode};

use crate::support::{self, denial};

#[tokio::test]
async fn the_gates_own_rate_limit_lets_no_ready_node_through_and_holds_no_dead_one() -> Result<()> {
    let lab = support::start().await?;
    // At this share the gate has 25 reads, and then 25 a minute.
    let gate = lab.gate()?.flag("--azure-share", "1").flag("--on-unknown", "allow");
    let _gate = gate.install(Registration::Enforcing).await?;
    let seed = |number| lab.worker(&format!("default-n{number:04}")).heartbeat(Heartbeat::NoLease).create();
    let ready: Vec<_> = stream::iter(0..40).map(seed).buffered(8).try_collect().await?;
    let dead = lab.worker("default-deadn").without_vm().create().await?;

    let strips = ready.iter().map(|worker| lab.kube.strip_finalizers(Kind::Node, &worker.node));
    for result in futures::future::join_all(strips).await {
        denial(result)?;
    }

    lab.kube.strip_finalizers(Kind::Node, &dead.node).await?;
    let strips = ready.iter().map(|worker| lab.kube.strip_finalizers(Kind::Claim, &worker.claim));
    for result in futures::future::join_all(strips).await {
        denial(result)?;
    }
    Ok(())
}

#[tokio::test]
async fn a_vm_that_karpenter_has_deleted_needs_no_settling_and_one_that_does_fires_no_alert() -> Result<()> {
    let lab = support::start().await?;
    let gate = lab.start_gate().await?;
    let failed =
        |claim: &str, mode| lab.worker(claim).mode(mode).unregistered().without_vm().without_machine().deleting();
    for (number, mode) in Mode::ALL.into_iter().enumerate() {
        let worker = failed(&format!("default-fail{number}"), mode).condition("InstanceTerminating").create().await?;
        lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await?;
    }

    let young = failed("default-young", Mode::Scriptless).create().await?;
    denial(lab.kube.strip_finalizers(Kind::Claim, &young.claim).await)?;

    let metrics = gate.metrics().await?;
    let verdicts = |reason| metrics.sum("nodeclaim_guard_gate_verdicts_total", &[("reason", reason)]);
    assert_eq!(["vm_gone", "settling", "unknown"].map(verdicts), [4.0, 1.0, 0.0]);
    Ok(())
}
