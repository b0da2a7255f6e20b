//! The kinds of object that the lab knows by name.

use serde_json::{Value, json};

/// The version of Karpenter's API that a cluster serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClaimVersion {
    #[default]
    V1,
    V1Beta1,
}

impl ClaimVersion {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::V1 => "v1",
            Self::V1Beta1 => "v1beta1",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Claim,
    NodePool,
    NodeClass,
    Node,
    Namespace,
    Pod,
    ConfigMap,
    Secret,
    Service,
    ServiceAccount,
    Event,
    PersistentVolume,
    Lease,
    DisruptionBudget,
    VolumeAttachment,
    Deployment,
    CronJob,
    Role,
    RoleBinding,
    ClusterRole,
    ClusterRoleBinding,
    WebhookConfiguration,
    Crd,
}

const RBAC: &str = "rbac.authorization.k8s.io";

impl Kind {
    /// The API group, the kind, and whether it is namespaced.
    fn describe(self) -> (&'static str, &'static str, bool) {
        match self {
            Self::Claim => ("karpenter.sh", "NodeClaim", false),
            Self::NodePool => ("karpenter.sh", "NodePool", false),
            Self::NodeClass => ("karpenter.azure.com", "AKSNodeClass", false),
            Self::Node => ("", "Node", false),
            Self::Namespace => ("", "Namespace", false),
            Self::Pod => ("", "Pod", true),
            Self::ConfigMap => ("", "ConfigMap", true),
            Self::Secret => ("", "Secret", true),
            Self::Service => ("", "Service", true),
            Self::ServiceAccount => ("", "ServiceAccount", true),
            Self::Event => ("", "Event", true),
            Self::PersistentVolume => ("", "PersistentVolume", false),
            Self::Lease => ("coordination.k8s.io", "Lease", true),
            Self::DisruptionBudget => ("policy", "PodDisruptionBudget", true),
            Self::VolumeAttachment => ("storage.k8s.io", "VolumeAttachment", false),
            Self::Deployment => ("apps", "Deployment", true),
            Self::CronJob => ("batch", "CronJob", true),
            Self::Role => (RBAC, "Role", true),
            Self::RoleBinding => (RBAC, "RoleBinding", true),
            Self::ClusterRole => (RBAC, "ClusterRole", false),
            Self::ClusterRoleBinding => (RBAC, "ClusterRoleBinding", false),
            Self::WebhookConfiguration => ("admissionregistration.k8s.io", "ValidatingWebhookConfiguration", false),
            Self::Crd => ("apiextensions.k8s.io", "CustomResourceDefinition", false),
        }
    }

    fn api_version(self, karpenter: ClaimVersion) -> String {
        match self.describe().0 {
            "" => "v1".into(),
            group @ "karpenter.sh" => format!("{group}/{}", karpenter.as_str()),
            group @ "karpenter.azure.com" => format!("{group}/v1beta1"),
            group => format!("{group}/v1"),
        }
    }

    pub(crate) fn type_meta(self, karpenter: ClaimVersion) -> Value {
        json!({ "apiVersion": self.api_version(karpenter), "kind": self.describe().1 })
    }

    pub(super) fn collection(self, karpenter: ClaimVersion, namespace: Option<&str>) -> String {
        let (group, _, namespaced) = self.describe();
        let root = if group.is_empty() { "api" } else { "apis" };
        let scope = namespace.filter(|_| namespaced).map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        format!("/{root}/{}{scope}/{}", self.api_version(karpenter), self.plural())
    }

    pub(crate) fn plural(self) -> String {
        let kind = self.describe().1.to_lowercase();
        if kind.ends_with('s') { kind + "es" } else { kind + "s" }
    }
}
