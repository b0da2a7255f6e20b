//! The adapter for the Kubernetes API: reads, writes, Events and Leases.

mod api;
mod connect;
pub mod inspect;
mod installation;
mod kubernetes;
pub mod lease;
mod mirror;
pub mod wire;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
pub use connect::{ConnectError, connect};
use jiff::Timestamp;
pub use kubernetes::Kubernetes;
pub use mirror::Cues;

use self::lease::LeaseRecord;
use crate::model::{
    cluster::{Claim, Meta, Node, Pool},
    failure::Failure,
    workload::{Attachment, Budget, Pod},
};

/// When each Node's Lease was last renewed.
pub type Heartbeats = BTreeMap<String, Timestamp>;

/// New values for the keys of a [`Record`]. `None` removes one.
pub type Changes = BTreeMap<String, Option<String>>;

/// One of our ConfigMaps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub uid: String,
    pub version: String,
    pub annotations: BTreeMap<String, String>,
    pub data: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Regarding {
    Object(Meta),
    /// Azure's resources have no object, so their Events go on one of our ConfigMaps.
    Record {
        name: &'static str,
        uid: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub regarding: Regarding,
    pub reason: String,
    pub message: String,
    pub is_warning: bool,
}

/// Where a list may come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// A watch, if the process has one. It can lag.
    Any,
    Server,
}

/// All that the reaper asks of the cluster. Every call has a deadline. A list is whole or fails.
/// A read of one object goes to the API server, never to a cache.
#[async_trait]
pub trait Cluster: Send + Sync {
    /// By the API server's clock, which is the one that the cluster's timestamps agree with.
    fn now(&self) -> Timestamp;

    async fn claims(&self, source: Source) -> Result<Vec<Arc<Claim>>, Failure>;
    async fn nodes(&self, source: Source) -> Result<Vec<Arc<Node>>, Failure>;
    async fn pools(&self) -> Result<Vec<Pool>, Failure>;
    async fn heartbeats(&self) -> Result<Heartbeats, Failure>;
    async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, Failure>;
    async fn budgets(&self) -> Result<Vec<Budget>, Failure>;
    async fn attachments(&self) -> Result<Vec<Attachment>, Failure>;
    /// The names, in lower case, of the disks that PersistentVolumes refer to.
    async fn volume_disks(&self) -> Result<BTreeSet<String>, Failure>;

    async fn claim(&self, name: &str) -> Result<Option<Claim>, Failure>;
    async fn node(&self, name: &str) -> Result<Option<Node>, Failure>;
    async fn heartbeat(&self, node: &str) -> Result<Option<Timestamp>, Failure>;

    /// Deletes this version of this incarnation, and returns what a finalizer keeps of it.
    async fn delete(&self, object: &Meta) -> Result<Option<Meta>, Failure>;
    /// Takes Karpenter's finalizer off this version of this incarnation, with `reason` as the gate's override.
    async fn release(&self, object: &Meta, reason: &str) -> Result<(), Failure>;
    async fn publish(&self, event: Event) -> Result<(), Failure>;

    async fn record(&self, name: &str) -> Result<Option<Record>, Failure>;
    /// Without fetching the data.
    async fn record_annotations(&self, name: &str) -> Result<BTreeMap<String, String>, Failure>;
    /// Makes an empty one unless there is one, and returns what is there.
    async fn create_record(&self, name: &str) -> Result<Record, Failure>;
    /// Sets or removes these keys, if the record is still at `version`.
    async fn write_record(&self, name: &str, version: &str, data: Changes) -> Result<Record, Failure>;

    /// Makes it, with no holder, if it is not there.
    async fn lease(&self, name: &str) -> Result<LeaseRecord, Failure>;
    /// Fails unless the Lease is still at `lease.version`.
    async fn write_lease(&self, name: &str, lease: &LeaseRecord) -> Result<(), Failure>;
}
