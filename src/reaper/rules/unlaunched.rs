//! Finds what belongs to a NodeClaim that has no providerID.
//!
//! Usually nothing does. But a restore from a backup drops a NodeClaim's status, and older versions of Karpenter write
//! the providerID only when the create has ended. Once such a NodeClaim is gone, Karpenter's garbage collector deletes
//! its VM without a drain.

use super::{keep, orphan_vm};
use crate::{
    model::{
        azure::{Machine, Vm},
        cluster::{Claim, Node},
        finding::Protection,
    },
    reaper::evidence::{Depth, Gap, Kin, Sight, World},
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
    let machine = none_if_tolerated(machine, |gap| may_do_without(gap, claim, &kin, world))?;
    let tolerates = |gap: &Gap| machine.is_none() && may_do_without(gap, claim, &kin, world);
    let of_node = nodes.iter().find_map(|node| node.vm_in(&world.settings.scope));
    let name = machine.and_then(|machine| world.likely_vm_of(machine)).or(of_node).or(kin.vm.as_ref());
    let vm = none_if_tolerated(name.map_or(Ok(None), |name| world.vm(name)), tolerates)?;
    let mut protection = keep::whole_node(&kin, vm, machine, world)?;
    let has_unknown_vm = |machine: &&Machine| machine.vm().is_none() && vm.is_none() && !is_known_unlaunched(claim);
    if let Some(machine) = machine.filter(has_unknown_vm).filter(|_| protection.is_none()) {
        protection = world.owner()?.machine(machine).ok().as_ref().map(orphan_vm::vm_is_unknown);
    }
    Ok(Instance { vm, busy_node: None, protection })
}

/// Karpenter's own conditions say that the NodeClaim has not launched. A restored NodeClaim has none.
fn is_known_unlaunched(claim: &Claim) -> bool {
    claim.has_conditions && claim.launched.is_none()
}

/// All scale-up waits for this NodeClaim, so an Azure outage must not hold it. A read that gave no answer counts as
/// having found nothing if the NodeClaim is known not to have launched, and no list shows a VM or Machine for it.
fn may_do_without(gap: &Gap, claim: &Claim, kin: &Kin, world: &World<'_>) -> bool {
    let is_listed = world.is_instance_listed(kin);
    is_known_unlaunched(claim)
        && match (gap, world.depth) {
            (Gap::Need(_), _) => false,
            // Our own rate limit is no outage: a later sweep can make the read.
            (Gap::Deferred, Depth::LastLook(_)) => is_listed == Some(false),
            (Gap::Deferred | Gap::Unknown(_), _) => is_listed != Some(true),
        }
}

fn none_if_tolerated<T>(read: Result<Option<T>, Gap>, tolerates: impl Fn(&Gap) -> bool) -> Result<Option<T>, Gap> {
    read.or_else(|gap| if tolerates(&gap) { Ok(None) } else { Err(gap) })
}
