//! The state of one node, as read from the API server and the simulator.

use anyhow::Result;
use lab::azure::Provisioning;
use lab::{Kind, Lab, Object, Worker};

pub struct Facts {
    pub claim: Option<Object>,
    pub node: Option<Object>,
    pub vm: Option<Provisioning>,
    pub has_nic: bool,
    /// How many other NodeClaims have a registered Node.
    pub replacements: usize,
    pub pollers: usize,
}

impl Facts {
    pub async fn read(lab: &Lab, worker: &Worker) -> Result<Self> {
        let claims = lab.kube.list(Kind::Claim).await?;
        let (claim, others): (Vec<_>, Vec<_>) = claims.into_iter().partition(|claim| claim.name() == worker.claim);
        let node = lab.kube.find(Kind::Node, &worker.node).await?;
        let azure = lab.azure.state();
        Ok(Self {
            claim: claim.into_iter().next(),
            node,
            vm: azure.vms.get(&worker.vm).map(|vm| vm.provisioning),
            has_nic: azure.nics.contains(&worker.vm),
            replacements: others.iter().filter(|claim| claim.is("Registered")).count(),
            pollers: lab.karpenter.pollers(),
        })
    }

    pub fn nothing_is_left(&self) -> bool {
        self.claim.is_none() && self.node.is_none() && self.vm.is_none() && !self.has_nic
    }

    pub fn rows(&self) -> [(&'static str, String); 6] {
        let object = |object: &Option<Object>| match object {
            None => "none",
            Some(object) if object.is_deleting() => "Terminating",
            Some(object) if object.is("Ready") => "Ready",
            Some(_) => "not ready",
        };
        let vm = match self.vm {
            None => "none".into(),
            Some(Provisioning::Succeeded) => "running".into(),
            Some(state) => format!("{state:?}"),
        };
        [
            ("NodeClaim", object(&self.claim).into()),
            ("Node", object(&self.node).into()),
            ("VM", vm),
            ("NIC", if self.has_nic { "uses an IP" } else { "none" }.into()),
            ("New nodes", self.replacements.to_string()),
            ("VMs polled", self.pollers.to_string()),
        ]
    }
}
