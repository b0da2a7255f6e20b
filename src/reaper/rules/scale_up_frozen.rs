//! `scale-up-frozen`: a NodeClaim has no providerID, and Karpenter adds no node until it has one or is gone.

use std::time::Duration;

use serde_json::json;

use super::{
    Verdict, drain,
    unlaunched::{self, Instance},
};
use crate::{
    model::{
        cluster::{Claim, Meta},
        command::Command,
        finding::{Finding, Rule, release_command},
        id::{ResourceId, ResourceType},
        time::mins,
    },
    reaper::evidence::{Gap, World},
};

/// A usual launch takes seconds.
const FROZEN_AFTER: Duration = mins(1);

pub fn claim<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    let Claim { meta, provider_id: None, launch_error, .. } = claim else { return Ok(None) };
    if world.age(meta.created) <= FROZEN_AFTER {
        return Ok(None);
    }
    let mut message = format!(
        "Has had no providerID for {}. Karpenter adds no node while any claim lacks one.",
        world.ago(meta.created)
    );
    message.extend(launch_error.iter().map(|error| format!(" Its launch says: {error}")));
    let (obstacle, commands) = match unlaunched::instance(claim, world) {
        Ok(instance) => advice(meta, instance, world)?,
        Err(gap @ Gap::Need(_)) => return Err(gap),
        Err(_) => (Some("its VM could not be checked".to_owned()), Vec::new()),
    };
    message.extend(obstacle.iter().map(|obstacle| format!(" Do not delete it: {obstacle}.")));
    Ok(Some(Finding::new(Rule::ScaleUpFrozen, meta, message).because(obstacle).ended_by(commands)))
}

/// Why deleting the NodeClaim would do harm, if it would, and what to run.
fn advice<'a>(claim: &Meta, instance: Instance<'a>, world: &World<'a>) -> Result<(Option<String>, Vec<Command>), Gap> {
    let scope = &world.settings.scope;
    // Karpenter deletes the VM of a deleting NodeClaim that has not registered without draining its Node.
    let can_be_restored = !claim.is_deleting();
    Ok(match instance {
        Instance { busy_node: Some(node), .. } => {
            let commands = match (node.vm_in(scope).filter(|_| can_be_restored), &node.provider_id) {
                (Some(_), Some(id)) => vec![set_provider_id(claim, &id.text)],
                (Some(vm), None) => vec![set_provider_id(claim, &provider_id(&scope.id(ResourceType::Vm, vm)))],
                (None, _) => drain::commands(node, claim.deleting_since, world)?,
            };
            (Some(format!("its Node {} may run pods", node.meta.name)), commands)
        }
        Instance { vm, protection: Some(protection), .. } => {
            let restore = vm.filter(|_| can_be_restored).map(|vm| vec![set_provider_id(claim, &provider_id(&vm.id))]);
            (Some(protection.message), restore.unwrap_or(protection.commands))
        }
        Instance { .. } => {
            let delete = can_be_restored.then(|| claim.delete_command());
            let release = claim.has_karpenter_finalizer().then(|| release_command(&claim.name));
            (None, delete.into_iter().chain(release).collect())
        }
    })
}

/// Spelled as Karpenter spells it, since its garbage collector compares with letter case.
fn provider_id(vm: &ResourceId) -> String {
    let (subscription, group, name) = (vm.scope.subscription.lower(), vm.scope.group.lower(), vm.name.lower());
    format!("azure:///subscriptions/{subscription}/resourceGroups/{group}/providers/{}/{name}", vm.kind.path())
}

fn set_provider_id(claim: &Meta, provider_id: &str) -> Command {
    let patch = json!({"status": {"providerID": provider_id}}).to_string();
    claim.kubectl("patch").with(&["--subresource=status", "--type=merge", "-p", &patch])
}
