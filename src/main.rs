//! Keeps Karpenter's NodeClaims and the Azure resources behind them in agreement.
//!
//! Imports point one way: `cli` to `gate`, `reaper` and `admin`, those to the adapters, and all to `model`.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing))]
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]

mod admin;
mod azure;
mod cli;
mod cluster;
mod gate;
mod model;
mod reaper;
#[cfg(test)]
mod simulation;
mod tls;

/// Its background thread gives freed pages back, where glibc's allocator would keep a pod at its peak for good.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
