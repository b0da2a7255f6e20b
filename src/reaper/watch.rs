//! `reap --watch`: runs a sweep whenever the cluster changes or a finding becomes due.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::{
    cluster::{Triggers, lease::LeaseError},
    facts::{Query, ReadCache, Response},
    ledger::Refusal,
    model::{
        id::{Name, Scope},
        presence::Presence,
    },
    plan::{
        entry::{Decision, Hold},
        report::Report,
    },
    reaper::{Error, Reaper, fetch::ReadLimit, observe::AzureCache, sweep::ProcessState},
    util::time,
};

/// This makes three reads of a VM a minute. Our rate limit allows four, which leaves one for a confirmation.
const READ_CACHED_FOR: Duration = Duration::from_secs(20);
const IDLE: Duration = Duration::from_mins(1);
const SHORTEST_GAP: Duration = Duration::from_secs(2);
/// The wait after a sweep that failed, or that left work to the next one.
const RETRY_PAUSE: Duration = Duration::from_secs(10);
const REMOVED_VMS_PER_SWEEP: usize = 25;

/// When each cached read was made.
#[derive(Default)]
pub(super) struct Ages(BTreeMap<Query, (Arc<Response>, Instant)>);

impl Ages {
    pub fn note(&mut self, reads: &ReadCache, made: Instant) {
        let kept = reads
            .0
            .iter()
            .filter(|(query, response)| query.is_for_azure() && !matches!(***response, Response::Deferred));
        let age = |query, response| {
            self.0.get(query).filter(|(old, _)| Arc::ptr_eq(old, response)).map_or(made, |(_, at)| *at)
        };
        self.0 = kept.map(|(query, response)| (query.clone(), (response.clone(), age(query, response)))).collect();
    }

    pub fn unexpired(&self) -> ReadCache {
        let unexpired = self.0.iter().filter(|(_, (_, made))| made.elapsed() < READ_CACHED_FOR);
        ReadCache(unexpired.map(|(query, (response, _))| (query.clone(), response.clone())).collect())
    }

    fn first_expiry(&self) -> Option<Instant> {
        self.0.values().map(|(_, made)| *made + READ_CACHED_FOR).min()
    }
}

impl Reaper {
    /// Sweeps whenever this process holds the Lease. Returns only an error that a person has to fix.
    pub async fn watch(&self, triggers: &Triggers, on_sweep: &(dyn Fn(&Report) + Sync)) -> Error {
        let mut state = ProcessState::default();
        loop {
            let Err(error) = self.while_holding_lease(Duration::ZERO, self.lead(&mut state, triggers, on_sweep)).await;
            match error {
                error if error.is_configuration() => return error,
                Error::Lease(LeaseError::Held(_, holder)) => tracing::debug!(holder, "standing by"),
                error => tracing::warn!(reason = %error.notice().reason_code, error = error.to_string(), "not leading"),
            }
            state.cache = AzureCache::default();
            sleep(SHORTEST_GAP).await;
        }
    }

    async fn lead(
        &self,
        state: &mut ProcessState,
        triggers: &Triggers,
        on_sweep: &(dyn Fn(&Report) + Sync),
    ) -> Result<Infallible, Error> {
        tracing::info!(holder = self.holder, "leading");
        // These were collected while another reaper held the Lease, and that reaper has handled them.
        triggers.take_removed_vms(usize::MAX);
        let (mut ages, mut scope) = (Ages::default(), None);
        loop {
            let started = Instant::now();
            state.cache.reads = ages.unexpired();
            if let Some(scope) = &scope {
                self.read_leftovers(triggers.take_removed_vms(REMOVED_VMS_PER_SWEEP), scope, &mut state.cache).await;
            }
            let report = match self.sweep(state).await {
                Ok(report) => report,
                Err(error) if error.is_configuration() => return Err(error),
                Err(error) => {
                    tracing::warn!(reason = %error.notice().reason_code, error = error.to_string(), "the sweep failed");
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
            };
            on_sweep(&report);
            ages.note(&state.cache.reads, started);

            // A large cluster changes all the time, and must not keep us sweeping without a rest.
            let gap = if report.is_complete() {
                (started.elapsed() * 2).clamp(SHORTEST_GAP, RETRY_PAUSE)
            } else {
                RETRY_PAUSE
            };
            let (earliest, planned) = (Instant::now() + gap, Instant::now() + self.quiet_for(&report, state));
            scope = Some(report.settings.scope);
            sleep_until(earliest).await;
            // The wait ends at the planned time, or when the cluster changes.
            timeout_at(ages.first_expiry().map_or(planned, |expiry| expiry.min(planned)), triggers.wait()).await.ok();
        }
    }

    /// How long nothing needs doing, unless the cluster changes.
    fn quiet_for(&self, report: &Report, state: &ProcessState) -> Duration {
        let now = self.cluster.now();
        let items = report.items.iter().filter_map(|item| match &item.decision {
            Decision::Wait => Some(time::between(now, item.due_at?)),
            Decision::Retry { at, .. }
            | Decision::Hold(Hold::PoolBackoff { until: at, .. } | Hold::Refusal(Refusal { until: at, .. })) => {
                Some(time::between(now, *at))
            }
            Decision::Later(_) | Decision::Acted(_) => Some(RETRY_PAUSE),
            _ => None,
        });
        let inventory = state.last_listing.as_ref().map(|last| last.next(self.policy.inventory_every));
        let inventory = inventory.filter(|at| *at > now).map(|at| time::between(now, at));
        // No watch event tells us when a timeout passes or a heartbeat stops.
        let in_flight = (report.claim_counts.creating + report.claim_counts.deleting + report.deferred > 0)
            .then_some(READ_CACHED_FOR);
        items.chain(inventory).chain(in_flight).fold(IDLE, Duration::min)
    }

    /// Reads the NICs and disks of NodeClaims that were just removed, so that a leak is found before the next lists are due.
    async fn read_leftovers(&self, vms: Vec<Name>, scope: &Scope, cache: &mut AzureCache) {
        let Some(inventory) = &cache.inventory else { return };
        let parts = |vm: &Name| {
            let listed = inventory.vms.get(vm).ok().flatten();
            let (nic, disk) = listed.map(|vm| (vm.nics.first().cloned(), vm.os_disk.clone())).unwrap_or_default();
            [Query::Nic(nic.unwrap_or(vm.clone())), Query::Disk(disk.unwrap_or(vm.clone()))]
        };
        let (mut reads, mut read_limit, started) =
            (ReadCache::default(), ReadLimit::unlimited_for(Duration::from_secs(5)), Instant::now());
        self.read_all(scope, vms.iter().flat_map(parts).collect(), &mut reads, &mut read_limit, started).await;

        // The cached list may still show the VM, which would make its NIC and disk look owned.
        let remains = |query: &Query| {
            matches!(
                reads.0.get(query).map(Arc::as_ref),
                Some(Response::Nic(_, Presence::Exists(_)) | Response::Disk(_, Presence::Exists(_)))
            )
        };
        let owners = vms.iter().filter(|vm| parts(vm).iter().any(remains)).cloned().map(Query::Vm).collect();
        self.read_all(scope, owners, &mut reads, &mut read_limit, started).await;
        cache.absorb(reads.0);
    }
}
