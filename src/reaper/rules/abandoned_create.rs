//! `abandoned-create`: the VM is up, but the Karpenter that would have bootstrapped it has restarted.

use super::{Verdict, stalled_create};
use crate::{
    model::{azure::ProvisionMode, cluster::Claim, finding::Rule, naming::MachineShape},
    reaper::evidence::World,
};

pub fn claim<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    let needs_extension =
        world.settings.provision_mode == Some(ProvisionMode::Bootstrapping) && claim.machine.is_none();
    if !needs_extension || !stalled_create::awaits_node(claim, world) {
        return Ok(None);
    }
    let Some(vm) = world.vm_of(claim)?.existing() else { return Ok(None) };
    // A VM with the billing extension alone was made in another provision mode, and joins by itself.
    let was_finished = vm.bootstrapped || vm.has_billing_extension || vm.has_unnamed_extension;
    if !vm.state.is("Succeeded")
        || was_finished
        || vm.tags.claim.is_some()
        || MachineShape::parse(&vm.id.name).is_some()
    {
        return Ok(None);
    }
    let message =
        format!("Has no Node and never will: VM {} Succeeded, but nobody added its bootstrap extension.", vm.id.name);
    stalled_create::replace(Rule::AbandonedCreate, claim, message, world).map(Some)
}
