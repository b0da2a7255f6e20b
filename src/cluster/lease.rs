//! A Lease, so that one process at a time does a job.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Cluster;
use crate::model::{
    failure::{Cause, Failure},
    text,
    time::{self, secs},
};

const SECONDS: u32 = 15;
/// The holder stops this long after its last renewal, well before anyone else may start.
const TRUSTED_FOR: Duration = secs(10);
const RENEW_EVERY: Duration = secs(3);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LeaseRecord {
    pub version: String,
    pub holder: Option<String>,
    pub renewed: Timestamp,
    pub seconds: u32,
}

impl LeaseRecord {
    /// A holder stamps the Lease by the API server's clock, so no live holder wrote a time that is far ahead.
    pub fn holder_at(&self, now: Timestamp) -> Option<&str> {
        let is_current = now < time::after(self.renewed, secs(self.seconds.into()));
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
    Failed(&'static str, Failure),
}

pub struct Lease<'a> {
    pub cluster: &'a dyn Cluster,
    pub name: &'static str,
    /// Unique to this process.
    pub holder: &'a str,
}

impl Lease<'_> {
    /// Runs `work` while we hold the Lease, and drops it the moment that we may not. Waits up to `patience` to start.
    /// The caller gives the Lease back, so that this happens after a signal too.
    pub async fn while_held<T>(&self, patience: Duration, work: impl Future<Output = T>) -> Result<T, LeaseError> {
        let give_up = Instant::now() + patience;
        let taken = loop {
            let asked = Instant::now();
            match self.take(false).await {
                Ok(()) => break asked,
                Err(LeaseError::Held(..)) if asked < give_up => sleep(secs(1)).await,
                Err(error) => return Err(error),
            }
        };
        tokio::select! {
            biased;
            why = self.keep(taken) => Err(LeaseError::Lost(self.name, why)),
            done = work => Ok(done),
        }
    }

    /// Returns only when the Lease is lost.
    async fn keep(&self, mut renewed: Instant) -> String {
        let mut trouble = "no answer in time".to_owned();
        loop {
            let renewal = async {
                sleep(RENEW_EVERY).await;
                (Instant::now(), self.take(true).await)
            };
            match timeout_at(renewed + TRUSTED_FOR, renewal).await {
                Ok((asked, Ok(()))) => renewed = asked,
                Ok((_, Err(LeaseError::Held(_, holder)))) => return format!("it is now held by {holder}"),
                Ok((_, Err(error))) => trouble = error.to_string(),
                Err(_) => return trouble,
            }
        }
    }

    async fn take(&self, renewing: bool) -> Result<(), LeaseError> {
        let failed = |failure: Failure| match failure.cause {
            Cause::Conflict if !renewing => LeaseError::Held(self.name, "someone who was quicker".to_owned()),
            _ => LeaseError::Failed(self.name, failure),
        };
        let current = self.cluster.lease(self.name).await.map_err(failed)?;
        let now = self.cluster.now();
        let is_ours = current.holder.as_deref() == Some(self.holder);
        // A Lease that is free when we come to renew it may have been someone else's meanwhile.
        if !is_ours && (renewing || current.holder_at(now).is_some()) {
            return Err(LeaseError::Held(self.name, text::excerpt(current.holder.as_deref().unwrap_or("nobody"))));
        }
        let ours = LeaseRecord { holder: Some(self.holder.to_owned()), renewed: now, seconds: SECONDS, ..current };
        self.cluster.write_lease(self.name, &ours).await.map_err(failed)
    }

    /// Lets the next holder start at once. If this fails, the Lease runs out by itself.
    pub async fn give_back(&self) {
        let giving = async {
            let current = self.cluster.lease(self.name).await?;
            if current.holder.as_deref() == Some(self.holder) {
                self.cluster.write_lease(self.name, &LeaseRecord { holder: None, ..current }).await?;
            }
            Ok::<_, Failure>(())
        };
        if !matches!(timeout(secs(3), giving).await, Ok(Ok(()))) {
            tracing::debug!(lease = self.name, "could not give the Lease back");
        }
    }
}
