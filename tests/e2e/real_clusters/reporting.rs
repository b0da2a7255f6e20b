//! What the commands report about an installation, and how they treat wrong clocks and finished pods.

use anyhow::Result;
use jiff::Timestamp;
use lab::azure::{Calls, Fault};
use lab::guard::LEDGER;
use lab::{Heartbeat, Kind, Lab, NAMESPACE};
use serde_json::json;

use crate::support::{self, assert_mentions, minutes, sweep_away};

/// Creates the parts of the chart's CronJob that the commands read.
async fn install_reaper(lab: &Lab, namespace: &str) -> Result<()> {
    let pod =
        json!({ "restartPolicy": "Never", "containers": [{ "name": "reaper", "image": "guard", "args": ["reap"] }] });
    let cron_job = json!({
        "metadata": { "name": "nodeclaim-guard-reaper", "labels": { "app.kubernetes.io/name": "nodeclaim-guard" } },
        "spec": { "schedule": "* * * * *", "jobTemplate": { "spec": { "template": { "spec": pod } } } },
    });
    lab.kube.within(namespace).create(Kind::CronJob, cron_job).await.map(drop)
}

#[tokio::test]
async fn commands_find_an_installation_in_another_namespace_and_obey_its_pause() -> Result<()> {
    let lab = support::start().await?;
    let worker = support::stuck(&lab, "default-stuck").await?;
    lab.kube.create(Kind::Namespace, json!({ "metadata": { "name": "platform" } })).await?;
    install_reaper(&lab, "platform").await?;
    lab.reaper().without_flag("--namespace").flag("--grace", "2h").env("POD_NAMESPACE", "platform").sweep().await?;

    let status = lab.guard(&["status", "-o", "json"]).sweep().await?;
    assert_mentions(&status.finding("stuck-finalizer", &worker.claim)?.message, &["in 1h59m"]);

    lab.kube.within("platform").annotate(Kind::ConfigMap, LEDGER, "nodeclaim-guard/paused", "an upgrade").await?;
    let release = lab.guard(&["release", "--all", "--yes", "--grace=0s"]);
    for release in [release.clone(), release.flag("--namespace", "default")] {
        let output = release.run().await?;
        assert_eq!(output.code, 1, "{output}");
        assert_mentions(&output.stderr, &["an upgrade", "-n platform"]);
    }
    support::sweep_without_effect(&lab, &lab.reaper().without_flag("--namespace")).await.map(drop)
}

#[tokio::test]
async fn after_a_manual_sweep_status_does_not_promise_automatic_clean_up() -> Result<()> {
    let lab = support::start().await?;
    support::stuck(&lab, "default-stuck").await?;
    lab.reaper().flag("--grace", "2h").sweep().await?;
    let status = lab.guard(&["status", "--details"]);

    assert_mentions(&status.run().await?.stdout, &["would release in"]);
    install_reaper(&lab, NAMESPACE).await?;
    assert!(!status.run().await?.stdout.contains("would release in"));
    Ok(())
}

#[tokio::test]
async fn the_history_says_how_many_sweeps_had_full_evidence() -> Result<()> {
    let lab = support::start().await?;
    let refusal = lab.azure.inject(Calls::guard(), Fault::error(403, "AuthorizationFailed"));
    for _ in 0..3 {
        lab.reaper().sweep().await?;
    }
    let history = lab.guard(&["status", "--history"]);
    assert_mentions(&history.run().await?.stdout, &["0 of 3"]);

    refusal.lift();
    lab.reaper().sweep().await?;
    let json = history.flag("-o", "json").run().await?.json()?;
    assert_eq!((&json["sweeps"], &json["completeSweeps"]), (&json!(4), &json!(1)));
    Ok(())
}

#[tokio::test]
async fn a_finished_pod_blocks_no_drain_whatever_protects_it() -> Result<()> {
    let lab = support::start().await?;
    let worker = lab.worker("default-idles").draining().create().await?;
    lab.pod("job", &worker.node).do_not_disrupt().under_budget().finished().create().await?;

    assert!(lab.reaper().sweep().await?.found_by("blocked-drain").is_empty());
    sweep_away(&lab, &lab.reaper(), &[&worker]).await.map(drop)
}

#[tokio::test]
async fn a_heartbeat_or_a_reaper_lease_that_is_dated_hours_ahead_is_not_believed() -> Result<()> {
    let lab = support::start().await?;
    let worker = lab.worker("default-stuck").without_vm().heartbeat(Heartbeat::Dead).draining().create().await?;
    let ahead = format!("{:.6}", Timestamp::now() + minutes(300));
    lab.kube
        .within("kube-node-lease")
        .patch(Kind::Lease, &worker.node, json!({ "spec": { "renewTime": ahead } }))
        .await?;
    let spec = json!({ "holderIdentity": "gone", "renewTime": ahead, "leaseDurationSeconds": 15 });
    let lease = json!({ "metadata": { "name": "nodeclaim-guard-reaper" }, "spec": spec });
    lab.kube.within(NAMESPACE).create(Kind::Lease, lease).await?;

    sweep_away(&lab, &lab.reaper(), &[&worker]).await.map(drop)
}

#[tokio::test]
async fn a_misspelt_node_pool_gets_the_nearest_name() -> Result<()> {
    let lab = support::start().await?;
    lab.kube.create_node_pool("batch").await?;
    let warnings =
        async |pool| anyhow::Ok(lab.guard(&["status", "--pool", pool, "-o", "json"]).sweep().await?.warnings);

    assert_mentions(&warnings("bacth").await?.concat(), &["bacth", "batch"]);
    assert!(warnings("batch").await?.is_empty());
    Ok(())
}
