//! `unrecognised`: something looks like our business but is of a kind that we don't know. We don't guess.

use super::{Verdict, keep};
use crate::{
    model::{
        azure::{Machine, Vm},
        cluster::{Claim, Meta, Node},
        command::Command,
        finding::{Finding, Protection, Rule, Subject},
        id::ResourceId,
        ownership::{NotOurs, Target},
        reason::ReasonCode,
        text,
    },
    reaper::evidence::{Kin, World},
};

pub fn resource(subject: Subject, id: &ResourceId, why: &NotOurs) -> Option<Finding> {
    let message = format!("Has our tag and no claim, but {why}, so it is left alone.");
    matches!(why, NotOurs::UnknownShape | NotOurs::PartsNamedDifferently)
        .then(|| Finding::new(Rule::Unrecognised, subject, message).about(Some(id)))
}

/// Frees an object that waits for a VM that is not ours. That VM may run someone else's work, so we never suggest
/// deleting it.
fn way_out(object: &Meta) -> Command {
    object.override_command("its VM is not provably ours")
}

pub fn not_ours(object: &Meta, why: String) -> Protection {
    Protection::new(ReasonCode::NotOwned, why).fixed_by([way_out(object)])
}

/// Our VM has no claim, and a Machine that `orphan-vm` will never delete.
pub fn behind_machine(subject: Subject, vm: &Vm, machine: &Machine, world: &World<'_>) -> Verdict {
    let (why, is_foreign) = match world.owner()?.machine(machine) {
        Ok(_) if world.settings.machine_pool().as_ref() == Some(&machine.id.pool) => return Ok(None),
        Ok(_) => (format!("it is in the pool {}, which we don't list", machine.id.pool.name), false),
        Err(why) => (why.to_string(), why != NotOurs::Untagged),
    };
    let message = format!("Has our tag and no claim, but its Machine {} is left alone: {why}.", machine.id.name);
    let mut kin = Kin::of_resource(&vm.id.name, &vm.tags);
    kin.extend(Kin::of_machine(machine));
    let may_go = !is_foreign
        && world.busy(&world.cluster.nodes_of(&kin), None, None)?.is_empty()
        && keep::whole_node(&kin, Some(vm), Some(machine), world)?.is_none();
    let command = may_go.then(|| Target::Machine(machine.id.clone()).delete_command());
    Ok(Some(Finding::new(Rule::Unrecognised, subject, message).about(Some(&vm.id)).ended_by(command)))
}

/// A deleting claim that no rule can look into.
pub fn claim<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    let (Some(since), Some(id), None) = (claim.meta.deleting_since, &claim.provider_id, world.settings.vm_of(claim))
    else {
        return Ok(None);
    };
    let message = format!(
        "Deleting for {}, but its providerID is not a VM in our subscription and group, so it is left alone: {}",
        world.ago(since),
        text::excerpt(&id.text)
    );
    Ok(Some(Finding::new(Rule::Unrecognised, &claim.meta, message)))
}

/// A deleting Node that the gate holds for a VM that `orphan-vm` may not delete.
pub fn node<'a>(node: &'a Node, world: &World<'a>) -> Verdict {
    let is_held = node.meta.is_deleting() && node.meta.has_karpenter_finalizer();
    if !is_held || !world.cluster.claims_of(&Kin::of_node(node)).is_empty() {
        return Ok(None);
    }
    let Some(vm) = world.vm_of_node(node)?.existing() else { return Ok(None) };
    let Err(why) = world.owner()?.vm(vm, None) else { return Ok(None) };
    if !world.busy(&[node], None, Some(vm))?.is_empty() {
        return Ok(None);
    }
    let message = format!("Deleting and empty, but held by VM {}, which is not provably ours: {why}.", vm.id.name);
    let command = way_out(&node.meta);
    Ok(Some(Finding::new(Rule::Unrecognised, &node.meta, message).about(Some(&vm.id)).ended_by([command])))
}
