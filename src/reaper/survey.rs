//! Observes: Azure's lists first, then the cluster, then direct reads of the suspects. Changes nothing.
//!
//! In that order, whatever a list shows had its claim before the cluster was read, so no new VM looks like an orphan.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::{
    Error, Reaper,
    evidence::{Depth, Gap, Inventory, Listed, Look, Looks, Query, Snapshot, World},
    gather::Ration,
    ledger::{Inventoried, Ledger},
    rules::Examination,
    settings::{Settings, scopes_shown},
};
use crate::cluster::Source;
use crate::model::{
    azure::{Listing, Machine},
    calls::Operation,
    cluster::{Claim, Node},
    failure::{Cause, Failure},
    finding::{Address, Kind, Rule},
    id::{MachinePool, Scope},
    presence::Presence,
    time,
};

pub(super) const LIST_CLAIMS: &str = "list NodeClaims";

pub struct Survey {
    pub settings: Settings,
    pub cluster: Snapshot,
    /// `None` between two inventories.
    pub inventory: Option<Inventory>,
    /// Set if this survey made the inventory.
    pub inventoried: Option<Inventoried>,
    /// The last attempt to list Machines, if that failed.
    pub machines_inventoried: Option<Inventoried>,
    /// The same as a failure, in a sweep that has no lists to show it.
    pub machines_failure: Option<Failure>,
    pub looks: Looks,
    /// Of all that is not simply in order.
    pub examinations: BTreeMap<Address, Examination>,
}

/// What a survey may take from the one before, in a process that stays.
#[derive(Default)]
pub struct Carried {
    pub inventory: Option<Inventory>,
    pub looks: Looks,
}

impl Carried {
    /// Takes in reads that are newer than what it has.
    pub fn absorb(&mut self, looks: impl IntoIterator<Item = (Query, Arc<Look>)>) {
        for (query, look) in looks {
            self.inventory.iter_mut().for_each(|inventory| inventory.correct(&look));
            self.looks.0.insert(query, look);
        }
    }
}

/// The first part of a survey: Azure's lists, if they were due.
pub struct Stock {
    scope: Scope,
    carried: Carried,
    /// Set if the lists have just been read.
    listed_at: Option<Timestamp>,
    /// A failed list of Machines that was not due again.
    resting_machines: Option<Inventoried>,
}

/// Who a survey is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// One of many: it keeps to the inventory's schedule and leaves suspects to the next.
    Sweep,
    /// A person is waiting for the whole answer.
    Person,
}

impl Survey {
    pub fn world<'a>(&'a self, reaper: &'a Reaper) -> World<'a> {
        reaper.world((&self.settings, &self.cluster, Depth::Survey(self.inventory.as_ref())), &self.looks)
    }

    pub fn gap(&self, address: &Address, rule: Rule) -> Option<Gap> {
        self.examinations.get(address)?.gap(rule).cloned()
    }
}

impl Reaper {
    /// For a person. A sweep takes the two parts one by one.
    pub async fn survey(&self, ledger: &Ledger) -> Result<Survey, Error> {
        let stock = self.take_stock(ledger, Carried::default(), Purpose::Person).await?;
        self.survey_from(stock, ledger, Purpose::Person).await
    }

    pub(super) async fn take_stock(
        &self,
        ledger: &Ledger,
        mut carried: Carried,
        purpose: Purpose,
    ) -> Result<Stock, Error> {
        let remembered = ledger.settings.as_ref();
        let known_scope = remembered.map(|old| &old.scope).filter(|scope| self.given.admits(scope));
        let scope = match self.given.whole_scope().or(known_scope.cloned()) {
            Some(scope) => scope,
            None => {
                let (claims, nodes) = self.objects().await?;
                let (claims, nodes) = (claims.iter().map(Arc::as_ref), nodes.iter().map(Arc::as_ref));
                self.given.scope(&scopes_shown(claims, nodes, None), None)?
            }
        };
        let is_same_scope = remembered.is_none_or(|old| old.scope == scope);
        let last = ledger.inventoried.as_ref().filter(|_| purpose == Purpose::Sweep && is_same_scope);
        let (settings, now) = (self.given.settings(scope.clone(), remembered), self.cluster.now());
        let listed_at = last.is_none_or(|last| last.is_due(self.policy.inventory_every, now)).then_some(now);
        let resting_machines = ledger.machines_inventoried.clone().filter(|machines| {
            last.is_some() && (listed_at.is_none() || !machines.is_due(self.policy.inventory_every, now))
        });
        if listed_at.is_some() {
            // The old one goes first: two would double the memory.
            drop(carried.inventory.take());
            let failure = resting_machines.as_ref().and_then(Inventoried::failure);
            carried.inventory = Some(self.inventory(&settings, failure).await);
        } else if let Some(failure) = last.and_then(Inventoried::failure).filter(|_| carried.inventory.is_none()) {
            carried.inventory = Some(Inventory { pool: settings.machine_pool(), ..Inventory::failed(&failure) });
        }
        Ok(Stock { scope, carried, listed_at, resting_machines })
    }

    /// What the lists have cost, if they have just been read.
    pub(super) fn cost_of(&self, stock: &Stock) -> Option<Inventoried> {
        Some(self.inventoried(stock.listed_at?, stock.carried.inventory.as_ref()?))
    }

    pub(super) async fn survey_from(&self, stock: Stock, ledger: &Ledger, purpose: Purpose) -> Result<Survey, Error> {
        let Stock { mut scope, carried: Carried { mut inventory, mut looks }, mut listed_at, resting_machines } = stock;
        let remembered = ledger.settings.as_ref();
        let (mut settings, mut cluster) = loop {
            let settings = self.given.settings(scope.clone(), remembered);
            let cluster = self.snapshot().await?;
            let found =
                self.given.scope(&scopes_shown(cluster.claims(), cluster.nodes(), Some(&scope)), Some(&scope))?;
            if found == scope {
                break (settings.discover(&self.given, &cluster, inventory.as_ref())?, cluster);
            }
            // The ledger came from another cluster, as after a restore.
            (scope, looks, listed_at) = (found, Looks::default(), Some(self.cluster.now()));
            drop(inventory.take());
            inventory = Some(self.inventory(&self.given.settings(scope.clone(), remembered), None).await);
        };
        if let Some(inventory) = inventory.as_mut().filter(|inventory| inventory.pool != settings.machine_pool()) {
            inventory.pool = settings.machine_pool();
            inventory.machines = self.machines(inventory.pool.as_ref()).await;
            cluster = self.snapshot().await?;
        }
        let inventoried = listed_at.zip(inventory.as_ref()).map(|(at, inventory)| self.inventoried(at, inventory));
        let machines_inventoried = resting_machines.or_else(|| self.failed_machines(listed_at?, inventory.as_ref()?));
        let machines_failure =
            machines_inventoried.as_ref().and_then(Inventoried::failure).filter(|_| inventory.is_none());
        self.learn_mode(&mut settings, &cluster, &mut looks).await;

        let ration = match purpose {
            // Half of a minute's reads, which leaves the other half for last looks.
            Purpose::Sweep => Ration {
                azure_reads: usize::try_from(self.allowance.vm_reads_a_minute() / 2).unwrap_or(usize::MAX),
                time: self.policy.time_for_reads(),
                turn: ledger.sweeps,
            },
            Purpose::Person => Ration::unlimited_for(self.policy.sweep_timeout / 4),
        };
        let subjects = subjects(&cluster, inventory.as_ref(), ledger);
        let scene = (&settings, &cluster, Depth::Survey(inventory.as_ref()));
        let examinations = self.gather(scene, subjects, &mut looks, ration).await;
        Ok(Survey {
            settings,
            cluster,
            inventory,
            inventoried,
            machines_inventoried,
            machines_failure,
            looks,
            examinations,
        })
    }

    /// Without these two lists no rule can run.
    pub(super) async fn objects(&self) -> Result<(Vec<Arc<Claim>>, Vec<Arc<Node>>), Error> {
        let (claims, nodes) = futures::join!(self.cluster.claims(Source::Any), self.cluster.nodes(Source::Any));
        Ok((
            claims.map_err(|why| Error::Cluster(LIST_CLAIMS, why))?,
            nodes.map_err(|why| Error::Cluster("list Nodes", why))?,
        ))
    }

    async fn snapshot(&self) -> Result<Snapshot, Error> {
        let at = self.cluster.now();
        let objects = self.objects().await?;
        let (pools, heartbeats) = futures::join!(self.cluster.pools(), self.cluster.heartbeats());
        Ok(Snapshot::new(at, objects, pools, heartbeats))
    }

    /// With a `machines_failure`, the Machines are not listed.
    async fn inventory(&self, settings: &Settings, machines_failure: Option<Failure>) -> Inventory {
        let (scope, pool) = (&settings.scope, settings.machine_pool());
        let (vms, nics, disks, machines) = futures::join!(
            async { Listed::new(self.in_time(self.azure.vms(scope)).await, |vm| &vm.id.name) },
            async { Listed::new(self.in_time(self.azure.nics(scope)).await, |nic| &nic.id.name) },
            async { Listed::new(self.in_time(self.azure.disks(scope)).await, |disk| &disk.id.name) },
            async {
                match machines_failure {
                    Some(failure) => Listed::new(Listing::of(Err(failure)), |machine: &Machine| &machine.id.name),
                    None => self.machines(pool.as_ref()).await,
                }
            },
        );
        Inventory { vms, nics, disks, machines, pool }
    }

    async fn machines(&self, pool: Option<&MachinePool>) -> Listed<Machine> {
        let listing = match pool {
            Some(pool) => self.in_time(self.azure.machines(pool)).await,
            None => Listing::of(Ok(Vec::new())),
        };
        Listed::new(listing, |machine| &machine.id.name)
    }

    async fn in_time<T>(&self, list: impl Future<Output = Listing<T>>) -> Listing<T> {
        let limit = self.policy.time_for_lists();
        timeout(limit, list).await.unwrap_or_else(|_| {
            let detail = format!("it did not end within {}, which is half of --sweep-timeout", time::show(limit));
            // What it cost went with it. A page a second is about what Azure gives.
            let pages = limit.as_secs().try_into().unwrap_or(u32::MAX);
            Listing { pages, ..Listing::of(Err(Failure::new(Cause::Timeout, "Azure's list timed out", detail))) }
        })
    }

    fn inventoried(&self, at: Timestamp, inventory: &Inventory) -> Inventoried {
        let mut lists = Vec::from(inventory.outlines());
        lists.retain(|list| list.kind != Kind::Machine || list.failure.is_none());
        let rests =
            lists.iter().filter_map(|list| Some(self.allowance.rest_after(Operation::listing(list.kind)?, list.pages)));
        let error = lists.iter().find_map(|list| list.failure).map(ToString::to_string);
        Inventoried { at, rest_seconds: rests.max().unwrap_or_default().as_secs(), error }
    }

    fn failed_machines(&self, at: Timestamp, inventory: &Inventory) -> Option<Inventoried> {
        let error = inventory.machines.items.as_ref().err()?.to_string();
        let rest = self.allowance.rest_after(Operation::ListMachines, inventory.machines.pages);
        Some(Inventoried { at, rest_seconds: rest.as_secs(), error: Some(error) })
    }

    async fn learn_mode(&self, settings: &mut Settings, cluster: &Snapshot, looks: &mut Looks) {
        let Some(witness) = settings.next_witness(&self.given, cluster) else { return };
        let name = settings.vm_of(witness).filter(|_| witness.machine.is_none());
        // Asking in every sweep for a VM that is not there would leave none of its reads for a last look.
        let is_in_vain = |name: &&_| matches!(looks.vm(name), Ok(Presence::Gone(_) | Presence::Unknown(_)));
        if let Some(name) = name.filter(|name| !is_in_vain(name)) {
            // Never a look from an earlier sweep: that may be from before the extension was added.
            let mut ration = Ration::unlimited_for(self.policy.time_for_reads());
            self.read_all(&settings.scope, vec![Query::Vm(name.clone())], looks, &mut ration, Instant::now()).await;
        }
        let vm = match name.map(|name| looks.vm(name)) {
            Some(Ok(Presence::Exists(Ok(vm)))) => Some(vm),
            _ => None,
        };
        settings.learn_mode(witness, vm);
    }
}

/// All that a rule might concern, with the claims and Nodes that have waited longest first.
fn subjects(cluster: &Snapshot, inventory: Option<&Inventory>, ledger: &Ledger) -> Vec<Address> {
    let mut objects: Vec<_> =
        cluster.claims().map(|claim| &claim.meta).chain(cluster.nodes().map(|node| &node.meta)).collect();
    objects.sort_by_key(|object| object.deleting_since.unwrap_or(object.created));
    let listed = inventory.into_iter().flat_map(Inventory::tagged).map(|(kind, name)| (kind, name.lower().to_owned()));
    // What the ledger remembers is examined too, so that a missing list holds its finding and doesn't drop it.
    let remembered =
        ledger.findings.values().map(|entry| entry.subject.address()).filter(|(kind, _)| kind.is_in_azure());
    let mut resources: Vec<(Kind, String)> = listed.chain(remembered).collect();
    resources.sort_unstable();
    resources.dedup();
    objects.into_iter().map(|object| (object.kind, object.name.clone())).chain(resources).collect()
}
