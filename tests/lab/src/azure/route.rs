//! Maps an HTTP method and path to an operation, and says what that operation requires.

use http::Method;

use super::names::LOCATION;

/// An operation of ARM or Entra.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    Token,
    ListVms,
    GetVm,
    PutVm,
    DeleteVm,
    PutExtension,
    ListNics,
    GetNic,
    PutNic,
    DeleteNic,
    ListDisks,
    GetDisk,
    DeleteDisk,
    ListScaleSets,
    GetPool,
    ListMachines,
    GetMachine,
    PutMachine,
    DeleteMachines,
    GetOperation,
    ListPermissions,
    ListLocks,
    ListDenyAssignments,
    ListQuotas,
    ListSubnetUse,
    Unknown,
}

const VMS: &str = "Microsoft.Compute/virtualMachines";
const NICS: &str = "Microsoft.Network/networkInterfaces";
const DISKS: &str = "Microsoft.Compute/disks";
const POOLS: &str = "Microsoft.ContainerService/managedClusters/agentPools";

impl Op {
    pub fn is_delete(self) -> bool {
        matches!(self, Self::DeleteVm | Self::DeleteNic | Self::DeleteDisk | Self::DeleteMachines)
    }

    pub(super) fn is_list(self) -> bool {
        matches!(self, Self::ListVms | Self::ListNics | Self::ListDisks | Self::ListScaleSets | Self::ListMachines)
    }

    /// The resource type and the verb that together form the role action. Some operations need no permission.
    pub(super) fn action(self) -> Option<(&'static str, &'static str)> {
        Some(match self {
            Self::ListVms | Self::GetVm => (VMS, "read"),
            Self::PutVm => (VMS, "write"),
            Self::DeleteVm => (VMS, "delete"),
            Self::PutExtension => (VMS, "extensions/write"),
            Self::ListNics | Self::GetNic => (NICS, "read"),
            Self::PutNic => (NICS, "write"),
            Self::DeleteNic => (NICS, "delete"),
            Self::ListDisks | Self::GetDisk => (DISKS, "read"),
            Self::DeleteDisk => (DISKS, "delete"),
            Self::ListScaleSets => ("Microsoft.Compute/virtualMachineScaleSets", "read"),
            Self::GetPool => (POOLS, "read"),
            Self::ListMachines | Self::GetMachine => (POOLS, "machines/read"),
            Self::PutMachine => (POOLS, "machines/write"),
            Self::DeleteMachines => (POOLS, "deleteMachines/action"),
            Self::ListLocks => ("Microsoft.Authorization/locks", "read"),
            Self::ListDenyAssignments => ("Microsoft.Authorization/denyAssignments", "read"),
            Self::ListQuotas => ("Microsoft.Compute/locations/usages", "read"),
            Self::ListSubnetUse => ("Microsoft.Network/virtualNetworks/usages", "read"),
            Self::Token | Self::GetOperation | Self::ListPermissions | Self::Unknown => return None,
        })
    }

    pub(super) fn is_aks(self) -> bool {
        self.action().is_some_and(|(resource, _)| resource == POOLS)
    }

    pub(super) fn is_network(self) -> bool {
        self.action().is_some_and(|(resource, _)| resource == NICS)
    }

    /// Versions that Azure has for this operation. Each resource type has its own.
    pub(crate) fn api_versions(self) -> &'static [&'static str] {
        match self {
            Self::ListDisks | Self::GetDisk | Self::DeleteDisk => &["2024-03-02", "2023-10-02"],
            Self::ListPermissions | Self::ListDenyAssignments => &["2022-04-01"],
            Self::ListLocks => &["2020-05-01", "2016-09-01"],
            _ if self.is_network() => &["2024-03-01", "2024-05-01"],
            _ if self.is_aks() => &["2026-08-02-preview", "2025-10-02-preview", "2025-10-01"],
            _ => &["2024-07-01", "2024-03-01"],
        }
    }
}

/// A parsed path, in lower case.
#[derive(Clone, Debug)]
pub(super) struct Route {
    pub op: Op,
    pub subscription: String,
    pub group: String,
    /// The AKS cluster and its agent pool.
    pub pool: Option<(String, String)>,
    /// The resource's name, if the operation addresses a single resource.
    pub name: String,
}

impl Route {
    pub fn parse(method: &Method, path: &str) -> Self {
        let path = path.to_lowercase();
        let segments: Vec<_> = path.split('/').skip(1).collect();
        let (subscription, group, rest) = match segments.as_slice() {
            ["subscriptions", subscription, "resourcegroups", group, rest @ ..] => (*subscription, *group, rest),
            ["subscriptions", subscription, rest @ ..] => (*subscription, "", rest),
            _ => ("", "", &[][..]),
        };
        let mut pool = None;
        let (op, name) = match (method.as_str(), rest) {
            ("GET", [.., "providers", "microsoft.authorization", "permissions"]) => (Op::ListPermissions, ""),
            ("GET", [.., "providers", "microsoft.authorization", "locks"]) => (Op::ListLocks, ""),
            ("GET", [.., "providers", "microsoft.authorization", "denyassignments"]) => (Op::ListDenyAssignments, ""),
            ("GET", ["providers", _, "locations", _, "operations", id]) => (Op::GetOperation, *id),
            ("GET", ["providers", "microsoft.compute", "locations", LOCATION, "usages"]) => (Op::ListQuotas, ""),
            _ if group.is_empty() => (Op::Unknown, ""),
            (
                method,
                ["providers", "microsoft.containerservice", "managedclusters", aks, "agentpools", name, rest @ ..],
            ) => {
                pool = Some((aks.to_string(), name.to_string()));
                in_pool(method, rest)
            }
            (method, ["providers", rest @ ..]) => in_group(method, rest),
            _ => (Op::Unknown, ""),
        };
        Self { op, subscription: subscription.into(), group: group.into(), pool, name: name.into() }
    }
}

fn in_group<'a>(method: &str, path: &[&'a str]) -> (Op, &'a str) {
    match (method, path) {
        ("GET", ["microsoft.compute", "virtualmachines"]) => (Op::ListVms, ""),
        ("GET", ["microsoft.compute", "virtualmachines", name]) => (Op::GetVm, name),
        ("PUT", ["microsoft.compute", "virtualmachines", name]) => (Op::PutVm, name),
        ("DELETE", ["microsoft.compute", "virtualmachines", name]) => (Op::DeleteVm, name),
        ("PUT", ["microsoft.compute", "virtualmachines", name, "extensions", _]) => (Op::PutExtension, name),
        ("GET", ["microsoft.compute", "virtualmachinescalesets"]) => (Op::ListScaleSets, ""),
        ("GET", ["microsoft.compute", "disks"]) => (Op::ListDisks, ""),
        ("GET", ["microsoft.compute", "disks", name]) => (Op::GetDisk, name),
        ("DELETE", ["microsoft.compute", "disks", name]) => (Op::DeleteDisk, name),
        ("GET", ["microsoft.network", "virtualnetworks", "aks", "usages"]) => (Op::ListSubnetUse, ""),
        ("GET", ["microsoft.network", "networkinterfaces"]) => (Op::ListNics, ""),
        ("GET", ["microsoft.network", "networkinterfaces", name]) => (Op::GetNic, name),
        ("PUT", ["microsoft.network", "networkinterfaces", name]) => (Op::PutNic, name),
        ("DELETE", ["microsoft.network", "networkinterfaces", name]) => (Op::DeleteNic, name),
        _ => (Op::Unknown, ""),
    }
}

fn in_pool<'a>(method: &str, path: &[&'a str]) -> (Op, &'a str) {
    match (method, path) {
        ("GET", []) => (Op::GetPool, ""),
        ("GET", ["machines"]) => (Op::ListMachines, ""),
        ("GET", ["machines", name]) => (Op::GetMachine, name),
        ("PUT", ["machines", name]) => (Op::PutMachine, name),
        ("POST", ["deletemachines"]) => (Op::DeleteMachines, ""),
        _ => (Op::Unknown, ""),
    }
}
