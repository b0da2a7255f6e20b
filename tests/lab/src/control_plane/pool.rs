//! Labs reuse control planes: starting an API server takes seconds of CPU time, and wiping it takes milliseconds.

use anyhow::Result;
use parking_lot::Mutex;

use super::ControlPlane;
use crate::cluster::{ClaimVersion, crds};
use crate::wait;

static IDLE: Mutex<Vec<Pooled>> = Mutex::new(Vec::new());

struct Pooled {
    plane: ControlPlane,
    /// etcd's revision when the control plane held its CRDs and nothing else.
    clean: u64,
}

/// A control plane that only one lab is using.
pub struct Loan {
    pooled: Option<Pooled>,
    reusable: bool,
}

impl Loan {
    /// A control plane that nobody has used, and that nobody will use afterwards.
    pub async fn fresh(version: ClaimVersion) -> Result<Self> {
        let plane = ControlPlane::start(version).await?;
        crds::install(&plane.admin().await?, version).await?;
        let clean = plane.etcd.revision().await?;
        Ok(Self { pooled: Some(Pooled { plane, clean }), reusable: false })
    }

    pub async fn shared(version: ClaimVersion) -> Result<Self> {
        let idle = IDLE.lock().extract_if(.., |idle| idle.plane.version == version).next();
        let mut loan = match idle {
            Some(pooled) => Self { pooled: Some(pooled.wiped().await?), reusable: true },
            None => Self::fresh(version).await?,
        };
        loan.reusable = true;
        Ok(loan)
    }

    pub fn plane(&self) -> &ControlPlane {
        &self.pooled.as_ref().expect("taken only by drop").plane
    }
}

impl Pooled {
    async fn wiped(self) -> Result<Self> {
        // Wipes more than once, in case a write of the previous lab was still in progress.
        let empty = async || Ok(self.plane.etcd.delete_newer_than(self.clean).await? == 0);
        wait::until("the control plane is empty", empty).await?;
        self.plane.admin().await?.admission_settled().await?;
        self.plane.audit.skip_to_end()?;
        Ok(self)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.reusable {
            let running = self.pooled.take().filter(|pooled| pooled.plane.api_server.lock().is_some());
            IDLE.lock().extend(running);
        }
    }
}
