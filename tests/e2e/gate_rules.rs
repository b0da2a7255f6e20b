//! The gate's other behaviour: changes of identity, the override, observe mode and shutdown.

use anyhow::Result;
use lab::azure::{Calls, Fault, Op};
use lab::cluster::MACHINE_ANNOTATION;
use lab::guard::{OVERRIDE, Registration};
use lab::process::Signal;
use lab::{Kind, Mode};
use serde_json::{Value, json};

use crate::support::{self, assert_mentions, denial};

fn overridden_release(reason: &str) -> Value {
    json!({ "metadata": { "finalizers": null, "annotations": { OVERRIDE: reason } } })
}

#[tokio::test]
async fn a_launched_node_claims_identity_may_be_neither_changed_nor_removed() -> Result<()> {
    let lab = support::builder().mode(Mode::MachineApi).start().await?;
    let _gate = lab.start_gate().await?;
    let worker = lab.worker("default-ident").create().await?;
    let machine = lab.kube.get(Kind::Claim, &worker.claim).await?.annotation(MACHINE_ANNOTATION).unwrap().to_owned();
    let changes = |value: &str| [json!(null), json!(""), json!(value.to_uppercase()), json!(format!("{value}2"))];

    for id in changes(&worker.provider_id) {
        let changed =
            lab.kube.patch_status(Kind::Claim, &worker.claim, json!({ "status": { "providerID": id } })).await;
        assert_mentions(&denial(changed)?, &["[IdentityChanged]", "providerID"]);
    }
    for id in changes(&machine) {
        let patch = json!({ "metadata": { "annotations": { MACHINE_ANNOTATION: id } } });
        assert_mentions(&denial(lab.kube.patch(Kind::Claim, &worker.claim, patch).await)?, &[MACHINE_ANNOTATION]);
    }
    assert!(lab.azure.calls(&Calls::guard()).is_empty());

    lab.kube.annotate(Kind::Claim, &worker.claim, OVERRIDE, "moving it by hand").await?;
    lab.kube.patch_status(Kind::Claim, &worker.claim, json!({ "status": { "providerID": null } })).await.map(drop)
}

#[tokio::test]
async fn an_override_switches_the_gate_off_and_is_recorded_with_who_and_why() -> Result<()> {
    let lab = support::start().await?;
    let gate = lab.start_gate().await?;
    let worker = lab.worker("default-force").draining().create().await?;
    denial(lab.kube.patch(Kind::Claim, &worker.claim, overridden_release("  ")).await)?;

    let alice = lab.control_plane().kubeconfig("alice", Some(lab::control_plane::ADMINS))?;
    let alice = lab::Kube::connect(kube::config::Kubeconfig::read_from(alice)?, lab.kube.claim_version()).await?;
    for (kind, name) in [(Kind::Claim, &worker.claim), (Kind::Node, &worker.node)] {
        assert_mentions(
            &alice.patch(kind, name, overridden_release("ticket 42")).await?.warnings.concat(),
            &["ticket 42"],
        );
        assert!(lab.kube.is_gone(kind, name).await?);
    }

    assert_mentions(&gate.process.log().stderr(), &["alice", "ticket 42"]);
    assert_eq!(gate.metrics().await?.sum("nodeclaim_guard_gate_verdicts_total", &[("reason", "override")]), 2.0);
    lab.until("the audit log has the reason", async || {
        let log = lab.control_plane().audit_log()?;
        Ok(log.iter().any(|it| it.user == "alice" && it.annotations.values().any(|note| note.contains("ticket 42"))))
    })
    .await
}

#[tokio::test]
async fn an_override_works_while_the_webhook_is_down() -> Result<()> {
    let lab = support::start().await?;
    drop(lab.start_gate().await?);
    let worker = lab.worker("default-force").deleting().create().await?;
    assert!(lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await.is_err());

    lab.kube.patch(Kind::Claim, &worker.claim, overridden_release("the guard is down")).await?;

    assert!(lab.kube.is_gone(Kind::Claim, &worker.claim).await?);
    Ok(())
}

#[tokio::test]
async fn observe_mode_is_the_default_and_turns_each_denial_into_a_warning() -> Result<()> {
    let lab = support::start().await?;
    let gate = lab.gate()?.without_flag("--mode").install(Registration::Observing).await?;
    let worker = lab.worker("default-watch").create().await?;

    let release = lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await?;
    let change = lab.kube.patch_status(Kind::Claim, &worker.claim, json!({ "status": { "providerID": null } })).await?;

    assert_mentions(&release.warnings.concat(), &[&worker.vm, "running"]);
    assert_mentions(&change.warnings.concat(), &["[IdentityChanged]", "providerID"]);
    assert_eq!(gate.metrics().await?.sum("nodeclaim_guard_gate_verdicts_total", &[("verdict", "would_deny")]), 2.0);
    Ok(())
}

#[tokio::test]
async fn after_sigterm_the_gate_is_unready_and_finishes_the_review_under_way() -> Result<()> {
    let lab = support::start().await?;
    let mut gate = lab.start_gate().await?;
    let worker = support::stuck(&lab, "default-final").await?;
    let lookup = lab.azure.inject(Calls::guard().op(Op::GetVm), Fault::Hang);

    let shut_down = async {
        lookup.reached().await?;
        gate.process.signal(Signal::TERM)?;
        lab.until("the gate is not ready", async || Ok(!gate.is_ready().await)).await?;
        lookup.lift();
        gate.process.wait().await?.success()
    };
    tokio::try_join!(lab.kube.strip_finalizers(Kind::Claim, &worker.claim), shut_down)?;

    assert!(lab.kube.is_gone(Kind::Claim, &worker.claim).await?);
    Ok(())
}

#[tokio::test]
async fn the_gate_takes_new_reviews_during_its_shutdown_delay() -> Result<()> {
    let lab = support::start().await?;
    let mut gate = lab.gate()?.flag("--shutdown-delay", "2m").serve().await?;
    gate.process.signal(Signal::TERM)?;
    lab.until("the gate is not ready", async || Ok(!gate.is_ready().await)).await?;

    lab.register(&gate.url, Registration::Enforcing).await?;
    let worker = lab.worker("default-alive").create().await?;

    denial(lab.kube.strip_finalizers(Kind::Claim, &worker.claim).await).map(drop)
}
