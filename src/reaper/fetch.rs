//! Runs the rules, reads what they ask for, and runs them again until they ask for nothing more.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use tokio::time::Instant;

use crate::{
    config::settings::Settings,
    facts::{Facts, Missing, Query, ReadCache, ReadMode, Response, Snapshot},
    model::{id::Scope, kind::Address},
    reaper::Reaper,
    rules::Evaluation,
};

const READS_AT_ONCE: usize = 16;

/// The inputs of the rules that do not change while more resources are fetched.
#[derive(Clone, Copy)]
pub struct Basis<'a> {
    pub settings: &'a Settings,
    pub cluster: &'a Snapshot,
    pub mode: ReadMode<'a>,
}

/// How much one run of the rules may read.
#[derive(Clone, Copy)]
pub struct ReadLimit {
    pub azure_reads: usize,
    /// No read of Azure starts after this time. Reads of the cluster get twice as long, so that they still run if Azure hangs.
    pub time: Duration,
    /// The number of the sweep. If not all reads fit, it decides which ones get their turn.
    pub turn: usize,
}

impl ReadLimit {
    pub fn unlimited_for(time: Duration) -> Self {
        Self { azure_reads: usize::MAX, time, turn: 0 }
    }

    /// Half of the reads go to the oldest objects. The other objects take turns, so that old ones cannot starve them.
    fn arrange(&self, queries: &mut [Query]) {
        let half = self.azure_reads / 2;
        if let Some(rest) = queries.get_mut(half..).filter(|rest| rest.len() > self.azure_reads - half) {
            rest.rotate_left(self.turn.wrapping_mul(half) % rest.len());
        }
    }
}

impl Reaper {
    pub fn facts<'a>(&'a self, Basis { settings, cluster, mode }: Basis<'a>, reads: &'a ReadCache) -> Facts<'a> {
        Facts { settings, policy: &self.policy, cluster, mode, reads }
    }

    pub async fn read(&self, scope: &Scope, query: &Query) -> Response {
        match query.clone() {
            Query::Vm(name) => Response::Vm(name.clone(), self.azure.vm(scope, &name).await),
            Query::Nic(name) => Response::Nic(name.clone(), self.azure.nic(scope, &name).await),
            Query::Disk(name) => Response::Disk(name.clone(), self.azure.disk(scope, &name).await),
            Query::Machine(id) => Response::Machine(id.clone(), self.azure.machine(&id).await),
            Query::Pods(node) => Response::Pods(self.cluster.pods_on(&node).await),
            Query::Pdbs => Response::Pdbs(self.cluster.pdbs().await),
            Query::Attachments => Response::Attachments(self.cluster.attachments().await),
            Query::VolumeDisks => Response::VolumeDisks(self.cluster.volume_disks().await),
        }
    }

    /// Answers each query, in order, until `read_limit` is used up. The rest are deferred.
    pub async fn read_all(
        &self,
        scope: &Scope,
        queries: Vec<Query>,
        reads: &mut ReadCache,
        read_limit: &mut ReadLimit,
        started: Instant,
    ) {
        let (mut azure, cluster): (Vec<_>, Vec<_>) = queries.into_iter().partition(Query::is_for_azure);
        read_limit.arrange(&mut azure);
        let over = azure.split_off(azure.len().min(read_limit.azure_reads));
        read_limit.azure_reads -= azure.len();
        reads.0.extend(over.into_iter().map(|query| (query, Arc::new(Response::Deferred))));

        let lane = |queries: Vec<Query>, time: Duration| {
            let read = move |query: Query| async move {
                let response =
                    if started.elapsed() < time { self.read(scope, &query).await } else { Response::Deferred };
                (query, Arc::new(response))
            };
            stream::iter(queries).map(read).buffer_unordered(READS_AT_ONCE).collect::<Vec<_>>()
        };
        let (azure, cluster) = futures::join!(lane(azure, read_limit.time), lane(cluster, read_limit.time * 2));
        reads.0.extend(azure.into_iter().chain(cluster));
    }

    /// Runs the rules on `subjects`, which come oldest first. The result leaves out those that have no problem.
    pub(super) async fn fetch_needed(
        &self,
        basis: Basis<'_>,
        mut subjects: Vec<Address>,
        reads: &mut ReadCache,
        mut read_limit: ReadLimit,
    ) -> BTreeMap<Address, Evaluation> {
        let (started, mut done) = (Instant::now(), BTreeMap::new());
        // This ends, because each round answers every query, and the number of possible queries is finite.
        while !subjects.is_empty() {
            let (mut wanted, mut asked) = (Vec::new(), BTreeSet::new());
            let facts = self.facts(basis, reads);
            subjects.retain(|(kind, name)| {
                let evaluation = crate::rules::evaluate(*kind, name, &facts);
                let mut is_pending = false;
                for missing in evaluation.all_missing() {
                    if let Missing::NotFetched(query) = missing {
                        wanted.extend(asked.insert(query.clone()).then(|| query.clone()));
                        is_pending = true;
                    }
                }
                if !is_pending && !evaluation.is_clean() {
                    done.insert((*kind, name.clone()), evaluation);
                }
                is_pending
            });
            self.read_all(&basis.settings.scope, wanted, reads, &mut read_limit, started).await;
        }
        done
    }
}
