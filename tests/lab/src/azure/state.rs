//! Everything that the simulated subscription holds, and the switches for how it behaves.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::capacity::Capacity;
use super::entra::Directory;
use super::limits::Limits;
use super::operations::{Create, Delete, Operations};
use super::resources::{Disk, Machine, Nic, ScaleSet, Table, Vm};

pub struct State {
    pub vms: Table<Vm>,
    pub nics: Table<Nic>,
    pub disks: Table<Disk>,
    pub machines: Table<Machine>,
    pub scale_sets: Table<ScaleSet>,
    /// The IDs of the resources and groups that have a `CanNotDelete` lock.
    pub locks: Vec<String>,
    /// Node resource group lockdown: only Karpenter may change anything in that group.
    pub deny_assignment: bool,
    /// The IDs of single resources in the node resource group that have a deny assignment of their own.
    pub denied_resources: Vec<String>,
    /// The api-versions that ARM refuses and no longer lists.
    pub retired_api_versions: Vec<&'static str>,
    /// The api-versions that ARM has for every resource type, besides the usual ones.
    pub added_api_versions: Vec<&'static str>,
    /// The outcomes of the next creates of a VM or Machine. Later creates succeed.
    pub next_creates: VecDeque<Create>,
    /// The outcomes of the next deletes of a VM or Machine. Later deletes succeed.
    pub next_deletes: VecDeque<Delete>,
    pub behaviour: Behaviour,
    pub capacity: Capacity,
    pub(super) directory: Directory,
    pub(super) limits: Limits,
    pub(super) operations: Operations,
    pub(super) arm_url: String,
}

/// Switches for behaviour that Azure does not document, or that varies.
#[derive(Clone, Debug)]
pub struct Behaviour {
    /// How long a long-running operation takes when nothing goes wrong.
    pub operation_time: Duration,
    pub nic_reservation: Duration,
    /// `ResourceNotFound` or `NotFound`, for a missing VM, NIC or disk.
    pub not_found_code: &'static str,
    pub page_size: usize,
    /// The first page of every list has a `nextLink` and no items.
    pub empty_first_page: bool,
    /// A list that the caller may not read is returned empty, instead of being refused.
    pub unauthorized_lists_are_empty: bool,
    pub mixes_id_case: bool,
    pub mixes_tag_case: bool,
    /// Deleting a VM leaves its NIC and OS disk behind.
    pub deletes_leak: bool,
    pub has_machines_pool: bool,
    pub throttles: bool,
    /// The only token audience that ARM accepts.
    pub audience: String,
    pub token_lifetime: Duration,
    /// How far Azure's `Date` header is ahead of the real time.
    pub clock_skew: SignedDuration,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            operation_time: Duration::from_millis(200),
            nic_reservation: Duration::from_secs(180),
            not_found_code: "ResourceNotFound",
            page_size: 50,
            empty_first_page: false,
            unauthorized_lists_are_empty: false,
            mixes_id_case: true,
            mixes_tag_case: true,
            deletes_leak: false,
            has_machines_pool: true,
            throttles: true,
            audience: "https://management.core.windows.net/".into(),
            token_lifetime: Duration::from_secs(3600),
            clock_skew: SignedDuration::ZERO,
        }
    }
}

impl State {
    pub(super) fn new(arm_url: String) -> Self {
        Self {
            vms: Table::default(),
            nics: Table::default(),
            disks: Table::default(),
            machines: Table::default(),
            scale_sets: Table::default(),
            locks: Vec::new(),
            deny_assignment: false,
            denied_resources: Vec::new(),
            retired_api_versions: Vec::new(),
            added_api_versions: Vec::new(),
            next_creates: VecDeque::new(),
            next_deletes: VecDeque::new(),
            behaviour: Behaviour::default(),
            capacity: Capacity::default(),
            directory: Directory::default(),
            limits: Limits::default(),
            operations: Operations::default(),
            arm_url,
        }
    }

    /// Adds a VM together with its attached NIC and OS disk.
    pub fn add_vm(&mut self, vm: Vm) {
        let attached = Some(vm.name.clone());
        let nic = self.nics.remove(&vm.name).unwrap_or_else(|| Nic::new(&vm.name, vm.tags.clone()));
        self.nics.insert(Nic { vm: attached.clone(), ..nic });
        self.disks.insert(Disk { vm: attached, ..Disk::os(&vm.name, vm.tags.clone()) });
        self.vms.insert(vm);
    }

    /// Removes a VM at once, with its NIC and OS disk, as a spot eviction does. A Machine stays.
    pub fn remove_vm(&mut self, name: &str) {
        let Some(vm) = self.vms.remove(name) else { return };
        if !self.behaviour.deletes_leak {
            self.nics.remove(name);
            self.disks.remove(name);
        }
        if let Some(nic) = self.nics.get_mut(name) {
            nic.vm = None;
        }
        for disk in vm.data_disks.iter().chain([&vm.name]) {
            if let Some(disk) = self.disks.get_mut(disk) {
                disk.vm = None;
            }
        }
    }

    /// The names of all VMs, NICs, disks and Machines, each prefixed with its type: `vm/aks-default-x7k2p`.
    pub fn inventory(&self) -> Vec<String> {
        let tables = [
            ("disk", self.disks.names()),
            ("machine", self.machines.names()),
            ("nic", self.nics.names()),
            ("vm", self.vms.names()),
        ];
        tables.iter().flat_map(|(kind, names)| names.iter().map(move |name| format!("{kind}/{name}"))).collect()
    }

    /// How many calls of `identity` were throttled by a limit that it shares with others.
    pub fn crowded_out(&self, identity: &str) -> usize {
        self.limits.crowded_out.get(identity).copied().unwrap_or_default()
    }

    pub(super) fn now(&self) -> Timestamp {
        Timestamp::now() + self.behaviour.clock_skew
    }
}
