//! `uninitialized-node`: a NodeClaim's Node has joined, but has not become usable within the create timeout.

use super::shared::{create, drain};
use crate::{
    facts::{Facts, RelatedNames, VmStatus},
    model::cluster::NodeClaim,
    rules::{
        finding::Problem,
        spec::{Effect, Found, ReportCheck, RuleSpec},
    },
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "billed for a Node that never became usable",
    effect: Effect::Report { checks: &[ReportCheck::NodeClaim(claim)] },
};

fn claim<'a>(claim: &'a NodeClaim, facts: &Facts<'a>) -> Found {
    let is_in_progress = claim.initialized.is_none() && !claim.meta.is_deleting();
    let Some(name) = facts.settings.vm_of(claim).filter(|_| is_in_progress) else { return Ok(None) };
    let nodes = facts.cluster.nodes_of(&RelatedNames::of_claim(claim));
    let since = claim.registered.unwrap_or(claim.meta.created);
    if (nodes.is_empty() && !claim.is_registered()) || facts.age(since) < create::timeout(claim, facts)? {
        return Ok(None);
    }
    // Other rules report a VM that is gone, is stopped or has lost its Node.
    let is_for_another_rule = !facts.any_live(&nodes)?
        && match facts.vm_of(claim)? {
            VmStatus::Exists(vm) => vm.is_stopped() || nodes.is_empty(),
            VmStatus::Gone(..) | VmStatus::NotInScope => true,
            VmStatus::Awaited => false,
        };
    if is_for_another_rule {
        return Ok(None);
    }
    let age = facts.ago(since);
    let message = match claim.is_registered() {
        true => {
            let why = claim.initialization_error.as_ref().map(|why| format!("Karpenter says: {why}"));
            let why = why.unwrap_or_else(|| "Check its Node's taints and resources".to_owned());
            format!("This NodeClaim registered {age} ago and is still not initialized. {why}.")
        }
        false => {
            format!("This NodeClaim has a Node, but Karpenter has not registered it after {age}. Is Karpenter running?")
        }
    };
    let problem = Problem { since: Some(since), ..Problem::new(message).billed(facts.vm(name).ok().flatten()) };
    // Karpenter does not drain the Node of a NodeClaim that it has not registered.
    for node in nodes.iter().filter(|_| !claim.is_registered()) {
        if facts.workloads(node)?.pods.iter().any(|pod| pod.is_work) {
            return Ok(Some(problem.fixed_by(drain::commands(node, None, facts)?)));
        }
    }
    Ok(Some(problem.fixed_by([claim.meta.delete_command()])))
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let uninitialized = || Scenario::healthy().uninitialized();
        check(
            Rule::UninitializedNode,
            [
                ("it registered an hour ago", uninitialized(), Reports(UninitializedNode)),
                (
                    "Karpenter has not registered the Node",
                    Scenario::healthy().not_yet_registered(),
                    Reports(UninitializedNode),
                ),
                ("it registered a moment ago", uninitialized().created(2), Nothing),
                ("its VM is gone", uninitialized().silent().without_vm(), Nothing),
                ("it has no Node", uninitialized().unregistered(), Nothing),
            ],
        );
    }

    #[test]
    fn pods_on_a_node_that_karpenter_will_not_drain_are_drained_by_hand() {
        let busy = Scenario::healthy().not_yet_registered().running_pod();
        let with_clock_behind = busy.clone().heartbeat(Some(ago(3)));
        for finding in [busy, with_clock_behind].map(|scenario| scenario.finding(Rule::UninitializedNode)) {
            assert!(commands(&finding)[0].starts_with("kubectl drain "), "{finding:?}");
        }
    }
}
