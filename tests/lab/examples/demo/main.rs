//! `cargo demo`: plays the five incidents without and with the guard, and prints what happened.

mod diagnosis;
mod facts;
mod incident;
mod keep;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use comfy_table::{ColumnConstraint, ContentArrangement, Table, Width, presets};
use lab::Lab;
use lab::guard::{Registration, Sweep};
use lab::programs::{Profile, product};

use crate::facts::Facts;
use crate::incident::Incident;

const INTRODUCTION: &str = "\
Each incident runs in two clusters at once, without and with nodeclaim-guard.
The API servers and the guard's binary are real. Azure and Karpenter are simulated,
and the guard's waits are shortened from minutes to seconds. Karpenter's own
timeouts and garbage collectors take up to 15 minutes, so they do not run here.";

/// The cluster without the guard gets at least this long to recover by itself.
const FAIR_CHANCE: Duration = Duration::from_secs(5);

/// Plays the five incidents without and with nodeclaim-guard, on a real API server.
#[derive(Parser)]
#[command(bin_name = "cargo demo")]
struct Arguments {
    /// Afterwards, leave a cluster with unresolved incidents running until Ctrl-C.
    #[arg(long)]
    keep: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let binary = product(Profile::Dev)?;
    println!("{INTRODUCTION}");
    for (number, incident) in (1..).zip(Incident::ALL) {
        println!("\n{number}. {}", incident.title());
        play(incident, &binary).await.with_context(|| format!("incident {number} did not go as expected"))?;
    }
    println!("\nAll five incidents caused harm without the guard, and none did with the guard.");
    println!("\nWhy are pods pending? This cluster holds what Karpenter leaves after 22 minutes over quota.\n");
    diagnosis::play(&binary).await?;
    if arguments.keep {
        keep::run(&binary).await?;
    }
    Ok(())
}

async fn play(incident: Incident, binary: &Path) -> Result<()> {
    let lab = || Lab::builder(binary).mode(incident.mode()).start();
    let (bare, guarded) = tokio::try_join!(lab(), lab())?;
    let _gate = guarded.gate()?.flag("--settle", "0s").install(Registration::Enforcing).await?;
    let (left, mut right) = tokio::try_join!(incident.stage(&bare), incident.stage(&guarded))?;

    let start = Instant::now();
    let ended = async |sweep: &Sweep| {
        let acted = sweep.findings.iter().filter(|finding| finding.state == "acted");
        right.guard_said.extend(acted.map(|finding| format!("{}: {}", finding.rule, finding.message)));
        Ok(incident.is_over(&Facts::read(&guarded, &right.worker).await?))
    };
    guarded
        .reaper()
        .flag("--grace", "1s")
        .flag("--create-timeout", "8s")
        .sweep_until("the incident is over", ended)
        .await?;
    tokio::time::sleep(FAIR_CHANCE.saturating_sub(start.elapsed())).await;

    let (without, with) = tokio::try_join!(Facts::read(&bare, &left.worker), Facts::read(&guarded, &right.worker))?;
    println!("{}", side_by_side(start.elapsed(), &without, &with, &right.guard_said));
    ensure!(incident.is_over(&with), "the incident came back in the cluster with the guard");
    ensure!(!incident.is_over(&without), "the incident caused no harm in the cluster without the guard");
    Ok(())
}

fn side_by_side(elapsed: Duration, without: &Facts, with: &Facts, guard_said: &[String]) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::UTF8_BORDERS_ONLY).set_content_arrangement(ContentArrangement::Dynamic);
    table.set_header([&format!("After {} s", elapsed.as_secs()), "Without the guard", "With the guard"]);
    table.set_constraints([12, 19, 45].map(|width| ColumnConstraint::Absolute(Width::Fixed(width))));
    for ((label, without), (_, with)) in without.rows().into_iter().zip(with.rows()) {
        table.add_row([label, &without, &with]);
    }
    table.add_row(["Guard says", "", &guard_said.join("\n")]);
    table
}
