//! The memory use of the long-running processes: idle, under load, under a flood of requests, and after a soak test.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use futures::{StreamExt, stream};
use lab::fleet::{Fleet, Stage};
use lab::line::{self, Dialer};
use lab::process::Process;
use lab::soak::{self, Level, Plan};
use lab::usage::Usage;

use crate::report::Row;
use crate::reviews::{load, releases};
use crate::{Bench, no_op};

/// As many writes as an API server has in flight by default.
const CONNECTIONS: usize = 200;
/// The allocator gives freed pages back within a second with our options, and within ten seconds without them.
const SETTLES_IN: Duration = Duration::from_secs(20);

pub async fn webhook(bench: &Bench) -> Result<Vec<Row>> {
    let (lab, size) = (bench.lab().await?, bench.scaled(5000));
    let fleet = Fleet::new("default", size, Stage::Ready);
    let small = lab.gate()?.serve().await?.process.usage()?;
    fleet.create(&lab).await?;
    // The most expensive way to start: the gate lists every Node to discover the node resource group.
    let (gate, no_op) = (lab.gate()?.discovering().serve().await?, no_op::start(&lab).await?);
    let requests = releases(&fleet);
    tokio::time::sleep(SETTLES_IN).await;
    let levels = async |process: &Process, url: &str| {
        let idle = process.usage()?;
        load(&lab.dialer(url)?, &requests, CONNECTIONS, Duration::from_secs(10)).await?;
        anyhow::Ok((idle, process.usage()?.peak_mib))
    };
    let (ours, theirs) = (levels(&gate.process, &gate.url).await?, levels(&no_op.process, &no_op.url).await?);
    flood(&lab.dialer(&gate.url)?, bench.scaled(2000)).await;

    let no_op = |mib: f64| format!("no-op webhook: {mib:.1} MiB");
    let idle = |what: String, Usage { resident_mib, anonymous_mib, .. }| {
        Row::new(what, format!("{resident_mib:.1} MiB, {anonymous_mib:.1} of them anonymous"))
            .beside(no_op(theirs.0.resident_mib))
            .target("20 MiB", resident_mib <= 20.0)
    };
    Ok(vec![
        idle("Webhook idle, resource group configured".into(), small),
        idle(format!("Webhook idle, resource group discovered from {size} Nodes"), ours.0),
        Row::memory(format!("Webhook peak, {size} VMs on {CONNECTIONS} connections"), ours.1, 64.0)
            .beside(no_op(theirs.1)),
        Row::memory("Webhook peak, flooded past every limit", gate.process.usage()?.peak_mib, 96.0),
    ])
}

/// Uses up the gate's connection limit with stalled requests, and then also its memory limit for large bodies.
async fn flood(dialer: &Dialer, connections: usize) {
    let unfinished = |sent: usize| [line::head(7 << 20, 10), vec![b' '; sent]].concat();
    let (small, large) = (unfinished(32 << 10), unfinished((7 << 20) - 1));
    let stall = async |_| {
        let mut line = dialer.line().await.ok()?;
        line.send(&small).await.ok().map(|()| line)
    };
    let _crowd: Vec<_> = stream::iter(0..connections).map(stall).buffer_unordered(50).collect().await;
    join_all((0..24).map(|_| dialer.ask(&large))).await;
}

pub async fn soak(bench: &Bench) -> Result<Vec<Row>> {
    let (lab, creates) = (bench.lab().await?, bench.scaled(10_000));
    let soak = soak::run(&lab, Plan { creates, pooled: 0 }, lab.gate()?, lab.guard(&["reap"])).await?;

    let row = |what: &str, read: fn(&Level) -> f64, spare: f64| {
        let (idle, busy, after) = (read(&soak.idle), read(&soak.busy), read(&soak.after));
        Row::new(format!("After the soak: {what}"), format!("{after:.1}, busy: {busy:.1}").replace(".0", ""))
            .beside(format!("idle: {idle:.1}").replace(".0", ""))
            .target(if spare > 0.0 { format!("idle + {spare}") } else { "idle".into() }, after <= idle + spare)
    };
    let figure =
        format!("{} denied, {} calls unanswered, then {} ended", soak.denied, soak.unanswered_calls, soak.ended);
    Ok(vec![
        Row::new(format!("Soak of {creates} creates"), figure)
            .target("all denied", soak.denied == creates && soak.ended > 0),
        row("webhook's tasks", |level| level.gate_tasks, 0.0),
        row("webhook's sockets", |level| level.gate.sockets as f64, 0.0),
        row("webhook's MiB", |level| level.gate.resident_mib, soak::SPARE_MIB),
        row("reaper's sockets", |level| level.reaper.sockets as f64, 0.0),
        row("reaper's MiB", |level| level.reaper.resident_mib, soak::SPARE_MIB),
    ])
}
