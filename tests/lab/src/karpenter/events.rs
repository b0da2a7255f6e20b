//! The Events that Karpenter records.

use jiff::Timestamp;
use serde_json::json;

use super::controller::Controller;
use crate::cluster::{Kind, Object, merge};

impl Controller {
    /// Azure refused the create at once.
    pub async fn record_insufficient_capacity(&self, claim: &Object, cause: &str) {
        let message = format!("NodeClaim {} event: creating nodeclaim, {cause}", claim.name());
        self.record(Kind::Claim, claim, "Warning", "InsufficientCapacityError", message).await;
    }

    /// Azure accepted the create, which then failed.
    pub async fn record_async_failure(&self, claim: &Object, cause: &str) {
        let message = format!("Failed to register: {cause}");
        self.record(Kind::Claim, claim, "Warning", "AsyncProvisioningError", message).await;
    }

    pub async fn record_nomination(&self, pod: &Object, claim: &str) {
        self.record(Kind::Pod, pod, "Normal", "Nominated", format!("Pod should schedule on: nodeclaim/{claim}")).await;
    }

    /// A failure to write an Event does not stop the caller. A cluster-scoped object's Events are in `default`.
    async fn record(&self, kind: Kind, object: &Object, severity: &str, reason: &str, message: String) {
        let namespace = object["metadata"]["namespace"].as_str();
        let mut involved = kind.type_meta(self.kube.claim_version());
        merge(
            &mut involved,
            json!({ "name": object.name(), "namespace": namespace, "uid": object["metadata"]["uid"] }),
        );
        let now = Timestamp::now();
        let event = json!({
            "metadata": { "name": format!("{}.{:x}", object.name(), now.as_nanosecond()) },
            "involvedObject": involved,
            "type": severity,
            "reason": reason,
            "message": message,
            "source": { "component": "karpenter" },
            "reportingComponent": "karpenter",
            "count": 1,
            "firstTimestamp": format!("{now:.0}"),
            "lastTimestamp": format!("{now:.0}"),
        });
        if let Err(error) = self.kube.within(namespace.unwrap_or("default")).create(Kind::Event, event).await {
            self.note(&format!("Event {reason}"), &error);
        }
    }
}
