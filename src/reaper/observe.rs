//! Step 1, observe: reads Azure's lists, then the cluster, then the single resources that the rules ask for.
//!
//! The order matters. Every VM in a list had its NodeClaim before we read the cluster, so a new VM never looks like an
//! orphan.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use crate::{
    cluster::Source,
    config::settings::Settings,
    facts::{Inventory, Listed, Query, ReadCache, ReadMode, Response, Snapshot, discovery::scopes_shown},
    ledger::{LastListing, Ledger},
    model::{
        azure::{Listing, Machine},
        calls::Operation,
        cluster::{Node, NodeClaim},
        error::{ApiError, ErrorKind},
        id::{MachinePool, Scope},
        kind::Kind,
        presence::Presence,
    },
    plan::observation::{Observation, subjects},
    reaper::{
        Error, Reaper,
        fetch::{Basis, ReadLimit},
    },
    util::time,
};

pub(super) const LIST_CLAIMS: &str = "list NodeClaims";

/// What `reap --watch` keeps of Azure from one sweep to the next.
#[derive(Default)]
pub struct AzureCache {
    pub inventory: Option<Inventory>,
    pub reads: ReadCache,
}

impl AzureCache {
    /// Adds newer reads, and corrects the lists with them.
    pub fn absorb(&mut self, reads: impl IntoIterator<Item = (Query, Arc<Response>)>) {
        for (query, response) in reads {
            self.inventory.iter_mut().for_each(|inventory| inventory.correct(&response));
            self.reads.0.insert(query, response);
        }
    }
}

/// The first part of an observation: Azure's lists, if they were due.
pub struct AzureLists {
    scope: Scope,
    cache: AzureCache,
    /// Set if the lists have just been read.
    listed_at: Option<Timestamp>,
    /// The last attempt to list Machines, if that failed and the next one is not due yet.
    waiting_machines: Option<LastListing>,
}

/// Who an observation is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A sweep reads the lists only when they are due, and may leave objects to the next sweep.
    Sweep,
    /// A person is waiting for the whole answer.
    Person,
}

impl Reaper {
    /// For a person's command. A sweep calls the two parts itself, so that it can save the ledger between them.
    pub async fn observation(&self, ledger: &Ledger) -> Result<Observation, Error> {
        let lists = self.list_azure(ledger, AzureCache::default(), Purpose::Person).await?;
        self.observe_from(lists, ledger, Purpose::Person).await
    }

    pub(super) async fn list_azure(
        &self,
        ledger: &Ledger,
        mut cache: AzureCache,
        purpose: Purpose,
    ) -> Result<AzureLists, Error> {
        let remembered = ledger.settings.as_ref();
        let known_scope = remembered.map(|old| &old.scope).filter(|scope| self.flags.admits(scope));
        let scope = match self.flags.complete_scope().or(known_scope.cloned()) {
            Some(scope) => scope,
            None => {
                let (claims, nodes) = self.objects().await?;
                let (claims, nodes) = (claims.iter().map(Arc::as_ref), nodes.iter().map(Arc::as_ref));
                self.flags.scope(&scopes_shown(claims, nodes, None), None)?
            }
        };
        let is_same_scope = remembered.is_none_or(|old| old.scope == scope);
        let last = ledger.last_listing.as_ref().filter(|_| purpose == Purpose::Sweep && is_same_scope);
        let (settings, now) = (self.flags.settings(scope.clone(), remembered), self.cluster.now());
        let listed_at = last.is_none_or(|last| last.is_due(self.policy.inventory_every, now)).then_some(now);
        let waiting_machines = ledger.last_machines_listing.clone().filter(|machines| {
            last.is_some() && (listed_at.is_none() || !machines.is_due(self.policy.inventory_every, now))
        });
        if listed_at.is_some() {
            // Holding the old lists while the new ones arrive would double the memory.
            drop(cache.inventory.take());
            let failure = waiting_machines.as_ref().and_then(LastListing::failure);
            cache.inventory = Some(self.inventory(&settings, failure).await);
        } else if let Some(failure) = last.and_then(LastListing::failure).filter(|_| cache.inventory.is_none()) {
            cache.inventory = Some(Inventory { pool: settings.machine_pool(), ..Inventory::failed(&failure) });
        }
        Ok(AzureLists { scope, cache, listed_at, waiting_machines })
    }

    /// What the lists have cost in rate limit, if they have just been read.
    pub(super) fn cost_of(&self, lists: &AzureLists) -> Option<LastListing> {
        Some(self.last_listing(lists.listed_at?, lists.cache.inventory.as_ref()?))
    }

    pub(super) async fn observe_from(
        &self,
        lists: AzureLists,
        ledger: &Ledger,
        purpose: Purpose,
    ) -> Result<Observation, Error> {
        let AzureLists { mut scope, cache: AzureCache { mut inventory, mut reads }, mut listed_at, waiting_machines } =
            lists;
        let remembered = ledger.settings.as_ref();
        let (mut settings, mut cluster) = loop {
            let settings = self.flags.settings(scope.clone(), remembered);
            let cluster = self.snapshot().await?;
            let found =
                self.flags.scope(&scopes_shown(cluster.claims(), cluster.nodes(), Some(&scope)), Some(&scope))?;
            if found == scope {
                break (settings.discover(&self.flags, &cluster, inventory.as_ref())?, cluster);
            }
            // The ledger came from another cluster, as after a restore.
            (scope, reads, listed_at) = (found, ReadCache::default(), Some(self.cluster.now()));
            drop(inventory.take());
            inventory = Some(self.inventory(&self.flags.settings(scope.clone(), remembered), None).await);
        };
        if let Some(inventory) = inventory.as_mut().filter(|inventory| inventory.pool != settings.machine_pool()) {
            inventory.pool = settings.machine_pool();
            inventory.machines = self.machines(inventory.pool.as_ref()).await;
            cluster = self.snapshot().await?;
        }
        let last_listing = listed_at.zip(inventory.as_ref()).map(|(at, inventory)| self.last_listing(at, inventory));
        let last_machines_listing = waiting_machines.or_else(|| self.failed_machines(listed_at?, inventory.as_ref()?));
        let machines_failure =
            last_machines_listing.as_ref().and_then(LastListing::failure).filter(|_| inventory.is_none());
        self.learn_mode(&mut settings, &cluster, &mut reads).await;

        let read_limit = match purpose {
            // Half of a minute's reads. The other half is left for confirmations.
            Purpose::Sweep => ReadLimit {
                azure_reads: usize::try_from(self.rate_share.vm_reads_a_minute() / 2).unwrap_or(usize::MAX),
                time: self.policy.time_for_reads(),
                turn: ledger.sweeps,
            },
            Purpose::Person => ReadLimit::unlimited_for(self.policy.sweep_timeout / 4),
        };
        let subjects = subjects(&cluster, inventory.as_ref(), ledger);
        let basis = Basis { settings: &settings, cluster: &cluster, mode: ReadMode::Cached(inventory.as_ref()) };
        let evaluations = self.fetch_needed(basis, subjects, &mut reads, read_limit).await;
        Ok(Observation {
            settings,
            cluster,
            inventory,
            last_listing,
            last_machines_listing,
            machines_failure,
            reads,
            evaluations,
        })
    }

    /// Without these two lists no rule can run.
    pub(super) async fn objects(&self) -> Result<(Vec<Arc<NodeClaim>>, Vec<Arc<Node>>), Error> {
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
    async fn inventory(&self, settings: &Settings, machines_failure: Option<ApiError>) -> Inventory {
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
            // The count of pages was dropped with the request. Azure delivers about one page a second.
            let pages = limit.as_secs().try_into().unwrap_or(u32::MAX);
            Listing {
                pages,
                ..Listing::of(Err(ApiError::new(ErrorKind::Timeout, "listing in Azure timed out", detail)))
            }
        })
    }

    fn last_listing(&self, at: Timestamp, inventory: &Inventory) -> LastListing {
        let mut lists = Vec::from(inventory.list_statuses());
        lists.retain(|list| list.kind != Kind::Machine || list.failure.is_none());
        let rests = lists
            .iter()
            .filter_map(|list| Some(self.rate_share.wait_after_list(Operation::listing(list.kind)?, list.pages)));
        let error = lists.iter().find_map(|list| list.failure).map(ToString::to_string);
        LastListing { at, rest_seconds: rests.max().unwrap_or_default().as_secs(), error }
    }

    fn failed_machines(&self, at: Timestamp, inventory: &Inventory) -> Option<LastListing> {
        let error = inventory.machines.items.as_ref().err()?.to_string();
        let rest = self.rate_share.wait_after_list(Operation::ListMachines, inventory.machines.pages);
        Some(LastListing { at, rest_seconds: rest.as_secs(), error: Some(error) })
    }

    async fn learn_mode(&self, settings: &mut Settings, cluster: &Snapshot, reads: &mut ReadCache) {
        let Some(sample_claim) = settings.next_sample_claim(&self.flags, cluster) else { return };
        let name = settings.vm_of(sample_claim).filter(|_| sample_claim.machine.is_none());
        // Azure limits the reads of each VM. Repeating a failed read in every sweep would leave none for a confirmation.
        let was_not_found = |name: &&_| matches!(reads.vm(name), Ok(Presence::Gone(_) | Presence::Unknown(_)));
        if let Some(name) = name.filter(|name| !was_not_found(name)) {
            // A cached read will not do, because it may be from before the extension was added.
            let mut read_limit = ReadLimit::unlimited_for(self.policy.time_for_reads());
            self.read_all(&settings.scope, vec![Query::Vm(name.clone())], reads, &mut read_limit, Instant::now()).await;
        }
        let vm = match name.map(|name| reads.vm(name)) {
            Some(Ok(Presence::Exists(Ok(vm)))) => Some(vm),
            _ => None,
        };
        settings.learn_mode(sample_claim, vm);
    }
}
