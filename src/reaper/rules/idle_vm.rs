//! `missing-node`, `stopped-vm` and `uninitialized-node`: a VM is paid for and of no use. Only a person knows why.

use super::{Verdict, billed, describe, drain, silence, stalled_create, vm_id};
use crate::{
    model::{
        azure::Vm,
        cluster::Claim,
        finding::{Finding, Rule},
    },
    reaper::evidence::{Kin, Sight, World},
};

pub fn claim<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    let Some(name) = world.settings.vm_of(claim).filter(|_| !claim.meta.is_deleting()) else { return Ok(None) };
    let nodes = world.cluster.nodes_of(&Kin::of_claim(claim));
    if !claim.is_registered() && nodes.is_empty() {
        return Ok(None);
    }
    let report = |rule, message, vm: Option<&Vm>| {
        let finding = Finding::new(rule, &claim.meta, message).about(vm_id(world, Some(name))).wasting(billed(vm));
        finding.ended_by([claim.meta.delete_command()])
    };
    if !world.any_live(&nodes)? {
        let sight = world.vm_of(claim)?;
        match sight {
            Sight::Gone(..) | Sight::NotInScope => return Ok(None),
            Sight::Exists(vm) if vm.is_stopped() => {
                let message = format!("{}, and {}.", describe(sight), silence(&nodes, world)?);
                return Ok(Some(report(Rule::StoppedVm, message, Some(vm))));
            }
            Sight::Exists(vm) if nodes.is_empty() => {
                let message = format!("Registered, but its Node is gone while {}.", describe(sight));
                return Ok(Some(report(Rule::MissingNode, message, Some(vm))));
            }
            Sight::Exists(_) | Sight::Awaited => {}
        }
    }
    let since = claim.registered.unwrap_or(claim.meta.created);
    if claim.initialized.is_some() || world.age(since) < stalled_create::create_timeout(claim, world)? {
        return Ok(None);
    }
    let message = match claim.is_registered() {
        true => format!(
            "Registered {} ago and still not initialized: look at its Node's taints and resources.",
            world.ago(since)
        ),
        false => {
            format!("Has a Node, but Karpenter has not registered it after {}. Is Karpenter running?", world.ago(since))
        }
    };
    let finding = report(Rule::UninitializedNode, message, world.vm(name).ok().flatten());
    // Karpenter does not drain the Node of a NodeClaim that it has not registered.
    for node in nodes.iter().filter(|_| !claim.is_registered()) {
        if world.load(node)?.pods.iter().any(|pod| pod.is_work) {
            return Ok(Some(Finding { commands: drain::commands(node, None, world)?, ..finding }));
        }
    }
    Ok(Some(finding))
}
