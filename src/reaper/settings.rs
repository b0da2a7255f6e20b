//! Where this cluster lives in Azure: from flags, else from the cluster, else from the ledger. Pure.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::evidence::{Inventory, Snapshot};
use crate::model::{
    azure::{ProvisionMode, Vm},
    cluster::{Claim, Node},
    id::{MachinePool, Name, Scope},
    keys,
    ownership::Owner,
    text,
};

/// What flags and variables say.
#[derive(Clone, Debug, Default)]
pub struct Given {
    pub subscription: Option<Name>,
    pub group: Option<Name>,
    pub cluster: Option<Name>,
    pub cluster_group: Option<Name>,
    pub machines_pool: Option<Name>,
    pub provision_mode: Option<ProvisionMode>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub scope: Scope,
    pub cluster: Option<Name>,
    pub cluster_group: Option<Name>,
    pub machines_pool: Option<Name>,
    pub provision_mode: Option<ProvisionMode>,
    /// The UID of the claim that the provision mode was learnt from.
    pub witness: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contradiction: Option<Contradiction>,
    /// No Node shows that the scope is this cluster's, so nothing is deleted in Azure.
    #[serde(skip)]
    pub is_scope_unconfirmed: bool,
}

/// No working node's VM had the cluster's name, when Azure's list last showed any.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Contradiction {
    /// What they had instead.
    tags: BTreeSet<Name>,
    /// It outlasts those nodes. A VM older than its claim may be a stale list's, and has to be listed each time.
    is_lasting: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsettled {
    #[error(
        "wrong cluster: no Node lies in {wanted}. {found}. Check the kubeconfig's context, --subscription-id and \
         --node-resource-group"
    )]
    WrongCluster { wanted: String, found: String },
    #[error("{what} is ambiguous: it could be {candidates}. Settle it with {flag}")]
    Ambiguous { what: &'static str, candidates: String, flag: &'static str },
}

fn ambiguous<T: ToString>(
    what: &'static str,
    candidates: impl IntoIterator<Item = T>,
    flag: &'static str,
) -> Unsettled {
    Unsettled::Ambiguous { what, candidates: text::some_of(candidates, 4), flag }
}

/// The one value that the cluster shows. Among several, the one that we knew stands.
fn agreed<T: Ord + Clone>(found: &BTreeSet<T>, known: Option<&T>) -> Result<Option<T>, ()> {
    match (found.len(), known) {
        (0, _) => Ok(known.cloned()),
        (1, _) => Ok(found.first().cloned()),
        (_, Some(known)) if found.contains(known) => Ok(Some(known.clone())),
        _ => Err(()),
    }
}

/// AKS Automatic can scale to zero Nodes of its own.
fn has_only_hosted_nodes<'a>(nodes: impl Iterator<Item = &'a Node> + Clone) -> bool {
    nodes.clone().any(|node| node.is_hosted) && nodes.filter_map(Node::scope).next().is_none()
}

/// The scopes that the Nodes lie in. Where AKS hosts all Nodes, those of the NodeClaims and the `known` one stand in.
pub fn scopes_shown<'a>(
    claims: impl Iterator<Item = &'a Claim>,
    nodes: impl Iterator<Item = &'a Node> + Clone,
    known: Option<&'a Scope>,
) -> BTreeSet<Scope> {
    let scopes: BTreeSet<_> = if has_only_hosted_nodes(nodes.clone()) {
        claims.filter_map(|claim| claim.provider_id.as_ref()?.scope.as_ref()).chain(known).collect()
    } else {
        nodes.filter_map(Node::scope).collect()
    };
    scopes.into_iter().cloned().collect()
}

impl Given {
    /// The scope, if the flags name it whole.
    pub fn whole_scope(&self) -> Option<Scope> {
        Some(Scope { subscription: self.subscription.clone()?, group: self.group.clone()? })
    }

    pub fn admits(&self, scope: &Scope) -> bool {
        self.subscription.as_ref().is_none_or(|given| *given == scope.subscription)
            && self.group.as_ref().is_none_or(|given| *given == scope.group)
    }

    /// The *right cluster* check: some Node must lie in the scope, so that a wrong kubeconfig can't make every VM
    /// look like an orphan.
    pub fn scope(&self, of_nodes: &BTreeSet<Scope>, remembered: Option<&Scope>) -> Result<Scope, Unsettled> {
        let candidates: BTreeSet<_> = of_nodes.iter().filter(|scope| self.admits(scope)).cloned().collect();
        let flags = "--subscription-id and --node-resource-group";
        let scope =
            agreed(&candidates, remembered).map_err(|()| ambiguous("the node resource group", &candidates, flags))?;
        scope.filter(|scope| candidates.contains(scope)).ok_or_else(|| {
            let parts = [("subscription", &self.subscription), ("resource group", &self.group)];
            let wanted: Vec<_> =
                parts.iter().filter_map(|(what, name)| Some(format!("{what} {}", name.as_ref()?))).collect();
            Unsettled::WrongCluster {
                wanted: if wanted.is_empty() { "Azure".to_owned() } else { wanted.join(", ") },
                found: match of_nodes.len() {
                    0 => "None has an Azure providerID, apart from any system Nodes that AKS hosts".to_owned(),
                    _ => format!("They lie in {}", text::some_of(of_nodes, 3)),
                },
            }
        })
    }

    /// The settings before anything is discovered. What was remembered of another scope doesn't count.
    pub fn settings(&self, scope: Scope, remembered: Option<&Settings>) -> Settings {
        let old = remembered.filter(|old| old.scope == scope);
        let pick =
            |given: &Option<Name>, field: fn(&Settings) -> &Option<Name>| given.clone().or_else(|| field(old?).clone());
        let cluster = pick(&self.cluster, |old| &old.cluster);
        Settings {
            contradiction: old.filter(|old| old.cluster == cluster).and_then(|old| old.contradiction.clone()),
            cluster,
            cluster_group: pick(&self.cluster_group, |old| &old.cluster_group),
            machines_pool: pick(&self.machines_pool, |old| &old.machines_pool),
            provision_mode: self.provision_mode.or(old.and_then(|old| old.provision_mode)),
            witness: old.filter(|_| self.provision_mode.is_none()).and_then(|old| old.witness.clone()),
            is_scope_unconfirmed: false,
            scope,
        }
    }
}

impl Settings {
    pub fn owner(&self) -> Option<Owner<'_>> {
        Some(Owner { scope: &self.scope, cluster: self.cluster.as_ref()?, cluster_group: self.cluster_group.as_ref() })
    }

    pub fn machine_pool(&self) -> Option<MachinePool> {
        self.pool_named(self.machines_pool.clone()?)
    }

    pub fn pool_named(&self, name: Name) -> Option<MachinePool> {
        let scope = Scope { subscription: self.scope.subscription.clone(), group: self.cluster_group.clone()? };
        Some(MachinePool { scope, cluster: self.cluster.clone()?, name })
    }

    pub fn vm_of<'a>(&self, claim: &'a Claim) -> Option<&'a Name> {
        claim.provider_id.as_ref()?.vm_in(&self.scope)
    }

    /// The registered claims whose VM is listed with a cluster's tag, each with that VM and the tag.
    fn tagged<'a>(
        &self,
        cluster: &'a Snapshot,
        inventory: Option<&'a Inventory>,
    ) -> Vec<(&'a Claim, &'a Vm, &'a Name)> {
        let listed = |claim| {
            let vm = inventory?.vms.get(self.vm_of(claim)?).ok()??;
            Some((claim, vm, vm.tags.cluster.as_ref()?))
        };
        cluster.claims().filter(|claim| claim.is_registered()).filter_map(listed).collect()
    }

    /// Holds the cluster's name against the working nodes' VMs. A sweep without the list settles nothing.
    fn check_name(&mut self, cluster: &Snapshot, inventory: Option<&Inventory>) {
        let mut working = self.tagged(cluster, inventory);
        working.retain(|(claim, ..)| !claim.meta.is_deleting());
        let tags: BTreeSet<_> = working.iter().map(|(.., tag)| (*tag).clone()).collect();
        let was_lasting = self.contradiction.as_ref().is_some_and(|old| old.is_lasting);
        if let Some(name) = self.cluster.as_ref().filter(|_| !tags.is_empty()) {
            let is_lasting = was_lasting
                || working.iter().any(|(claim, vm, _)| vm.created.is_none_or(|at| at >= claim.meta.created));
            self.contradiction = (!tags.contains(name)).then_some(Contradiction { tags, is_lasting });
        } else if !was_lasting && inventory.is_some_and(|inventory| inventory.vms.whole().is_ok()) {
            self.contradiction = None;
        }
    }

    pub fn discover(
        mut self,
        given: &Given,
        cluster: &Snapshot,
        inventory: Option<&Inventory>,
    ) -> Result<Self, Unsettled> {
        self.is_scope_unconfirmed = has_only_hosted_nodes(cluster.nodes());
        if given.cluster.is_none() {
            let mut tags: BTreeSet<_> =
                self.tagged(cluster, inventory).into_iter().map(|(.., tag)| tag.clone()).collect();
            // A cluster is never renamed. A new name may be a claim pointing at a neighbour's VM, and adopting it
            // would make orphans of all the neighbour's VMs.
            if let Some(known) = self.cluster.as_ref().filter(|known| !tags.is_empty() && !tags.contains(*known)) {
                tags.insert(known.clone());
                return Err(ambiguous("the cluster's name", tags, "--cluster-name"));
            }
            self.cluster = agreed(&tags, self.cluster.as_ref())
                .map_err(|()| ambiguous("the cluster's name", &tags, "--cluster-name"))?;
        }
        self.check_name(cluster, inventory);
        let pools = cluster.claims().filter_map(|claim| Some(&claim.machine.as_ref()?.pool));
        let pools: BTreeSet<_> = pools
            .filter(|pool| {
                pool.scope.subscription == self.scope.subscription && Some(&pool.cluster) == self.cluster.as_ref()
            })
            .filter(|pool| given.cluster_group.as_ref().is_none_or(|group| *group == pool.scope.group))
            .filter(|pool| given.machines_pool.as_ref().is_none_or(|name| *name == pool.name))
            .cloned()
            .collect();
        let flags = "--cluster-resource-group and --machines-pool";
        if let Some(pool) =
            agreed(&pools, self.machine_pool().as_ref()).map_err(|()| ambiguous("the Machines pool", &pools, flags))?
        {
            (self.cluster_group, self.machines_pool) = (Some(pool.scope.group), Some(pool.name));
        }
        Ok(self)
    }

    /// Why the cluster's name looks like a neighbour's: no working node's VM carries it.
    pub fn doubt(&self) -> Option<String> {
        let (name, tags) = (self.cluster.as_ref()?, text::some_of(&self.contradiction.as_ref()?.tags, 3));
        Some(format!("--cluster-name is {name}, but this cluster's VMs have {}={tags}", keys::CLUSTER_TAG))
    }

    /// The claim that registered last, if it may tell us something that we need about the provision mode.
    pub fn next_witness<'a>(&self, given: &Given, cluster: &'a Snapshot) -> Option<&'a Claim> {
        let is_needed = self.provision_mode.is_none() || cluster.claims().any(Claim::is_creating);
        let claims = cluster.claims().filter(|claim| !claim.meta.is_deleting() && self.vm_of(claim).is_some());
        let last =
            claims.filter(|claim| claim.is_registered()).max_by_key(|claim| (claim.registered, claim.meta.created));
        last.filter(|last| given.provision_mode.is_none() && is_needed && self.witness.as_ref() != Some(&last.meta.uid))
    }

    /// `vm` is the witness's, from a direct GET. A witness made through a Machine needs none.
    pub fn learn_mode(&mut self, witness: &Claim, vm: Option<&Vm>) {
        self.provision_mode = Some(match (&witness.machine, vm) {
            (Some(_), _) => ProvisionMode::Machines,
            (None, Some(vm)) if vm.has_unnamed_extension && !vm.bootstrapped => return,
            (None, Some(vm)) if vm.bootstrapped => ProvisionMode::Bootstrapping,
            (None, Some(_)) => ProvisionMode::Scriptless,
            (None, None) => return,
        });
        self.witness = Some(witness.meta.uid.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope(group: &str) -> Scope {
        Scope { subscription: "s".parse().unwrap(), group: group.parse().unwrap() }
    }

    #[test]
    fn nodes_that_disagree_need_a_flag_or_a_memory() {
        let nodes = BTreeSet::from([scope("a"), scope("b")]);
        assert!(matches!(Given::default().scope(&nodes, None), Err(Unsettled::Ambiguous { .. })));
        assert_eq!(Given::default().scope(&nodes, Some(&scope("B"))), Ok(scope("b")));
        assert_eq!(
            Given { group: Name::new("A"), ..Given::default() }.scope(&nodes, Some(&scope("b"))),
            Ok(scope("a"))
        );
    }

    #[test]
    fn neither_a_flag_nor_a_memory_stands_in_for_a_node() {
        let wrong =
            |given: Given, nodes| matches!(given.scope(&nodes, Some(&scope("a"))), Err(Unsettled::WrongCluster { .. }));
        assert!(wrong(Given::default(), BTreeSet::new()));
        assert!(wrong(Given { group: Name::new("a"), ..Given::default() }, BTreeSet::from([scope("b")])));
    }
}
