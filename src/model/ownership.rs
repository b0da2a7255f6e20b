//! Checks whether an Azure resource is *ours*. A delete takes an [`Owned`], and only the checks here can make one.

use crate::model::{
    azure::{Disk, Machine, Nic, Tags, Vm},
    command::Command,
    id::{MachineId, Name, ResourceId, ResourceType, Scope},
    keys,
    kind::Kind,
    naming::{self, MachineShape},
};

/// Whether Karpenter, or AKS on its behalf, would have given this name to a resource with these tags.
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
    #[error("it is outside this cluster")]
    Elsewhere,
    #[error("it has no {} tag", keys::CLUSTER_TAG)]
    Untagged,
    #[error("it is tagged for the cluster {0}")]
    OtherCluster(Name),
    #[error("its name is not one that Karpenter is known to give")]
    UnknownShape,
    #[error("it has no {} tag, and its NIC and OS disk are not named as Karpenter names them", keys::POOL_TAG)]
    PartsNamedDifferently,
    #[error("it is in use, or is a user's volume")]
    Excluded,
}

impl NotOurs {
    /// Whether the resource has this cluster's tag, and failed the check only because of its name or the names of its
    /// NIC and OS disk.
    pub fn is_unrecognised(&self) -> bool {
        matches!(self, Self::UnknownShape | Self::PartsNamedDifferently)
    }
}

/// This cluster's identity in Azure.
#[derive(Clone, Copy, Debug)]
pub struct Owner<'a> {
    pub scope: &'a Scope,
    pub cluster: &'a Name,
    /// The resource group of the AKS cluster itself, which contains its Machines.
    pub cluster_group: Option<&'a Name>,
}

impl Owner<'_> {
    /// `claim` only makes `aks-<claim>` count as a known name. A NodeClaim that points to a VM does not make the VM
    /// ours.
    pub fn vm(&self, vm: &Vm, claim: Option<&str>) -> Result<Owned, NotOurs> {
        self.check_scope_tag_and_name(&vm.id, &vm.tags, claim)?;
        if vm.tags.pool.is_none() && vm.tags.claim.is_none() && !shares_its_name_with_its_parts(vm) {
            return Err(NotOurs::PartsNamedDifferently);
        }
        // A forced delete skips the orderly shutdown. Data disks need that shutdown, because they will be used again.
        let force = vm.data_disks.as_ref().is_some_and(Vec::is_empty);
        Ok(Owned::new(Target::Vm { id: vm.id.clone(), force }, &vm.uid))
    }

    pub fn nic(&self, nic: &Nic) -> Result<Owned, NotOurs> {
        if nic.in_use {
            return Err(NotOurs::Excluded);
        }
        self.check_scope_tag_and_name(&nic.id, &nic.tags, None)?;
        Ok(Owned::new(Target::Nic(nic.id.clone()), &nic.uid))
    }

    pub fn disk(&self, disk: &Disk) -> Result<Owned, NotOurs> {
        if !disk.is_os_disk || !disk.unattached {
            return Err(NotOurs::Excluded);
        }
        self.check_scope_tag_and_name(&disk.id, &disk.tags, None)?;
        Ok(Owned::new(Target::Disk(disk.id.clone()), &disk.uid))
    }

    pub fn machine(&self, machine: &Machine) -> Result<Owned, NotOurs> {
        let pool = &machine.id.pool;
        let in_our_cluster = pool.scope.subscription == self.scope.subscription
            && Some(&pool.scope.group) == self.cluster_group
            && pool.cluster == *self.cluster;
        if !in_our_cluster || machine.vm().is_some_and(|vm| vm.scope != *self.scope) {
            return Err(NotOurs::Elsewhere);
        }
        self.check_cluster_tag(&machine.tags)?;
        Ok(Owned::new(Target::Machine(machine.id.clone()), &machine.uid()))
    }

    fn check_scope_tag_and_name(&self, id: &ResourceId, tags: &Tags, claim: Option<&str>) -> Result<(), NotOurs> {
        if id.scope != *self.scope {
            return Err(NotOurs::Elsewhere);
        }
        self.check_cluster_tag(tags)?;
        if has_known_shape(id, tags, claim) { Ok(()) } else { Err(NotOurs::UnknownShape) }
    }

    fn check_cluster_tag(&self, tags: &Tags) -> Result<(), NotOurs> {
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
    uid: String,
}

impl Owned {
    fn new(target: Target, uid: &str) -> Self {
        Self { target, uid: uid.to_owned() }
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn uid(&self) -> &str {
        &self.uid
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

    /// The command that a person can run to delete the resource.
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
