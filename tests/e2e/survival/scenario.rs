//! A cluster with problems for the reaper to fix,
//! and with healthy objects that it would harm if it acted on an incomplete list.

use anyhow::Result;
use lab::azure::Calls;
use lab::{Heartbeat, Kind, Lab, NAMESPACE, Worker};
use serde_json::json;

use crate::support::{self, has_vanished};

pub const LEASE: &str = "nodeclaim-guard-reaper";
pub const LEAKED_NIC: &str = "aks-default-leak1";

pub struct Scenario<'a> {
    lab: &'a Lab,
    /// Deleting, and its VM is gone.
    pub stuck: Worker,
    /// A VM with no NodeClaim and no Node.
    pub orphan: Worker,
    /// Its VM would look like an orphan if the list of NodeClaims left it out.
    joining: Worker,
    /// Its VM would seem to be gone if the list of VMs left it out.
    silent: Worker,
    /// Its Node would look drained if the list of pods left out its pod.
    draining: Worker,
}

impl<'a> Scenario<'a> {
    pub async fn set(lab: &'a Lab) -> Result<Self> {
        support::leak_nic(lab, "default-leak1");
        // The tests sweep far more often than a schedule would.
        lab.azure.state().behaviour.throttles = false;
        let scenario = Self {
            lab,
            stuck: support::stuck(lab, "default-stuck").await?,
            orphan: support::orphan(lab, "default-orphn").await?,
            joining: lab.worker("zebra-joins").unregistered().create().await?,
            silent: lab.worker("zebra-quiet").heartbeat(Heartbeat::Dead).create().await?,
            draining: lab.worker("zebra-drain").draining().create().await?,
        };
        lab.pod("db", &scenario.draining.node).create().await?;
        Ok(scenario)
    }

    pub async fn is_fixed(&self) -> Result<bool> {
        let leaks = self.lab.azure.state().nics.contains(LEAKED_NIC);
        Ok(!leaks && has_vanished(self.lab, &self.stuck).await? && has_vanished(self.lab, &self.orphan).await?)
    }

    pub async fn assert_unharmed(&self) -> Result<()> {
        let Lab { kube, azure, .. } = self.lab;
        for call in azure.calls(&Calls::guard().deletes()) {
            assert!([LEAKED_NIC, &self.orphan.vm].contains(&call.name.as_str()), "a wrong delete: {call:?}");
        }
        for claim in [&self.joining.claim, &self.silent.claim] {
            assert!(kube.is_live(Kind::Claim, claim).await?, "{claim} was deleted");
        }
        assert!(kube.is_live(Kind::Node, &self.silent.node).await?);
        assert!(kube.get(Kind::Claim, &self.draining.claim).await?.has_karpenter_finalizer());
        assert!(kube.get(Kind::Node, &self.draining.node).await?.has_karpenter_finalizer());
        Ok(())
    }

    /// Asserts that further sweeps alone fix every problem and harm nothing.
    pub async fn assert_work_resumes(&self) -> Result<()> {
        self.lab.reaper().sweep_until("every problem is fixed", async |_| self.is_fixed().await).await?;
        self.assert_unharmed().await
    }
}

pub async fn lease_holder(lab: &Lab) -> Result<Option<String>> {
    let lease = lab.kube.within(NAMESPACE).find(Kind::Lease, LEASE).await?;
    Ok(lease.map(|lease| lease.text("/spec/holderIdentity").to_owned()).filter(|holder| !holder.is_empty()))
}

/// Gives the Lease to `holder` for an hour, or to nobody.
pub async fn hand_lease_to(lab: &Lab, holder: Option<&str>) -> Result<()> {
    let spec = json!({ "holderIdentity": holder, "leaseDurationSeconds": 3600 });
    lab.kube.within(NAMESPACE).patch(Kind::Lease, LEASE, json!({ "spec": spec })).await.map(drop)
}
