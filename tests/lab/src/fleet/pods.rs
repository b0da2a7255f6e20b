//! Pods and Events of realistic size, for a cluster in which many pods are pending.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::Fleet;
use super::objects::uid;

const NAMESPACES: usize = 50;

fn ago(seconds: usize) -> String {
    format!("{:.0}", Timestamp::now() - Duration::from_secs(seconds as u64))
}

fn pod(name: &str, number: usize, node: Option<String>) -> Value {
    let app = format!("app-{}", number % 500);
    let variable =
        |index| json!({ "name": format!("SETTING_{index}"), "value": "https://service.shop.svc.cluster.local" });
    let resources = json!({ "requests": { "cpu": "250m", "memory": "512Mi" }, "limits": { "memory": "512Mi" } });
    let container = json!({
        "name": "app", "image": format!("example.azurecr.io/{app}:1.42.0"), "resources": resources,
        "env": (0..8).map(variable).collect::<Vec<_>>(),
    });
    let toleration =
        |key| json!({ "key": format!("node.kubernetes.io/{key}"), "operator": "Exists", "effect": "NoExecute" });
    let scheduled = match node {
        Some(_) => json!({ "type": "PodScheduled", "status": "True", "lastTransitionTime": ago(3600) }),
        None => json!({
            "type": "PodScheduled", "status": "False", "reason": "Unschedulable", "lastTransitionTime": ago(1200),
            "message": "0/5000 nodes are available: 5000 Insufficient cpu. No preemption victims found for incoming pod.",
        }),
    };
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": name, "namespace": format!("team-{}", number % NAMESPACES), "uid": uid("Pod", name), "creationTimestamp": ago(3600),
            "labels": { "app.kubernetes.io/name": app, "app.kubernetes.io/version": "1.42.0", "pod-template-hash": "6d78cf9c9b" },
            "ownerReferences": [{ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "uid": uid("ReplicaSet", &app) }],
        },
        "spec": { "nodeName": node, "containers": [container], "tolerations": [toleration("not-ready"), toleration("unreachable")] },
        "status": { "phase": if node.is_some() { "Running" } else { "Pending" }, "conditions": [scheduled] },
    })
}

impl Fleet {
    /// Twenty running pods for each node.
    pub fn running_pods(&self) -> impl Iterator<Item = Value> {
        let nodes = self.numbers.len();
        (0..nodes * 20)
            .map(move |number| pod(&format!("runs-{number}"), number, Some(self.worker(number % nodes).node)))
    }

    /// For each node: one pending pod, and four of Karpenter's Events about it and its failed NodeClaim.
    pub fn pending_pods_and_events(&self) -> impl Iterator<Item = Value> {
        self.numbers.clone().flat_map(move |number| {
            let pod = pod(&format!("waits-{number}"), number, None);
            let claim = |attempt| format!("{}-{attempt}{number:04}", self.pool);
            let event = |id: &str, involved: Value, reason, message: String| {
                let (namespace, at) = (involved["namespace"].as_str().unwrap_or("default"), ago(number % 600));
                json!({
                    "apiVersion": "v1", "kind": "Event", "metadata": { "name": format!("{id}.{number}"), "namespace": namespace },
                    "involvedObject": involved, "reason": reason, "message": message, "source": { "component": "karpenter" },
                    "count": 1, "firstTimestamp": at, "lastTimestamp": at,
                })
            };
            let failed = |attempt| {
                let message = "creating nodeclaim, creating instance failed, insufficient capacity, regional on-demand vCPU quota \
                               limit for subscription has been reached. To scale beyond this limit, ask for a larger quota.";
                let involved = json!({ "kind": "NodeClaim", "name": claim(attempt) });
                event(attempt, involved, "InsufficientCapacityError", format!("NodeClaim {} event: {message}", claim(attempt)))
            };
            let meta = &pod["metadata"];
            let involved = json!({ "kind": "Pod", "name": meta["name"], "namespace": meta["namespace"], "uid": meta["uid"] });
            let nominated = |attempt| {
                let message = format!("Pod should schedule on: nodeclaim/{}", claim(attempt));
                event(attempt, involved.clone(), "Nominated", message)
            };
            [nominated("a"), failed("a"), nominated("b"), failed("b"), pod]
        })
    }
}
