//! `orphan-nic`: our NIC has outlived its VM, or never had one.

use super::{Verdict, keep, subject, unrecognised};
use crate::{
    model::{
        azure::{Nic, Tags},
        finding::Kind,
        finding::{Action, Finding, Rule, Subject, Waste},
        id::ResourceId,
        ownership::{NotOurs, Owned, Owner},
    },
    reaper::evidence::{Kin, World},
};

pub fn nic<'a>(nic: &'a Nic, world: &World<'a>) -> Verdict {
    if nic.in_use {
        return Ok(None);
    }
    let subject = subject(Kind::Nic, &nic.id.name, &nic.incarnation, &nic.tags);
    let finding = leftover(Rule::OrphanNic, subject, (&nic.id, &nic.tags), |owner| owner.nic(nic), world)?;
    Ok(finding.map(|finding| finding.wasting(Some(Waste::Addresses(nic.addresses)))))
}

/// What NICs and disks share: ours, and no VM, Machine or claim fits it.
pub fn leftover(
    rule: Rule,
    subject: Subject,
    (id, tags): (&ResourceId, &Tags),
    own: impl FnOnce(Owner<'_>) -> Result<Owned, NotOurs>,
    world: &World<'_>,
) -> Verdict {
    let kin = Kin::of_resource(&id.name, tags);
    if world.cluster.is_claimed(&kin) {
        return Ok(None);
    }
    let owned = match own(world.owner()?) {
        Ok(owned) => owned,
        Err(why) => return Ok(unrecognised::resource(subject, id, &why)),
    };
    world.owners_are_listed(kin.machine.is_some() || tags.claim.is_some())?;
    if kin.vm.as_ref().map_or(Ok(None), |vm| world.vm(vm))?.is_some() || world.machine_behind(&id.name, tags)?.is_some()
    {
        return Ok(None);
    }
    let kept = keep::annotated(&kin, tags.pool.as_deref(), world)?.or(keep::tagged(subject.kind.noun(), tags));
    let finding = Finding::new(rule, subject, "Unattached, and no VM, Machine or claim fits it.".to_owned());
    Ok(Some(finding.about(Some(id)).doing(Action::DeleteResource(owned)).unless(kept)))
}
