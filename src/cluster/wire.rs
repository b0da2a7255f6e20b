//! Reads Kubernetes' JSON into the model. Fields that are not named here, such as images and managed fields, are
//! skipped.

pub mod symptoms;

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    model::{
        cluster::{Meta, Node, NodeClaim, Volumes},
        failure::Failure,
        id::{MachineId, Name, ProviderId},
        kind::Kind,
        naming,
        workload::{Attachment, Pdb, Pod},
    },
    util::{macros::optional_fields, text},
};

const DISRUPTED: &str = "karpenter.sh/disrupted";
const HOSTED_VM: &str = "kubernetes.azure.com/hostedvm";

/// Any object, with the parts of its spec and status that we read.
#[derive(Deserialize)]
pub struct Object<Spec = IgnoredAny, Status = IgnoredAny, Labels = KnownLabels> {
    metadata: Metadata<Labels>,
    spec: Option<Spec>,
    status: Option<Status>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata<Labels> {
    name: String,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    creation_timestamp: Option<Timestamp>,
    deletion_timestamp: Option<Timestamp>,
    finalizers: Option<Vec<String>>,
    labels: Option<Labels>,
    annotations: Option<Annotations>,
    owner_references: Option<Vec<OwnerReference>>,
}

/// The values that we look for in conditions and owners. Reading one allocates nothing.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
enum Word {
    True,
    Launched,
    Registered,
    Initialized,
    Drained,
    VolumesDetached,
    InstanceTerminating,
    AwaitingReconciliation,
    TerminationGracePeriodElapsed,
    NodeClaim,
    DaemonSet,
    Node,
    #[serde(other)]
    Other,
}

optional_fields! {
    KnownLabels {
        #[serde(rename = "karpenter.sh/nodepool")] pool: String,
        #[serde(rename = "node.kubernetes.io/instance-type")] vm_size: String,
        #[serde(rename = "topology.kubernetes.io/region")] region: String,
        #[serde(rename = "topology.kubernetes.io/zone")] zone: String,
        #[serde(rename = "kubernetes.azure.com/hostedvm")] hosted_vm: IgnoredAny,
    }
    Annotations {
        #[serde(rename = "nodeclaim-guard/override")] overridden: String,
        #[serde(rename = "nodeclaim-guard/keep")] keep: String,
        #[serde(rename = "nodeclaim-guard/create-timeout")] create_timeout: String,
        #[serde(rename = "karpenter.azure.com/aks-machine-resource-id")] machine: String,
        #[serde(rename = "karpenter.sh/do-not-disrupt")] do_not_disrupt: String,
        #[serde(rename = "kubernetes.io/config.mirror")] mirror: IgnoredAny,
    }
    OwnerReference { kind: Word, name: String }
    // `v1beta1` allows any text as a condition's time.
    Condition { r#type: Word, status: Word, last_transition_time: String, reason: Word, message: String }
    ClaimSpec { node_class_ref: NodeClassRef }
    NodeClassRef { group: String, api_version: String, kind: String, name: String }
    ClaimStatus { #[serde(rename = "providerID")] provider_id: String, node_name: String, conditions: Vec<Condition> }
    NodeSpec { #[serde(rename = "providerID")] provider_id: String, unschedulable: bool, taints: Vec<Taint> }
    Taint { key: String }
    NodeStatus { conditions: Vec<symptoms::AnyCondition>, volumes_attached: Vec<AttachedVolume> }
    AttachedVolume { name: String }
    PodSpec { node_name: String, tolerations: Vec<Toleration>, volumes: Vec<PodVolume> }
    Toleration { key: String, operator: String, value: String, effect: String }
    PodVolume { persistent_volume_claim: IgnoredAny, ephemeral: IgnoredAny }
    PodStatus { phase: String }
    PdbSpec { selector: LabelSelector }
    PdbStatus { disruptions_allowed: i64 }
    AttachmentSpec { node_name: String, source: AttachmentSource }
    AttachmentStatus { detach_error: VolumeError }
    VolumeError { message: String }
    AttachmentSource { persistent_volume_name: String }
    VolumeSpec { csi: Csi, azure_disk: AzureDisk }
    Csi { volume_handle: String }
    AzureDisk { #[serde(rename = "diskURI")] uri: String }
    LeaseSpec { holder_identity: String, acquire_time: Timestamp, renew_time: Timestamp, lease_duration_seconds: u32, lease_transitions: u32 }
}

pub type ClaimObject = Object<ClaimSpec, ClaimStatus>;
pub type NodeObject = Object<NodeSpec, NodeStatus>;
pub type LeaseObject = Object<LeaseSpec>;

fn is(value: &Option<String>, expected: &str) -> bool {
    value.as_deref() == Some(expected)
}

fn given(value: Option<String>) -> Option<String> {
    value.filter(|value| !value.trim().is_empty())
}

fn last_segment(id: &str) -> &str {
    id.trim().trim_end_matches('/').rsplit('/').next().unwrap_or(id)
}

impl Metadata<KnownLabels> {
    fn owner(&self, kind: Word) -> Option<&OwnerReference> {
        self.owner_references.iter().flatten().find(|owner| owner.kind == Some(kind))
    }

    fn into_parts(self, kind: Kind) -> (Meta, Annotations) {
        let mut annotations = self.annotations.unwrap_or_default();
        let labels = self.labels.unwrap_or_default();
        let meta = Meta {
            kind,
            name: self.name,
            uid: self.uid.unwrap_or_default(),
            version: self.resource_version.unwrap_or_default(),
            created: self.creation_timestamp.unwrap_or_default(),
            deleting_since: self.deletion_timestamp,
            finalizers: self.finalizers.unwrap_or_default(),
            pool: given(labels.pool),
            vm_size: given(labels.vm_size),
            overridden: given(annotations.overridden.take()).map(|reason| text::excerpt(&reason)),
            // The annotation keeps the object even if it gives no reason.
            keep: annotations.keep.take().map(|reason| text::excerpt(&reason)),
        };
        (meta, annotations)
    }
}

pub fn meta(object: Object, kind: Kind) -> Meta {
    object.metadata.into_parts(kind).0
}

impl NodeClassRef {
    /// `v1` has `group`, and `v1beta1` has `apiVersion`. A `v1beta1` reference may have nothing but a name.
    fn unless_karpenters(self) -> Option<String> {
        let group = given(self.group).or(given(self.api_version)).unwrap_or_default();
        let (group, kind) = (group.split('/').next().unwrap_or_default(), self.kind.unwrap_or_default());
        let is_karpenters = matches!(group, "" | "karpenter.azure.com") && matches!(&*kind, "" | "AKSNodeClass");
        (!is_karpenters).then(|| text::excerpt(format!("{kind}.{group}").trim_matches('.')))
    }
}

pub fn claim(object: ClaimObject) -> NodeClaim {
    let zone = object.metadata.labels.as_ref().and_then(|labels| given(labels.zone.clone()));
    let (meta, annotations) = object.metadata.into_parts(Kind::NodeClaim);
    let status = object.status.unwrap_or_default();
    let condition = |name: Word| status.conditions.iter().flatten().find(|condition| condition.r#type == Some(name));
    let since = |name: Word| {
        let condition = condition(name).filter(|condition| condition.status == Some(Word::True))?;
        Some(condition.last_transition_time.as_ref().and_then(|time| time.parse().ok()).unwrap_or(meta.created))
    };
    let error = |name: Word| {
        let unmet = |it: &&Condition| it.status != Some(Word::True) && it.reason != Some(Word::AwaitingReconciliation);
        given(condition(name).filter(unmet)?.message.clone())
    };
    NodeClaim {
        other_provisioner: object.spec.and_then(|spec| spec.node_class_ref?.unless_karpenters()),
        has_conditions: status.conditions.as_ref().is_some_and(|conditions| !conditions.is_empty()),
        provider_id: status.provider_id.as_deref().and_then(ProviderId::parse),
        machine: annotations.machine.as_deref().map(str::trim).and_then(MachineId::parse),
        machine_annotation: annotations.machine,
        node_name: given(status.node_name.clone()),
        zone,
        launched: since(Word::Launched),
        registered: since(Word::Registered),
        initialized: since(Word::Initialized),
        drained: since(Word::Drained),
        terminating: since(Word::InstanceTerminating),
        volumes: match condition(Word::VolumesDetached) {
            None => Volumes::NoCondition,
            Some(said) if said.status == Some(Word::True) => Volumes::Detached,
            Some(said) if said.reason == Some(Word::TerminationGracePeriodElapsed) => Volumes::GracePeriodElapsed,
            Some(_) => Volumes::Awaited,
        },
        launch_error: error(Word::Launched).map(|message| Box::new(Failure::parse(&message))),
        initialization_error: error(Word::Initialized).map(|message| text::excerpt(&message)),
        create_timeout: annotations.create_timeout.map(|value| text::excerpt(&value)),
        meta,
    }
}

pub fn node(object: NodeObject) -> Node {
    let owner = object.metadata.owner(Word::NodeClaim).and_then(|owner| owner.name.clone());
    let has_hosted_label = object.metadata.labels.as_ref().is_some_and(|labels| labels.hosted_vm.is_some());
    let region = object.metadata.labels.as_ref().and_then(|labels| Name::shared(labels.region.as_ref()?));
    let (meta, _) = object.metadata.into_parts(Kind::Node);
    let (spec, status) = (object.spec.unwrap_or_default(), object.status.unwrap_or_default());
    // Karpenter's `v1beta1` uses the second name for this taint.
    let disrupted = |taint: &Taint| is(&taint.key, DISRUPTED) || is(&taint.key, "karpenter.sh/disruption");
    let volumes = status.volumes_attached.into_iter().flatten().map(|volume| volume.name.unwrap_or_default());
    let provider_id = spec.provider_id.as_deref().and_then(ProviderId::parse);
    let ready = status.conditions.iter().flatten().find(|condition| condition.is_of_type("Ready"));
    let not_ready = ready.and_then(|ready| ready.unmet(meta.created));
    Node {
        vm_by_name: match provider_id {
            None => naming::vm_of_node_name(&meta.name, meta.pool.as_deref(), owner.as_deref()),
            Some(_) => None,
        },
        provider_id,
        is_hosted: has_hosted_label || spec.taints.iter().flatten().any(|taint| is(&taint.key, HOSTED_VM)),
        ready: ready.is_some() && not_ready.is_none(),
        not_ready: not_ready.map(Box::new),
        region,
        cordoned_or_tainted: spec.unschedulable == Some(true) || spec.taints.iter().flatten().any(disrupted),
        made_by_karpenter: owner.is_some() || meta.pool.is_some() || meta.has_karpenter_finalizer(),
        volumes: volumes.map(|volume| text::excerpt(last_segment(&volume))).collect(),
        owner,
        meta,
    }
}

impl PodVolume {
    fn is_persistent(&self) -> bool {
        self.persistent_volume_claim.or(self.ephemeral).is_some()
    }
}

impl Toleration {
    /// Karpenter's taint has no value, and the effect `NoSchedule`.
    fn covers_disruption(&self) -> bool {
        let is_blank = |field: &Option<String>| field.as_ref().is_none_or(String::is_empty);
        let takes_any_value = is(&self.operator, "Exists");
        (is_blank(&self.effect) || is(&self.effect, "NoSchedule"))
            && (is(&self.key, DISRUPTED) || (is_blank(&self.key) && takes_any_value))
            && (is_blank(&self.value) || takes_any_value)
    }
}

pub fn pod(Object { metadata, spec, status }: Object<PodSpec, PodStatus, BTreeMap<String, String>>) -> Pod {
    let PodSpec { node_name, tolerations, volumes } = spec.unwrap_or_default();
    let has_owner = |kind| metadata.owner_references.iter().flatten().any(|owner| owner.kind == Some(kind));
    let annotations = metadata.annotations.unwrap_or_default();
    let phase = status.unwrap_or_default().phase;
    let is_finished = is(&phase, "Succeeded") || is(&phase, "Failed");
    let is_static = annotations.mirror.is_some() || has_owner(Word::Node);
    Pod {
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name,
        labels: metadata.labels.unwrap_or_default(),
        node: given(node_name),
        is_work: !is_finished && !is_static && !has_owner(Word::DaemonSet),
        is_left_by_karpenter: is_finished
            || is_static
            || tolerations.iter().flatten().any(Toleration::covers_disruption),
        is_finished,
        ends: metadata.deletion_timestamp,
        persistent_volumes: volumes.iter().flatten().filter(|volume| !is_finished && volume.is_persistent()).count(),
        // The value may be a duration. To be safe, we treat the pod as protected even after that duration.
        do_not_disrupt: !is_finished
            && annotations.do_not_disrupt.is_some_and(|value| !value.trim().eq_ignore_ascii_case("false")),
    }
}

pub fn pdb(Object { metadata, spec, status }: Object<PdbSpec, PdbStatus>) -> Pdb {
    // A selector that we cannot read may protect any pod, and the default selector matches all.
    let selector = spec.and_then(|spec| spec.selector).map(|selector| selector.try_into().unwrap_or_default());
    let disruptions_allowed = status.and_then(|status| status.disruptions_allowed).unwrap_or_default();
    Pdb { namespace: metadata.namespace.unwrap_or_default(), name: metadata.name, selector, disruptions_allowed }
}

pub fn attachment(Object { metadata, spec, status }: Object<AttachmentSpec, AttachmentStatus>) -> Option<Attachment> {
    let spec = spec?;
    Some(Attachment {
        node: spec.node_name?,
        volume: spec.source.and_then(|source| source.persistent_volume_name).unwrap_or_else(|| metadata.name.clone()),
        created: metadata.creation_timestamp.unwrap_or_default(),
        deleting_since: metadata.deletion_timestamp,
        detach_error: status.and_then(|status| Some(text::excerpt(&status.detach_error?.message?))),
        name: metadata.name,
    })
}

/// The name of the disk that a PersistentVolume refers to, in lower case.
pub fn volume_disk(object: Object<VolumeSpec>) -> Option<String> {
    let spec = object.spec?;
    let id = spec.csi.and_then(|csi| csi.volume_handle).or(spec.azure_disk.and_then(|disk| disk.uri))?;
    Some(last_segment(&id).to_lowercase())
}

pub fn heartbeat(object: LeaseObject) -> Option<(String, Timestamp)> {
    Some((object.metadata.name, object.spec?.renew_time?))
}

pub fn lease(Object { metadata, spec, .. }: LeaseObject) -> super::lease::LeaseRecord {
    let spec = spec.unwrap_or_default();
    super::lease::LeaseRecord {
        version: metadata.resource_version.unwrap_or_default(),
        holder: given(spec.holder_identity),
        renewed: spec.renew_time.unwrap_or_default(),
        seconds: spec.lease_duration_seconds.unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_disruption_budget_selects_as_kubernetes_does_and_covers_all_if_its_selector_is_unknown() {
        let labels = BTreeMap::from([("app".to_owned(), "db".to_owned())]);
        let pod = Pod { namespace: "a".into(), labels, ..Pod::default() };
        let one = |key: &str, operator: &str| {
            let values: &[&str] = if operator.ends_with("In") { &["db"] } else { &[] };
            json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
        };
        for (namespace, selector, covers) in [
            ("a", json!({}), true),
            ("b", json!({}), false),
            ("a", json!(null), false),
            ("a", json!({"matchLabels": {"app": "db"}}), true),
            ("a", json!({"matchLabels": {"app": "web"}}), false),
            ("a", one("app", "In"), true),
            ("a", one("tier", "In"), false),
            ("a", one("tier", "NotIn"), true),
            ("a", one("app", "NotIn"), false),
            ("a", one("app", "Exists"), true),
            ("a", one("app", "DoesNotExist"), false),
            ("a", one("tier", "NotInventedYet"), true),
        ] {
            let object = json!({"metadata": {"name": "p", "namespace": namespace}, "spec": {"selector": selector}});
            assert_eq!(pdb(serde_json::from_value(object).unwrap()).covers(&pod), covers, "{selector} in {namespace}");
        }
    }
}
