//! `status` on a large cluster in which many pods are pending.

use anyhow::{Result, ensure};
use lab::Lab;
use lab::fleet::{Fleet, Stage};
use lab::guard::Sweep;
use lab::usage::Usage;

use crate::Bench;
use crate::report::Row;
use crate::sweep::{cluster, cpu, kubectl_into_jq, peak};

const RUNS: usize = 3;
/// What people run today to find out why pods are pending.
const PIPELINE: &str = r#"set -o pipefail
"$0" get pods,events -A -o json | jq '[.items[] | select(.status.phase == "Pending")] | length'"#;

async fn measure(bench: &Bench, size: usize) -> Result<(Lab, Vec<Usage>)> {
    let (lab, fleet) = (cluster(bench, size).await?, Fleet::new("default", size, Stage::Ready));
    lab.kube.create_node_pool("default").await?;
    lab.control_plane().store(fleet.running_pods().chain(fleet.pending_pods_and_events())).await?;
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        let (output, usage) = lab.guard(&["status", "-o=json"]).spawn()?.run_out().await?;
        let report = Sweep::parse(output.success()?)?;
        ensure!(
            report.only_diagnosis("QuotaExceeded")?.pending_pods == size,
            "not every pod was diagnosed: {report:#?}"
        );
        runs.push(usage);
    }
    Ok((lab, runs))
}

pub async fn status(bench: &Bench) -> Result<Vec<Row>> {
    let (few, many) = (bench.scaled(500), bench.scaled(5000));
    let (_, of_small) = measure(bench, few).await?;
    let (large, of_large) = measure(bench, many).await?;
    let of_kubectl = kubectl_into_jq(&large, PIPELINE, &many.to_string()).await?;

    let (ours, what) = (cpu(&of_large), format!("status with {many} nodes and {many} pending pods"));
    let against = |name: &str, theirs: f64, (target, most): (&str, f64)| {
        Row::new(format!("{what}, CPU"), format!("{ours:.2} s ({:.3}x)", ours / theirs))
            .beside(format!("{name}: {theirs:.3} s"))
            .target(target, ours / theirs <= most)
    };
    Ok(vec![
        Row::memory(format!("{what}, peak"), peak(&of_large), 96.0)
            .beside(format!("{few} nodes: {:.1} MiB", peak(&of_small))),
        against(&format!("{few} nodes"), cpu(&of_small), ("10x", 10.0)),
        against("kubectl and jq", of_kubectl.cpu.as_secs_f64(), ("0.1x", 0.1)),
    ])
}
