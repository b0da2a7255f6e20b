use anyhow::Result;
use lab::azure::{Calls, Fault, Op, Vm, names};
use lab::guard::LEDGER;
use lab::{Kind, NAMESPACE, terminal};

use super::*;
use crate::support::{self, assert_mentions};

/// The reason code of each object that was not released.
fn staying(output: &lab::process::Output) -> Result<Vec<serde_json::Value>> {
    Ok(output.json()?["staying"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| it["reasonCode"].clone())
        .collect::<Vec<_>>())
}

#[tokio::test]
async fn it_asks_on_a_terminal_and_refuses_to_ask_without_one() -> Result<()> {
    let lab = support::start().await?;
    let worker = support::stuck(&lab, "default-stuck").await?;
    let release = laptop(&lab, &["release", "--all", "--grace=0s"]);

    let unasked = release.run().await?;
    assert_eq!(unasked.code, 2);
    assert_mentions(&unasked.stderr, &["[InvalidUsage]", "--yes"]);
    let declined = terminal::run(release.command()?, "\n").await?;
    assert_eq!(declined.code, 1);
    assert_mentions(&declined.stdout, &["nodeclaim/default-stuck", "[y/N]", "[Cancelled]"]);
    assert!(lab.kube.exists(Kind::Claim, &worker.claim).await?);

    assert_mentions(&terminal::run(release.command()?, " Y\n").await?.success()?.stdout, &["1/1", "Released 1 of 1"]);
    assert!(support::has_vanished(&lab, &worker).await?);
    Ok(())
}

#[tokio::test]
async fn it_needs_nothing_installed_and_releases_only_what_is_named() -> Result<()> {
    let lab = support::start().await?;
    let by_claim = stuck(&lab, "default-stuc1").await?;
    let by_node = support::stuck(&lab, "default-stuc2").await?;
    let unnamed = stuck(&lab, "default-stuc3").await?;

    let names = ["DEFAULT-STUC1 ", &format!("node/{}", by_node.node)];
    let release = laptop(&lab, &["release", "--yes", "--grace=0s", "--namespace=absent", "-o", "json"]).args(names);
    let json = release.run().await?.success()?.json()?;

    let released: Vec<_> = json["released"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap()).collect();
    assert_eq!(released, [&by_claim.claim, &by_node.claim, &by_node.node]);
    assert!(support::has_vanished(&lab, &by_claim).await? && support::has_vanished(&lab, &by_node).await?);
    assert!(lab.kube.exists(Kind::Claim, &unnamed.claim).await?);
    assert_eq!(
        lab.kube.list(Kind::Event).await?.iter().filter(|event| event.text("/reason") == "StuckFinalizer").count(),
        2
    );
    Ok(())
}

#[tokio::test]
async fn it_obeys_the_pause_on_a_ledger_that_it_cannot_parse_and_says_when_it_may_not_read_it() -> Result<()> {
    let lab = support::start().await?;
    stuck(&lab, "default-stuck").await?;
    let metadata = serde_json::json!({ "name": LEDGER, "annotations": { "nodeclaim-guard/paused": "an upgrade" } });
    let newer = serde_json::json!({ "metadata": metadata, "data": { "ledger.json": r#"{"format": 99}"# } });
    lab.kube.within(NAMESPACE).create(Kind::ConfigMap, newer).await?;
    let release = laptop(&lab, &["release", "--all", "--grace=0s"]);

    assert_mentions(&release.clone().args(["--yes"]).run().await?.stderr, &["[Paused]", "an upgrade"]);
    let unsure = release.args(["--dry-run", "-o", "json"]).kubeconfig(super::status::reader(&lab).await?);
    unsure.sweep().await?.ensure_code("AccessDenied")
}

#[tokio::test]
async fn it_gives_the_reason_for_each_object_that_it_does_not_release() -> Result<()> {
    let lab = support::start().await?;
    seed_incidents(&lab, [1, 1, 1]).await?;
    lab.worker("default-beats").without_vm().heartbeat(Heartbeat::Live).draining().create().await?;
    lab.worker("default-young").unregistered().without_vm().deleting().create().await?;
    let kept = stuck(&lab, "default-keptk").await?;
    lab.kube.annotate(Kind::Claim, &kept.claim, "nodeclaim-guard/keep", "forensics").await?;

    let dry_run = laptop(&lab, &["release", "--all", "--dry-run"]).env("COLUMNS", "80").run().await?.success()?;
    assert_output("release_dry_run", &dry_run.stdout);

    let named = laptop(&lab, &["release", "--yes", "-o", "json", "default-works", "default-b0000"]).run().await?;
    assert_eq!((named.code, staying(&named)?), (1, vec!["PodDisruptionBudgetBlocks".into(), "NotDeleting".into()]));
    let typo = laptop(&lab, &["release", "--yes", "--grace=0s", "default-s0000", "default-s000o"]).run().await?;
    assert_eq!(typo.code, 2);
    assert_mentions(&typo.stderr, &["[NotFound]", "nodeclaim/default-s0000"]);
    assert_eq!(lab.kube.list(Kind::Claim).await?.len(), 8);
    Ok(())
}

#[tokio::test]
async fn a_vm_that_is_back_at_the_confirmation_keeps_its_node_claim() -> Result<()> {
    let lab = support::start().await?;
    let worker = stuck(&lab, "default-stuck").await?;
    let confirmation = lab.azure.inject(Calls::guard().op(Op::GetVm).after(1), Fault::Hang);

    let mut release = laptop(&lab, &["release", "--yes", "--grace=0s", "-o", "json", &worker.claim]).spawn()?;
    confirmation.reached().await?;
    lab.azure.state().add_vm(Vm::new(&worker.vm, names::karpenter_tags(Some("default"))));
    confirmation.lift();

    let output = release.wait().await?;
    assert_eq!((output.code, staying(&output)?), (1, vec!["VmUnconfirmed".into()]));
    assert!(lab.kube.get(Kind::Claim, &worker.claim).await?.has_karpenter_finalizer());
    Ok(())
}

#[tokio::test]
async fn it_releases_nothing_while_azure_cannot_answer_or_the_reaper_is_paused() -> Result<()> {
    let lab = support::start().await?;
    let worker = stuck(&lab, "default-stuck").await?;
    let release = laptop(&lab, &["release", "--all", "--yes", "--grace=0s"]);

    let outage = lab.azure.inject(Calls::guard(), Fault::error(404, "ResourceGroupNotFound"));
    let unproven = release.clone().args(["-o", "json"]).run().await?;
    assert_eq!((unproven.code, staying(&unproven)?), (1, vec!["VmUnconfirmed".into()]));
    lab::guard::Sweep::parse(unproven)?.ensure_code("ResourceGroupNotFound")?;
    outage.lift();

    lab.reaper().flag("--mode", "observe").sweep().await?;
    lab.kube.within(NAMESPACE).annotate(Kind::ConfigMap, LEDGER, "nodeclaim-guard/paused", "incident 7").await?;
    let paused = release.run().await?;
    assert_eq!(paused.code, 1);
    assert_mentions(&paused.stderr, &["[Paused]", "incident 7", "nodeclaim-guard/paused-"]);
    assert!(lab.kube.exists(Kind::Claim, &worker.claim).await?);
    Ok(())
}
