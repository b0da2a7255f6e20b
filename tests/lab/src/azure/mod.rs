//! A simulator of Azure Resource Manager and Entra ID, over HTTPS.
//!
//! The simulator holds one subscription with one AKS cluster. It checks tokens, roles and api-versions, splits lists
//! into pages, throttles, mixes letter case and reserves NICs. [`Azure::state`] seeds and inspects it directly,
//! [`Azure::inject`] makes calls fail, and [`Azure::calls`] returns the call log.

mod api;
mod calls;
mod capacity;
mod entra;
mod faults;
mod limits;
pub mod names;
mod operations;
mod render;
mod reply;
mod resources;
mod rights;
mod route;
mod server;
mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

pub use self::calls::{Call, Calls};
pub use self::capacity::Capacity;
pub use self::entra::{GATE, Identity, KARPENTER, REAPER};
pub use self::faults::{Fault, Injection};
pub use self::names::{CLUSTER, CLUSTER_GROUP, MACHINES_POOL, NODE_GROUP, SUBSCRIPTION, TENANT, VM_SIZE};
pub use self::operations::{Create, Delete};
pub use self::resources::{Boot, Disk, Failure, Machine, Nic, Power, Provisioning, ScaleSet, Table, Tags, Vm};
pub use self::rights::Role;
pub use self::route::Op;
use self::server::Shared;
pub use self::state::{Behaviour, State};
use crate::pki::Authority;

/// A handle to the simulator, which runs until the last handle is dropped.
#[derive(Clone)]
pub struct Azure {
    shared: Arc<Shared>,
    _servers: Arc<[AbortOnDropHandle<()>; 2]>,
}

impl Azure {
    /// Starts ARM and Entra, each at an origin of its own, with certificates from `authority`.
    pub async fn start(authority: &Authority) -> Result<Self> {
        let tls = authority.server(&["127.0.0.1"])?.acceptor()?;
        let ((arm, arm_url), (entra, entra_url)) = (server::listen().await?, server::listen().await?);
        let shared = Arc::new(Shared {
            state: Mutex::new(State::new(arm_url.clone())),
            arm_url,
            entra_url,
            faults: Mutex::default(),
            calls: Mutex::default(),
            connections: 0.into(),
        });
        let servers = [(arm, server::Origin::Arm), (entra, server::Origin::Entra)]
            .map(|(listener, origin)| tokio::spawn(server::serve(listener, origin, tls.clone(), shared.clone())))
            .map(AbortOnDropHandle::new);
        Ok(Self { shared, _servers: Arc::new(servers) })
    }

    pub fn arm_url(&self) -> &str {
        &self.shared.arm_url
    }

    pub fn entra_url(&self) -> &str {
        &self.shared.entra_url
    }

    /// The current state of the subscription. This takes a lock: hold only one at a time, and never across an `await`.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state()
    }

    /// Answers `calls` with `fault` until the injection is lifted or used up. If several injections match a call, the
    /// earliest applies.
    pub fn inject(&self, calls: Calls, fault: Fault) -> Injection {
        self.shared.faults.lock().add(calls, fault)
    }

    /// The logged calls that match, oldest first.
    pub fn calls(&self, matching: &Calls) -> Vec<Call> {
        self.shared.calls.lock().iter().filter(|call| matching.matches(call)).cloned().collect()
    }

    pub fn open_connections(&self) -> usize {
        self.shared.connections.load(Ordering::Relaxed)
    }

    /// The contents of an environment file that describes this cloud.
    pub fn environment(&self) -> Value {
        json!({
            "name": "Lab",
            "resourceManagerEndpoint": format!("{}/", self.arm_url()),
            "activeDirectoryEndpoint": format!("{}/", self.entra_url()),
            "tokenAudience": self.state().behaviour.audience,
        })
    }

    /// A shell script that answers as the Azure CLI does after `az login` as `identity`. It needs no other program.
    pub fn cli_script(&self, identity: &str) -> String {
        let mut state = self.state();
        let audience = state.behaviour.audience.clone();
        let (token, expires) = state.issue_token(identity, &audience);
        let token = json!({
            "accessToken": token,
            "expires_on": expires.as_second(),
            "subscription": SUBSCRIPTION,
            "tenant": TENANT,
            "tokenType": "Bearer",
        });
        let endpoints = json!({
            "resourceManager": format!("{}/", self.arm_url()),
            "activeDirectory": self.entra_url(),
            "activeDirectoryResourceId": audience,
        });
        let cloud = json!({ "name": "Lab", "endpoints": endpoints });
        format!(
            "#!/bin/sh\ncase \"$*\" in\n\
             'account get-access-token '*'--scope {}'*) echo '{token}' ;;\n\
             'cloud show'*) echo '{cloud}' ;;\n\
             *) echo \"ERROR: the lab's az cannot answer: $*\" >&2; exit 2 ;;\n\
             esac\n",
            audience.trim_end_matches('/')
        )
    }
}
