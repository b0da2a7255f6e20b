//! `orphan-nic`: a NIC of ours has outlived its VM, or never had one.

use std::time::Duration;

use super::shared::leftover;
use crate::{
    facts::Facts,
    model::{azure::Nic, ownership::Owned},
    rules::{
        finding::{Cost, Problem},
        spec::{Backoff, Breaker, Check, Effect, EnforcedBy, Found, RuleSpec},
    },
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "leaked",
    effect: Effect::Act {
        checks: &[Check::DeleteNic(nic)],
        grace: Duration::from_mins(3),
        breaker: Breaker::Exempt { why: "an unattached NIC holds no data" },
        pool_backoff: Backoff::DoesNotApply,
        enforced_by: EnforcedBy::GlobalMode,
    },
};

fn nic(nic: &Nic, facts: &Facts<'_>) -> Found<(Problem, Owned)> {
    let Some(Ok(owned)) = leftover::nic(nic, facts)? else { return Ok(None) };
    let problem = Problem::new("This NIC is not attached, and no VM, Machine or NodeClaim refers to it.");
    Ok(Some((Problem { cost: Some(Cost::Addresses(nic.addresses)), ..problem }, owned)))
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let leaked = || Scenario::healthy().only_nic_and_disk();
        check(
            Rule::OrphanNic,
            [
                ("nothing refers to it", leaked(), Acts),
                ("its Machine is gone too", Scenario::with_machine().only_nic_and_disk().without_machine(), Acts),
                ("its Machine is still there", Scenario::with_machine().only_nic_and_disk(), Nothing),
                (
                    "a NodeClaim without a providerID has its name",
                    Scenario::healthy().unlaunched().without_vm(),
                    Nothing,
                ),
                ("a VM has its name", Scenario::healthy().without_claim().nic(|nic| nic.in_use = false), Nothing),
                ("a private endpoint uses it", leaked().nic(|nic| nic.in_use = true), Nothing),
                ("it is another cluster's", leaked().nic(|nic| nic.tags.cluster = Name::new("prod-2")), Nothing),
                ("it has no tags", leaked().nic(|nic| nic.tags = Tags::default()), Nothing),
                ("it is kept", leaked().nic(|nic| nic.tags.keep = reason()), Protected(Kept)),
                ("its NodePool is kept", leaked().pool_kept(), Protected(Kept)),
                ("VMs cannot be listed", leaked().lists_fail(&[Kind::Vm]), CannotTell),
                ("Machines cannot be listed, and none can own it", leaked().lists_fail(&[Kind::Machine]), Acts),
            ],
        );
    }
}
