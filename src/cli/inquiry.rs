//! What every command for a person starts from: a sweep's own survey and decision, with nothing written.

use std::sync::Arc;

use super::{Stop, args::SweepArgs};
use crate::{
    azure::{Arm, Role, access::Lock},
    cluster::Kubernetes,
    model::time::{self, mins},
    reaper::{self, Reaper, ledger::Store, plan::Item, report::Report, survey::Survey},
};

/// Five missed runs of the CronJob.
pub const SWEEP_OVERDUE: std::time::Duration = mins(5);

/// The connections, and the ledger as far as it can be read.
pub struct Access {
    pub cluster: Arc<Kubernetes>,
    pub azure: Arc<Arm>,
    pub reaper: Reaper,
    pub store: Store,
    pub ledger_error: Option<reaper::Error>,
}

pub struct Inquiry {
    pub survey: Survey,
    pub report: Report,
}

impl Access {
    pub async fn open(args: &SweepArgs) -> Result<Self, Stop> {
        let (cluster, azure) = (args.cluster.connect().await?, args.azure.connect(Role::Reaper).await?);
        let (store, ledger_error) = match Store::load(&*cluster).await {
            Ok(store) => (store, None),
            Err(error) => (Store::default(), Some(error)),
        };
        // What happens next depends on the installed reaper's flags, which the person need not know.
        let reaper = args.reaper(cluster.clone(), azure.clone(), store.ledger.policy.clone().unwrap_or_default());
        Ok(Self { cluster, azure, reaper, store, ledger_error })
    }

    pub async fn inquire(&mut self) -> Result<Inquiry, reaper::Error> {
        let limit = self.reaper.policy.sweep_timeout;
        let survey = self.reaper.survey(&self.store.ledger);
        let survey = tokio::time::timeout(limit, survey).await.map_err(|_| reaper::Error::Deadline(limit))??;
        let mut report = self.reaper.decide(&mut self.store, &survey);
        report.has_reaper = self.store.summary.at.is_some();
        report
            .warnings
            .extend(self.ledger_error.iter().map(|error| format!("what the reaper plans is not known: {error}")));
        if let Some(last) = self.store.summary.at.filter(|last| time::between(*last, report.at) > SWEEP_OVERDUE) {
            let age = time::age(last, report.at);
            report
                .warnings
                .push(format!("the reaper last ran {age} ago, so nothing may happen by itself. `doctor` says why"));
        }
        Ok(Inquiry { survey, report })
    }

    /// Azure's locks, where some finding would run into one and we may read them.
    pub async fn locks(&self, report: &Report) -> Vec<Lock> {
        if report.items.iter().all(|item| item.finding.deletes().is_none()) {
            return Vec::new();
        }
        self.azure.locks(&report.settings.scope).await.unwrap_or_default()
    }
}

pub fn lock_on<'a>(item: &Item, locks: &'a [Lock]) -> Option<&'a Lock> {
    let id = item.finding.deletes().and(item.finding.id.as_ref())?;
    locks.iter().find(|lock| lock.covers(id))
}
