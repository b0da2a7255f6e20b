//! What is *ours*. A delete takes an [`Owned`], and only the checks here can make one.

use super::{
    azure::{Disk, Machine, Nic, Tags, Vm},
    command::Command,
    finding::Kind,
    id::{MachineId, Name, ResourceId, ResourceType, Scope},
    keys,
    naming::{self, MachineShape},
};

/// Whether the name is one that Karpenter, or AKS for it, would have given a resource with these tags.
fn has_known_shape(id: &ResourceId, tags: &Tags, claim: Option<&str>) -> bool {
    let machines_vm = MachineShape::parse(&id.name).map(|shape| shape.vm).or(naming::windows_vm(&id.name, tags));
    if let Some(vm) = machines_vm {
        return (tags.pool.is_some() || tags.claim.is_some()) && (id.kind != ResourceType::Vm || vm == id.name);
    }
    let Some(named) = naming::claim_name_in(&id.name).filter(|_| tags.claim.is_none()) else { return false };
    match &tags.pool {
        _ if claim == Some(named) => true,
        // A standalone NodeClaim is named by its user, so almost any name is possible.
        None => !naming::follows_another_convention(&id.name),
        Some(pool) => naming::is_claim_name_of_pool(named, pool),
    }
}

/// Karpenter gives a VM, its one NIC and its OS disk the same name. Other tools do not.
fn shares_its_name_with_its_parts(vm: &Vm) -> bool {
    matches!(&vm.nics[..], [nic] if *nic == vm.id.name) && vm.os_disk.as_ref() == Some(&vm.id.name)
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotOurs {
    #[error("it lies outside this cluster")]
    Elsewhere,
    #[error("it has no {} tag", keys::CLUSTER_TAG)]
    Untagged,
    #[error("it is tagged for the cluster {0}")]
    OtherCluster(Name),
    #[error("its name is not one that Karpenter is known to give")]
    UnknownShape,
    #[error("it has no {} tag, and its NIC and OS disk do not have its name as Karpenter's do", keys::POOL_TAG)]
    PartsNamedDifferently,
    #[error("it is in use, or is a user's volume")]
    Excluded,
}

/// This cluster's identity in Azure.
#[derive(Clone, Copy, Debug)]
pub struct Owner<'a> {
    pub scope: &'a Scope,
    pub cluster: &'a Name,
    /// The group of the AKS cluster itself, where its Machines are.
    pub cluster_group: Option<&'a Name>,
}

impl Owner<'_> {
    /// `claim` only vouches for the shape of the name `aks-<claim>`. That it points at the VM proves nothing.
    pub fn vm(&self, vm: &Vm, claim: Option<&str>) -> Result<Owned, NotOurs> {
        self.made(&vm.id, &vm.tags, claim)?;
        if vm.tags.pool.is_none() && vm.tags.claim.is_none() && !shares_its_name_with_its_parts(vm) {
            return Err(NotOurs::PartsNamedDifferently);
        }
        // Forcing skips the orderly shutdown, which disks that will be used again need.
        let force = vm.data_disks.as_ref().is_some_and(Vec::is_empty);
        Ok(Owned::new(Target::Vm { id: vm.id.clone(), force }, &vm.incarnation))
    }

    pub fn nic(&self, nic: &Nic) -> Result<Owned, NotOurs> {
        if nic.in_use {
            return Err(NotOurs::Excluded);
        }
        self.made(&nic.id, &nic.tags, None)?;
        Ok(Owned::new(Target::Nic(nic.id.clone()), &nic.incarnation))
    }

    pub fn disk(&self, disk: &Disk) -> Result<Owned, NotOurs> {
        if !disk.is_os_disk || !disk.unattached {
            return Err(NotOurs::Excluded);
        }
        self.made(&disk.id, &disk.tags, None)?;
        Ok(Owned::new(Target::Disk(disk.id.clone()), &disk.incarnation))
    }

    pub fn machine(&self, machine: &Machine) -> Result<Owned, NotOurs> {
        let pool = &machine.id.pool;
        let in_our_cluster = pool.scope.subscription == self.scope.subscription
            && Some(&pool.scope.group) == self.cluster_group
            && pool.cluster == *self.cluster;
        if !in_our_cluster || machine.vm().is_some_and(|vm| vm.scope != *self.scope) {
            return Err(NotOurs::Elsewhere);
        }
        self.tagged(&machine.tags)?;
        Ok(Owned::new(Target::Machine(machine.id.clone()), &machine.incarnation()))
    }

    fn made(&self, id: &ResourceId, tags: &Tags, claim: Option<&str>) -> Result<(), NotOurs> {
        if id.scope != *self.scope {
            return Err(NotOurs::Elsewhere);
        }
        self.tagged(tags)?;
        if has_known_shape(id, tags, claim) { Ok(()) } else { Err(NotOurs::UnknownShape) }
    }

    fn tagged(&self, tags: &Tags) -> Result<(), NotOurs> {
        match &tags.cluster {
            Some(cluster) if cluster == self.cluster => Ok(()),
            Some(other) => Err(NotOurs::OtherCluster(other.clone())),
            None => Err(NotOurs::Untagged),
        }
    }
}

/// A resource that is proven to be ours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owned {
    target: Target,
    incarnation: String,
}

impl Owned {
    fn new(target: Target, incarnation: &str) -> Self {
        Self { target, incarnation: incarnation.to_owned() }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn incarnation(&self) -> &str {
        &self.incarnation
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Vm { id: ResourceId, force: bool },
    Machine(MachineId),
    Nic(ResourceId),
    Disk(ResourceId),
}

impl Target {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Vm { .. } => Kind::Vm,
            Self::Machine(_) => Kind::Machine,
            Self::Nic(_) => Kind::Nic,
            Self::Disk(_) => Kind::Disk,
        }
    }

    pub fn name(&self) -> &Name {
        match self {
            Self::Vm { id, .. } | Self::Nic(id) | Self::Disk(id) => &id.name,
            Self::Machine(id) => &id.name,
        }
    }

    /// The command with which a person deletes it.
    pub fn delete_command(&self) -> Command {
        let command = match self {
            Self::Vm { id, .. } => Command::az(&["vm", "delete", "--yes", "--ids", &id.to_string()]),
            Self::Nic(id) => Command::az(&["network", "nic", "delete", "--ids", &id.to_string()]),
            Self::Disk(id) => Command::az(&["disk", "delete", "--yes", "--ids", &id.to_string()]),
            Self::Machine(MachineId { pool, name }) => Command::az(&["aks", "nodepool", "delete-machines"])
                .with(&["--subscription", pool.scope.subscription.as_str()])
                .with(&["--resource-group", pool.scope.group.as_str()])
                .with(&["--cluster-name", pool.cluster.as_str()])
                .with(&["--nodepool-name", pool.name.as_str()])
                .with(&["--machine-names", name.as_str()]),
        };
        command.destructive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn known(kind: ResourceType, name: &str, pool: Option<&str>) -> bool {
        let scope = Scope { subscription: "s".parse().unwrap(), group: "g".parse().unwrap() };
        let tags = Tags { pool: pool.map(Into::into), ..Tags::default() };
        has_known_shape(&scope.id(kind, &name.parse().unwrap()), &tags, None)
    }

    #[test]
    fn a_node_pools_resource_is_named_after_its_node_pool() {
        assert!(known(ResourceType::Vm, "AKS-gpu-large-X7k2p", Some("gpu-large")));
        for name in [
            "aks-other-x7k2p",
            "aks-default-x7k2p-copy",
            "aks-default-x7k2",
            "fleet_3fa9",
            "default-x7k2p",
            "aks-pool-default-x7k2p-39451505-vm-copy",
        ] {
            assert!(!known(ResourceType::Vm, name, Some("default")), "{name}");
        }
    }

    #[test]
    fn without_a_node_pool_tag_a_name_is_known_unless_another_tool_would_give_it() {
        assert!(known(ResourceType::Nic, "aks-my.claim", None));
        for name in [
            "aks-",
            "aks-fleet_3fa9",
            "aks-jumpbox-nic",
            "aks-jumpboxVMNic",
            "aks-jumpbox-osdisk-1",
            "aks-nodepool1-12345678-vms1",
            "aks-nodepool1-a-12345678-vm1",
        ] {
            assert!(!known(ResourceType::Nic, name, None), "{name}");
        }
    }
}
