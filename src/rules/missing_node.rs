//! `missing-node`: a NodeClaim has registered and its VM is running, but its Node is gone.

use super::shared::describe;
use crate::{
    facts::{Facts, RelatedNames},
    model::cluster::NodeClaim,
    rules::{
        finding::Problem,
        spec::{Effect, Found, ReportCheck, RuleSpec},
    },
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "billed for a VM that has no Node",
    effect: Effect::Report { checks: &[ReportCheck::NodeClaim(claim)] },
};

fn claim<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Found {
    if claim.meta.is_deleting()
        || !claim.is_registered()
        || !facts.cluster.nodes_of(&RelatedNames::of_claim(claim)).is_empty()
    {
        return Ok(None);
    }
    let status = facts.vm_of(claim)?;
    let Some(vm) = status.existing().filter(|vm| !vm.is_stopped()) else { return Ok(None) };
    let message = format!("This NodeClaim has registered, but its Node is gone while {}.", describe::vm(status));
    Ok(Some(Problem::new(message).billed(Some(vm)).fixed_by([claim.meta.delete_command()])))
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let missing = || Scenario::healthy().without_node();
        check(
            Rule::MissingNode,
            [
                ("the VM is running", missing(), Reports(MissingNode)),
                ("the VM is stopped", missing().vm(|vm| vm.power = Some("stopped".into())), Nothing),
                ("the VM is gone", missing().without_vm(), Nothing),
                ("the Node has not joined yet", missing().unregistered(), Nothing),
            ],
        );
    }
}
