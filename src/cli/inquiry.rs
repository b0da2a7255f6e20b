//! What every command for a person starts from: a sweep's own survey and decision, with nothing written.

use std::sync::Arc;

use super::{Stop, args::SweepArgs};
use crate::{
    azure::{Arm, Role, access::Lock},
    cluster::{Kubernetes, inspect::Workload},
    model::{
        failure::Failure,
        time::{self, mins},
    },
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
    /// Our Deployments and CronJob.
    pub workloads: Result<Vec<Workload>, Failure>,
    /// Why the installation may be in another namespace than the one that was read.
    pub namespace_warning: Option<String>,
}

pub struct Inquiry {
    pub survey: Survey,
    pub report: Report,
}

impl Access {
    pub async fn open(args: &mut SweepArgs) -> Result<Self, Stop> {
        let (cluster, azure) = (args.cluster.connect_to_installation().await?, args.azure.connect(Role::Reaper).await?);
        let (store, workloads) = futures::join!(Store::load(&*cluster), cluster.workloads());
        let (store, ledger_error) = match store {
            Ok(store) => (store, None),
            Err(error) => (Store::default(), Some(error)),
        };
        // What happens next depends on the installed reaper's flags, which the person need not know.
        let reaper = args.reaper(cluster.clone(), azure.clone(), store.ledger.policy.clone().unwrap_or_default());
        let namespace_warning = match (args.cluster.installed_elsewhere(), &args.cluster.search_error) {
            (Some(namespace), _) => Some(format!(
                "nodeclaim-guard is installed in the namespace {namespace}, and --namespace names another"
            )),
            (None, Some(error)) if store.summary.at.is_none() => Some(format!(
                "cannot tell whether nodeclaim-guard is installed in another namespace than {}, and paused there. \
                 If it is, pass --namespace. The search failed: {error}",
                args.cluster.namespace()
            )),
            (None, _) => None,
        };
        Ok(Self { cluster, azure, reaper, store, ledger_error, workloads, namespace_warning })
    }

    /// Whether another sweep will run without anyone asking for it. A sweep that someone ran by hand promises none.
    fn has_reaper(&self, now: jiff::Timestamp) -> bool {
        let reaper = self.workloads.iter().flatten().find(|workload| workload.has_arg("reap"));
        let is_recent = self.store.summary.at.is_some_and(|last| time::between(last, now) <= SWEEP_OVERDUE);
        match reaper {
            Some(reaper) => !reaper.is_stopped,
            None => is_recent && self.store.ledger.unattended.unwrap_or(self.workloads.is_err()),
        }
    }

    pub async fn inquire(&mut self) -> Result<Inquiry, reaper::Error> {
        let limit = self.reaper.policy.sweep_timeout;
        let survey = self.reaper.survey(&self.store.ledger);
        let survey = tokio::time::timeout(limit, survey).await.map_err(|_| reaper::Error::Deadline(limit))??;
        let mut report = self.reaper.decide(&mut self.store, &survey);
        report.has_reaper = self.has_reaper(report.at);
        report.warnings.extend(self.namespace_warning.clone());
        report
            .warnings
            .extend(self.ledger_error.iter().map(|error| format!("what the reaper plans is not known: {error}")));
        let is_expected = report.has_reaper || self.store.ledger.unattended != Some(false);
        let is_overdue = |last: &jiff::Timestamp| is_expected && time::between(*last, report.at) > SWEEP_OVERDUE;
        if let Some(last) = self.store.summary.at.filter(is_overdue) {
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
