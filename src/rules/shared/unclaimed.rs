//! Sorts the VMs and Machines that no NodeClaim refers to, for `orphan-vm`, `unclaimed-node` and `unrecognised`.

use crate::{
    facts::{Facts, RelatedNames},
    model::{
        azure::{Machine, Vm},
        cluster::Node,
        ownership::{NotOurs, Owned},
    },
    rules::spec::Found,
};

pub enum Unclaimed<'a> {
    /// It is ours, and no Node of it may run pods.
    Idle {
        owned: Owned,
        vm: Option<&'a Vm>,
        has_node: bool,
    },
    /// It is ours, and this Node may run pods.
    Busy {
        node: &'a Node,
        vm: Option<&'a Vm>,
    },
    NotOurs(NotOurs),
    /// The VM is ours, but only its Machine can be deleted.
    OfMachine(&'a Machine),
}

pub fn vm<'a>(vm: &'a Vm, facts: &Facts<'a>) -> Found<Unclaimed<'a>> {
    let related = RelatedNames::of_resource(&vm.id.name, &vm.tags);
    if facts.cluster.is_claimed(&related) {
        return Ok(None);
    }
    let owner = facts.owner()?;
    let owned = match owner.vm(vm, None) {
        Ok(owned) => owned,
        // Whatever name AKS has given this VM, the finding is about its Machine.
        Err(_) if facts.listed_machine_of(&vm.id.name).is_some_and(|machine| owner.machine(machine).is_ok()) => {
            return Ok(None);
        }
        Err(why) => return Ok(Some(Unclaimed::NotOurs(why))),
    };
    if let Some(machine) = facts.machine_of_resource(&vm.id.name, &vm.tags)? {
        return Ok(Some(Unclaimed::OfMachine(machine)));
    }
    idle_or_busy(owned, &related, Some(vm), facts)
}

pub fn machine<'a>(machine: &'a Machine, facts: &Facts<'a>) -> Found<Unclaimed<'a>> {
    if facts.cluster.is_claimed(&RelatedNames::of_machine(machine)) {
        return Ok(None);
    }
    // This searches the list of VMs, so it comes after the check that most Machines pass.
    let related = names_of_machine(machine, facts);
    if facts.cluster.is_claimed(&related) {
        return Ok(None);
    }
    let Ok(owned) = facts.owner()?.machine(machine) else { return Ok(None) };
    let vm = related.vm.as_ref().map_or(Ok(None), |name| facts.vm(name))?;
    idle_or_busy(owned, &related, vm, facts)
}

/// Includes the VM of a Machine that does not name one, if a listed VM fits it.
pub fn names_of_machine<'a>(machine: &'a Machine, facts: &Facts<'a>) -> RelatedNames {
    RelatedNames { vm: facts.likely_vm_of(machine).cloned(), ..RelatedNames::of_machine(machine) }
}

fn idle_or_busy<'a>(
    owned: Owned,
    related: &RelatedNames,
    vm: Option<&'a Vm>,
    facts: &Facts<'a>,
) -> Found<Unclaimed<'a>> {
    facts.owners_are_listed(related.machine.is_some() || vm.is_some_and(|vm| vm.tags.claim.is_some()))?;
    let nodes = facts.cluster.nodes_of(related);
    Ok(Some(match facts.nodes_in_use(&nodes, None, vm)?.first() {
        Some(node) => Unclaimed::Busy { node, vm },
        None => Unclaimed::Idle { owned, vm, has_node: !nodes.is_empty() },
    }))
}
