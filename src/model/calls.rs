//! The calls that we make to Azure, as the rate budget, the ledger and the metrics name them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{finding::Kind, words};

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
    }
}

impl Operation {
    pub const OF_GATE: &[Self] = &[Self::GetVm, Self::GetMachine];
    /// All but the last, which is `doctor`'s.
    pub const OF_REAPER: &[Self] = Self::ALL.split_at(Self::ALL.len() - 1).0;

    /// The call that deletes a resource of this kind, if it is one of Azure's.
    pub fn deleting(kind: Kind) -> Option<Self> {
        match kind {
            Kind::Vm => Some(Self::DeleteVm),
            Kind::Machine => Some(Self::DeleteMachine),
            Kind::Nic => Some(Self::DeleteNic),
            Kind::Disk => Some(Self::DeleteDisk),
            Kind::Claim | Kind::Node => None,
        }
    }

    pub fn listing(kind: Kind) -> Option<Self> {
        match kind {
            Kind::Vm => Some(Self::ListVms),
            Kind::Machine => Some(Self::ListMachines),
            Kind::Nic => Some(Self::ListNics),
            Kind::Disk => Some(Self::ListDisks),
            Kind::Claim | Kind::Node => None,
        }
    }

    pub fn is_list(self) -> bool {
        matches!(self, Self::ListVms | Self::ListNics | Self::ListDisks | Self::ListMachines | Self::ListAccess)
    }

    pub fn is_delete(self) -> bool {
        matches!(self, Self::DeleteVm | Self::DeleteNic | Self::DeleteDisk | Self::DeleteMachine)
    }

    /// The action that a role must grant for it.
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
        Paced = "paced",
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

/// How much of the rate budget is spent. One CronJob run hands it to the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Spent {
    /// When each limit's share will be whole again.
    pub refilled_at: BTreeMap<Limit, Timestamp>,
    /// Where Azure has said `Retry-After`.
    pub throttled_until: BTreeMap<Operation, Timestamp>,
}
