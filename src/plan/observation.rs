//! Everything that one sweep has read from the cluster and from Azure, and what the rules found in it.

use std::collections::BTreeMap;

use crate::{
    config::{policy::Policy, settings::Settings},
    facts::{Facts, Inventory, Missing, ReadCache, ReadMode, Snapshot},
    ledger::{LastListing, Ledger},
    model::{error::ApiError, kind::Address, rule::Rule},
    rules::{Evaluation, finding::Finding},
};

pub struct Observation {
    pub settings: Settings,
    pub cluster: Snapshot,
    /// Azure's lists. `None` in a sweep in which they were not due.
    pub inventory: Option<Inventory>,
    /// Set if this sweep read the lists.
    pub last_listing: Option<LastListing>,
    /// The last attempt to list Machines, if that failed.
    pub last_machines_listing: Option<LastListing>,
    /// The error of that attempt, in a sweep that has no `inventory` to hold it.
    pub machines_failure: Option<ApiError>,
    pub reads: ReadCache,
    /// For each object that has a finding or lacks evidence.
    pub evaluations: BTreeMap<Address, Evaluation>,
}

impl Observation {
    pub fn facts<'a>(&'a self, policy: &'a Policy) -> Facts<'a> {
        let mode = ReadMode::Cached(self.inventory.as_ref());
        Facts { settings: &self.settings, policy, cluster: &self.cluster, mode, reads: &self.reads }
    }

    pub fn findings(&self) -> Vec<&Finding> {
        self.evaluations.values().flat_map(|evaluation| &evaluation.findings).collect()
    }

    pub fn missing(&self, address: &Address, rule: Rule) -> Option<Missing> {
        self.evaluations.get(address)?.missing(rule).cloned()
    }
}

/// Everything that the rules have to run on. The NodeClaims and Nodes that have waited longest come first.
pub fn subjects(cluster: &Snapshot, inventory: Option<&Inventory>, ledger: &Ledger) -> Vec<Address> {
    let mut objects: Vec<_> =
        cluster.claims().map(|claim| &claim.meta).chain(cluster.nodes().map(|node| &node.meta)).collect();
    objects.sort_by_key(|object| object.deleting_since.unwrap_or(object.created));
    let listed = inventory.into_iter().flat_map(Inventory::tagged).map(|(kind, name)| (kind, name.lower().to_owned()));
    // The ledger's resources are included, so that a failed list holds their findings and does not drop them.
    let remembered =
        ledger.findings.values().map(|entry| entry.subject.address()).filter(|(kind, _)| kind.is_in_azure());
    let mut resources: Vec<Address> = listed.chain(remembered).collect();
    resources.sort_unstable();
    resources.dedup();
    objects.into_iter().map(|object| (object.kind, object.name.clone())).chain(resources).collect()
}
