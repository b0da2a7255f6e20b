//! NodePools that get no nodes.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use lab::azure::{Calls, Vm, names};
use lab::karpenter::LEASE;
use lab::{Kind, Lab};
use serde_json::{Value, json};

use super::{assert_quiet, condition, diagnosed, event, start, status, text};
use crate::support::{assert_mentions, minutes, sweep_without_effect};

const QUOTA: &str = "creating nodeclaim, insufficient capacity, regional on-demand vCPU quota limit has been reached";

async fn pool(lab: &Lab, name: &str, spec: Value, status: Value) -> Result<()> {
    lab.kube.create_node_pool_with(name, spec).await?;
    lab.kube.patch_status(Kind::NodePool, name, json!({ "status": status })).await.map(drop)
}

fn sdk_text(code: &str, message: &str) -> String {
    let (dashes, body) = ("-".repeat(80), json!({ "error": { "code": code, "message": message } }));
    let url = format!("https://management.azure.com{}", names::nic_id("aks-default-s7b3n"));
    format!("PUT {url}\n{dashes}\nRESPONSE 400: 400 Bad Request\nERROR CODE: {code}\n{dashes}\n{body:#}")
        .chars()
        .take(1200)
        .collect()
}

#[tokio::test]
async fn healthy_states_stay_quiet_and_cost_no_further_call_to_azure() -> Result<()> {
    let lab = start().await?;
    event(&lab, ("NodeClaim", "default-gone1"), ("InsufficientCapacityError", QUOTA), minutes(50)).await?;
    lab.worker("default-later").launched_ago(minutes(45)).create().await?;
    pool(&lab, "full", json!({ "limits": { "cpu": 32 } }), json!({ "resources": { "cpu": "32" } })).await?;
    let unknown = condition("NodeRegistrationHealthy", "Unknown", ("AwaitingReconciliation", ""), minutes(600));
    pool(&lab, "unused", json!({}), json!({ "conditions": [unknown] })).await?;
    assert_quiet(&lab).await?;
    // These are the lists of VMs, NICs and disks.
    assert_eq!(lab.azure.calls(&Calls::guard()).len(), 3);

    lab.worker("default-young").unregistered().launched_ago(Duration::from_secs(40)).create().await?;
    lab.pod("young", "").pending_for(Duration::from_secs(40), "default").create().await?;
    lab.pod("gated", "")
        .pending_for(minutes(90), "default")
        .with(json!({ "spec": { "schedulingGates": [{ "name": "queue" }] } }))
        .create()
        .await?;
    lab.worker("default-going").draining().create().await?;
    lab.worker("default-wentt").draining().without_vm().create().await?;
    assert_quiet(&lab).await?;
    let screen = text(&lab, &["status"]).await?;
    assert!(!screen.contains("stalled-termination") && !screen.contains("stuck-finalizer"), "{screen}");
    let report = status(&lab).sweep().await?;
    report
        .finding("stalled-termination", "default-going")
        .and(report.finding("stuck-finalizer", "default-wentt"))
        .map(drop)
}

#[tokio::test]
async fn node_claims_that_fail_and_vanish_are_counted_and_explained() -> Result<()> {
    let lab = start().await?;
    pool(&lab, "inference", json!({ "replicas": 2 }), json!({})).await?;
    for number in 0..20 {
        let claim = format!("inference-bh2{number:02}");
        let message = format!("NodeClaim {claim} event: {QUOTA} \x1b[2J");
        event(&lab, ("NodeClaim", &claim), ("InsufficientCapacityError", &message), Duration::from_secs(45 * number))
            .await?;
    }

    let cause = diagnosed(&lab, "QuotaExceeded", &["inference", "20 ", "quota", "explain nodepool/inference"]).await?;

    assert_eq!(
        (cause.kind.as_str(), cause.node_pool.as_deref(), cause.pending_pods),
        ("NodePool", Some("inference"), 0)
    );
    assert!(cause.since < Timestamp::now() - minutes(14));
    for name in ["nodepool/inference", "NodePools.karpenter.sh/Inference", "inference"] {
        let explained = text(&lab, &["explain", name]).await?;
        assert_mentions(&explained, &["[QuotaExceeded]", "InsufficientCapacityError", "az vm list-usage"]);
        assert!(!explained.contains('\x1b'));
    }
    let gone = lab.guard(&["explain", "inference-bh200"]).run().await?;
    assert!(gone.code == 2 && gone.stderr.contains("quota"), "{gone}");
    assert_mentions(
        &lab.guard(&["explain", "nodepool/inferense"]).run().await?.stderr,
        &["[NotFound]", "nodepool/inference"],
    );
    for (wanted, code) in
        [("any", 4), ("quota-exceeded", 4), ("orphan-vm,QuotaExceeded", 4), ("SubnetFull", 0), ("quota", 2)]
    {
        assert_eq!(lab.guard(&["status", "--fail-on", wanted]).run().await?.code, code, "{wanted}");
    }
    assert!(status(&lab).flag("--pool", "default").sweep().await?.diagnoses.is_empty());
    Ok(())
}

#[tokio::test]
async fn nodes_that_never_register() -> Result<()> {
    let lab = start().await?;
    let failed =
        condition("NodeRegistrationHealthy", "False", ("RegistrationFailed", "Failed to register node"), minutes(120));
    pool(&lab, "batch", json!({}), json!({ "conditions": [failed] })).await?;
    lab.worker("batch-k2x8p").unregistered().launched_ago(minutes(4)).create().await?;
    lab.pod("job", "").pending_for(minutes(180), "batch").create().await?;

    assert_eq!(diagnosed(&lab, "NodesNotRegistering", &["1 pod", "3h", "batch", "register"]).await?.pending_pods, 1);
    sweep_without_effect(&lab, &lab.reaper()).await.map(drop)
}

#[tokio::test]
async fn a_node_class_that_is_not_ready_shows_azures_code() -> Result<()> {
    let lab = start().await?;
    let unhealthy = |kind| condition(kind, "False", ("UnhealthyDependents", "SubnetsReady=False"), minutes(30));
    let spec = json!({ "template": { "spec": { "nodeClassRef": { "name": "private-net" } } } });
    pool(&lab, "payments", spec, json!({ "conditions": [unhealthy("Ready"), unhealthy("NodeClassReady")] })).await?;
    let action = "Microsoft.Network/virtualNetworks/subnets/read";
    let refusal =
        format!("It does not have authorization to perform action '{action}' over scope '/subscriptions/hub'.");
    let message = format!("unknown error getting subnet: {}", sdk_text("AuthorizationFailed", &refusal));
    let conditions =
        [unhealthy("Ready"), condition("SubnetsReady", "False", ("SubnetUnknownError", &message), minutes(30))];
    lab.kube.create(Kind::NodeClass, json!({ "metadata": { "name": "private-net" }, "spec": {} })).await?;
    lab.kube.patch_status(Kind::NodeClass, "private-net", json!({ "status": { "conditions": conditions } })).await?;
    lab.pod("api", "").pending_for(minutes(10), "payments").create().await?;

    let facts = ["payments", "private-net", "AuthorizationFailed", action, "/subscriptions/hub"];
    assert_eq!(diagnosed(&lab, "NodeClassNotReady", &facts).await?.azure_code.as_deref(), Some("AuthorizationFailed"));
    for name in ["pod/default/api", "pod/api", "default/api", "api"] {
        assert_mentions(
            &text(&lab, &["explain", name]).await?,
            &["Pod default/api", "AKSNodeClass private-net", action],
        );
    }

    lab.kube.create(Kind::Namespace, json!({ "metadata": { "name": "other" } })).await?;
    let twin = json!({ "metadata": { "name": "api" }, "spec": { "containers": [{ "name": "app", "image": "app" }] } });
    lab.kube.within("other").create(Kind::Pod, twin).await?;
    let ambiguous = lab.guard(&["explain", "pod/api"]).run().await?;
    assert!(ambiguous.code == 2 && ambiguous.stderr.contains("pod/other/api"), "{ambiguous}");
    let other = lab.guard(&["explain", "pod/other/api", "-o", "json"]).sweep().await?;
    assert!(other.code == 0 && other.diagnoses.is_empty(), "{other:#?}");
    Ok(())
}

#[tokio::test]
async fn a_limit_that_is_not_reached_can_still_be_the_cause() -> Result<()> {
    let lab = start().await?;
    let size = json!({ "key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["Standard_D32s_v5"] });
    let spec = json!({ "limits": { "cpu": 40 }, "template": { "spec": { "requirements": [size] } } });
    pool(&lab, "builds", spec, json!({ "resources": { "cpu": "32" } })).await?;
    let refusal = "Failed to schedule pod, all available instance types exceed limits for nodepool (NodePool=builds); \
                   incompatible requirements, key karpenter.sh/nodepool";
    for pod in ["build-1", "build-2", "build-3"] {
        lab.pod(pod, "").pending_for(minutes(35), "builds").create().await?;
        event(&lab, ("Pod", pod), ("FailedScheduling", refusal), minutes(1)).await?;
    }

    assert_eq!(diagnosed(&lab, "NodePoolAtLimit", &["3 pods", "builds", "32 of 40"]).await?.pending_pods, 3);
    Ok(())
}

#[tokio::test]
async fn a_full_subnet_is_named_and_nothing_advises_a_new_node_claim() -> Result<()> {
    let lab = start().await?;
    let subnet =
        format!("{}/providers/Microsoft.Network/virtualNetworks/hub/subnets/nodes-east", names::group_id("net"));
    let message = sdk_text("SubnetIsFull", &format!("Subnet {subnet} is full. {}", "And more. ".repeat(200)));
    lab.worker("default-s7b3n").unlaunched().launched_ago(minutes(3)).create().await?;
    let conditions = [condition("Launched", "Unknown", ("CreateInstanceFailed", &message), minutes(3))];
    lab.kube.patch_status(Kind::Claim, "default-s7b3n", json!({ "status": { "conditions": conditions } })).await?;

    diagnosed(&lab, "SubnetFull", &["SubnetIsFull", "nodes-east", "frozen"]).await?;

    let (json, explained) =
        (text(&lab, &["status", "-o", "json"]).await?, text(&lab, &["explain", "default-s7b3n"]).await?);
    assert!(!json.contains("delete nodeclaim") && !explained.contains("delete nodeclaim"), "{json}{explained}");
    assert_mentions(&explained, &["VM: not created", "[SubnetFull]"]);
    sweep_without_effect(&lab, &lab.reaper()).await.map(drop)
}

#[tokio::test]
async fn a_failed_bootstrap_shows_its_exit_code_and_outlasts_its_node_claim() -> Result<()> {
    let lab = start().await?;
    let message =
        format!("Enable failed: command terminated with exit status=211\n[stdout]\n{}", "+ apt-get\n".repeat(900));
    let extension = json!({ "name": "cse-agent-karpenter", "statuses": [{ "level": "Error", "message": message }] });
    let fails =
        move |vm: &mut Vm| vm.patch = json!({ "properties": { "instanceView": { "extensions": [extension] } } });
    let failed = lab.worker("default-b00ts").unregistered().launched_ago(minutes(7)).vm(fails).create().await?;
    lab.pod("web", "").pending_for(minutes(8), "default").create().await?;

    diagnosed(&lab, "BootstrapFailed", &["211", "registry"]).await?;
    assert_mentions(&text(&lab, &["explain", &failed.claim]).await?, &["[BootstrapFailed]", "status=211"]);

    lab.kube.strip_finalizers(Kind::Claim, &failed.claim).await?;
    lab.kube.delete(Kind::Claim, &failed.claim).await?;
    lab.azure.state().remove_vm(&failed.vm);
    lab.worker("default-again").unregistered().create().await?;
    lab.reaper().sweep().await?.only_diagnosis("BootstrapFailed")?;
    let (gate, labels) = (lab.start_gate().await?, [("nodepool", "default"), ("reason", "BootstrapFailed")]);
    let exported = async || Ok(gate.metrics().await?.sum("nodeclaim_guard_reaper_diagnoses", &labels) == 1.0);
    lab.until("the diagnosis is exported", exported).await?;
    assert_eq!(gate.metrics().await?.sum("nodeclaim_guard_reaper_pending_pods", &labels), 1.0);
    Ok(())
}

#[tokio::test]
async fn karpenter_is_down_only_if_something_waits_and_watch_shows_each_change() -> Result<()> {
    let lab = start().await?;
    let spec = json!({ "holderIdentity": "", "renewTime": format!("{:.6}", Timestamp::now() - minutes(30)) });
    lab.kube.within("kube-system").create(Kind::Lease, json!({ "metadata": { "name": LEASE }, "spec": spec })).await?;
    assert_quiet(&lab).await?;
    let mut watch = status(&lab).args(["--watch"]).spawn()?;
    watch.wait_until("it has answered", async |log| log.stdout().lines().count() == 1).await?;

    lab.pod("web", "").pending_for(minutes(2), "default").create().await?;
    watch.wait_until("it shows the cause", async |log| log.stdout().contains("KarpenterNotRunning")).await?;
    // One call of each list for `status`, and one for all of `--watch`.
    assert_eq!(lab.azure.calls(&Calls::guard()).len(), 6);
    diagnosed(&lab, "KarpenterNotRunning", &["1 pod", "kube-system/karpenter-leader-election", "30m"]).await?;

    lab.kube.delete(Kind::Pod, "web").await?;
    watch.wait_until("it has shown the end", async |log| log.stdout().lines().count() == 3).await?;
    watch.signal(lab::process::Signal::INT)?;
    assert_mentions(watch.wait().await?.success()?.stdout.lines().last().unwrap_or_default(), &[r#""diagnoses":[]"#]);
    Ok(())
}
