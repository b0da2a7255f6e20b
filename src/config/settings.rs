//! Where this cluster is in Azure. Each setting comes from a flag, else from the cluster, else from the ledger. This
//! module does no I/O.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    model::{
        azure::ProvisionMode,
        cluster::NodeClaim,
        id::{MachinePool, Name, Scope},
        keys,
        ownership::Owner,
    },
    util::text,
};

/// The settings that flags and environment variables give.
#[derive(Clone, Debug, Default)]
pub struct Flags {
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
    /// The UID of the NodeClaim from which we learnt the provision mode.
    #[serde(rename = "witness")]
    pub sample_claim: Option<String>,
    #[serde(rename = "contradiction", default, skip_serializing_if = "Option::is_none")]
    pub name_mismatch: Option<NameMismatch>,
    /// No Node confirms that the scope belongs to this cluster, so nothing is deleted in Azure.
    #[serde(skip)]
    pub is_scope_unconfirmed: bool,
}

/// No registered node's VM had our cluster name in its cluster tag, the last time that Azure listed any such VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NameMismatch {
    /// The cluster names that those VMs had instead.
    pub tags: BTreeSet<Name>,
    /// Whether to keep reporting the mismatch after the nodes that showed it are deleted. It is false if all those VMs
    /// were older than their NodeClaims. Such VMs may come from a stale list, so they count only while they are listed.
    pub is_lasting: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScopeError {
    #[error(
        "wrong cluster: no Node is in {wanted}. {found}. Check the kubeconfig's context, --subscription-id and \
         --node-resource-group"
    )]
    WrongCluster { wanted: String, found: String },
    #[error("{what} is ambiguous: it could be {candidates}. Choose one with {flag}")]
    Ambiguous { what: &'static str, candidates: String, flag: &'static str },
}

pub fn ambiguous<T: ToString>(
    what: &'static str,
    candidates: impl IntoIterator<Item = T>,
    flag: &'static str,
) -> ScopeError {
    ScopeError::Ambiguous { what, candidates: text::some_of(candidates, 4), flag }
}

/// The cluster shows several values for one setting.
pub struct Disagreement;

/// Chooses a setting from the values `found` in the cluster. With no value, `known` is kept. With several, `known` is
/// kept if it is one of them.
pub fn agreed<T: Ord + Clone>(found: &BTreeSet<T>, known: Option<&T>) -> Result<Option<T>, Disagreement> {
    match (found.len(), known) {
        (0, _) => Ok(known.cloned()),
        (1, _) => Ok(found.first().cloned()),
        (_, Some(known)) if found.contains(known) => Ok(Some(known.clone())),
        _ => Err(Disagreement),
    }
}

impl Flags {
    /// The scope, if the flags give both the subscription and the resource group.
    pub fn complete_scope(&self) -> Option<Scope> {
        Some(Scope { subscription: self.subscription.clone()?, group: self.group.clone()? })
    }

    pub fn admits(&self, scope: &Scope) -> bool {
        self.subscription.as_ref().is_none_or(|given| *given == scope.subscription)
            && self.group.as_ref().is_none_or(|given| *given == scope.group)
    }

    /// The *right cluster* check: at least one Node must be in the scope. Otherwise a wrong kubeconfig would make every
    /// VM look like an orphan.
    pub fn scope(&self, of_nodes: &BTreeSet<Scope>, remembered: Option<&Scope>) -> Result<Scope, ScopeError> {
        let candidates: BTreeSet<_> = of_nodes.iter().filter(|scope| self.admits(scope)).cloned().collect();
        let flags = "--subscription-id and --node-resource-group";
        let scope = agreed(&candidates, remembered)
            .map_err(|Disagreement| ambiguous("the node resource group", &candidates, flags))?;
        scope.filter(|scope| candidates.contains(scope)).ok_or_else(|| {
            let parts = [("subscription", &self.subscription), ("resource group", &self.group)];
            let wanted: Vec<_> =
                parts.iter().filter_map(|(what, name)| Some(format!("{what} {}", name.as_ref()?))).collect();
            ScopeError::WrongCluster {
                wanted: if wanted.is_empty() { "Azure".to_owned() } else { wanted.join(", ") },
                found: match of_nodes.len() {
                    0 => "No Node has an Azure providerID, except any system Nodes that AKS hosts".to_owned(),
                    _ => format!("The Nodes are in {}", text::some_of(of_nodes, 3)),
                },
            }
        })
    }

    /// The settings before discovery. Stored settings are ignored if they are for another scope.
    pub fn settings(&self, scope: Scope, remembered: Option<&Settings>) -> Settings {
        let old = remembered.filter(|old| old.scope == scope);
        let pick =
            |given: &Option<Name>, field: fn(&Settings) -> &Option<Name>| given.clone().or_else(|| field(old?).clone());
        let cluster = pick(&self.cluster, |old| &old.cluster);
        Settings {
            name_mismatch: old.filter(|old| old.cluster == cluster).and_then(|old| old.name_mismatch.clone()),
            cluster,
            cluster_group: pick(&self.cluster_group, |old| &old.cluster_group),
            machines_pool: pick(&self.machines_pool, |old| &old.machines_pool),
            provision_mode: self.provision_mode.or(old.and_then(|old| old.provision_mode)),
            sample_claim: old.filter(|_| self.provision_mode.is_none()).and_then(|old| old.sample_claim.clone()),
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

    pub fn vm_of<'a>(&self, claim: &'a NodeClaim) -> Option<&'a Name> {
        claim.provider_id.as_ref()?.vm_in(&self.scope)
    }

    /// A warning that `--cluster-name` may name another cluster, because no registered node's VM has that name in its
    /// cluster tag.
    pub fn name_mismatch_warning(&self) -> Option<String> {
        let (name, tags) = (self.cluster.as_ref()?, text::some_of(&self.name_mismatch.as_ref()?.tags, 3));
        Some(format!("--cluster-name is {name}, but this cluster's VMs have {}={tags}", keys::CLUSTER_TAG))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope(group: &str) -> Scope {
        Scope { subscription: "s".parse().unwrap(), group: group.parse().unwrap() }
    }

    #[test]
    fn nodes_in_several_scopes_need_a_flag_or_a_stored_scope() {
        let nodes = BTreeSet::from([scope("a"), scope("b")]);
        assert!(matches!(Flags::default().scope(&nodes, None), Err(ScopeError::Ambiguous { .. })));
        assert_eq!(Flags::default().scope(&nodes, Some(&scope("B"))), Ok(scope("b")));
        assert_eq!(
            Flags { group: Name::new("A"), ..Flags::default() }.scope(&nodes, Some(&scope("b"))),
            Ok(scope("a"))
        );
    }

    #[test]
    fn a_scope_without_a_node_is_refused_even_if_a_flag_or_the_ledger_gives_it() {
        let wrong = |flags: Flags, nodes| {
            matches!(flags.scope(&nodes, Some(&scope("a"))), Err(ScopeError::WrongCluster { .. }))
        };
        assert!(wrong(Flags::default(), BTreeSet::new()));
        assert!(wrong(Flags { group: Name::new("a"), ..Flags::default() }, BTreeSet::from([scope("b")])));
    }
}
