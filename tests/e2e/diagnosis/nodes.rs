//! Nodes that do not work or go, and Karpenter's CRD. None of these leads to an action.

use anyhow::Result;
use http::Method;
use lab::cluster::Refusal;
use lab::{Heartbeat, Kind};
use serde_json::json;

use super::{condition, diagnosed, start, status, text};
use crate::support::{self, assert_mentions, minutes, sweep_without_effect};

#[tokio::test]
async fn the_taint_that_keeps_a_node_from_initializing_is_named() -> Result<()> {
    let lab = start().await?;
    let worker = lab.worker("default-taint").uninitialized().launched_ago(minutes(60)).create().await?;
    let taint = "node.cloudprovider.kubernetes.io/uninitialized=true:NoSchedule";
    let why = ("KnownEphemeralTaintsExist", &*format!("KnownEphemeralTaint \"{taint}\" still exists"));
    let mut conditions =
        Vec::from(["Launched", "Registered"].map(|kind| condition(kind, "True", (kind, ""), minutes(60))));
    conditions.push(condition("Initialized", "Unknown", why, minutes(60)));
    lab.kube.patch_status(Kind::Claim, &worker.claim, json!({ "status": { "conditions": conditions } })).await?;

    diagnosed(&lab, "NodeNotInitialized", &[&worker.node, taint]).await?;
    assert!(!sweep_without_effect(&lab, &lab.reaper()).await?.findings[0].commands.concat().contains("delete"));
    Ok(())
}

#[tokio::test]
async fn a_dead_kubelet_on_a_running_vm_is_named_and_the_vm_stays() -> Result<()> {
    let lab = start().await?;
    let worker = lab.worker("default-deadk").launched_ago(minutes(600)).heartbeat(Heartbeat::Dead).create().await?;
    lab.pod("db-0", &worker.node).create().await?;
    lab.kube.stop_pod("db-0", 30).await?;

    assert_eq!(diagnosed(&lab, "KubeletSilent", &[&worker.node, "10m"]).await?.name, worker.node);
    assert_mentions(&text(&lab, &["explain", "pod/db-0"]).await?, &["[KubeletSilent]"]);
    sweep_without_effect(&lab, &lab.reaper()).await.map(drop)
}

#[tokio::test]
async fn pod_disruption_budgets_that_overlap_get_a_command_that_works() -> Result<()> {
    let lab = start().await?;
    let worker = lab.worker("default-drain").launched_ago(minutes(120)).draining().create().await?;
    lab.pod("api", &worker.node).create().await?;
    for name in ["api-chart", "api-platform"] {
        let spec = json!({ "maxUnavailable": 1, "selector": { "matchLabels": { "app": "api" } } });
        lab.kube.create(Kind::DisruptionBudget, json!({ "metadata": { "name": name }, "spec": spec })).await?;
        let status =
            json!({ "observedGeneration": 1, "disruptionsAllowed": 1, "currentHealthy": 3, "desiredHealthy": 2 });
        lab.kube.patch_status(Kind::DisruptionBudget, name, json!({ "status": status })).await?;
    }
    let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": "api" } });
    Refusal::of(
        lab.kube.send(Method::POST, &format!("{}/eviction", lab.kube.path(Kind::Pod, "api")), Some(&eviction)).await,
    )?;

    let cause = diagnosed(&lab, "PodDisruptionBudgetsOverlap", &["api-chart", "api-platform", "overlap"]).await?;

    assert!(cause.commands.iter().all(|it| !it.contains(" drain ") || it.contains("--disable-eviction")), "{cause:?}");
    let delete =
        cause.commands.iter().find_map(|it| it.strip_prefix("kubectl ").filter(|it| it.starts_with("delete pod")));
    lab.run(lab::programs::Program::Kubectl, &Vec::from_iter(delete.unwrap_or_default().split(' ')))
        .await?
        .success()?;
    assert!(lab.kube.get(Kind::Pod, "api").await?.is_deleting());
    Ok(())
}

#[tokio::test]
async fn a_volume_on_a_vanished_node_is_named_and_left_alone() -> Result<()> {
    let lab = start().await?;
    lab.kube.attach_volume("pvc-data", "aks-default-g6w4s").await?;
    lab.kube
        .patch(Kind::VolumeAttachment, "pvc-data", json!({ "metadata": { "finalizers": ["example.com/attacher"] } }))
        .await?;
    let error = json!({ "status": { "detachError": { "message": "instance not found" } } });
    lab.kube.patch_status(Kind::VolumeAttachment, "pvc-data", error).await?;
    lab.kube.delete(Kind::VolumeAttachment, "pvc-data").await?;

    diagnosed(&lab, "VolumeAttachmentStale", &["pvc-data", "aks-default-g6w4s", "instance not found"]).await?;
    sweep_without_effect(&lab, &lab.reaper()).await?;
    assert!(lab.kube.exists(Kind::VolumeAttachment, "pvc-data").await?);
    Ok(())
}

#[tokio::test]
async fn a_crd_that_is_broken_or_being_deleted_is_named_and_nothing_advises_a_drain() -> Result<()> {
    const CRD: &str = "nodeclaims.karpenter.sh";
    let lab = support::builder().fresh().start().await?;
    let worker = lab.worker("default-drain").launched_ago(minutes(120)).draining().create().await?;
    lab.pod("db", &worker.node).under_budget().create().await?;
    let original = lab.kube.get(Kind::Crd, CRD).await?["spec"]["versions"].clone();

    // An upgrade has added a version whose conversion webhook is not there.
    let (mut served, mut stored) = (original[0].clone(), original[0].clone());
    (served["storage"], stored["name"]) = (false.into(), "v2".into());
    let service = json!({ "namespace": "kube-system", "name": "karpenter" });
    let webhook = json!({ "conversionReviewVersions": ["v1"], "clientConfig": { "service": service } });
    lab.kube.patch(Kind::Crd, CRD, json!({ "spec": { "versions": [served, stored] } })).await?;
    let is_served = async || Ok(lab.kube.send(Method::GET, "/apis/karpenter.sh/v2/nodeclaims", None).await.is_ok());
    lab.until("the new version is served", is_served).await?;
    lab.kube.annotate(Kind::Claim, &worker.claim, "stored-as", "v2").await?;
    let conversion = json!({ "strategy": "Webhook", "webhook": webhook });
    lab.kube.patch(Kind::Crd, CRD, json!({ "spec": { "conversion": conversion } })).await?;
    let fails = async || Ok(Some(status(&lab).sweep().await?).filter(|report| report.code == 1));
    let report = lab.until_some("NodeClaims cannot be listed", fails).await?;
    report.ensure_code("CrdBroken")?;
    assert_mentions(&report.errors.concat(), &[CRD, "kube-system/karpenter"]);
    lab.kube
        .patch(Kind::Crd, CRD, json!({ "spec": { "conversion": { "strategy": "None", "webhook": null } } }))
        .await?;
    lab.until("NodeClaims can be listed", async || Ok(lab.kube.list(Kind::Claim).await.is_ok())).await?;

    lab.kube.delete(Kind::Crd, CRD).await?;
    diagnosed(&lab, "CrdTerminating", &[CRD, "no node can be added"]).await?;
    assert!(!text(&lab, &["status", "--details"]).await?.contains("kubectl drain"));
    let doctor = lab.guard(&["doctor", "-o", "json"]).run().await?.json()?;
    let is_named = |check: &&serde_json::Value| check["reasonCode"] == "CrdTerminating" && check["status"] == "failed";
    assert!(doctor["checks"].as_array().into_iter().flatten().any(|check| is_named(&check)), "{doctor:#}");
    Ok(())
}
