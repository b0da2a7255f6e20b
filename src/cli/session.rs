//! What a person's commands start from: they observe and decide as a sweep does, and write nothing.

use std::sync::Arc;

use crate::{
    azure::{Arm, Role, access::Lock},
    cli::{Fatal, args::SweepArgs},
    cluster::{Cluster, Kubernetes, Workload},
    diagnosis::{Symptoms, capacity::Capacity, crd_problem},
    model::{
        error::ApiError,
        reason::{Notice, ReasonCode},
        symptoms::CRDS,
    },
    plan::{
        entry::PlanEntry,
        inspection::{Inspection, Installed},
        observation::Observation,
        report::{ReaperWorkload, Report},
    },
    reaper::{
        self, Reaper,
        diagnose::{CapacityCache, Diagnoser},
        follow::Follower,
        store::Store,
    },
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
    capacity: CapacityCache,
}

impl Session {
    pub async fn open(args: &mut SweepArgs) -> Result<Self, Fatal> {
        let (cluster, azure) = (args.cluster.connect_to_installation().await?, args.azure.connect(Role::Reaper).await?);
        Ok(Self::new(args, cluster, azure).await)
    }

    pub async fn new(args: &SweepArgs, cluster: Arc<Kubernetes>, azure: Arc<Arm>) -> Self {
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
        let capacity = CapacityCache::default();
        Self { cluster, azure, reaper, store, ledger_error, workloads, namespace_warning, capacity }
    }

    pub async fn inspect(&mut self) -> Result<Inspection, reaper::Error> {
        let limit = self.reaper.policy.sweep_timeout;
        let observation = self.reaper.observation(&self.store.ledger);
        let observation =
            tokio::time::timeout(limit, observation).await.map_err(|_| reaper::Error::Deadline(limit))??;
        Ok(self.decide(observation))
    }

    /// Like [`Self::inspect`], with a diagnosis. Also returns what that has read.
    pub async fn diagnose(&mut self) -> Result<(Inspection, Symptoms), Fatal> {
        // Without NodeClaims, nothing else tells which resources are this cluster's.
        if self.reaper.flags.cluster.is_some() {
            self.cluster.allow_missing_crd();
        }
        let mut inspection = match self.inspect().await {
            Ok(inspection) => inspection,
            Err(error) => return Err(self.explain_failure(error).await),
        };
        inspection.note_missing_crd();
        let symptoms = self.add_diagnoses(&mut inspection).await;
        Ok((inspection, symptoms))
    }

    /// For `status --watch`.
    pub async fn inspect_again(&mut self, follower: &mut Follower) -> Result<Inspection, reaper::Error> {
        let settings = self.store.ledger.settings.take();
        (self.store, self.ledger_error) = match Store::load(&*self.cluster).await {
            Ok(store) => (store, None),
            Err(error) => (Store::default(), Some(error)),
        };
        // Without the settings, each observation would discover them again, and list the Machines for that.
        self.store.ledger.settings = settings.or(self.store.ledger.settings.take());
        let limit = self.reaper.policy.sweep_timeout;
        let observation = tokio::time::timeout(limit, follower.observe(&self.reaper, &mut self.store.ledger)).await;
        let mut inspection = self.decide(observation.map_err(|_| reaper::Error::Deadline(limit))??);
        self.add_diagnoses(&mut inspection).await;
        Ok(inspection)
    }

    fn diagnoser(&self) -> Diagnoser {
        Diagnoser { cluster: self.cluster.clone(), azure: self.azure.clone() }
    }

    pub async fn symptoms(&self) -> Symptoms {
        self.diagnoser().symptoms(self.reaper.policy.sweep_timeout / 3).await
    }

    async fn add_diagnoses(&mut self, Inspection { observation, report }: &mut Inspection) -> Symptoms {
        let (symptoms, policy) = (self.symptoms().await, &self.reaper.policy);
        let mut diagnoses = observation.diagnose(policy, &symptoms, &self.store.summary.diagnoses);
        self.diagnoser().confirm(&mut diagnoses, (observation, policy, &symptoms), &mut self.capacity).await;
        report.add_diagnoses(diagnoses);
        symptoms
    }

    /// If NodeClaims cannot be listed, their CRD may say why.
    async fn explain_failure(&self, error: reaper::Error) -> Fatal {
        let crds =
            if error.is_about_node_claims() { self.cluster.crds().await.unwrap_or_default() } else { Vec::new() };
        let cause =
            crds.iter().filter(|crd| crd.name == CRDS[0]).find_map(|crd| crd_problem(crd, true, self.cluster.now()));
        let mut fatal = Fatal::from(error);
        if let Some(cause) = cause {
            // A failing conversion webhook can also show as a timeout or a 429, which have many other causes.
            let is_certain = fatal.error.reason_code == ReasonCode::CrdBroken
                || crds.iter().any(|crd| crd.conversion_service.is_none() && crd.name == cause.name);
            let (code, lead) = if is_certain { (cause.code, "") } else { (fatal.error.reason_code, "If this lasts: ") };
            fatal.error =
                code.with(format!("{}. {lead}{}", fatal.error.message.trim_end_matches('.'), cause.message()));
        }
        fatal
    }

    fn decide(&mut self, observation: Observation) -> Inspection {
        let installed = self.installed();
        Inspection::new(observation, &mut self.store.ledger, &installed, &self.reaper.policy, self.cluster.now())
    }

    pub fn installed(&self) -> Installed {
        let unknown = |error: &reaper::Error| {
            error
                .notice()
                .reason_code
                .with(format!("the reaper's timeouts, grace periods and next steps are not known: {error}"))
        };
        Installed {
            namespace: self.reaper.namespace.clone(),
            reaper: match self.workloads.as_ref().map(|all| all.iter().find(|workload| workload.has_arg("reap"))) {
                Ok(Some(reaper)) if reaper.is_stopped => ReaperWorkload::Stopped,
                Ok(Some(_)) => ReaperWorkload::Running,
                Ok(None) => ReaperWorkload::Absent,
                Err(_) => ReaperWorkload::Unknown,
            },
            last_sweep: self.store.summary.at,
            controls: self.store.controls.clone(),
            warnings: self.namespace_warning.iter().cloned().chain(self.ledger_error.iter().map(unknown)).collect(),
        }
    }

    pub fn capacity(&self) -> &Capacity {
        &self.capacity.capacity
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
