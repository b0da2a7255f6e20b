//! Tests of the lab itself, without the product. The other tests prove something only if these pass.

use std::time::Duration;

use anyhow::Result;
use lab::azure::{Calls, Create, Failure, Fault, Nic, Op, names};
use lab::cluster::{FINALIZER, Refusal};
use lab::{ClaimVersion, Kind, Kube, Lab, Mode, NAMESPACE, Object, Worker};
use serde_json::json;

use crate::support::{self, assert_mentions, claim_that_is, has_vanished, provision_until};

/// Karpenter's Events with this type and reason.
async fn events(lab: &Lab, severity: &str, reason: &str) -> Result<Vec<Object>> {
    let mut events = lab.kube.list(Kind::Event).await?;
    events.retain(|it| it["type"] == severity && it["reason"] == reason && it["source"]["component"] == "karpenter");
    Ok(events)
}

async fn node_pool_is_healthy(lab: &Lab) -> Result<bool> {
    let pool = lab.kube.get(Kind::NodePool, "default").await?;
    Ok(pool.is("Ready") && pool.is("NodeRegistrationHealthy"))
}

/// A lab whose NodePool `default` is healthy and has one node.
async fn lab_with_a_node(mode: Mode) -> Result<Lab> {
    let lab = support::builder().mode(mode).start().await?;
    lab.kube.create_node_pool("default").await?;
    lab.worker("default-first").create().await?;
    lab.karpenter.start();
    lab.until("the NodePool is healthy", async || node_pool_is_healthy(&lab).await).await?;
    Ok(lab)
}

#[tokio::test]
async fn over_quota_karpenter_keeps_making_nodeclaims_and_leaking_their_nics() -> Result<()> {
    let lab = lab_with_a_node(Mode::Scriptless).await?;
    lab.pod("web", "").pending().create().await?;
    lab.azure.state().next_creates.extend(vec![Create::Refused; 1000]);

    lab.karpenter.demand("default", 2);
    let refused_thrice =
        async || Ok(Some(events(&lab, "Warning", "InsufficientCapacityError").await?).filter(|all| all.len() >= 3));
    let refusals = lab.until_some("Azure has refused three creates", refused_thrice).await?;

    for refusal in &refusals {
        let (claim, message) = (refusal.text("/involvedObject/name"), refusal.text("/message"));
        assert!(message.contains("quota") && !message.contains("OperationNotAllowed"), "{message}");
        assert_eq!((refusal.text("/metadata/namespace"), &refusal["count"]), ("default", &json!(1)));
        lab.until_gone(Kind::Claim, claim).await?;
        assert!(lab.azure.state().nics.contains(&names::direct_vm_name(claim)));
        let names_it = |it: &Object| it["involvedObject"]["name"] == "web" && it.text("/message").ends_with(claim);
        assert!(events(&lab, "Normal", "Nominated").await?.iter().any(names_it), "{claim}");
    }
    assert_eq!(lab.azure.state().vms.names(), ["aks-default-first"]);
    assert!(node_pool_is_healthy(&lab).await?);
    Ok(())
}

#[tokio::test]
async fn after_a_failed_allocation_karpenter_sets_instance_terminating_in_every_mode() -> Result<()> {
    for mode in Mode::ALL {
        let lab = lab_with_a_node(mode).await?;
        lab.azure.state().next_creates.push_back(Create::Hangs);
        lab.karpenter.demand("default", 2);
        let launched = async || {
            let claims = lab.kube.list(Kind::Claim).await?;
            Ok(claims.into_iter().find(|claim| claim.is("Launched") && !claim.is("Registered")))
        };
        let claim = lab.until_some("a second NodeClaim is launched", launched).await?;
        // A second finalizer keeps the NodeClaim as it was when Karpenter released it.
        let kept = json!({ "metadata": { "finalizers": [FINALIZER, "example.com/keep"] } });
        lab.kube.patch(Kind::Claim, claim.name(), kept).await?;

        let vm = Worker::named(claim.name(), mode).vm;
        lab.azure.state().end_create(&vm, Some(Failure::allocation()));
        let released = async || {
            Ok(Some(lab.kube.get(Kind::Claim, claim.name()).await?).filter(|it| !it.has_karpenter_finalizer()))
        };
        let claim = lab.until_some("Karpenter has released the NodeClaim", released).await?;

        assert!(claim.is("InstanceTerminating") && !lab.azure.state().vms.contains(&vm), "{mode:?}: {claim:?}");
        let [event] = &events(&lab, "Warning", "AsyncProvisioningError").await?[..] else { panic!("{mode:?}") };
        assert_eq!(event["involvedObject"]["uid"], claim["metadata"]["uid"]);
        let message = event.text("/message");
        assert!(message.contains("unable to allocate") && !message.contains("AllocationFailed"), "{message}");
        assert!(node_pool_is_healthy(&lab).await?);
    }
    Ok(())
}

#[tokio::test]
async fn karpenter_does_not_set_instance_terminating_when_it_finds_no_vm() -> Result<()> {
    let lab = support::start().await?;
    let kept = json!({ "metadata": { "finalizers": [FINALIZER, "example.com/keep"] } });
    let worker = lab.worker("default-novm1").unregistered().without_vm().claim(kept).deleting().create().await?;

    lab.karpenter.start();
    let claim = async || lab.kube.get(Kind::Claim, &worker.claim).await;
    lab.until("Karpenter has released the NodeClaim", async || Ok(!claim().await?.has_karpenter_finalizer())).await?;

    assert!(!claim().await?.is("InstanceTerminating"));
    Ok(())
}

#[tokio::test]
async fn karpenter_retries_a_launch_whose_error_it_does_not_know() -> Result<()> {
    let lab = lab_with_a_node(Mode::Scriptless).await?;
    let error = json!({ "error": { "code": "SubnetIsFull", "message": "Subnet nodes-east has no address left." } });
    let full = lab.azure.inject(Calls::all().op(Op::PutNic), Fault::json(400, &error));

    lab.karpenter.demand("default", 2);
    lab.until("Karpenter has tried three times", async || Ok(full.hits() >= 3)).await?;

    let claims = lab.kube.list(Kind::Claim).await?;
    let claim = claims.iter().find(|claim| claim.provider_id().is_none()).expect("a NodeClaim waits");
    let launched = Object(claim["status"]["conditions"][0].clone());
    assert_eq!(
        ["/type", "/status", "/reason"].map(|it| launched.text(it)),
        ["Launched", "Unknown", "CreateInstanceFailed"]
    );
    let request = format!("PUT {}{}\n---", lab.azure.arm_url(), names::nic_id(&names::direct_vm_name(claim.name())));
    let answer = "---\nRESPONSE 400: 400 Bad Request\nERROR CODE: SubnetIsFull\n---";
    assert_mentions(launched.text("/message"), &[&request, answer, "nodes-east"]);
    assert!(events(&lab, "Warning", "InsufficientCapacityError").await?.is_empty());
    assert!(node_pool_is_healthy(&lab).await?);

    full.lift();
    let registered = async || Ok(lab.kube.get(Kind::Claim, claim.name()).await?.is("Registered"));
    lab.until("the same NodeClaim has registered", registered).await
}

#[tokio::test]
async fn karpenter_ignores_the_nodeclaims_and_nodes_of_another_provisioner() -> Result<()> {
    for (version, class) in [
        (ClaimVersion::V1, json!({ "group": "kaito.sh", "kind": "KaitoNodeClass" })),
        (ClaimVersion::V1Beta1, json!({ "apiVersion": "kaito.sh/v1alpha1", "kind": null })),
    ] {
        let lab = support::builder().claim_version(version).start().await?;
        let other = |name| lab.worker(name).claim(json!({ "spec": { "nodeClassRef": class } }));
        other("kaito-waits").unlaunched().create().await?;
        let leaving = other("kaito-leave").draining().create().await?;
        let before = lab.kube.list(Kind::Claim).await?;

        let own = provision_until(&lab, "Registered").await?;

        for claim in before {
            assert_eq!(lab.kube.get(Kind::Claim, claim.name()).await?["status"], claim["status"]);
        }
        assert!(lab.kube.get(Kind::Node, &leaving.node).await?.has_karpenter_finalizer());
        assert_eq!(lab.azure.state().vms.names(), [own.vm, leaving.vm]);
    }
    Ok(())
}

#[tokio::test]
async fn karpenter_scales_down_to_the_demand_and_keeps_the_oldest_node() -> Result<()> {
    let lab = support::start().await?;
    let old = lab.worker("default-older").launched_ago(support::minutes(60)).create().await?;
    let new = lab.worker("default-newer").create().await?;
    let other = lab.worker("other-stays").create().await?;
    lab.pod("web", &new.node).create().await?;

    lab.karpenter.settings().scales_down = true;
    lab.karpenter.demand("default", 1);

    lab.until("the newer node is gone", async || has_vanished(&lab, &new).await).await?;
    assert!(lab.kube.is_gone(Kind::Pod, "web").await?);
    assert_eq!(lab.azure.state().vms.names(), [old.vm, other.vm]);
    Ok(())
}

#[tokio::test]
async fn karpenter_replaces_a_create_that_it_sees_fail() -> Result<()> {
    let lab = support::start().await?;
    lab.azure.state().next_creates.push_back(Create::Fails(Failure::allocation()));

    let worker = provision_until(&lab, "Registered").await?;

    assert!(lab.karpenter.errors().iter().any(|error| error.contains("AllocationFailed")));
    assert_eq!(lab.azure.state().vms.names(), [worker.vm]);
    Ok(())
}

#[tokio::test]
async fn a_node_claim_without_a_provider_id_stops_karpenters_provisioning() -> Result<()> {
    let lab = support::start().await?;
    let held = json!({ "metadata": { "finalizers": ["example.com/hold"] } });
    let frozen = lab.worker("other-froze").unlaunched().claim(held).deleting().create().await?;
    let leaving = lab.worker("other-leave").deleting().create().await?;

    // A whole termination takes Karpenter many rounds, in each of which it could have provisioned.
    lab.karpenter.demand("default", 1);
    lab.until("the other node is gone", async || has_vanished(&lab, &leaving).await).await?;
    assert_eq!(lab.kube.list(Kind::Claim).await?.len(), 1);

    lab.kube.strip_finalizers(Kind::Claim, &frozen.claim).await?;
    provision_until(&lab, "Registered").await.map(drop)
}

#[tokio::test]
async fn karpenters_drain_waits_for_a_pod_disruption_budget() -> Result<()> {
    let lab = support::start().await?;
    let worker = lab.worker("default-drain").deleting().create().await?;
    lab.pod("db", &worker.node).under_budget().create().await?;

    lab.karpenter.start();
    let refused = async || Ok(lab.karpenter.errors().iter().any(|error| error.contains("disruption budget")));
    lab.until("the eviction is refused", refused).await?;
    assert!(lab.azure.state().vms.contains(&worker.vm));

    lab.kube.delete(Kind::DisruptionBudget, "db").await?;
    lab.until("the node is gone", async || has_vanished(&lab, &worker).await).await
}

#[tokio::test]
async fn karpenters_own_timeout_and_collectors_work_when_switched_on() -> Result<()> {
    let lab = support::start().await?;
    let late = lab.worker("other-late1").unregistered().create().await?;
    let evicted = lab.worker("other-evict").without_vm().create().await?;
    lab.worker("other-orphn").without_claim().without_node().create().await?;
    lab.azure.state().nics.insert(Nic::new("aks-other-leak1", names::karpenter_tags(Some("other"))));
    {
        let mut settings = lab.karpenter.settings();
        (settings.registration_timeout, settings.collects_instances) = (Some(Duration::ZERO), Some(Duration::ZERO));
        (settings.collects_nics, settings.collects_claims) = (true, true);
    }

    lab.karpenter.start();

    lab.until_gone(Kind::Claim, &late.claim).await?;
    lab.until_gone(Kind::Claim, &evicted.claim).await?;
    lab.until("Azure is empty", async || Ok(lab.azure.state().inventory().is_empty())).await?;
    assert!(claim_that_is(&lab, "Launched").await?.is_none());
    Ok(())
}

#[tokio::test]
async fn service_accounts_are_held_to_rbac_and_audited_across_a_restart() -> Result<()> {
    let lab = support::start().await?;
    let plane = lab.control_plane();
    lab.kube.within(NAMESPACE).create(Kind::ServiceAccount, json!({ "metadata": { "name": "nobody" } })).await?;
    let kubeconfig = kube::config::Kubeconfig::read_from(plane.service_account_kubeconfig(NAMESPACE, "nobody").await?)?;

    plane.start_api_server().await?;
    let refusal = Refusal::of(Kube::connect(kubeconfig, ClaimVersion::V1).await?.list(Kind::Node).await)?;

    assert_eq!(refusal.code, 403);
    let audited =
        async || Ok(plane.audit_log()?.iter().any(|it| it.user.ends_with(":nobody") && it.resource == "nodes"));
    lab.until("the request is in the audit log", audited).await?;
    assert!(plane.metrics().await?.sum("apiserver_request_total", &[("resource", "nodes")]) > 0.0);
    Ok(())
}
