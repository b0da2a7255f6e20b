//! A ledger that is lost, damaged or from a later version delays actions, and never causes one.

use anyhow::Result;
use lab::guard::LEDGER;
use lab::{Kind, Lab, NAMESPACE, Worker};
use serde_json::{Value, json};

use crate::support::{self, assert_mentions, stuck, sweep_away};

/// A NodeClaim that the next enforcing sweep would release.
async fn due(lab: &Lab) -> Result<Worker> {
    let worker = stuck(lab, "default-stuck").await?;
    let observer = lab.reaper().flag("--mode", "observe");
    observer.sweep_until("it is due", async |sweep| Ok(sweep.has("stuck-finalizer", &worker.claim, "due"))).await?;
    Ok(worker)
}

async fn read(lab: &Lab) -> Result<String> {
    Ok(lab.kube.within(NAMESPACE).get(Kind::ConfigMap, LEDGER).await?.text("/data/ledger.json").into())
}

async fn write(lab: &Lab, ledger: &str) -> Result<()> {
    lab.kube
        .within(NAMESPACE)
        .patch(Kind::ConfigMap, LEDGER, json!({ "data": { "ledger.json": ledger } }))
        .await
        .map(drop)
}

#[tokio::test]
async fn a_lost_ledger_starts_the_graces_again() -> Result<()> {
    let lab = support::start().await?;
    let worker = due(&lab).await?;

    lab.kube.within(NAMESPACE).delete(Kind::ConfigMap, LEDGER).await?;

    assert!(lab.reaper().sweep().await?.has("stuck-finalizer", &worker.claim, "waiting"));
    sweep_away(&lab, &lab.reaper(), &[&worker]).await.map(drop)
}

#[tokio::test]
async fn a_damaged_ledger_is_set_aside_and_the_grace_periods_start_again() -> Result<()> {
    let lab = support::start().await?;
    let worker = due(&lab).await?;
    let whole = read(&lab).await?;
    let damaged = &whole[..whole.len() / 2];

    write(&lab, damaged).await?;

    let sweep = lab.reaper().sweep().await?;
    assert!(sweep.has("stuck-finalizer", &worker.claim, "waiting"), "{sweep:#?}");
    assert_mentions(&[sweep.warnings, sweep.errors].concat().concat(), &["nodeclaim-guard-ledger-damaged"]);
    let saved = lab.kube.within(NAMESPACE).get(Kind::ConfigMap, "nodeclaim-guard-ledger-damaged").await?;
    assert!(saved["data"].as_object().is_some_and(|data| data.values().any(|copy| copy == damaged)), "{saved:?}");
    sweep_away(&lab, &lab.reaper(), &[&worker]).await.map(drop)
}

#[tokio::test]
async fn a_ledger_of_a_newer_format_is_left_as_it_is() -> Result<()> {
    let lab = support::start().await?;
    let worker = due(&lab).await?;
    let mut newer: Value = serde_json::from_str(&read(&lab).await?)?;
    assert_eq!(newer["format"], 1);
    newer["format"] = 2.into();
    write(&lab, &newer.to_string()).await?;

    let output = lab.reaper().run().await?;

    assert_ne!(output.code, 0, "{output}");
    assert_mentions(&output.stderr, &["[LedgerTooNew]"]);
    assert_eq!(read(&lab).await?, newer.to_string());
    assert!(lab.kube.exists(Kind::Claim, &worker.claim).await?);
    Ok(())
}
