//! The objects that block a Node's drain: pods, PodDisruptionBudgets and volumes.

use std::time::Duration;

use anyhow::Result;
use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{DO_NOT_DISRUPT, Kind, Kube, NODE_POOL_LABEL, merge, templates};

/// A running pod in `default`, labelled `app=<its name>`. See [`Lab::pod`](crate::Lab::pod).
#[must_use = "nothing exists until `create` is awaited"]
pub struct PodBuilder<'a> {
    kube: &'a Kube,
    name: String,
    pod: Value,
    phase: &'static str,
    budget: bool,
    waited: Duration,
}

impl<'a> PodBuilder<'a> {
    pub(crate) fn new(kube: &'a Kube, name: &str, node: &str) -> Self {
        let pod = json!({
            "metadata": { "name": name, "labels": { "app": name } },
            "spec": { "nodeName": node, "containers": [{ "name": "app", "image": "app" }] },
        });
        Self { kube, name: name.into(), pod, phase: "Running", budget: false, waited: Duration::ZERO }
    }

    /// Merges `patch` into the pod.
    pub fn with(mut self, patch: Value) -> Self {
        merge(&mut self.pod, patch);
        self
    }

    pub fn do_not_disrupt(self) -> Self {
        self.with(json!({ "metadata": { "annotations": { DO_NOT_DISRUPT: "true" } } }))
    }

    pub fn of_daemon_set(self) -> Self {
        let owner =
            json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": self.name, "uid": "0", "controller": true });
        self.with(json!({ "metadata": { "ownerReferences": [owner] } }))
    }

    /// Makes a pod that Karpenter's drain does not evict.
    pub fn tolerant(self) -> Self {
        self.with(json!({ "spec": { "tolerations": [{ "key": "karpenter.sh/disrupted", "operator": "Exists" }] } }))
    }

    /// Makes a pod that has no Node, because the scheduler found no Node that fits.
    pub fn pending(self) -> Self {
        Self { phase: "Pending", ..self.with(json!({ "spec": { "nodeName": null } })) }
    }

    /// Makes a pod that has been pending for this long, and selects one NodePool.
    pub fn pending_for(self, waited: Duration, pool: &str) -> Self {
        Self { waited, ..self.pending().with(json!({ "spec": { "nodeSelector": { NODE_POOL_LABEL: pool } } })) }
    }

    pub fn finished(self) -> Self {
        Self { phase: "Succeeded", ..self }
    }

    /// Adds a PodDisruptionBudget that has the pod's name and allows no eviction.
    pub fn under_budget(self) -> Self {
        Self { budget: true, ..self }
    }

    pub async fn create(self) -> Result<()> {
        let Self { kube, name, pod, phase, budget, waited } = self;
        kube.create(Kind::Pod, pod).await?;
        let condition = match phase {
            "Pending" => {
                let since = format!("{:.0}", Timestamp::now() - waited);
                json!({ "type": "PodScheduled", "status": "False", "reason": "Unschedulable", "lastTransitionTime": since })
            }
            _ => json!({ "type": "Ready", "status": if phase == "Running" { "True" } else { "False" } }),
        };
        kube.patch_status(Kind::Pod, &name, json!({ "status": { "phase": phase, "conditions": [condition] } })).await?;
        if budget {
            let spec = json!({ "minAvailable": 1, "selector": { "matchLabels": { "app": name } } });
            kube.create(Kind::DisruptionBudget, json!({ "metadata": { "name": name }, "spec": spec })).await?;
            let status = json!({
                "observedGeneration": 1, "disruptionsAllowed": 0, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1,
            });
            kube.patch_status(Kind::DisruptionBudget, &name, json!({ "status": status })).await?;
        }
        Ok(())
    }
}

impl Kube {
    pub async fn create_node_pool(&self, name: &str) -> Result<()> {
        self.create_node_pool_with(name, json!({})).await
    }

    /// Merges `spec` into that of a plain NodePool.
    pub async fn create_node_pool_with(&self, name: &str, spec: Value) -> Result<()> {
        let mut pool = templates::node_pool(self.version, name);
        merge(&mut pool["spec"], spec);
        self.create(Kind::NodePool, pool).await.map(drop)
    }

    /// Deletes a pod gracefully. The pod stays `Terminating`, because no kubelet confirms that it has stopped.
    pub async fn stop_pod(&self, name: &str, grace_seconds: u32) -> Result<()> {
        let path = format!("{}?gracePeriodSeconds={grace_seconds}", self.path(Kind::Pod, name));
        self.send(Method::DELETE, &path, None).await.map(drop)
    }

    /// Creates a PersistentVolume backed by the Azure disk with this resource ID.
    pub async fn create_volume(&self, name: &str, disk_id: &str) -> Result<()> {
        let spec = json!({
            "capacity": { "storage": "1Gi" },
            "accessModes": ["ReadWriteOnce"],
            "csi": { "driver": DISK_DRIVER, "volumeHandle": disk_id },
        });
        self.create(Kind::PersistentVolume, json!({ "metadata": { "name": name }, "spec": spec })).await.map(drop)
    }

    /// Creates a VolumeAttachment that has the same name as the volume.
    pub async fn attach_volume(&self, volume: &str, node: &str) -> Result<()> {
        let spec = json!({ "attacher": DISK_DRIVER, "nodeName": node, "source": { "persistentVolumeName": volume } });
        self.create(Kind::VolumeAttachment, json!({ "metadata": { "name": volume }, "spec": spec })).await?;
        self.patch_status(Kind::VolumeAttachment, volume, json!({ "status": { "attached": true } })).await.map(drop)
    }
}

const DISK_DRIVER: &str = "disk.csi.azure.com";
