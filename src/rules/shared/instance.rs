//! Decides whether we may delete the Machine or VM behind a NodeClaim or a Node.

use crate::{
    facts::Facts,
    model::{
        azure::{Machine, Vm},
        cluster::{Meta, NodeClaim},
        command::Command,
        id::Name,
        ownership::Owned,
        reason::ReasonCode,
    },
    rules::{finding::Protection, spec::Found},
};

/// Frees an object that waits for a VM that is not ours. That VM may run someone else's work, so we never suggest
/// deleting it.
pub fn override_command(object: &Meta) -> Command {
    object.override_command("its VM cannot be shown to belong to this cluster")
}

/// Deleting a Machine deletes its VM. We cannot check that VM's tags and data disks unless the Machine names it.
pub fn vm_is_unknown(machine: &Owned) -> Protection {
    let warning = "Check in Azure first: this also deletes the Machine's VM, which could not be identified.";
    Protection::new(ReasonCode::MachineVmUnknown, "the Machine's resourceId names no VM, so its VM cannot be checked")
        .fixed_by([machine.target().delete_command().last_resort(warning)])
}

/// What to delete in order to remove the VM `name` of `object`: the Machine if there is one, else the VM.
///
/// The inner `Err` says why that is not ours. The `Owned` comes with a protection if the Machine's VM is unknown.
pub fn owned(
    object: &Meta,
    (name, claim): (Option<&Name>, Option<&NodeClaim>),
    (vm, machine): (Option<&Vm>, Option<&Machine>),
    facts: &Facts<'_>,
) -> Found<Result<(Owned, Option<Protection>), Protection>> {
    let (noun, owned) = match (machine, vm) {
        (Some(machine), _) => ("Machine", facts.owner()?.machine(machine)),
        (None, Some(vm)) => ("VM", facts.owner()?.vm(vm, claim.map(|claim| claim.meta.name.as_str()))),
        (None, None) => return Ok(None),
    };
    let not_ours = |why| Protection::new(ReasonCode::NotOwned, why).fixed_by([override_command(object)]);
    Ok(Some(match (machine.map_or(Some(true), |machine| machine.owns_vm(name?)), owned) {
        // We have checked the Nodes of the VM `name`, and know nothing of the pods on another VM.
        (Some(false), _) => Err(not_ours("its Machine belongs to another VM".to_owned())),
        (_, Err(why)) => Err(not_ours(format!("the {noun} may not be this cluster's, because {why}"))),
        (Some(true), Ok(owned)) => Ok((owned, None)),
        (None, Ok(owned)) => Ok((owned.clone(), Some(vm_is_unknown(&owned)))),
    }))
}
