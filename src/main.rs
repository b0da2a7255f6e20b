//! Keeps Karpenter's NodeClaims and the Azure resources behind them in agreement.
//!
//! One sweep of the reaper observes, decides, confirms, acts and records: start reading at `reaper/sweep.rs`.
//! `layers.rs` lists what each module may import, and tests that.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing))]
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]

mod admin;
mod azure;
mod capture;
mod cli;
mod cluster;
mod config;
mod diagnosis;
mod facts;
#[cfg(test)]
mod fixture;
mod gate;
mod history;
#[cfg(test)]
mod layers;
mod ledger;
mod model;
mod plan;
mod reaper;
mod rules;
#[cfg(test)]
mod simulation;
mod tls;
mod util;

/// Its background thread gives freed pages back, where glibc's allocator would keep a pod at its peak for good.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
