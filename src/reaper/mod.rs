//! The reaper: finishes what Karpenter dropped.
//!
//! A sweep observes ([`survey`]), decides ([`rules`], [`plan`]), looks once more ([`last_look`]), acts ([`act`]) and
//! records ([`ledger`]). [`sweep`] puts the steps together.

pub mod act;
pub mod evidence;
mod fate;
pub mod gather;
mod last_look;
pub mod ledger;
pub mod plan;
pub mod policy;
mod record;
mod release;
pub mod report;
pub mod rules;
mod safety;
pub mod settings;
pub mod survey;
pub mod sweep;
mod watch;

use std::{sync::Arc, time::Duration};

use self::{policy::Policy, settings::Given};
use crate::{
    azure::{Allowance, Azure},
    cluster::{Cluster, lease::LeaseError},
    model::{
        failure::{Cause, Failure},
        time,
    },
};

pub struct Reaper {
    pub azure: Arc<dyn Azure>,
    pub cluster: Arc<dyn Cluster>,
    pub given: Given,
    pub policy: Policy,
    pub allowance: Allowance,
    /// Where the ledger is, for the commands that we print.
    pub namespace: String,
    /// This process's name on a Lease.
    pub holder: String,
    /// It runs in a pod or under `--watch`, so another sweep will follow without anyone asking.
    pub is_unattended: bool,
}

/// Why a sweep could not be made at all.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Settings(#[from] settings::Unsettled),
    #[error(
        "the ledger {name} has format {0}, and this version knows only {known}: it is left as it is. Run a newer \
         nodeclaim-guard, or delete that ConfigMap to start again",
        name = ledger::NAME,
        known = ledger::FORMAT
    )]
    NewerLedger(u64),
    #[error("the namespace {0} does not exist: create it, or pass --namespace. Is this the right cluster?")]
    NoNamespace(String),
    #[error("cannot {0}: {1}")]
    Cluster(&'static str, Failure),
    #[error(transparent)]
    Lease(#[from] LeaseError),
    #[error("the sweep did not end within {}: raise --sweep-timeout if this repeats", time::show(*.0))]
    Deadline(Duration),
}

impl Error {
    /// Whether trying again is of no use until a person changes something.
    pub fn is_configuration(&self) -> bool {
        match self {
            Self::Settings(_) | Self::NewerLedger(_) | Self::NoNamespace(_) => true,
            Self::Cluster(doing, failure) => *doing == survey::LIST_CLAIMS && failure.cause == Cause::Missing,
            Self::Lease(_) | Self::Deadline(_) => false,
        }
    }
}
