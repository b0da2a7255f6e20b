//! A Lease, so that one process at a time does a job.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{
    cluster::Cluster,
    model::error::{ApiError, ErrorKind},
    util::{text, time},
};

const SECONDS: u32 = 15;
/// The holder stops working this long after its last renewal, which is well before another process may take the Lease.
const TRUSTED_FOR: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LeaseRecord {
    pub version: String,
    pub holder: Option<String>,
    pub renewed: Timestamp,
    pub seconds: u32,
}

impl LeaseRecord {
    /// The current holder. A holder writes the renewal time by the API server's clock, so a time far in the future
    /// cannot come from a running holder.
    pub fn holder_at(&self, now: Timestamp) -> Option<&str> {
        let is_current = now < time::after(self.renewed, Duration::from_secs(self.seconds.into()));
        self.holder.as_deref().filter(|_| is_current && !time::is_far_ahead(self.renewed, now))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LeaseError {
    #[error("the Lease {0} is held by {1}")]
    Held(&'static str, String),
    #[error("lost the Lease {0}, and stopped: {1}")]
    Lost(&'static str, String),
    #[error("cannot take the Lease {0}: {1}")]
    Failed(&'static str, ApiError),
}

pub struct Lease<'a> {
    pub cluster: &'a dyn Cluster,
    pub name: &'static str,
    /// Unique to this process.
    pub holder: &'a str,
}

impl Lease<'_> {
    /// Runs `work` while we hold the Lease, and cancels it as soon as we may have lost the Lease. It waits up to
    /// `longest_wait` to get the Lease. The caller must give the Lease back, so that this also happens after a signal.
    pub async fn while_held<T>(&self, longest_wait: Duration, work: impl Future<Output = T>) -> Result<T, LeaseError> {
        let give_up = Instant::now() + longest_wait;
        let taken = loop {
            let asked = Instant::now();
            match self.take(false).await {
                Ok(()) => break asked,
                Err(LeaseError::Held(..)) if asked < give_up => sleep(Duration::from_secs(1)).await,
                Err(error) => return Err(error),
            }
        };
        tokio::select! {
            biased;
            why = self.keep(taken) => Err(LeaseError::Lost(self.name, why)),
            done = work => Ok(done),
        }
    }

    /// Keeps renewing the Lease. It returns only when the Lease is lost, and says why.
    async fn keep(&self, mut renewed: Instant) -> String {
        let mut last_error = "no answer in time".to_owned();
        loop {
            let renewal = async {
                sleep(RENEW_EVERY).await;
                (Instant::now(), self.take(true).await)
            };
            match timeout_at(renewed + TRUSTED_FOR, renewal).await {
                Ok((asked, Ok(()))) => renewed = asked,
                Ok((_, Err(LeaseError::Held(_, holder)))) => return format!("it is now held by {holder}"),
                Ok((_, Err(error))) => last_error = error.to_string(),
                Err(_) => return last_error,
            }
        }
    }

    async fn take(&self, renewing: bool) -> Result<(), LeaseError> {
        let failed = |failure: ApiError| match failure.kind {
            ErrorKind::Conflict if !renewing => {
                LeaseError::Held(self.name, "another process that took it first".to_owned())
            }
            _ => LeaseError::Failed(self.name, failure),
        };
        let current = self.cluster.lease(self.name).await.map_err(failed)?;
        let now = self.cluster.now();
        let is_ours = current.holder.as_deref() == Some(self.holder);
        // If the Lease is free when we renew it, another process may have held it in the meantime.
        if !is_ours && (renewing || current.holder_at(now).is_some()) {
            return Err(LeaseError::Held(self.name, text::excerpt(current.holder.as_deref().unwrap_or("nobody"))));
        }
        let ours = LeaseRecord { holder: Some(self.holder.to_owned()), renewed: now, seconds: SECONDS, ..current };
        self.cluster.write_lease(self.name, &ours).await.map_err(failed)
    }

    /// Lets the next holder start immediately. If this fails, the Lease expires by itself.
    pub async fn give_back(&self) {
        let giving = async {
            let current = self.cluster.lease(self.name).await?;
            if current.holder.as_deref() == Some(self.holder) {
                self.cluster.write_lease(self.name, &LeaseRecord { holder: None, ..current }).await?;
            }
            Ok::<_, ApiError>(())
        };
        if !matches!(timeout(Duration::from_secs(3), giving).await, Ok(Ok(()))) {
            tracing::debug!(lease = self.name, "could not give the Lease back");
        }
    }
}
