//! Finds the `keep` annotation or tag on anything that an action would destroy, and data disks that would be deleted.

use crate::{
    facts::{Facts, ReadMode, RelatedNames},
    model::{
        azure::{Machine, Tags, Vm},
        command::Command,
        id::Name,
        keys,
        kind::Kind,
        reason::ReasonCode,
    },
    rules::{finding::Protection, spec::Found},
};

fn kept(mark: &str, on: String, reason: &str) -> Protection {
    let separator = if reason.is_empty() { "" } else { ": " };
    Protection::new(ReasonCode::Kept, format!("{mark} is on {on}{separator}{reason}"))
}

/// Looks for the annotation on the related NodeClaims and Nodes, on their NodePools, and on the NodePool `pool`.
pub fn annotated(related: &RelatedNames, pool: Option<&str>, facts: &Facts<'_>) -> Found<Protection> {
    let claims = facts.cluster.claims_of(related).into_iter().map(|claim| &claim.meta);
    let objects: Vec<_> = claims.chain(facts.cluster.nodes_of(related).into_iter().map(|node| &node.meta)).collect();
    if let Some((object, reason)) = objects.iter().find_map(|object| Some((object, object.keep.as_ref()?))) {
        return Ok(Some(kept(keys::KEEP, format!("{} {}", object.kind, object.name), reason)));
    }
    for name in objects.iter().map(|object| object.pool.as_deref()).chain([pool]) {
        if let Some((pool, reason)) = facts.pool(name)?.and_then(|pool| Some((pool, pool.keep.as_ref()?))) {
            return Ok(Some(kept(keys::KEEP, format!("NodePool {}", pool.name), reason)));
        }
    }
    Ok(None)
}

fn tagged(noun: &str, tags: &Tags) -> Option<Protection> {
    tags.keep.as_ref().map(|reason| kept(&format!("the tag {}", keys::KEEP_TAG), format!("the {noun}"), reason))
}

/// For the delete of a NIC or a disk.
pub fn on_resource(kind: Kind, name: &Name, tags: &Tags, facts: &Facts<'_>) -> Found<Protection> {
    let annotated = annotated(&RelatedNames::of_resource(name, tags), tags.pool.as_deref(), facts)?;
    Ok(annotated.or(tagged(kind.noun(), tags)))
}

/// For the delete of a VM, by us or by Karpenter. Azure deletes the NIC and the OS disk together with it.
pub fn on_vm(
    related: &RelatedNames,
    vm: Option<&Vm>,
    machine: Option<&Machine>,
    facts: &Facts<'_>,
) -> Found<Protection> {
    let tags = vm.map(|vm| &vm.tags).or(machine.map(|machine| &machine.tags));
    if let Some(annotated) = annotated(related, tags.and_then(|tags| tags.pool.as_deref()), facts)? {
        return Ok(Some(annotated));
    }
    let mut tagged = machine.and_then(|machine| tagged("Machine", &machine.tags));
    if let Some(vm) = vm.filter(|_| tagged.is_none()) {
        tagged = tagged_on_vm_or_its_parts(vm, facts)?;
    }
    // Karpenter's in-place update overwrites tags, but only on a VM that has a NodeClaim.
    if let Some(kept) = tagged.as_mut().filter(|_| !facts.cluster.claims_of(related).is_empty()) {
        kept.message += &format!(" (Karpenter can erase this tag, so put {} on the NodeClaim too)", keys::KEEP);
    }
    Ok(tagged.or_else(|| data_disks(vm?)))
}

fn tagged_on_vm_or_its_parts(vm: &Vm, facts: &Facts<'_>) -> Found<Protection> {
    if let Some(kept) = tagged("VM", &vm.tags) {
        return Ok(Some(kept));
    }
    // If Azure's answer names no NIC or OS disk, we look under the VM's own name, as Karpenter would have named them.
    let nics = if vm.nics.is_empty() { std::slice::from_ref(&vm.id.name) } else { &vm.nics };
    let nics = nics.iter().map(|name| Ok(facts.nic(name)?.and_then(|nic| tagged("VM's NIC", &nic.tags))));
    let disk = facts.disk(vm.os_disk.as_ref().unwrap_or(&vm.id.name));
    let mut parts = nics.chain([disk.map(|disk| tagged("VM's disk", &disk?.tags))]).filter_map(Result::transpose);
    match facts.mode {
        // A failed read can be ignored here, because the confirmation before the action reads them all again.
        ReadMode::Cached(_) => Ok(parts.find_map(Result::ok)),
        ReadMode::Live(_) => parts.next().transpose(),
    }
}

fn data_disks(vm: &Vm) -> Option<Protection> {
    let protection = |message| Protection::new(ReasonCode::DataDiskWouldBeDeleted, message);
    let Some(disks) = &vm.data_disks else {
        return Some(protection("Azure does not show the VM's disks, and may delete a data disk together with it"));
    };
    let deleted = disks.iter().enumerate().filter(|(_, disk)| disk.is_deleted_with_vm);
    let settings: Vec<_> =
        deleted.map(|(at, _)| format!("storageProfile.dataDisks[{at}].deleteOption=Detach")).collect();
    let mut command = Command::az(&["vm", "update", "--ids", &vm.id.to_string(), "--set"]);
    command.args.extend_from_slice(&settings);
    (!settings.is_empty())
        .then(|| protection("Azure would delete a data disk together with the VM").fixed_by([command]))
}
