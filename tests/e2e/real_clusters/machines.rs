//! AKS Machines that do not say what their VM is, or cannot be listed.

use anyhow::Result;
use lab::azure::{Calls, Fault, Machine, Op, Vm};
use lab::{Kind, Mode};
use serde_json::{Value, json};

use super::KEEP_TAG;
use crate::support::{self, leak_nic, sweep_away, sweep_without_effect};

#[tokio::test]
async fn a_machine_that_names_no_vm_is_not_taken_to_have_none() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    lab.azure.state().behaviour.throttles = false;
    let with = |properties: Value| move |machine: &mut Machine| machine.patch = json!({ "properties": properties });
    let orphan =
        |claim, id: Value| lab.worker(claim).without_claim().without_node().machine(with(json!({ "resourceId": id })));
    let keep = |vm: &mut Vm| drop(vm.tags.insert(KEEP_TAG.into(), "evidence".into()));
    let fleet = "/subscriptions/s/resourceGroups/g/providers/Microsoft.AzureFleet/fleets/f/virtualMachines/1";
    orphan("default-absnt", Value::Null).vm(keep).create().await?;
    orphan("default-empty", json!("")).create().await?;
    orphan("default-fleet", json!(fleet)).create().await?;
    // The NodeClaim's own Node is gone, and the Machine names another.
    let named = json!({ "resourceId": null, "kubernetes": { "nodeName": "renamed" } });
    let deleting = lab.worker("default-named").without_node().machine(with(named)).deleting().create().await?;
    lab.kube.create(Kind::Node, json!({ "metadata": { "name": "renamed" } })).await?;
    lab.pod("web", "renamed").create().await?;

    let sweep = sweep_without_effect(&lab, &lab.reaper()).await?;

    for (name, state) in [("default-absnt", "reported"), ("default-empty", "held"), ("default-fleet", "held")] {
        assert!(sweep.has("orphan-vm", name, state), "{name}: {sweep:#?}");
    }
    sweep.finding("blocked-drain", &deleting.claim).map(drop)
}

#[tokio::test]
async fn a_failing_list_of_machines_holds_only_what_a_machine_could_own() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let direct = lab.worker("default-older").mode(Mode::Scriptless).without_claim().without_node().create().await?;
    let of_machine = lab.worker("default-newer").without_claim().without_node().without_machine().create().await?;
    let nic = leak_nic(&lab, "default-leakd");
    lab.azure.inject(Calls::guard().op(Op::ListMachines), Fault::error(500, "InternalServerError"));

    let sweep = sweep_away(&lab, &lab.reaper(), &[&direct]).await?;

    assert!(!sweep.complete && !lab.azure.state().nics.contains(&nic), "{sweep:#?}");
    assert!(lab.azure.state().vms.contains(&of_machine.vm));
    Ok(())
}
