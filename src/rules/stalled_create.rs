//! `stalled-create`: a NodeClaim has no providerID or no Node, and its timeout has passed.

use std::time::Duration;

use super::shared::{create, describe, unlaunched};
use crate::{
    facts::Facts,
    model::cluster::NodeClaim,
    rules::{
        finding::Problem,
        spec::{Backoff, Breaker, Check, Effect, EnforcedBy, Found, RuleSpec},
    },
    util::time,
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "past the timeout for a create",
    effect: Effect::Act {
        checks: &[Check::DeleteNodeClaim(claim)],
        grace: Duration::from_secs(30),
        breaker: Breaker::Exempt { why: "Karpenter's own timeout would delete the NodeClaim too" },
        pool_backoff: Backoff::DoesNotApply,
        enforced_by: EnforcedBy::GlobalMode,
    },
};

fn claim<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Found {
    if claim.is_creating() && claim.provider_id.is_none() {
        return without_provider_id(claim, facts);
    }
    if !create::awaits_node(claim, facts) {
        return Ok(None);
    }
    let timeout = create::timeout(claim, facts)?;
    if facts.age(claim.meta.created) < timeout {
        return Ok(None);
    }
    let (age, timeout, status) = (facts.ago(claim.meta.created), time::show(timeout), facts.vm_of(claim)?);
    let message =
        format!("This NodeClaim has no Node after {age}, and the timeout is {timeout}; {}.", describe::vm(status));
    Ok(Some(Problem::new(message).billed(status.existing())))
}

fn without_provider_id<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Found {
    let age = facts.age(claim.meta.created);
    // Karpenter gives a NodeClaim that has no NodePool its providerID only when the whole create has ended.
    let mut timeout =
        if claim.meta.pool.is_some() { facts.policy.launch_timeout } else { create::timeout(claim, facts)? };
    if age < timeout {
        return Ok(None);
    }
    let instance = unlaunched::instance(claim, facts)?;
    // Before v1.4, the Azure provider did the same for every NodeClaim.
    if instance.vm.is_some_and(|vm| vm.state.is("Creating") || vm.state.is("Updating")) {
        timeout = timeout.max(create::timeout(claim, facts)?);
    }
    if age < timeout || instance.busy_node.is_some() {
        return Ok(None);
    }
    let (age, timeout) = (time::show(age), time::show(timeout));
    let message = format!("This NodeClaim has no providerID after {age}, and the timeout is {timeout}.");
    Ok(Some(Problem::new(message).billed(instance.vm)))
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let creating = |minutes| Scenario::healthy().unregistered().created(minutes).vm_is("Creating");
        let unlaunched = |minutes| Scenario::healthy().unlaunched().without_vm().created(minutes);
        let launching = |minutes| Scenario::healthy().unlaunched().created(minutes).vm_is("Creating");
        let (restored, of_machine) = (|| Scenario::healthy().restored(), || Scenario::with_machine().restored());
        let timeout = |text: &str| Some(text.to_owned());
        let keep = |vm: &mut Vm| vm.tags.keep = reason();
        let machine_gone =
            || Scenario::with_machine().restored().without_node().without_machine().vm(|vm| vm.tags.keep = reason());
        check(
            Rule::StalledCreate,
            [
                ("no Node after the create timeout", creating(17), Acts),
                ("no Node within the create timeout", creating(15), Nothing),
                ("a Node has joined", Scenario::healthy().not_yet_registered(), Nothing),
                ("its own timeout has passed", creating(4).claim(|claim| claim.create_timeout = timeout("3m")), Acts),
                (
                    "its NodePool's timeout has passed",
                    creating(4).pool(|pool| pool.create_timeout = timeout("3m")),
                    Acts,
                ),
                (
                    "its NodePool's timeout is unreadable",
                    creating(4).pool(|pool| pool.create_timeout = timeout("soon")),
                    Nothing,
                ),
                ("the VM is kept", creating(17).vm(keep), Protected(Kept)),
                ("no providerID after the launch timeout", unlaunched(7), Acts),
                ("no providerID within the launch timeout", unlaunched(5), Nothing),
                ("restored, and a kept VM has outlived its Machine", machine_gone(), Protected(Kept)),
                ("the same, without the list of VMs", machine_gone().lists_fail(&[Kind::Vm]), CannotTell),
                ("no NodePool, within the create timeout", unlaunched(7).standalone(), Nothing),
                ("no NodePool, after the create timeout", unlaunched(17).standalone(), Acts),
                ("no providerID while the VM is being created", launching(8), Nothing),
                ("no providerID and a create that hangs", launching(17), Acts),
                (
                    "never launched, and Azure does not answer",
                    unlaunched(7).azure_reads_fail().lists_fail(Kind::ALL),
                    Acts,
                ),
                ("a listed VM cannot be read", launching(17).azure_reads_fail(), CannotConfirm),
                ("restored, with a live Node", restored(), Nothing),
                ("restored, with the live Node of a Machine", of_machine(), Nothing),
                ("restored, with a silent Node on a running VM", restored().silent(), Nothing),
                ("restored, with a dead Node and no VM", restored().silent().without_vm(), Acts),
                ("restored, with a VM and no Node", restored().without_node(), Acts),
                ("restored, with a kept VM", restored().without_node().vm(keep), Protected(Kept)),
                ("restored, with the kept VM of a Machine", of_machine().without_node().vm(keep), Protected(Kept)),
                (
                    "restored, with a Machine that names no VM",
                    of_machine().without_node().without_vm().machine_names_no_vm(),
                    Protected(MachineVmUnknown),
                ),
                (
                    "restored, and Azure does not answer",
                    restored().without_node().azure_reads_fail().lists_fail(Kind::ALL),
                    CannotTell,
                ),
            ],
        );
    }
}
