//! Termination: the steps from the deletion of a NodeClaim or Node to the removal of its finalizer.

use std::time::Duration;

use anyhow::Result;
use http::Method;
use serde_json::json;

use super::arm::ArmError;
use super::controller::{Controller, Snapshot, sharing_instance};
use crate::azure::names;
use crate::cluster::{ClaimVersion, DO_NOT_DISRUPT, Kind, MACHINE_ANNOTATION, Object, templates};

/// Karpenter and the gate share each VM's read rate limit. This interval leaves some of that limit for the gate.
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// A VM, and the Machine that Karpenter reaches it through, if any.
#[derive(Clone)]
pub struct Instance {
    pub vm: String,
    pub machine: Option<String>,
}

impl Instance {
    fn of(object: &Object) -> Option<Self> {
        let machine = object.annotation(MACHINE_ANNOTATION).map(names::last_segment);
        Some(Self { vm: names::last_segment(object.provider_id()?), machine })
    }
}

impl Controller {
    pub async fn terminate_claim(&self, claim: &Object, cluster: &Snapshot) -> Result<()> {
        let nodes = sharing_instance(&cluster.nodes, claim);
        if claim.is("Registered") && !nodes.is_empty() {
            for node in nodes.iter().filter(|node| !node.is_deleting()) {
                self.kube.delete(Kind::Node, node.name()).await?;
            }
        } else if self.end_instance(claim).await? {
            self.set_finalizer(Kind::Claim, claim.name(), false).await?;
        }
        Ok(())
    }

    pub async fn terminate_node(&self, node: &Object, cluster: &Snapshot) -> Result<()> {
        // If the Node has no NodeClaim, or more than one, Karpenter releases the Node and does not delete its VM.
        let claim = match sharing_instance(&cluster.claims, node)[..] {
            [claim] => Some(claim),
            _ => None,
        };
        if let Some(claim) = claim.filter(|claim| !claim.is_deleting()) {
            self.kube.delete(Kind::Claim, claim.name()).await?;
        }
        let dead = match Instance::of(node) {
            Some(instance) if !node.is("Ready") => self.look_at(&instance).await?.is_none(),
            _ => false,
        };
        if !dead && !self.wind_down(node, claim).await? {
            return Ok(());
        }
        self.set_finalizer(Kind::Node, node.name(), false).await
    }

    /// Drains the Node, waits for its volumes and deletes its NodeClaim's instance. Returns whether all of that is
    /// done.
    async fn wind_down(&self, node: &Object, claim: Option<&Object>) -> Result<bool> {
        if node.items("/spec/taints").is_empty() {
            self.kube.patch(Kind::Node, node.name(), templates::disruption_taint(self.kube.claim_version())).await?;
        }
        let reached = async |condition| match claim {
            Some(claim) if !claim.is(condition) && self.kube.claim_version() == ClaimVersion::V1 => {
                self.mark(claim.name(), &[condition], json!({})).await
            }
            _ => Ok(()),
        };
        if !self.drain(node).await? {
            return Ok(false);
        }
        reached("Drained").await?;
        if self.kube.list(Kind::VolumeAttachment).await?.iter().any(|it| it.text("/spec/nodeName") == node.name()) {
            return Ok(false);
        }
        reached("VolumesDetached").await?;
        match claim {
            Some(claim) => self.end_instance(claim).await,
            None => Ok(true),
        }
    }

    /// Evicts through the API server, which enforces the PodDisruptionBudgets. Returns whether no pod is left to wait
    /// for.
    async fn drain(&self, node: &Object) -> Result<bool> {
        let mut pods = self.kube.list(Kind::Pod).await?;
        pods.retain(|pod| {
            let stays = |owner: &serde_json::Value| owner["kind"] == "DaemonSet" || owner["kind"] == "Node";
            pod.text("/spec/nodeName") == node.name()
                && !["Succeeded", "Failed"].contains(&pod.text("/status/phase"))
                && !pod.items("/metadata/ownerReferences").iter().any(stays)
        });
        for pod in pods.iter().filter(|pod| pod.annotation(DO_NOT_DISRUPT) != Some("true")) {
            let path = self.kube.within(pod.text("/metadata/namespace")).path(Kind::Pod, pod.name());
            let eviction = json!({
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": { "name": pod.name() },
                "deleteOptions": { "gracePeriodSeconds": 0 },
            });
            self.kube.send(Method::POST, &format!("{path}/eviction"), Some(&eviction)).await?;
        }
        Ok(pods.is_empty())
    }

    /// Returns whether Karpenter considers the NodeClaim's instance gone.
    async fn end_instance(&self, claim: &Object) -> Result<bool> {
        let Some(instance) = Instance::of(claim) else { return Ok(true) };
        let Some(resource) = self.look_at(&instance).await? else { return Ok(true) };
        // An instance that hangs in `Deleting` is never deleted again.
        if resource.text("/properties/provisioningState") == "Deleting" {
            tokio::time::sleep(LOOK_EVERY).await;
        } else {
            self.delete_instance(&instance).await?;
        }
        if !claim.is("InstanceTerminating") && self.kube.claim_version() == ClaimVersion::V1 {
            self.mark(claim.name(), &["InstanceTerminating"], json!({})).await?;
        }
        Ok(false)
    }

    /// The Machine if there is one, and otherwise the VM. `None` if Karpenter considers the instance gone.
    async fn look_at(&self, instance: &Instance) -> Result<Option<Object>> {
        let settings = self.settings();
        if settings.releases_early {
            return Ok(None);
        }
        let id = instance.machine.as_deref().map_or_else(|| names::vm_id(&instance.vm), names::machine_id);
        let means_gone =
            |it: &ArmError| it.status == 404 && !(settings.knows_one_not_found_code && it.code == "NotFound");
        match self.arm.get(&id).await {
            Ok(resource) => Ok(Some(resource)),
            Err(error) if ArmError::within(&error).is_some_and(means_gone) => Ok(None),
            Err(error) => {
                tokio::time::sleep(LOOK_EVERY).await;
                Err(error)
            }
        }
    }

    /// Blocks, with no deadline, until the delete has ended.
    pub async fn delete_instance(&self, instance: &Instance) -> Result<()> {
        let Some(machine) = &instance.machine else { return self.arm.delete(&names::vm_id(&instance.vm)).await };
        let action = format!("{}/deleteMachines", names::machines_pool_id());
        self.arm.finish(&self.arm.begin(Method::POST, &action, Some(json!({ "machineNames": [machine] }))).await?).await
    }
}
