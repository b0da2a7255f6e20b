//! `failed-create`: Azure could not create the VM, and Karpenter has not noticed.

use std::time::Duration;

use super::shared::{create, describe};
use crate::{
    facts::{Facts, VmStatus},
    model::cluster::NodeClaim,
    rules::{
        finding::Problem,
        spec::{Backoff, Breaker, Check, Effect, EnforcedBy, Found, RuleSpec},
    },
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "waiting for a create that failed",
    effect: Effect::Act {
        checks: &[Check::DeleteNodeClaim(claim)],
        grace: Duration::from_secs(45),
        breaker: Breaker::Exempt { why: "Karpenter replaces the NodeClaim, and it has never run a pod" },
        pool_backoff: Backoff::Applies,
        enforced_by: EnforcedBy::GlobalMode,
    },
};

fn claim<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Found {
    if !create::awaits_node(claim, facts) {
        return Ok(None);
    }
    let status = facts.vm_of(claim)?;
    let (state, error) = match status {
        // `Failed` is about the last operation, so a failed VM that is running may still join.
        VmStatus::Exists(vm) if vm.state.is("Failed") && !vm.may_be_running() => {
            (describe::vm(status), vm.error.as_ref())
        }
        _ => match facts.machine_of(claim)?.filter(|machine| machine.state.is("Failed")) {
            Some(machine) => (format!("Machine {} is Failed", machine.id.name), machine.error.as_ref()),
            None if matches!(status, VmStatus::Gone(..)) => (describe::vm(status), None),
            None => return Ok(None),
        },
    };
    let why = error.map(|error| format!(": {error}")).unwrap_or_default();
    let message = format!("This NodeClaim has no Node, and {state}{}.", why.trim_end_matches('.'));
    let azure_code = error.map(|error| error.code.clone()).filter(|code| !code.is_empty());
    let summary = azure_code.as_ref().map(|code| format!("{} ({code})", SPEC.summary));
    Ok(Some(Problem { summary, azure_code, ..Problem::new(message).billed(status.existing()) }))
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let creating = || Scenario::healthy().unregistered().created(5);
        let of_machine = |state| Scenario::with_machine().unregistered().created(5).without_vm().machine_is(state);
        check(
            Rule::FailedCreate,
            [
                ("the VM has failed", creating().vm_failed(), Acts),
                ("the VM never appeared", creating().without_vm(), Acts),
                ("the Machine has failed", of_machine("Failed"), Acts),
                ("the VM may still appear", creating().without_vm().created(1), Nothing),
                ("the Machine is still being created", of_machine("Creating"), Nothing),
                ("the VM is still being created", creating().vm_is("Creating"), Nothing),
                ("the VM has failed, but runs", creating().vm_is("Failed"), Nothing),
                ("Azure shows no power state", creating().vm_failed().vm(|vm| vm.has_statuses = false), Nothing),
                ("a Node has joined", Scenario::healthy().not_yet_registered().vm_failed(), Nothing),
                ("the NodePool is kept", creating().vm_failed().pool_kept(), Protected(Kept)),
                ("the NIC is kept", creating().vm_failed().nic(|nic| nic.tags.keep = reason()), Protected(Kept)),
                ("Azure does not answer", creating().vm_failed().azure_reads_fail(), CannotTell),
            ],
        );
    }

    #[test]
    fn the_finding_has_azures_code_the_vm_size_and_the_start_of_the_create() {
        let finding = Scenario::healthy().unregistered().created(5).vm_failed().finding(Rule::FailedCreate);
        assert_eq!(finding.problem.azure_code.as_deref(), Some("AllocationFailed"));
        assert_eq!((finding.vm_size.as_deref(), finding.problem.since), (Some("Standard_D4s_v5"), Some(ago(5))));
    }
}
