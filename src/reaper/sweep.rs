//! One sweep: takes the Lease, then observes, decides, confirms, acts and records.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::{
    cluster::lease::{Lease, LeaseError},
    diagnosis::Diagnoses,
    ledger::{LastListing, summary::Summary},
    model::{
        calls::{CallCounts, Operation},
        error::ErrorKind,
        kind::Kind,
    },
    plan::{
        decide::{self, Inputs},
        observation::Observation,
        record::{self, Recorder},
        report::Report,
    },
    reaper::{
        Error, Reaper,
        act::Round,
        diagnose::diagnose,
        observe::{AzureCache, Purpose},
        store::Store,
    },
};

pub const LEASE: &str = "nodeclaim-guard-reaper";
/// How long to wait for the Lease. The Lease of a reaper that was killed expires sooner.
const LEASE_WAIT: Duration = Duration::from_secs(20);
/// If the rate limit recovers from the lists within this time, we skip the extra ledger write that notes their cost. The
/// next run of a CronJob never comes sooner.
const CHEAP_LISTS: Duration = Duration::from_secs(30);

/// What a process keeps from one of its sweeps to the next.
#[derive(Default)]
pub struct ProcessState {
    pub cache: AzureCache,
    /// The calls that the ledger's totals already include.
    counted: CallCounts,
    pub last_listing: Option<LastListing>,
    /// When the last diagnosis was made, and its result.
    diagnosed: Option<(Instant, Diagnoses)>,
}

impl Reaper {
    pub fn lease(&self) -> Lease<'_> {
        Lease { cluster: &*self.cluster, name: LEASE, holder: &self.holder }
    }

    /// Runs `work` under the reaper's Lease. The caller gives the Lease back.
    pub async fn while_holding_lease<T>(
        &self,
        longest_wait: Duration,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.lease().while_held(longest_wait, work).await.map_err(|error| match error {
            LeaseError::Failed(_, failure) if failure.kind == ErrorKind::NotFound => {
                Error::NoNamespace(self.namespace.clone())
            }
            other => other.into(),
        })?
    }

    /// What one run of the CronJob does.
    pub async fn sweep_once(&self) -> Result<Report, Error> {
        let report = self.while_holding_lease(LEASE_WAIT, self.sweep(&mut ProcessState::default())).await;
        self.lease().give_back().await;
        report
    }

    /// The caller holds the Lease.
    pub(super) async fn sweep(&self, state: &mut ProcessState) -> Result<Report, Error> {
        let limit = self.policy.sweep_timeout;
        let before = self.azure.calls();
        let result = timeout(limit, self.sweep_steps(state)).await.map_err(|_| Error::Deadline(limit)).flatten();
        if let Some(error) = result.as_ref().err().filter(|error| !error.is_configuration()) {
            timeout(Duration::from_secs(5), self.note_cost(&before, error, state)).await.ok();
        }
        result
    }

    async fn sweep_steps(&self, state: &mut ProcessState) -> Result<Report, Error> {
        let mut store = self.load(state).await?;
        let observation = self.observe(&mut store, state).await?;
        let mut report = self.decide(&mut store, &observation);
        store.ledger.sweeps = store.ledger.sweeps.wrapping_add(1);
        store.ledger.policy = Some(self.policy.clone());
        store.ledger.unattended = Some(self.is_unattended);
        store.ledger.last_machines_listing = observation.last_machines_listing.clone();
        store.ledger.last_listing = observation.last_listing.clone().or(store.ledger.last_listing.take());

        // Confirm and act.
        let due = decide::to_act_on(&report.items, &store.ledger);
        let counted_ahead = record::count_ahead(&due, &mut store.ledger, report.at);
        if !due.is_empty() {
            // This saves the breaker's count. It also fails, and so stops us, if another reaper has written the ledger.
            self.save(&mut store, state).await?;
        }
        let (ledger_uid, deadline) = (Some(store.uid()), Instant::now() + self.policy.time_for_actions());
        let round = Round { reaper: self, observation: &observation, ledger_uid, deadline, on_each: &|_| () };
        // The diagnosis runs beside the actions and has less time, so it delays neither them nor the end of the sweep by much.
        let (mut attempts, diagnoses) =
            futures::join!(round.run(due), self.diagnose(&observation, &mut store.summary, state));
        report.add_diagnoses(diagnoses);
        let reads: Vec<_> = attempts.iter_mut().flat_map(|attempt| std::mem::take(&mut attempt.reads).0).collect();

        // Record.
        let (ledger, summary, policy, now) = (&mut store.ledger, &mut store.summary, &self.policy, self.cluster.now());
        report.at = now;
        let mut recorder =
            Recorder { ledger, summary, report: &mut report, observation: &observation, policy, counted_ahead, now };
        recorder.actions(attempts);
        recorder.summarise();
        if let Err(error) = self.save(&mut store, state).await {
            report.other_errors.insert(error.notice());
        }

        state.last_listing = store.ledger.last_listing;
        state.cache = AzureCache { inventory: observation.inventory, reads: observation.reads };
        state.cache.absorb(reads);
        Ok(report)
    }

    /// Listing pods and Events costs the API server much, so `--watch` does that only as often as it lists Azure.
    async fn diagnose(&self, observation: &Observation, summary: &mut Summary, state: &mut ProcessState) -> Diagnoses {
        let Some(diagnoser) = &self.diagnoser else { return Diagnoses::default() };
        if let Some((_, recent)) = state.diagnosed.as_ref().filter(|(at, _)| at.elapsed() < self.policy.inventory_every)
        {
            return recent.clone();
        }
        let (started, symptoms) = (Instant::now(), diagnoser.symptoms(self.policy.time_for_reads()).await);
        let diagnoses = diagnose(observation, &self.policy, &symptoms, &summary.diagnoses);
        summary.diagnoses = diagnoses.to_remember(&summary.diagnoses, observation.cluster.at);
        state.diagnosed = Some((started, diagnoses.clone()));
        diagnoses
    }

    /// Changes the ledger only in memory, so commands also use it to show what a sweep would do.
    pub fn decide(&self, store: &mut Store, observation: &Observation) -> Report {
        let inputs = Inputs { observation, controls: &store.controls, policy: &self.policy, now: self.cluster.now() };
        let plan;
        (plan, store.ledger) = decide::decide(inputs, std::mem::take(&mut store.ledger));
        Report::new(plan, inputs, &self.namespace)
    }

    /// A sweep that fails has still used up rate limit. Unless the ledger says so, sweeps that keep failing would read
    /// Azure's lists without a pause, and ignore any `Retry-After`.
    async fn note_cost(&self, before: &CallCounts, error: &Error, state: &mut ProcessState) -> Result<(), Error> {
        let total = |calls: &CallCounts, list| calls.get(&list).map_or(0, |outcomes| outcomes.values().sum::<u64>());
        let calls = self.azure.calls();
        let pages = |list| u32::try_from(total(&calls, list).saturating_sub(total(before, list))).unwrap_or(u32::MAX);
        let lists = Kind::ALL.iter().filter_map(|kind| Operation::listing(*kind));
        let rest = lists.map(|list| self.rate_share.wait_after_list(list, pages(list))).max().unwrap_or_default();
        if !rest.is_zero() {
            let error = Some(format!("the sweep that read them failed: {error}"));
            state.last_listing = Some(LastListing { at: self.cluster.now(), rest_seconds: rest.as_secs(), error });
        }
        let mut store = self.load(state).await?;
        store.ledger.history.count_sweep(false, self.cluster.now());
        self.save(&mut store, state).await
    }

    /// Observes, and saves the cost of the lists as soon as they are read. A sweep that is killed or loses its Lease never
    /// reaches [`Self::note_cost`].
    async fn observe(&self, store: &mut Store, state: &mut ProcessState) -> Result<Observation, Error> {
        let lists = self.list_azure(&store.ledger, std::mem::take(&mut state.cache), Purpose::Sweep).await?;
        let mut replaced = None;
        if let Some(cost) = self.cost_of(&lists) {
            let is_costly = Duration::from_secs(cost.rest_seconds) > CHEAP_LISTS
                || !self.azure.rate_usage().throttled_until.is_empty();
            let error = cost.error.or_else(|| Some("the sweep that read them was stopped".to_owned()));
            state.last_listing = Some(LastListing { error, ..cost });
            if is_costly {
                replaced = Some(std::mem::replace(&mut store.ledger.last_listing, state.last_listing.clone()));
                self.save(store, state).await?;
            }
        }
        let observation = self.observe_from(lists, &store.ledger, Purpose::Sweep).await;
        // The lists may have been those of the wrong resource group. A run with the right flags must not wait because of them.
        if let Some(earlier) = replaced.filter(|_| observation.as_ref().is_err_and(Error::is_configuration)) {
            store.ledger.last_listing = earlier;
            self.save(store, state).await.ok();
        }
        observation
    }

    async fn load(&self, state: &ProcessState) -> Result<Store, Error> {
        let mut store = Store::load(&*self.cluster).await?;
        self.azure.resume(&store.ledger.rate_usage);
        // This process's own record is the later one if the ledger could not be written.
        let known = store.ledger.last_listing.take().into_iter().chain(state.last_listing.clone());
        store.ledger.last_listing = known.max_by_key(|last_listing| last_listing.at);
        Ok(store)
    }

    async fn save(&self, store: &mut Store, state: &mut ProcessState) -> Result<(), Error> {
        let calls = self.azure.calls();
        store.summary.count_calls(&calls, &state.counted);
        state.counted = calls;
        store.ledger.rate_usage = self.azure.rate_usage();
        store.save(&*self.cluster).await
    }
}
