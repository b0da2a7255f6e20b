//! The adapter for the Kubernetes API: reads, writes, Events and Leases.

mod api;
mod connect;
pub mod history;
pub mod inspect;
mod installation;
mod kubernetes;
pub mod lease;
mod symptoms;
mod watch_cache;
pub mod wire;
mod workload;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
pub use connect::{ConnectError, connect, contexts};
use jiff::Timestamp;
pub use kubernetes::Kubernetes;
pub use watch_cache::Triggers;
pub use workload::Workload;

use crate::{
    cluster::lease::LeaseRecord,
    history::Entry,
    model::{
        cluster::{Heartbeats, Meta, Node, NodeClaim, NodePool},
        error::ApiError,
        symptoms::KarpenterLease,
        workload::{Attachment, Pdb, Pod},
    },
};

/// New values for the keys of a [`ConfigMap`]. `None` removes one.
pub type Changes = BTreeMap<String, Option<String>>;

/// One of our ConfigMaps.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConfigMap {
    pub uid: String,
    pub version: String,
    pub annotations: BTreeMap<String, String>,
    pub data: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Regarding {
    Object(Meta),
    /// An Azure resource has no Kubernetes object, so its Events go on one of our ConfigMaps.
    ConfigMap {
        name: &'static str,
        uid: String,
    },
    /// A person's command may run where we have no namespace, so its Event names the Azure resource of its entry.
    Resource,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub regarding: Regarding,
    pub reason: String,
    pub message: String,
    pub is_warning: bool,
    pub entry: Entry,
}

/// Where a list may come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// The watch cache, if the process has one, and otherwise the API server. The cache can be out of date.
    Any,
    Server,
}

/// Every call that the reaper makes to the cluster. Each has a deadline. A list is either complete or fails. A read of
/// one object always goes to the API server, never to a cache.
#[async_trait]
pub trait Cluster: Send + Sync {
    /// The current time by the API server's clock, because the cluster's timestamps agree with that clock.
    fn now(&self) -> Timestamp;

    /// Whether the last list of NodeClaims was empty because their CRD is gone. That is an error, unless the command has
    /// allowed it.
    fn lacks_claim_crd(&self) -> bool;

    async fn claims(&self, source: Source) -> Result<Vec<Arc<NodeClaim>>, ApiError>;
    async fn nodes(&self, source: Source) -> Result<Vec<Arc<Node>>, ApiError>;
    async fn pools(&self) -> Result<Vec<NodePool>, ApiError>;
    async fn heartbeats(&self) -> Result<Heartbeats, ApiError>;
    async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, ApiError>;
    async fn pdbs(&self) -> Result<Vec<Pdb>, ApiError>;
    async fn attachments(&self) -> Result<Vec<Attachment>, ApiError>;
    /// The Leases that have the name of Karpenter's, from all namespaces.
    async fn karpenter_leases(&self) -> Result<Vec<KarpenterLease>, ApiError>;
    /// The names, in lower case, of the disks that PersistentVolumes refer to.
    async fn volume_disks(&self) -> Result<BTreeSet<String>, ApiError>;

    async fn claim(&self, name: &str) -> Result<Option<NodeClaim>, ApiError>;
    async fn node(&self, name: &str) -> Result<Option<Node>, ApiError>;
    async fn heartbeat(&self, node: &str) -> Result<Option<Timestamp>, ApiError>;

    /// Deletes the object, if its UID and resourceVersion are unchanged. Returns the object if a finalizer still holds
    /// it.
    async fn delete(&self, object: &Meta) -> Result<Option<Meta>, ApiError>;
    /// Removes Karpenter's finalizer, if the object's UID and resourceVersion are unchanged. It also sets the gate's
    /// override annotation to `reason`, if the object has room for that.
    async fn release(&self, object: &Meta, reason: &str) -> Result<(), ApiError>;
    async fn publish(&self, event: Event) -> Result<(), ApiError>;

    async fn config_map(&self, name: &str) -> Result<Option<ConfigMap>, ApiError>;
    /// Reads the annotations of a ConfigMap without fetching its data.
    async fn config_map_annotations(&self, name: &str) -> Result<BTreeMap<String, String>, ApiError>;
    /// Creates an empty ConfigMap if there is none, and returns the ConfigMap that now exists.
    async fn create_config_map(&self, name: &str) -> Result<ConfigMap, ApiError>;
    /// Sets or removes these keys, if the ConfigMap's resourceVersion is still `version`.
    async fn write_config_map(&self, name: &str, version: &str, data: Changes) -> Result<ConfigMap, ApiError>;

    /// Reads the Lease. If it does not exist, this creates it without a holder.
    async fn lease(&self, name: &str) -> Result<LeaseRecord, ApiError>;
    /// Fails unless the Lease is still at `lease.version`.
    async fn write_lease(&self, name: &str, lease: &LeaseRecord) -> Result<(), ApiError>;
}
