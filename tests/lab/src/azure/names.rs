//! The lab's subscription and resource groups, and the names, IDs and tags that Karpenter gives to resources.

use sha2::{Digest, Sha256};

use super::Tags;

pub const TENANT: &str = "7e4a47e0-0000-4000-8000-00000000001a";
pub const SUBSCRIPTION: &str = "5ab5c21b-0000-4000-8000-00000000001a";
pub const CLUSTER: &str = "prod";
/// The group that holds the AKS cluster, and so its Machines.
pub const CLUSTER_GROUP: &str = "Lab";
/// The group that holds VMs, NICs and disks.
pub const NODE_GROUP: &str = "MC_Lab_prod_eastus";
pub const MACHINES_POOL: &str = "aksmanagedap";
pub const LOCATION: &str = "eastus";
pub const VM_SIZE: &str = "Standard_D4s_v5";

pub const CLUSTER_TAG: &str = "karpenter.azure.com_cluster";
pub const NODE_POOL_TAG: &str = "karpenter.sh_nodepool";
pub const CLAIM_TAG: &str = "karpenter.azure.com_aksmachine_nodeclaim";
pub const BOOTSTRAP_EXTENSION: &str = "cse-agent-karpenter";
pub const BILLING_EXTENSION: &str = "computeAksLinuxBilling";

pub fn group_id(group: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{group}")
}

pub fn vm_id(name: &str) -> String {
    format!("{}/providers/Microsoft.Compute/virtualMachines/{name}", group_id(NODE_GROUP))
}

pub fn scale_set_id(name: &str) -> String {
    format!("{}/providers/Microsoft.Compute/virtualMachineScaleSets/{name}", group_id(NODE_GROUP))
}

pub fn disk_id(name: &str) -> String {
    format!("{}/providers/Microsoft.Compute/disks/{name}", group_id(NODE_GROUP))
}

pub fn nic_id(name: &str) -> String {
    format!("{}/providers/Microsoft.Network/networkInterfaces/{name}", group_id(NODE_GROUP))
}

pub fn machines_pool_id() -> String {
    let cluster = format!("{}/providers/Microsoft.ContainerService/managedClusters/{CLUSTER}", group_id(CLUSTER_GROUP));
    format!("{cluster}/agentPools/{MACHINES_POOL}")
}

pub fn machine_id(name: &str) -> String {
    format!("{}/machines/{name}", machines_pool_id())
}

/// The providerID of the VM or scale set instance with this resource ID.
pub fn provider_id(resource_id: &str) -> String {
    format!("azure://{}", resource_id.replace(NODE_GROUP, &NODE_GROUP.to_lowercase()))
}

/// The name at the end of a resource ID or providerID, in lower case.
pub fn last_segment(id: &str) -> String {
    id.rsplit('/').next().unwrap_or_default().to_lowercase()
}

/// The name of a NodeClaim's VM, NIC, OS disk and Node when Karpenter creates the VM without an AKS Machine.
pub fn direct_vm_name(claim: &str) -> String {
    format!("aks-{claim}")
}

/// The NodeClaim's name, with its middle hashed if it is too long.
pub fn machine_name(claim: &str) -> String {
    const LONGEST: usize = 34;
    const HASH: usize = 6;
    if claim.len() <= LONGEST {
        return claim.into();
    }
    let (pool, suffix) = claim.split_at(claim.len() - "-abcde".len());
    let hash = format!("{:x}", Sha256::digest(pool));
    format!("{}{}{suffix}", &pool[..LONGEST - HASH - suffix.len()], &hash[..HASH])
}

pub fn machine_vm_name(machine: &str) -> String {
    format!("aks-{MACHINES_POOL}-{machine}-31415926-vm")
}

/// The tags on the resources that this cluster's Karpenter creates. A standalone NodeClaim has no `pool`.
pub fn karpenter_tags(pool: Option<&str>) -> Tags {
    let tags = [(CLUSTER_TAG, Some(CLUSTER)), ("compute.aks.billing", Some("linux")), (NODE_POOL_TAG, pool)];
    tags.into_iter().filter_map(|(key, value)| Some((key.into(), value?.into()))).collect()
}

pub(super) fn guid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
