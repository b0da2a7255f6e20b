//! The conditions of NodePools. No refused or failed create changes them.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use super::controller::{Controller, Snapshot, is_own_class};
use crate::cluster::{Kind, NODE_POOL_LABEL, Object, found, templates};

const REGISTRATION: &str = "NodeRegistrationHealthy";

impl Controller {
    /// Adds the conditions that a NodePool lacks, and changes a condition from `Unknown` to `True` once it is met. A
    /// condition that a test has set to `False` stays `False`.
    pub async fn report_on_node_pools(self: Arc<Self>, cluster: Arc<Snapshot>) -> Result<()> {
        let pools = self.kube.list(Kind::NodePool).await?;
        for pool in pools.iter().filter(|pool| is_own_class(&pool["spec"]["template"]["spec"])) {
            let has_joined =
                |claim: &Object| claim.label(NODE_POOL_LABEL) == Some(pool.name()) && claim.is("Registered");
            let mut conditions = pool.items("/status/conditions").to_vec();
            for kind in ["ValidationSucceeded", "NodeClassReady", "Ready", REGISTRATION] {
                let holds = kind != REGISTRATION || cluster.claims.iter().any(has_joined);
                let condition = templates::condition(kind, holds, Timestamp::now());
                match conditions.iter_mut().find(|it| it["type"] == kind) {
                    Some(old) if holds && old["status"] == "Unknown" => *old = condition,
                    Some(_) => {}
                    None => conditions.push(condition),
                }
            }
            if conditions != pool.items("/status/conditions") {
                let metadata = json!({ "resourceVersion": pool.text("/metadata/resourceVersion") });
                let patch = json!({ "metadata": metadata, "status": { "conditions": conditions } });
                found(self.kube.patch_status(Kind::NodePool, pool.name(), patch).await)?;
            }
        }
        Ok(())
    }
}
