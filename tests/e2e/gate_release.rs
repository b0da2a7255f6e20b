//! Tests each row of the table of releases in `docs/gate.md`, through the API server.

use std::time::Duration;

use anyhow::Result;
use lab::azure::{Calls, Failure, Fault, NODE_GROUP, Op, Power, Provisioning, SUBSCRIPTION, names};
use lab::cluster::Refusal;
use lab::guard::Registration;
use lab::{Kind, Mode};
use serde_json::json;

use crate::support::{self, assert_mentions, denial, leak_nic};

#[tokio::test]
async fn a_release_is_denied_while_the_vm_exists_in_any_state() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let states = [
        (Provisioning::Creating, Some(Power::Starting), "Creating"),
        (Provisioning::Succeeded, Some(Power::Running), "running"),
        (Provisioning::Succeeded, Some(Power::Deallocated), "deallocated"),
        (Provisioning::Failed, None, "Failed"),
        (Provisioning::Deleting, Some(Power::Stopped), "Deleting"),
        (Provisioning::Migrating, None, "Migrating"),
    ];
    for (index, (provisioning, power, state)) in states.into_iter().enumerate() {
        let worker = lab.worker(&format!("default-stat{index}"));
        let worker = worker.vm(move |vm| (vm.provisioning, vm.power) = (provisioning, power));
        let worker = if index % 2 == 0 { worker.draining() } else { worker }.create().await?;

        let through_status = json!({ "metadata": { "finalizers": null } });
        for attempt in [
            lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await,
            lab.kube.strip_finalizers(Kind::Node, &worker.node).await,
            lab.kube.patch_status(Kind::Node, &worker.node, through_status).await,
        ] {
            assert_mentions(&denial(attempt)?, &["[VmExists]", &worker.vm, state, "kubectl"]);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_denied_release_passes_once_the_vm_is_gone_and_retries_share_one_lookup() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let worker = lab.worker("default-later").draining().create().await?;
    denial(lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await)?;

    lab.azure.state().remove_vm(&worker.vm);

    lab.until("the release passes", async || Ok(lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await.is_ok()))
        .await?;
    assert!(lab.kube.is_gone(Kind::Claim, &worker.claim).await?);
    assert_eq!(
        lab.azure.calls(&Calls::guard()).iter().map(|call| call.status).collect::<Vec<_>>(),
        [Some(200), Some(404)]
    );
    Ok(())
}

#[tokio::test]
async fn either_not_found_code_releases_and_a_leftover_nic_holds_nothing() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    for (claim, code) in [("default-code1", "ResourceNotFound"), ("default-code2", "NotFound")] {
        lab.azure.state().behaviour.not_found_code = code;
        let worker = support::stuck(&lab, claim).await?;
        leak_nic(&lab, claim);

        for (kind, name) in [(Kind::Node, &worker.node), (Kind::Claim, &worker.claim)] {
            assert_eq!(lab.kube.strip_finalizers(kind, name).await?.warnings, [""; 0]);
            assert!(lab.kube.is_gone(kind, name).await?);
        }
    }
    Ok(())
}

#[tokio::test]
async fn without_match_conditions_all_but_launched_releases_pass_without_azure() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.gate()?.install(Registration::Unconditional).await?;
    let finalizers = json!({ "metadata": { "finalizers": ["example.com/other", "karpenter.sh/termination"] } });
    let healthy = lab.worker("default-alive").claim(finalizers).create().await?;
    let bare = lab.worker("default-nopid").unlaunched().deleting();
    let bare = bare
        .node(json!({ "metadata": { "finalizers": ["karpenter.sh/termination"] }, "spec": { "providerID": null } }));
    let bare = bare.create().await?;

    lab.kube.annotate(Kind::Node, &healthy.node, "example.com/note", "hello").await?;
    lab.kube
        .patch(Kind::Claim, &healthy.claim, json!({ "metadata": { "finalizers": ["karpenter.sh/termination"] } }))
        .await?;
    lab.kube.strip_finalizers(Kind::Claim, &bare.claim).await?;
    lab.kube.strip_finalizers(Kind::Node, &bare.node).await?;

    assert!(lab.azure.calls(&Calls::guard()).is_empty());
    denial(lab.kube.strip_finalizers(Kind::Claim, &healthy.claim).await).map(drop)
}

#[tokio::test]
async fn a_provider_id_outside_our_scope_is_released_with_a_warning() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let ours = names::provider_id(&names::vm_id("aks-default-other"));
    let foreign = [
        ours.replace(&NODE_GROUP.to_lowercase(), "another-group"),
        ours.replace(SUBSCRIPTION, "00000000-0000-0000-0000-000000000000"),
        names::provider_id(&format!("{}/virtualMachines/3", names::scale_set_id("aks-system-1-vmss"))),
        "aws:///us-east-1a/i-0123456789".into(),
    ];
    for (index, provider_id) in foreign.iter().enumerate() {
        let worker = lab.worker(&format!("default-else{index}")).provider_id(provider_id).draining().create().await?;
        for (kind, name) in [(Kind::Node, &worker.node), (Kind::Claim, &worker.claim)] {
            assert_mentions(&lab.kube.strip_finalizers(kind, name).await?.warnings.concat(), &["[OutOfScope]"]);
        }
    }
    assert!(lab.azure.calls(&Calls::guard()).is_empty());
    Ok(())
}

#[tokio::test]
async fn a_provider_id_in_another_letter_case_is_still_ours() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let shouted = format!("azure://{}", names::vm_id("aks-default-shout").to_uppercase());
    let worker = lab.worker("default-shout").provider_id(&shouted).create().await?;

    denial(lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await).map(drop)
}

#[tokio::test]
async fn on_unknown_allow_releases_a_node_claim_with_a_warning() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.gate()?.flag("--on-unknown", "allow").install(Registration::Enforcing).await?;
    let worker = lab.worker("default-doubt").deleting().create().await?;
    lab.azure.inject(Calls::guard(), Fault::error(500, "InternalServerError"));

    let warnings = lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await?.warnings;

    assert_mentions(&warnings.concat(), &["[VmUnconfirmed]", &worker.vm, "InternalServerError"]);
    Ok(())
}

#[tokio::test]
async fn a_404_proves_nothing_while_an_unregistered_claims_vm_may_be_yet_to_appear() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.start_gate().await?;
    let no_vm = |claim| lab.worker(claim).unregistered().without_vm().deleting();
    let settled = |claim| no_vm(claim).launched_ago(Duration::from_secs(600));
    let young = no_vm("default-young").create().await?;
    let old = settled("default-older").create().await?;
    let coming = settled("default-comng").mode(Mode::MachineApi).machine(|it| it.provisioning = Provisioning::Creating);
    let failed = settled("default-faild").mode(Mode::MachineApi).machine(|machine| {
        (machine.provisioning, machine.failure) = (Provisioning::Failed, Some(Failure::allocation()));
    });
    let (coming, failed) = (coming.create().await?, failed.create().await?);

    denial(lab.kube.strip_finalizers(Kind::Claim, &young.claim).await)?;
    assert_mentions(
        &denial(lab.kube.strip_finalizers(Kind::Claim, &coming.claim).await)?,
        &["[VmSettling]", "Machine"],
    );
    lab.kube.strip_finalizers(Kind::Claim, &old.claim).await?;
    lab.kube.strip_finalizers(Kind::Claim, &failed.claim).await.map(drop)
}

#[tokio::test]
async fn a_gate_that_waits_on_azure_answers_before_the_api_server_gives_up() -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.gate()?.flag("--azure-timeout", "60s").install(Registration::Enforcing).await?;
    let worker = support::stuck(&lab, "default-hangs").await?;
    lab.azure.inject(Calls::guard().op(Op::GetVm), Fault::Hang);

    // Had the API server given up, this would be its 500 and not the gate's 403.
    assert_mentions(&denial(lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await)?, &["[VmUnconfirmed]"]);
    Ok(())
}

#[tokio::test]
async fn with_the_webhook_down_only_a_launched_claim_is_held() -> Result<()> {
    let lab = support::start().await?;
    let url = lab.start_gate().await?.url;
    let launched = lab.worker("default-launc").draining().create().await?;
    let unlaunched = lab.worker("default-nopid").unlaunched().deleting().create().await?;

    let refusal = Refusal::of(lab.kube.strip_finalizers(Kind::Claim, &launched.claim).await)?;
    assert_mentions(&refusal.message, &["failed calling webhook"]);
    lab.kube.strip_finalizers(Kind::Node, &launched.node).await?;
    lab.kube.strip_finalizers(Kind::Claim, &unlaunched.claim).await?;

    lab.register(&url, Registration::Observing).await?;
    lab.kube.strip_finalizers(Kind::Claim, &launched.claim).await.map(drop)
}
