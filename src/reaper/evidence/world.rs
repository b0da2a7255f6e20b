//! The questions that rules ask, in the words of `docs/rules.md`.

use std::time::Duration;

use super::{Gap, Inventory, Kin, Listed, Looks, Snapshot};
use crate::{
    model::{
        azure::{Disk, Machine, Nic, Tags, Vm},
        cluster::{Claim, Node, Pool},
        failure::{Cause, Failure},
        finding::Kind,
        id::{MachineId, Name},
        naming::{self, MachineShape},
        ownership::Owner,
        presence::{Doubt, Presence, Proof},
        time::{self, mins},
    },
    reaper::{policy::Policy, settings::Settings},
};

const HEARTBEAT_LIVES: Duration = mins(1);

#[derive(Clone, Copy)]
pub enum Depth<'a> {
    /// Azure's lists answer what they can. A sweep between two inventories has none.
    Survey(Option<&'a Inventory>),
    /// Only direct reads count. The lists can still say which names to read.
    LastLook(Option<&'a Inventory>),
}

#[derive(Clone, Copy)]
pub struct World<'a> {
    pub settings: &'a Settings,
    pub policy: &'a Policy,
    pub cluster: &'a Snapshot,
    pub depth: Depth<'a>,
    pub looks: &'a Looks,
}

/// What a direct GET shows of the VM behind a claim or a Node.
#[derive(Clone, Copy)]
pub enum Sight<'a> {
    Exists(&'a Vm),
    Gone(&'a Name, Proof),
    /// Azure doesn't know it, but it may be yet to appear.
    Awaited,
    /// There is no providerID, or it names no VM in our scope.
    NotInScope,
}

impl<'a> Sight<'a> {
    pub fn existing(self) -> Option<&'a Vm> {
        if let Self::Exists(vm) = self { Some(vm) } else { None }
    }
}

fn known<T>(presence: &Presence<T>) -> Result<Result<&T, Proof>, Gap> {
    match presence {
        Presence::Exists(Ok(found)) => Ok(Ok(found)),
        Presence::Gone(proof) => Ok(Err(*proof)),
        Presence::Exists(Err(failure)) | Presence::Unknown(failure) => Err(failure.into()),
    }
}

fn unset(what: &str, flags: &str) -> Gap {
    Gap::Unknown(Failure::new(
        Cause::Other,
        format!("{what} is not known, so we can't tell what is ours"),
        format!("pass {flags}"),
    ))
}

impl<'a> World<'a> {
    pub fn age(&self, since: jiff::Timestamp) -> Duration {
        time::between(since, self.cluster.at)
    }

    pub fn ago(&self, since: jiff::Timestamp) -> String {
        time::age(since, self.cluster.at)
    }

    pub fn owner(&self) -> Result<Owner<'a>, Gap> {
        if self.settings.is_scope_unconfirmed {
            let headline = "no Node lies in the node resource group, so we can't tell what is ours";
            return Err(Gap::Unknown(Failure::new(Cause::Other, headline, "AKS hosts all of this cluster's Nodes")));
        }
        self.settings.owner().ok_or_else(|| unset("the cluster's name", "--cluster-name"))
    }

    pub fn pool(&self, name: Option<&str>) -> Result<Option<&'a Pool>, Gap> {
        let Some(name) = name else { return Ok(None) };
        Ok(self.cluster.pools.as_ref()?.iter().find(|pool| pool.name.eq_ignore_ascii_case(name)))
    }

    /// A time far ahead comes from a wrong clock, and would make a dead kubelet look live until then.
    pub fn heartbeat(&self, node: &Node) -> Result<Option<jiff::Timestamp>, Gap> {
        let renewed = self.cluster.heartbeats.as_ref()?.get(&node.meta.name).copied();
        Ok(renewed.filter(|renewed| !time::is_far_ahead(*renewed, self.cluster.at)))
    }

    pub fn any_live(&self, nodes: &[&Node]) -> Result<bool, Gap> {
        for node in nodes {
            if self.heartbeat(node)?.map_or(node.ready, |renewed| self.age(renewed) <= HEARTBEAT_LIVES) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn sight(&self, vm: Option<&'a Name>) -> Result<Sight<'a>, Gap> {
        let Some(name) = vm else { return Ok(Sight::NotInScope) };
        Ok(known(self.looks.vm(name)?)?.map_or_else(|proof| Sight::Gone(name, proof), Sight::Exists))
    }

    pub fn vm_of_node(&self, node: &'a Node) -> Result<Sight<'a>, Gap> {
        self.sight(node.vm_in(&self.settings.scope))
    }

    pub fn vm_of(&self, claim: &'a Claim) -> Result<Sight<'a>, Gap> {
        let sight = self.sight(self.settings.vm_of(claim))?;
        let Sight::Gone(_, proof) = sight else { return Ok(sight) };
        let is_awaited = match proof.doubt(claim, self.policy.settle) {
            None => false,
            Some(Doubt::Settling { .. }) => true,
            Some(Doubt::WhileCreating(_)) => self.machine_of(claim)?.is_some_and(Machine::is_being_created),
        };
        Ok(if is_awaited { Sight::Awaited } else { sight })
    }

    /// A direct read if there is one or must be one, else the list.
    fn find<T: Clone>(
        &self,
        name: &Name,
        direct: Result<&'a Presence<T>, Gap>,
        list: fn(&Inventory) -> &Listed<T>,
    ) -> Result<Option<&'a T>, Gap> {
        match (direct.and_then(known), self.depth) {
            (Ok(found), _) => Ok(found.ok()),
            (Err(gap), Depth::LastLook(_)) => Err(gap),
            (Err(_), Depth::Survey(inventory)) => list(inventory.ok_or(Gap::Deferred)?).get(name),
        }
    }

    pub fn vm(&self, name: &Name) -> Result<Option<&'a Vm>, Gap> {
        self.find(name, self.looks.vm(name), |all| &all.vms)
    }

    pub fn nic(&self, name: &Name) -> Result<Option<&'a Nic>, Gap> {
        self.find(name, self.looks.nic(name), |all| &all.nics)
    }

    pub fn disk(&self, name: &Name) -> Result<Option<&'a Disk>, Gap> {
        self.find(name, self.looks.disk(name), |all| &all.disks)
    }

    /// AKS allows few calls, so a survey takes Machines from the list, unless they are in a pool that we don't list.
    pub fn machine(&self, id: &MachineId) -> Result<Option<&'a Machine>, Gap> {
        if self.settings.machine_pool().as_ref() != Some(&id.pool) {
            return Ok(known(self.looks.machine(id)?)?.ok());
        }
        self.find(&id.name, self.looks.machine(id), |all| &all.machines)
    }

    pub fn machine_named(&self, name: &Name) -> Result<Option<&'a Machine>, Gap> {
        self.settings.machine_pool().map_or(Ok(None), |pool| self.machine(&MachineId { pool, name: name.clone() }))
    }

    fn lists(&self) -> Option<&'a Inventory> {
        let (Depth::Survey(lists) | Depth::LastLook(lists)) = self.depth;
        lists
    }

    /// Whether the lists show a VM or a Machine of this kin. `None` if they are missing and may hide one.
    pub fn is_instance_listed(&self, kin: &Kin) -> Option<bool> {
        let lists = self.lists()?;
        let vm = kin.vm.as_ref().map_or(Ok(None), |name| lists.vms.get(name)).map(|vm| vm.is_some());
        let machine = kin.machine.as_ref().map_or(Ok(None), |name| lists.machines.get(name)).map(|it| it.is_some());
        match (vm, machine) {
            (Ok(true), _) | (_, Ok(true)) => Some(true),
            (Ok(false), Ok(false)) => Some(false),
            _ => None,
        }
    }

    /// The Machine whose `resourceId`, in the list, is this VM.
    pub fn listed_machine_of(&self, vm: &Name) -> Option<&'a Machine> {
        let mut machines = self.lists()?.machines.iter().map(|(_, machine)| machine);
        machines.find(|machine| machine.vm().is_some_and(|id| id.name == *vm))
    }

    /// The name of a Machine's VM: from its `resourceId`, else that of a listed VM whose name or tag fits it.
    pub fn likely_vm_of(&self, machine: &'a Machine) -> Option<&'a Name> {
        machine.vm().map(|id| &id.name).or_else(|| {
            let fits = |(name, vm): &(&Name, &Vm)| {
                MachineShape::parse(name).is_some_and(|shape| shape.machine == machine.id.name)
                    || (vm.tags.claim.is_some() && vm.tags.claim == machine.tags.claim)
            };
            self.lists()?.vms.iter().find(fits).map(|(name, _)| name)
        })
    }

    /// The Machine that made the VM, NIC or disk of this name, if it is still there.
    pub fn machine_behind(&self, name: &Name, tags: &Tags) -> Result<Option<&'a Machine>, Gap> {
        let no_pool = || unset("the Machines pool", "--cluster-resource-group and --machines-pool");
        if let Some(shape) = MachineShape::parse(name) {
            let pool = self.settings.pool_named(shape.pool).ok_or_else(no_pool)?;
            return self.machine(&MachineId { pool, name: shape.machine });
        }
        let Some(vm) = naming::windows_vm(name, tags) else { return Ok(None) };
        let pool = self.settings.machine_pool().ok_or_else(no_pool)?;
        let machines = self.lists().into_iter().flat_map(|lists| lists.machines.iter());
        let same_claim = machines.map(|(_, it)| it).find(|it| it.vm().is_none() && it.tags.claim == tags.claim);
        let listed = self.listed_machine_of(&vm).or(same_claim).map(|machine| machine.id.name.clone());
        let name = listed.or_else(|| naming::windows_machine(&vm, &pool.name));
        name.map_or(Ok(None), |name| self.machine(&MachineId { pool, name }))
    }

    pub fn machine_of(&self, claim: &Claim) -> Result<Option<&'a Machine>, Gap> {
        match (&claim.machine, self.settings.vm_of(claim)) {
            (Some(id), _) => self.machine(id),
            // Only its tags show that a VM with a Windows name has a Machine.
            (None, Some(name)) => {
                self.machine_behind(name, self.vm(name).ok().flatten().map_or(&Tags::default(), |vm| &vm.tags))
            }
            (None, None) => Ok(None),
        }
    }

    /// For a NodeClaim without a providerID, the lists add the Machine and the VM that are tagged with its name.
    pub fn kin_of_claim(&self, claim: &Claim) -> Kin {
        let mut kin = Kin::of_claim(claim);
        let Some(lists) = self.lists().filter(|_| claim.provider_id.is_none()) else { return kin };
        let is_tagged = |tags: &Tags| tags.claim.as_ref().is_some_and(|tag| tag.eq_ignore_ascii_case(&claim.meta.name));
        let named = kin.machine.as_ref().and_then(|name| lists.machines.get(name).ok().flatten());
        let machine = named.or_else(|| lists.machines.iter().map(|(_, it)| it).find(|it| is_tagged(&it.tags)));
        let vm = match machine {
            Some(machine) => self.likely_vm_of(machine),
            None => lists.vms.iter().find(|(_, vm)| is_tagged(&vm.tags)).map(|(name, _)| name),
        };
        kin.machine = machine.map(|machine| machine.id.name.clone()).or(kin.machine);
        kin.nodes.extend(machine.and_then(|machine| machine.node_name.clone()));
        kin.vm = vm.cloned().or(kin.vm);
        kin
    }

    /// The name of a VM's NIC or disk: its own, unless the lists show one that adds a suffix to it.
    pub fn named_after(&self, vm: &Name, kind: Kind) -> Name {
        let Depth::Survey(Some(inventory)) = self.depth else { return vm.clone() };
        let is_of_vm = |name: &Name| MachineShape::parse(name).is_some_and(|shape| shape.vm == *vm);
        inventory.tagged().find(|(listed, name)| *listed == kind && is_of_vm(name)).map_or(vm, |(_, name)| name).clone()
    }

    /// Nothing is an orphan unless the list of VMs arrived whole, and that of Machines too if one could own it.
    pub fn owners_are_listed(&self, may_have_machine: bool) -> Result<(), Gap> {
        if let Depth::Survey(Some(inventory)) = self.depth {
            inventory.vms.whole()?;
            if may_have_machine {
                inventory.machines.whole()?;
            }
        }
        Ok(())
    }

    /// Adds the Node that the NodeClaim's Machine names, if the Machine has been read or listed.
    pub fn kin_of_claim_and_machine(&self, claim: &Claim) -> Kin {
        let mut kin = self.kin_of_claim(claim);
        let named = self.machine_of(claim).ok().flatten().and_then(|machine| machine.node_name.clone());
        kin.nodes.extend(named.filter(|node| !kin.nodes.contains(node)));
        kin
    }

    /// The kin of whatever has this kind and name, if anything has.
    pub fn kin(&self, kind: Kind, name: &str) -> Result<Option<Kin>, Gap> {
        Ok(match (kind, Name::new(name)) {
            (Kind::Claim, _) => self.cluster.claim(name).map(|claim| self.kin_of_claim_and_machine(claim)),
            (Kind::Node, _) => self.cluster.node(name).map(Kin::of_node),
            (_, None) => None,
            (Kind::Machine, Some(name)) => self.machine_named(&name)?.map(Kin::of_machine),
            (Kind::Vm, Some(name)) => self.vm(&name)?.map(|vm| Kin::of_resource(&name, &vm.tags)),
            (Kind::Nic, Some(name)) => self.nic(&name)?.map(|nic| Kin::of_resource(&name, &nic.tags)),
            (Kind::Disk, Some(name)) => self.disk(&name)?.map(|disk| Kin::of_resource(&name, &disk.tags)),
        })
    }
}
