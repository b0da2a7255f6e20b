//! What `status`, `explain`, `release` and `doctor` start from: they observe and decide as a sweep does, and write nothing.

use std::sync::Arc;

use crate::{
    azure::{Arm, Role, access::Lock},
    cli::{Fatal, args::SweepArgs},
    cluster::{Kubernetes, inspect::Workload},
    model::{
        error::ApiError,
        reason::{Notice, ReasonCode},
    },
    plan::{
        entry::PlanEntry,
        observation::Observation,
        report::{ReaperWorkload, Report},
    },
    reaper::{self, Reaper, store::Store},
};

/// The connections, and the ledger as far as it can be read.
pub struct Session {
    pub cluster: Arc<Kubernetes>,
    pub azure: Arc<Arm>,
    pub reaper: Reaper,
    pub store: Store,
    pub ledger_error: Option<reaper::Error>,
    /// Our Deployments and CronJob.
    pub workloads: Result<Vec<Workload>, ApiError>,
    /// Why the installation may be in another namespace than the one that was read.
    pub namespace_warning: Option<Notice>,
}

pub struct Inspection {
    pub observation: Observation,
    pub report: Report,
}

impl Session {
    pub async fn open(args: &mut SweepArgs) -> Result<Self, Fatal> {
        let (cluster, azure) = (args.cluster.connect_to_installation().await?, args.azure.connect(Role::Reaper).await?);
        let (store, workloads) = futures::join!(Store::load(&*cluster), cluster.workloads());
        let (store, ledger_error) = match store {
            Ok(store) => (store, None),
            Err(error) => (Store::default(), Some(error)),
        };
        // What happens next depends on the installed reaper's flags, which the person need not know.
        let reaper = args.reaper(cluster.clone(), azure.clone(), store.ledger.policy.clone().unwrap_or_default());
        let namespace_warning = match (args.cluster.installed_elsewhere(), &args.cluster.search_error) {
            (Some(namespace), _) => Some(ReasonCode::InstalledElsewhere.with(format!(
                "nodeclaim-guard is installed in the namespace {namespace}, but --namespace names another"
            ))),
            (None, Some(error)) if store.summary.at.is_none() => Some(ReasonCode::InstallationUnknown.with(format!(
                "cannot tell whether nodeclaim-guard is installed in another namespace than {}, and paused there. \
                 If it is, pass --namespace. The search failed: {error}",
                args.cluster.namespace()
            ))),
            (None, _) => None,
        };
        Ok(Self { cluster, azure, reaper, store, ledger_error, workloads, namespace_warning })
    }

    pub async fn inspect(&mut self) -> Result<Inspection, reaper::Error> {
        let limit = self.reaper.policy.sweep_timeout;
        let observation = self.reaper.observation(&self.store.ledger);
        let observation =
            tokio::time::timeout(limit, observation).await.map_err(|_| reaper::Error::Deadline(limit))??;
        let mut report = self.reaper.decide(&mut self.store, &observation);
        report.warnings.extend(self.namespace_warning.clone());
        report.warnings.extend(self.ledger_error.iter().map(|error| {
            error.notice().reason_code.with(format!("what the reaper will do next is not known: {error}"))
        }));
        let workload = match self.workloads.as_ref().map(|all| all.iter().find(|workload| workload.has_arg("reap"))) {
            Ok(Some(reaper)) if reaper.is_stopped => ReaperWorkload::Stopped,
            Ok(Some(_)) => ReaperWorkload::Running,
            Ok(None) => ReaperWorkload::Absent,
            Err(_) => ReaperWorkload::Unknown,
        };
        report.note_schedule(workload, &self.store.ledger, self.store.summary.at);
        Ok(Inspection { observation, report })
    }

    /// Azure's locks, if some finding would delete a resource and we may read them.
    pub async fn locks(&self, report: &Report) -> Vec<Lock> {
        if report.items.iter().all(|item| item.finding.deletes().is_none()) {
            return Vec::new();
        }
        self.azure.locks(&report.settings.scope).await.unwrap_or_default()
    }
}

pub fn lock_on<'a>(item: &PlanEntry, locks: &'a [Lock]) -> Option<&'a Lock> {
    let id = item.finding.deletes().and(item.finding.id.as_ref())?;
    locks.iter().find(|lock| lock.covers(id))
}
