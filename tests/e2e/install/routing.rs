//! What the chart's `matchConditions` send to the webhook, and what passes while it is down.

use anyhow::Result;
use lab::cluster::{MACHINE_ANNOTATION, Refusal};
use lab::guard::{OVERRIDE, Registration};
use lab::{ClaimVersion, Kind, Lab, Mode, SYSTEM_NODE, Worker};
use serde_json::{Value, json};

use super::release::Release;
use crate::support::{self, denial, has_vanished, provision_until};

/// The API server's own counts: its calls to the webhook entries for NodeClaims, Nodes and overrides, and the
/// `matchConditions` that failed with an error.
#[derive(Debug, Default, PartialEq)]
struct Traffic {
    claims: u64,
    nodes: u64,
    overrides: u64,
    errors: u64,
}

impl Traffic {
    async fn since(lab: &Lab, before: &Self) -> Result<Self> {
        let metrics = lab.control_plane().metrics().await?;
        let calls = |entry| {
            let name = format!("{entry}.nodeclaim-guard.internal");
            metrics.sum("apiserver_admission_webhook_request_total", &[("name", &name)]) as u64
        };
        Ok(Self {
            claims: calls("nodeclaims") - before.claims,
            nodes: calls("nodes") - before.nodes,
            overrides: calls("overrides") - before.overrides,
            errors: metrics.sum("apiserver_admission_match_condition_evaluation_errors_total", &[]) as u64
                - before.errors,
        })
    }

    async fn so_far(lab: &Lab) -> Result<Self> {
        Self::since(lab, &Self::default()).await
    }
}

/// Karpenter brings up a node, which then gets the updates of an ordinary day.
async fn a_node_arrives_and_lives(lab: &Lab) -> Result<Worker> {
    let worker = provision_until(lab, "Initialized").await?;
    lab.karpenter.demand("default", 0);
    for node in [&worker.node, SYSTEM_NODE] {
        let heartbeat = json!({ "type": "Ready", "status": "True", "lastHeartbeatTime": jiff::Timestamp::now() });
        lab.kube.patch_status(Kind::Node, node, json!({ "status": { "conditions": [heartbeat] } })).await?;
    }
    for (kind, name) in [(Kind::Claim, &worker.claim), (Kind::Node, &worker.node)] {
        lab.kube.annotate(kind, name, "example.com/note", "hello").await?;
        for finalizers in
            [json!(["karpenter.sh/termination", "example.com/other"]), json!(["karpenter.sh/termination"])]
        {
            lab.kube.patch(kind, name, json!({ "metadata": { "finalizers": finalizers } })).await?;
        }
    }
    Ok(worker)
}

#[tokio::test]
async fn only_the_two_releases_of_a_nodes_life_reach_the_webhook() -> Result<()> {
    for (version, mode) in [(ClaimVersion::V1, Mode::MachineApi), (ClaimVersion::V1Beta1, Mode::Scriptless)] {
        let lab = support::builder().claim_version(version).mode(mode).start().await?;
        let release = Release::install(&lab, json!({ "mode": "enforce", "gate": { "replicas": 1 } })).await?;
        let _gate = release.start_gate().await?;
        let before = Traffic::so_far(&lab).await?;

        let worker = a_node_arrives_and_lives(&lab).await?;
        assert_eq!(Traffic::since(&lab, &before).await?, Traffic::default(), "{version:?}");

        lab.kube.delete(Kind::Claim, &worker.claim).await?;
        lab.until("the node is gone", async || has_vanished(&lab, &worker).await).await?;
        let releases = Traffic { claims: 1, nodes: 1, ..Traffic::default() };
        assert_eq!(Traffic::since(&lab, &before).await?, releases, "{version:?}");
    }
    Ok(())
}

#[tokio::test]
async fn every_way_around_the_gate_reaches_it_and_overrides_are_recorded() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let Worker { claim, node, provider_id, .. } = lab.worker("default-x7k2p").create().await?;
    let release = Release::install(&lab, json!({ "mode": "enforce", "gate": { "replicas": 1 } })).await?;
    let gate = release.start_gate().await?;
    let (kube, before) = (&lab.kube, Traffic::so_far(&lab).await?);

    for attempt in [
        kube.patch_status(Kind::Node, &node, json!({ "metadata": { "finalizers": null } })).await,
        kube.patch_status(Kind::Claim, &claim, json!({ "status": null })).await,
        kube.patch_status(Kind::Claim, &claim, json!({ "status": { "providerID": provider_id.to_uppercase() } })).await,
        kube.patch(Kind::Claim, &claim, json!({ "metadata": { "annotations": null } })).await,
        kube.annotate(Kind::Claim, &claim, MACHINE_ANNOTATION, "another").await,
        kube.patch(Kind::Claim, &claim, release_with_override(" \t\u{a0}")).await,
    ] {
        denial(attempt)?;
    }
    for (kind, name) in [(Kind::Claim, &claim), (Kind::Node, &node)] {
        kube.annotate(kind, name, OVERRIDE, "ticket 7").await?;
        let answer = kube.strip_finalizers(kind, name).await?;
        assert!(answer.warnings.iter().any(|warning| warning.contains("ticket 7")), "{answer:?}");
    }

    assert_eq!(Traffic::since(&lab, &before).await?, Traffic { claims: 5, nodes: 1, overrides: 2, errors: 0 });
    let metrics = gate.pods[0].metrics().await?;
    assert_eq!(metrics.sum("nodeclaim_guard_gate_verdicts_total", &[("reason", "override")]), 2.0);
    Ok(())
}

#[tokio::test]
async fn with_the_webhook_down_only_an_enforcing_gate_holds_anything_and_only_launched_node_claims() -> Result<()> {
    for mode in ["observe", "enforce"] {
        let lab = support::start().await?;
        Release::install(&lab, json!({ "mode": mode })).await?;
        let (kube, before) = (&lab.kube, Traffic::so_far(&lab).await?);

        let worker = a_node_arrives_and_lives(&lab).await?;
        lab.karpenter.stop();
        let unlaunched = lab.worker("other-quota").unlaunched().deleting().create().await?;
        kube.strip_finalizers(Kind::Claim, &unlaunched.claim).await?;
        // These objects have none of the fields that `matchConditions` read: no annotations, finalizers or status.
        lab.karpenter.create_standalone_claim("bare").await?;
        kube.create(Kind::Node, json!({ "metadata": { "name": "bare" } })).await?;
        for kind in [Kind::Claim, Kind::Node] {
            kube.patch(kind, "bare", json!({ "metadata": { "labels": { "a": "b" } } })).await?;
            kube.annotate(kind, "bare", OVERRIDE, "why").await?;
        }
        assert_eq!(Traffic::since(&lab, &before).await?, Traffic::default(), "{mode}");

        kube.strip_finalizers(Kind::Node, &worker.node).await?;
        let overridden = lab.worker("other-overr").deleting().create().await?;
        kube.patch(Kind::Claim, &overridden.claim, release_with_override("why")).await?;
        let launched = kube.strip_finalizers(Kind::Claim, &worker.claim).await;
        match mode {
            "observe" => drop(launched?),
            _ => assert!(Refusal::of(launched)?.message.contains("failed calling webhook")),
        }
        assert_eq!(Traffic::since(&lab, &before).await?, Traffic { claims: 1, nodes: 1, overrides: 1, errors: 0 });
    }
    Ok(())
}

/// Each `nodeClassRef` that the CRD of `version` accepts, without its name, and whether it is Karpenter's.
fn node_classes(version: ClaimVersion) -> Vec<(Value, bool)> {
    match version {
        ClaimVersion::V1 => vec![
            (json!({ "group": "karpenter.azure.com", "kind": "AKSNodeClass" }), true),
            (json!({ "group": "kaito.sh", "kind": "KaitoNodeClass" }), false),
            (json!({ "group": "kaito.sh", "kind": "AKSNodeClass" }), false),
            (json!({ "group": "karpenter.azure.com", "kind": "KaitoNodeClass" }), false),
        ],
        ClaimVersion::V1Beta1 => vec![
            (json!({ "apiVersion": "karpenter.azure.com/v1alpha2", "kind": "AKSNodeClass" }), true),
            (json!({ "apiVersion": null, "kind": null }), true),
            (json!({ "apiVersion": "", "kind": "" }), true),
            (json!({ "apiVersion": "karpenter.azure.com", "kind": null }), true),
            (json!({ "apiVersion": "kaito.sh", "kind": null }), false),
            (json!({ "apiVersion": null, "kind": "KaitoNodeClass" }), false),
            (json!({ "apiVersion": "kaito.sh/v1alpha1", "kind": null }), false),
            (json!({ "apiVersion": "karpenter.azure.com.example/v1", "kind": "AKSNodeClass" }), false),
        ],
    }
}

/// With the gate down, tries each guarded update on a NodeClaim of each class. Returns how many were Karpenter's.
async fn only_karpenters_nodeclaims_are_held(lab: &Lab, pool: &str) -> Result<u64> {
    let (kube, classes) = (&lab.kube, node_classes(lab.kube.claim_version()));
    for (index, (class, is_karpenters)) in classes.iter().enumerate() {
        let seed = |name: &str| {
            let worker = lab.worker(&format!("{pool}-{name}{index}")).unregistered();
            worker.claim(json!({ "spec": { "nodeClassRef": class } })).create()
        };
        let (plain, overridden) = (seed("held").await?.claim, seed("over").await?.claim);
        for attempt in [
            kube.annotate(Kind::Claim, &plain, MACHINE_ANNOTATION, "another").await,
            kube.patch_status(Kind::Claim, &plain, json!({ "status": { "providerID": "azure:///another" } })).await,
            kube.strip_finalizers(Kind::Claim, &plain).await,
        ] {
            match is_karpenters {
                true => assert!(Refusal::of(attempt)?.message.contains("failed calling webhook"), "{class}"),
                false => assert!(attempt.is_ok(), "{class}: {attempt:?}"),
            }
        }
        kube.patch(Kind::Claim, &overridden, release_with_override("why")).await?;
    }
    Ok(classes.iter().filter(|(_, is_karpenters)| *is_karpenters).count() as u64)
}

#[tokio::test]
async fn another_provisioners_nodeclaim_reaches_no_entry_of_the_chart_or_of_the_lab() -> Result<()> {
    for version in [ClaimVersion::V1, ClaimVersion::V1Beta1] {
        let lab = support::builder().claim_version(version).mode(Mode::MachineApi).start().await?;
        Release::install(&lab, json!({ "mode": "enforce" })).await?;
        let before = Traffic::so_far(&lab).await?;

        let held = only_karpenters_nodeclaims_are_held(&lab, "chart").await?;
        let karpenters = Traffic { claims: 3 * held, overrides: held, ..Traffic::default() };
        assert_eq!(Traffic::since(&lab, &before).await?, karpenters, "{version:?}");

        drop(lab.gate()?.install(Registration::Enforcing).await?);
        only_karpenters_nodeclaims_are_held(&lab, "lab").await?;
    }
    Ok(())
}

fn release_with_override(reason: &str) -> Value {
    json!({ "metadata": { "finalizers": null, "annotations": { OVERRIDE: reason } } })
}
