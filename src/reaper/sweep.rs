//! One sweep, from the Lease to the ledger.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{Instant, timeout};

use super::{
    Error, Reaper,
    act::Round,
    ledger::{Entry, Inventoried, Ledger, Store, summary::bump},
    plan::{self, Circumstances, Step},
    record::Recorder,
    report::Report,
    survey::{Carried, Purpose, Survey},
};
use crate::{
    cluster::lease::{Lease, LeaseError},
    model::{
        calls::{CallCounts, Operation},
        failure::Cause,
        finding::{Kind, Rule},
        time::secs,
    },
};

pub const LEASE: &str = "nodeclaim-guard-reaper";
/// Outlasts the Lease of a reaper that was killed.
const LEASE_PATIENCE: Duration = secs(20);
/// Lists that are paid for this soon are not worth a write of their own: no CronJob's next run comes sooner.
const CHEAP_LISTS: Duration = secs(30);

/// What a process keeps from one of its sweeps to the next.
#[derive(Default)]
pub struct Memory {
    pub carried: Carried,
    /// The calls that the ledger's totals already include.
    counted: CallCounts,
    pub inventoried: Option<Inventoried>,
}

impl Reaper {
    pub fn lease(&self) -> Lease<'_> {
        Lease { cluster: &*self.cluster, name: LEASE, holder: &self.holder }
    }

    /// Runs `work` under the reaper's Lease. The caller gives the Lease back.
    pub async fn alone<T>(&self, patience: Duration, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        self.lease().while_held(patience, work).await.map_err(|error| match error {
            LeaseError::Failed(_, failure) if failure.cause == Cause::Missing => {
                Error::NoNamespace(self.namespace.clone())
            }
            other => other.into(),
        })?
    }

    /// What one run of the CronJob does.
    pub async fn sweep_once(&self) -> Result<Report, Error> {
        let report = self.alone(LEASE_PATIENCE, self.sweep(&mut Memory::default())).await;
        self.lease().give_back().await;
        report
    }

    /// The caller holds the Lease.
    pub(super) async fn sweep(&self, memory: &mut Memory) -> Result<Report, Error> {
        let limit = self.policy.sweep_timeout;
        let before = self.azure.calls();
        let result = timeout(limit, self.sweep_steps(memory)).await.map_err(|_| Error::Deadline(limit)).flatten();
        if let Some(error) = result.as_ref().err().filter(|error| !error.is_configuration()) {
            timeout(secs(5), self.note_cost(&before, error, memory)).await.ok();
        }
        result
    }

    /// A sweep that fails has still spent its calls. Unless the next one knows, sweeps that keep failing would read
    /// Azure's lists without a rest, and past any `Retry-After`.
    async fn note_cost(&self, before: &CallCounts, error: &Error, memory: &mut Memory) -> Result<(), Error> {
        let total = |calls: &CallCounts, list| calls.get(&list).map_or(0, |outcomes| outcomes.values().sum::<u64>());
        let calls = self.azure.calls();
        let pages = |list| u32::try_from(total(&calls, list).saturating_sub(total(before, list))).unwrap_or(u32::MAX);
        let lists = Kind::ALL.iter().filter_map(|kind| Operation::listing(*kind));
        let rest = lists.map(|list| self.allowance.rest_after(list, pages(list))).max().unwrap_or_default();
        if !rest.is_zero() {
            let error = Some(format!("the sweep that read them failed: {error}"));
            memory.inventoried = Some(Inventoried { at: self.cluster.now(), rest_seconds: rest.as_secs(), error });
        }
        let mut store = self.load(memory).await?;
        store.ledger.history.count_sweep(false, self.cluster.now());
        self.save(&mut store, memory).await
    }

    /// The survey, with what its lists have cost noted at once: a sweep that is killed or loses its Lease never gets
    /// to [`Self::note_cost`].
    async fn observe(&self, store: &mut Store, memory: &mut Memory) -> Result<Survey, Error> {
        let stock = self.take_stock(&store.ledger, std::mem::take(&mut memory.carried), Purpose::Sweep).await?;
        let mut replaced = None;
        if let Some(cost) = self.cost_of(&stock) {
            let is_dear = secs(cost.rest_seconds) > CHEAP_LISTS || !self.azure.spent().throttled_until.is_empty();
            let error = cost.error.or_else(|| Some("the sweep that read them was stopped".to_owned()));
            memory.inventoried = Some(Inventoried { error, ..cost });
            if is_dear {
                replaced = Some(std::mem::replace(&mut store.ledger.inventoried, memory.inventoried.clone()));
                self.save(store, memory).await?;
            }
        }
        let survey = self.survey_from(stock, &store.ledger, Purpose::Sweep).await;
        // They may have been another group's lists, and the run with the right flags must not wait for them.
        if let Some(earlier) = replaced.filter(|_| survey.as_ref().is_err_and(Error::is_configuration)) {
            store.ledger.inventoried = earlier;
            self.save(store, memory).await.ok();
        }
        survey
    }

    async fn load(&self, memory: &Memory) -> Result<Store, Error> {
        let mut store = Store::load(&*self.cluster).await?;
        self.azure.resume(&store.ledger.spent);
        // Ours is the later one if the ledger could not be written.
        let known = store.ledger.inventoried.take().into_iter().chain(memory.inventoried.clone());
        store.ledger.inventoried = known.max_by_key(|inventoried| inventoried.at);
        Ok(store)
    }

    async fn sweep_steps(&self, memory: &mut Memory) -> Result<Report, Error> {
        let mut store = self.load(memory).await?;
        let survey = self.observe(&mut store, memory).await?;
        let mut report = self.decide(&mut store, &survey);
        store.ledger.sweeps = store.ledger.sweeps.wrapping_add(1);
        store.ledger.policy = Some(self.policy.clone());
        store.ledger.unattended = Some(self.is_unattended);
        store.ledger.machines_inventoried = survey.machines_inventoried.clone();
        store.ledger.inventoried = survey.inventoried.clone().or(store.ledger.inventoried.take());

        let due = due(&report, &store.ledger);
        let (mut acted, mut counted_ahead) = (Vec::new(), BTreeSet::new());
        if !due.is_empty() {
            // Written ahead: a crash can't make the breaker forget a delete, and a reaper whose ledger is out of
            // date stops here.
            for (key, _) in due.iter().filter(|(_, entry)| entry.rule.is_under_breaker()) {
                store.ledger.deletions.entry(key.clone()).or_insert_with(|| {
                    counted_ahead.insert(key.clone());
                    report.at
                });
            }
            self.save(&mut store, memory).await?;
            let deadline = Instant::now() + self.policy.time_for_actions();
            acted = Round { reaper: self, survey: &survey, ledger_uid: Some(store.uid()), deadline, on_each: &|_| () }
                .run(due)
                .await;
        }
        let looks: Vec<_> = acted.iter_mut().flat_map(|acted| std::mem::take(&mut acted.looks).0).collect();

        let (ledger, summary, now) = (&mut store.ledger, &mut store.summary, self.cluster.now());
        report.at = now;
        let mut recorder = Recorder {
            ledger,
            summary,
            report: &mut report,
            survey: &survey,
            policy: &self.policy,
            counted_ahead,
            now,
        };
        recorder.actions(acted);
        recorder.summarise();
        if let Err(error) = self.save(&mut store, memory).await {
            report.troubles.insert(error.to_string());
        }

        memory.inventoried = store.ledger.inventoried;
        memory.carried = Carried { inventory: survey.inventory, looks: survey.looks };
        memory.carried.absorb(looks);
        Ok(report)
    }

    /// Updates the ledger in memory only, so it also tells a person what a sweep would do.
    pub fn decide(&self, store: &mut Store, survey: &Survey) -> Report {
        let (world, now) = (survey.world(self), self.cluster.now());
        let at = Circumstances { world, controls: &store.controls, namespace: &self.namespace, now };
        let plan = plan::decide(&mut store.ledger, survey, &at);
        plan.fell_due
            .iter()
            .filter(|rule| **rule == Rule::StalledCreate)
            .for_each(|_| bump(&mut store.summary.creates_timed_out, 1));
        Report::new(survey, plan, &at)
    }

    async fn save(&self, store: &mut Store, memory: &mut Memory) -> Result<(), Error> {
        let calls = self.azure.calls();
        store.summary.count_calls(&calls, &memory.counted);
        memory.counted = calls;
        store.ledger.spent = self.azure.spent();
        store.save(&*self.cluster).await
    }
}

/// What frees scale-up comes first. Then those tried least, so that one that always fails can't take every turn.
fn due(report: &Report, ledger: &Ledger) -> Vec<(String, Entry)> {
    let items = report.items.iter().filter(|item| item.step == Step::Act);
    let mut due: Vec<_> =
        items.filter_map(|item| Some((item.key.clone(), ledger.findings.get(&item.key)?.clone()))).collect();
    due.sort_by_key(|(_, entry)| (!entry.is_urgent, entry.attempts.as_ref().map_or(0, |attempts| attempts.count)));
    due
}
