//! NodeClaims, Nodes and NodePools, trimmed to what a decision needs.

use jiff::Timestamp;

use super::{
    finding::Kind,
    id::{MachineId, Name, ProviderId},
    keys, text,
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

    /// How a printed kubectl command names it.
    pub fn kubectl(&self) -> String {
        format!("{} {}", self.kind.as_str().to_lowercase(), text::quote(&self.name))
    }

    /// Takes Karpenter's finalizer off past the gate, and leaves the VM alone.
    pub fn override_command(&self, reason: &str) -> String {
        let finalizers: Vec<_> = self.foreign_finalizers().collect();
        let patch =
            serde_json::json!({"metadata": {"annotations": {keys::OVERRIDE: reason}, "finalizers": finalizers}});
        format!("kubectl patch {} --type=merge -p {}", self.kubectl(), text::quote(&patch.to_string()))
    }

    pub fn delete_command(&self) -> String {
        format!("kubectl delete {} --wait=false", self.kubectl())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub meta: Meta,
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
    pub ready: bool,
    /// Cordoned, or tainted by Karpenter's disruption.
    pub fenced: bool,
    pub made_by_karpenter: bool,
    /// From `status.volumesAttached`.
    pub volumes: Vec<String>,
}

/// The annotations on a NodePool's own metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    pub name: String,
    pub keep: Option<String>,
    pub create_timeout: Option<String>,
}
