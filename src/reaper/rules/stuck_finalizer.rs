//! `stuck-finalizer`: a deleting object whose VM is gone has nothing left to wait for.

use super::{Verdict, describe, keep, silence, unlaunched, vm_id};
use crate::{
    model::{
        cluster::{Claim, Meta, Node},
        finding::{Action, Finding, Rule},
    },
    reaper::evidence::{Kin, Sight, World},
};

fn is_held(object: &Meta) -> bool {
    object.is_deleting() && object.has_karpenter_finalizer()
}

pub fn claim<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    if !is_held(&claim.meta) {
        return Ok(None);
    }
    let kin = Kin::of_claim(claim);
    if claim.provider_id.is_none() {
        let instance = unlaunched::instance(claim, world)?;
        let evidence =
            if instance.vm.is_some() { "it has no providerID and no Node in use" } else { "it never launched" };
        let finding = release(&claim.meta, evidence, vec![claim.meta.clone()], world).unless(instance.protection);
        return Ok(instance.busy_node.is_none().then_some(finding));
    }
    let nodes = world.cluster.nodes_of(&kin);
    if world.any_live(&nodes)? {
        return Ok(None);
    }
    let sight @ Sight::Gone(vm, _) = world.vm_of(claim)? else { return Ok(None) };

    // The proof is about this VM alone, so a Node that only shares a name with it is left be.
    let is_of_vm = |node: &&&Node| node.provider_id.is_none() || node.vm_in(&world.settings.scope) == Some(vm);
    let dead = nodes.iter().filter(is_of_vm).map(|node| &node.meta).filter(|node| is_held(node) || !node.is_deleting());
    let evidence = format!("{} and {}", describe(sight), silence(&nodes, world)?);
    let finding = release(&claim.meta, &evidence, dead.chain([&claim.meta]).cloned().collect(), world);
    Ok(Some(finding.about(vm_id(world, Some(vm))).unless(keep::annotated(&kin, None, world)?)))
}

pub fn node<'a>(node: &'a Node, world: &World<'a>) -> Verdict {
    if !is_held(&node.meta) {
        return Ok(None);
    }
    let kin = Kin::of_node(node);
    let goes_with_its_claim = |claim: &&Claim| is_held(&claim.meta) && claim.provider_id.is_some();
    if world.cluster.claims_of(&kin).iter().any(goes_with_its_claim) || world.any_live(&[node])? {
        return Ok(None);
    }
    let sight @ Sight::Gone(vm, _) = world.vm_of_node(node)? else { return Ok(None) };
    let evidence = format!("{} and {}", describe(sight), silence(&[node], world)?);
    let finding = release(&node.meta, &evidence, vec![node.meta.clone()], world);
    Ok(Some(finding.about(vm_id(world, Some(vm))).unless(keep::annotated(&kin, None, world)?)))
}

fn release(object: &Meta, evidence: &str, in_order: Vec<Meta>, world: &World<'_>) -> Finding {
    let age = world.ago(object.deleting_since.unwrap_or(object.created));
    Finding::new(Rule::StuckFinalizer, object, format!("Deleting for {age}, but {evidence}."))
        .doing(Action::Release(in_order))
}
