//! The names of our calls to Azure, which the rate limiter, the ledger and the metrics share.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{model::kind::Kind, util::macros::words};

words! {
    Operation {
        GetVm = "get_vm",
        ListVms = "list_vms",
        DeleteVm = "delete_vm",
        GetNic = "get_nic",
        ListNics = "list_nics",
        DeleteNic = "delete_nic",
        GetDisk = "get_disk",
        ListDisks = "list_disks",
        DeleteDisk = "delete_disk",
        GetMachine = "get_machine",
        ListMachines = "list_machines",
        DeleteMachine = "delete_machine",
        /// Rights, locks and deny assignments, which only `doctor` reads.
        ListAccess = "list_access",
        /// These two confirm a diagnosis, for a person's command.
        ListQuotas = "list_quotas",
        ListSubnetUse = "list_subnet_use",
    }
}

impl Operation {
    pub const OF_GATE: &[Self] = &[Self::GetVm, Self::GetMachine];
    /// Every operation except the last three.
    pub const OF_REAPER: &[Self] = Self::ALL.split_at(Self::ALL.len() - 3).0;

    /// The call that deletes a resource of this kind. `None` for a Kubernetes object.
    pub fn deleting(kind: Kind) -> Option<Self> {
        match kind {
            Kind::Vm => Some(Self::DeleteVm),
            Kind::Machine => Some(Self::DeleteMachine),
            Kind::Nic => Some(Self::DeleteNic),
            Kind::Disk => Some(Self::DeleteDisk),
            Kind::NodeClaim | Kind::Node => None,
        }
    }

    pub fn listing(kind: Kind) -> Option<Self> {
        match kind {
            Kind::Vm => Some(Self::ListVms),
            Kind::Machine => Some(Self::ListMachines),
            Kind::Nic => Some(Self::ListNics),
            Kind::Disk => Some(Self::ListDisks),
            Kind::NodeClaim | Kind::Node => None,
        }
    }

    pub fn is_list(self) -> bool {
        use Operation::*;
        matches!(self, ListVms | ListNics | ListDisks | ListMachines | ListAccess | ListQuotas | ListSubnetUse)
    }

    pub fn is_delete(self) -> bool {
        matches!(self, Self::DeleteVm | Self::DeleteNic | Self::DeleteDisk | Self::DeleteMachine)
    }

    /// The action that an Azure role must grant for this operation.
    pub fn role_action(self) -> &'static str {
        match self {
            Self::GetVm | Self::ListVms => "Microsoft.Compute/virtualMachines/read",
            Self::DeleteVm => "Microsoft.Compute/virtualMachines/delete",
            Self::GetNic | Self::ListNics => "Microsoft.Network/networkInterfaces/read",
            Self::DeleteNic => "Microsoft.Network/networkInterfaces/delete",
            Self::GetDisk | Self::ListDisks => "Microsoft.Compute/disks/read",
            Self::DeleteDisk => "Microsoft.Compute/disks/delete",
            Self::GetMachine | Self::ListMachines => {
                "Microsoft.ContainerService/managedClusters/agentPools/machines/read"
            }
            Self::DeleteMachine => "Microsoft.ContainerService/managedClusters/agentPools/deleteMachines/action",
            Self::ListAccess => "Microsoft.Authorization/*/read",
            Self::ListQuotas => "Microsoft.Compute/locations/usages/read",
            Self::ListSubnetUse => "Microsoft.Network/virtualNetworks/usages/read",
        }
    }
}

words! {
    Outcome {
        Ok = "ok",
        NotFound = "not_found",
        Throttled = "throttled",
        Denied = "denied",
        Failed = "failed",
        Timeout = "timeout",
        RateLimited = "paced",
    }
}

pub type CallCounts = BTreeMap<Operation, BTreeMap<Outcome, u64>>;

words! {
    /// One of Azure's rate limits.
    Limit {
        IdentityReads = "identity-reads",
        VmReads = "vm-reads",
        ComputeDeletes = "compute-deletes",
        NetworkReads = "network-reads",
        NetworkDeletes = "network-deletes",
        Machines = "machines",
    }
}

/// How much of our share of the rate limits is used. The ledger passes this from one CronJob run to the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RateUsage {
    /// When our share of each limit will be fully refilled.
    pub refilled_at: BTreeMap<Limit, Timestamp>,
    /// When Azure's `Retry-After` ends, for each operation that Azure has throttled.
    pub throttled_until: BTreeMap<Operation, Timestamp>,
}
