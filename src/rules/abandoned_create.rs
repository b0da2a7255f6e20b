//! `abandoned-create`: the VM is up, but Karpenter restarted before it added the bootstrap extension.

use std::time::Duration;

use super::shared::create;
use crate::{
    facts::Facts,
    model::{azure::ProvisionMode, cluster::NodeClaim, naming::MachineShape},
    rules::{
        finding::Problem,
        spec::{Backoff, Breaker, Check, Effect, EnforcedBy, Found, RuleSpec},
    },
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "waiting for a create that Karpenter dropped",
    effect: Effect::Act {
        checks: &[Check::DeleteNodeClaim(claim)],
        grace: Duration::from_secs(90),
        breaker: Breaker::Exempt { why: "Karpenter replaces the NodeClaim, and it has never run a pod" },
        pool_backoff: Backoff::Applies,
        enforced_by: EnforcedBy::GlobalMode,
    },
};

fn claim<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Found {
    let needs_extension =
        facts.settings.provision_mode == Some(ProvisionMode::Bootstrapping) && claim.machine.is_none();
    if !needs_extension || !create::awaits_node(claim, facts) {
        return Ok(None);
    }
    let Some(vm) = facts.vm_of(claim)?.existing() else { return Ok(None) };
    // A VM that has only the billing extension was created in another provision mode, and joins by itself.
    let was_finished = vm.bootstrapped || vm.has_billing_extension || vm.has_unnamed_extension;
    let is_of_machine = vm.tags.claim.is_some() || MachineShape::parse(&vm.id.name).is_some();
    if !vm.state.is("Succeeded") || was_finished || is_of_machine {
        return Ok(None);
    }
    let message = format!(
        "This NodeClaim will never get a Node: VM {} was created, but Karpenter did not add its bootstrap extension.",
        vm.id.name
    );
    Ok(Some(Problem::new(message).billed(Some(vm))))
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let bare = |scenario: Scenario| scenario.unregistered().created(3).vm(|vm| vm.has_billing_extension = false);
        let abandoned = || bare(Scenario::healthy()).mode(Some(ProvisionMode::Bootstrapping));
        check(
            Rule::AbandonedCreate,
            [
                ("the VM has no extension", abandoned(), Acts),
                ("the VM has the bootstrap extension", abandoned().vm(|vm| vm.bootstrapped = true), Nothing),
                ("the provision mode has changed", abandoned().vm(|vm| vm.has_billing_extension = true), Nothing),
                ("an extension has no name", abandoned().vm(|vm| vm.has_unnamed_extension = true), Nothing),
                ("the VM is still being created", abandoned().vm_is("Creating"), Nothing),
                ("the mode needs no extension", bare(Scenario::healthy()), Nothing),
                ("the mode is unknown", abandoned().mode(None), Nothing),
                (
                    "a Machine made the VM",
                    bare(Scenario::with_machine()).mode(Some(ProvisionMode::Bootstrapping)),
                    Nothing,
                ),
                ("the NodeClaim is kept", abandoned().claim_kept(), Protected(Kept)),
            ],
        );
    }
}
