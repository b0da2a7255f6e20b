//! The last look: the rule runs once more, on nothing but direct reads made just now.

use std::{sync::Arc, time::Duration};

use futures::future::try_join_all;
use tokio::{sync::Mutex, time::Instant};

use super::{
    Reaper,
    evidence::{Depth, Gap, Kin, Looks, Snapshot},
    fate,
    gather::Ration,
    ledger::{Entry, history::Fate},
    survey::Survey,
};
use crate::{
    cluster::{Heartbeats, Source},
    model::{
        failure::{Cause, Failure},
        finding::Finding,
    },
};

/// Each further one is needed only if the cluster changed under the last.
const PASSES: usize = 4;
/// Listing takes at most a fifth of the time that acting does.
const LIST_AGAIN_AFTER: u32 = 4;

pub enum Seen {
    Confirmed(Box<Finding>),
    Contradicted(Fate),
    Unverified(Gap),
}

/// All claims and Nodes, listed again as often as is affordable. A GET by name can't find a Node that has joined
/// under an unexpected name, or a second claim for a VM, and a watch may not have seen them yet.
#[derive(Default)]
pub struct Recent(Mutex<Option<(Arc<Snapshot>, Instant, Duration)>>);

impl Recent {
    async fn get(&self, reaper: &Reaper) -> Result<Arc<Snapshot>, Failure> {
        let asked = Instant::now();
        let mut latest = self.0.lock().await;
        match latest.as_ref() {
            Some((snapshot, done, took)) if asked < *done + *took * LIST_AGAIN_AFTER => return Ok(snapshot.clone()),
            _ => *latest = None,
        }
        let started = Instant::now();
        let (cluster, source) = (&reaper.cluster, Source::Server);
        let objects = futures::try_join!(cluster.claims(source), cluster.nodes(source))?;
        let snapshot = Arc::new(Snapshot::new(cluster.now(), objects, Ok(Vec::new()), Ok(Heartbeats::new())));
        Ok(latest.insert((snapshot, Instant::now(), started.elapsed())).0.clone())
    }
}

impl Reaper {
    /// Also returns what it read, for a process that keeps Azure's lists between sweeps.
    pub(super) async fn last_look(&self, key: &str, entry: &Entry, survey: &Survey, recent: &Recent) -> (Seen, Looks) {
        let mut looks = Looks::default();
        let seen = self.look(key, entry, survey, recent, &mut looks).await;
        (seen.unwrap_or_else(Seen::Unverified), looks)
    }

    async fn look(
        &self,
        key: &str,
        entry: &Entry,
        survey: &Survey,
        recent: &Recent,
        looks: &mut Looks,
    ) -> Result<Seen, Gap> {
        let (address, ration) = (entry.subject.address(), Ration::unlimited_for(self.policy.time_for_reads()));
        let depth = Depth::LastLook(survey.inventory.as_ref());
        // Azure is the slow one, so it is read first, and the cluster just before the action.
        let scene = (&survey.settings, &survey.cluster, depth);
        self.gather(scene, vec![address.clone()], looks, ration).await;
        let mut kin = self.world(scene, looks).kin(address.0, &address.1)?.unwrap_or_default();

        for _ in 0..PASSES {
            looks.forget_cluster();
            let azure_reads = looks.azure_reads();
            let cluster = self.around(&kin, recent).await.map_err(Gap::Unknown)?;
            let scene = (&survey.settings, &cluster, depth);
            // A claim that has launched since names another VM, whose Node this pass did not ask for.
            if let Some(newer) = self.world(scene, looks).kin(address.0, &address.1)?.filter(|newer| *newer != kin) {
                kin = newer;
                continue;
            }
            let examination =
                self.gather(scene, vec![address.clone()], looks, ration).await.remove(&address).unwrap_or_default();
            if let Some(gap) = examination.gap(entry.rule) {
                return Err(gap.clone());
            }
            match examination.findings.iter().find(|finding| finding.key() == key) {
                None => return Ok(Seen::Contradicted(fate::of(entry, Some(&examination), &self.world(scene, looks)))),
                Some(finding) if looks.azure_reads() == azure_reads => {
                    return Ok(Seen::Confirmed(Box::new(finding.clone())));
                }
                Some(_) => {}
            }
        }
        Err(Gap::Unknown(Failure::new(Cause::Conflict, "it kept changing during the last look", "")))
    }

    /// The part of the cluster that concerns this kin, each object read by name.
    async fn around(&self, kin: &Kin, recent: &Recent) -> Result<Snapshot, Failure> {
        let (listed, pools) = futures::join!(recent.get(self), self.cluster.pools());
        let listed = listed?;
        let (claims, nodes) = listed.names_around(kin);
        let at = self.cluster.now();
        let (claims, nodes, renewals) = futures::try_join!(
            try_join_all(claims.iter().map(|name| self.cluster.claim(name))),
            try_join_all(nodes.iter().map(|name| self.cluster.node(name))),
            try_join_all(
                nodes
                    .iter()
                    .map(|name| async { Ok(self.cluster.heartbeat(name).await?.map(|at| (name.to_string(), at))) })
            ),
        )?;
        let objects =
            (claims.into_iter().flatten().map(Arc::new).collect(), nodes.into_iter().flatten().map(Arc::new).collect());
        Ok(Snapshot::new(at, objects, pools, Ok(renewals.into_iter().flatten().collect())))
    }
}
