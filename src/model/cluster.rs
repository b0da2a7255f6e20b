//! NodeClaims, Nodes and NodePools, trimmed to what a decision needs.

use jiff::Timestamp;

use super::{
    command::Command,
    finding::Kind,
    id::{MachineId, Name, ProviderId, Scope},
    keys,
};

/// What claims and Nodes have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Meta {
    pub kind: Kind,
    pub name: String,
    pub uid: String,
    pub version: String,
    pub created: Timestamp,
    pub deleting_since: Option<Timestamp>,
    pub finalizers: Vec<String>,
    /// The NodePool. A standalone claim has none.
    pub pool: Option<String>,
    /// The reason given in the override annotation, unless it is blank.
    pub overridden: Option<String>,
    pub keep: Option<String>,
}

impl Meta {
    pub fn is_deleting(&self) -> bool {
        self.deleting_since.is_some()
    }

    pub fn has_karpenter_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == keys::FINALIZER)
    }

    pub fn foreign_finalizers(&self) -> impl Iterator<Item = &str> {
        self.finalizers.iter().map(String::as_str).filter(|finalizer| *finalizer != keys::FINALIZER)
    }

    /// `kubectl VERB KIND NAME`.
    pub fn kubectl(&self, verb: &str) -> Command {
        Command::kubectl(&[verb, &self.kind.as_str().to_lowercase(), &self.name])
    }

    /// Takes Karpenter's finalizer off past the gate, and leaves the VM alone.
    pub fn override_command(&self, reason: &str) -> Command {
        let finalizers: Vec<_> = self.foreign_finalizers().collect();
        let patch =
            serde_json::json!({"metadata": {"annotations": {keys::OVERRIDE: reason}, "finalizers": finalizers}});
        self.kubectl("patch").with(&["--type=merge", "-p", &patch.to_string()]).destructive()
    }

    pub fn delete_command(&self) -> Command {
        self.kubectl("delete").with(&["--wait=false"]).destructive()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub meta: Meta,
    /// The group and kind of its `nodeClassRef`, if they are not Karpenter's. Karpenter ignores such a NodeClaim.
    pub other_provisioner: Option<String>,
    /// False after a restore from a backup, and until Karpenter first reconciles it.
    pub has_conditions: bool,
    pub provider_id: Option<ProviderId>,
    /// The Machine annotation exactly as stored, and what it names.
    pub machine_annotation: Option<String>,
    pub machine: Option<MachineId>,
    pub node_name: Option<String>,
    /// When each condition became true.
    pub launched: Option<Timestamp>,
    pub registered: Option<Timestamp>,
    pub initialized: Option<Timestamp>,
    pub drained: Option<Timestamp>,
    /// `InstanceTerminating`, which Karpenter sets only after a delete that found the VM or Machine.
    pub terminating: Option<Timestamp>,
    pub volumes: Volumes,
    /// Karpenter's words on why it has not launched.
    pub launch_error: Option<String>,
    pub create_timeout: Option<String>,
}

/// What Karpenter says of a deleting claim's volumes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volumes {
    Unsaid,
    Awaited,
    /// All but those of the pods that its drain leaves.
    Detached,
    /// The claim's `terminationGracePeriod` ran out.
    GivenUp,
}

impl Claim {
    pub fn is_registered(&self) -> bool {
        self.registered.is_some() || self.node_name.is_some()
    }

    /// Neither finished nor given up.
    pub fn is_creating(&self) -> bool {
        !self.meta.is_deleting() && !self.is_registered()
    }

    /// The name that its VM has, or before the launch the one that direct modes will give it.
    pub fn vm_name(&self) -> Option<Name> {
        match &self.provider_id {
            Some(id) => id.vm.clone(),
            None => Name::new(&format!("aks-{}", self.meta.name)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub meta: Meta,
    pub provider_id: Option<ProviderId>,
    /// Where it has no providerID: its VM, if the Node's name shows that.
    pub vm_by_name: Option<Name>,
    /// The NodeClaim in its owner references.
    pub owner: Option<String>,
    /// A system Node of AKS Automatic, whose VM is in a subscription of Microsoft's.
    pub is_hosted: bool,
    pub ready: bool,
    /// Cordoned, or tainted by Karpenter's disruption.
    pub fenced: bool,
    pub made_by_karpenter: bool,
    /// From `status.volumesAttached`.
    pub volumes: Vec<String>,
}

impl Node {
    /// The name of its VM, if that is in `scope`.
    pub fn vm_in(&self, scope: &Scope) -> Option<&Name> {
        self.provider_id.as_ref().map_or(self.vm_by_name.as_ref(), |id| id.vm_in(scope))
    }

    /// The subscription and resource group that this Node shows to be the cluster's.
    pub fn scope(&self) -> Option<&Scope> {
        self.provider_id.as_ref().filter(|_| !self.is_hosted)?.scope.as_ref()
    }
}

/// The annotations on a NodePool's own metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    pub name: String,
    pub keep: Option<String>,
    pub create_timeout: Option<String>,
}
