//! How fast the CronJob clears a backlog. Grace periods are zero, so the whole backlog is due from the second run on.

use anyhow::Result;
use lab::azure::{Nic, names};
use lab::fleet::{Fleet, Stage};

use crate::Bench;
use crate::report::{Row, median};
use crate::schedule::CronJob;

/// Our share (20%) of Azure's rate limit of 1,000 network writes in 5 minutes.
const NIC_DELETES_A_MINUTE: f64 = 40.0;
const RUNS_FOR_A_RATE: usize = 4;

/// Runs `job` until `left` returns 0, for at most `most` runs after the first. Returns how much each later run cleared.
async fn clear(job: &mut CronJob<'_>, most: usize, left: impl AsyncFn() -> Result<usize>) -> Result<Vec<usize>> {
    job.next_run().await?;
    let (mut cleared, mut before) = (Vec::new(), left().await?);
    while before > 0 && cleared.len() < most && cleared.last() != Some(&0) {
        job.next_run().await?;
        // Azure finishes a delete some time after accepting the request.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        let after = left().await?;
        cleared.push(before - after);
        before = after;
    }
    Ok(cleared)
}

fn progress(what: &str, time: String, cleared: &[usize]) -> Row {
    Row::new(what, format!("{time}; cleared per run: {cleared:?}"))
        .target("progress in every run", !cleared.contains(&0))
}

pub async fn leaked_nics(bench: &Bench) -> Result<Vec<Row>> {
    let (lab, count) = (bench.lab().await?, bench.scaled(1000));
    for worker in Fleet::new("default", count, Stage::Stuck).workers() {
        lab.azure.state().nics.insert(Nic::new(&worker.vm, names::karpenter_tags(Some("default"))));
    }
    let (mut job, left) = (CronJob::new(&lab).flag("--grace", "0s"), || lab.azure.state().nics.len());
    let cleared = clear(&mut job, if bench.whole { usize::MAX } else { RUNS_FOR_A_RATE }, async || Ok(left())).await?;

    let time = match left() {
        0 => format!("{:.1} min", job.started.elapsed().as_secs_f64() / 60.0),
        _ => format!("{:.0} min, estimated", (count as f64 / median(cleared.iter().map(|nics| *nics as f64))).ceil()),
    };
    let (what, fastest) = (format!("{count} leaked NICs"), count as f64 / NIC_DELETES_A_MINUTE);
    Ok(vec![progress(&what, time, &cleared).beside(format!("at 20% of the limit: {fastest:.0} min")), job.share(&what)])
}

pub async fn stuck_claims(bench: &Bench) -> Result<Vec<Row>> {
    let (lab, fleet) = (bench.lab().await?, Fleet::new("default", bench.scaled(300), Stage::Stuck));
    fleet.create(&lab).await?;
    let _gate = lab.start_gate().await?;
    let mut job = CronJob::new(&lab).flag("--grace", "0s");
    let cleared = clear(&mut job, usize::MAX, async || fleet.remaining(&lab).await).await?;

    let (what, time) =
        (format!("{} stuck NodeClaims", fleet.numbers.len()), format!("{} s", job.started.elapsed().as_secs()));
    Ok(vec![progress(&what, time, &cleared), job.share(&what)])
}
