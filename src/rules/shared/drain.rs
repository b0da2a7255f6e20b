//! The commands with which a person empties and removes a Node, mildest first.

use jiff::Timestamp;

use crate::{
    facts::{Facts, Missing, RelatedNames},
    model::{
        cluster::Node,
        command::Command,
        workload::{Pdb, Pod},
    },
};

const FORCED_DRAIN: &str = "Last resort: this deletes the pods at once, whatever their PodDisruptionBudgets or \
                            do-not-disrupt say. A pod with no controller does not come back.";

/// Whether a drain that began at `since` has lasted long enough for us to suggest a forced drain.
pub fn is_overdue(since: Timestamp, facts: &Facts<'_>) -> bool {
    facts.age(since) >= facts.policy.offer_force_after
}

/// `since` is when the drain began, if one has.
pub fn commands<'a>(node: &'a Node, since: Option<Timestamp>, facts: &Facts<'a>) -> Result<Vec<Command>, Missing> {
    let workloads = facts.workloads(node)?;
    let has_work = workloads.pods.iter().any(|pod| pod.is_work);
    // An eviction never ends on a dead Node, because no kubelet confirms that the pod has stopped.
    // A Ready Node whose heartbeat looks old has a clock that is behind.
    let is_dead = !node.ready && !facts.any_live(&[node])?;
    let dead_since = is_dead.then_some(facts.heartbeat(node)?.unwrap_or(node.meta.created));
    let since = since.or(node.meta.deleting_since).or(dead_since);
    let is_overdue = since.is_some_and(|since| is_overdue(since, facts));
    let overlap = workloads.overlap();
    let overlaps = |pdb: &Pdb| overlap.as_ref().is_some_and(|(_, pdbs)| pdbs.contains(&pdb));
    let blocking: Vec<_> = workloads.pdbs.iter().filter(|pdb| pdb.disruptions_allowed < 1 || overlaps(pdb)).collect();
    // `kubectl drain` does not know `do-not-disrupt`, and would evict these.
    let undisruptable: Vec<_> = workloads.pods.iter().filter(|pod| pod.is_work && pod.do_not_disrupt).collect();
    // The drain leaves a DaemonSet's pods, so a PodDisruptionBudget that covers only those does not block it.
    let is_blocked = workloads.pods.iter().any(|pod| pod.is_work && blocking.iter().any(|pdb| pdb.covers(pod)));
    let can_evict = !is_blocked && undisruptable.is_empty() && !is_dead;

    let describe =
        |kind: &str, namespace: &str, name: &str| Command::kubectl(&["describe", kind, "-n", namespace, name]);
    let pdbs = blocking.iter().map(|pdb| describe("poddisruptionbudget", &pdb.namespace, &pdb.name));
    let pods = undisruptable.iter().map(|pod| describe("pod", &pod.namespace, &pod.name));
    let drain = || Command::kubectl(&["drain", &node.meta.name, "--ignore-daemonsets", "--delete-emptydir-data"]);
    let mut commands: Vec<_> = pdbs.chain(pods).take(3).collect();
    // A delete is no eviction, so the overlap does not stop it. Each PodDisruptionBudget has room for it.
    let has_room =
        |(pod, pdbs): &&(&Pod, Vec<&Pdb>)| !pod.do_not_disrupt && pdbs.iter().all(|it| it.disruptions_allowed > 0);
    if let Some((pod, _)) = overlap.as_ref().filter(has_room).filter(|_| node.cordoned_or_tainted && !is_dead) {
        commands
            .push(Command::kubectl(&["delete", "pod", "-n", &pod.namespace, &pod.name, "--wait=false"]).destructive());
    }
    if has_work && is_dead {
        commands.push(node.meta.kubectl("describe"));
    }
    if has_work && can_evict {
        commands.push(drain().destructive());
    } else if !node.cordoned_or_tainted {
        commands.push(Command::kubectl(&["cordon", &node.meta.name]));
    }
    // Karpenter drains a deleted Node only if it has the finalizer and one registered NodeClaim.
    let claims = facts.cluster.claims_of(&RelatedNames::of_node(node));
    let has_one_claim = matches!(claims[..], [claim] if claim.is_registered());
    let pods_are_moved_first = node.meta.has_karpenter_finalizer() && (can_evict || has_one_claim);
    if !node.meta.is_deleting() && (!has_work || pods_are_moved_first) {
        commands.push(node.meta.delete_command());
    }
    if has_work && is_overdue {
        let at_once: &[&str] = if is_dead { &["--grace-period=0"] } else { &[] };
        commands.push(drain().with(&["--force", "--disable-eviction"]).with(at_once).last_resort(FORCED_DRAIN));
    }
    Ok(commands)
}
