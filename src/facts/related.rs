//! The names that link a NodeClaim, its Node and its Azure resources.

use crate::model::{
    azure::{Machine, Tags},
    cluster::{Node, NodeClaim},
    id::Name,
    naming::{self, MachineShape},
};

/// This includes every name that might be related, on purpose: any match keeps a resource from looking like an orphan.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RelatedNames {
    pub vm: Option<Name>,
    pub machine: Option<Name>,
    /// The names that a related NodeClaim or Node would have. Such an object may not exist.
    pub claims: Vec<String>,
    pub nodes: Vec<String>,
    /// The name of a NodeClaim that has no providerID, whose Node has to be searched for.
    pub unlaunched: Option<String>,
}

impl RelatedNames {
    /// The names related to a VM, or to a NIC or disk that is named after its VM.
    pub fn of_resource(name: &Name, tags: &Tags) -> Self {
        let (vm, machine) = match MachineShape::parse(name) {
            Some(shape) => (shape.vm, Some(shape.machine)),
            None => (naming::windows_vm(name, tags).unwrap_or_else(|| name.clone()), None),
        };
        let named = name.lower().strip_prefix("aks-").into_iter().chain(machine.as_ref().map(Name::lower));
        let claims = named.map(str::to_owned).chain(tags.claim.as_deref().map(str::to_lowercase)).collect();
        Self { nodes: vec![vm.lower().to_owned()], vm: Some(vm), machine, claims, unlaunched: None }
    }

    pub fn of_machine(machine: &Machine) -> Self {
        let mut related = machine.vm().map(|vm| Self::of_resource(&vm.name, &Tags::default())).unwrap_or_default();
        related.claims.push(machine.id.name.lower().to_owned());
        related.claims.extend(machine.tags.claim.as_deref().map(str::to_lowercase));
        related.nodes.extend(machine.node_name.clone());
        Self { machine: Some(machine.id.name.clone()), ..related }
    }

    pub fn of_claim(claim: &NodeClaim) -> Self {
        let vm = claim.vm_name();
        let unlaunched = claim.provider_id.is_none().then(|| claim.meta.name.clone());
        let annotated = claim.machine.as_ref().map(|machine| machine.name.clone());
        Self {
            nodes: vm.iter().map(|vm| vm.lower().to_owned()).chain(claim.node_name.clone()).collect(),
            claims: vec![claim.meta.name.clone()],
            machine: annotated.or_else(|| Name::new(unlaunched.as_ref()?)),
            vm,
            unlaunched,
        }
    }

    /// Adds the names that only `other` has.
    pub fn extend(&mut self, other: Self) {
        self.vm = self.vm.take().or(other.vm);
        self.machine = self.machine.take().or(other.machine);
        self.unlaunched = self.unlaunched.take().or(other.unlaunched);
        self.claims.extend(other.claims);
        self.nodes.extend(other.nodes);
    }

    pub fn of_node(node: &Node) -> Self {
        let vm = node.provider_id.as_ref().map_or(node.vm_by_name.as_ref(), |id| id.vm.as_ref());
        let mut related = vm.map(|vm| Self::of_resource(vm, &Tags::default())).unwrap_or_default();
        related.nodes.push(node.meta.name.clone());
        related
    }
}
