//! An installed role may lack every right that a diagnosis added.

use anyhow::Result;
use lab::Kind;
use serde_json::json;

use super::{event, start, status};
use crate::support::{self, assert_mentions, minutes};

#[tokio::test]
async fn a_refused_read_is_a_note_and_changes_nothing_else() -> Result<()> {
    let lab = start().await?;
    for claim in ["default-fail1", "default-fail2", "default-fail3"] {
        event(&lab, ("NodeClaim", claim), ("InsufficientCapacityError", "regional vCPU quota"), minutes(1)).await?;
    }
    let without_azure = status(&lab).sweep().await?;
    assert!(without_azure.code == 0 && without_azure.complete, "{without_azure:#?}");
    without_azure.only_diagnosis("QuotaExceeded").and(without_azure.ensure_code("NotChecked"))?;
    assert_mentions(&without_azure.warnings.concat(), &["Microsoft.Compute/locations/usages/read"]);

    let resources = [
        "nodeclaims",
        "nodepools",
        "nodes",
        "pods",
        "persistentvolumes",
        "poddisruptionbudgets",
        "volumeattachments",
        "leases",
        "configmaps",
    ];
    let rules = json!([{ "apiGroups": ["*"], "resources": resources, "verbs": ["*"] }]);
    lab.kube.create(Kind::ClusterRole, json!({ "metadata": { "name": "old" }, "rules": rules })).await?;
    let role = json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "old" });
    let binding =
        json!({ "metadata": { "name": "old" }, "subjects": [{ "kind": "User", "name": "old" }], "roleRef": role });
    lab.kube.create(Kind::ClusterRoleBinding, binding).await?;
    let kubeconfig = lab.control_plane().kubeconfig("old", None)?;
    let leaked = support::leak_nic(&lab, "default-leakd");

    let reaper = lab.reaper().flag("--mode", "observe").kubeconfig(&kubeconfig);
    let report = reaper.sweep_until("RBAC has the binding", async |report| Ok(report.complete)).await?;
    assert!(report.code == 0 && report.diagnoses.is_empty(), "{report:#?}");
    report.finding("orphan-nic", &leaked).and(report.ensure_code("NotChecked"))?;
    assert_mentions(&report.warnings.concat(), &["Events", "AKSNodeClasses", "CRDs"]);

    let doctor = lab.guard(&["doctor", "-o", "json"]).kubeconfig(&kubeconfig).run().await?.json()?;
    let optional =
        doctor["checks"].as_array().into_iter().flatten().filter(|check| check["reasonCode"] == "NotChecked");
    assert_eq!(Vec::from_iter(optional.map(|check| &check["status"])), ["warning"], "{doctor:#}");
    assert_mentions(&doctor.to_string(), &["locations/usages/read", "virtualNetworks/usages/read"]);
    Ok(())
}
