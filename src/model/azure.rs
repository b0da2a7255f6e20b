//! VMs, NICs, disks and AKS Machines, trimmed to what a decision needs.

use jiff::Timestamp;

use super::{
    failure::Failure,
    id::{MachineId, Name, ResourceId},
    naming::MachineShape,
    words,
};

words! {
    /// Karpenter's `PROVISION_MODE`.
    ProvisionMode {
        Scriptless = "aksscriptless",
        Bootstrapping = "bootstrappingclient",
        Machines = "aksmachineapi",
        MachinesBatched = "aksmachineapiheaderbatch",
    }
}

/// The tags that mean something to us.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tags {
    pub cluster: Option<Name>,
    pub pool: Option<String>,
    /// The claim, in Machine modes.
    pub claim: Option<String>,
    pub keep: Option<String>,
}

/// A `provisioningState`: how the last operation went, which says nothing of health.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provisioning(pub String);

impl Provisioning {
    pub fn is(&self, state: &str) -> bool {
        self.0.eq_ignore_ascii_case(state)
    }
}

impl std::fmt::Display for Provisioning {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.0.is_empty() { "state not given" } else { &self.0 })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vm {
    pub id: ResourceId,
    /// `vmId`, which tells two VMs of one name apart.
    pub incarnation: String,
    pub tags: Tags,
    pub state: Provisioning,
    pub created: Option<Timestamp>,
    pub size: Option<String>,
    /// Whether the answer had statuses. Only a direct GET has them, and so `power` and `error`.
    pub has_statuses: bool,
    /// In lower case.
    pub power: Option<String>,
    pub error: Option<String>,
    /// Only a direct GET is sure to show extensions.
    pub bootstrapped: bool,
    /// Karpenter adds this extension last, so it has seen the create through.
    pub has_billing_extension: bool,
    /// An extension with no name may be either of them.
    pub has_unnamed_extension: bool,
    /// `None` if the answer had no storage profile.
    pub data_disks: Option<Vec<DataDisk>>,
    pub nics: Vec<Name>,
    pub os_disk: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataDisk {
    pub is_deleted_with_vm: bool,
}

impl Vm {
    /// A VM that Azure could not allocate has statuses, and no power state among them.
    pub fn may_be_running(&self) -> bool {
        let is_off = |power: &str| ["stopping", "stopped", "deallocating", "deallocated"].contains(&power);
        !self.has_statuses || self.power.as_deref().is_some_and(|power| !is_off(power))
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.power.as_deref(), Some("stopped" | "deallocated"))
    }

    /// "Succeeded, running".
    pub fn condition(&self) -> String {
        self.power.as_ref().map_or_else(|| self.state.to_string(), |power| format!("{}, {power}", self.state))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    pub id: ResourceId,
    /// `resourceGuid`.
    pub incarnation: String,
    pub tags: Tags,
    pub state: Provisioning,
    /// By a VM, a private endpoint, a private link service or a hosted workload.
    pub in_use: bool,
    pub addresses: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    pub id: ResourceId,
    /// `uniqueId`.
    pub incarnation: String,
    pub tags: Tags,
    pub unattached: bool,
    /// Made from an image to boot from, with none of the marks of a user's volume.
    pub is_os_disk: bool,
    pub gib: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    pub id: MachineId,
    pub tags: Tags,
    pub state: Provisioning,
    pub created: Option<Timestamp>,
    pub resource: MachineResource,
    /// `kubernetes.nodeName`.
    pub node_name: Option<String>,
    pub error: Option<String>,
}

/// What a Machine's `resourceId` says. No value of it shows that the Machine has no VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MachineResource {
    Vm(ResourceId),
    NotGiven,
    /// Such as an instance of a scale set.
    Unrecognised,
}

impl Machine {
    /// `None` means that its VM is unknown.
    pub fn vm(&self) -> Option<&ResourceId> {
        if let MachineResource::Vm(id) = &self.resource { Some(id) } else { None }
    }

    /// Whether the Machine stands for the VM of this name. `None` if that cannot be told.
    pub fn stands_for(&self, vm: &Name) -> Option<bool> {
        match &self.resource {
            MachineResource::Vm(id) => Some(id.name == *vm),
            // The VM's name can still show that it is this Machine's.
            MachineResource::NotGiven => MachineShape::parse(vm).filter(|it| it.machine == self.id.name).map(|_| true),
            MachineResource::Unrecognised => None,
        }
    }

    /// Any state but the known ends counts, so that a new or missing one can't make a VM look gone.
    pub fn is_being_created(&self) -> bool {
        !["Succeeded", "Failed", "Canceled", "Deleting"].iter().any(|state| self.state.is(state))
    }

    /// A Machine has no unique ID, but no two of one name were made at one instant.
    pub fn incarnation(&self) -> String {
        format!("{}@{}", self.id.name.lower(), self.created.unwrap_or_default())
    }
}

/// One of Azure's lists.
#[derive(Clone, Debug)]
pub struct Listing<T> {
    /// Every page, or the reason why not.
    pub items: Result<Vec<T>, Failure>,
    /// The names of the items that could not be read.
    pub unreadable: Vec<String>,
    /// What it cost, whether or not it arrived whole.
    pub pages: u32,
}

impl<T> Listing<T> {
    pub fn of(items: Result<Vec<T>, Failure>) -> Self {
        Self { items, unreadable: Vec::new(), pages: 0 }
    }
}
