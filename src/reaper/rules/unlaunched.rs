//! Finds what belongs to a NodeClaim that has no providerID.
//!
//! Usually nothing does. But a restore from a backup drops a NodeClaim's status, and older versions of Karpenter write
//! the providerID only when the create has ended. Once such a NodeClaim is gone, Karpenter's garbage collector deletes
//! its VM without a drain.

use super::keep;
use crate::{
    model::{
        azure::Vm,
        cluster::{Claim, Node},
        finding::Protection,
    },
    reaper::evidence::{Gap, Sight, World},
};

pub struct Instance<'a> {
    pub vm: Option<&'a Vm>,
    /// A Node that may run pods.
    pub busy_node: Option<&'a Node>,
    pub protection: Option<Protection>,
}

pub fn instance<'a>(claim: &'a Claim, world: &World<'a>) -> Result<Instance<'a>, Gap> {
    let kin = world.kin_of_claim_and_machine(claim);
    let nodes = world.cluster.nodes_of(&kin);
    for node in world.busy(&nodes, None, None)? {
        if world.any_live(&[node])? {
            let vm = node.vm_in(&world.settings.scope).and_then(|name| world.vm(name).ok().flatten());
            return Ok(Instance { vm, busy_node: Some(node), protection: None });
        }
        let sight = world.vm_of_node(node)?;
        if !matches!(sight, Sight::Gone(..)) && !world.busy(&[node], None, sight.existing())?.is_empty() {
            return Ok(Instance { vm: sight.existing(), busy_node: Some(node), protection: None });
        }
    }

    let machine = match (&claim.machine, &kin.machine) {
        (Some(id), _) => world.machine(id),
        (None, name) => name.as_ref().map_or(Ok(None), |name| world.machine_named(name)),
    };
    let machine = unless_only_keep_is_at_stake(claim, machine)?;
    let of_node = nodes.iter().find_map(|node| node.vm_in(&world.settings.scope));
    let name = machine.and_then(|machine| world.likely_vm_of(machine)).or(of_node).or(kin.vm.as_ref());
    let vm = unless_only_keep_is_at_stake(claim, name.map_or(Ok(None), |name| world.vm(name)))?;
    let protection = match keep::annotated(&kin, None, world)? {
        None => unless_only_keep_is_at_stake(claim, keep::whole_node(&kin, vm, machine, world))?,
        annotated => annotated,
    };
    Ok(Instance { vm, busy_node: None, protection })
}

/// All scale-up waits for this NodeClaim, so an Azure outage must not hold it. Where Karpenter's own conditions say
/// that it never launched and no Node runs pods, a failed read counts as having found nothing.
fn unless_only_keep_is_at_stake<T>(claim: &Claim, read: Result<Option<T>, Gap>) -> Result<Option<T>, Gap> {
    match read {
        Err(Gap::Unknown(_) | Gap::Deferred) if claim.has_conditions => Ok(None),
        other => other,
    }
}
