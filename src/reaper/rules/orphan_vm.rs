//! `orphan-vm`: our VM or Machine has no claim. While it holds work it is only reported, as `unclaimed-node`.

use super::{Verdict, billed, drain, keep, subject, unrecognised};
use crate::{
    model::{
        azure::{Machine, Vm},
        finding::{Action, Finding, Kind, Protection, Rule, Subject},
        ownership::Owned,
        reason::ReasonCode,
    },
    reaper::evidence::{Kin, World},
};

pub fn vm<'a>(vm: &'a Vm, world: &World<'a>) -> Verdict {
    let kin = Kin::of_resource(&vm.id.name, &vm.tags);
    if world.cluster.is_claimed(&kin) {
        return Ok(None);
    }
    let subject = subject(Kind::Vm, &vm.id.name, &vm.incarnation, &vm.tags);
    let owned = match world.owner()?.vm(vm, None) {
        Ok(owned) => owned,
        // Whatever AKS has called the VM, its Machine is the subject of the finding.
        Err(_) if world.listed_machine_of(&vm.id.name).is_some_and(|machine| is_ours(machine, world)) => {
            return Ok(None);
        }
        Err(why) => return Ok(unrecognised::resource(subject, &vm.id, &why)),
    };
    // A Machine's VM is deleted through the Machine.
    if let Some(machine) = world.machine_behind(&vm.id.name, &vm.tags)? {
        return unrecognised::behind_machine(subject, vm, machine, world);
    }
    Ok(unclaimed(subject, owned, &kin, (Some(vm), None), world)?.map(|finding| finding.about(Some(&vm.id))))
}

fn is_ours(machine: &Machine, world: &World<'_>) -> bool {
    world.owner().is_ok_and(|owner| owner.machine(machine).is_ok())
}

pub fn machine<'a>(machine: &'a Machine, world: &World<'a>) -> Verdict {
    let mut kin = Kin::of_machine(machine);
    if world.cluster.is_claimed(&kin) {
        return Ok(None);
    }
    kin.vm = world.likely_vm_of(machine).cloned();
    if world.cluster.is_claimed(&kin) {
        return Ok(None);
    }
    let Ok(owned) = world.owner()?.machine(machine) else { return Ok(None) };
    let vm = kin.vm.as_ref().map_or(Ok(None), |vm| world.vm(vm))?;
    let subject = subject(Kind::Machine, &machine.id.name, owned.incarnation(), &machine.tags);
    Ok(unclaimed(subject, owned, &kin, (vm, Some(machine)), world)?.map(|finding| finding.about(Some(&machine.id))))
}

fn unclaimed<'a>(
    subject: Subject,
    owned: Owned,
    kin: &Kin,
    (vm, machine): (Option<&'a Vm>, Option<&'a Machine>),
    world: &World<'a>,
) -> Verdict {
    world.owners_are_listed(kin.machine.is_some() || vm.is_some_and(|vm| vm.tags.claim.is_some()))?;
    let nodes = world.cluster.nodes_of(kin);
    let finding = match world.busy(&nodes, None, vm)?.first() {
        // `blocked-drain` speaks for that Node.
        Some(node) if node.meta.is_deleting() => return Ok(None),
        Some(node) => {
            let message = format!(
                "Has Node {} but no claim. Karpenter's collector, if it runs, deletes such a VM without a drain.",
                node.meta.name
            );
            Finding::new(Rule::UnclaimedNode, subject, message).ended_by(drain::commands(node, None, world)?)
        }
        None => {
            let is_vm_unknown = machine.is_some_and(|machine| machine.vm().is_none());
            let state = match vm {
                Some(vm) => format!("the VM is {}", vm.condition()),
                None if is_vm_unknown => "its VM is unknown".to_owned(),
                None => "it has no VM".to_owned(),
            };
            let work = if nodes.is_empty() { "it has no Node" } else { "its Node holds no work" };
            let unknown_vm = is_vm_unknown.then(|| vm_is_unknown(&owned));
            Finding::new(Rule::OrphanVm, subject, format!("No claim fits it and {work}; {state}."))
                .doing(Action::DeleteResource(owned))
                .unless(keep::whole_node(kin, vm, machine, world)?)
                .unless(unknown_vm)
        }
    };
    Ok(Some(finding.wasting(billed(vm))))
}

/// Deleting a Machine deletes its VM, whose tags and data disks we cannot check unless the Machine names it.
pub fn vm_is_unknown(machine: &Owned) -> Protection {
    let warning = "Check in Azure first: this also deletes the Machine's VM, which could not be identified.";
    Protection::new(ReasonCode::MachineVmUnknown, "the Machine's resourceId names no VM, so its VM cannot be checked")
        .fixed_by([machine.target().delete_command().last_resort(warning)])
}
