//! The gate's speed compared with a webhook that does nothing. Their samples alternate, so that noise affects both.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use http::Method;
use lab::fleet::{Fleet, Stage};
use lab::guard::{Registration, WEBHOOK_CONFIGURATION};
use lab::line::{self, Dialer};
use lab::process::Process;
use lab::{Kind, Lab};
use serde_json::json;

use crate::report::{Row, median, quantile};
use crate::{Bench, no_op};

const ROUND: Duration = Duration::from_millis(500);
const CONNECTIONS: usize = 16;

/// Registers both webhooks with the same rules and conditions, each for the NodeClaims of one NodePool.
async fn register(lab: &Lab, webhooks: [(&Fleet, &str); 2]) -> Result<()> {
    lab.register(webhooks[0].1, Registration::Enforcing).await?;
    let registered = lab.kube.get(Kind::WebhookConfiguration, WEBHOOK_CONFIGURATION).await?;
    let mut entries = Vec::new();
    for (fleet, url) in webhooks {
        for mut entry in registered.items("/webhooks").iter().cloned() {
            entry["name"] = format!("{}.{}", fleet.pool, entry["name"].as_str().unwrap_or_default()).into();
            entry["clientConfig"]["url"] = url.into();
            entry["objectSelector"] = json!({ "matchLabels": { lab::cluster::NODE_POOL_LABEL: fleet.pool } });
            entries.push(entry);
        }
    }
    lab.kube.patch(Kind::WebhookConfiguration, WEBHOOK_CONFIGURATION, json!({ "webhooks": entries })).await?;
    lab.kube.admission_settled().await
}

pub async fn through_the_api_server(bench: &Bench) -> Result<Vec<Row>> {
    let lab = bench.lab().await?;
    let (gate, no_op) = (lab.gate()?.serve().await?, no_op::start(&lab).await?);
    let fleets = ["gate", "noop"].map(|pool| Fleet::new(pool, 1, Stage::Stuck));
    try_join_all(fleets.iter().map(|fleet| fleet.create(&lab))).await?;
    register(&lab, [(&fleets[0], &gate.url), (&fleets[1], &no_op.url)]).await?;

    // A dry run passes admission and can be repeated. It also skips etcd's write, which would hide the gate's cost.
    let paths = fleets.map(|fleet| format!("{}?dryRun=All", lab.kube.path(Kind::Claim, &fleet.worker(0).claim)));
    let (release, mut samples) = (json!({ "metadata": { "finalizers": null } }), [Vec::new(), Vec::new()]);
    let (warm_up, count) = (100, bench.scaled(3000));
    for _ in 0..warm_up + count {
        // The order is random, so that the API server's periodic work does not always slow the same webhook.
        let first = fastrand::usize(..2);
        for side in [first, 1 - first] {
            let sent = Instant::now();
            lab.kube.send(Method::PATCH, &paths[side], Some(&release)).await?;
            samples[side].push(sent.elapsed().as_secs_f64() * 1e3);
        }
    }
    let judged = gate.metrics().await?.sum("nodeclaim_guard_gate_verdicts_total", &[("reason", "vm_gone")]);
    ensure!(judged as usize == warm_up + count, "the gate judged {judged} releases");

    let row = |(name, share, most): (&str, f64, f64)| {
        let [ours, theirs] = samples.each_ref().map(|side| quantile(side[warm_up..].iter().copied(), share));
        Row::new(format!("A release through the API server, {name}"), format!("{ours:.2} ms ({:.2}x)", ours / theirs))
            .beside(format!("no-op webhook: {theirs:.2} ms"))
            .target(format!("{most}x"), ours / theirs <= most)
    };
    Ok([("p50", 0.5, 1.1), ("p99", 0.99, 1.25)].map(row).into())
}

/// Sends `requests` in turn on `connections` connections for `time`, and returns how many were answered.
pub async fn load(dialer: &Dialer, requests: &[Vec<u8>], connections: usize, time: Duration) -> Result<usize> {
    let until = Instant::now() + time;
    let connection = async |first: usize| {
        let (mut line, mut answered) = (dialer.line().await?, 0);
        for request in requests.iter().cycle().skip(first).step_by(connections).take_while(|_| Instant::now() < until) {
            let reply = line.ask(request).await?;
            ensure!(reply.status == 200, "{reply:?}");
            answered += 1;
        }
        Ok(answered)
    };
    Ok(try_join_all((0..connections).map(connection)).await?.into_iter().sum())
}

pub fn releases(fleet: &Fleet) -> Vec<Vec<u8>> {
    fleet.workers().map(|worker| line::request(fleet.release(&worker).to_string())).collect()
}

pub async fn direct(bench: &Bench) -> Result<Vec<Row>> {
    let lab = bench.lab().await?;
    let (gate, no_op) = (lab.gate()?.serve().await?, no_op::start(&lab).await?);
    let requests = releases(&Fleet::new("default", CONNECTIONS, Stage::Stuck));
    let round = async |process: &Process, url: &str| {
        let (before, started) = (process.usage()?.cpu, Instant::now());
        let answered = load(&lab.dialer(url)?, &requests, CONNECTIONS, ROUND).await? as f64;
        let cpu = process.usage()?.cpu.saturating_sub(before);
        anyhow::Ok([answered / started.elapsed().as_secs_f64(), cpu.as_secs_f64() * 1e6 / answered])
    };

    let mut rounds = Vec::new();
    for _ in 0..bench.scaled(15) {
        rounds.push([round(&gate.process, &gate.url).await?, round(&no_op.process, &no_op.url).await?]);
    }
    let denied = gate.metrics().await?.sum("nodeclaim_guard_gate_verdicts_total", &[("verdict", "deny")]);
    ensure!(denied == 0.0, "the gate denied {denied} releases");

    let sides = |figure: usize| [0, 1].map(|side| median(rounds.iter().map(|round| round[side][figure])));
    let ([rate, their_rate], [cpu, their_cpu]) = (sides(0), sides(1));
    let what = format!("Reviews per second, {:.1} KB each", requests[0].len() as f64 / 1e3);
    Ok(vec![
        Row::new(what, format!("{rate:.0} ({:.2}x), {cpu:.0} us of CPU each", rate / their_rate))
            .beside(format!("no-op webhook: {their_rate:.0}, {their_cpu:.0} us"))
            .target("0.7x", rate / their_rate >= 0.7),
    ])
}
