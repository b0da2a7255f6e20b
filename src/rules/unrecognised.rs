//! `unrecognised`: something looks like this cluster's, but we cannot prove it, so we leave it alone.

use super::shared::{describe, instance, keep, unclaimed};
use crate::{
    facts::{Facts, RelatedNames},
    model::{
        azure::{Machine, Vm},
        cluster::{Node, NodeClaim},
        kind::Kind,
        ownership::{NotOurs, Owned, Target},
    },
    rules::{
        finding::Problem,
        shared::{leftover, unclaimed::Unclaimed},
        spec::{Effect, Found, ReportCheck, RuleSpec},
    },
    util::text,
};

pub const SPEC: RuleSpec = RuleSpec {
    summary: "not recognised, and left alone",
    effect: Effect::Report {
        checks: &[
            ReportCheck::NodeClaim(claim),
            ReportCheck::Node(node),
            ReportCheck::Vm(vm),
            ReportCheck::Nic(|nic, facts| resource(Kind::Nic, leftover::nic(nic, facts)?)),
            ReportCheck::Disk(|disk, facts| resource(Kind::Disk, leftover::disk(disk, facts)?)),
        ],
    },
};

/// Reports a resource that has this cluster's tag, but not the names that Karpenter gives.
fn resource(kind: Kind, found: Option<Result<Owned, NotOurs>>) -> Found {
    let why = found.and_then(Result::err).filter(NotOurs::is_unrecognised);
    let message =
        |why| format!("This {} has the cluster's tag and no NodeClaim, but {why}, so it is left alone.", kind.noun());
    Ok(why.map(message).map(Problem::new))
}

fn vm<'a>(vm: &'a Vm, facts: &Facts<'a>) -> Found {
    match unclaimed::vm(vm, facts)? {
        Some(Unclaimed::NotOurs(why)) => resource(Kind::Vm, Some(Err(why))),
        Some(Unclaimed::OfMachine(machine)) => vm_of_machine(vm, machine, facts),
        _ => Ok(None),
    }
}

/// Reports a VM of ours whose Machine `orphan-vm` will never delete.
fn vm_of_machine(vm: &Vm, machine: &Machine, facts: &Facts<'_>) -> Found {
    let (why, is_foreign) = match facts.owner()?.machine(machine) {
        Ok(_) if facts.settings.machine_pool().as_ref() == Some(&machine.id.pool) => return Ok(None),
        Ok(_) => (format!("it is in the agent pool {}, which is not --machines-pool", machine.id.pool.name), false),
        Err(why) => (why.to_string(), why != NotOurs::Untagged),
    };
    let message = format!(
        "This VM has the cluster's tag and no NodeClaim, but its Machine {} is left alone: {why}.",
        machine.id.name
    );
    let mut related = RelatedNames::of_resource(&vm.id.name, &vm.tags);
    related.extend(RelatedNames::of_machine(machine));
    let may_go = !is_foreign
        && facts.nodes_in_use(&facts.cluster.nodes_of(&related), None, None)?.is_empty()
        && keep::on_vm(&related, Some(vm), Some(machine), facts)?.is_none();
    Ok(Some(Problem::new(message).fixed_by(may_go.then(|| Target::Machine(machine.id.clone()).delete_command()))))
}

/// Reports a deleting NodeClaim whose VM we cannot read.
fn claim(claim: &NodeClaim, facts: &Facts<'_>) -> Found {
    let is_elsewhere = claim.meta.is_deleting() && facts.settings.vm_of(claim).is_none();
    let Some(id) = claim.provider_id.as_ref().filter(|_| is_elsewhere) else { return Ok(None) };
    Ok(Some(Problem::new(format!(
        "{}, but its providerID is not a VM in this cluster's node resource group, so it is left alone: {}",
        describe::deleting(&claim.meta, facts),
        text::excerpt(&id.text)
    ))))
}

/// Reports a deleting Node that waits for a VM that `orphan-vm` may not delete.
fn node<'a>(node: &'a Node, facts: &Facts<'a>) -> Found {
    let is_held = node.meta.is_deleting() && node.meta.has_karpenter_finalizer();
    if !is_held || !facts.cluster.claims_of(&RelatedNames::of_node(node)).is_empty() {
        return Ok(None);
    }
    let Some(vm) = facts.vm_of_node(node)?.existing() else { return Ok(None) };
    let Err(why) = facts.owner()?.vm(vm, None) else { return Ok(None) };
    if !facts.nodes_in_use(&[node], None, Some(vm))?.is_empty() {
        return Ok(None);
    }
    let message = format!(
        "This Node is deleting and empty, but waits for VM {}. That VM may not be this cluster's, because {why}.",
        vm.id.name
    );
    Ok(Some(Problem::new(message).fixed_by([instance::override_command(&node.meta)])))
}

#[cfg(test)]
mod tests {
    use crate::fixture::*;

    #[test]
    fn cases() {
        let orphan = || Scenario::healthy().without_claim().without_node();
        let leaked = || Scenario::healthy().only_nic_and_disk();
        let untagged = |vm: &mut Vm| vm.tags = Tags::default();
        let elsewhere = |claim: &mut NodeClaim| claim.provider_id = ProviderId::parse("aws:///us-east-1a/i-0123");
        check(
            Rule::Unrecognised,
            [
                (
                    "a VM has a name of another shape",
                    orphan().vm(|vm| vm.id = vm_id("fleet_8c1f2a90")),
                    Reports(Unrecognised),
                ),
                (
                    "a VM of AKS's own pool has the tag",
                    orphan().standalone().vm(|vm| vm.id = vm_id("aks-pool1-12345678-vms1")),
                    Reports(Unrecognised),
                ),
                (
                    "a jump box has the tag",
                    orphan().standalone().vm(|vm| vm.nics = vec![name("jumpbox372")]),
                    Reports(Unrecognised),
                ),
                (
                    "a NIC has another tool's name",
                    leaked().standalone().nic(|nic| nic.id.name = name("aks-jumpbox-nic")),
                    Reports(Unrecognised),
                ),
                (
                    "a VM's Machine has no tags",
                    Scenario::with_machine().without_claim().machine(|it| it.tags = Tags::default()),
                    Reports(Unrecognised),
                ),
                (
                    "a deleting NodeClaim's VM is not in Azure",
                    Scenario::healthy().deleting().claim(elsewhere),
                    Reports(Unrecognised),
                ),
                (
                    "a deleting Node's VM has no tags",
                    Scenario::healthy().draining().without_claim().vm(untagged),
                    Reports(Unrecognised),
                ),
                ("a VM is another cluster's", orphan().vm(|vm| vm.tags.cluster = Name::new("prod-2")), Nothing),
                ("a VM is an ordinary orphan", orphan(), Nothing),
            ],
        );
    }
}
