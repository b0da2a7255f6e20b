//! Azure's lists. A list can lack a new resource or still show a deleted one, so it only tells us what to check with a
//! direct read.

use std::collections::BTreeMap;

use crate::{
    facts::{Missing, Response},
    model::{
        azure::{Disk, Listing, Machine, Nic, Vm},
        error::ApiError,
        id::{MachinePool, Name},
        kind::Kind,
        presence::Presence,
        reason::ReasonCode,
    },
};

/// One of Azure's lists, indexed by name.
#[derive(Clone)]
pub struct Listed<T> {
    pub items: Result<BTreeMap<Name, T>, ApiError>,
    pub unreadable: Vec<String>,
    pub pages: u32,
}

impl<T: Clone> Listed<T> {
    pub fn new(Listing { items, unreadable, pages }: Listing<T>, name: fn(&T) -> &Name) -> Self {
        let items = items.map(|items| items.into_iter().map(|item| (name(&item).clone(), item)).collect());
        Self { items, unreadable, pages }
    }

    pub fn whole(&self) -> Result<&BTreeMap<Name, T>, Missing> {
        self.items.as_ref().map_err(Missing::from)
    }

    pub fn get(&self, name: &Name) -> Result<Option<&T>, Missing> {
        match self.whole()?.get(name) {
            None if self.unreadable.iter().any(|item| item.eq_ignore_ascii_case(name.as_str())) => {
                Err(Missing::Failed(ApiError::other(
                    ReasonCode::UnreadableResponse,
                    "an item of Azure's list cannot be read",
                    name.as_str(),
                )))
            }
            found => Ok(found),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &T)> {
        self.items.iter().flatten()
    }

    fn correct(&mut self, name: &Name, presence: &Presence<T>) {
        match (&mut self.items, presence) {
            (Ok(items), Presence::Exists(Ok(item))) => drop(items.insert(name.clone(), item.clone())),
            (Ok(items), Presence::Gone(_)) => drop(items.remove(name)),
            _ => {}
        }
    }

    fn status(&self, kind: Kind) -> ListStatus<'_> {
        ListStatus { kind, failure: self.items.as_ref().err(), unreadable: &self.unreadable, pages: self.pages }
    }
}

/// The result of reading one list.
pub struct ListStatus<'a> {
    pub kind: Kind,
    pub failure: Option<&'a ApiError>,
    pub unreadable: &'a [String],
    pub pages: u32,
}

#[derive(Clone)]
pub struct Inventory {
    pub vms: Listed<Vm>,
    pub nics: Listed<Nic>,
    pub disks: Listed<Disk>,
    /// Empty if the Machines pool is not known.
    pub machines: Listed<Machine>,
    pub pool: Option<MachinePool>,
}

impl Inventory {
    pub fn failed(failure: &ApiError) -> Self {
        fn list<T>(failure: &ApiError) -> Listed<T> {
            Listed { items: Err(failure.clone()), unreadable: Vec::new(), pages: 0 }
        }
        Self { vms: list(failure), nics: list(failure), disks: list(failure), machines: list(failure), pool: None }
    }

    pub fn list_statuses(&self) -> [ListStatus<'_>; 4] {
        let Self { vms, nics, disks, machines, .. } = self;
        [vms.status(Kind::Vm), nics.status(Kind::Nic), disks.status(Kind::Disk), machines.status(Kind::Machine)]
    }

    /// Every resource that has a cluster tag, for any cluster. No rule applies to the others.
    pub fn tagged(&self) -> impl Iterator<Item = (Kind, &Name)> {
        let machines = self.machines.iter().map(|(name, machine)| (Kind::Machine, name, &machine.tags));
        let vms = self.vms.iter().map(|(name, vm)| (Kind::Vm, name, &vm.tags));
        let nics = self.nics.iter().map(|(name, nic)| (Kind::Nic, name, &nic.tags));
        let disks = self.disks.iter().map(|(name, disk)| (Kind::Disk, name, &disk.tags));
        machines
            .chain(vms)
            .chain(nics)
            .chain(disks)
            .filter(|(.., tags)| tags.cluster.is_some())
            .map(|(kind, name, _)| (kind, name))
    }

    /// Updates a list that is kept between sweeps with the result of a direct read.
    pub fn correct(&mut self, response: &Response) {
        match response {
            Response::Vm(name, presence) => self.vms.correct(name, presence),
            Response::Nic(name, presence) => self.nics.correct(name, presence),
            Response::Disk(name, presence) => self.disks.correct(name, presence),
            Response::Machine(id, presence) if self.pool.as_ref() == Some(&id.pool) => {
                self.machines.correct(&id.name, presence)
            }
            _ => {}
        }
    }
}
