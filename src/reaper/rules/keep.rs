//! What exempts a finding from its action: `keep` anywhere on the chain, or data that would go with the VM.

use crate::{
    model::{
        azure::{Machine, Tags, Vm},
        command::Command,
        finding::Protection,
        keys,
        reason::ReasonCode,
    },
    reaper::evidence::{Depth, Gap, Kin, World},
};

fn kept(mark: &str, on: String, reason: &str) -> Protection {
    let separator = if reason.is_empty() { "" } else { ": " };
    Protection::new(ReasonCode::Kept, format!("{mark} is on {on}{separator}{reason}"))
}

/// The annotation on any claim or Node of this kin, or on their NodePool or `pool`.
pub fn annotated(kin: &Kin, pool: Option<&str>, world: &World<'_>) -> Result<Option<Protection>, Gap> {
    let claims = world.cluster.claims_of(kin).into_iter().map(|claim| &claim.meta);
    let objects: Vec<_> = claims.chain(world.cluster.nodes_of(kin).into_iter().map(|node| &node.meta)).collect();
    if let Some((object, reason)) = objects.iter().find_map(|object| Some((object, object.keep.as_ref()?))) {
        return Ok(Some(kept(keys::KEEP, format!("{} {}", object.kind, object.name), reason)));
    }
    for name in objects.iter().map(|object| object.pool.as_deref()).chain([pool]) {
        if let Some((pool, reason)) = world.pool(name)?.and_then(|pool| Some((pool, pool.keep.as_ref()?))) {
            return Ok(Some(kept(keys::KEEP, format!("NodePool {}", pool.name), reason)));
        }
    }
    Ok(None)
}

pub fn tagged(noun: &str, tags: &Tags) -> Option<Protection> {
    tags.keep.as_ref().map(|reason| kept(&format!("the tag {}", keys::KEEP_TAG), format!("the {noun}"), reason))
}

/// For an action that ends in the VM's deletion, by us or by Karpenter. The NIC and the OS disk go with it.
pub fn whole_node(
    kin: &Kin,
    vm: Option<&Vm>,
    machine: Option<&Machine>,
    world: &World<'_>,
) -> Result<Option<Protection>, Gap> {
    let tags = vm.map(|vm| &vm.tags).or(machine.map(|machine| &machine.tags));
    if let Some(annotated) = annotated(kin, tags.and_then(|tags| tags.pool.as_deref()), world)? {
        return Ok(Some(annotated));
    }
    let mut tagged = machine.and_then(|machine| tagged("Machine", &machine.tags));
    if let Some(vm) = vm.filter(|_| tagged.is_none()) {
        tagged = tagged_on_vm_or_its_parts(vm, world)?;
    }
    // Karpenter updates in place only what has a NodeClaim.
    if let Some(kept) = tagged.as_mut().filter(|_| !world.cluster.claims_of(kin).is_empty()) {
        kept.message += &format!(" (Karpenter can erase this tag, so put {} on the NodeClaim too)", keys::KEEP);
    }
    Ok(tagged.or_else(|| data_disks(vm?)))
}

fn tagged_on_vm_or_its_parts(vm: &Vm, world: &World<'_>) -> Result<Option<Protection>, Gap> {
    if let Some(kept) = tagged("VM", &vm.tags) {
        return Ok(Some(kept));
    }
    // Where Azure's answer does not name them, they may still have the VM's name.
    let nics = if vm.nics.is_empty() { std::slice::from_ref(&vm.id.name) } else { &vm.nics };
    let nics = nics.iter().map(|name| Ok(world.nic(name)?.and_then(|nic| tagged("VM's NIC", &nic.tags))));
    let disk = world.disk(vm.os_disk.as_ref().unwrap_or(&vm.id.name));
    let mut parts = nics.chain([disk.map(|disk| tagged("VM's disk", &disk?.tags))]).filter_map(Result::transpose);
    match world.depth {
        // The last look reads them all, so a survey can do without.
        Depth::Survey(_) => Ok(parts.find_map(Result::ok)),
        Depth::LastLook(_) => parts.next().transpose(),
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
