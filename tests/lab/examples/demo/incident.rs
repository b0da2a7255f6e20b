//! How each incident is set up, and when it counts as resolved.

use std::time::Duration;

use anyhow::Result;
use lab::azure::{Create, names};
use lab::cluster::Refusal;
use lab::{Kind, Lab, Mode, Worker};

use crate::facts::Facts;

#[derive(Clone, Copy)]
pub enum Incident {
    StrippedFinalizer,
    StuckClaim,
    RestartMidCreate,
    EndlessCreate,
    LeakedNic,
}

pub struct Scene {
    pub worker: Worker,
    pub guard_said: Vec<String>,
}

impl Incident {
    pub const ALL: [Self; 5] =
        [Self::StrippedFinalizer, Self::StuckClaim, Self::RestartMidCreate, Self::EndlessCreate, Self::LeakedNic];

    pub fn title(self) -> &'static str {
        match self {
            Self::StrippedFinalizer => "A script removes the finalizers of a node that still runs a database",
            Self::StuckClaim => "The VM is gone, but Karpenter does not understand Azure's 404",
            Self::RestartMidCreate => "Karpenter restarts while Azure creates a VM, and never bootstraps the VM",
            Self::EndlessCreate => "Azure never finishes creating a VM",
            Self::LeakedNic => "Azure refuses a VM for lack of quota, and the VM's NIC is left behind",
        }
    }

    /// Only in `BootstrappingClient` mode does a node need Karpenter to be running when its VM is ready.
    pub fn mode(self) -> Mode {
        if matches!(self, Self::RestartMidCreate) { Mode::BootstrappingClient } else { Mode::Scriptless }
    }

    pub async fn stage(self, lab: &Lab) -> Result<Scene> {
        let mut guard_said = Vec::new();
        let worker = match self {
            Self::StrippedFinalizer => {
                let worker = lab.worker("default-x7k2p").draining().create().await?;
                lab.pod("database", &worker.node).under_budget().create().await?;
                for (kind, name) in [(Kind::Node, &worker.node), (Kind::Claim, &worker.claim)] {
                    if let Err(error) = lab.kube.strip_finalizers(kind, name).await {
                        guard_said = vec![error.downcast::<Refusal>()?.message];
                    }
                }
                worker
            }
            Self::StuckClaim => {
                lab.azure.state().behaviour.not_found_code = "NotFound";
                lab.karpenter.settings().knows_one_not_found_code = true;
                let worker = lab.worker("default-m4q9z").deleting().create().await?;
                lab.karpenter.start();
                lab.until("Karpenter has deleted the VM", async || Ok(lab.azure.state().vms.is_empty())).await?;
                worker
            }
            Self::RestartMidCreate => {
                let worker = scale_up(lab, Create::Hangs).await?;
                let launched = async || Ok(lab.kube.get(Kind::Claim, &worker.claim).await?.is("Launched"));
                lab.until("the NodeClaim is launched", launched).await?;
                lab.karpenter.restart();
                lab.azure.state().end_create(&worker.vm, None);
                worker
            }
            Self::EndlessCreate => scale_up(lab, Create::Hangs).await?,
            Self::LeakedNic => {
                lab.azure.state().behaviour.nic_reservation = Duration::from_secs(6);
                scale_up(lab, Create::Refused).await?
            }
        };
        Ok(Scene { worker, guard_said })
    }

    pub fn is_over(self, facts: &Facts) -> bool {
        match self {
            Self::StrippedFinalizer => facts.claim.is_some() && facts.node.is_some() && facts.vm.is_some(),
            Self::StuckClaim => facts.nothing_is_left(),
            Self::RestartMidCreate | Self::EndlessCreate | Self::LeakedNic => {
                facts.nothing_is_left() && facts.replacements == 1 && facts.pollers == 0
            }
        }
    }
}

/// Makes Karpenter start creating one node. `create` sets the outcome in Azure.
async fn scale_up(lab: &Lab, create: Create) -> Result<Worker> {
    lab.azure.state().next_creates.push_back(create);
    lab.karpenter.demand("default", 1);
    let nic = lab.until_some("there is a NIC", async || Ok(lab.azure.state().nics.names().pop())).await?;
    Ok(Worker::named(nic.trim_start_matches(&names::direct_vm_name("")), lab.karpenter.settings().mode))
}
