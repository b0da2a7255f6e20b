//! `blocked-drain`: a deleting object still holds work. We never drain, so we say what is in the way.

use super::{Verdict, vm_id};
use crate::{
    model::{
        cluster::{Claim, Meta, Node},
        finding::{Finding, Rule},
        id::MachineId,
        ownership::Target,
        text::{count, quote, some_of},
    },
    reaper::evidence::{Gap, Kin, Load, Sight, World},
};

pub fn claim<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    if !claim.meta.is_deleting() || world.settings.vm_of(claim).is_none() {
        return Ok(None);
    }
    let nodes = world.cluster.nodes_of(&Kin::of_claim(claim));
    let Some(node) = in_the_way(&nodes, Some(claim), || world.vm_of(claim), world)? else { return Ok(None) };
    blocked(&claim.meta, node, claim.machine.as_ref(), world).map(Some)
}

pub fn node<'a>(node: &'a Node, world: &World<'a>) -> Verdict {
    if !node.meta.is_deleting() || !node.meta.has_karpenter_finalizer() {
        return Ok(None);
    }
    let claims = world.cluster.claims_of(&Kin::of_node(node));
    if claims.iter().any(|claim| claim.meta.is_deleting()) {
        return Ok(None);
    }
    let delete_claims = claims.iter().map(|claim| claim.meta.delete_command());
    if in_the_way(&[node], None, || world.vm_of_node(node), world)?.is_some() {
        let machine = claims.iter().find_map(|claim| claim.machine.as_ref());
        return Ok(Some(blocked(&node.meta, node, machine, world)?.ended_by(delete_claims)));
    }
    // Karpenter deletes no VM for a Node with two claims, and none at all when it is gone.
    if claims.is_empty() || world.vm_of_node(node)?.existing().is_none() {
        return Ok(None);
    }
    let names = some_of(claims.iter().map(|claim| &claim.meta.name), 3);
    let message = format!("Deleting and empty, but its VM stays while its claim is not deleting: {names}.");
    let finding =
        Finding::new(Rule::BlockedDrain, &node.meta, message).because(Some("a claim that is not deleting".to_owned()));
    Ok(Some(finding.ended_by(delete_claims)))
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

fn blocked<'a>(object: &Meta, node: &'a Node, machine: Option<&MachineId>, world: &World<'a>) -> Result<Finding, Gap> {
    let load = world.load(node)?;
    let (cause, obstacles) = obstacles(node, &load);
    let age = world.ago(object.deleting_since.unwrap_or(object.created));
    let mut message = format!("Deleting for {age}, but Node {} {}.", node.meta.name, obstacles.join("; "));
    let id = vm_id(world, node.provider_id.as_ref().and_then(|id| id.vm_in(&world.settings.scope)));

    let mut commands = Vec::new();
    let has_work = load.pods.iter().any(|pod| pod.is_work);
    if has_work || !node.fenced {
        commands.push(drain_command(node, load.budgets.iter().any(|budget| budget.disruptions_allowed < 1), world)?);
    }
    if !node.meta.is_deleting() {
        commands.push(node.meta.delete_command());
    }
    // No drain moves a protected DaemonSet pod, or a volume that stays after its pod has gone.
    let needs_more = load.pods.iter().any(|pod| !pod.is_work) || (!has_work && node.fenced && node.meta.is_deleting());
    let listed = id.as_ref().and_then(|id| world.vm(&id.name).ok().flatten());
    if needs_more {
        if listed.is_some_and(|vm| vm.deletes_data_disks) {
            message.push_str(" Deleting its VM would delete a data disk too.");
        }
        let vm = id.clone().map(|id| Target::Vm { id, force: false });
        let machine = machine.filter(|id| !matches!(world.machine(id), Ok(None)));
        commands.extend(machine.cloned().map(Target::Machine).or(vm).as_ref().map(Target::delete_command));
    }
    Ok(Finding::new(Rule::BlockedDrain, object, message).about(id).because(Some(cause)).ended_by(commands))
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

pub fn drain_command(node: &Node, past_budgets: bool, world: &World<'_>) -> Result<String, Gap> {
    let mut command =
        format!("kubectl drain {} --ignore-daemonsets --delete-emptydir-data --force", quote(&node.meta.name));
    // No kubelet is there to confirm that a pod has stopped, so a graceful delete would never end.
    let is_dead = !world.any_live(&[node])?;
    if past_budgets || is_dead {
        command.push_str(" --disable-eviction");
    }
    if is_dead {
        command.push_str(" --grace-period=0");
    }
    Ok(command)
}
