//! Why a node that has joined does not work, and volumes that a vanished Node still holds.

use std::time::Duration;

use super::{Diagnosis, Inputs, pools::SETTLES_WITHIN, remedies};
use crate::{
    facts::{Facts, RelatedNames},
    model::{
        cluster::NodeClaim, command::Command, id::Name, reason::ReasonCode, rule::Rule, symptoms::WaitsFor,
        workload::Attachment,
    },
    rules::finding::Finding,
};

/// A reboot takes less.
const DOWN_AFTER: Duration = Duration::from_mins(5);
/// Kubernetes detaches a dead Node's volumes by force after 6 minutes.
const DETACHED_WITHIN: Duration = Duration::from_mins(8);

const REMOVE_ATTACHMENT: &str =
    "Once Azure shows the disk as Unattached, remove the VolumeAttachment. Keep the volume.";
const CHECK_DISK: &str = "First check that Azure shows the disk as Unattached.";

pub fn causes(inputs: Inputs<'_>) -> Vec<Diagnosis> {
    let Inputs { facts, findings, symptoms, .. } = inputs;
    let uninitialized = findings.iter().filter_map(|finding| not_initialized(finding, facts));
    let down = facts.cluster.claims().filter_map(|claim| down(claim, facts));
    let mut starting = symptoms.pods.iter().filter(|pod| pod.waits_for == WaitsFor::Containers && pod.has_volumes);
    let a_pod_waits = starting.any(|pod| facts.age(pod.since) >= DETACHED_WITHIN);
    uninitialized
        .chain(down)
        .chain(symptoms.attachments.iter().filter_map(|it| stale(it, a_pod_waits, facts)))
        .collect()
}

fn not_initialized(finding: &Finding, facts: &Facts<'_>) -> Option<Diagnosis> {
    let claim = facts.cluster.claim(&finding.subject.name).filter(|_| finding.rule == Rule::UninitializedNode)?;
    let (why, since, node) = (claim.initialization_error.as_ref()?, claim.registered?, claim.node_name.as_ref()?);
    let remedy = if why.contains("Taint") {
        "Fix the controller or DaemonSet that should remove this taint."
    } else if why.contains("Resource") {
        "Fix the device plugin that should register this resource. Its DaemonSet must tolerate the Node's taints."
    } else {
        "The Node's conditions say why it is not ready."
    };
    let summary = format!("Node {node} joined {} ago, and is still not initialized", facts.ago(since));
    let cause = Diagnosis::new(ReasonCode::NodeNotInitialized, ("NodeClaim", &claim.meta.name), since, summary);
    let pods = Command::kubectl(&["get", "pods", "-A", "--field-selector", &format!("spec.nodeName={node}")]);
    let cause = cause
        .detail(format!("Karpenter says: {why}"))
        .remedy(remedy, [Command::kubectl(&["describe", "node", node]), pods]);
    // A new node would wait for the same taint or resource, but may well become ready.
    let overrules = (why.contains("Taint") || why.contains("Resource")).then(|| finding.key()).into_iter().collect();
    Some(Diagnosis { pool: claim.meta.pool.clone(), effects: [finding.key()].into(), overrules, ..cause })
}

/// The rules report a node whose VM is gone or stopped, and one that is deleting.
fn down<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Option<Diagnosis> {
    claim.initialized.filter(|_| !claim.meta.is_deleting())?;
    let node = match claim.node_name.as_ref().and_then(|name| facts.cluster.node(name)) {
        Some(node) => node,
        None => *facts.cluster.nodes_of(&RelatedNames::of_claim(claim)).first()?,
    };
    // A Ready Node whose heartbeat looks old has a clock that is behind.
    let (condition, name) = (node.not_ready.as_deref()?, node.meta.name.as_str());
    let describe = node.meta.kubectl("describe");
    let cause = if facts.any_live(&[node]).ok()? {
        let summary = format!("Node {name} has not been ready for {}", facts.ago(condition.since));
        Diagnosis::new(ReasonCode::NodeNotReady, ("Node", name), condition.since, summary)
            .detail(format!("Its kubelet runs, and reports {condition}"))
            .remedy("Fix what the kubelet reports, or drain and delete the Node.", [describe])
    } else {
        let vm = facts.vm_of(claim).ok()?.existing().filter(|vm| !vm.is_stopped() && !vm.state.is("Deleting"))?;
        let since = facts.heartbeat(node).ok()?.unwrap_or(condition.since);
        let summary = format!("The kubelet of Node {name} has been silent for {}", facts.ago(since));
        let restart = Command::az(&["vm", "restart", "--ids", &remedies::vm_id(claim, facts)?]);
        let restart = restart.last_resort("This stops the pods that may still run on the VM.");
        Diagnosis::new(ReasonCode::KubeletSilent, ("Node", name), since, summary)
            .detail(format!("Its VM is {}, so its pods may still run, and nothing deletes the VM", vm.condition()))
            .remedy(
                "Read the VM's boot log, and then restart the VM.",
                [describe].into_iter().chain(remedies::boot_log(claim, facts)).chain([restart]),
            )
    };
    (facts.age(cause.since) >= DOWN_AFTER).then(|| Diagnosis { pool: claim.meta.pool.clone(), ..cause })
}

fn stale(attachment: &Attachment, a_pod_waits: bool, facts: &Facts<'_>) -> Option<Diagnosis> {
    let Attachment { name, node, volume, created, deleting_since, detach_error } = attachment;
    if facts.cluster.node(node).is_some() {
        return None;
    }
    // Nothing records when the Node went. If no detach has begun, a pod that waits for volumes shows that it was long ago.
    let never_began = a_pod_waits && facts.age(*created) >= DETACHED_WITHIN;
    let is_stuck = deleting_since.map_or(never_began, |since| facts.age(since) >= SETTLES_WITHIN);
    if !is_stuck && detach_error.is_none() {
        return None;
    }
    let summary = format!("Volume {volume} is still attached to Node {node}, which is gone");
    let since = deleting_since.unwrap_or(*created);
    let cause = Diagnosis::new(ReasonCode::VolumeAttachmentStale, ("VolumeAttachment", name), since, summary)
        .detail(format!("No other Node can mount it while the VolumeAttachment {name} exists"));
    let cause = detach_error.iter().fold(cause, |cause, error| cause.detail(format!("The detach fails: {error}")));

    let kubectl = |verb| Command::kubectl(&[verb, "volumeattachment", name]);
    // A deleted Node's VM may still run the pods that write to the disk.
    let (remedy, fix) = match deleting_since {
        _ if Name::new(node).is_some_and(|vm| facts.vm(&vm) != Ok(None)) => (
            "The Node's VM may still exist and use the disk. Make sure that it has stopped before you detach the disk.",
            None,
        ),
        None => (REMOVE_ATTACHMENT, Some(kubectl("delete").with(&["--wait=false"]).last_resort(CHECK_DISK))),
        Some(_) => {
            let remove = kubectl("patch").with(&["--type=merge", "-p", r#"{"metadata":{"finalizers":null}}"#]);
            (REMOVE_ATTACHMENT, Some(remove.last_resort(CHECK_DISK)))
        }
    };
    Some(cause.remedy(remedy, [kubectl("describe")].into_iter().chain(fix)))
}
