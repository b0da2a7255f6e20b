//! `blocked-drain`: a deleting NodeClaim or Node still has pods or volumes. We never drain, so we say what is in the way.

use super::shared::{describe, drain, instance, keep};
use crate::{
    facts::{Facts, Missing, RelatedNames, VmStatus, Workloads},
    model::{
        cluster::{Meta, Node, NodeClaim},
        command::Command,
        reason::ReasonCode,
    },
    rules::{
        finding::{Blocker, Problem, Protection},
        spec::{Effect, Found, ReportCheck, RuleSpec},
    },
    util::text::{count, some_of},
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "blocked by a drain",
    effect: Effect::Report { checks: &[ReportCheck::NodeClaim(claim), ReportCheck::Node(node)] },
};

const DELETES_VM: &str = "Last resort: this deletes the VM, with the pods and volumes that are still on it.";
/// How many blockers of each kind a finding lists.
const MOST_BLOCKERS: usize = 10;

fn claim<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Found {
    if !claim.meta.is_deleting() || facts.settings.vm_of(claim).is_none() {
        return Ok(None);
    }
    let nodes = facts.cluster.nodes_of(&facts.names_of_claim_and_machine(claim));
    let Some(node) = busy_node(&nodes, Some(claim), || facts.vm_of(claim), facts)? else { return Ok(None) };
    blocked(&claim.meta, node, Some(claim), facts).map(Some)
}

fn node<'a>(node: &'a Node, facts: &Facts<'a>) -> Found {
    // Other provisioners use the same finalizer, on the Nodes of scale sets.
    let is_of_scale_set = node.provider_id.as_ref().is_some_and(|id| id.vm.is_none());
    if !node.meta.is_deleting() || !node.meta.has_karpenter_finalizer() || is_of_scale_set {
        return Ok(None);
    }
    let claims = facts.cluster.claims_of(&RelatedNames::of_node(node));
    // A deleting NodeClaim gets the finding instead, unless it has no providerID, as after a restore.
    let mut launched = claims.iter().copied().filter(|claim| claim.provider_id.is_some());
    if launched.clone().any(|claim| claim.meta.is_deleting()) {
        return Ok(None);
    }
    if busy_node(&[node], None, || facts.vm_of_node(node), facts)?.is_some() {
        return blocked(&node.meta, node, launched.next(), facts).map(Some);
    }
    // The NodeClaim stays if Karpenter is not running, or if the Node has two NodeClaims.
    let is_being_deleted = claims.iter().any(|claim| claim.meta.is_deleting());
    if claims.is_empty() || is_being_deleted || facts.vm_of_node(node)?.existing().is_none() {
        return Ok(None);
    }
    let names = || claims.iter().map(|claim| &claim.meta.name);
    let message = format!(
        "This Node is deleting and empty, but its VM stays until its NodeClaim is deleted: {}.",
        some_of(names(), 3)
    );
    Ok(Some(Problem {
        summary: Some("blocked by a NodeClaim that is not deleting".to_owned()),
        blocked_by: names().map(|name| Blocker::new(ReasonCode::NodeClaimNotDeleting, "NodeClaim", name)).collect(),
        ..Problem::new(message).fixed_by(claims.iter().map(|claim| claim.meta.delete_command()))
    }))
}

/// The Node that may still run pods, unless its VM is gone or deleting. We do not read the VM of a live Node.
fn busy_node<'a>(
    nodes: &[&'a Node],
    claim: Option<&NodeClaim>,
    status: impl FnOnce() -> Result<VmStatus<'a>, Missing>,
    facts: &Facts<'a>,
) -> Found<&'a Node> {
    let vm = if facts.any_live(nodes)? {
        None
    } else {
        match status()? {
            VmStatus::Exists(vm) => Some(vm),
            VmStatus::Awaited => None,
            VmStatus::Gone(..) | VmStatus::NotInScope => return Ok(None),
        }
    };
    Ok(facts.nodes_in_use(nodes, claim, vm)?.first().copied())
}

fn blocked<'a>(
    object: &Meta,
    node: &'a Node,
    claim: Option<&NodeClaim>,
    facts: &Facts<'a>,
) -> Result<Problem, Missing> {
    let workloads = facts.workloads(node)?;
    let blocked_by = blockers(node, &workloads);
    let cause = blocked_by.first().map(|Blocker { reason_code, name, .. }| match reason_code {
        ReasonCode::PodDisruptionBudgetBlocks => format!("blocked by PodDisruptionBudget {name}"),
        ReasonCode::PodDisruptionBudgetsOverlap => "blocked by PodDisruptionBudgets that overlap".to_owned(),
        ReasonCode::DoNotDisrupt => "blocked by karpenter.sh/do-not-disrupt".to_owned(),
        ReasonCode::DrainNotStarted => "waiting for a drain that has not started".to_owned(),
        ReasonCode::PodsRemain => "waiting for pods to leave".to_owned(),
        _ => "waiting for volumes to detach".to_owned(),
    });
    let message = format!("{}, but {}.", describe::deleting(object, facts), obstacles(node, &workloads));
    let since = object.deleting_since.unwrap_or(object.created);
    let commands = drain::commands(node, Some(since), facts)?;
    let mut problem = Problem { summary: cause, blocked_by, commands, ..Problem::new(message) };

    // No drain moves a protected DaemonSet pod, or a volume that stays attached after its pod has gone.
    let is_drained =
        node.cordoned_or_tainted && node.meta.is_deleting() && !workloads.pods.iter().any(|pod| pod.is_work);
    if is_drained && drain::is_overdue(since, facts) {
        match delete_vm_command(object, node, claim, facts) {
            Ok(Some(Ok(command))) => problem.commands.push(command),
            Ok(Some(Err(Protection { code, message, commands }))) => {
                problem.message += &format!(" Do not delete its VM: {message}.");
                problem.blocked_by.push(Blocker::new(code, "Node", &node.meta.name));
                problem.commands = commands;
            }
            Err(missing @ Missing::NotFetched(_)) => return Err(missing),
            // Without Azure's answer we still report the drain, and suggest no delete.
            Ok(None) | Err(_) => {}
        }
    }
    Ok(problem)
}

/// The command that deletes the Node's Machine or VM, or why a person must not run it.
fn delete_vm_command<'a>(
    object: &Meta,
    node: &'a Node,
    claim: Option<&NodeClaim>,
    facts: &Facts<'a>,
) -> Found<Result<Command, Protection>> {
    if facts.settings.name_mismatch.is_some() {
        return Ok(None);
    }
    let name = node.vm_in(&facts.settings.scope);
    let vm = name.map_or(Ok(None), |name| facts.vm(name))?;
    let machine = match (claim, vm) {
        (Some(claim), _) => facts.machine_of(claim)?,
        (None, Some(vm)) => facts.machine_of_resource(&vm.id.name, &vm.tags)?,
        (None, None) => None,
    };
    let kept = keep::on_vm(&RelatedNames::of_node(node), vm, machine, facts)?;
    Ok(instance::owned(object, (name, claim), (vm, machine), facts)?.map(|owned| {
        let (owned, unknown_vm) = owned?;
        kept.or(unknown_vm).map_or_else(|| Ok(owned.target().delete_command().last_resort(DELETES_VM)), Err)
    }))
}

/// The main one comes first.
fn blockers(node: &Node, workloads @ Workloads { pods, pdbs, volumes, .. }: &Workloads<'_>) -> Vec<Blocker> {
    let mut all = Vec::new();
    let mut add = |code, kind, names: Vec<String>| {
        all.extend(names.into_iter().take(MOST_BLOCKERS).map(|name| Blocker::new(code, kind, name)));
    };
    let overlapping = workloads.overlap().into_iter().flat_map(|(_, pdbs)| pdbs).map(ToString::to_string);
    add(ReasonCode::PodDisruptionBudgetsOverlap, "PodDisruptionBudget", overlapping.collect());
    let blocking = pdbs.iter().filter(|pdb| pdb.disruptions_allowed < 1);
    add(ReasonCode::PodDisruptionBudgetBlocks, "PodDisruptionBudget", blocking.map(ToString::to_string).collect());
    let pods =
        |is_protected| pods.iter().filter(move |pod| pod.do_not_disrupt == is_protected).map(ToString::to_string);
    add(ReasonCode::DoNotDisrupt, "Pod", pods(true).collect());
    if !node.cordoned_or_tainted || !node.meta.is_deleting() {
        add(ReasonCode::DrainNotStarted, "Node", vec![node.meta.name.clone()]);
    }
    add(ReasonCode::PodsRemain, "Pod", pods(false).collect());
    add(ReasonCode::VolumesAttached, "Volume", volumes.iter().map(ToString::to_string).collect());
    all
}

fn obstacles(node: &Node, workloads @ Workloads { pods, pdbs, volumes, .. }: &Workloads<'_>) -> String {
    let mut states = Vec::new();
    if !pods.is_empty() {
        states.push(format!("still has {} ({})", count(pods.len(), "pod"), some_of(pods, 3)));
    }
    if !volumes.is_empty() {
        states.push(format!("has {} attached ({})", count(volumes.len(), "volume"), some_of(volumes, 3)));
    }
    if !node.cordoned_or_tainted {
        states.push("is not cordoned".to_owned());
    } else if states.is_empty() {
        states.push(if node.meta.is_deleting() { "is waiting for a volume" } else { "is not deleting" }.to_owned());
    }
    let mut text = format!("Node {} {}", node.meta.name, states.join(" and "));
    let overlap = workloads.overlap();
    if let Some((pod, pdbs)) = &overlap {
        text +=
            &format!(". The PodDisruptionBudgets {} overlap, so the API server never evicts {pod}", some_of(pdbs, 4));
    }
    for pdb in pdbs.iter().filter(|pdb| overlap.is_none() || pdb.disruptions_allowed < 1).take(3) {
        let allowed = usize::try_from(pdb.disruptions_allowed).unwrap_or_default();
        text += &format!(". PodDisruptionBudget {pdb} allows {}", count(allowed, "eviction"));
    }
    let protected: Vec<_> = pods.iter().filter(|pod| pod.do_not_disrupt).collect();
    if !protected.is_empty() {
        text += &format!(". The annotation karpenter.sh/do-not-disrupt is on {}", some_of(&protected, 3));
    }
    text
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let draining = || Scenario::healthy().draining();
        check(
            Rule::BlockedDrain,
            [
                (
                    "a PodDisruptionBudget allows no eviction",
                    draining().running_pod().pdb(0),
                    Reports(PodDisruptionBudgetBlocks),
                ),
                ("two select one pod", draining().running_pod().pdb(1).pdb(1), Reports(PodDisruptionBudgetsOverlap)),
                ("a pod has do-not-disrupt", draining().pod(|pod| pod.do_not_disrupt = true), Reports(DoNotDisrupt)),
                ("a pod is still being evicted", draining().running_pod().pdb(1), Reports(PodsRemain)),
                ("a volume is attached", draining().volume(), Reports(VolumesAttached)),
                (
                    "Karpenter has not begun the drain",
                    Scenario::healthy().deleting().running_pod(),
                    Reports(DrainNotStarted),
                ),
                ("a Node without a NodeClaim has a pod", draining().without_claim().running_pod(), Reports(PodsRemain)),
                (
                    "only the Node is deleting",
                    draining().claim(|claim| claim.meta.deleting_since = None),
                    Reports(NodeClaimNotDeleting),
                ),
                (
                    "a restored NodeClaim is deleting, and a volume is attached",
                    Scenario::healthy().restored().draining().volume(),
                    Reports(VolumesAttached),
                ),
                ("the Node is empty", draining(), Nothing),
                ("the VM is gone", draining().running_pod().silent().without_vm(), Nothing),
            ],
        );
    }

    fn last_command(scenario: Scenario) -> Command {
        scenario.finding(Rule::BlockedDrain).commands().pop().unwrap()
    }

    #[test]
    fn a_forced_drain_comes_last_with_a_warning_and_never_for_a_recent_drain() {
        let blocked = Scenario::healthy().draining().running_pod().pdb(0);
        assert!(!last_command(blocked.clone()).is_destructive);
        let forced = last_command(blocked.deleting_for(120));
        assert!(forced.args.contains(&"--disable-eviction".to_owned()) && forced.warning.is_some());
    }

    #[test]
    fn a_vm_delete_is_suggested_only_for_a_vm_that_is_ours() {
        let stuck = |scenario: Scenario| scenario.draining().deleting_for(120).volume();
        assert_eq!(last_command(stuck(Scenario::healthy())).args[..2], ["vm", "delete"]);
        let another_vm = |machine: &mut Machine| machine.resource = MachineResource::Vm(vm_id("aks-other"));
        for not_ours in
            [Scenario::healthy().vm(|vm| vm.tags = Tags::default()), Scenario::with_machine().machine(another_vm)]
        {
            assert_eq!(last_command(stuck(not_ours)).args[0], "patch");
        }
    }
}
