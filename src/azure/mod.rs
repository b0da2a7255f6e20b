//! The adapter for Azure Resource Manager (ARM). No SDK or HTTP type leaves this module.

pub mod access;
mod answer;
mod arm;
mod az;
pub mod budget;
mod cloud;
mod credentials;
mod sdk;
mod transport;
mod versions;
mod wire;

pub use arm::{Arm, Config};
use async_trait::async_trait;
pub use budget::{Allowance, Role};
pub use cloud::{Cloud, CloudName, parse_endpoint};
pub use credentials::Identity;

use crate::model::{
    azure::{Disk, Listing, Machine, Nic, Vm},
    calls::{CallCounts, Operation, Spent},
    failure::Failure,
    id::{MachineId, MachinePool, Name, Scope},
    ownership::Owned,
    presence::Presence,
};

/// All that gate and reaper ask of Azure. Every call has a deadline and none waits for a long-running operation.
#[async_trait]
pub trait Azure: Send + Sync {
    async fn vm(&self, scope: &Scope, name: &Name) -> Presence<Vm>;
    async fn nic(&self, scope: &Scope, name: &Name) -> Presence<Nic>;
    async fn disk(&self, scope: &Scope, name: &Name) -> Presence<Disk>;
    async fn machine(&self, id: &MachineId) -> Presence<Machine>;

    async fn vms(&self, scope: &Scope) -> Listing<Vm>;
    async fn nics(&self, scope: &Scope) -> Listing<Nic>;
    async fn disks(&self, scope: &Scope) -> Listing<Disk>;
    async fn machines(&self, pool: &MachinePool) -> Listing<Machine>;

    /// Succeeds when Azure has accepted the delete or has no such resource. Neither shows that it is gone.
    async fn delete(&self, resource: &Owned) -> Result<(), Failure>;

    /// Whether the rate budget would let this call go now, for this VM if it reads one, so that no last look is wasted on one that can't.
    fn may(&self, operation: Operation, vm: Option<&Name>) -> Result<(), Failure>;
    fn spent(&self) -> Spent;
    /// Takes over what an earlier process spent.
    fn resume(&self, spent: &Spent);
    /// Every call of this process.
    fn calls(&self) -> CallCounts;
}

/// A setting with which Azure cannot be reached.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);
