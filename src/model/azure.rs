//! VMs, NICs, disks and AKS Machines, with only the fields that a decision needs.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::failure::Failure;
use crate::{
    model::{
        error::ApiError,
        id::{MachineId, Name, ResourceId},
        naming::MachineShape,
    },
    util::macros::words,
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

/// The tags that we read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tags {
    pub cluster: Option<Name>,
    pub pool: Option<String>,
    /// The name of the NodeClaim. Only the provision modes that use Machines set this tag.
    pub claim: Option<String>,
    pub keep: Option<String>,
}

/// A `provisioningState`. It is the result of the last operation, and says nothing about the resource's health.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

/// Azure's error for a failed create of a VM or Machine. Either field may be empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AzureError {
    pub code: String,
    pub message: String,
}

impl std::fmt::Display for AzureError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let separator = if self.code.is_empty() || self.message.is_empty() { "" } else { ": " };
        write!(f, "{}{separator}{}", self.code, self.message)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Vm {
    pub id: ResourceId,
    /// `vmId`, which distinguishes two VMs that have the same name.
    pub uid: String,
    pub tags: Tags,
    pub state: Provisioning,
    pub created: Option<Timestamp>,
    pub size: Option<String>,
    pub region: Option<Name>,
    /// Whether Azure's response had statuses. Only a direct GET returns them, and `power` and `error` come from them.
    pub has_statuses: bool,
    /// In lower case.
    pub power: Option<String>,
    pub error: Option<AzureError>,
    /// Whether the VM has the bootstrap extension. Only a direct GET is certain to show extensions.
    pub bootstrapped: bool,
    /// Why the bootstrap extension failed. Only a direct GET shows this.
    pub bootstrap_error: Option<Box<Failure>>,
    /// The extension that failed is Karpenter's own, and not one that only has a similar name.
    pub has_failed_bootstrap: bool,
    /// Karpenter adds this extension last, so it shows that Karpenter finished the create.
    pub has_billing_extension: bool,
    /// An extension without a name may be the bootstrap or the billing extension.
    pub has_unnamed_extension: bool,
    /// `None` if Azure's response had no storage profile.
    pub data_disks: Option<Vec<DataDisk>>,
    pub nics: Vec<Name>,
    pub os_disk: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DataDisk {
    pub is_deleted_with_vm: bool,
}

impl Vm {
    /// A VM that Azure could not allocate is not running: it has statuses, but none of them is a power state.
    pub fn may_be_running(&self) -> bool {
        let is_off = |power: &str| ["stopping", "stopped", "deallocating", "deallocated"].contains(&power);
        !self.has_statuses || self.power.as_deref().is_some_and(|power| !is_off(power))
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.power.as_deref(), Some("stopped" | "deallocated"))
    }

    /// The provisioning state and the power state, such as "Succeeded, running".
    pub fn condition(&self) -> String {
        self.power.as_ref().map_or_else(|| self.state.to_string(), |power| format!("{}, {power}", self.state))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Nic {
    pub id: ResourceId,
    /// `resourceGuid`.
    pub uid: String,
    pub tags: Tags,
    pub state: Provisioning,
    /// Whether a VM, a private endpoint, a private link service or a hosted workload uses the NIC.
    pub in_use: bool,
    pub addresses: u32,
    /// The ID of its subnet.
    pub subnet: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    pub id: ResourceId,
    /// `uniqueId`.
    pub uid: String,
    pub tags: Tags,
    pub unattached: bool,
    /// The disk has an OS type and was made from an image, and neither its name nor its tags mark it as a user's
    /// volume.
    pub is_os_disk: bool,
    pub gib: u32,
    pub created: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    pub id: MachineId,
    pub tags: Tags,
    pub state: Provisioning,
    pub created: Option<Timestamp>,
    pub resource: MachineResource,
    /// `kubernetes.nodeName`.
    pub node_name: Option<String>,
    pub error: Option<AzureError>,
}

/// What a Machine's `resourceId` refers to. None of these values proves that the Machine has no VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MachineResource {
    Vm(ResourceId),
    NotGiven,
    /// It refers to something other than a VM, such as an instance of a scale set.
    Unrecognised,
}

impl Machine {
    /// `None` means that its VM is unknown.
    pub fn vm(&self) -> Option<&ResourceId> {
        if let MachineResource::Vm(id) = &self.resource { Some(id) } else { None }
    }

    /// Whether the VM with this name belongs to the Machine. `None` if we cannot tell.
    pub fn owns_vm(&self, vm: &Name) -> Option<bool> {
        match &self.resource {
            MachineResource::Vm(id) => Some(id.name == *vm),
            // Without a `resourceId`, the VM's name can still show that the VM belongs to this Machine.
            MachineResource::NotGiven => MachineShape::parse(vm).filter(|it| it.machine == self.id.name).map(|_| true),
            MachineResource::Unrecognised => None,
        }
    }

    /// Every state except the four below counts as being created, so that a new or missing state cannot make a VM look
    /// gone.
    pub fn is_being_created(&self) -> bool {
        !["Succeeded", "Failed", "Canceled", "Deleting"].iter().any(|state| self.state.is(state))
    }

    /// A Machine has no unique ID. But two Machines with the same name never have the same creation time.
    pub fn uid(&self) -> String {
        format!("{}@{}", self.id.name.lower(), self.created.unwrap_or_default())
    }
}

/// One of Azure's lists.
#[derive(Clone, Debug)]
pub struct Listing<T> {
    /// The items of all pages, or the error that stopped the list.
    pub items: Result<Vec<T>, ApiError>,
    /// The names of the items that could not be read.
    pub unreadable: Vec<String>,
    /// How many pages were read. They count against the rate limit even if the list then failed.
    pub pages: u32,
}

impl<T> Listing<T> {
    pub fn of(items: Result<Vec<T>, ApiError>) -> Self {
        Self { items, unreadable: Vec::new(), pages: 0 }
    }
}
