//! What can still be on a Node: pods, the budgets over them, and volumes.

use std::collections::BTreeMap;

use jiff::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Neither finished, nor a DaemonSet's, nor static: a drain has to move it.
    pub is_work: bool,
    /// `Succeeded` or `Failed`. Nothing protects such a pod from a drain.
    pub is_finished: bool,
    pub do_not_disrupt: bool,
    /// Finished, static, or tolerant of the disruption taint: Karpenter's drain does not wait for it.
    pub is_left_by_karpenter: bool,
    /// If it is deleting, when its grace period ends.
    pub ends: Option<Timestamp>,
    /// How many it has mounted. A finished pod has none.
    pub persistent_volumes: usize,
}

impl std::fmt::Display for Pod {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    pub namespace: String,
    pub name: String,
    /// All must hold. No selector selects nothing, and an empty one the whole namespace.
    pub selector: Option<Vec<Requirement>>,
    pub disruptions_allowed: i64,
}

impl Budget {
    pub fn covers(&self, pod: &Pod) -> bool {
        !pod.is_finished
            && self.namespace == pod.namespace
            && self.selector.as_ref().is_some_and(|all| all.iter().all(|requirement| requirement.holds(&pod.labels)))
    }
}

impl std::fmt::Display for Budget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
pub struct Requirement {
    pub key: String,
    pub operator: String,
    #[serde(default)]
    pub values: Vec<String>,
}

impl Requirement {
    fn holds(&self, labels: &BTreeMap<String, String>) -> bool {
        let value = labels.get(&self.key);
        let listed = value.is_some_and(|value| self.values.contains(value));
        match self.operator.as_str() {
            "In" => listed,
            "NotIn" => !listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            // An operator that we don't know may protect the pod.
            _ => true,
        }
    }
}

/// A VolumeAttachment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub node: String,
    pub volume: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_selects_as_kubernetes_does() {
        let labels = BTreeMap::from([("app".to_owned(), "db".to_owned())]);
        let pod = Pod { namespace: "a".into(), name: "p".into(), labels, ..Pod::default() };
        let covers = |namespace: &str, selector| {
            Budget { namespace: namespace.into(), name: "b".into(), selector, disruptions_allowed: 0 }.covers(&pod)
        };
        let one = |key: &str, operator: &str| {
            Some(vec![Requirement { key: key.into(), operator: operator.into(), values: vec!["db".into()] }])
        };
        assert!(covers("a", Some(vec![])) && !covers("b", Some(vec![])) && !covers("a", None));
        assert!(covers("a", one("app", "In")) && !covers("a", one("tier", "In")));
        assert!(covers("a", one("tier", "NotIn")) && !covers("a", one("app", "NotIn")));
        assert!(covers("a", one("app", "Exists")) && !covers("a", one("app", "DoesNotExist")));
    }
}
