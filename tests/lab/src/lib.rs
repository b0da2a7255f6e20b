//! A test environment for nodeclaim-guard: a real `kube-apiserver` and `etcd`, a simulated Azure, and stand-ins for
//! Karpenter and the kubelets. Everything listens on loopback, and nothing outlives the process.
//!
//! ```no_run
//! # async fn example(binary: &str) -> anyhow::Result<()> {
//! use lab::{Kind, Lab};
//!
//! let lab = Lab::builder(binary).start().await?;
//! let stuck = lab.worker("default-x7k2p").without_vm().deleting().create().await?;
//!
//! lab.reaper().sweep_until("the claim is released", async |_| lab.kube.is_gone(Kind::Claim, &stuck.claim).await).await?;
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Put a node and its resources into a state | [`Lab::worker`], and [`Lab::pod`] for what runs on it |
//! | Seed thousands of nodes of realistic size | [`fleet::Fleet`] |
//! | Read and write Kubernetes objects | [`Lab::kube`] |
//! | Seed, inspect or break Azure | [`Lab::azure`] |
//! | Let Karpenter act | [`Lab::karpenter`] |
//! | Run the product | [`Lab::guard`], [`Lab::reaper`], [`Lab::gate`], [`Lab::start_gate`] |
//! | Send the product raw bytes, and measure its resource usage | [`Lab::dialer`], [`process::Process::usage`] |
//! | Get kubeconfigs, the audit log, the API server's metrics | [`Lab::control_plane`] |

pub mod azure;
pub mod cluster;
pub mod control_plane;
pub mod fleet;
pub mod guard;
pub mod karpenter;
mod kubelets;
mod lab;
pub mod line;
mod metrics;
pub mod pki;
pub mod process;
pub mod programs;
pub mod scenes;
pub mod soak;
pub mod terminal;
pub mod usage;
mod wait;
mod worker;

pub use cluster::{ClaimVersion, Kind, Kube, Object};
pub use karpenter::Mode;
pub use kubelets::Heartbeat;
pub use lab::{Lab, LabBuilder, NAMESPACE, SYSTEM_NODE};
pub use metrics::Metrics;
pub use wait::PATIENCE;
pub use worker::{Worker, WorkerBuilder};
