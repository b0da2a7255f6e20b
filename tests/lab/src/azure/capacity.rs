//! vCPU quota and subnet addresses: the refusals that they cause, and the lists that show their use.

use serde_json::{Value, json};

use super::names::{self, NODE_GROUP};
use super::reply::{Outcome, Reply};
use super::state::State;

/// The family of [`names::VM_SIZE`], and its vCPUs.
const FAMILY: &str = "standardDSv5Family";
const VCPUS: usize = 4;

#[derive(Clone, Debug)]
pub struct Capacity {
    /// The quota of the VMs' family. The regional quota is ten times as large.
    pub vcpus: usize,
    /// How many NICs fit into the subnet.
    pub addresses: usize,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { vcpus: 100_000, addresses: 65_531 }
    }
}

pub fn subnet_id() -> String {
    format!("{}/providers/Microsoft.Network/virtualNetworks/aks/subnets/aks", names::group_id(NODE_GROUP))
}

impl State {
    fn vcpus_used(&self) -> usize {
        self.vms.iter().count() * VCPUS
    }

    pub(super) fn check_quota(&self) -> Outcome<()> {
        let message = format!("The operation results in exceeding approved {FAMILY} Cores quota.");
        let fits = self.vcpus_used() + VCPUS <= self.capacity.vcpus;
        fits.then_some(()).ok_or_else(|| Reply::error(409, "OperationNotAllowed", message))
    }

    pub(super) fn check_subnet(&self) -> Outcome<()> {
        let message = format!("Subnet {} does not have enough capacity for 1 IP addresses.", subnet_id());
        let fits = self.nics.iter().count() < self.capacity.addresses;
        fits.then_some(()).ok_or_else(|| Reply::error(400, "SubnetIsFull", message))
    }

    pub(super) fn quota_use(&self) -> Value {
        let quota = |name, title, limit| {
            let name = json!({ "value": name, "localizedValue": title });
            json!({ "name": name, "unit": "Count", "currentValue": self.vcpus_used(), "limit": limit })
        };
        let regional = quota("cores", "Total Regional vCPUs", self.capacity.vcpus * 10);
        json!({ "value": [regional, quota(FAMILY, "Standard DSv5 Family vCPUs", self.capacity.vcpus)] })
    }

    pub(super) fn subnet_use(&self) -> Value {
        let (used, limit) = (self.nics.iter().count(), self.capacity.addresses);
        json!({ "value": [{ "id": subnet_id(), "unit": "Count", "currentValue": used, "limit": limit }] })
    }
}
