//! The resident reaper: the same sweep, run when the cluster changes or something falls due.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{
    Error, Reaper,
    evidence::{Look, Looks, Query},
    gather::Ration,
    plan::{Hold, Step},
    report::Report,
    survey::Carried,
    sweep::Memory,
};
use crate::{
    cluster::{Cues, lease::LeaseError},
    model::{
        id::{Name, Scope},
        presence::Presence,
        time::{self, mins, secs},
    },
};

/// Three reads of a VM a minute, which leaves one for a last look.
const LOOK_STANDS: Duration = secs(20);
const IDLE: Duration = mins(1);
const SHORTEST_GAP: Duration = secs(2);
/// After a sweep that failed, or left work to the next.
const BREATHER: Duration = secs(10);
const DEPARTURES_A_SWEEP: usize = 25;

/// When each of the looks that we carry was made.
#[derive(Default)]
struct Ages(BTreeMap<Query, (Arc<Look>, Instant)>);

impl Ages {
    fn note(&mut self, looks: &Looks, made: Instant) {
        let kept = looks.0.iter().filter(|(query, look)| query.is_for_azure() && !matches!(***look, Look::Deferred));
        let age = |query, look| self.0.get(query).filter(|(old, _)| Arc::ptr_eq(old, look)).map_or(made, |(_, at)| *at);
        self.0 = kept.map(|(query, look)| (query.clone(), (look.clone(), age(query, look)))).collect();
    }

    fn standing(&self) -> Looks {
        let standing = self.0.iter().filter(|(_, (_, made))| made.elapsed() < LOOK_STANDS);
        Looks(standing.map(|(query, (look, _))| (query.clone(), look.clone())).collect())
    }

    fn first_expiry(&self) -> Option<Instant> {
        self.0.values().map(|(_, made)| *made + LOOK_STANDS).min()
    }
}

impl Reaper {
    /// Sweeps whenever this process holds the Lease. Returns only an error that a person has to mend.
    pub async fn watch(&self, cues: &Cues, on_sweep: &(dyn Fn(&Report) + Sync)) -> Error {
        let mut memory = Memory::default();
        loop {
            let Err(error) = self.alone(Duration::ZERO, self.lead(&mut memory, cues, on_sweep)).await;
            match error {
                error if error.is_configuration() => return error,
                Error::Lease(LeaseError::Held(_, holder)) => tracing::debug!(holder, "standing by"),
                error => tracing::warn!(error = error.to_string(), "not leading"),
            }
            memory.carried = Carried::default();
            sleep(SHORTEST_GAP).await;
        }
    }

    async fn lead(
        &self,
        memory: &mut Memory,
        cues: &Cues,
        on_sweep: &(dyn Fn(&Report) + Sync),
    ) -> Result<Infallible, Error> {
        tracing::info!(holder = self.holder, "leading");
        // They piled up while another reaper led, and it has looked after them.
        cues.take_departures(usize::MAX);
        let (mut ages, mut scope) = (Ages::default(), None);
        loop {
            let started = Instant::now();
            memory.carried.looks = ages.standing();
            if let Some(scope) = &scope {
                self.look_after(cues.take_departures(DEPARTURES_A_SWEEP), scope, &mut memory.carried).await;
            }
            let report = match self.sweep(memory).await {
                Ok(report) => report,
                Err(error) if error.is_configuration() => return Err(error),
                Err(error) => {
                    tracing::warn!(error = error.to_string(), "the sweep failed");
                    sleep(BREATHER).await;
                    continue;
                }
            };
            on_sweep(&report);
            ages.note(&memory.carried.looks, started);

            // A large cluster changes all the time, and must not keep us sweeping without a rest.
            let gap =
                if report.is_complete() { (started.elapsed() * 2).clamp(SHORTEST_GAP, BREATHER) } else { BREATHER };
            let (earliest, planned) = (Instant::now() + gap, Instant::now() + self.quiet_for(&report, memory));
            scope = Some(report.settings.scope);
            sleep_until(earliest).await;
            // Either ends the wait.
            timeout_at(ages.first_expiry().map_or(planned, |expiry| expiry.min(planned)), cues.wait()).await.ok();
        }
    }

    /// How long nothing needs doing, unless the cluster changes.
    fn quiet_for(&self, report: &Report, memory: &Memory) -> Duration {
        let now = self.cluster.now();
        let items = report.items.iter().filter_map(|item| match &item.step {
            Step::Wait => Some(time::between(now, item.due_at?)),
            Step::Retry { at, .. } | Step::Hold(Hold::Brake { until: at } | Hold::Refusal { until: at, .. }) => {
                Some(time::between(now, *at))
            }
            Step::Later(_) | Step::Acted(_) => Some(BREATHER),
            _ => None,
        });
        let inventory = memory.inventoried.as_ref().map(|last| last.next(self.policy.inventory_every));
        let inventory = inventory.filter(|at| *at > now).map(|at| time::between(now, at));
        // Timeouts pass and heartbeats lapse with no event to tell us.
        let in_flight = (report.census.creating + report.census.deleting + report.deferred > 0).then_some(LOOK_STANDS);
        items.chain(inventory).chain(in_flight).fold(IDLE, Duration::min)
    }

    /// Finds what claims have left behind now, and not at the next inventory.
    async fn look_after(&self, vms: Vec<Name>, scope: &Scope, carried: &mut Carried) {
        let Some(inventory) = &carried.inventory else { return };
        let parts = |vm: &Name| {
            let listed = inventory.vms.get(vm).ok().flatten();
            let (nic, disk) = listed.map(|vm| (vm.nics.first().cloned(), vm.os_disk.clone())).unwrap_or_default();
            [Query::Nic(nic.unwrap_or(vm.clone())), Query::Disk(disk.unwrap_or(vm.clone()))]
        };
        let (mut looks, mut ration, started) = (Looks::default(), Ration::unlimited_for(secs(5)), Instant::now());
        self.read_all(scope, vms.iter().flat_map(parts).collect(), &mut looks, &mut ration, started).await;

        // The list may still show the VM, which would make what it left look owned.
        let remains = |query: &Query| {
            matches!(
                looks.0.get(query).map(Arc::as_ref),
                Some(Look::Nic(_, Presence::Exists(_)) | Look::Disk(_, Presence::Exists(_)))
            )
        };
        let owners = vms.iter().filter(|vm| parts(vm).iter().any(remains)).cloned().map(Query::Vm).collect();
        self.read_all(scope, owners, &mut looks, &mut ration, started).await;
        carried.absorb(looks.0);
    }
}
