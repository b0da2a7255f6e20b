//! Creates and deletes NodeClaims, so that each NodePool has as many as the test demands.

use anyhow::Result;

use super::controller::{Controller, Snapshot};
use crate::cluster::{Kind, NODE_POOL_LABEL, Object, templates};

impl Controller {
    pub async fn scale(&self, cluster: &Snapshot) -> Result<()> {
        // One NodeClaim without a providerID, deleting or not, stops all provisioning and all disruption.
        if cluster.claims.iter().any(|claim| claim.provider_id().is_none()) {
            return Ok(());
        }
        let settings = self.settings();
        for (pool, &wanted) in &settings.demand {
            let serves = |claim: &&Object| !claim.is_deleting() && claim.label(NODE_POOL_LABEL) == Some(pool);
            let claims: Vec<_> = cluster.claims.iter().filter(serves).collect();
            if claims.len() < wanted {
                self.scale_up(pool, wanted - claims.len()).await?;
            } else if settings.scales_down {
                self.scale_down(claims, wanted).await?;
            }
        }
        Ok(())
    }

    /// Makes `count` NodeClaims, and spreads the pending pods that may run in `pool` over them.
    async fn scale_up(&self, pool: &str, count: usize) -> Result<()> {
        let mut pods = self.kube.list(Kind::Pod).await?;
        pods.retain(|pod| {
            let selected = pod["spec"]["nodeSelector"][NODE_POOL_LABEL].as_str();
            pod.text("/spec/nodeName").is_empty() && selected.is_none_or(|selected| selected == pool)
        });
        for index in 0..count {
            let name = format!("{pool}-{}", std::iter::repeat_with(fastrand::lowercase).take(5).collect::<String>());
            self.kube.create(Kind::Claim, templates::claim(self.kube.claim_version(), &name, Some(pool))).await?;
            for pod in pods.iter().skip(index).step_by(count) {
                self.record_nomination(pod, &name).await;
            }
        }
        Ok(())
    }

    /// Keeps the `wanted` oldest initialized NodeClaims, and deletes the other initialized NodeClaims.
    async fn scale_down(&self, mut claims: Vec<&Object>, wanted: usize) -> Result<()> {
        claims.retain(|claim| claim.is("Initialized"));
        claims.sort_by_key(|claim| claim.text("/metadata/creationTimestamp"));
        for claim in claims.iter().skip(wanted) {
            self.kube.delete(Kind::Claim, claim.name()).await?;
        }
        Ok(())
    }
}
