//! Objects as Karpenter and the kubelet write them, valid under the real CRDs of both versions.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{ClaimVersion, FINALIZER, Kind, NODE_CLASS_GROUP, NODE_CLASS_KIND, NODE_POOL_LABEL, Object, merge};
use crate::azure::VM_SIZE;

fn claim_spec(version: ClaimVersion) -> Value {
    let mut class = json!({ "kind": NODE_CLASS_KIND, "name": "default" });
    match version {
        ClaimVersion::V1 => class["group"] = NODE_CLASS_GROUP.into(),
        ClaimVersion::V1Beta1 => class["apiVersion"] = format!("{NODE_CLASS_GROUP}/v1alpha2").into(),
    }
    json!({ "nodeClassRef": class, "requirements": [{ "key": "kubernetes.io/os", "operator": "In", "values": ["linux"] }] })
}

/// A NodeClaim with no `pool` is a standalone one.
pub fn claim(version: ClaimVersion, name: &str, pool: Option<&str>) -> Value {
    let mut labels = json!({ "node.kubernetes.io/instance-type": VM_SIZE });
    merge(&mut labels, json!({ NODE_POOL_LABEL: pool }));
    json!({ "metadata": { "name": name, "labels": labels }, "spec": claim_spec(version) })
}

pub fn node_pool(version: ClaimVersion, name: &str) -> Value {
    json!({ "metadata": { "name": name }, "spec": { "template": { "spec": claim_spec(version) } } })
}

pub fn condition(kind: &str, holds: bool, since: Timestamp) -> Value {
    let status = if holds { "True" } else { "Unknown" };
    json!({ "type": kind, "status": status, "reason": kind, "message": "", "lastTransitionTime": format!("{since:.0}") })
}

/// A Node as its kubelet registers it.
pub fn node(name: &str, provider_id: &str) -> Value {
    json!({
        "metadata": { "name": name, "labels": { "kubernetes.io/hostname": name } },
        "spec": { "providerID": provider_id },
        "status": { "conditions": [condition("Ready", true, Timestamp::now())] },
    })
}

/// The patch that Karpenter applies to a Node when it registers the Node.
pub fn registration(version: ClaimVersion, claim: &Object) -> Value {
    let mut owner = Kind::Claim.type_meta(version);
    merge(&mut owner, json!({ "name": claim.name(), "uid": claim.text("/metadata/uid"), "blockOwnerDeletion": true }));
    let mut metadata = json!({
        "finalizers": [FINALIZER],
        "ownerReferences": [owner],
        "labels": { "karpenter.sh/registered": "true", "karpenter.sh/initialized": "true" },
    });
    for inherited in ["labels", "annotations"] {
        if let Some(values) = claim["metadata"].get(inherited) {
            merge(&mut metadata[inherited], values.clone());
        }
    }
    json!({ "metadata": metadata })
}

/// The patch with which Karpenter begins a drain.
pub fn disruption_taint(version: ClaimVersion) -> Value {
    let taint = match version {
        ClaimVersion::V1 => json!({ "key": "karpenter.sh/disrupted", "effect": "NoSchedule" }),
        ClaimVersion::V1Beta1 => {
            json!({ "key": "karpenter.sh/disruption", "value": "disrupting", "effect": "NoSchedule" })
        }
    };
    json!({ "spec": { "taints": [taint] } })
}
