//! `stalled-termination`: a deleting claim's VM holds no work, and still nobody has deleted it.

use super::{Verdict, billed, describe, keep, orphan_vm, unrecognised, vm_id};
use crate::{
    model::{
        cluster::Claim,
        finding::{Action, Finding, Rule},
    },
    reaper::evidence::World,
};

pub fn claim<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    let (Some(since), Some(name)) = (claim.meta.deleting_since, world.settings.vm_of(claim)) else { return Ok(None) };
    let kin = world.kin_of_claim_and_machine(claim);
    let nodes = world.cluster.nodes_of(&kin);
    // A drain can rightly take days, and costs no call to Azure while its Node lives.
    if world.any_live(&nodes)? && !world.busy(&nodes, Some(claim), None)?.is_empty() {
        return Ok(None);
    }
    let sight = world.vm_of(claim)?;
    let vm = sight.existing();
    if !world.busy(&nodes, Some(claim), vm)?.is_empty() {
        return Ok(None);
    }

    let machine = world.machine_of(claim)?;
    let (owned, noun, state) = match (machine, vm) {
        (Some(machine), _) => (
            world.owner()?.machine(machine),
            "Machine",
            format!("Machine {} is {} and {}", machine.id.name, machine.state, describe(sight)),
        ),
        (None, Some(vm)) => (world.owner()?.vm(vm, Some(&claim.meta.name)), "VM", describe(sight)),
        (None, None) => return Ok(None),
    };
    let message = format!("Deleting for {} with no work left on it, but {state}.", world.ago(since));
    let finding = Finding::new(Rule::StalledTermination, &claim.meta, message)
        .about(vm_id(world, Some(name)))
        .wasting(billed(vm));
    let not_ours = |why| unrecognised::not_ours(&claim.meta, why);

    // The Nodes above are those of the claim's VM. They say nothing of a Machine that stands for another.
    let stands_for_vm = machine.map_or(Some(true), |machine| machine.stands_for(name));
    if stands_for_vm == Some(false) {
        return Ok(Some(finding.unless(Some(not_ours("its Machine stands for another VM".to_owned())))));
    }
    let owned = match owned {
        Ok(owned) => owned,
        Err(why) => return Ok(Some(finding.unless(Some(not_ours(format!("the {noun} is not provably ours: {why}")))))),
    };
    let unknown_vm = stands_for_vm.is_none().then(|| orphan_vm::vm_is_unknown(&owned));
    let finding = finding.doing(Action::DeleteResource(owned));
    Ok(Some(finding.unless(keep::whole_node(&kin, vm, machine, world)?).unless(unknown_vm)))
}
