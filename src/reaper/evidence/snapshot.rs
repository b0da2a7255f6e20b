//! The cluster at one moment, indexed so that a sweep's cost grows in step with its size.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use jiff::Timestamp;

use super::Kin;
use crate::{
    cluster::Heartbeats,
    model::{
        cluster::{Claim, Node, Pool},
        failure::Failure,
        id::{Name, ProviderId},
        naming::MachineShape,
    },
};

/// Objects by their own name, by their VM's and by their Machine's.
struct Index<T> {
    by_name: BTreeMap<String, Arc<T>>,
    by_vm: HashMap<Name, Vec<String>>,
    by_machine: HashMap<Name, Vec<String>>,
}

impl<T> Index<T> {
    fn new(objects: Vec<Arc<T>>, keys: impl Fn(&T) -> (&String, Option<Name>, Option<Name>)) -> Self {
        let mut index = Self { by_name: BTreeMap::new(), by_vm: HashMap::new(), by_machine: HashMap::new() };
        for object in objects {
            let (name, vm, machine) = keys(&object);
            for (map, key) in [(&mut index.by_vm, vm), (&mut index.by_machine, machine)] {
                if let Some(key) = key {
                    map.entry(key).or_insert_with(|| Vec::with_capacity(1)).push(name.clone());
                }
            }
            index.by_name.insert(name.clone(), object.clone());
        }
        index
    }

    /// The names of all that are, or would be, of this kin.
    fn names<'a>(&'a self, kin: &Kin, guesses: &'a [String]) -> BTreeSet<&'a str> {
        let by_vm = kin.vm.as_ref().and_then(|vm| self.by_vm.get(vm));
        let by_machine = kin.machine.as_ref().and_then(|machine| self.by_machine.get(machine));
        by_vm.into_iter().chain(by_machine).flatten().chain(guesses).map(String::as_str).collect()
    }

    fn find(&self, kin: &Kin, guesses: &[String]) -> Vec<&T> {
        self.names(kin, guesses).into_iter().filter_map(|name| self.by_name.get(name)).map(Arc::as_ref).collect()
    }
}

pub struct Snapshot {
    /// Taken before the reads, so that a slow read can only make a heartbeat look fresher.
    pub at: Timestamp,
    /// Karpenter's.
    claims: Index<Claim>,
    /// The NodeClaims of other provisioners. No rule is about them, but what they refer to is no orphan.
    other_claims: Index<Claim>,
    nodes: Index<Node>,
    pub pools: Result<Vec<Pool>, Failure>,
    pub heartbeats: Result<Heartbeats, Failure>,
}

fn vm_of(id: &Option<ProviderId>) -> Option<Name> {
    id.as_ref()?.vm.clone()
}

impl Snapshot {
    pub fn new(
        at: Timestamp,
        (claims, nodes): (Vec<Arc<Claim>>, Vec<Arc<Node>>),
        pools: Result<Vec<Pool>, Failure>,
        heartbeats: Result<Heartbeats, Failure>,
    ) -> Self {
        let (claims, other_claims) = claims.into_iter().partition(|claim| claim.other_provisioner.is_none());
        let [claims, other_claims] = [claims, other_claims].map(|claims| {
            Index::new(claims, |claim: &Claim| {
                let machine = claim.machine.as_ref().map(|machine| machine.name.clone());
                (&claim.meta.name, vm_of(&claim.provider_id), machine)
            })
        });
        let nodes = Index::new(nodes, |node| {
            let vm = vm_of(&node.provider_id).or_else(|| Name::new(&node.meta.name));
            let machine = vm.as_ref().and_then(MachineShape::parse).map(|shape| shape.machine);
            (&node.meta.name, vm, machine)
        });
        Self { at, claims, other_claims, nodes, pools, heartbeats }
    }

    pub fn claims(&self) -> impl ExactSizeIterator<Item = &Claim> {
        self.claims.by_name.values().map(Arc::as_ref)
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &Node> + Clone {
        self.nodes.by_name.values().map(Arc::as_ref)
    }

    pub fn claim(&self, name: &str) -> Option<&Claim> {
        self.claims.by_name.get(name).map(Arc::as_ref)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.by_name.get(name).map(Arc::as_ref)
    }

    pub fn claims_of(&self, kin: &Kin) -> Vec<&Claim> {
        self.claims.find(kin, &kin.claims)
    }

    pub fn other_provisioners_claim(&self, name: &str) -> Option<&Claim> {
        self.other_claims.by_name.get(name).map(Arc::as_ref)
    }

    /// Whether a NodeClaim of any provisioner refers to this kin.
    pub fn is_claimed(&self, kin: &Kin) -> bool {
        !self.claims_of(kin).is_empty() || !self.other_claims.find(kin, &kin.claims).is_empty()
    }

    pub fn is_other_provisioners(&self, node: &Node) -> bool {
        if self.other_claims.by_name.is_empty() {
            return false;
        }
        let mut kin = Kin::of_node(node);
        kin.claims.extend(node.owner.clone());
        let is_named = |claim: &Arc<Claim>| claim.node_name.as_ref() == Some(&node.meta.name);
        self.claims_of(&kin).is_empty() && (self.is_claimed(&kin) || self.other_claims.by_name.values().any(is_named))
    }

    pub fn nodes_of(&self, kin: &Kin) -> Vec<&Node> {
        self.node_names(kin).into_iter().filter_map(|name| self.node(name)).collect()
    }

    /// A NodeClaim without a providerID may still have a Node: one that names it as its owner, or one whose Machine
    /// has a hashed name, which keeps the NodeClaim's random suffix.
    fn node_names<'a>(&'a self, kin: &'a Kin) -> BTreeSet<&'a str> {
        let mut names = self.nodes.names(kin, &kin.nodes);
        let Some(claim) = kin.unlaunched.as_ref().filter(|_| names.iter().all(|name| self.node(name).is_none())) else {
            return names;
        };
        let suffix = claim.rfind('-').and_then(|at| claim.get(at..));
        let has_suffix = |machine: &Name| suffix.is_some_and(|suffix| machine.lower().ends_with(suffix));
        let of_machines = self.nodes.by_machine.iter().filter(|(machine, _)| has_suffix(machine));
        let unowned = of_machines.flat_map(|(_, nodes)| nodes).filter_map(|name| self.node(name));
        let unowned = unowned.filter(|node| node.owner.is_none());
        let owned = self.nodes().filter(|node| node.owner.as_ref() == Some(claim));
        names.extend(owned.chain(unowned).map(|node| node.meta.name.as_str()));
        names
    }

    /// The claims and the Nodes that a last look has to ask for by name.
    pub fn names_around<'a>(&'a self, kin: &'a Kin) -> (BTreeSet<&'a str>, BTreeSet<&'a str>) {
        let mut claims = self.claims.names(kin, &kin.claims);
        claims.extend(self.other_claims.names(kin, &[]));
        (claims, self.node_names(kin))
    }
}
