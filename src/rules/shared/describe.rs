//! Phrases for the messages of findings.

use crate::{
    facts::{Facts, Missing, VmStatus},
    model::cluster::{Meta, Node},
};

/// For example "VM aks-a is Creating".
pub fn vm(status: VmStatus<'_>) -> String {
    match status {
        VmStatus::Exists(vm) => format!("VM {} is {}", vm.id.name, vm.condition()),
        VmStatus::Gone(name, proof) => format!("VM {name} is gone ({proof})"),
        VmStatus::Awaited => "its VM has not appeared yet".to_owned(),
        VmStatus::NotInScope => "it has no VM in this cluster's node resource group".to_owned(),
    }
}

/// For example "This NodeClaim has been deleting for 5m".
pub fn deleting(object: &Meta, facts: &Facts<'_>) -> String {
    format!("This {} has been deleting for {}", object.kind, facts.ago(object.deleting_since.unwrap_or(object.created)))
}

/// How we know that no kubelet is running, given that none of `nodes` is live.
pub fn no_heartbeat(nodes: &[&Node], facts: &Facts<'_>) -> Result<String, Missing> {
    let Some(node) = nodes.first() else { return Ok("there is no Node".to_owned()) };
    Ok(match facts.heartbeat(node)? {
        Some(last) => format!("Node {} has sent no heartbeat for {}", node.meta.name, facts.ago(last)),
        None => format!("Node {} is not Ready and has no usable Lease", node.meta.name),
    })
}
