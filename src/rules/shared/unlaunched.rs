//! Finds what belongs to a NodeClaim that has no providerID.
//!
//! Usually nothing does. But a restore from a backup drops a NodeClaim's status, and older versions of Karpenter write
//! the providerID only when the create has ended. Once such a NodeClaim is gone, Karpenter's garbage collector deletes
//! its VM without a drain.

use super::{instance, keep};
use crate::{
    facts::{Facts, Missing, ReadMode, RelatedNames, VmStatus},
    model::{
        azure::{Machine, Vm},
        cluster::{Node, NodeClaim},
    },
    rules::finding::Protection,
};

pub struct Instance<'a> {
    pub vm: Option<&'a Vm>,
    /// A Node that may run pods.
    pub busy_node: Option<&'a Node>,
    pub protection: Option<Protection>,
}

pub fn instance<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Result<Instance<'a>, Missing> {
    let related = facts.names_of_claim_and_machine(claim);
    let nodes = facts.cluster.nodes_of(&related);
    for node in facts.nodes_in_use(&nodes, None, None)? {
        if facts.any_live(&[node])? {
            let vm = node.vm_in(&facts.settings.scope).and_then(|name| facts.vm(name).ok().flatten());
            return Ok(Instance { vm, busy_node: Some(node), protection: None });
        }
        let status = facts.vm_of_node(node)?;
        if !matches!(status, VmStatus::Gone(..)) && !facts.nodes_in_use(&[node], None, status.existing())?.is_empty() {
            return Ok(Instance { vm: status.existing(), busy_node: Some(node), protection: None });
        }
    }

    let machine = match (&claim.machine, &related.machine) {
        (Some(id), _) => facts.machine(id),
        (None, name) => name.as_ref().map_or(Ok(None), |name| facts.machine_named(name)),
    };
    let machine = none_if_tolerated(machine, |missing| may_do_without(missing, claim, &related, facts))?;
    let tolerates = |missing: &Missing| machine.is_none() && may_do_without(missing, claim, &related, facts);
    let of_node = nodes.iter().find_map(|node| node.vm_in(&facts.settings.scope));
    let name = machine.and_then(|machine| facts.likely_vm_of(machine)).or(of_node).or(related.vm.as_ref());
    let vm = none_if_tolerated(name.map_or(Ok(None), |name| facts.vm(name)), tolerates)?;
    // A VM can outlive its Machine, and then only the list of VMs has its name.
    if vm.is_none() && machine.is_none() && !is_known_unlaunched(claim) {
        facts.vms_are_listed()?;
    }
    let mut protection = keep::on_vm(&related, vm, machine, facts)?;
    let has_unknown_vm = |machine: &&Machine| machine.vm().is_none() && vm.is_none() && !is_known_unlaunched(claim);
    if let Some(machine) = machine.filter(has_unknown_vm).filter(|_| protection.is_none()) {
        protection = facts.owner()?.machine(machine).ok().as_ref().map(instance::vm_is_unknown);
    }
    Ok(Instance { vm, busy_node: None, protection })
}

/// Karpenter's own conditions say that the NodeClaim has not launched. A restored NodeClaim has none.
fn is_known_unlaunched(claim: &NodeClaim) -> bool {
    claim.has_conditions && claim.launched.is_none()
}

/// All scale-up waits for this NodeClaim, so an Azure outage must not hold it. A read that gave no answer counts as
/// having found nothing if the NodeClaim is known not to have launched, and no list shows a VM or Machine for it.
fn may_do_without(missing: &Missing, claim: &NodeClaim, related: &RelatedNames, facts: &Facts<'_>) -> bool {
    let is_listed = facts.is_instance_listed(related);
    is_known_unlaunched(claim)
        && match (missing, facts.mode) {
            (Missing::NotFetched(_), _) => false,
            // Our own rate limit is no outage: a later sweep can make the read.
            (Missing::Deferred, ReadMode::Live(_)) => is_listed == Some(false),
            (Missing::Deferred | Missing::Failed(_), _) => is_listed != Some(true),
        }
}

fn none_if_tolerated<T>(
    read: Result<Option<T>, Missing>,
    tolerates: impl Fn(&Missing) -> bool,
) -> Result<Option<T>, Missing> {
    read.or_else(|missing| if tolerates(&missing) { Ok(None) } else { Err(missing) })
}
