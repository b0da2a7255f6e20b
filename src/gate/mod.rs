//! The gate: a validating admission webhook that allows the removal of Karpenter's finalizer only when the VM is gone.

mod body;
mod connections;
pub mod lookup;
mod metrics;
mod review;
mod server;
mod shape;
pub mod verdict;

use std::sync::{Arc, OnceLock};

pub use metrics::Metrics;
use parking_lot::Mutex;
pub use server::serve;
use tokio::time::Instant;

use crate::{
    azure::Azure,
    gate::{
        lookup::Lookups,
        verdict::{Change, Evidence, Policy, Step, Verdict},
    },
    model::{error::ApiError, id::Scope, reason::ReasonCode},
};

pub struct Gate {
    policy: Policy,
    lookups: Lookups,
    scope: OnceLock<Scope>,
    /// The latest error from finding the subscription and the node resource group.
    scope_error: Mutex<Option<ApiError>>,
}

impl Gate {
    pub fn new(azure: Arc<dyn Azure>, policy: Policy) -> Self {
        Self { policy, lookups: Lookups::new(azure), scope: OnceLock::new(), scope_error: Mutex::default() }
    }

    /// Sets the subscription and the node resource group.
    /// Until it has them, the gate cannot confirm that any VM is gone.
    pub fn set_scope(&self, scope: Result<Scope, ApiError>) {
        match scope {
            Ok(scope) => drop(self.scope.set(scope)),
            Err(failure) => *self.scope_error.lock() = Some(failure),
        }
    }

    /// Whether the first attempt to find the scope is still under way.
    pub fn is_starting(&self) -> bool {
        self.scope.get().is_none() && self.scope_error.lock().is_none()
    }

    /// Returns the verdict on one update, no later than `deadline`. It asks Azure only for what the verdict needs.
    pub async fn judge(&self, change: &Change, deadline: Instant) -> Verdict {
        let starting =
            || ApiError::other(ReasonCode::SettingUnknown, "the gate has not found the node resource group yet", "");
        let scope = self.scope.get().ok_or_else(|| self.scope_error.lock().clone().unwrap_or_else(starting));
        let mut evidence = Evidence { scope, vm: None, machine: None };
        loop {
            match verdict::decide(change, &evidence, &self.policy) {
                Step::Done(verdict) => return verdict,
                Step::AskVm(scope, vm) => evidence.vm = Some(self.lookups.vm(scope, vm, change.meta(), deadline).await),
                Step::AskMachine(id) => {
                    evidence.machine = Some(self.lookups.machine(id, change.meta(), deadline).await)
                }
            }
        }
    }
}
