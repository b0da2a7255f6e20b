//! The resources that the simulator holds. Fields are public so that a test can seed any state.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::Instant;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::names::{self, guid};

pub type Tags = BTreeMap<String, String>;

/// The outcome of the last operation on a resource. It says nothing about the resource's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provisioning {
    Creating,
    Updating,
    Succeeded,
    Failed,
    Deleting,
    Migrating,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    Starting,
    Running,
    Stopped,
    Deallocated,
}

/// What must happen before a running VM's kubelet registers a Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boot {
    ByItself,
    WithExtension,
    Never,
}

/// Azure's reason for a failed operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub code: String,
    pub message: String,
}

impl Failure {
    pub fn new(code: &str, message: &str) -> Self {
        Self { code: code.into(), message: message.into() }
    }

    pub fn allocation() -> Self {
        Self::new("AllocationFailed", "Allocation failed. There is no capacity for this VM size in this region.")
    }
}

#[derive(Clone, Debug)]
pub struct Vm {
    pub name: String,
    /// `vmId`, which distinguishes VMs that have the same name.
    pub incarnation: String,
    pub tags: Tags,
    pub size: String,
    pub created: Timestamp,
    pub provisioning: Provisioning,
    pub failure: Option<Failure>,
    pub power: Option<Power>,
    pub extensions: Vec<String>,
    pub data_disks: Vec<String>,
    pub boot: Boot,
    /// A patch that is merged into the VM's JSON last.
    pub patch: Value,
}

impl Vm {
    /// A running VM that never joins the cluster. Its NIC and OS disk have its name.
    pub fn new(name: &str, tags: Tags) -> Self {
        Self {
            name: name.into(),
            incarnation: guid(),
            tags,
            size: names::VM_SIZE.into(),
            created: Timestamp::now(),
            provisioning: Provisioning::Succeeded,
            failure: None,
            power: Some(Power::Running),
            extensions: Vec::new(),
            data_disks: Vec::new(),
            boot: Boot::Never,
            patch: json!({}),
        }
    }

    pub fn set_creating(&mut self) {
        (self.provisioning, self.power) = (Provisioning::Creating, Some(Power::Starting));
    }

    pub fn set_failed(&mut self, failure: Failure) {
        (self.provisioning, self.power, self.failure) = (Provisioning::Failed, None, Some(failure));
    }

    pub fn is_running(&self) -> bool {
        self.power == Some(Power::Running)
    }
}

#[derive(Clone, Debug)]
pub struct Nic {
    pub name: String,
    /// `resourceGuid`.
    pub incarnation: String,
    pub tags: Tags,
    pub provisioning: Provisioning,
    /// The VM that it is attached to.
    pub vm: Option<String>,
    /// No GET shows the reservation. A client only sees that its DELETE is refused.
    pub reserved_until: Option<Instant>,
    pub ip_configurations: usize,
    /// A patch that is merged into the NIC's JSON last, for example to make it the NIC of a private endpoint.
    pub patch: Value,
}

impl Nic {
    /// A NIC that is neither attached nor reserved.
    pub fn new(name: &str, tags: Tags) -> Self {
        Self {
            name: name.into(),
            incarnation: guid(),
            tags,
            provisioning: Provisioning::Succeeded,
            vm: None,
            reserved_until: None,
            ip_configurations: 1,
            patch: json!({}),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Disk {
    pub name: String,
    /// `uniqueId`.
    pub incarnation: String,
    pub tags: Tags,
    pub created: Timestamp,
    pub is_os_disk: bool,
    pub size_gib: u32,
    /// The VM that it is attached to.
    pub vm: Option<String>,
    /// A patch that is merged into the disk's JSON last.
    pub patch: Value,
}

impl Disk {
    /// An unattached OS disk.
    pub fn os(name: &str, tags: Tags) -> Self {
        let (name, created) = (name.into(), Timestamp::now());
        Self { name, incarnation: guid(), tags, created, is_os_disk: true, size_gib: 128, vm: None, patch: json!({}) }
    }

    /// An unattached data disk, such as a user's volume.
    pub fn data(name: &str, tags: Tags) -> Self {
        Self { is_os_disk: false, ..Self::os(name, tags) }
    }
}

/// An AKS Machine.
#[derive(Clone, Debug)]
pub struct Machine {
    pub name: String,
    pub tags: Tags,
    pub created: Timestamp,
    pub provisioning: Provisioning,
    pub failure: Option<Failure>,
    /// The name of its VM, which need not exist.
    pub vm: String,
    /// A patch that is merged into the Machine's JSON last.
    pub patch: Value,
}

impl Machine {
    pub fn new(name: &str, tags: Tags) -> Self {
        Self {
            name: name.into(),
            tags,
            created: Timestamp::now(),
            provisioning: Provisioning::Succeeded,
            failure: None,
            vm: names::machine_vm_name(name),
            patch: json!({}),
        }
    }
}

/// A system pool's scale set. Its instances do not appear in any list of VMs.
#[derive(Clone, Debug)]
pub struct ScaleSet {
    pub name: String,
    pub tags: Tags,
}

pub trait Named {
    fn name(&self) -> &str;
}

macro_rules! named {
    ($($resource:ty),*) => {
        $(impl Named for $resource {
            fn name(&self) -> &str {
                &self.name
            }
        })*
    };
}
named!(Vm, Nic, Disk, Machine, ScaleSet);

/// The resources of one type, by name in any letter case.
#[derive(Debug)]
pub struct Table<T>(BTreeMap<String, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Named> Table<T> {
    /// Replaces any resource of the same name.
    pub fn insert(&mut self, resource: T) {
        self.0.insert(resource.name().to_lowercase(), resource);
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.0.get(&name.to_lowercase())
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut T> {
        self.0.get_mut(&name.to_lowercase())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn remove(&mut self, name: &str) -> Option<T> {
        self.0.remove(&name.to_lowercase())
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }

    pub fn names(&self) -> Vec<String> {
        self.iter().map(|resource| resource.name().to_owned()).collect()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn after(&self, name: &str) -> impl Iterator<Item = &T> {
        self.0.range((Bound::Excluded(name.to_lowercase()), Bound::Unbounded)).map(|(_, resource)| resource)
    }
}
