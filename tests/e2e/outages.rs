//! An error never means that a VM is gone.
//! Whatever goes wrong with Azure, nothing is deleted and no launched NodeClaim is released.

use anyhow::Result;
use lab::Kind;
use lab::azure::{Calls, Fault};
use lab::guard::Registration;

use crate::support::{self, assert_mentions, azure_deletes, denial, failed_create, orphan, stuck, sweep_away};

/// `code` is the reason code, or Azure's code, that the sweep must report.
async fn nothing_happens_during(fault: Fault, code: &str) -> Result<()> {
    let lab = support::start().await?;
    let _gate = lab.gate()?.flag("--azure-timeout", "2s").install(Registration::Enforcing).await?;
    let (stuck, failed) = (stuck(&lab, "default-stuck").await?, failed_create(&lab, "default-faild").await?);
    let orphan = orphan(&lab, "default-orphn").await?;
    let unlaunched = lab.worker("default-nopid").unlaunched().deleting().create().await?;
    // Each finding has been seen once, so the next sweep would act on it.
    assert_eq!(lab.reaper().sweep().await?.code, 0);

    let outage = lab.azure.inject(Calls::guard(), fault);
    let reaper = lab.reaper().flag("--azure-timeout", "1s");
    let sweep = reaper.sweep().await?;
    assert!(sweep.code == 1 && !sweep.complete, "{sweep:#?}");
    sweep.ensure_code(code)?;
    reaper
        .sweep_until("the NodeClaim that needs no proof is released", async |_| {
            lab.kube.is_gone(Kind::Claim, &unlaunched.claim).await
        })
        .await?;

    assert_mentions(
        &denial(lab.kube.strip_finalizers(Kind::Claim, &stuck.claim).await)?,
        &[&stuck.vm, "[VmUnconfirmed]"],
    );
    assert_mentions(&lab.kube.strip_finalizers(Kind::Node, &stuck.node).await?.warnings.concat(), &["[VmUnconfirmed]"]);
    assert!(lab.kube.is_live(Kind::Claim, &failed.claim).await? && lab.kube.exists(Kind::Claim, &stuck.claim).await?);
    assert!(azure_deletes(&lab).is_empty());

    outage.lift();
    sweep_away(&lab, &lab.reaper(), &[&stuck, &failed, &orphan]).await.map(drop)
}

#[tokio::test]
async fn nothing_happens_while_azure_answers_403() -> Result<()> {
    nothing_happens_during(Fault::error(403, "AuthorizationFailed"), "AuthorizationFailed").await
}

#[tokio::test]
async fn nothing_happens_while_azure_answers_429() -> Result<()> {
    nothing_happens_during(Fault::throttled(2), "Throttled").await
}

#[tokio::test]
async fn nothing_happens_while_azure_answers_500() -> Result<()> {
    nothing_happens_during(Fault::error(500, "InternalServerError"), "InternalServerError").await
}

#[tokio::test]
async fn nothing_happens_while_a_proxy_answers_404_in_html() -> Result<()> {
    nothing_happens_during(Fault::html(404), "UnreadableResponse").await
}

#[tokio::test]
async fn nothing_happens_while_azure_cannot_find_the_resource_group() -> Result<()> {
    nothing_happens_during(Fault::error(404, "ResourceGroupNotFound"), "ResourceGroupNotFound").await
}

#[tokio::test]
async fn nothing_happens_while_azure_does_not_answer() -> Result<()> {
    nothing_happens_during(Fault::Hang, "Timeout").await
}
