//! Helpers that most tests use.

use std::time::Duration;

use anyhow::Result;
use lab::azure::{Call, Calls, Failure, Nic, names};
use lab::cluster::{Answer, Refusal};
use lab::guard::{Guard, Sweep};
use lab::{Kind, Lab, LabBuilder, Object, Worker};
use serde_json::{Value, json};

pub fn builder() -> LabBuilder {
    Lab::builder(env!("CARGO_BIN_EXE_nodeclaim-guard"))
}

pub async fn start() -> Result<Lab> {
    builder().start().await
}

/// A NodeClaim that is not deleting and has `condition`, if there is one.
pub async fn claim_that_is(lab: &Lab, condition: &str) -> Result<Option<Worker>> {
    let fits = |claim: &Object| claim.is(condition) && !claim.is_deleting();
    let claim = lab.kube.list(Kind::Claim).await?.into_iter().find(fits);
    Ok(claim.map(|claim| Worker::named(claim.name(), lab.karpenter.settings().mode)))
}

/// Asks Karpenter for one node of the NodePool `default`, and waits until a NodeClaim has `condition`.
pub async fn provision_until(lab: &Lab, condition: &str) -> Result<Worker> {
    lab.karpenter.demand("default", 1);
    lab.until_some(&format!("a NodeClaim is {condition}"), async || claim_that_is(lab, condition).await).await
}

/// Whether nothing is left of `worker`, in the cluster or in Azure.
pub async fn has_vanished(lab: &Lab, worker: &Worker) -> Result<bool> {
    let is_part = |resource: &String| {
        let name = resource.split_once('/').map(|(_, name)| name);
        name == Some(&worker.vm) || name == worker.machine.as_deref()
    };
    let in_azure = lab.azure.state().inventory().iter().any(is_part);
    Ok(!in_azure
        && lab.kube.is_gone(Kind::Claim, &worker.claim).await?
        && lab.kube.is_gone(Kind::Node, &worker.node).await?)
}

/// Seeds a NIC that this cluster's Karpenter made for `claim` and left behind. Returns its name.
pub fn leak_nic(lab: &Lab, claim: &str) -> String {
    let name = names::direct_vm_name(claim);
    lab.azure.state().nics.insert(Nic::new(&name, names::karpenter_tags(claim.rsplit_once('-').map(|(pool, _)| pool))));
    name
}

/// Seeds a running VM, and in a Machine mode its Machine, with neither NodeClaim nor Node.
pub async fn orphan(lab: &Lab, claim: &str) -> Result<Worker> {
    lab.worker(claim).without_claim().without_node().create().await
}

/// Seeds a deleting NodeClaim and Node whose VM is gone.
pub async fn stuck(lab: &Lab, claim: &str) -> Result<Worker> {
    lab.worker(claim).without_vm().without_machine().draining().create().await
}

/// Seeds a NodeClaim whose VM failed before any Node joined.
pub async fn failed_create(lab: &Lab, claim: &str) -> Result<Worker> {
    lab.worker(claim).unregistered().vm(|vm| vm.set_failed(Failure::allocation())).create().await
}

/// Sweeps until nothing is left of `workers`.
pub async fn sweep_away(lab: &Lab, reaper: &Guard<'_>, workers: &[&Worker]) -> Result<Sweep> {
    let all_gone = async |_: &Sweep| {
        let vanished = futures::future::try_join_all(workers.iter().map(|worker| has_vanished(lab, worker))).await?;
        Ok(!vanished.contains(&false))
    };
    reaper.sweep_until(&format!("nothing is left of {workers:?}"), all_gone).await
}

/// The deletes that the product has sent to Azure, whether or not they succeeded.
pub fn azure_deletes(lab: &Lab) -> Vec<Call> {
    lab.azure.calls(&Calls::guard().deletes())
}

/// Returns the message of the gate's denial. Fails if `result` is not a denial.
pub fn denial(result: Result<Answer>) -> Result<String> {
    let refusal = Refusal::of(result)?;
    anyhow::ensure!(refusal.code == 403 && refusal.message.contains("denied the request"), "not a denial: {refusal}");
    Ok(refusal.message)
}

/// Asserts that `text` has each of `parts`, in any letter case.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.to_lowercase().contains(&part.to_lowercase()), "{part:?} is not in: {text}");
    }
}

pub const fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

/// The patch that puts one annotation on an object.
pub fn annotated(key: &str, value: &str) -> Value {
    json!({ "metadata": { "annotations": { key: value } } })
}

/// Sweeps thoroughly, and asserts that no NodeClaim, Node or Azure resource was touched. Returns the last sweep.
pub async fn sweep_without_effect(lab: &Lab, reaper: &Guard<'_>) -> Result<Sweep> {
    let snapshot = async || {
        let objects = [lab.kube.list(Kind::Claim).await?, lab.kube.list(Kind::Node).await?].concat();
        let state = |it: &Object| format!("{} deleting={} {:?}", it.name(), it.is_deleting(), it.finalizers());
        anyhow::Ok((objects.iter().map(state).collect::<Vec<_>>(), azure_deletes(lab).len()))
    };
    let before = snapshot().await?;
    let sweep = reaper.sweep_thoroughly().await?;
    assert_eq!(snapshot().await?, before, "{sweep:#?}");
    Ok(sweep)
}
