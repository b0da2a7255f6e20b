//! `blocked-drain`: a deleting object still holds work. We never drain, so we say what is in the way.

use super::{Verdict, drain, keep, orphan_vm, unrecognised, vm_id};
use crate::{
    model::{
        cluster::{Claim, Meta, Node},
        command::Command,
        finding::{Finding, Protection, Rule},
        text::{count, some_of},
    },
    reaper::evidence::{Gap, Kin, Load, Sight, World},
};

const DELETES_VM: &str = "Last resort: this deletes the VM, with the pods and volumes that are still on it.";

pub fn claim<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    if !claim.meta.is_deleting() || world.settings.vm_of(claim).is_none() {
        return Ok(None);
    }
    let nodes = world.cluster.nodes_of(&world.kin_of_claim_and_machine(claim));
    let Some(node) = in_the_way(&nodes, Some(claim), || world.vm_of(claim), world)? else { return Ok(None) };
    blocked(&claim.meta, node, Some(claim), world).map(Some)
}

pub fn node<'a>(node: &'a Node, world: &World<'a>) -> Verdict {
    // Other provisioners use the same finalizer, on the Nodes of scale sets.
    let is_of_scale_set = node.provider_id.as_ref().is_some_and(|id| id.vm.is_none());
    if !node.meta.is_deleting() || !node.meta.has_karpenter_finalizer() || is_of_scale_set {
        return Ok(None);
    }
    let claims = world.cluster.claims_of(&Kin::of_node(node));
    if claims.iter().any(|claim| claim.meta.is_deleting()) {
        return Ok(None);
    }
    if in_the_way(&[node], None, || world.vm_of_node(node), world)?.is_some() {
        return blocked(&node.meta, node, claims.first().copied(), world).map(Some);
    }
    // Karpenter deletes no VM for a Node with two claims, and none at all when it is gone.
    if claims.is_empty() || world.vm_of_node(node)?.existing().is_none() {
        return Ok(None);
    }
    let names = some_of(claims.iter().map(|claim| &claim.meta.name), 3);
    let message = format!("Deleting and empty, but its VM stays while its claim is not deleting: {names}.");
    let finding =
        Finding::new(Rule::BlockedDrain, &node.meta, message).because(Some("a claim that is not deleting".to_owned()));
    Ok(Some(finding.ended_by(claims.iter().map(|claim| claim.meta.delete_command()))))
}

/// The Node that holds work, unless its VM is gone or going. A live Node needs no word from Azure.
fn in_the_way<'a>(
    nodes: &[&'a Node],
    claim: Option<&Claim>,
    sight: impl FnOnce() -> Result<Sight<'a>, Gap>,
    world: &World<'a>,
) -> Result<Option<&'a Node>, Gap> {
    let vm = if world.any_live(nodes)? {
        None
    } else {
        match sight()? {
            Sight::Exists(vm) => Some(vm),
            Sight::Awaited => None,
            Sight::Gone(..) | Sight::NotInScope => return Ok(None),
        }
    };
    Ok(world.busy(nodes, claim, vm)?.first().copied())
}

fn blocked<'a>(object: &Meta, node: &'a Node, claim: Option<&Claim>, world: &World<'a>) -> Result<Finding, Gap> {
    let load = world.load(node)?;
    let (cause, obstacles) = obstacles(node, &load);
    let since = object.deleting_since.unwrap_or(object.created);
    let message = format!("Deleting for {}, but Node {} {}.", world.ago(since), node.meta.name, obstacles.join("; "));
    let finding = Finding::new(Rule::BlockedDrain, object, message)
        .about(vm_id(world, node.vm_in(&world.settings.scope)))
        .because(Some(cause))
        .ended_by(drain::commands(node, Some(since), world)?);
    // No drain moves a protected DaemonSet pod, or a volume that stays after its pod has gone.
    let is_past_draining = node.fenced && node.meta.is_deleting() && !load.pods.iter().any(|pod| pod.is_work);
    if !is_past_draining || !drain::is_overdue(since, world) {
        return Ok(finding);
    }
    Ok(match delete_instance(object, node, claim, world) {
        Ok(Ok(command)) => finding.ended_by(command),
        Ok(Err(protection)) => {
            let message = format!("{} Do not delete its VM: {}.", finding.message, protection.message);
            Finding { message, ..finding }.unless(Some(protection))
        }
        Err(gap @ Gap::Need(_)) => return Err(gap),
        // Without Azure's answer the report still stands, and offers no delete.
        Err(_) => finding,
    })
}

/// The command that deletes the Node's Machine or VM, or why we offer none.
fn delete_instance<'a>(
    object: &Meta,
    node: &'a Node,
    claim: Option<&Claim>,
    world: &World<'a>,
) -> Result<Result<Option<Command>, Protection>, Gap> {
    let name = node.vm_in(&world.settings.scope);
    let vm = name.map_or(Ok(None), |name| world.vm(name))?;
    let machine = match (claim, vm) {
        (Some(claim), _) => world.machine_of(claim)?,
        (None, Some(vm)) => world.machine_behind(&vm.id.name, &vm.tags)?,
        (None, None) => None,
    };
    let owned = match (machine, vm) {
        _ if world.settings.doubt().is_some() => return Ok(Ok(None)),
        (Some(machine), _) => world.owner()?.machine(machine),
        (None, Some(vm)) => world.owner()?.vm(vm, claim.map(|claim| claim.meta.name.as_str())),
        (None, None) => return Ok(Ok(None)),
    };
    let stands_for_vm = machine.map_or(Some(true), |machine| machine.stands_for(name?));
    Ok(match (owned, keep::whole_node(&Kin::of_node(node), vm, machine, world)?) {
        (Err(why), _) => Err(unrecognised::not_ours(object, format!("it is not provably ours, as {why}"))),
        (Ok(_), Some(protection)) => Err(protection),
        (Ok(_), None) if stands_for_vm == Some(false) => {
            Err(unrecognised::not_ours(object, "its Machine stands for another VM".to_owned()))
        }
        (Ok(owned), None) if stands_for_vm.is_none() => Err(orphan_vm::vm_is_unknown(&owned)),
        (Ok(owned), None) => Ok(Some(owned.target().delete_command().last_resort(DELETES_VM))),
    })
}

/// The chief obstacle, and all of them.
fn obstacles(node: &Node, Load { pods, budgets, volumes, .. }: &Load<'_>) -> (String, Vec<String>) {
    let protected: Vec<_> = pods.iter().filter(|pod| pod.do_not_disrupt).collect();
    let mut all = Vec::new();
    if !pods.is_empty() {
        all.push(format!("still has {} ({})", count(pods.len(), "pod"), some_of(pods, 3)));
    }
    if !volumes.is_empty() {
        all.push(format!("has {} attached ({})", count(volumes.len(), "volume"), some_of(volumes, 3)));
    }
    if !node.fenced {
        all.push("is open to new pods".to_owned());
    } else if all.is_empty() {
        all.push(if node.meta.is_deleting() { "is waiting for a volume" } else { "is not deleting" }.to_owned());
    }
    for budget in budgets.iter().take(3) {
        let allowed = usize::try_from(budget.disruptions_allowed).unwrap_or_default();
        all.push(format!("budget {budget} allows {}", count(allowed, "eviction")));
    }
    if !protected.is_empty() {
        all.push(format!("karpenter.sh/do-not-disrupt is on {}", some_of(&protected, 3)));
    }
    let cause = match budgets.iter().find(|budget| budget.disruptions_allowed < 1) {
        Some(budget) => format!("budget {budget}"),
        None if !protected.is_empty() => "karpenter.sh/do-not-disrupt".to_owned(),
        None if !node.fenced || !node.meta.is_deleting() => "a drain that has not started".to_owned(),
        None if pods.is_empty() => "attached volumes".to_owned(),
        None => "pods that are still there".to_owned(),
    };
    (cause, all)
}
