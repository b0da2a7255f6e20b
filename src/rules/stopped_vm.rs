//! `stopped-vm`: the VM of a registered NodeClaim is stopped. Only a person knows why, so we only report it.

use super::shared::describe;
use crate::{
    facts::{Facts, RelatedNames},
    model::cluster::NodeClaim,
    rules::{
        finding::Problem,
        spec::{Effect, Found, ReportCheck, RuleSpec},
    },
};

pub const SPEC: RuleSpec =
    RuleSpec { summary: "backed by a stopped VM", effect: Effect::Report { checks: &[ReportCheck::NodeClaim(claim)] } };

fn claim<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Found {
    let nodes = facts.cluster.nodes_of(&RelatedNames::of_claim(claim));
    if claim.meta.is_deleting() || (!claim.is_registered() && nodes.is_empty()) || facts.any_live(&nodes)? {
        return Ok(None);
    }
    let status = facts.vm_of(claim)?;
    let Some(vm) = status.existing().filter(|vm| vm.is_stopped()) else { return Ok(None) };
    let message = format!("{}, and {}.", describe::vm(status), describe::no_heartbeat(&nodes, facts)?);
    let since = nodes.first().map_or(Ok(None), |node| facts.heartbeat(node))?;
    Ok(Some(Problem { since, ..Problem::new(message).billed(Some(vm)).fixed_by([claim.meta.delete_command()]) }))
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let power = |state: &str| Scenario::healthy().silent().vm(|vm| vm.power = Some(state.into()));
        check(
            Rule::StoppedVm,
            [
                ("the VM is stopped", power("stopped"), Reports(StoppedVm)),
                (
                    "the VM is deallocated, and its Node is gone",
                    power("deallocated").without_node(),
                    Reports(StoppedVm),
                ),
                ("the VM is kept", power("stopped").vm(|vm| vm.tags.keep = reason()), Reports(Kept)),
                ("a data disk would go with it", power("stopped").data_disk(true), Reports(DataDiskWouldBeDeleted)),
                ("the VM is running", power("running"), Nothing),
                ("the NodeClaim is deleting", power("stopped").deleting(), Nothing),
            ],
        );
        assert!(commands(&power("stopped").claim_kept().finding(Rule::StoppedVm)).is_empty());
    }
}
