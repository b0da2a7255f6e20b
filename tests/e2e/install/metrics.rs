//! Checks that real scrapes have the metrics that the alerts and the dashboard use.

use std::collections::BTreeSet;

use anyhow::Result;
use lab::Metrics;
use serde_json::json;

use super::certificates::ensure_the_gate_answers;
use super::pod::Pod;
use super::release::{REAPER_NAME, Release};
use crate::support;

const ALERTS: &str = include_str!("../../../manifests/chart/files/alerts.yaml");
const DASHBOARD: &str = include_str!("../../../manifests/chart/files/dashboard.json");
const PREFIX: &str = "nodeclaim_guard_";

/// Each metric that `queries` names, alone and with each label value that they select it by.
fn selections(queries: &str) -> BTreeSet<(String, Option<String>)> {
    let mut found = BTreeSet::new();
    for query in queries.replace("\\\"", "\"").split(PREFIX).skip(1) {
        let (name, rest) =
            query.split_at(query.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(query.len()));
        let matchers = rest.strip_prefix('{').and_then(|rest| rest.split('}').next()).unwrap_or_default();
        let matchers = matchers.split(',').filter_map(|matcher| matcher.trim().split_once('='));
        found.insert((format!("{PREFIX}{name}"), None));
        for (label, values) in matchers.filter(|(label, _)| *label != "cluster") {
            let values = values.trim_matches(['~', '"']).split('|');
            found.extend(values.map(|value| (format!("{PREFIX}{name}"), Some(format!("{label}=\"{value}\"")))));
        }
    }
    found
}

/// The pods that serve the reaper's metrics, by position, with their scrapes.
async fn serving_reaper_metrics(pods: &[Pod]) -> Result<Vec<(usize, Metrics)>> {
    let scrapes = futures::future::try_join_all(pods.iter().map(Pod::metrics)).await?;
    let has_reaper_metrics =
        |scrape: &Metrics| scrape.0.lines().any(|line| line.starts_with("nodeclaim_guard_reaper_"));
    Ok(scrapes.into_iter().enumerate().filter(|(_, scrape)| has_reaper_metrics(scrape)).collect())
}

#[tokio::test]
async fn every_metric_and_label_that_an_alert_or_a_panel_names_is_in_a_real_scrape() -> Result<()> {
    let lab = support::start().await?;
    let running = lab.worker("default-x7k2p").create().await?;
    let blocked = lab.worker("default-drain").draining().create().await?;
    lab.pod("db", &blocked.node).under_budget().create().await?;
    lab.pod("web", "").pending_for(support::minutes(10), "absent").create().await?;
    let release = Release::install(&lab, json!({ "mode": "enforce", "gate": { "replicas": 1 } })).await?;
    let sweep = release.cron_job().await?.sweep().await?;
    sweep.finding("blocked-drain", &blocked.claim).and(sweep.only_diagnosis("PodFitsNoNodePool"))?;
    assert!(sweep.warnings.is_empty(), "the chart lacks a right: {sweep:#?}");
    let gate = release.start_gate().await?;
    ensure_the_gate_answers(&lab, &running).await?;

    let (_, scrape) = lab
        .until_some("the reaper's metrics are served", async || Ok(serving_reaper_metrics(&gate.pods).await?.pop()))
        .await?;

    let is_scraped = |name: &str, label: Option<&str>| {
        let mut series = scrape.0.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        series.any(|line| label.is_none_or(|label| line.contains(label)))
    };
    let mut wanted = selections(&format!("{ALERTS}{DASHBOARD}"));
    assert!(wanted.contains(&(format!("{PREFIX}reaper_findings"), Some("rule=\"scale-up-frozen\"".into()))));
    wanted.retain(|(name, label)| {
        // A rule has an `oldest_finding` series only while it has a finding,
        // so its label is checked on `reaper_findings`.
        let is_sparse = name.contains("oldest_finding") && label.is_some();
        !is_scraped(if is_sparse { "nodeclaim_guard_reaper_findings" } else { name }, label.as_deref())
    });
    assert!(wanted.is_empty(), "{wanted:#?} not in\n{}", scrape.0);
    Ok(())
}

#[tokio::test]
async fn one_pod_at_a_time_serves_the_metrics_of_the_cron_job() -> Result<()> {
    let lab = support::start().await?;
    lab.worker("default-stuck").without_vm().without_node().deleting().create().await?;
    let release = Release::install(&lab, json!({})).await?;
    release.cron_job().await?.sweep().await?;

    let gate = release.start_gate().await?;

    each_serves_the_metrics_alone_in_its_turn(&release, gate.pods).await
}

#[tokio::test]
async fn one_pod_at_a_time_serves_the_metrics_of_the_deployment() -> Result<()> {
    let lab = support::start().await?;
    lab.worker("default-stuck").without_vm().without_node().deleting().create().await?;
    let release =
        Release::install(&lab, json!({ "gate": { "replicas": 1 }, "reaper": { "kind": "Deployment" } })).await?;

    let mut pods = release.start_pods(REAPER_NAME).await?;
    pods.extend(release.start_gate().await?.pods);

    each_serves_the_metrics_alone_in_its_turn(&release, pods).await
}

async fn each_serves_the_metrics_alone_in_its_turn(release: &Release<'_>, mut pods: Vec<Pod>) -> Result<()> {
    while !pods.is_empty() {
        let reports_the_claim = async || {
            let mut serving = serving_reaper_metrics(&pods).await?;
            assert!(serving.len() <= 1, "{} pods serve the reaper's metrics", serving.len());
            let stuck =
                |scrape: &Metrics| scrape.sum("nodeclaim_guard_reaper_findings", &[("rule", "stuck-finalizer")]);
            Ok(serving.pop().filter(|(_, scrape)| stuck(scrape) == 1.0))
        };
        let (holder, _) = release.lab.until_some("a pod reports the stuck NodeClaim", reports_the_claim).await?;
        pods.remove(holder).stop().await?;
    }
    release.ensure_rights_sufficed()
}
