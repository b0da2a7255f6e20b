//! Finds the NICs and disks that no VM, Machine or NodeClaim refers to.

use crate::{
    facts::{Facts, RelatedNames},
    model::{
        azure::{Disk, Nic, Tags},
        id::Name,
        ownership::{NotOurs, Owned, Owner},
    },
    rules::spec::Found,
};

/// The inner `Err` says why the resource is not ours.
pub type Leftover = Found<Result<Owned, NotOurs>>;

pub fn nic(nic: &Nic, facts: &Facts<'_>) -> Leftover {
    if nic.in_use {
        return Ok(None);
    }
    find(&nic.id.name, &nic.tags, |owner| owner.nic(nic), facts)
}

pub fn disk(disk: &Disk, facts: &Facts<'_>) -> Leftover {
    if !disk.unattached || !disk.is_os_disk {
        return Ok(None);
    }
    let found = find(&disk.id.name, &disk.tags, |owner| owner.disk(disk), facts)?;
    let is_volume = found.is_some() && facts.reads.volume_disks()?.contains(disk.id.name.lower());
    Ok(found.filter(|_| !is_volume))
}

fn find(
    name: &Name,
    tags: &Tags,
    own: impl FnOnce(Owner<'_>) -> Result<Owned, NotOurs>,
    facts: &Facts<'_>,
) -> Leftover {
    let related = RelatedNames::of_resource(name, tags);
    if facts.cluster.is_claimed(&related) {
        return Ok(None);
    }
    let owned = match own(facts.owner()?) {
        Ok(owned) => owned,
        Err(why) => return Ok(why.is_unrecognised().then_some(Err(why))),
    };
    facts.owners_are_listed(related.machine.is_some() || tags.claim.is_some())?;
    let has_vm = related.vm.as_ref().map_or(Ok(None), |vm| facts.vm(vm))?.is_some();
    Ok((!has_vm && facts.machine_of_resource(name, tags)?.is_none()).then_some(Ok(owned)))
}
